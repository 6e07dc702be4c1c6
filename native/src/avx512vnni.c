/* AVX-512 with VNNI. ssse3.c explains the vector operations. */
#include "kernels.h"

#ifdef X86_64
#include "avx.h"

BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512vnni,f16c")
#include "avx512.h"

#define BLOCK_BATCH 4
#define BLOCK_TILES 2
#define INT8_BATCH 3
#define INT8_OUTPUTS 8

INLINE Ints dot_unsigned(Ints sums, Ints weights, Ints x) {
#ifdef INLINE_ASSEMBLY
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
#else
    return _mm512_dpbusd_epi32(sums, weights, x);
#endif
}

INLINE Ints flip_signs(Ints v) { return _mm512_xor_si512(v, _mm512_set1_epi8(-I8_ZERO)); }

#include "vnni.h"

#include "simd_kernels.h"

END_TARGET

const Kernels avx512vnni_kernels = SIMD_KERNELS("avx512vnni", "avx512");
#endif
