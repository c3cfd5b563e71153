/* For blocks.c: a block of a product whose left operand is mostly zeros, as after a relu.
 *
 * A tile passes over each step at which its rows are all zero. A finite number times zero adds
 * nothing, so the sums are the same, and a strip that is not finite has no step passed over.
 * Few rows are more often all zero than many, so this tile is low and two strips wide.
 */

#define LOW_ROWS 2
#define WIDE_VECTORS (2 * VECTORS)
#define WIDE (2 * STRIP)
#define DEPTH 64      /* steps at a time, each with a bit in one word */
#define SAMPLES 8     /* of the left operand, from which a task decides */
#define MOST_LIVE 0.8 /* of the steps. With more, the tall tiles are quicker. */

#define BIT(lane, first) 1U << (first + lane)
#define ACROSS(lane, side) (lane ^ side) % LANES

/* Returns a bit for each of 32 steps at which either row is not zero. */
INLINE u32 live_among(const real *upper, const real *lower) {
    indices live = {0};
    UNROLLED for (int k = 0; k < 32; k += LANES) {
        const indices either = (indices)AT(upper + k) | (indices)AT(lower + k);
        live |= ((vector)either != 0) & (indices){EACH_LANE(BIT, k)};
    }
#define GATHER(side) \
    if (side < LANES) live |= SHUFFLE(indices, live, live, EACH_LANE(ACROSS, side));
    GATHER(8) GATHER(4) GATHER(2) GATHER(1)
    return live[0];
}

INLINE u64 all_steps(i64 depth) { return ~0ULL >> (DEPTH - depth); }

/* The same for up to DEPTH steps. A ragged end counts as live. */
SEPARATE u64 live_steps(const real *a, const i64 *rows, i64 depth) {
    const real *const upper = a + rows[0], *const lower = a + rows[1];
    const u64 first = depth < 32 ? ~0U : live_among(upper, lower);
    const u64 second = depth < 64 ? ~0U : live_among(upper + 32, lower + 32);
    return (first | second << 32) & all_steps(depth);
}

/* Returns how many steps from `k` on lie side by side in a, before `stop` and up to DEPTH. */
INLINE i64 depth_at(const struct matrix *a, i64 k, i64 stop) {
    const i64 run = a->columns.runs->size;
    return least(least(DEPTH, stop - k), run - k % run);
}

SEPARATE int is_mostly_zeros(const struct matrix *a, const i64 *rows, i64 count, i64 k0, i64 k1) {
    i64 live = 0, seen = 0;
    for (i64 i = 0; i < SAMPLES; i++) {
        const i64 k = k0 + (k1 - k0) * i / SAMPLES / DEPTH * DEPTH, depth = depth_at(a, k, k1);
        const i64 *const pair = rows + (count - 1) * i / SAMPLES;
        const real *const left = (const real *)a->data + offset(a->columns, k);
        live += __builtin_popcountll(live_steps(left, pair, depth));
        if (live == (seen += depth)) return 0; /* most operands have no zeros, and cost one look */
    }
    return live <= MOST_LIVE * seen;
}

SEPARATE int is_finite(const real *strip, i64 depth) {
    indices differs = {0};
    for (; depth--; strip += STRIP)
        UNROLLED for (int j = 0; j < STRIP; j += LANES)
            differs |= (indices)(AT(strip + j) - AT(strip + j));
    for (int lane = 0; lane < LANES; lane++)
        if (differs[lane]) return 0;
    return 1;
}

INLINE void low_tile(const real *a, const i64 *rows, const real *b, u64 live, real *c, i64 c_row,
                     int resumes) {
    const int height = LOW_ROWS, vectors = WIDE_VECTORS;
    const real *const row[] = {a + rows[0], a + rows[1]};
    vector sum[LOW_ROWS][WIDE_VECTORS];
    if (resumes) EACH_ROW EACH_VECTOR sum[r][v] = AT(c + r * c_row + v * LANES);
    else EACH_ROW EACH_VECTOR sum[r][v] = (vector){0};
    for (; live; live &= live - 1) {
        const i64 k = __builtin_ctzll(live);
        const real *step = b + k * STRIP;
        OPAQUE(step);
        EACH_VECTOR {
            vector right = AT(step + v / VECTORS * DEPTH * STRIP + v % VECTORS * LANES);
            OPAQUE_VECTOR(right); /* or each row would load it */
            EACH_ROW sum[r][v] += row[r][k] * right;
        }
    }
    EACH_ROW EACH_VECTOR AT(c + r * c_row + v * LANES) = sum[r][v];
}

/* Copies two strips, one after the other, and tells whether they are finite. */
INLINE int pack_wide(real *to, const struct geometry *g, const struct matrix *b, const i64 *rows,
                     i64 depth, i64 first) {
    struct tile idle = {.ahead = (const char *)to};
    pack_b(to, g, b, rows, depth, first, &idle);
    pack_b(to + DEPTH * STRIP, g, b, rows, depth, first + STRIP, &idle);
    return is_finite(to, depth) && is_finite(to + DEPTH * STRIP, depth);
}

/* Sums one segment for the columns from n0 to n1. */
SEPARATE void sum_live(const struct geometry *g, const struct matrix *a, const struct matrix *b,
                       const i64 *rows, i64 count, real *c, i64 n0, i64 n1, i64 k0, i64 k1,
                       real *packed) {
    const i64 pairs = blocks(count, LOW_ROWS), b_row = b->rows.runs->stride;
    /* Each tile asks for its share of the rows of b that come next. */
    const i64 share = g->ahead.way == NEXT_STRIP && is_dense(b->columns) ? blocks(DEPTH, pairs) : 0;
    i64 b_rows[DEPTH];
    u64 live[pairs];
    for (i64 k = k0, depth; k < k1; k += depth) {
        const real *const left = (const real *)a->data + offset(a->columns, k);
        depth = depth_at(a, k, k1);
        locate(b_rows, b->rows, k, depth);
        for (i64 i = 0; i < pairs; i++) live[i] = live_steps(left, rows + i * LOW_ROWS, depth);
        for (i64 j = n0; j < n1; j += WIDE) {
            const u64 needed = pack_wide(packed, g, b, b_rows, depth, j) ? 0 : all_steps(depth);
            const stored *const next = (const stored *)b->data + b_rows[0] + depth * b_row + j;
            for (i64 i = 0; i < pairs; i++) {
                for (i64 row = i * share; row < least((i + 1) * share, DEPTH); row++)
                    prefetch_row(next + row * b_row, WIDE, 2);
                real *const sums = c + i * LOW_ROWS * g->block_n + j - n0;
                low_tile(left, rows + i * LOW_ROWS, packed, live[i] | needed, sums, g->block_n,
                         k > k0);
            }
        }
    }
}

/* Multiplies as many of a block's first columns as gain by it, and returns how many those are. */
SEPARATE i64 skipping_zeros(const struct geometry *g, const struct matrix *a,
                            const struct matrix *b, const i64 *rows, i64 count, real *c, i64 n0,
                            i64 n1, i64 k0, i64 k1, real *spare) {
    const i64 columns = (n1 - n0) / WIDE * WIDE;
    if (!columns || count < ROWS || !is_mostly_zeros(a, rows, count, k0, k1)) return 0;
    for (i64 k = k0; k < k1; k += g->segment_k) {
        sum_live(g, a, b, rows, count, k == k0 ? c : spare, n0, n0 + columns, k,
                 least(k + g->segment_k, k1), spare + g->block_m * g->block_n);
        for (i64 i = 0; k > k0 && i < count * g->block_n; i += g->block_n)
            for (i64 j = i; j < i + columns; j += LANES) AT(c + j) += AT(spare + j);
    }
    return columns;
}
