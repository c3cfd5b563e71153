/* Types and mathematics for generated kernels. It includes no header, to build faster. */

typedef float f32;
typedef double f64;
typedef __INT8_TYPE__ i8;
typedef __INT16_TYPE__ i16;
typedef __INT32_TYPE__ i32;
typedef __INT64_TYPE__ i64;
typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;

#define INFINITY __builtin_inff()
#define INLINE static inline __attribute__((always_inline))
#define FUNCTION INLINE /* as ../../halves.h has it */

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define MULADD(a, b, c) __builtin_fmaf(a, b, c)
#else
#define MULADD(a, b, c) ((a) * (b) + (c))
#endif

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i32 to_bits(f32 x) { return (union { f32 value; i32 bits; }){x}.bits; }
INLINE f32 from_bits(i32 x) { return (union { i32 bits; f32 value; }){x}.value; }
INLINE f32 two_to(i32 n) { return from_bits((i32)((u32)(n + 127) << 23)); }

/* Copies 16 bytes into words. A loop would leave them in pieces, which are slow to read as one. */
INLINE void widen(i32 *to, const u8 *from) {
    typedef u8 bytes __attribute__((vector_size(16), aligned(1)));
    typedef u16 halves __attribute__((vector_size(32)));
    typedef i32 words __attribute__((vector_size(64), aligned(4)));
    *(words *)to = __builtin_convertvector(__builtin_convertvector(*(bytes *)from, halves), words);
}

/* Exactly what rounding takes from a + b: Knuth's two-sum. */
INLINE f64 lost_in_sum(f64 a, f64 b) {
    const f64 sum = a + b, b_kept = sum - a;
    return (a - (sum - b_kept)) + (b - b_kept);
}

/* The C library's exp, log and tanh stop a loop from vectorising, so float32 has its own. */

#define LN2_HIGH 0x1.62e4p-1f /* short enough that its multiples are exact */
#define LN2_LOW 0x1.7f7d1cp-20f
#define ROUNDER 0x1.8p23f /* adding it rounds to an integer, left in the low bits */

INLINE f32 rounded_log2e_times(f32 x) { return MULADD(x, 0x1.715476p0f, ROUNDER); }

/* exp(x - n ln 2) - 1, by the Taylor series, for the n nearest to x / ln 2. */
INLINE f32 reduced_expm1(f32 x, f32 n) {
    const f32 r = MULADD(n, -LN2_LOW, MULADD(n, -LN2_HIGH, x));
    f32 series = MULADD(r, 1.0f / 5040, 1.0f / 720);
    series = MULADD(r, series, 1.0f / 120);
    series = MULADD(r, series, 1.0f / 24);
    series = MULADD(r, series, 1.0f / 6);
    series = MULADD(r, series, 0.5f);
    return MULADD(r * r, series, r);
}

INLINE f32 exp32(f32 x) {
    const f32 rounded = rounded_log2e_times(x);
    const i32 n = to_bits(rounded) - to_bits(ROUNDER);
    /* Two factors, since 2^n alone may be out of range where the result is not. */
    const f32 y = (1 + reduced_expm1(x, rounded - ROUNDER)) * two_to(n >> 1) * two_to(n - (n >> 1));
    return x < -104 ? 0 : x > 89 ? INFINITY : y;
}

INLINE f32 tanh32(f32 x) {
    const f32 doubled = 2 * __builtin_fabsf(x), rounded = rounded_log2e_times(doubled);
    const f32 scale = two_to(to_bits(rounded) - to_bits(ROUNDER));
    const f32 grown = MULADD(scale, reduced_expm1(doubled, rounded - ROUNDER), scale - 1);
    return __builtin_copysignf(doubled > 20 ? 1 : grown / (grown + 2), x);
}

/* x = 2^n (1 + f) with 1 + f near 1, and log(1 + f) = 2 atanh(s) for s = f / (2 + f). */
INLINE f32 log32(f32 x) {
    const i32 is_tiny = x < 0x1p-126f, root_half = 0x3f3504f3;
    const i32 bits = to_bits(is_tiny ? x * 0x1p24f : x) - root_half;
    const f32 n = (f32)((bits >> 23) - (is_tiny ? 24 : 0));
    const f32 f = from_bits((bits & 0x7fffff) + root_half) - 1, s = f / (2 + f), z = s * s;
    const f32 tail = z * MULADD(z, MULADD(z, MULADD(z, 2.0f / 9, 2.0f / 7), 2.0f / 5), 2.0f / 3);
    const f32 y = MULADD(n, LN2_HIGH, f - MULADD(s, f - tail, -n * LN2_LOW));
    return (x > 0) & (x < INFINITY) ? y : x == 0 ? -INFINITY : x < 0 ? __builtin_nanf("") : x;
}

/* SplitMix64, bit for bit as the Uniform primitive computes it on NumPy. */
INLINE f32 uniform(u64 key, u64 counter) {
    u64 bits = counter * 0x9E3779B97F4A7C15ULL + key;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ULL;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL;
    return (f32)(i32)(bits >> 40) * 0x1p-24f;
}

/* Each function takes the precision of its first argument. */
#define OURS(fn, x) _Generic((x), f32: fn##32(x), default: __builtin_##fn(x))
#define UNARY(fn, x) _Generic((x), f32: __builtin_##fn##f(x), default: __builtin_##fn(x))
#define BINARY(fn, x, y) _Generic((x), f32: __builtin_##fn##f(x, y), default: __builtin_##fn(x, y))

#define exp(x) OURS(exp, x)
#define log(x) OURS(log, x)
#define tanh(x) OURS(tanh, x)
#define acos(x) UNARY(acos, x)
#define acosh(x) UNARY(acosh, x)
#define asin(x) UNARY(asin, x)
#define asinh(x) UNARY(asinh, x)
#define atan(x) UNARY(atan, x)
#define atanh(x) UNARY(atanh, x)
#define cbrt(x) UNARY(cbrt, x)
#define ceil(x) UNARY(ceil, x)
#define cos(x) UNARY(cos, x)
#define cosh(x) UNARY(cosh, x)
#define exp2(x) UNARY(exp2, x)
#define expm1(x) UNARY(expm1, x)
#define fabs(x) UNARY(fabs, x)
#define floor(x) UNARY(floor, x)
#define log10(x) UNARY(log10, x)
#define log1p(x) UNARY(log1p, x)
#define log2(x) UNARY(log2, x)
#define rint(x) UNARY(rint, x)
#define sin(x) UNARY(sin, x)
#define sinh(x) UNARY(sinh, x)
#define sqrt(x) UNARY(sqrt, x)
#define tan(x) UNARY(tan, x)
#define trunc(x) UNARY(trunc, x)
#define atan2(x, y) BINARY(atan2, x, y)
#define copysign(x, y) BINARY(copysign, x, y)
#define fmod(x, y) BINARY(fmod, x, y)
#define hypot(x, y) BINARY(hypot, x, y)
#define pow(x, y) BINARY(pow, x, y)
