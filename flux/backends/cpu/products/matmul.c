/* The matrix product, for any shapes and strides. A generated epilogue finishes each block.
 *
 * Rows and columns may each span several axes, so the windows of a convolution are a matrix
 * where they lie. Defined before this file: the type `real`, an `integer` of its size, the LANES
 * of a vector, EACH_LANE to list them, and the largest tile of sums that is held in registers,
 * which is ROWS rows by VECTORS vectors. One half as wide has THIN_ROWS.
 *
 * Every element is summed in one order, whatever the tile and the blocks. The inner axis is cut
 * into parts, and each part into segments. A segment's terms are added one by one, then a part's
 * segments, then the parts. A block that ends inside a segment leaves its sums for the next.
 */

typedef __INT64_TYPE__ i64;
typedef real vector __attribute__((vector_size(LANES * sizeof(real)), aligned(sizeof(real))));
typedef integer indices __attribute__((vector_size(LANES * sizeof(real))));

#define LINE 64 /* bytes */
#define UNROLLED _Pragma("GCC unroll 16")
/* Hides where a value came from, or GCC rewrites the addresses and runs out of registers. */
#define OPAQUE(x) __asm__("" : "+r"(x))
#define SEPARATE static __attribute__((noinline))
#define INLINE static inline __attribute__((always_inline))

enum way { THROUGH_A, THROUGH_B, DOWN_B }; /* as `Way` in blocking.py */

/* The fields of `Blocking` in blocking.py. Then for each operand, where its stack, its rows and its
   columns lie among the runs. */
struct geometry {
    i64 stacks, m, n, k, part_k, segment_k, block_m, block_n, block_k, width, panel_m;
    i64 packs_a, packs_b_from;
    struct { i64 way, distance, step; } ahead;
    i64 task_blocks, is_turned;
    struct { i64 first, count; } axes[2][3];
    struct run { i64 size, stride; } runs[];
};

struct args {
    const struct geometry *geometry;
    int (*epilogue)(char **operands, i64 m0, i64 n0, i64 rows, i64 columns, real *c, i64 c_row);
    real *workspace, *factors[2];
    char *operands[];
};

/* Several runs counted as one axis, innermost first. */
struct axis { const struct run *runs; i64 count; };
struct matrix { const real *data; struct axis rows, columns; };

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
/* Most divisions in a small product are trivial, and would take as long as its sums. */
INLINE i64 quotient(i64 a, i64 b) { return a < b ? 0 : a < 2 * b ? 1 : a / b; }
INLINE i64 blocks(i64 length, i64 block) { return quotient(length + block - 1, block); }
INLINE int is_dense(struct axis axis) { return axis.count == 1 && axis.runs->stride == 1; }

INLINE i64 offset(struct axis axis, i64 index) {
    i64 at = 0;
    for (; --axis.count; index /= axis.runs++->size)
        at += index % axis.runs->size * axis.runs->stride;
    return at + index * axis.runs->stride;
}

/* Lists the offsets of `count` rows or columns, from `first` on. */
SEPARATE void locate(i64 *to, struct axis axis, i64 first, i64 count) {
    const i64 size = axis.runs->size, step = axis.runs->stride;
    for (i64 left = axis.count > 1 ? size - first % size : count; count; left = size) {
        const i64 run = least(left, count), at = offset(axis, first);
#pragma omp simd
        for (i64 i = 0; i < run; i++) to[i] = at + i * step;
        to += run, first += run, count -= run;
    }
}

INLINE struct axis axis_of(const struct geometry *g, i64 factor, i64 axis) {
    return (struct axis){g->runs + g->axes[factor][axis].first, g->axes[factor][axis].count};
}

/* Returns a for side 0 and b for side 1. A turned product is the transpose of b.T a.T. */
INLINE struct matrix operand(const struct args *args, i64 side, i64 stack) {
    const struct geometry *g = args->geometry;
    const i64 turned = g->is_turned, factor = side ^ turned;
    return (struct matrix){args->factors[factor] + offset(axis_of(g, factor, 0), stack),
                           axis_of(g, factor, 1 + turned), axis_of(g, factor, 2 - turned)};
}

/* Tiles */

/* A stretch of the inner axis within one segment. Element (i, k) of a is at rows[i] + steps[k]. */
struct stretch {
    const i64 *steps, *end;
    const real *from; /* the segment's sums so far, unless it starts here */
    real *to;
    i64 adds;
};

/* The tile at `at` in the block. Rows of a past `count` repeat its last, so edges need no code. */
struct tile {
    const real *a;
    const i64 *rows;
    i64 count, at, b_row, c_row;
    const char *ahead;
    i64 ahead_step;
};

INLINE void sum_tile(const int height, const int vectors, struct tile *t, const struct stretch *s,
                     const real *b) {
    const real *row[THIN_ROWS];
    vector sum[THIN_ROWS][VECTORS];
    UNROLLED for (int r = 0; r < height; r++) {
        row[r] = t->a + t->rows[r < height - 1 ? r : least(r, t->count - 1)];
        OPAQUE(row[r]);
        UNROLLED for (int v = 0; v < vectors; v++) sum[r][v] = (vector){0};
    }
    if (s->from) {
        const real *c = s->from + t->at;
        UNROLLED for (int r = 0; r < height; r++, c += t->c_row)
            UNROLLED for (int v = 0; v < vectors; v++) sum[r][v] = ((const vector *)c)[v];
    }
    /* A short tile has time to prefetch as much as it reads of b. */
    const int ahead_bytes = height < ROWS ? vectors * sizeof(vector) : 1;
    const char *ahead = t->ahead;
    for (const i64 *step = s->steps; step != s->end; step++, b += t->b_row) {
        UNROLLED for (int i = 0; i < ahead_bytes; i += LINE) __builtin_prefetch(ahead + i, 0, 2);
        ahead += t->ahead_step;
        vector right[VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) right[v] = ((const vector *)b)[v];
        UNROLLED for (int r = 0; r < height; r++) {
            const real left = row[r][*step];
            UNROLLED for (int v = 0; v < vectors; v++) sum[r][v] += left * right[v];
        }
    }
    t->ahead = ahead;
    const i64 c_row = t->c_row;
    real *c = s->to + t->at;
    if (s->adds)
        UNROLLED for (int r = 0; r < height; r++)
            UNROLLED for (int v = 0; v < vectors; v++) sum[r][v] += ((vector *)(c + r * c_row))[v];
    OPAQUE(c);
    UNROLLED for (int r = 0; r < height; r++, c += c_row)
        UNROLLED for (int v = 0; v < vectors; v++) ((vector *)c)[v] = sum[r][v];
}

#define TILE(height, vectors)                                                                      \
    static void tile_##height##_##vectors(struct tile *t, const struct stretch *s,                 \
                                          const real *b) {                                         \
        sum_tile(height, vectors, t, s, b);                                                        \
    }
#define TILES(vectors) TILE(2, vectors) TILE(4, vectors) TILE(6, vectors)
TILES(1) TILES(2) TILE(8, 1)
#if VECTORS == 4
TILES(3) TILES(4) TILE(8, 2)
#endif

/* By vectors, and then by pairs of rows. */
static void (*const tiles[][THIN_ROWS / 2])(struct tile *, const struct stretch *, const real *) = {
    {tile_2_1, tile_4_1, tile_6_1, tile_8_1},
#if VECTORS == 2
    {tile_2_2, tile_4_2, tile_6_2},
#else
    {tile_2_2, tile_4_2, tile_6_2, tile_8_2},
    {tile_2_3, tile_4_3, tile_6_3},
    {tile_2_4, tile_4_4, tile_6_4},
#endif
};

/* Packing */

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (indices){__VA_ARGS__})
#endif
#define UPPER(lane, side) (lane & side ? LANES + lane - side : lane)
#define LOWER(lane, side) (lane & side ? LANES + lane : (lane + side) % LANES)
/* Swaps the squares of this side across the diagonal of each square of twice the side. */
#define SWAP_SQUARES(rows, side)                                                                   \
    UNROLLED for (int i = 0; i + side < LANES; i++)                                                \
        if (!(i & side)) {                                                                         \
            const vector upper = rows[i], lower = rows[i + side];                                  \
            rows[i] = SHUFFLE(upper, lower, EACH_LANE(UPPER, side));                               \
            rows[i + side] = SHUFFLE(upper, lower, EACH_LANE(LOWER, side));                        \
        }

/* Copies LANES columns that each lie along memory, turning squares of them in registers. */
SEPARATE void pack_columns(real *to, i64 width, const real *b, const i64 *columns, i64 depth,
                           struct tile *t) {
    for (i64 first = 0; first < depth; first += LANES) {
        const i64 k = least(first, depth - LANES);
        const char *ahead = t->ahead;
        vector square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++, ahead += t->ahead_step) {
            __builtin_prefetch(ahead, 0, 2);
            square[i] = *(const vector *)(b + k + columns[i]);
        }
        t->ahead = ahead;
        SWAP_SQUARES(square, 8) SWAP_SQUARES(square, 4)
        SWAP_SQUARES(square, 2) SWAP_SQUARES(square, 1)
        real *row = to + k * width;
        UNROLLED for (int i = 0; i < LANES; i++, row += width) *(vector *)row = square[i];
    }
}

/* Copies a strip of b so that a tile reads it in order, and fills up its last vector. */
SEPARATE void pack_b(real *to, const struct geometry *g, const struct matrix *b, const i64 *rows,
                     i64 depth, i64 first, struct tile *t) {
    const i64 width = g->width, count = least(width, g->n - first), whole = count / LANES * LANES;
    if (is_dense(b->columns)) {
        for (i64 k = 0; k < depth; k++, to += width) {
            const real *const from = b->data + rows[k] + first;
            UNROLLED for (int j = 0; j < VECTORS * LANES; j += LANES)
                if (j < whole) *(vector *)(to + j) = *(const vector *)(from + j);
            if (whole == count) continue;
#pragma omp simd
            for (int j = 0; j < LANES; j++)
                to[whole + j] = j < (int)(count - whole) ? from[whole + j] : 0;
        }
        return;
    }
    i64 columns[VECTORS * LANES], padded = count;
    locate(columns, b->columns, first, count);
    for (; padded % LANES; padded++) columns[padded] = columns[0];
    if (is_dense(b->rows) && depth >= LANES)
        for (i64 j = 0; j < padded; j += LANES)
            pack_columns(to + j, width, b->data + rows[0], columns + j, depth, t);
    else
        for (i64 j = 0; j < padded; j++)
            for (i64 k = 0; k < depth; k++) to[k * width + j] = b->data[columns[j] + rows[k]];
}

/* Copies a block of a transposed a, tile by tile, if in place it would thrash the cache. It takes
   eight steps at a time, so that neither what it reads nor what it writes does so. */
SEPARATE void pack_a(real *to, const real *a, const i64 *rows, i64 count, i64 *steps, i64 depth) {
    for (i64 first = 0; first < depth; first += 8)
        for (i64 i = 0, stop = least(first + 8, depth); i < count; i += ROWS) {
            real *const tile = to + i * depth;
            if (i + ROWS <= count && rows[i + ROWS - 1] - rows[i] == ROWS - 1)
                for (i64 k = first, row = rows[i]; k < stop; k++)
                    __builtin_memcpy(tile + k * ROWS, a + row + steps[k], ROWS * sizeof(real));
            else
                for (i64 r = 0; r < least(ROWS, count - i); r++)
                    for (i64 k = first; k < stop; k++)
                        tile[k * ROWS + r] = a[rows[i + r] + steps[k]];
        }
    for (i64 k = 0; k < depth; k++) steps[k] = k * ROWS;
}

/* Packs one block of b ahead of the products that share it. The result is strip after strip. */
static void pack_ahead(const struct args *args, i64 task) {
    const struct geometry *g = args->geometry;
    const i64 down = blocks(g->k, g->block_k), j = task / down * g->width;
    const i64 k = task % down * g->block_k, depth = least(g->block_k, g->k - k);
    i64 rows[depth];
    const struct matrix b = operand(args, 1, 0);
    struct tile idle = {.ahead = (const char *)rows};
    locate(rows, b.rows, k, depth);
    pack_b(args->factors[0] + j * g->k + k * g->width, g, &b, rows, depth, j, &idle);
}

/* Blocks */

/* Cuts the steps from `first` to `stop` of a part at its segments, and returns the list's end.
   The first segment is summed in c. Each other is summed in `spare`, and then added to c. */
INLINE struct stretch *cut(struct stretch *to, const i64 *steps, i64 first, i64 stop, i64 segment,
                           i64 part, real *c, real *spare) {
    for (i64 start = quotient(first, segment) * segment; start < stop; start += segment) {
        const i64 end = least(start + segment, part), resumes = start < first;
        const i64 adds = start && end <= stop;
        real *const sums = start ? spare : c;
        *to++ = (struct stretch){resumes ? steps : steps + (start - first),
                                 steps + (least(end, stop) - first), resumes ? sums : 0,
                                 adds ? c : sums, adds};
    }
    return to;
}

/* c = a b for the block of c at (m0, n0), over the inner axis from k0 to k1. */
SEPARATE void multiply(const struct geometry *g, const struct matrix *a, const struct matrix *b,
                       real *c, i64 m0, i64 n0, i64 k0, i64 k1, real *spare) {
    const i64 count = least(g->block_m, g->m - m0), n1 = least(n0 + g->block_n, g->n);
    const i64 width = g->width, height = 2 * width <= VECTORS * LANES ? THIN_ROWS : ROWS;
    real *const packed_b = spare + g->block_m * g->block_n;
    real *const packed_a = packed_b + g->block_k * width;
    i64 rows[count], in_tile[ROWS], steps[g->block_k], b_rows[g->block_k];
    i64 strips[blocks(n1 - n0, width)];
    struct stretch stretches[quotient(g->block_k, g->segment_k) + 2];
    struct tile t = {a->data, in_tile, .c_row = g->block_n, .ahead_step = g->ahead.step};
    locate(rows, a->rows, m0, count);
    for (i64 j = n0, i = 0; j < n1; j += width) strips[i++] = offset(b->columns, j);
    for (int r = 0; r < ROWS; r++) in_tile[r] = r;
    for (i64 k = k0; k < k1; k += g->block_k) {
        const i64 depth = least(g->block_k, k1 - k);
        const struct stretch *const last =
            cut(stretches, steps, k - k0, k - k0 + depth, g->segment_k, k1 - k0, c, spare);
        locate(steps, a->columns, k, depth);
        locate(b_rows, b->rows, k, g->packs_b_from < n1 ? depth : 1);
        const real *const corner = g->ahead.way == THROUGH_A ? a->data + rows[0] + steps[0]
                                                             : b->data + b_rows[0] + strips[0];
        t.ahead = (const char *)(corner + g->ahead.distance);
        if (g->packs_a) pack_a(packed_a, a->data, rows, count, steps, depth);
        for (i64 top = 0; top < count; top += g->panel_m)
            for (i64 j = n0, *at = strips; j < n1; j += width) {
                const i64 vectors = (least(width, n1 - j) + LANES - 1) / LANES;
                const i64 packs = j >= g->packs_b_from;
                const real *const source = b->data + b_rows[0] + *at++;
                const real *const strip = packs ? packed_b : source;
                if (packs) pack_b(packed_b, g, b, b_rows, depth, j, &t);
                t.b_row = packs ? width : b->rows.runs->stride;
                const i64 bottom = least(top + g->panel_m, count);
                for (i64 i = top, line = 0; i < bottom; i += height, line += LINE) {
                    if (g->packs_a) t.a = packed_a + i * depth;
                    else t.rows = rows + i;
                    t.count = least(height, bottom - i), t.at = i * g->block_n + j - n0;
                    if (g->ahead.way == DOWN_B) {
                        t.ahead = (const char *)(source + g->ahead.distance) + line;
                        t.ahead_step = line <= width * (i64)sizeof(real) ? g->ahead.step : 0;
                    }
                    for (const struct stretch *s = stretches; s != last; s++) {
                        const real *const right = strip + (s->steps - steps) * t.b_row;
                        tiles[vectors - 1][(t.count - 1) / 2](&t, s, right);
                    }
                }
            }
    }
}

/* Computes one block of the result. If the inner axis is cut into parts, there is first a task
   for each part of each block, and then one for each block that adds its parts in order. */
INLINE int compute(struct args *args, i64 task, char *scratch) {
    const struct geometry *g = args->geometry;
    const i64 down = blocks(g->m, g->block_m), across = blocks(g->n, g->block_n);
    const i64 count = g->stacks * down * across, size = g->block_m * g->block_n;
    const i64 parts = blocks(g->k, g->part_k), part = quotient(task, count);
    const i64 block = task - part * count;
    const i64 row = quotient(block, across), stack = quotient(row, down);
    const i64 m0 = (row - stack * down) * g->block_m, n0 = (block - row * across) * g->block_n;
    const i64 rows = least(g->block_m, g->m - m0), columns = least(g->block_n, g->n - n0);
    real *c = parts == 1 ? (real *)scratch : args->workspace + (part < parts ? task : block) * size;
    real *const spare = (real *)scratch + size;
    if (part < parts) {
        const i64 k0 = part * g->part_k;
        const struct matrix a = operand(args, 0, stack), b = operand(args, 1, stack);
        multiply(g, &a, &b, c, m0, n0, k0, least(k0 + g->part_k, g->k), spare);
        if (parts > 1) return 0;
    }
    for (i64 p = 1; p < parts; p++)
        for (i64 i = 0; i < rows * g->block_n; i += LANES)
            *(vector *)(c + i) += *(vector *)(c + p * count * size + i);
    if (!g->is_turned)
        return args->epilogue(args->operands, stack * g->m + m0, n0, rows, columns, c, g->block_n);
    for (i64 j = 0; j < columns; j++)
        for (i64 i = 0; i < rows; i++) spare[j * rows + i] = c[i * g->block_n + j];
    return args->epilogue(args->operands, stack * g->n + n0, m0, columns, rows, spare, rows);
}

int KERNEL(char **raw, i64 task, char *scratch) {
    struct args *args = (struct args *)raw;
    const struct geometry *g = args->geometry;
    if (!args->epilogue) return pack_ahead(args, task), 0;
    i64 block = task * g->task_blocks, stop = block + g->task_blocks;
    if (g->task_blocks > 1)
        stop = least(stop, g->stacks * blocks(g->m, g->block_m) * blocks(g->n, g->block_n));
    int bad = 0;
    while (block < stop) bad |= compute(args, block++, scratch);
    return bad;
}
