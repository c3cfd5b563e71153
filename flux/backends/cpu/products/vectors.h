/* Vectors for matmul.c. Defined before this file: the prelude, the type `real`, an `integer` of its
   size, the LANES of a vector, EACH_LANE to list them, and FLOAT16 or BFLOAT16 if the right operand
   is of that type. */

typedef real vector __attribute__((vector_size(LANES * sizeof(real)), aligned(sizeof(real))));
typedef integer indices __attribute__((vector_size(LANES * sizeof(real))));

#define LINE 64 /* bytes */
#define UNROLLED _Pragma("GCC unroll 16")
/* Hides where a value came from, or GCC rewrites the addresses and runs out of registers. */
#define OPAQUE(x) __asm__("" : "+r"(x))
#ifdef __x86_64__
#define OPAQUE_VECTOR(x) __asm__("" : "+v"(x))
#else
#define OPAQUE_VECTOR(x)
#endif
#define SEPARATE static __attribute__((noinline))

#if defined(FLOAT16) || defined(BFLOAT16)
typedef unsigned short stored; /* an element of the right operand */
#else
typedef real stored;
#endif

#if defined(FLOAT16)
#define widened from_float16
#elif defined(BFLOAT16)
#define widened from_bfloat16
#else
#define widened
#endif

/* Returns LANES neighbours in the right operand. Compilers know the instructions that widen halves
   by different names, or not at all. */
INLINE vector load(const stored *from) {
    typedef stored some __attribute__((vector_size(LANES * sizeof(stored)), aligned(2)));
    const some *const source = (const some *)from;
    vector wide;
#if defined(BFLOAT16) && defined(__AVX2__)
    __asm__("vpmovzxwd %1, %0; vpslld $16, %0, %0" : "=v"(wide) : "m"(*source));
#elif defined(FLOAT16) && defined(__F16C__)
    __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "m"(*source));
#elif defined(BFLOAT16) && defined(__aarch64__)
    __asm__("shll %0.4s, %1.4h, #16" : "=w"(wide) : "w"(*source));
#elif defined(FLOAT16) && defined(__aarch64__)
    __asm__("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(*source));
#elif defined(BFLOAT16) || defined(FLOAT16)
#pragma omp simd
    for (int i = 0; i < LANES; i++) wide[i] = widened(from[i]);
#else
    wide = *source;
#endif
    return wide;
}

#ifdef __clang__
#define SHUFFLE(mask, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(mask, a, b, ...) __builtin_shuffle(a, b, (mask){__VA_ARGS__})
#endif
#define UPPER(lane, side) (lane & side ? LANES + lane - side : lane)
#define LOWER(lane, side) (lane & side ? LANES + lane : (lane + side) % LANES)
/* Swaps the squares of this side across the diagonal of each square of twice the side. */
#define SWAP_SQUARES(rows, side)                                                                   \
    UNROLLED for (int i = 0; i + side < LANES; i++)                                                \
        if (!(i & side)) {                                                                         \
            const vector upper = rows[i], lower = rows[i + side];                                  \
            rows[i] = SHUFFLE(indices, upper, lower, EACH_LANE(UPPER, side));                      \
            rows[i + side] = SHUFFLE(indices, upper, lower, EACH_LANE(LOWER, side));               \
        }

INLINE void transpose(vector *square) {
    SWAP_SQUARES(square, 8) SWAP_SQUARES(square, 4) SWAP_SQUARES(square, 2) SWAP_SQUARES(square, 1)
}
