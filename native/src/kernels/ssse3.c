/* SSSE3, and nothing newer. The comments here define the vector operations for every ISA. */
#include "../kernels.h"

#ifdef X86_64
#include <tmmintrin.h>

BEGIN_TARGET("ssse3")

#define COMMON_KERNELS ssse3_common /* the name of the table, which kernels.h declares */
#define VECTOR_BYTES 16
#define LANES 4 /* of 32 bits */
/* The sums that a product keeps in registers: rows of activations, by tiles or rows of weights. */
#define BLOCK_BATCH 2
#define BLOCK_TILES 2
#define INT8_BATCH 2
#define INT8_OUTPUTS 4
#define FLOAT_BATCH 1
#define FLOAT_OUTPUTS 3

typedef __m128i Ints;
typedef __m128 Reals;

INLINE Ints load_ints(const uint8_t *from) { return _mm_loadu_si128((const Ints *)from); }
INLINE Ints splat_int(int32_t value) { return _mm_set1_epi32(value); }
INLINE Ints add_ints(Ints a, Ints b) { return _mm_add_epi32(a, b); }
INLINE Ints high_halves(Ints v) { return _mm_srai_epi32(v, 16); }
INLINE Ints and_ints(Ints a, Ints b) { return _mm_and_si128(a, b); }
INLINE Ints or_ints(Ints a, Ints b) { return _mm_or_si128(a, b); }
INLINE Ints xor_ints(Ints a, Ints b) { return _mm_xor_si128(a, b); }
INLINE Ints shift_left(Ints v, unsigned count) { return _mm_slli_epi32(v, (int)count); }
INLINE Ints shift_right(Ints v, unsigned count) { return _mm_srli_epi32(v, (int)count); }

/* LANES unsigned integers of 8 or 16 bits. */
INLINE Ints load_bytes(const uint8_t *from) {
    Ints bytes = _mm_cvtsi32_si128((int32_t)load_u32(from)), zeros = _mm_setzero_si128();
    return _mm_unpacklo_epi16(_mm_unpacklo_epi8(bytes, zeros), zeros);
}
INLINE Ints load_shorts(const uint8_t *from) {
    return _mm_unpacklo_epi16(_mm_cvtsi64_si128((int64_t)load_u64(from)), _mm_setzero_si128());
}

/* Replace each byte, which is below 16, by that entry of the table. */
INLINE Ints look_up(const int8_t *table, Ints codes) {
    __m128i entries = _mm_loadu_si128((const __m128i *)table);
    return _mm_shuffle_epi8(entries, codes);
}

/* Each lane's entry of a table. The indices lie 4 bytes apart, and have a `size` of 1 or 4. */
INLINE Ints gather(const uint32_t *table, const uint8_t *indices, size_t size) {
    Ints entries[LANES];
    UNROLL for (size_t lane = 0; lane < LANES; lane++)
        entries[lane] = _mm_cvtsi32_si128((int32_t)table[lane_index(indices, lane, size)]);
    return _mm_unpacklo_epi64(_mm_unpacklo_epi32(entries[0], entries[1]),
                              _mm_unpacklo_epi32(entries[2], entries[3]));
}

/* These two keep the bits. */
INLINE Reals as_reals(Ints v) { return _mm_castsi128_ps(v); }
INLINE Ints as_ints(Reals v) { return _mm_castps_si128(v); }

INLINE Reals load_reals(const uint8_t *from) { return _mm_castsi128_ps(load_ints(from)); }
INLINE void store_reals(uint8_t *to, Reals v) { _mm_storeu_si128((Ints *)to, _mm_castps_si128(v)); }
INLINE Reals splat_real(float value) { return _mm_set1_ps(value); }
INLINE Reals to_reals(Ints v) { return _mm_cvtepi32_ps(v); }
INLINE Reals add_reals(Reals a, Reals b) { return _mm_add_ps(a, b); }
INLINE Reals multiply_reals(Reals a, Reals b) { return _mm_mul_ps(a, b); }

/* a * b + c, rounded once where HAS_FMA is set. */
#define HAS_FMA false
INLINE Reals multiply_add(Reals a, Reals b, Reals c) { return add_reals(multiply_reals(a, b), c); }

/* Add the upper half of the lanes to the lower until one is left. */
INLINE float sum_reals(Reals v) {
    Reals pair = _mm_add_ps(v, _mm_movehl_ps(v, v));
    return _mm_cvtss_f32(_mm_add_ss(pair, _mm_shuffle_ps(pair, pair, 1)));
}

/* Replace every NaN by F32_NAN. */
INLINE Reals canonical_nans(Reals v) {
    Reals nan = _mm_cmpunord_ps(v, v);
    return _mm_or_ps(_mm_andnot_ps(nan, v), _mm_and_ps(nan, _mm_castsi128_ps(splat_int(F32_NAN))));
}

/* LANES bf16 values. */
INLINE Reals load_bfloats(const uint8_t *from) {
    Ints halves = _mm_cvtsi64_si128((int64_t)load_u64(from));
    return _mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), halves));
}

/* LANES f16 values. */
INLINE Reals load_halves(const uint8_t *from) {
    Ints halves =
        _mm_unpacklo_epi16(_mm_setzero_si128(), _mm_cvtsi64_si128((int64_t)load_u64(from)));
    Ints sign = _mm_and_si128(halves, splat_int(INT32_MIN));
    Ints shifted = _mm_srli_epi32(_mm_xor_si128(halves, sign), 16 - F16_SHIFT);
    /* Read as a normal number, a subnormal h is (h + 2^-14) / 2. Undoing that gives the smaller
     * result for subnormals and the larger for all others. */
    Reals normal = _mm_castsi128_ps(add_ints(shifted, splat_int(F16_REBIAS)));
    Reals subnormal = _mm_sub_ps(add_reals(normal, normal), splat_real(float_of(F16_LEAST_NORMAL)));
    Ints not_finite = _mm_cmpgt_epi32(shifted, splat_int((F16_INFINITY << F16_SHIFT) - 1));
    Ints marks = _mm_or_si128(sign, _mm_and_si128(not_finite, splat_int(F32_INFINITY)));
    return _mm_or_ps(_mm_min_ps(normal, subnormal), _mm_castsi128_ps(marks));
}

/* Each lane gets the sum of its two int16 products. */
INLINE Ints dot_int16(Ints weights, Ints x) { return _mm_madd_epi16(weights, x); }

/* dot_int8 adds each lane's four int8 products to its sum. Where UNSIGNED_WEIGHTS is set, it adds
 * I8_ZERO to every weight first. Here the weights' signs move to the activations, which are never
 * -128, and so a pair of products cannot saturate 16 bits. */
#define UNSIGNED_WEIGHTS false
typedef struct {
    Ints magnitudes, signs;
} Int8Weights;

INLINE Int8Weights prepare_int8(Ints weights) {
    return (Int8Weights){_mm_abs_epi8(weights), weights};
}
INLINE Ints dot_int8(Ints sums, Int8Weights weights, Ints x) {
    Ints pairs = _mm_maddubs_epi16(weights.magnitudes, _mm_sign_epi8(x, weights.signs));
    return computed_now(add_ints(sums, dot_int16(pairs, _mm_set1_epi16(1))));
}

/* The same for unsigned weights up to 86; finish_small returns the sums as int32. Where PAIRED_SUMS
 * is set, a lane is two int16 sums until then. They may wrap on the way, but each starts with the
 * correction for its weights' excess, and so ends in range; see activation_limit. */
#define PAIRED_SUMS true
INLINE Ints dot_small(Ints sums, Ints weights, Ints x) {
    return computed_now(_mm_add_epi16(sums, _mm_maddubs_epi16(weights, x)));
}
INLINE Ints finish_small(Ints sums) { return dot_int16(sums, _mm_set1_epi16(1)); }

/* Add up the lanes of each of four vectors, wrapping. */
INLINE void sum_four(const Ints *v, int32_t *totals) {
    _mm_storeu_si128((Ints *)totals,
                     _mm_hadd_epi32(_mm_hadd_epi32(v[0], v[1]), _mm_hadd_epi32(v[2], v[3])));
}

#include "simd_kernels.h"

END_TARGET

const Kernels ssse3_kernels = SIMD_KERNELS("ssse3", "ssse3");
#endif
