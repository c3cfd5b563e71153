/* What kernels may use on every GPU. A dialect's header comes first, and defines:

   i8 ... u64, f32, f64     the types
   KERNEL, FUNCTION         how a kernel and a helper begin
   GLOBAL, LOCAL, ALONE     device memory, a group's memory, and a pointer with no alias
   ARRAY(T, name, alone)    a kernel's parameter, which BIND(T, name, alone) makes a pointer
   THREAD, GROUP, BARRIER   a thread's place in its group, the group's number, and their meeting
   to_bits, from_bits       a float32 as a u32, and back
   MULADD(a, b, c)          a * b + c, rounded once or twice
   SWAP_u32, SWAP_u64       atomic compare-and-swap
   ADD_f32 ... ADD_u64      atomic addition */

/* Replaces `so_far`, the value at `place`, with `update`, as one indivisible step. */
#define ATOMICALLY(T, BITS, place, update)                                                         \
    {                                                                                              \
        GLOBAL BITS *const word = (GLOBAL BITS *)&(place);                                         \
        union { T value; BITS bits; } before, after;                                               \
        BITS seen = *(volatile GLOBAL BITS *)word;                                                 \
        do {                                                                                       \
            before.bits = seen;                                                                    \
            const T so_far = before.value;                                                         \
            after.value = update;                                                                  \
            if (after.bits != before.bits) seen = SWAP_##BITS(word, before.bits, after.bits);      \
        } while (seen != before.bits);                                                             \
    }

/* Exactly what rounding takes from a + b: Knuth's two-sum. */
#define LOST_IN_SUM(a, b) ((a - ((a + b) - ((a + b) - a))) + (b - ((a + b) - a)))

/* SplitMix64, bit for bit as the Uniform primitive computes it on NumPy. */
FUNCTION f32 uniform(u64 key, u64 counter) {
    u64 bits = counter * 0x9E3779B97F4A7C15UL + key;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9UL;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBUL;
    return (f32)(i32)(bits >> 40) / 16777216.0f;
}

FUNCTION u64 whole_power(u64 base, u64 exponent) {
    u64 result = 1;
    for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
    return result;
}
