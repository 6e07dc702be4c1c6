/* The rounding with what every processor of a kind has: SSE2, NEON, or plain C. Each operation
 * gives exactly the bits that it does in avx2.c. */
#include "rounding.h"

#if defined(X86_64)

#define LANES 4
typedef __m128 Reals;

INLINE Reals splat(float value) { return _mm_set1_ps(value); }
INLINE Reals add(Reals a, Reals b) { return _mm_add_ps(a, b); }
INLINE Reals subtract(Reals a, Reals b) { return _mm_sub_ps(a, b); }
INLINE Reals multiply(Reals a, Reals b) { return _mm_mul_ps(a, b); }
INLINE Reals divide(Reals a, Reals b) { return _mm_div_ps(a, b); }
INLINE Reals lesser(Reals a, Reals b) { return _mm_min_ps(a, b); }
INLINE Reals greater(Reals a, Reals b) { return _mm_max_ps(a, b); }
INLINE Reals magnitude(Reals a) { return _mm_andnot_ps(splat(-0.0f), a); }

INLINE Reals if_less(Reals a, Reals b, Reals then, Reals otherwise) {
    Reals less = _mm_cmplt_ps(a, b);
    return _mm_or_ps(_mm_and_ps(less, then), _mm_andnot_ps(less, otherwise));
}

#elif defined(ARM64)
#include <arm_neon.h>

#define LANES 4
typedef float32x4_t Reals;

INLINE Reals splat(float value) { return vdupq_n_f32(value); }
INLINE Reals add(Reals a, Reals b) { return vaddq_f32(a, b); }
INLINE Reals subtract(Reals a, Reals b) { return vsubq_f32(a, b); }
INLINE Reals multiply(Reals a, Reals b) { return vmulq_f32(a, b); }
INLINE Reals divide(Reals a, Reals b) { return vdivq_f32(a, b); }
INLINE Reals magnitude(Reals a) { return vabsq_f32(a); }

INLINE Reals if_less(Reals a, Reals b, Reals then, Reals otherwise) {
    return vbslq_f32(vcltq_f32(a, b), then, otherwise);
}

/* NEON's own minimum and maximum differ from x86's for NaN and for zeros of opposite signs. */
INLINE Reals lesser(Reals a, Reals b) { return if_less(a, b, a, b); }
INLINE Reals greater(Reals a, Reals b) { return if_less(b, a, a, b); }

#else

/* A struct of several floats would take gcc a minute and over 1 GB to optimise. */
#define LANES 1
typedef float Reals;

INLINE Reals splat(float value) { return value; }
INLINE Reals add(Reals a, Reals b) { return a + b; }
INLINE Reals subtract(Reals a, Reals b) { return a - b; }
INLINE Reals multiply(Reals a, Reals b) { return a * b; }
INLINE Reals divide(Reals a, Reals b) { return a / b; }
INLINE Reals lesser(Reals a, Reals b) { return a < b ? a : b; }
INLINE Reals greater(Reals a, Reals b) { return a > b ? a : b; }
INLINE Reals magnitude(Reals a) { return float_of(bits_of(a) & F32_MAGNITUDE); }

INLINE Reals if_less(Reals a, Reals b, Reals then, Reals otherwise) {
    return a < b ? then : otherwise;
}

#endif

static Reals as_f16(Reals a) {
    float lanes[LANES];
    memcpy(lanes, &a, sizeof a);
    NO_UNROLL for (int i = 0; i < LANES; i++) lanes[i] = f16_to_f32(f32_to_f16(lanes[i]));
    memcpy(&a, lanes, sizeof a);
    return a;
}

INLINE Reals iq4_levels(Reals codes) {
    static const float levels[] = {IQ4_LEVELS};
    float lanes[LANES];
    memcpy(lanes, &codes, sizeof codes);
    UNROLL for (int i = 0; i < LANES; i++) lanes[i] = levels[(int)lanes[i]];
    memcpy(&codes, lanes, sizeof codes);
    return codes;
}

#include "feedback.h"
#include "nearest.h"

const Rounders baseline_rounders = {round_blocks, round_with_feedback};
