/* The arithmetic with AVX2, F16C and FMA. */
#include <math.h>

#include "arithmetic.h"

#ifdef X86_64
#include "../avx.h"

BEGIN_TARGET("avx2,f16c,fma")

#define LANES 8
#define TILE_SUMS 12
typedef __m256 Reals;

INLINE Reals splat_real(float value) { return _mm256_set1_ps(value); }
INLINE void store_reals(float *to, Reals v) { _mm256_storeu_ps(to, v); }
INLINE Reals add_product(Reals sum, Reals a, Reals b) { return _mm256_fmadd_ps(a, b, sum); }
INLINE Reals load_halves(const uint16_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}
INLINE void store_halves(uint16_t *to, const float *x) {
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(_mm256_loadu_ps(x), _MM_FROUND_TO_NEAREST_INT));
}

#include "row_kernels.h"

#include "attention_kernels.h"

END_TARGET

const Arithmetic avx2_arithmetic = ARITHMETIC;

#endif
