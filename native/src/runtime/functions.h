/* exp, log, tanh, erf, sine and cosine from plain arithmetic, because libm's results vary by machine.
 *
 * The f32 functions have no branches, so that loops over them vectorise. NaN gives NaN. */
#ifndef LC_RUNTIME_FUNCTIONS_H
#define LC_RUNTIME_FUNCTIONS_H

#include "../scalar.h"

#define LOG2_E 1.44269504f
#define LN2_HIGH 0.693359375f /* few enough bits that its multiples are exact */
#define LN2_LOW -2.12194440e-4f
#define EXP_LIMIT 87.0f /* e to this power, and its reciprocal, are normal floats */

/* For x within the limit. The relative error is below 3e-7. */
INLINE float exp_in_range(float x) {
    int32_t twos = round_even(x * LOG2_E);
    float r = x - (float)twos * LN2_HIGH - (float)twos * LN2_LOW, square = r * r;
    float series = (1 + r) + square * ((1.0f / 2 + r * (1.0f / 6)) +
                                       square * ((1.0f / 24 + r * (1.0f / 120)) +
                                                 square * (1.0f / 720)));
    return series * float_of(bits_of(1) + ((uint32_t)twos << F32_FRACTION_BITS));
}

INLINE float at_least(float x, float least) { return least > x ? least : x; }
INLINE float at_most(float x, float most) { return most < x ? most : x; }

INLINE float portable_exp(float x) {
    return exp_in_range(at_most(at_least(x, -EXP_LIMIT), EXP_LIMIT));
}

/* ln(1 + x), for x from 0 to 2^64. The relative error is below 4e-7. */
INLINE float portable_log1p(float x) {
    /* 1 + x = 2^twos * m, with m within a factor of the root of 2 from 1. */
    uint32_t twos = (bits_of((1 + x) * 1.41421356f) - bits_of(1)) >> F32_FRACTION_BITS;
    float less_one = twos ? float_of(bits_of(1 + x) - (twos << F32_FRACTION_BITS)) - 1 : x;
    float r = less_one / (less_one + 2), square = r * r;
    float series = 2 + square * (2.0f / 3 + square * (2.0f / 5 + square * (2.0f / 7 + square * (2.0f / 9))));
    return (float)twos * LN2_HIGH + (r * series + (float)twos * LN2_LOW);
}

/* Beyond 20, the result is x to the last bit. */
INLINE float softplus(float x) { return x < 20 ? portable_log1p(portable_exp(x)) : x; }

/* x times the sigmoid of y. */
INLINE float times_sigmoid(float x, float y) { return x / (1 + portable_exp(-y)); }

INLINE float portable_tanh(float x) { return 1 - times_sigmoid(2, -2 * x); }

INLINE float gelu_tanh(float x) {
    const float twice_root = 1.59576912f; /* 2 sqrt(2 / pi) */
    return times_sigmoid(x, twice_root * (x + 0.044715f * x * x * x));
}

/* The tail of the normal distribution is formula 26.2.17 of Abramowitz and Stegun, good to 1e-7. */
INLINE float gelu_erf(float x) {
    const float density_at_0 = 0.39894228f;
    float t = 1 / (1 + 0.2316419f * float_of((uint32_t)magnitude_bits(x)));
    float series =
        t * (0.31938153f +
             t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    /* The floor keeps the product clear of subnormals, which are slow. */
    float tail = density_at_0 * series * exp_in_range(at_least(-0.5f * x * x, -EXP_LIMIT / 2));
    return x * (x < 0 ? tail : 1 - tail);
}

#define HALF_PI 1.5707963267948966
#define TAYLOR_TERMS 6 /* within an eighth of a turn, the next is below 1e-12 */

/* For angles from 0 to 2^32, in radians. */
INLINE void cosine_and_sine(double angle, float *cosine, float *sine) {
    int64_t quarters = (int64_t)(angle / HALF_PI + 0.5);
    double r = angle - (double)quarters * HALF_PI, c = 1, s = 1;
    UNROLL for (int n = 2 * TAYLOR_TERMS; n > 0; n -= 2) {
        c = 1 - c * r * r * (1.0 / (n * (n - 1)));
        s = 1 - s * r * r * (1.0 / (n * (n + 1)));
    }
    const double sines[] = {s * r, c, -s * r, -c}; /* after 0 to 3 more quarter turns */
    *sine = (float)sines[quarters % 4];
    *cosine = (float)sines[(quarters + 1) % 4];
}

#endif
