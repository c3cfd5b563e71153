/* For matmul.c, after tiles.c and zeros.c: a block of a product, tile by tile. */

#define NEAR_ROWS 12 /* of b, that cover the time which a line takes from the second-level cache */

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

/* The largest tile, which packs a strip for the tiles below as it reads it. */
SEPARATE void packing_tile(struct tile *t, const struct stretch *s, real *to, const stored *b,
                           i64 b_row) {
    const int height = ROWS, vectors = VECTORS;
    struct sums sums;
    begin(height, vectors, &sums, t, s);
    const char *ahead = t->ahead;
    for (const i64 *step = s->steps; step != s->end; step++, b += b_row, to += STRIP) {
        __builtin_prefetch(ahead, 0, 2);
        ahead += t->ahead_step;
        prefetch_row(b + NEAR_ROWS * b_row, STRIP, 3);
        vector right[VECTORS];
        EACH_VECTOR AT(to + v * LANES) = right[v] = load(b + v * LANES);
        add_step(height, vectors, &sums, *step, (real *)right);
    }
    t->ahead = ahead;
    finish(height, vectors, &sums, t, s);
}

/* Returns where b is read once the steps before `k` are done: further down, or by the next task. */
INLINE i64 next_block(const struct geometry *g, const struct matrix *b, i64 n0, i64 k0, i64 k,
                      i64 k1) {
    const i64 n1 = n0 + g->block_n, row = k == k1 && n1 < g->n ? k0 : k;
    return row * b->rows.runs->stride + offset(b->columns, k < k1 ? n0 : n1 < g->n ? n1 : 0);
}

SEPARATE void multiply(const struct geometry *g, const struct matrix *a, const struct matrix *b,
                       real *c, i64 m0, i64 n0, i64 k0, i64 k1, real *spare) {
    const i64 count = least(g->block_m, g->m - m0), n1 = least(n0 + g->block_n, g->n);
    const i64 width = g->width, height = tile_height(width);
    const i64 b_row = b->rows.runs->stride, is_even = b->rows.count == 1 && is_dense(b->columns);
    real *const packed_b = spare + g->block_m * g->block_n;
    real *const packed_a = packed_b + g->block_k * width;
    i64 rows[count + 1], in_tile[ROWS], steps[g->block_k], b_rows[g->block_k];
    i64 strips[blocks(n1 - n0, width)];
    struct stretch stretches[quotient(g->block_k, g->segment_k) + 2];
    const real *const left = a->data;
    const stored *const data = b->data;
    struct tile t = {left, in_tile, .c_row = g->block_n, .ahead_step = g->ahead.step};
    locate(rows, a->rows, m0, count);
    if (g->skips_zeros) {
        rows[count] = rows[count - 1]; /* to fill a last pair */
        const i64 done = skipping_zeros(g, a, b, rows, count, c, n0, n1, k0, k1, spare);
        if ((n0 += done) == n1) return;
        c += done;
    }
    for (i64 j = n0, i = 0; j < n1; j += width) strips[i++] = offset(b->columns, j);
    for (int r = 0; r < ROWS; r++) in_tile[r] = r;
    for (i64 k = k0; k < k1; k += g->block_k) {
        const i64 depth = least(g->block_k, k1 - k);
        const struct stretch *const last =
            cut(stretches, steps, k - k0, k - k0 + depth, g->segment_k, k1 - k0, c, spare);
        locate(steps, a->columns, k, depth);
        locate(b_rows, b->rows, k, g->packs_b_from < n1 ? depth : 1);
        t.ahead = g->ahead.way == THROUGH_A
                      ? (const char *)(left + rows[0] + steps[0] + g->ahead.distance)
                      : (const char *)(data + b_rows[0] + strips[0] + g->ahead.distance);
        if (g->packs_a) pack_a(packed_a, left, rows, count, steps, depth);
        for (i64 top = 0; top < count; top += g->panel_m)
            for (i64 j = n0, *at = strips; j < n1; j += width) {
                const i64 vectors = (least(width, n1 - j) + LANES - 1) / LANES;
                const i64 packs = j >= g->packs_b_from;
                const stored *const source = data + b_rows[0] + *at++;
                const stored *next = source + g->ahead.distance;
                if (g->ahead.way == NEXT_STRIP)
                    next = data + (j + width < n1 ? b_rows[0] + *at
                                                  : next_block(g, b, n0, k0, k + depth, k1));
                const real *const strip = packs ? packed_b : (const real *)source;
                const i64 bottom = least(top + g->panel_m, count);
                const i64 is_full = width == STRIP && j + width <= n1 && top + ROWS <= bottom;
                const i64 tile_packs = packs && is_full && is_even;
                if (packs && !tile_packs) pack_b(packed_b, g, b, b_rows, depth, j, &t);
                t.b_row = packs ? width : b_row;
                for (i64 i = top, line = 0; i < bottom; i += height, line += LINE) {
                    if (g->packs_a) t.a = packed_a + i * depth;
                    else t.rows = rows + i;
                    t.count = least(height, bottom - i), t.at = i * g->block_n + j - n0;
                    if (g->ahead.way >= DOWN_B) {
                        t.ahead = (const char *)next + line;
                        t.ahead_step = line <= width * (i64)sizeof(stored) ? g->ahead.step : 0;
                    }
                    for (const struct stretch *s = stretches; s != last; s++) {
                        const i64 down = s->steps - steps;
                        if (tile_packs && i == top)
                            packing_tile(&t, s, packed_b + down * STRIP, source + down * b_row,
                                         b_row);
                        else
                            tiles[vectors - 1][(t.count - 1) / 2](&t, s, strip + down * t.b_row);
                    }
                }
            }
    }
}
