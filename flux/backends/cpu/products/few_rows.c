/* For matmul.c: a block of a product that has just HEIGHT rows, so that memory sets the pace.
 *
 * Both operands are evenly spaced, and b has its rows or its columns along memory. It is read once,
 * where it lies and in that order.
 */

#define STEPS 8   /* rows of b that are read side by side */
#define LEAD 1024 /* bytes, by which prefetching runs further ahead */
#define EACH_ROW UNROLLED for (int r = 0; r < HEIGHT; r++)
#define AT(c, j) (*(vector *)((c) + r * s.c_row + (j)))

struct strides { i64 a_row, a_step, b_row, b_column, c_row; };

/* For some processors, GCC would not fuse the multiply with the add if it saw a loop's lone sum. */
INLINE vector with_term(vector sum, real left, vector right) {
    OPAQUE_VECTOR(sum);
    return sum + left * right;
}

/* Sums at most LANES columns, which it gathers an element at a time. */
SEPARATE void ragged(const struct strides s, const real *a, const stored *b, real *c, i64 depth,
                     i64 count) {
    stored some[LANES] = {0};
    EACH_ROW AT(c, 0) = (vector){0};
    for (; depth--; a += s.a_step, b += s.b_row) {
        for (i64 j = 0; j < count; j++) some[j] = b[j * s.b_column];
        const vector right = load(some);
        EACH_ROW AT(c, 0) = with_term(AT(c, 0), a[r * s.a_row], right);
    }
}

INLINE void add_rows(const int steps, const struct strides s, const real *a, const stored *b,
                     real *c, i64 count) {
    real terms[HEIGHT][STEPS];
    EACH_ROW UNROLLED for (int q = 0; q < steps; q++) terms[r][q] = a[r * s.a_row + q * s.a_step];
    /* Whole rows follow each other, so memory is asked for the next ones in its own order. */
    const i64 is_whole = s.b_row < count + LANES;
    const i64 down = is_whole ? LANES : s.b_row, across = is_whole ? steps * LANES : LANES;
    const stored *ahead = b + steps * s.b_row + is_whole * LEAD / sizeof(stored);
    for (i64 j = 0; j < count; j += LANES, ahead += across) {
        vector sum[HEIGHT];
        EACH_ROW sum[r] = AT(c, j);
        UNROLLED for (int q = 0; q < steps; q++) {
            __builtin_prefetch(ahead + q * down);
            const vector right = load(b + q * s.b_row + j);
            EACH_ROW sum[r] += terms[r][q] * right;
        }
        EACH_ROW AT(c, j) = sum[r];
    }
}

/* Sums one segment for whole vectors of columns, a few rows of b at a time. */
SEPARATE void along_rows(const struct strides s, const real *a, const stored *b, real *c, i64 depth,
                         i64 count) {
    EACH_ROW for (i64 j = 0; j < count; j += LANES) AT(c, j) = (vector){0};
    i64 k = 0;
    for (; k + STEPS <= depth; k += STEPS)
        add_rows(STEPS, s, a + k * s.a_step, b + k * s.b_row, c, count);
    for (; k < depth; k++) add_rows(1, s, a + k * s.a_step, b + k * s.b_row, c, count);
}

/* Copies a square of columns that each lie along memory, turning them in registers. */
INLINE void turn(vector *to, const stored *column, i64 b_column, const stored *ahead, i64 step) {
    vector square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++, column += b_column, ahead += step) {
        __builtin_prefetch(ahead, 0, 2);
        square[i] = load(column);
        OPAQUE(column);
        OPAQUE(ahead);
    }
    transpose(square);
    UNROLLED for (int i = 0; i < LANES; i++) to[i] = square[i];
}

/* Sums all segments for one vector of columns. The last square moves back to fit. */
SEPARATE void along_columns(const struct strides s, const real *a, const stored *b, real *c,
                            i64 depth, i64 segment) {
    const i64 is_whole = s.b_column < depth + LANES;
    const stored *const next = b + LANES * s.b_column;
    const real *term = a;
    vector turned[LANES], sum[HEIGHT];
    EACH_ROW sum[r] = (vector){0}, AT(c, 0) = -(vector){0};
    for (i64 k = 0, end = least(segment, depth); k < depth;) {
        const i64 first = least(k, depth - LANES), stop = first + LANES;
        turn(turned, b + first, s.b_column, next + (is_whole ? LANES * k : k),
             is_whole ? LANES : s.b_column);
        while (k < stop) {
            for (const i64 pause = least(stop, end); k < pause; k++, term += s.a_step)
                EACH_ROW sum[r] = with_term(sum[r], term[r * s.a_row], turned[k - first]);
            if (k < end) break;
            EACH_ROW AT(c, 0) += sum[r], sum[r] = (vector){0};
            end = least(end + segment, depth);
        }
    }
}

SEPARATE void multiply(const struct geometry *g, const struct matrix *a, const struct matrix *b,
                       real *c, i64 m0, i64 n0, i64 k0, i64 k1, real *spare) {
    const struct strides s = {a->rows.runs->stride, a->columns.runs->stride, b->rows.runs->stride,
                              b->columns.runs->stride, g->block_n};
    const i64 count = least(g->block_n, g->n - n0), whole = count / LANES * LANES;
    const i64 last = count - LANES; /* where the last vector moves back to */
    const real *left = (const real *)a->data + k0 * s.a_step;
    const stored *right = (const stored *)b->data + k0 * s.b_row + n0 * s.b_column;
    if (s.b_row == 1 && whole && k1 - k0 >= LANES) {
        for (i64 j = 0; j < count; j += LANES) {
            const i64 start = least(j, last);
            along_columns(s, left, right + start * s.b_column, c + start, k1 - k0, g->segment_k);
        }
        return;
    }
    for (i64 k = k0; k < k1; k += g->segment_k) {
        const i64 depth = least(g->segment_k, k1 - k);
        real *const sums = k == k0 ? c : spare;
        if (s.b_column == 1 && whole) {
            along_rows(s, left, right, sums, depth, whole);
            if (whole < count) along_rows(s, left, right + last, sums + last, depth, LANES);
        } else {
            for (i64 j = 0; j < count; j += LANES)
                ragged(s, left, right + j * s.b_column, sums + j, depth, least(LANES, count - j));
        }
        if (k > k0) EACH_ROW for (i64 j = 0; j < count; j += LANES) AT(c, j) += AT(spare, j);
        left += depth * s.a_step, right += depth * s.b_row;
    }
}

static void pack_ahead(const struct args *args, i64 task) {}
