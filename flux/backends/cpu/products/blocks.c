/* For matmul.c, after tiles.c: a block of a product, tile by tile. */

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

SEPARATE void multiply(const struct geometry *g, const struct matrix *a, const struct matrix *b,
                       real *c, i64 m0, i64 n0, i64 k0, i64 k1, real *spare) {
    const i64 count = least(g->block_m, g->m - m0), n1 = least(n0 + g->block_n, g->n);
    const i64 width = g->width, height = 2 * width <= VECTORS * LANES ? THIN_ROWS : ROWS;
    real *const packed_b = spare + g->block_m * g->block_n;
    real *const packed_a = packed_b + g->block_k * width;
    i64 rows[count], in_tile[ROWS], steps[g->block_k], b_rows[g->block_k];
    i64 strips[blocks(n1 - n0, width)];
    struct stretch stretches[quotient(g->block_k, g->segment_k) + 2];
    const real *const left = a->data;
    const stored *const data = b->data;
    struct tile t = {left, in_tile, .c_row = g->block_n, .ahead_step = g->ahead.step};
    locate(rows, a->rows, m0, count);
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
                const real *const strip = packs ? packed_b : (const real *)source;
                if (packs) pack_b(packed_b, g, b, b_rows, depth, j, &t);
                t.b_row = packs ? width : b->rows.runs->stride;
                const i64 bottom = least(top + g->panel_m, count);
                for (i64 i = top, line = 0; i < bottom; i += height, line += LINE) {
                    if (g->packs_a) t.a = packed_a + i * depth;
                    else t.rows = rows + i;
                    t.count = least(height, bottom - i), t.at = i * g->block_n + j - n0;
                    if (g->ahead.way == DOWN_B) {
                        t.ahead = (const char *)(source + g->ahead.distance) + line;
                        t.ahead_step = line <= width * (i64)sizeof(stored) ? g->ahead.step : 0;
                    }
                    for (const struct stretch *s = stretches; s != last; s++) {
                        const real *const right = strip + (s->steps - steps) * t.b_row;
                        tiles[vectors - 1][(t.count - 1) / 2](&t, s, right);
                    }
                }
            }
    }
}
