/* NEON with the dot-product extension, on SSSE3's tilings. ssse3.c explains the vector operations.
 */
#include "../kernels.h"

#ifdef NEON_KERNELS
#include <arm_neon.h>

#if defined(__ARM_FEATURE_DOTPROD)
#undef END_TARGET
#define END_TARGET
#elif defined(__clang__)
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif

#define COMMON_KERNELS neon_common
#define VECTOR_BYTES 16
#define LANES 4
#define BLOCK_BATCH 4
#define BLOCK_TILES 2
#define INT8_BATCH 3
#define INT8_OUTPUTS 8
#define FLOAT_BATCH 2
#define FLOAT_OUTPUTS 3

typedef int32x4_t Ints;
typedef float32x4_t Reals;

INLINE Ints load_ints(const uint8_t *from) { return vreinterpretq_s32_u8(vld1q_u8(from)); }
INLINE Ints splat_int(int32_t value) { return vdupq_n_s32(value); }
INLINE Ints add_ints(Ints a, Ints b) { /* as unsigned, since it must wrap */
    return vreinterpretq_s32_u32(vaddq_u32(vreinterpretq_u32_s32(a), vreinterpretq_u32_s32(b)));
}
INLINE Ints high_halves(Ints v) { return vshrq_n_s32(v, 16); }
INLINE Ints and_ints(Ints a, Ints b) { return vandq_s32(a, b); }
INLINE Ints or_ints(Ints a, Ints b) { return vorrq_s32(a, b); }
INLINE Ints xor_ints(Ints a, Ints b) { return veorq_s32(a, b); }
INLINE Ints shift_left(Ints v, unsigned count) { return vshlq_s32(v, splat_int((int32_t)count)); }
INLINE Ints shift_right(Ints v, unsigned count) {
    return vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(v), splat_int(-(int32_t)count)));
}

INLINE Ints load_bytes(const uint8_t *from) {
    return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load_u32(from))))));
}
INLINE Ints load_shorts(const uint8_t *from) {
    return vreinterpretq_s32_u32(vmovl_u16(vreinterpret_u16_u8(vld1_u8(from))));
}
INLINE Ints look_up(const int8_t *table, Ints codes) {
    return vreinterpretq_s32_s8(vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_s32(codes)));
}
INLINE Ints gather(const uint32_t *table, const uint8_t *indices, size_t size) {
    uint32x4_t v = vld1q_dup_u32(table + lane_index(indices, 0, size));
    v = vld1q_lane_u32(table + lane_index(indices, 1, size), v, 1);
    v = vld1q_lane_u32(table + lane_index(indices, 2, size), v, 2);
    return vreinterpretq_s32_u32(vld1q_lane_u32(table + lane_index(indices, 3, size), v, 3));
}

INLINE Reals as_reals(Ints v) { return vreinterpretq_f32_s32(v); }
INLINE Ints as_ints(Reals v) { return vreinterpretq_s32_f32(v); }

INLINE Reals load_reals(const uint8_t *from) { return vreinterpretq_f32_u8(vld1q_u8(from)); }
INLINE void store_reals(uint8_t *to, Reals v) { vst1q_u8(to, vreinterpretq_u8_f32(v)); }
INLINE Reals splat_real(float value) { return vdupq_n_f32(value); }
INLINE Reals to_reals(Ints v) { return vcvtq_f32_s32(v); }
INLINE Reals add_reals(Reals a, Reals b) { return vaddq_f32(a, b); }
INLINE Reals multiply_reals(Reals a, Reals b) { return vmulq_f32(a, b); }
#define HAS_FMA true
INLINE Reals multiply_add(Reals a, Reals b, Reals c) { return vfmaq_f32(c, a, b); }
INLINE float sum_reals(Reals v) { return vpadds_f32(vadd_f32(vget_low_f32(v), vget_high_f32(v))); }
INLINE Reals canonical_nans(Reals v) {
    return vbslq_f32(vceqq_f32(v, v), v, vreinterpretq_f32_s32(splat_int(F32_NAN)));
}

INLINE Reals load_bfloats(const uint8_t *from) {
    return vreinterpretq_f32_u32(vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16));
}

#define HALF_INSTRUCTIONS
INLINE Reals load_halves(const uint8_t *from) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}
INLINE void store_halves(uint8_t *to, Reals v) {
    vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(v)));
}

INLINE Ints dot_int16(Ints weights, Ints x) {
    int16x8_t a = vreinterpretq_s16_s32(weights), b = vreinterpretq_s16_s32(x);
    return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

#define UNSIGNED_WEIGHTS false
typedef Ints Int8Weights;

INLINE Int8Weights prepare_int8(Ints weights) { return weights; }
INLINE Ints dot_int8(Ints sums, Int8Weights weights, Ints x) {
    return vdotq_s32(sums, vreinterpretq_s8_s32(weights), vreinterpretq_s8_s32(x));
}

#define PAIRED_SUMS false
INLINE Ints dot_small(Ints sums, Ints weights, Ints x) { return dot_int8(sums, weights, x); }
INLINE Ints finish_small(Ints sums) { return sums; }

INLINE void sum_four(const Ints *v, int32_t *totals) {
    vst1q_s32(totals, vpaddq_s32(vpaddq_s32(v[0], v[1]), vpaddq_s32(v[2], v[3])));
}

#include "simd_kernels.h"

END_TARGET

const Kernels neon_kernels = SIMD_KERNELS("neon", "ssse3");
#endif
