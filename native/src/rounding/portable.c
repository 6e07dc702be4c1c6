/* The quantisers for any processor, as loops that compilers vectorise. Each operation gives
 * exactly the bits that its namesake in avx2.c does. */
#include "rounding.h"

#define LANES 8
typedef struct {
    float lane[LANES];
} Reals;

#define EACH_LANE(expression)                                                                      \
    Reals result;                                                                                  \
    for (int i = 0; i < LANES; i++) result.lane[i] = (expression);                                 \
    return result

INLINE Reals splat(float value) { EACH_LANE(value); }
INLINE Reals add(Reals a, Reals b) { EACH_LANE(a.lane[i] + b.lane[i]); }
INLINE Reals subtract(Reals a, Reals b) { EACH_LANE(a.lane[i] - b.lane[i]); }
INLINE Reals multiply(Reals a, Reals b) { EACH_LANE(a.lane[i] * b.lane[i]); }
INLINE Reals divide(Reals a, Reals b) { EACH_LANE(a.lane[i] / b.lane[i]); }
INLINE Reals lesser(Reals a, Reals b) { EACH_LANE(a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]); }
INLINE Reals greater(Reals a, Reals b) { EACH_LANE(a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]); }
INLINE Reals magnitude(Reals a) { EACH_LANE(float_of(bits_of(a.lane[i]) & F32_MAGNITUDE)); }
INLINE Reals as_f16(Reals a) { EACH_LANE(f16_to_f32(f32_to_f16(a.lane[i]))); }

INLINE Reals if_less(Reals a, Reals b, Reals then, Reals otherwise) {
    EACH_LANE(a.lane[i] < b.lane[i] ? then.lane[i] : otherwise.lane[i]);
}

/* `codes` are whole numbers from 0 to 15. */
INLINE Reals table_levels(Reals codes) {
    static const float levels[] = {IQ4_LEVELS};
    EACH_LANE(levels[(int)codes.lane[i]]);
}

#include "feedback.h"

const Rounders portable_rounders = {round_blocks, round_with_feedback};
