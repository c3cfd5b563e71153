/* Products of a sparse matrix with one of depth rows and width columns, in sections that bodies.py
   joins. An index that is out of range is left to NumPy. */

//// term
typedef __typeof__(OUT(0, 0)) number;
/* The processor cannot foresee which row comes next, and a wide one is worth asking for. */
#define FETCH(row) \
    for (i64 j = 0; j < least(width, 32) && width >= 8; j += 8) __builtin_prefetch(&row)
#define AHEAD(k) least(k + 12, entries - 1)

//// by_rows
for (i64 i = height * item / bands; i < height * (item + 1) / bands; i++) {
    const i64 start = ROW(i), stop = ROW(i + 1);
    if (start < 0 || stop > entries) goto decline;
    for (i64 first = 0; first < width; first += 64) {
        const i64 lanes = least(64, width - first);
        number sums[64];
        for (i64 j = 0; j < lanes; j++) sums[j] = 0;
        for (i64 k = start; k < stop; k++) {
            const u64 column = COLUMN(k);
            if (column >= depth) goto decline;
            FETCH(X(COLUMN(AHEAD(k)), first + j));
            #pragma omp simd
            for (i64 j = 0; j < lanes; j++) sums[j] += VALUE(k) * X(column, first + j);
        }
        for (i64 j = 0; j < lanes; j++) OUT(i, first + j) = sums[j];
    }
}

//// clear_sums
/* Any entry may reach any row. So an item either takes a part of the entries, and after the first
   has a result of its own, or else looks through them all for those in its band of rows. */
const i64 part = item % parts, band = item / parts;
const u64 top = height * band / bands, bottom = height * (band + 1) / bands;
number *const sums = part ? (number *)memory : &OUT(0, 0);
const i64 down = part ? width : &OUT(1, 0) - &OUT(0, 0);
const i64 across = part ? 1 : &OUT(0, 1) - &OUT(0, 0);
for (i64 i = top; i < bottom; i++)
    #pragma omp simd
    for (i64 j = 0; j < width; j++) sums[i * down + j * across] = 0;
/* A vector's entry is read as "only", once: the compiler would fear that a store changes it. */
#define SCATTER(k) { \
    const u64 row = ROW(k); \
    const number value = VALUE(k); \
    if (row >= height) goto decline; \
    if (bands > 1 && (row < top || row >= bottom)) continue; \
    FETCH(sums[ROW(AHEAD(k)) * down + j * across]); \
    _Pragma("omp simd") \
    for (i64 j = 0; j < width; j++) \
        sums[row * down + j * across] += value * (width == 1 ? only : X(column, j)); \
}

//// by_columns
for (i64 column = depth * part / parts; column < depth * (part + 1) / parts; column++) {
    const i64 start = COLUMN(column), stop = COLUMN(column + 1);
    if (start < 0 || stop > entries) goto decline;
    const number only = X(column, 0);
    for (i64 k = start; k < stop; k++) SCATTER(k)
}

//// by_entries
for (i64 k = entries * part / parts; k < entries * (part + 1) / parts; k++) {
    const u64 column = COLUMN(k);
    if (column >= depth) goto decline;
    FETCH(X(COLUMN(AHEAD(k)), j));
    const number only = X(column, 0);
    SCATTER(k)
}

//// add_parts
if (item % parts) {
    const __typeof__(OUT(0, 0)) *const sums = (void *)memory;
    #pragma omp simd
    for (i64 i = 0; i < height; i++)
        #pragma omp simd
        for (i64 j = 0; j < width; j++) OUT(i, j) += sums[i * width + j];
}

//// end
