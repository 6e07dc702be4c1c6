/* AVX2 with F16C and FMA. ssse3.c explains the vector operations. */
#include "../kernels.h"

#ifdef X86_64
#include "../avx.h"

BEGIN_TARGET("avx2,f16c,fma")
#include "avx2.h"

#define UNSIGNED_WEIGHTS false
typedef struct {
    Ints magnitudes, signs;
} Int8Weights;

INLINE Int8Weights prepare_int8(Ints weights) {
    return (Int8Weights){_mm256_abs_epi8(weights), weights};
}
INLINE Ints dot_int8(Ints sums, Int8Weights weights, Ints x) {
    Ints pairs = _mm256_maddubs_epi16(weights.magnitudes, _mm256_sign_epi8(x, weights.signs));
    return computed_now(add_ints(sums, dot_int16(pairs, _mm256_set1_epi16(1))));
}

#define PAIRED_SUMS true
INLINE Ints dot_small(Ints sums, Ints weights, Ints x) {
    return computed_now(_mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, x)));
}
INLINE Ints finish_small(Ints sums) { return dot_int16(sums, _mm256_set1_epi16(1)); }

#include "simd_kernels.h"

END_TARGET

const Kernels avx2_kernels = SIMD_KERNELS("avx2", "avx2");
#endif
