/* AVX-512 without VNNI. ssse3.c explains the vector operations. */
#include "../kernels.h"

#ifdef X86_64
#include "../avx.h"

BEGIN_TARGET("avx512f,avx512bw,avx512vl,f16c")
#include "avx512.h"

#define UNSIGNED_WEIGHTS false
typedef struct {
    Ints magnitudes;
    __mmask64 negative;
} Int8Weights;

INLINE Int8Weights prepare_int8(Ints weights) {
    return (Int8Weights){_mm512_abs_epi8(weights), _mm512_movepi8_mask(weights)};
}
INLINE Ints dot_int8(Ints sums, Int8Weights weights, Ints x) {
    Ints signed_x = _mm512_mask_sub_epi8(x, weights.negative, splat_int(0), x);
    Ints pairs = _mm512_maddubs_epi16(weights.magnitudes, signed_x);
    return computed_now(add_ints(sums, dot_int16(pairs, _mm512_set1_epi16(1))));
}

#define PAIRED_SUMS true
INLINE Ints dot_small(Ints sums, Ints weights, Ints x) {
    return computed_now(_mm512_add_epi16(sums, _mm512_maddubs_epi16(weights, x)));
}
INLINE Ints finish_small(Ints sums) { return dot_int16(sums, _mm512_set1_epi16(1)); }

#include "simd_kernels.h"

END_TARGET

const Kernels avx512bw_kernels = SIMD_KERNELS("avx512bw", "avx512");
#endif
