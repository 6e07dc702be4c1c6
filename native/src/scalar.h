/* Compiler differences, unaligned access, and conversions of single floats.
 *
 * The conversions have no branches, so that loops over them vectorise. */
#ifndef LC_SCALAR_H
#define LC_SCALAR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "llama-convert maps little-endian files, so it needs a little-endian processor"
#endif

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define X86_64 1
#include <emmintrin.h>
#elif defined(__aarch64__) || defined(_M_ARM64)
#define ARM64 1
#endif

#define PRAGMA(text) _Pragma(#text)

/* UNROLL marks loops over arrays that must become registers, and NO_UNROLL short ones that gcc
 * would unroll where it should vectorise them. BEGIN_TARGET lets the functions up to END_TARGET
 * use more instructions than the rest of the build; MSVC always allows that. */
#if defined(__clang__)
#define INLINE static inline __attribute__((always_inline, unused))
#define UNROLL PRAGMA(clang loop unroll(full))
#define NO_UNROLL
#define BEGIN_TARGET(features)                                                                     \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#elif defined(__GNUC__)
#define INLINE static inline __attribute__((always_inline))
#define UNROLL PRAGMA(GCC unroll 16)
#define NO_UNROLL PRAGMA(GCC unroll 1)
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#else
#define INLINE static __forceinline
#define UNROLL
#define NO_UNROLL
#define BEGIN_TARGET(features)
#define END_TARGET
#pragma fp_contract(off)
#endif

#ifdef __SANITIZE_ADDRESS__ /* a check for each unrolled access takes minutes to compile */
#undef UNROLL
#define UNROLL
#endif

#define CACHE_LINE 64

/* A hint, so it may point beyond the buffer. */
INLINE void prefetch(const uint8_t *base, size_t offset) {
    const char *address = (const char *)((uintptr_t)base + offset);
#if defined(__GNUC__) || defined(__clang__)
    __builtin_prefetch(address);
#elif defined(X86_64)
    _mm_prefetch(address, _MM_HINT_T0);
#else
    (void)address;
#endif
}

/* Force a vector to be computed here, into a register. gcc would otherwise put off a chain of
 * additions until its end, and spill every term to the stack meanwhile. */
#if defined(X86_64) && defined(__GNUC__) && !defined(__clang__)
#define computed_now(vector)                                                                       \
    __extension__({                                                                                \
        __typeof__(vector) v_ = vector;                                                            \
        __asm__ volatile("" : "+v"(v_));                                                           \
        v_;                                                                                        \
    })
#else
#define computed_now(vector) (vector)
#endif

#define F32_SIGN 0x80000000u
#define F32_MAGNITUDE 0x7fffffff
#define F32_INFINITY 0x7f800000
#define F32_QUIET 0x00400000
#define F32_NAN (F32_INFINITY | F32_QUIET) /* every NaN in a product's result has these bits */
#define F32_FRACTION_BITS 23

#define F16_SIGN 0x8000
#define F16_INFINITY 0x7c00
#define F16_QUIET 0x0200
#define F16_FRACTION 0x03ff
#define F16_SHIFT 13 /* fraction bits that f32 has and f16 lacks */
#define F16_REBIAS ((127 - 15) << F32_FRACTION_BITS)
/* These three are the bits of f32 magnitudes. */
#define F16_LEAST_NORMAL 0x38800000 /* 2^-14 */
#define F16_OVERFLOW 0x477ff000     /* 65520, the least that rounds to infinity */
#define BF16_OVERFLOW 0x7f7f8000

INLINE size_t min_size(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t max_size(size_t a, size_t b) { return a > b ? a : b; }
INLINE size_t divide_up(size_t value, size_t divisor) { return (value + divisor - 1) / divisor; }
INLINE size_t round_up(size_t value, size_t step) { return divide_up(value, step) * step; }

INLINE uint16_t load_u16(const void *from) {
    uint16_t v;
    memcpy(&v, from, sizeof v);
    return v;
}
INLINE uint32_t load_u32(const void *from) {
    uint32_t v;
    memcpy(&v, from, sizeof v);
    return v;
}
INLINE uint64_t load_u64(const void *from) {
    uint64_t v;
    memcpy(&v, from, sizeof v);
    return v;
}
INLINE float load_f32(const void *from) {
    float v;
    memcpy(&v, from, sizeof v);
    return v;
}
INLINE float float_at(const uint8_t *floats, size_t index) {
    return load_f32(floats + index * sizeof(float));
}
INLINE void store_u16(void *to, uint16_t value) { memcpy(to, &value, sizeof value); }
INLINE void store_f32(void *to, float value) { memcpy(to, &value, sizeof value); }
INLINE uint32_t bits_of(float value) { return load_u32(&value); }
INLINE float float_of(uint32_t bits) { return load_f32(&bits); }

/* Magnitudes order as their bits do, with infinity above all numbers and NaN above that. */
INLINE int32_t magnitude_bits(float value) { return (int32_t)(bits_of(value) & F32_MAGNITUDE); }

/* NaN keeps its payload and becomes quiet, here and in f32_to_f16, as with F16C. */
INLINE float f16_to_f32(uint16_t half) {
    int32_t shifted = (half & ~F16_SIGN) << F16_SHIFT;
    int32_t bits = shifted + F16_REBIAS;
    float subnormal = float_of((uint32_t)shifted + F16_LEAST_NORMAL) - float_of(F16_LEAST_NORMAL);
    bits = bits < F16_LEAST_NORMAL ? (int32_t)bits_of(subnormal) : bits;
    bits |= shifted >= F16_INFINITY << F16_SHIFT ? F32_INFINITY : 0;
    bits |= shifted > F16_INFINITY << F16_SHIFT ? F32_QUIET : 0;
    return float_of((uint32_t)bits | (uint32_t)(half & F16_SIGN) << 16);
}

/* Drop the low `count` bits, rounding to nearest even. */
INLINE uint32_t round_off(uint32_t bits, int count) {
    return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

INLINE uint16_t f32_to_f16(float value) {
    int32_t size = magnitude_bits(value);
    uint32_t normal = round_off((uint32_t)size - F16_REBIAS, F16_SHIFT);
    /* Floats just above 0.5 are as far apart as f16's subnormals, so the addition rounds. */
    uint32_t subnormal = bits_of(float_of((uint32_t)size) + 0.5f) - bits_of(0.5f);
    uint32_t nan = F16_INFINITY | F16_QUIET | ((uint32_t)size >> F16_SHIFT & F16_FRACTION);
    uint32_t half = size < F16_LEAST_NORMAL ? subnormal : normal;
    half = size >= F16_OVERFLOW ? F16_INFINITY : half;
    half = size > F32_INFINITY ? nan : half;
    return (uint16_t)(half | (bits_of(value) >> 16 & F16_SIGN));
}

INLINE float bf16_to_f32(uint16_t half) { return float_of((uint32_t)half << 16); }

INLINE uint16_t f32_to_bf16(float value) {
    uint32_t bits = bits_of(value);
    bool nan = magnitude_bits(value) > F32_INFINITY;
    return (uint16_t)(nan ? (bits | F32_QUIET) >> 16 : round_off(bits, 16));
}

/* Round to nearest even, for magnitudes below 2^22. */
INLINE int32_t round_even(float value) {
    const float one_apart = 12582912.0f; /* 1.5 * 2^23: the floats around it are the integers */
    return (int32_t)(bits_of(value + one_apart) - bits_of(one_apart));
}

#endif
