/* AVX2 with F16C and FMA. ssse3.c explains the vector operations. */
#include "kernels.h"

#ifdef X86_64
#include "avx.h"

BEGIN_TARGET("avx2,f16c,fma")

#define VECTOR_BYTES 32
#define LANES 8
#define BLOCK_BATCH 4
#define BLOCK_TILES 2
#define ROW_STREAMS 4
#define INT8_BATCH 2
#define INT8_OUTPUTS 4
#define FLOAT_BATCH 2
#define FLOAT_OUTPUTS 3

typedef __m256i Ints;
typedef __m256 Reals;

INLINE Ints load_ints(const uint8_t *from) { return _mm256_loadu_si256((const Ints *)from); }
INLINE Ints splat_int(int32_t value) { return _mm256_set1_epi32(value); }
INLINE Ints add_ints(Ints a, Ints b) { return _mm256_add_epi32(a, b); }
INLINE Ints high_halves(Ints v) { return _mm256_srai_epi32(v, 16); }

INLINE Reals load_reals(const uint8_t *from) { return _mm256_castsi256_ps(load_ints(from)); }
INLINE void store_reals(uint8_t *to, Reals v) {
    _mm256_storeu_si256((Ints *)to, _mm256_castps_si256(v));
}
INLINE Reals splat_real(float value) { return _mm256_set1_ps(value); }
INLINE Reals to_reals(Ints v) { return _mm256_cvtepi32_ps(v); }
INLINE Reals add_reals(Reals a, Reals b) { return _mm256_add_ps(a, b); }
INLINE Reals multiply_reals(Reals a, Reals b) { return _mm256_mul_ps(a, b); }
#define HAS_FMA true
INLINE Reals multiply_add(Reals a, Reals b, Reals c) { return _mm256_fmadd_ps(a, b, c); }
INLINE float sum_reals(Reals v) {
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    __m128 pair = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(pair, _mm_shuffle_ps(pair, pair, 1)));
}
INLINE Reals one_nan(Reals v) {
    return _mm256_blendv_ps(v, _mm256_castsi256_ps(splat_int(F32_NAN)),
                            _mm256_cmp_ps(v, v, _CMP_UNORD_Q));
}

INLINE Reals load_bfloats(const uint8_t *from) {
    Ints wide = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from));
    return _mm256_castsi256_ps(_mm256_slli_epi32(wide, 16));
}

#define HALF_INSTRUCTIONS
INLINE Reals load_halves(const uint8_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}
INLINE void store_halves(uint8_t *to, Reals v) {
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints dot_int16(Ints weights, Ints x) { return _mm256_madd_epi16(weights, x); }

#define UNSIGNED_WEIGHTS false
typedef struct {
    Ints magnitudes, signs;
} Int8Weights;

INLINE Int8Weights prepare_int8(Ints weights) {
    return (Int8Weights){_mm256_abs_epi8(weights), weights};
}
INLINE Ints dot_int8(Ints sums, Int8Weights weights, Ints x) {
    Ints pairs = _mm256_maddubs_epi16(weights.magnitudes, _mm256_sign_epi8(x, weights.signs));
    return settled(add_ints(sums, dot_int16(pairs, _mm256_set1_epi16(1))));
}

INLINE Ints low_nibbles(Ints bytes) { return _mm256_and_si256(bytes, _mm256_set1_epi8(15)); }
INLINE Ints high_nibbles(Ints bytes) { return low_nibbles(_mm256_srli_epi16(bytes, 4)); }
INLINE Ints begin_nibbles(int32_t offset) {
    (void)offset;
    return splat_int(0);
}
INLINE Ints dot_nibbles(Ints sums, Ints nibbles, Ints x) {
    return settled(_mm256_add_epi16(sums, _mm256_maddubs_epi16(nibbles, x)));
}
INLINE Ints end_nibbles(Ints sums, int32_t offset) {
    return add_ints(dot_int16(sums, _mm256_set1_epi16(1)), splat_int(offset));
}

INLINE void sum_four(const Ints *v, int32_t *totals) {
    Ints halves = _mm256_hadd_epi32(_mm256_hadd_epi32(v[0], v[1]), _mm256_hadd_epi32(v[2], v[3]));
    __m128i whole =
        _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
    _mm_storeu_si128((__m128i *)totals, whole);
}

#include "elementwise.h"
#include "multiply_blocks.h"
#include "multiply_floats.h"
#include "multiply_integers.h"

END_TARGET

const Kernels avx2_kernels = {
    .name = "avx2",
    .layout = "avx2",
    .block_tiling = {LANES, BLOCK_RUN},
    .intgemm_tiling = {INTGEMM_ROWS, VECTOR_BYTES},
    .elementwise = &elementwise,
    .multiply = {multiply_q8_0, multiply_q4_0, multiply_int8, multiply_int16, multiply_floats},
};
#endif
