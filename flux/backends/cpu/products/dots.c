/* For matmul.c: a block of the product of one row with halves whose columns lie along memory, as
 * those of a tied embedding do. Turning them would take twice as long as reading them.
 *
 * So this alone sums in an order of its own. The terms of a part are dealt out to LANES sums, which
 * are then added one by one.
 */

#define TOGETHER 4 /* columns, so that no sum waits for its last term */
#define LEAD 4096  /* bytes, by which prefetching runs further ahead */

/* Leaves the LANES sums of each of some columns, of which those past `count` repeat the last. */
INLINE void deal(vector *sums, const real *a, const stored *b, i64 b_column, i64 count, i64 depth) {
    const stored *column[TOGETHER];
    vector sum[TOGETHER];
    UNROLLED for (int j = 0; j < TOGETHER; j++)
        column[j] = b + least(j, count - 1) * b_column, sum[j] = (vector){0};
    const i64 is_whole = b_column < depth + LANES;
    const i64 across = is_whole ? LANES : b_column, down = is_whole ? TOGETHER * LANES : LANES;
    const stored *ahead = b + TOGETHER * b_column + is_whole * LEAD / sizeof(stored);
    i64 k = 0;
    for (; k + LANES <= depth; k += LANES, ahead += down)
        UNROLLED for (int j = 0; j < TOGETHER; j++) {
            __builtin_prefetch(ahead + j * across);
            sum[j] += *(const vector *)(a + k) * load(column[j] + k);
        }
    UNROLLED for (int j = 0; j < TOGETHER; j++) sums[j] = sum[j];
    for (int lane = 0; k < depth; k++, lane++)
        for (int j = 0; j < TOGETHER; j++) sums[j][lane] += a[k] * widened(column[j][k]);
}

SEPARATE void multiply(const struct geometry *g, const struct matrix *a, const struct matrix *b,
                       real *c, i64 m0, i64 n0, i64 k0, i64 k1, real *spare) {
    const i64 count = least(g->block_n, g->n - n0), b_column = b->columns.runs->stride;
    const real *const left = (const real *)a->data + k0;
    const stored *const right = (const stored *)b->data + k0 + n0 * b_column;
    for (i64 first = 0; first < count; first += LANES) {
        vector sums[LANES];
        for (int i = 0; i < LANES; i += TOGETHER) {
            const i64 j = least(first + i, count - 1);
            deal(sums + i, left, right + j * b_column, b_column, count - j, k1 - k0);
        }
        transpose(sums);
        UNROLLED for (int i = 1; i < LANES; i++) sums[0] += sums[i];
        *(vector *)(c + first) = sums[0];
    }
}

static void pack_ahead(const struct args *args, i64 task) {}
