/* For matmul.c, after tiles.c: a block of a product whose operands are rounded to bfloat16.
 *
 * Each two neighbours along the inner axis are packed into one word. One instruction multiplies
 * both and adds them to a float32 sum, so to a tile the inner axis is half as long.
 */

#define STAGED 32 /* rows of b that are packed as float32 at a time, to stay in the cache */

typedef short halves __attribute__((vector_size(sizeof(vector))));

/* Returns the lanes of `low`, and then those of `high`. */
INLINE vector rounded(vector low, vector high) {
    __asm__("vcvtne2ps2bf16 %0, %1, %0" : "+v"(low) : "v"(high));
    return low;
}

/* Returns for each lane its pair of `even` and `odd`. */
INLINE vector paired(vector even, vector odd) {
#define BOTH(lane, x) lane, LANES + lane
    const halves apart = (halves)rounded(even, odd);
    return (vector)SHUFFLE(halves, apart, apart, EACH_LANE(BOTH, 0));
}

/* Returns `count` elements of `from`, which lie at `places`, and then zeros. */
INLINE vector gathered(const real *from, const i64 *places, i64 count) {
    vector found = {0};
    for (i64 i = 0; i < least(count, LANES); i++) found[i] = from[places[i]];
    return found;
}

/* Tells whether there are LANES of `places`, side by side. */
INLINE int are_adjacent(const i64 *places, i64 count) {
    i64 differs = count < LANES;
    if (!differs)
        for (int i = 0; i < LANES; i++) differs |= places[i] - places[0] - i;
    return !differs;
}

INLINE vector fetched(const real *from, const i64 *places, i64 count, int is_adjacent) {
    return is_adjacent ? *(const vector *)(from + *places) : gathered(from, places, count);
}

/* Packs a block of a by rows or by columns, as it lies. `rows` and `steps` become the copy's. */
SEPARATE void pair_a(real *to, const struct matrix *a, i64 *rows, i64 count, i64 *steps,
                     i64 depth) {
    const real *const data = a->data;
    const vector zeros = {0};
    const i64 pairs = (depth + 1) / 2, is_transposed = a->columns.runs->stride != 1;
    const i64 length = is_transposed ? count : pairs;
    const i64 pitch = (blocks(length, LANES) | 1) * LANES; /* odd, to use every set of the cache */
    char adjacent[blocks(is_transposed ? count : depth, LANES) + 1];
    if (is_transposed) {
        for (i64 i = 0; i < count; i += LANES)
            adjacent[i / LANES] = are_adjacent(rows + i, count - i);
        for (i64 k = 0; k < depth; k += 2)
            for (i64 i = 0; i < count; i += LANES) {
                const i64 left = count - i, is_run = adjacent[i / LANES];
                const vector even = fetched(data + steps[k], rows + i, left, is_run);
                const vector odd =
                    k + 1 < depth ? fetched(data + steps[k + 1], rows + i, left, is_run) : zeros;
                *(vector *)(to + k / 2 * pitch + i) = paired(even, odd);
            }
    } else {
        for (i64 k = 0; k < depth + LANES; k += LANES)
            adjacent[k / LANES] = k < depth && are_adjacent(steps + k, depth - k);
        for (i64 i = 0; i < count; i++)
            for (i64 k = 0, j = LANES; k < depth; k += 2 * LANES, j += 2 * LANES) {
                const real *const row = data + rows[i];
                *(vector *)(to + i * pitch + k / 2) =
                    rounded(fetched(row, steps + k, depth - k, adjacent[k / LANES]),
                            fetched(row, steps + j, depth - j, adjacent[j / LANES]));
            }
    }
    for (i64 i = 0; i < count; i++) rows[i] = is_transposed ? i : i * pitch;
    for (i64 k = 0; k < pairs; k++) steps[k] = is_transposed ? k * pitch : k;
}

SEPARATE void pair_b(real *to, const struct geometry *g, const struct matrix *b, const i64 *rows,
                     i64 depth, i64 first) {
    vector staged[STAGED * VECTORS];
    struct tile idle = {.ahead = (const char *)staged};
    const i64 pitch = g->width / LANES, vectors = blocks(least(g->width, g->n - first), LANES);
    for (i64 top = 0; top < depth; top += STAGED) {
        const i64 count = least(STAGED, depth - top);
        pack_b((real *)staged, g, b, rows + top, count, first, &idle);
        for (i64 k = 0; k < count; k += 2, to += g->width)
            for (i64 v = 0; v < vectors; v++) {
                const vector *const even = staged + k * pitch + v;
                ((vector *)to)[v] = paired(*even, k + 1 < count ? even[pitch] : (vector){0});
            }
    }
}

SEPARATE void multiply(const struct geometry *g, const struct matrix *a, const struct matrix *b,
                       real *c, i64 m0, i64 n0, i64 k0, i64 k1, real *spare) {
    const i64 count = least(g->block_m, g->m - m0), n1 = least(n0 + g->block_n, g->n);
    const i64 width = g->width, height = tile_height(width);
    real *const packed_b = spare + g->block_m * g->block_n;
    real *const packed_a = packed_b + g->block_k * width;
    i64 rows[count], steps[g->block_k], b_rows[g->block_k];
    struct stretch stretches[quotient(g->block_k, g->segment_k) + 2];
    struct tile t = {packed_a, .b_row = width, .c_row = g->block_n};
    for (i64 k = k0; k < k1; k += g->block_k) {
        const i64 depth = least(g->block_k, k1 - k), first = (k - k0) / 2;
        const struct stretch *const last = cut(stretches, steps, first, first + (depth + 1) / 2,
                                               (g->segment_k + 1) / 2, (k1 - k0 + 1) / 2, c, spare);
        locate(rows, a->rows, m0, count);
        locate(steps, a->columns, k, depth);
        locate(b_rows, b->rows, k, depth);
        pair_a(packed_a, a, rows, count, steps, depth);
        for (i64 j = n0; j < n1; j += width) {
            const i64 vectors = blocks(least(width, n1 - j), LANES);
            pair_b(packed_b, g, b, b_rows, depth, j);
            for (i64 i = 0; i < count; i += height) {
                t.rows = rows + i, t.ahead = (const char *)packed_b;
                t.count = least(height, count - i), t.at = i * g->block_n + j - n0;
                for (const struct stretch *s = stretches; s != last; s++) {
                    const real *const right = packed_b + (s->steps - steps) * width;
                    tiles[vectors - 1][(t.count - 1) / 2](&t, s, right);
                }
            }
        }
    }
}
