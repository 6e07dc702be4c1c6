/* The arithmetic with what every processor of a kind has: NEON, SSE2, or plain C. */
#include <math.h>

#include "arithmetic.h"

#define LANES 4
#define TILE_SUMS 12

#if defined(ARM64) && defined(__GNUC__) /* MSVC has no type for f16 */
#include <arm_neon.h>

typedef float32x4_t Reals;

INLINE Reals splat_real(float value) { return vdupq_n_f32(value); }
INLINE void store_reals(float *to, Reals v) { vst1q_f32(to, v); }
INLINE Reals add_product(Reals sum, Reals a, Reals b) { return vfmaq_f32(sum, a, b); }
INLINE Reals load_halves(const uint16_t *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

#elif defined(X86_64)

typedef __m128 Reals;

INLINE Reals splat_real(float value) { return _mm_set1_ps(value); }
INLINE void store_reals(float *to, Reals v) { _mm_storeu_ps(to, v); }
INLINE Reals add_product(Reals sum, Reals a, Reals b) { return _mm_add_ps(sum, _mm_mul_ps(a, b)); }
/* A finite f16, with its fields moved to their places in an f32, is 2^112 times too small. */
INLINE Reals load_halves(const uint16_t *from) {
    __m128i high = _mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadl_epi64((const __m128i *)from));
    __m128i fields = _mm_set1_epi32((int32_t)(F32_SIGN | (F16_SIGN - 1) << F16_SHIFT));
    __m128i moved = _mm_and_si128(_mm_srai_epi32(high, 16 - F16_SHIFT), fields);
    return _mm_mul_ps(_mm_castsi128_ps(moved), _mm_set1_ps(0x1p112f));
}

#else

typedef struct {
    float lanes[LANES];
} Reals;

INLINE Reals splat_real(float value) { return (Reals){{value, value, value, value}}; }
INLINE void store_reals(float *to, Reals v) { memcpy(to, &v, sizeof v); }
INLINE Reals add_product(Reals sum, Reals a, Reals b) {
    for (size_t i = 0; i < LANES; i++) sum.lanes[i] += a.lanes[i] * b.lanes[i];
    return sum;
}
INLINE Reals load_halves(const uint16_t *from) {
    Reals v;
    for (size_t i = 0; i < LANES; i++) v.lanes[i] = f16_to_f32(from[i]);
    return v;
}

#endif

INLINE void store_halves(uint16_t *to, const float *x) {
    for (size_t i = 0; i < LANES; i++) to[i] = f32_to_f16(x[i]);
}

#include "row_kernels.h"

#include "attention_kernels.h"

const Arithmetic baseline_arithmetic = ARITHMETIC;
