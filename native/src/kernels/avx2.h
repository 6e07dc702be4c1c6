/* The vector operations that AVX2 and AVX-VNNI share. ssse3.c explains them. */

#define COMMON_KERNELS avx2_common
#define VECTOR_BYTES 32
#define LANES 8
#define BLOCK_BATCH 4
#define BLOCK_TILES 2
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
INLINE Ints and_ints(Ints a, Ints b) { return _mm256_and_si256(a, b); }
INLINE Ints or_ints(Ints a, Ints b) { return _mm256_or_si256(a, b); }
INLINE Ints xor_ints(Ints a, Ints b) { return _mm256_xor_si256(a, b); }
INLINE Ints shift_left(Ints v, unsigned count) { return _mm256_slli_epi32(v, (int)count); }
INLINE Ints shift_right(Ints v, unsigned count) { return _mm256_srli_epi32(v, (int)count); }

INLINE Ints load_bytes(const uint8_t *from) {
    return _mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)load_u64(from)));
}
INLINE Ints load_shorts(const uint8_t *from) {
    return _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from));
}
INLINE Ints look_up(const int8_t *table, Ints codes) {
    __m128i entries = _mm_loadu_si128((const __m128i *)table);
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), codes);
}
/* The gather instruction is slower on AMD's processors, and on Intel's with newer microcode. */
INLINE Ints gather(const uint32_t *table, const uint8_t *indices, size_t size) {
#define ENTRY(lane) splat_int((int32_t)table[lane_index(indices, lane, size)])
#define PAIR(lane) _mm256_blend_epi32(ENTRY(lane), ENTRY(lane + 1), 0xaa)
    return _mm256_blend_epi32(_mm256_blend_epi32(PAIR(0), PAIR(2), 0xcc),
                              _mm256_blend_epi32(PAIR(4), PAIR(6), 0xcc), 0xf0);
}

INLINE Reals as_reals(Ints v) { return _mm256_castsi256_ps(v); }
INLINE Ints as_ints(Reals v) { return _mm256_castps_si256(v); }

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
INLINE Reals canonical_nans(Reals v) {
    return _mm256_blendv_ps(v, _mm256_castsi256_ps(splat_int(F32_NAN)),
                            _mm256_cmp_ps(v, v, _CMP_UNORD_Q));
}

INLINE Reals load_bfloats(const uint8_t *from) {
    return as_reals(shift_left(load_shorts(from), 16));
}

#define HALF_INSTRUCTIONS
INLINE Reals load_halves(const uint8_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}
INLINE void store_halves(uint8_t *to, Reals v) {
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints dot_int16(Ints weights, Ints x) { return _mm256_madd_epi16(weights, x); }

INLINE void sum_four(const Ints *v, int32_t *totals) {
    Ints halves = _mm256_hadd_epi32(_mm256_hadd_epi32(v[0], v[1]), _mm256_hadd_epi32(v[2], v[3]));
    __m128i whole =
        _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
    _mm_storeu_si128((__m128i *)totals, whole);
}
