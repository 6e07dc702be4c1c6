/* The kernels for an ISA with VNNI, whose one instruction multiplies unsigned bytes by signed ones
 * and adds them up in 32 bits. The file that includes this names the instruction's mnemonic, its
 * class of registers and its intrinsic. ssse3.c explains the vector operations. */

INLINE Ints dot_unsigned(Ints sums, Ints weights, Ints x) {
#if defined(__GNUC__) && !defined(__clang__) /* gcc puts needless copies around the intrinsic */
    __asm__(DOT_MNEMONIC " %2, %1, %0"
            : "+" DOT_REGISTER(sums)
            : DOT_REGISTER(weights), DOT_REGISTER(x));
    return sums;
#else
    return DOT_INTRINSIC(sums, weights, x);
#endif
}

#define UNSIGNED_WEIGHTS true
typedef Ints Int8Weights;

INLINE Int8Weights prepare_int8(Ints weights) {
    return xor_ints(weights, splat_int((int32_t)(I8_ZERO * 0x01010101u)));
}
INLINE Ints dot_int8(Ints sums, Int8Weights weights, Ints x) {
    return dot_unsigned(sums, weights, x);
}

#define PAIRED_SUMS false
INLINE Ints dot_small(Ints sums, Ints weights, Ints x) { return dot_unsigned(sums, weights, x); }
INLINE Ints finish_small(Ints sums) { return sums; }

#define BORROWS_COMMON_KERNELS /* from avx2.c or avx512bw.c */
#include "simd_kernels.h"
