/* Routines for one lane of n entries, in sections that bodies.py picks from. */

//// accumulate
VALUE so_far = OUT(0) = X(0);
for (i64 i = 1; i < n; i++) {
    const VALUE next = X(i);
    OUT(i) = so_far = COMBINED;
}

//// recurrence
__typeof__(OUT(0)) so_far = OUT(backwards ? n - 1 : 0) = TERM(backwards ? n - 1 : 0);
for (i64 step = 1; step < n; step++) {
    const i64 i = backwards ? n - 1 - step : step;
    const __typeof__(so_far) link = LINK(backwards ? i : i - 1);
    /* As in every derivative, zero absorbs infinity. */
    OUT(i) = so_far = TERM(i) + (link == 0 || so_far == 0 ? 0 : link * so_far);
}

//// argsort
/* A merge sort of keys that compare as integers, with NaN last and both zeros alike. */
struct entry { u64 key; i64 place; } *from = (struct entry *)memory, *to = from + n, *spare;
const int is_float = (__typeof__(X(0)))0.5 != 0, is_signed = (__typeof__(X(0)))-1 < 0;
const u64 top = 1ULL << 63;
for (i64 i = 0; i < n; i++) {
    const u64 bits = (union { f64 value; u64 bits; }){X(i) + 0.0}.bits;
    const u64 key = !is_float ? (u64)X(i) ^ (is_signed ? top : 0)
                    : X(i) != X(i) ? ~0ULL : bits & top ? ~bits : bits | top;
    from[i] = (struct entry){key, i};
}
for (i64 run = 1; run < n; run *= 2, spare = from, from = to, to = spare)
    for (i64 start = 0; start < n; start += 2 * run) {
        const i64 middle = least(start + run, n), end = least(middle + run, n);
        i64 left = start, right = middle, next = start;
        while (left < middle && right < end) {
            const i64 is_right = from[right].key < from[left].key;
            to[next++] = from[left + (-is_right & (right - left))];
            right += is_right;
            left += 1 - is_right;
        }
        while (left < middle) to[next++] = from[left++];
        while (right < end) to[next++] = from[right++];
    }
for (i64 i = 0; i < n; i++) {
    /* Only NumPy knows the order in which its other sorts leave equal entries. */
    if (!is_stable && i && from[i].key == from[i - 1].key) goto decline;
    OUT(i) = from[i].place;
}

//// searchsorted
const __typeof__(X()) x = X();
i64 low = 0;
for (i64 high = n; low < high;) {
    const i64 middle = low + (high - low) / 2;
    const __typeof__(x) probe = SORTED(middle), a = is_left ? probe : x, b = is_left ? x : probe;
    if ((a < b || (a == a && b != b)) == is_left) low = middle + 1; else high = middle;
}
OUT() = low;

//// row_order
for (i64 i = 0; i < n; i++) OUT(i) = i;
for (i64 i = 0; i < swaps; i++) {
    const i64 other = PIVOT(i), own = OUT(i);
    if (other < 0 || other >= n) goto decline;
    OUT(i) = OUT(other);
    OUT(other) = own;
}

//// end
