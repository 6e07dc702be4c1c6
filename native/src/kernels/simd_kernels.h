/* Every kernel, built from the vector operations that an ISA has defined by now. */

#include "multiply_blocks.h"
#include "multiply_integers.h"

static void multiply_int8(const Panel *panel) {
    multiply_integers(I8, INT8_BATCH, INT8_OUTPUTS, panel);
}

#define SIMD_KERNELS(isa_name, layout_name)                                                        \
    {                                                                                              \
        .name = isa_name, .layout = layout_name, .block_tiling = {LANES, BLOCK_RUN},               \
        .intgemm_tiling = {INTGEMM_ROWS, VECTOR_BYTES}, .common = &COMMON_KERNELS,                 \
        .quantize_activations = quantize_activations, .multiply_blocks = multiply_blocks,          \
        .multiply_int8 = multiply_int8,                                                            \
    }

#ifndef BORROWS_COMMON_KERNELS

#include "elementwise.h"
#include "multiply_floats.h"

/* It keeps two sums for each result, so half as many results fit in the registers. */
static void multiply_int16(const Panel *panel) {
    multiply_integers(I16, INT8_BATCH * INT8_OUTPUTS / INTGEMM_ROWS, HALF_TILE, panel);
}

#define DEFINE_UNPACKER(name, ...)                                                                 \
    static void unpack_##name(Tile tile, size_t first, size_t inputs, Strip *strip) {              \
        unpack_strip(BLOCK_TYPE(name), tile, first, inputs, strip);                                \
    }
EACH_BLOCK_TYPE(DEFINE_UNPACKER)

#define UNPACKER(name, ...) unpack_##name,
const CommonKernels COMMON_KERNELS = {
    ELEMENTWISE_KERNELS,
    .multiply_floats = multiply_floats,
    .multiply_int16 = multiply_int16,
    .unpack = {EACH_BLOCK_TYPE(UNPACKER)},
};

#endif
