/* The vector operations that AVX512BW and AVX512-VNNI share. ssse3.c explains them. */

#define COMMON_KERNELS avx512_common
#define VECTOR_BYTES 64
#define LANES 16
#define BLOCK_BATCH 4
#define BLOCK_TILES 2
#define INT8_BATCH 3
#define INT8_OUTPUTS 8
#define FLOAT_BATCH 4
#define FLOAT_OUTPUTS 6

typedef __m512i Ints;
typedef __m512 Reals;

INLINE Ints load_ints(const uint8_t *from) { return _mm512_loadu_si512(from); }
INLINE Ints splat_int(int32_t value) { return _mm512_set1_epi32(value); }
INLINE Ints add_ints(Ints a, Ints b) { return _mm512_add_epi32(a, b); }
INLINE Ints high_halves(Ints v) { return _mm512_srai_epi32(v, 16); }
INLINE Ints and_ints(Ints a, Ints b) { return _mm512_and_si512(a, b); }
INLINE Ints or_ints(Ints a, Ints b) { return _mm512_or_si512(a, b); }
INLINE Ints xor_ints(Ints a, Ints b) { return _mm512_xor_si512(a, b); }
INLINE Ints shift_left(Ints v, unsigned count) { return _mm512_slli_epi32(v, count); }
INLINE Ints shift_right(Ints v, unsigned count) { return _mm512_srli_epi32(v, count); }

INLINE Ints load_bytes(const uint8_t *from) {
    return _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)from));
}
INLINE Ints load_shorts(const uint8_t *from) {
    return _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from));
}
INLINE Ints look_up(const int8_t *table, Ints codes) {
    __m128i entries = _mm_loadu_si128((const __m128i *)table);
    return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(entries), codes);
}
/* With a size of 1 this reads up to 3 bytes beyond the indices, where every block has signs. */
INLINE Ints gather(const uint32_t *table, const uint8_t *indices, size_t size) {
    Ints lanes = load_ints(indices);
    return _mm512_i32gather_epi32(size == 1 ? and_ints(lanes, splat_int(0xff)) : lanes, table, 4);
}

INLINE Reals as_reals(Ints v) { return _mm512_castsi512_ps(v); }
INLINE Ints as_ints(Reals v) { return _mm512_castps_si512(v); }

INLINE Reals load_reals(const uint8_t *from) { return _mm512_loadu_ps(from); }
INLINE void store_reals(uint8_t *to, Reals v) { _mm512_storeu_ps(to, v); }
INLINE Reals splat_real(float value) { return _mm512_set1_ps(value); }
INLINE Reals to_reals(Ints v) { return _mm512_cvtepi32_ps(v); }
INLINE Reals add_reals(Reals a, Reals b) { return _mm512_add_ps(a, b); }
INLINE Reals multiply_reals(Reals a, Reals b) { return _mm512_mul_ps(a, b); }
#define HAS_FMA true
INLINE Reals multiply_add(Reals a, Reals b, Reals c) { return _mm512_fmadd_ps(a, b, c); }
INLINE float sum_reals(Reals v) {
    __m256 upper = _mm256_castsi256_ps(_mm512_extracti64x4_epi64(_mm512_castps_si512(v), 1));
    __m256 eight = _mm256_add_ps(_mm512_castps512_ps256(v), upper);
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
    __m128 pair = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(pair, _mm_shuffle_ps(pair, pair, 1)));
}
INLINE Reals canonical_nans(Reals v) {
    __mmask16 nan = _mm512_cmp_ps_mask(v, v, _CMP_UNORD_Q);
    return _mm512_mask_mov_ps(v, nan, _mm512_castsi512_ps(splat_int(F32_NAN)));
}

INLINE Reals load_bfloats(const uint8_t *from) {
    return as_reals(shift_left(load_shorts(from), 16));
}

#define HALF_INSTRUCTIONS
INLINE Reals load_halves(const uint8_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}
INLINE void store_halves(uint8_t *to, Reals v) {
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints dot_int16(Ints weights, Ints x) { return _mm512_madd_epi16(weights, x); }

INLINE void sum_four(const Ints *v, int32_t *totals) {
    Ints first = add_ints(_mm512_unpacklo_epi32(v[0], v[1]), _mm512_unpackhi_epi32(v[0], v[1]));
    Ints second = add_ints(_mm512_unpacklo_epi32(v[2], v[3]), _mm512_unpackhi_epi32(v[2], v[3]));
    Ints quarters =
        add_ints(_mm512_unpacklo_epi64(first, second), _mm512_unpackhi_epi64(first, second));
    __m256i halves =
        _mm256_add_epi32(_mm512_castsi512_si256(quarters), _mm512_extracti64x4_epi64(quarters, 1));
    __m128i whole =
        _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
    _mm_storeu_si128((__m128i *)totals, whole);
}
