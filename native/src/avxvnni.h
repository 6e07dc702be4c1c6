/* AVX2 with VNNI on 256 bits, in either encoding of its instruction: the includer names the
 * mnemonic and the intrinsic. ssse3.c explains the vector operations. */
#include "avx2.h"

INLINE Ints dot_unsigned(Ints sums, Ints weights, Ints x) {
#ifdef INLINE_ASSEMBLY
    __asm__(DOT_MNEMONIC " %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(x));
    return sums;
#else
    return DOT_INTRINSIC(sums, weights, x);
#endif
}

INLINE Ints flip_signs(Ints v) { return _mm256_xor_si256(v, _mm256_set1_epi8(-I8_ZERO)); }

#include "vnni.h"

#include "simd_kernels.h"
