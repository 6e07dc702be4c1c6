/* The rounding with AVX-512. avx2.c explains the vector operations. */
#include "rounding.h"

#ifdef X86_64
#include "../avx.h"

BEGIN_TARGET("avx512f")

#define LANES 16
typedef __m512 Reals;

INLINE Reals splat(float value) { return _mm512_set1_ps(value); }
INLINE Reals add(Reals a, Reals b) { return _mm512_add_ps(a, b); }
INLINE Reals subtract(Reals a, Reals b) { return _mm512_sub_ps(a, b); }
INLINE Reals multiply(Reals a, Reals b) { return _mm512_mul_ps(a, b); }
INLINE Reals divide(Reals a, Reals b) { return _mm512_div_ps(a, b); }
INLINE Reals lesser(Reals a, Reals b) { return _mm512_min_ps(a, b); }
INLINE Reals greater(Reals a, Reals b) { return _mm512_max_ps(a, b); }
INLINE Reals magnitude(Reals a) { return _mm512_abs_ps(a); }
INLINE Reals as_f16(Reals a) {
    return _mm512_cvtph_ps(_mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Reals if_less(Reals a, Reals b, Reals then, Reals otherwise) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), otherwise, then);
}

INLINE Reals iq4_levels(Reals codes) {
    static const float levels[] = {IQ4_LEVELS};
    return _mm512_permutexvar_ps(_mm512_cvttps_epi32(codes), _mm512_loadu_ps(levels));
}

#include "feedback.h"
#include "nearest.h"

END_TARGET

const Rounders avx512_rounders = {round_blocks, round_with_feedback};
#endif
