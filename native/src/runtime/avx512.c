/* The arithmetic with AVX-512. */
#include <math.h>

#include "arithmetic.h"

#ifdef X86_64
#include "../avx.h"

BEGIN_TARGET("avx512f,avx512bw,avx512vl,f16c,fma")

#define LANES 16
#define TILE_SUMS 24
typedef __m512 Reals;

INLINE Reals splat_real(float value) { return _mm512_set1_ps(value); }
INLINE void store_reals(float *to, Reals v) { _mm512_storeu_ps(to, v); }
INLINE Reals add_product(Reals sum, Reals a, Reals b) { return _mm512_fmadd_ps(a, b, sum); }
INLINE Reals load_halves(const uint16_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}
INLINE void store_halves(uint16_t *to, const float *x) {
    _mm256_storeu_si256((__m256i *)to,
                        _mm512_cvtps_ph(_mm512_loadu_ps(x), _MM_FROUND_TO_NEAREST_INT));
}

#include "row_kernels.h"

#include "attention_kernels.h"

END_TARGET

const Arithmetic avx512_arithmetic = ARITHMETIC;

#endif
