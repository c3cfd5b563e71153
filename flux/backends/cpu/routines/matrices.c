/* Routines for one small matrix of m rows and n columns, in sections that bodies.py joins. */

//// load
f64 a[m][n];
for (i64 i = 0; i < m; i++)
    for (i64 j = 0; j < n; j++) a[i][j] = A(i, j);

//// eliminate
/* LU with partial pivoting. Row i of the factors is row order[i] of the matrix. */
const i64 rank = least(m, n);
i64 pivots[m], order[m];
f64 sign = 1;
for (i64 i = 0; i < m; i++) order[i] = i;
for (i64 k = 0; k < rank; k++) {
    i64 best = k;
    for (i64 i = k + 1; i < m; i++)
        if (__builtin_fabs(a[i][k]) > __builtin_fabs(a[best][k])) best = i;
    if ((pivots[k] = best) != k) {
        for (i64 j = 0; j < n; j++) {
            const f64 own = a[k][j];
            a[k][j] = a[best][j];
            a[best][j] = own;
        }
        const i64 own = order[k];
        order[k] = order[best];
        order[best] = own;
        sign = -sign;
    }
    const f64 pivot = a[k][k] == 0 ? 1 : a[k][k];
    for (i64 i = k + 1; i < m; i++) {
        const f64 factor = a[i][k] /= pivot;
        #pragma omp simd
        for (i64 j = k + 1; j < n; j++) a[i][j] -= factor * a[k][j];
    }
}

//// refuse_singular
/* A pivot that is lost among what was taken from it may be zero in LAPACK's order of sums. */
for (i64 k = 0; k < n; k++) {
    f64 taken = 0;
    for (i64 j = 0; j < k; j++) taken += __builtin_fabs(a[k][j] * a[j][k]);
    const f64 size = __builtin_fabs(a[k][k]);
    if (!(size > 0x1p-40 * taken && size < INFINITY)) goto decline;
}

//// store_lu
for (i64 i = 0; i < m; i++)
    for (i64 j = 0; j < n; j++) OUT(i * n + j) = a[i][j];
for (i64 k = 0; k < rank; k++) OUT(m * n + k) = pivots[k];

//// load_columns
f64 x[n][columns];
for (i64 i = 0; i < n; i++)
    for (i64 j = 0; j < columns; j++) x[i][j] = B(order[i], j);

//// load_identity
f64 x[n][columns];
for (i64 i = 0; i < n; i++)
    for (i64 j = 0; j < columns; j++) x[i][j] = order[i] == j;

//// substitute
for (i64 i = 1; i < n; i++)
    for (i64 k = 0; k < i; k++)
        #pragma omp simd
        for (i64 j = 0; j < columns; j++) x[i][j] -= a[i][k] * x[k][j];
for (i64 i = n - 1; i >= 0; i--) {
    for (i64 k = i + 1; k < n; k++)
        #pragma omp simd
        for (i64 j = 0; j < columns; j++) x[i][j] -= a[i][k] * x[k][j];
    for (i64 j = 0; j < columns; j++) x[i][j] /= a[i][i];
}

//// store_columns
for (i64 i = 0; i < n; i++)
    for (i64 j = 0; j < columns; j++) OUT(i, j) = x[i][j];

//// determinant
f64 determinant = sign;
for (i64 k = 0; k < n; k++) {
    determinant *= a[k][k];
    /* NumPy adds logarithms, which cannot leave the range on the way. */
    if (!(__builtin_fabs(determinant) > 0x1p-1000 && __builtin_fabs(determinant) < 0x1p1000))
        goto decline;
}

//// store_determinant
OUT() = determinant;

//// store_cofactors
for (i64 i = 0; i < n; i++)
    for (i64 j = 0; j < n; j++) OUT(i, j) = determinant * x[j][i];

//// sign_and_log
f64 logarithm = 0;
for (i64 k = 0; k < n; k++) {
    logarithm += __builtin_log(__builtin_fabs(a[k][k]));
    sign = a[k][k] < 0 ? -sign : sign;
}
OUT(0) = sign;
OUT(1) = logarithm;

//// triangular_solve
f64 x[n][columns];
for (i64 step = 0; step < n; step++) {
    const i64 i = lower ? step : n - 1 - step;
    for (i64 j = 0; j < columns; j++) x[i][j] = B(i, j);
    for (i64 k = lower ? 0 : i + 1; k < (lower ? i : n); k++)
        #pragma omp simd
        for (i64 j = 0; j < columns; j++) x[i][j] -= A(i, k) * x[k][j];
    for (i64 j = 0; j < columns && !unit; j++) x[i][j] /= A(i, i);
}

//// lu_solve
/* Of the transposed factors the lower has the diagonal, and the rows are swapped afterwards. */
f64 x[n][columns];
i64 order[n];
for (i64 i = 0; i < n; i++) order[i] = i;
for (i64 i = 0; i < n; i++) {
    const i64 other = PIVOT(i, 0), own = order[i];
    if (other < 0 || other >= n) goto decline;
    order[i] = order[other];
    order[other] = own;
}
for (i64 i = 0; i < n; i++) {
    for (i64 j = 0; j < columns; j++) x[i][j] = B(transposed ? i : order[i], j);
    for (i64 k = 0; k < i; k++)
        #pragma omp simd
        for (i64 j = 0; j < columns; j++) x[i][j] -= (transposed ? A(k, i) : A(i, k)) * x[k][j];
    for (i64 j = 0; j < columns && transposed; j++) x[i][j] /= A(i, i);
}
for (i64 i = n - 1; i >= 0; i--) {
    for (i64 k = i + 1; k < n; k++)
        #pragma omp simd
        for (i64 j = 0; j < columns; j++) x[i][j] -= (transposed ? A(k, i) : A(i, k)) * x[k][j];
    for (i64 j = 0; j < columns && !transposed; j++) x[i][j] /= A(i, i);
}
for (i64 i = 0; i < n; i++)
    for (i64 j = 0; j < columns; j++) OUT(transposed ? order[i] : i, j) = x[i][j];

//// pade
/* Higham's approximant of degree 13, as a system to solve, of the matrix over a power of two. */
#define MULTIPLY(result, left, right) \
    for (i64 i = 0; i < n; i++) { \
        for (i64 j = 0; j < n; j++) result[i][j] = 0; \
        for (i64 k = 0; k < n; k++) \
            _Pragma("omp simd") \
            for (i64 j = 0; j < n; j++) result[i][j] += left[i][k] * right[k][j]; \
    }
#define EACH for (i64 i = 0; i < n; i++) _Pragma("omp simd") for (i64 j = 0; j < n; j++)
int squarings = 0;
for (i64 j = 0; j < n; j++) {
    f64 norm = 0;
    for (i64 i = 0; i < n; i++) norm += __builtin_fabs(a[i][j]);
    /* Each squaring doubles the error, and SciPy knows when fewer will do. */
    while (!(norm <= 5.37 * (1 << squarings)))
        if (++squarings > 8) goto decline;
}
f64 square[n][n], power[n][n], spare[n][n], even[n][n], odd[n][n], weight = 0.5;
EACH a[i][j] /= 1 << squarings, even[i][j] = power[i][j] = i == j, odd[i][j] = weight * (i == j);
MULTIPLY(square, a, a)
for (int d = 2; d < 13; d += 2) {
    const f64 lower = weight * (14 - d) / ((27 - d) * d);
    weight = lower * (13 - d) / ((26 - d) * (d + 1));
    MULTIPLY(spare, power, square)
    EACH power[i][j] = spare[i][j], even[i][j] += lower * spare[i][j], odd[i][j] += weight * spare[i][j];
}
MULTIPLY(spare, a, odd)
EACH a[i][j] = even[i][j] - spare[i][j], even[i][j] += spare[i][j];

//// load_numerator
f64 x[n][n];
EACH x[i][j] = even[order[i]][j];

//// square
for (; squarings; squarings--) {
    MULTIPLY(spare, x, x)
    EACH x[i][j] = spare[i][j];
}

//// cholesky
f64 a[n][n];
for (i64 i = 0; i < n; i++)
    for (i64 j = 0; j <= i; j++) {
        f64 rest = upper ? A(j, i) : A(i, j);
        for (i64 k = 0; k < j; k++) rest -= a[i][k] * a[j][k];
        if (i == j && !(rest > 0x1p-40 * A(i, i) && rest > 0)) goto decline;
        a[i][j] = i == j ? __builtin_sqrt(rest) : rest / a[j][j];
    }
for (i64 i = 0; i < n; i++)
    for (i64 j = 0; j < n; j++) *(upper ? &OUT(j, i) : &OUT(i, j)) = j <= i ? a[i][j] : 0;

//// qr
/* Householder's reflections, with LAPACK's signs. Each is kept below the diagonal. */
const i64 rank = least(m, n), inner = complete ? m : rank;
f64 weights[m], q[m][inner], dots[m + n];
for (i64 k = 0; k < rank; k++) {
    f64 below = 0, whole = 0;
    int is_done = 1;
    for (i64 i = k + 1; i < m; i++) below += a[i][k] * a[i][k], is_done &= a[i][k] == 0;
    for (i64 i = 0; i < m; i++) whole += a[i][k] * a[i][k];
    weights[k] = 0;
    if (is_done) continue;
    /* In a column that depends on the earlier ones, rounding chooses the vector. */
    if (!(below > 0x1p-80 * whole && below > 0x1p-900 && whole < 0x1p900)) goto decline;
    const f64 head = a[k][k], length = -__builtin_copysign(__builtin_sqrt(head * head + below), head);
    weights[k] = (length - head) / length;
    for (i64 i = k + 1; i < m; i++) a[i][k] /= head - length;
    a[k][k] = length;
    for (i64 j = k + 1; j < n; j++) dots[j] = a[k][j];
    for (i64 i = k + 1; i < m; i++)
        for (i64 j = k + 1; j < n; j++) dots[j] += a[i][k] * a[i][j];
    for (i64 i = k; i < m; i++)
        for (i64 j = k + 1; j < n; j++) a[i][j] -= weights[k] * (i == k ? 1 : a[i][k]) * dots[j];
}
for (i64 i = 0; i < m; i++)
    for (i64 j = 0; j < inner; j++) q[i][j] = i == j;
for (i64 k = rank - 1; k >= 0; k--) {
    for (i64 j = k; j < inner; j++) dots[j] = q[k][j];
    for (i64 i = k + 1; i < m; i++)
        for (i64 j = k; j < inner; j++) dots[j] += a[i][k] * q[i][j];
    for (i64 i = k; i < m; i++)
        for (i64 j = k; j < inner; j++) q[i][j] -= weights[k] * (i == k ? 1 : a[i][k]) * dots[j];
}
for (i64 i = 0; i < m; i++)
    for (i64 j = 0; j < inner; j++) OUT(i * inner + j) = q[i][j];
for (i64 i = 0; i < inner; i++)
    for (i64 j = 0; j < n; j++) OUT(m * inner + i * n + j) = j >= i ? a[i][j] : 0;
