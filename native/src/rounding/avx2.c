/* The rounding with AVX2 and F16C. The comments here define the vector operations. */
#include "rounding.h"

#ifdef X86_64
#include "../avx.h"

BEGIN_TARGET("avx2,f16c")

#define LANES 8
typedef __m256 Reals;

INLINE Reals splat(float value) { return _mm256_set1_ps(value); }
INLINE Reals add(Reals a, Reals b) { return _mm256_add_ps(a, b); }
INLINE Reals subtract(Reals a, Reals b) { return _mm256_sub_ps(a, b); }
INLINE Reals multiply(Reals a, Reals b) { return _mm256_mul_ps(a, b); }
INLINE Reals divide(Reals a, Reals b) { return _mm256_div_ps(a, b); }
/* These two return b if the numbers are equal or either is NaN. */
INLINE Reals lesser(Reals a, Reals b) { return _mm256_min_ps(a, b); }
INLINE Reals greater(Reals a, Reals b) { return _mm256_max_ps(a, b); }
INLINE Reals magnitude(Reals a) { return _mm256_andnot_ps(splat(-0.0f), a); }

/* Round to the nearest f16, and keep it as an f32. */
INLINE Reals as_f16(Reals a) {
    return _mm256_cvtph_ps(_mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

/* a < b ? then : otherwise, in each lane. */
INLINE Reals if_less(Reals a, Reals b, Reals then, Reals otherwise) {
    return _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}

/* Look up IQ4's levels. `codes` are whole numbers from 0 to 15. */
INLINE Reals iq4_levels(Reals codes) {
    __m256i levels = _mm256_setr_epi8(IQ4_LEVELS, IQ4_LEVELS);
    __m256i low_bytes = _mm256_shuffle_epi8(levels, _mm256_cvttps_epi32(codes));
    return _mm256_cvtepi32_ps(_mm256_srai_epi32(_mm256_slli_epi32(low_bytes, 24), 24));
}

#include "feedback.h"
#include "nearest.h"

END_TARGET

const Rounders avx2_rounders = {round_blocks, round_with_feedback};
#endif
