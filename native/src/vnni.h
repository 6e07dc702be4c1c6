/* The byte products of ssse3.c, for an ISA whose dot_unsigned is one instruction that multiplies
 * unsigned bytes by signed ones and adds them up in 32 bits. */

#define UNSIGNED_WEIGHTS true
typedef Ints Int8Weights;

INLINE Int8Weights prepare_int8(Ints weights) { return flip_signs(weights); }
INLINE Ints dot_int8(Ints sums, Int8Weights weights, Ints x) {
    return dot_unsigned(sums, weights, x);
}

#define PAIRED_SUMS false
INLINE Ints dot_narrow(Ints sums, Ints weights, Ints x) { return dot_unsigned(sums, weights, x); }
INLINE Ints end_narrow(Ints sums) { return sums; }
