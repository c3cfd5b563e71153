/* c = a @ b, where c is too small to fill the GPU, so that the time is nearly all waiting.

   A group makes a tile of 16 x 16. It fetches long stretches of both operands at once, so that it
   waits for memory only a few times. Its threads form 16 teams, which each take every 16th term,
   with 4 x 4 sums to a thread, and at the end the teams' tiles are added. */
KERNEL NAME(ARRAY($T, a, ALONE), ARRAY($B, b, ALONE), ARRAY($T, c, ALONE),
            i64 rows, i64 columns, i64 depth, i64 a_row, i64 a_term, i64 b_term, i64 b_column,
            i64 c_row, i64 c_column) {
    enum { SIDE = 16, TURNS = $turns, STRETCH = SIDE * TURNS, PITCH = SIDE + 1 };
    enum { OPERAND = STRETCH * PITCH, TOTALS = SIDE * (SIDE * SIDE + 1) };
    LOCAL $T memory[2 * OPERAND > TOTALS ? 2 * OPERAND : TOTALS];
    $T *const a_tile = memory, *const b_tile = memory + OPERAND;

    const u32 across = ((u32)columns + SIDE - 1) / SIDE;
    const i32 left = GROUP % across * SIDE, top = GROUP / across * SIDE;
    const i32 x = THREAD % SIDE, y = THREAD / SIDE;
    /* Neighbouring threads read along whichever axis is closer in memory. */
    const i32 a_k = $a_along_terms ? x : y, r = $a_along_terms ? y : x;
    const i32 b_k = $b_along_terms ? x : y, s = $b_along_terms ? y : x;

    $T sums[4][4] = {};
    for (i32 start = 0; start < (i32)depth; start += STRETCH) {
        $T from_a[TURNS], from_b[TURNS];
        #pragma unroll
        for (i32 turn = 0; turn < TURNS; turn++) {
            const i32 i = start + turn * SIDE + a_k, j = start + turn * SIDE + b_k;
            const i32 in_a = (top + r < (i32)rows) & (i < (i32)depth);
            const i32 in_b = (left + s < (i32)columns) & (j < (i32)depth);
            from_a[turn] = in_a ? a[(top + r) * (i32)a_row + i * (i32)a_term] : 0;
            from_b[turn] = in_b ? $widen(b[j * (i32)b_term + (left + s) * (i32)b_column]) : 0;
        }
        #pragma unroll
        for (i32 turn = 0; turn < TURNS; turn++) {
            a_tile[(turn * SIDE + a_k) * PITCH + r] = from_a[turn];
            b_tile[(turn * SIDE + b_k) * PITCH + s] = from_b[turn];
        }
        BARRIER;
        #pragma unroll
        for (i32 turn = 0; turn < TURNS; turn++) {
            const $T *const a_terms = a_tile + (turn * SIDE + y) * PITCH + x / 4 * 4;
            const $T *const b_terms = b_tile + (turn * SIDE + y) * PITCH + x % 4 * 4;
            #pragma unroll
            for (i32 n = 0; n < 16; n++)
                sums[n / 4][n % 4] = MULADD(a_terms[n / 4], b_terms[n % 4], sums[n / 4][n % 4]);
        }
        BARRIER;
    }

    #pragma unroll
    for (i32 n = 0; n < 16; n++)
        memory[y * (TOTALS / SIDE) + (x / 4 * 4 + n / 4) * SIDE + x % 4 * 4 + n % 4] = sums[n / 4][n % 4];
    BARRIER;
    $T total = 0;
    #pragma unroll
    for (i32 team = 0; team < SIDE; team++) total += memory[team * (TOTALS / SIDE) + THREAD];
    if ((top + y < (i32)rows) & (left + x < (i32)columns))
        c[(top + y) * (i32)c_row + (left + x) * (i32)c_column] = total;
}
