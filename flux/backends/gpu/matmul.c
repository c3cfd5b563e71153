/* c = a @ b, for stacks of matrices with any strides. Each $-word is filled in beforehand.

   A group of 16 x 16 threads makes one tile of one matrix, from one part of the inner axis. It
   brings both operands into its own memory, 16 terms at a time, and each thread sums a few rows
   by a few columns of the tile in registers. */
KERNEL NAME(ARRAY($T, a, ALONE), ARRAY($B, b, ALONE), ARRAY($T, c, ALONE),
            i64 rows, i64 columns, i64 depth, i64 part_depth, i64 parts, i64 inner_stack,
            i64 a_outer, i64 a_inner, i64 a_row, i64 a_term,
            i64 b_outer, i64 b_inner, i64 b_term, i64 b_column,
            i64 c_outer, i64 c_inner, i64 c_row, i64 c_column, i64 c_part) {
    typedef $place place;
    enum { SIDE = 16, ROWS = $rows, COLUMNS = $columns, HIGH = SIDE * ROWS, WIDE = SIDE * COLUMNS };
    BIND($T, a, ALONE) BIND($B, b, ALONE) BIND($T, c, ALONE)
    /* The spare column keeps a transposed store from meeting in one bank. */
    LOCAL $T a_tile[SIDE][HIGH + 1];
    LOCAL $T b_tile[SIDE][WIDE + 1];

    const u32 across = (columns + WIDE - 1) / WIDE, down = (rows + HIGH - 1) / HIGH;
    const u32 layer = GROUP / across / down, matrix = layer / (u32)parts;
    const place left = (place)(GROUP % across) * WIDE, top = (place)(GROUP / across % down) * HIGH;
    const place part = layer % (u32)parts;
    const place outer = matrix / (u32)inner_stack, inner = matrix % (u32)inner_stack;
    const place first = part * part_depth;
    const place last = first + part_depth < depth ? first + part_depth : depth;
    GLOBAL const $T *const a_matrix = a + outer * a_outer + inner * a_inner;
    GLOBAL const $B *const b_matrix = b + outer * b_outer + inner * b_inner;
    const i32 x = THREAD % SIDE, y = THREAD / SIDE;

    $T sums[ROWS][COLUMNS];
    #pragma unroll
    for (i32 i = 0; i < ROWS * COLUMNS; i++) sums[i / COLUMNS][i % COLUMNS] = 0;

    for (place start = first; start < last; start += SIDE) {
        /* Neighbouring threads read along whichever axis is closer in memory. */
        #pragma unroll
        for (i32 i = 0; i < ROWS; i++) {
            const i32 k = $a_along_terms ? x : y, r = i * SIDE + ($a_along_terms ? y : x);
            const place row = top + r, term = start + k;
            const i32 is_inside = (row < (place)rows) & (term < last);
            a_tile[k][r] = is_inside ? a_matrix[row * (place)a_row + term * (place)a_term] : 0;
        }
        #pragma unroll
        for (i32 j = 0; j < COLUMNS; j++) {
            const i32 k = $b_along_terms ? x : y, s = j * SIDE + ($b_along_terms ? y : x);
            const place column = left + s, term = start + k;
            const i32 is_inside = (column < (place)columns) & (term < last);
            const place at = term * (place)b_term + column * (place)b_column;
            b_tile[k][s] = is_inside ? $widen(b_matrix[at]) : 0;
        }
        BARRIER;
        #pragma unroll
        for (i32 k = 0; k < SIDE; k++) {
            #pragma unroll
            for (i32 n = 0; n < ROWS * COLUMNS; n++) {
                const i32 i = n / COLUMNS, j = n % COLUMNS;
                sums[i][j] = MULADD(a_tile[k][i * SIDE + y], b_tile[k][j * SIDE + x], sums[i][j]);
            }
        }
        BARRIER;
    }

    GLOBAL $T *const c_matrix = c + outer * c_outer + inner * c_inner + part * c_part;
    #pragma unroll
    for (i32 n = 0; n < ROWS * COLUMNS; n++) {
        const i32 i = n / COLUMNS, j = n % COLUMNS;
        const place row = top + i * SIDE + y, column = left + j * SIDE + x;
        if ((row < (place)rows) & (column < (place)columns))
            c_matrix[row * (place)c_row + column * (place)c_column] = sums[i][j];
    }
}
