/* Every kernel, built from the vector operations that an ISA has defined by now. */

#include "elementwise.h"
#include "multiply_blocks.h"
#include "multiply_floats.h"
#include "multiply_integers.h"

#define SIMD_KERNELS(isa_name, layout_name)                                                        \
    {                                                                                              \
        .name = isa_name, .layout = layout_name, .block_tiling = {LANES, BLOCK_RUN},               \
        .intgemm_tiling = {INTGEMM_ROWS, VECTOR_BYTES}, .elementwise = &elementwise,               \
        .multiply_blocks = multiply_blocks, .multiply_floats = multiply_floats,                    \
        .multiply_int8 = multiply_int8, .multiply_int16 = multiply_int16,                          \
    }
