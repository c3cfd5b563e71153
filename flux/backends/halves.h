/* Halves are kept as their 16 bits, since few compilers and devices have the types. There is no
   branch here, so that loops vectorise. Defined before this file: FUNCTION, to_bits, from_bits. */

FUNCTION f32 from_bfloat16(u32 bits) { return from_bits(bits << 16); }

FUNCTION f32 from_float16(u32 bits) {
    const i32 size = bits & 0x7fff;
    const u32 tiny = to_bits((f32)size * (1 / 16777216.0f));
    const u32 normal = (size << 13) + (size < 0x7c00 ? 0x38000000 : 0x70000000);
    return from_bits((bits & 0x8000) << 16 | (size < 0x400 ? tiny : normal));
}

/* Both round to the nearest, and ties to even. */

FUNCTION u32 to_bfloat16(f32 x) {
    const u32 bits = to_bits(x);
    return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}

FUNCTION u32 to_float16(f32 x) {
    const i32 size = to_bits(x) & 0x7fffffff;
    const i32 tiny = to_bits(from_bits(size) + 0.5f) - 0x3f000000; /* the sum does the rounding */
    const i32 normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    const i32 huge = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    const i32 rounded = size < 0x38800000 ? tiny : size < 0x47800000 ? normal : huge;
    return (to_bits(x) >> 16 & 0x8000) | rounded;
}

/* Narrows so that a second rounding, to a half, gives what a single one would have. */
FUNCTION f32 to_odd(f64 x) {
    const f32 near = (f32)x;
    const u32 inwards = to_bits(near) - (x < 0 ? near < x : near > x);
    return (near < x) | (near > x) ? from_bits(inwards | 1) : near;
}
