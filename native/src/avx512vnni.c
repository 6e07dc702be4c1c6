/* AVX-512 with VNNI. ssse3.c explains the vector operations. */
#include "kernels.h"

#ifdef X86_64
#include "avx.h"

BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512vnni,f16c")
#include "avx512.h"

#define BLOCK_BATCH 4
#define BLOCK_TILES 2
#define SMALL_BATCH_IN_ONE_PASS /* of q8_0, where memory is slower than this arithmetic */
#define INT8_BATCH 3
#define INT8_OUTPUTS 8

/* One instruction multiplies unsigned bytes by signed ones and adds them up in 32 bits. */
INLINE Ints dot_unsigned(Ints sums, Ints weights, Ints x) {
#if defined(__GNUC__) && !defined(__clang__)
    /* gcc surrounds the intrinsic with needless register copies. */
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
#else
    return _mm512_dpbusd_epi32(sums, weights, x);
#endif
}

#define UNSIGNED_WEIGHTS true
typedef Ints Int8Weights;

INLINE Int8Weights prepare_int8(Ints weights) {
    return _mm512_xor_si512(weights, _mm512_set1_epi8(-I8_ZERO));
}
INLINE Ints dot_int8(Ints sums, Int8Weights weights, Ints x) {
    return dot_unsigned(sums, weights, x);
}

INLINE Ints begin_nibbles(int32_t offset) { return splat_int(offset); }
INLINE Ints dot_nibbles(Ints sums, Ints nibbles, Ints x) { return dot_unsigned(sums, nibbles, x); }
INLINE Ints end_nibbles(Ints sums, int32_t offset) {
    (void)offset;
    return sums;
}

#include "elementwise.h"
#include "multiply_blocks.h"
#include "multiply_floats.h"
#include "multiply_integers.h"

END_TARGET

const Kernels avx512vnni_kernels = {
    .name = "avx512vnni",
    .layout = "avx512",
    .block_tiling = {LANES, BLOCK_RUN},
    .intgemm_tiling = {INTGEMM_ROWS, VECTOR_BYTES},
    .elementwise = &elementwise,
    .multiply = {multiply_q8_0, multiply_q4_0, multiply_int8, multiply_int16, multiply_floats},
};
#endif
