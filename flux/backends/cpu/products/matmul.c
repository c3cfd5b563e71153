/* The matrix product, for any shapes and strides. A generated epilogue finishes each block.
 *
 * Rows and columns may each span several axes, so the windows of a convolution are a matrix
 * where they lie. vectors.h comes before this file. After it comes one that multiplies a block:
 * blocks.c, pairs.c, few_rows.c or dots.c.
 *
 * But for dots.c, every element is summed in one order, whatever the tile and the blocks. The
 * inner axis is cut into parts, and each part into segments. A segment's terms are added one by
 * one, then a part's segments, then the parts.
 */

enum way { THROUGH_A, THROUGH_B, DOWN_B, NEXT_STRIP }; /* as `Way` in blocking.py */

/* The fields of `Blocking` in blocking.py. Then for each operand, where its stack, its rows and its
   columns lie among the runs. */
struct geometry {
    i64 stacks, m, n, k, part_k, segment_k, block_m, block_n, block_k, width, panel_m;
    i64 packs_a, packs_b_from;
    struct { i64 way, distance, step; } ahead;
    i64 task_blocks, is_turned, skips_zeros;
    struct { i64 first, count; } axes[2][3];
    struct run { i64 size, stride; } runs[];
};

struct args {
    const struct geometry *geometry;
    int (*epilogue)(char **operands, i64 m0, i64 n0, i64 rows, i64 columns, real *c, i64 c_row);
    real *workspace;
    char *factors[2];
    char *operands[];
};

/* Several runs counted as one axis, innermost first. */
struct axis { const struct run *runs; i64 count; };
struct matrix { const void *data; struct axis rows, columns; };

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
    const i64 size = factor ? sizeof(stored) : sizeof(real);
    return (struct matrix){args->factors[factor] + offset(axis_of(g, factor, 0), stack) * size,
                           axis_of(g, factor, 1 + turned), axis_of(g, factor, 2 - turned)};
}

/* c = a b for the block of c at (m0, n0), over the inner axis from k0 to k1. */
SEPARATE void multiply(const struct geometry *g, const struct matrix *a, const struct matrix *b,
                       real *c, i64 m0, i64 n0, i64 k0, i64 k1, real *spare);
/* Packs one block of b ahead of the products that share it. */
static void pack_ahead(const struct args *args, i64 task);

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
