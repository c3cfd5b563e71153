/* For blocks.c and pairs.c: tiles of sums that stay in registers, and the strips that they read.
 *
 * The largest tile is ROWS rows by VECTORS vectors. One half as wide has THIN_ROWS. Halves are
 * widened as their strip is packed. A block that ends inside a segment leaves its sums for the
 * next.
 */

#define STRIP (VECTORS * LANES) /* columns, of the widest */
#define AT(x) (*(vector *)(x))
/* One line more than the columns fill, as they may start within one. */
#define prefetch_row(row, columns, locality)                                                       \
    UNROLLED for (int at = 0; at <= (columns) * sizeof(stored); at += LINE)                        \
        __builtin_prefetch((const char *)(row) + at, 0, locality)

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

INLINE vector with_term(vector sum, real left, vector right) {
#ifdef PAIRS
#define SAME(lane, x) x
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"((vector){EACH_LANE(SAME, left)}), "v"(right));
    return sum;
#else
    return sum + left * right;
#endif
}

/* A tile at work, all of it in registers. */
struct sums {
    const real *row[THIN_ROWS];
    vector of[THIN_ROWS][VECTORS];
};

#define EACH_ROW UNROLLED for (int r = 0; r < height; r++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < vectors; v++)

INLINE void begin(const int height, const int vectors, struct sums *sums, const struct tile *t,
                  const struct stretch *s) {
    EACH_ROW {
        sums->row[r] = t->a + t->rows[r < height - 1 ? r : least(r, t->count - 1)];
        OPAQUE(sums->row[r]);
        EACH_VECTOR sums->of[r][v] = (vector){0};
    }
    if (!s->from) return;
    const real *c = s->from + t->at;
    EACH_ROW {
        EACH_VECTOR sums->of[r][v] = AT(c + v * LANES);
        c += t->c_row;
    }
}

INLINE void add_step(const int height, const int vectors, struct sums *sums, i64 step,
                     const real *b) {
    vector right[VECTORS];
    EACH_VECTOR right[v] = AT(b + v * LANES);
    EACH_ROW {
        const real left = sums->row[r][step];
        EACH_VECTOR sums->of[r][v] = with_term(sums->of[r][v], left, right[v]);
    }
}

INLINE void finish(const int height, const int vectors, struct sums *sums, const struct tile *t,
                   const struct stretch *s) {
    const i64 c_row = t->c_row;
    real *c = s->to + t->at;
    if (s->adds) EACH_ROW EACH_VECTOR sums->of[r][v] += AT(c + r * c_row + v * LANES);
    OPAQUE(c);
    EACH_ROW {
        EACH_VECTOR AT(c + v * LANES) = sums->of[r][v];
        c += c_row;
    }
}

INLINE void sum_tile(const int height, const int vectors, struct tile *t, const struct stretch *s,
                     const real *b) {
    struct sums sums;
    begin(height, vectors, &sums, t, s);
    /* A short tile has time to prefetch as much as it reads of b. */
    const int ahead_bytes = height < ROWS ? vectors * sizeof(vector) : 1;
    const char *ahead = t->ahead;
    for (const i64 *step = s->steps; step != s->end; step++, b += t->b_row) {
        UNROLLED for (int i = 0; i < ahead_bytes; i += LINE) __builtin_prefetch(ahead + i, 0, 2);
        ahead += t->ahead_step;
        add_step(height, vectors, &sums, *step, b);
    }
    t->ahead = ahead;
    finish(height, vectors, &sums, t, s);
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

INLINE i64 tile_height(i64 width) { return 2 * width <= STRIP ? THIN_ROWS : ROWS; }

/* Packing */

/* Copies LANES columns that each lie along memory, turning squares of them in registers. */
SEPARATE void pack_columns(real *to, i64 width, const stored *b, const i64 *columns, i64 depth,
                           struct tile *t) {
    for (i64 first = 0; first < depth; first += LANES) {
        const i64 k = least(first, depth - LANES);
        const char *ahead = t->ahead;
        vector square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++, ahead += t->ahead_step) {
            __builtin_prefetch(ahead, 0, 2);
            square[i] = load(b + k + columns[i]);
        }
        t->ahead = ahead;
        transpose(square);
        real *row = to + k * width;
        UNROLLED for (int i = 0; i < LANES; i++, row += width) AT(row) = square[i];
    }
}

/* Copies a strip of b so that a tile reads it in order, and fills up its last vector. */
SEPARATE void pack_b(real *to, const struct geometry *g, const struct matrix *b, const i64 *rows,
                     i64 depth, i64 first, struct tile *t) {
    const i64 width = g->width, count = least(width, g->n - first), whole = count / LANES * LANES;
    const stored *const data = b->data;
    const struct run run = *b->columns.runs;
    if (run.stride == 1 && (b->columns.count == 1 || run.size % width == 0)) {
        for (i64 k = 0, start = offset(b->columns, first); k < depth; k++, to += width) {
            const stored *const from = data + rows[k] + start;
            UNROLLED for (int j = 0; j < STRIP; j += LANES)
                if (j < whole) AT(to + j) = load(from + j);
            if (whole == count) continue;
#pragma omp simd
            for (int j = 0; j < LANES; j++)
                to[whole + j] = j < (int)(count - whole) ? widened(from[whole + j]) : 0;
        }
        return;
    }
    i64 columns[STRIP], padded = count;
    locate(columns, b->columns, first, count);
    for (; padded % LANES; padded++) columns[padded] = columns[0];
    if (is_dense(b->rows) && depth >= LANES)
        for (i64 j = 0; j < padded; j += LANES)
            pack_columns(to + j, width, data + rows[0], columns + j, depth, t);
    else
        for (i64 j = 0; j < padded; j++)
            for (i64 k = 0; k < depth; k++) to[k * width + j] = widened(data[columns[j] + rows[k]]);
}

/* The result is strip after strip. */
static void pack_ahead(const struct args *args, i64 task) {
    const struct geometry *g = args->geometry;
    const i64 down = blocks(g->k, g->block_k), j = task / down * g->width;
    const i64 k = task % down * g->block_k, depth = least(g->block_k, g->k - k);
    i64 rows[depth];
    const struct matrix b = operand(args, 1, 0);
    struct tile idle = {.ahead = (const char *)rows};
    locate(rows, b.rows, k, depth);
    pack_b((real *)args->factors[0] + j * g->k + k * g->width, g, &b, rows, depth, j, &idle);
}

/* Segments */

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
