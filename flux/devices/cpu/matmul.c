/* The matrix product, for any shapes and strides. A generated epilogue finishes each block.
 *
 * Defined before this file: the type `real`, VECTOR_BYTES, and the tile of ROWS rows by VECTORS
 * vectors that is held in registers.
 */

typedef __INT64_TYPE__ i64;
typedef real vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));

#define LANES ((i64)(VECTOR_BYTES / sizeof(real)))
#define WIDTH (VECTORS * LANES)
#define UNROLLED _Pragma("GCC unroll 16")
/* Hides where a value came from, or GCC rewrites the addresses and runs out of registers. */
#define OPAQUE(x) __asm__("" : "+r"(x))
#define SEPARATE static __attribute__((noinline))

/* The fields of `Geometry` in products.py, then each matrix's offset in a and in b. */
struct geometry {
    i64 m, n, k, a_row, a_column, b_row, b_column, stacks;
    i64 block_m, block_n, block_k, part_k, packs_a, packs_b, ahead, ahead_row, ahead_step;
    struct { i64 a, b; } offsets[];
};

struct args {
    const struct geometry *geometry;
    int (*epilogue)(char **operands, i64 stack, i64 m0, i64 n0, i64 rows, i64 columns, real *c);
    real *partials;
    const real *a, *b;
    char *operands[];
};

static inline i64 least(i64 a, i64 b) { return a < b ? a : b; }
static inline i64 blocks(i64 length, i64 block) { return (length + block - 1) / block; }

/* c = a b, or c += a b. Rows of a past `rows` repeat its last, so edges need no other code. */
SEPARATE void tile(i64 depth, i64 rows, const real *a, i64 a_row, i64 a_column, const real *b,
                   i64 b_row, real *c, i64 c_row, int adds, const real *ahead, i64 ahead_step) {
    const real *row[ROWS];
    vector sum[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < ROWS; r++) {
        row[r] = a + least(r, rows - 1) * a_row;
        OPAQUE(row[r]);
        UNROLLED for (int v = 0; v < VECTORS; v++) sum[r][v] = (vector){0};
    }
    const real *const end = ahead + depth * ahead_step; /* a counter of its own would not get a register */
    for (i64 at = 0; ahead != end; at += a_column, b += b_row, ahead += ahead_step) {
        OPAQUE(at);
        __builtin_prefetch(ahead, 0, 2);
        vector right[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) right[v] = ((const vector *)b)[v];
        UNROLLED for (int r = 0; r < ROWS; r++) {
            const real left = row[r][at];
            UNROLLED for (int v = 0; v < VECTORS; v++) sum[r][v] += left * right[v];
        }
    }
    UNROLLED for (int r = 0; r < ROWS; r++, c += c_row)
        UNROLLED for (int v = 0; v < VECTORS; v++)
            ((vector *)c)[v] = adds ? ((vector *)c)[v] + sum[r][v] : sum[r][v];
}

/* Copies a strip of b so that the tile reads it in order, with zeros past its last column. */
SEPARATE void pack_b(real *to, const real *b, i64 depth, i64 columns, i64 b_row, i64 b_column) {
    if (b_column == 1 && columns == WIDTH) {
        for (i64 k = 0; k < depth; k++, to += WIDTH, b += b_row)
            UNROLLED for (int v = 0; v < VECTORS; v++) ((vector *)to)[v] = ((const vector *)b)[v];
        return;
    }
    if (columns < WIDTH) __builtin_memset(to, 0, depth * WIDTH * sizeof(real));
    for (i64 j = 0; j < columns; j++)
        for (i64 k = 0; k < depth; k++) to[k * WIDTH + j] = b[k * b_row + j * b_column];
}

/* Copies a block of a transposed a, tile by tile. Left in place, it would thrash the cache. */
SEPARATE void pack_a(real *to, const real *a, i64 depth, i64 rows, i64 a_column) {
    for (i64 k = 0; k < depth; k++, a += a_column, to += ROWS) {
        i64 i = 0;
        for (; i + ROWS <= rows; i += ROWS)
            __builtin_memcpy(to + i * depth, a + i, ROWS * sizeof(real));
        for (i64 r = 0; i + r < rows; r++) to[i * depth + r] = a[i + r];
    }
}

/* c = a b for one block of c, over `k` steps of the inner axis. */
SEPARATE void multiply(const struct geometry *g, const real *a, const real *b, real *c, i64 rows,
                       i64 columns, i64 k, real *spare) {
    real *packed_b = spare, *packed_a = spare + g->block_k * WIDTH;
    for (i64 k0 = 0; k0 < k; k0 += g->block_k) {
        const i64 depth = least(g->block_k, k - k0);
        const real *left = a + k0 * g->a_column;
        if (g->packs_a) pack_a(packed_a, left, depth, rows, g->a_column);
        for (i64 j = 0; j < columns; j += WIDTH) {
            const real *right = b + k0 * g->b_row + j * g->b_column;
            i64 b_row = g->b_row;
            if (g->packs_b) {
                pack_b(packed_b, right, depth, least(WIDTH, columns - j), b_row, g->b_column);
                right = packed_b, b_row = WIDTH;
            }
            for (i64 i = 0; i < rows; i += ROWS) {
                const real *from = g->packs_a ? packed_a + i * depth : left + i * g->a_row;
                tile(depth, rows - i, from, g->packs_a ? 1 : g->a_row,
                     g->packs_a ? ROWS : g->a_column, right, b_row, c + i * g->block_n + j,
                     g->block_n, k0 > 0, left + g->ahead + i * g->ahead_row, g->ahead_step);
            }
        }
    }
}

/* A task is one block of the result. If the inner axis is cut into parts, there is first a task
   for each part of each block, and then one for each block that adds its parts in order. */
int KERNEL(char **raw, i64 task, char *scratch) {
    struct args *args = (struct args *)raw;
    const struct geometry *g = args->geometry;
    const i64 down = blocks(g->m, g->block_m), across = blocks(g->n, g->block_n);
    const i64 count = g->stacks * down * across, size = g->block_m * g->block_n;
    const i64 parts = blocks(g->k, g->part_k), part = task / count, block = task % count;
    const i64 stack = block / (down * across);
    const i64 m0 = block / across % down * g->block_m, n0 = block % across * g->block_n;
    const i64 rows = least(g->block_m, g->m - m0), columns = least(g->block_n, g->n - n0);
    real *c = parts == 1 ? (real *)scratch : args->partials + task % (parts * count) * size;
    if (part < parts) {
        const i64 k0 = part * g->part_k;
        multiply(g, args->a + g->offsets[stack].a + m0 * g->a_row + k0 * g->a_column,
                 args->b + g->offsets[stack].b + k0 * g->b_row + n0 * g->b_column, c, rows,
                 columns, least(g->part_k, g->k - k0), (real *)scratch + size);
        if (parts > 1) return 0;
    }
    for (i64 p = 1; p < parts; p++)
        for (i64 i = 0; i < rows * g->block_n; i += LANES)
            *(vector *)(c + i) += *(vector *)(c + p * count * size + i);
    return args->epilogue(args->operands, stack, m0, n0, rows, columns, c);
}
