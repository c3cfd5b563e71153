/* For matmul.c: a block of the product of a few rows with halves whose columns lie along memory, as
 * those of a tied embedding do. Turning them would take twice as long as reading them.
 *
 * So this sums in an order of its own. The terms of a part are dealt out to LANES sums, which are
 * then added one by one.
 */

#define TOGETHER 4  /* columns, so that no sum waits for its last term */
#define MOST_ROWS 8 /* as FEW_ROWS in blocking.py */
#define LEAD 4096   /* bytes, by which prefetching runs further ahead */
#define EACH_ROW UNROLLED for (int r = 0; r < height; r++)
#define EACH_COLUMN UNROLLED for (int j = 0; j < TOGETHER; j++)

/* Leaves the sums of a few rows with some columns. Those past `count` repeat the last. */
INLINE void deal(const int height, vector *sums, const real *a, i64 a_row, const stored *b,
                 i64 b_column, i64 count, i64 depth) {
    const stored *column[TOGETHER];
    vector sum[VECTORS][TOGETHER] = {0};
    EACH_COLUMN column[j] = b + least(j, count - 1) * b_column;
    const i64 is_whole = b_column < depth + LANES;
    const i64 across = is_whole ? LANES : b_column, down = is_whole ? TOGETHER * LANES : LANES;
    const stored *ahead = b + TOGETHER * b_column + is_whole * LEAD / sizeof(stored);
    i64 k = 0;
    for (; k + LANES <= depth; k += LANES, ahead += down)
        EACH_COLUMN {
            __builtin_prefetch(ahead + j * across);
            const vector right = load(column[j] + k);
            EACH_ROW sum[r][j] += *(const vector *)(a + r * a_row + k) * right;
        }
    EACH_ROW EACH_COLUMN sums[r * LANES + j] = sum[r][j];
    if (k == depth) return;
    /* A row gets the same bits alone as among others, which scalar code would not promise. */
    vector left[VECTORS] = {0};
    stored rest[TOGETHER][LANES] = {0};
    for (int lane = 0; k < depth; k++, lane++) {
        EACH_ROW left[r][lane] = a[r * a_row + k];
        EACH_COLUMN rest[j][lane] = column[j][k];
    }
    EACH_ROW EACH_COLUMN sums[r * LANES + j] += left[r] * load(rest[j]);
}

SEPARATE void multiply(const struct geometry *g, const struct matrix *a, const struct matrix *b,
                       real *c, i64 m0, i64 n0, i64 k0, i64 k1, real *spare) {
    const i64 count = least(g->block_n, g->n - n0), depth = k1 - k0;
    const i64 a_row = a->rows.runs->stride, b_column = b->columns.runs->stride;
    for (i64 first = 0; first < count; first += LANES) {
        vector sums[MOST_ROWS * LANES];
        for (int i = 0; i < LANES; i += TOGETHER)
            for (i64 r = 0, j = least(first + i, count - 1), height; r < g->m; r += height) {
                const real *const left = (const real *)a->data + r * a_row + k0;
                const stored *const right = (const stored *)b->data + (n0 + j) * b_column + k0;
                vector *const to = sums + r * LANES + i;
#define DEAL(rows) deal(rows, to, left, a_row, right, b_column, count - j, depth), height = rows
                if (r + VECTORS <= g->m) DEAL(VECTORS); /* as many as the registers have room for */
                else if (r + 2 <= g->m) DEAL(2);
                else DEAL(1);
            }
        for (i64 r = 0; r < g->m; r++) {
            vector square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) square[i] = sums[r * LANES + i];
            transpose(square);
            UNROLLED for (int i = 1; i < LANES; i++) square[0] += square[i];
            *(vector *)(c + r * g->block_n + first) = square[0];
        }
    }
}

static void pack_ahead(const struct args *args, i64 task) {}
