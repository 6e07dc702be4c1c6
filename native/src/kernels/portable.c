/* Plain C on row-major weights, for any processor. */
#include "../kernels.h"

/* The float product takes single floats for vectors. ssse3.c explains these operations. */
#define LANES 1
#define FLOAT_BATCH 1
#define FLOAT_OUTPUTS 1
#define HAS_FMA false
#define UNSIGNED_WEIGHTS false
#define PAIRED_SUMS false

typedef float Reals;

INLINE Reals load_reals(const uint8_t *from) { return load_f32(from); }
INLINE Reals load_halves(const uint8_t *from) { return load_float(F16, from); }
INLINE Reals load_bfloats(const uint8_t *from) { return load_float(BF16, from); }
INLINE Reals splat_real(float value) { return value; }
INLINE Reals add_reals(Reals a, Reals b) { return a + b; }
INLINE Reals multiply_reals(Reals a, Reals b) { return a * b; }
INLINE Reals multiply_add(Reals a, Reals b, Reals c) { return a * b + c; }
INLINE float sum_reals(Reals v) { return v; }

#include "activations.h"
#include "elementwise.h"
#include "multiply_floats.h"

INLINE int32_t dot_int8(const int8_t *weights, const int8_t *activations, size_t count) {
    int32_t sum = 0;
    NO_UNROLL for (size_t i = 0; i < count; i++) sum += weights[i] * activations[i];
    return sum;
}

INLINE void multiply_planes(const BlockType *type, const Panel *panel) {
    size_t blocks = panel->scale_row_bytes / SCALE_BYTES;
    for (size_t output = 0; output < panel->outputs; output++) {
        const uint8_t *data = panel->data + output * panel->row_bytes;
        const uint8_t *scales = panel->scales + output * panel->scale_row_bytes;
        for (size_t row = 0; row < panel->batch; row++) {
            const ActivationBlock *x =
                (const ActivationBlock *)(panel->activations + row * panel->activation_stride);
            float total = 0;
            for (size_t b = 0; b < blocks; b++) {
                int8_t room[BLOCK];
                const int8_t *levels = plane_levels(type, data + b * tiled_bytes(type), room);
                int32_t sum = dot_int8(levels, x[b].values, BLOCK);
                float scale = f16_to_f32(load_u16(scales + b * SCALE_BYTES)) * x[b].scale;
                total += (float)sum * scale;
            }
            store_output(panel, row, output, total);
        }
    }
}

#define PASS_ROWS 32 /* of activations, that share one decoding of a block */

INLINE float add_terms(const BlockType *type, size_t size, const DecodedBlock *weights,
                       const ActivationBlock *blocks, float total) {
    for (size_t first = 0, group = 0; first < type->weights; first += size, group++) {
        const ActivationBlock *x = &blocks[first / BLOCK];
        size_t within = first % BLOCK / size;
        int32_t sum = dot_int8(weights->levels + first, x->values + first % BLOCK, size);
        float scale = weights->scales[group];
        float offset = has_offsets(type) ? weights->offsets[group] : 0;
        total += (float)(has_offsets(type) ? sum + x->starts[within] : sum) * (scale * x->scale);
        if (!has_offsets(type)) continue;
        if (level_excess(type)) offset = scale * (float)level_excess(type) + offset;
        total += round_to_12_bits(offset) * x->sums[within];
    }
    return total;
}

/* One row of GGUF's blocks by up to PASS_ROWS of activations, from `row`. */
static void multiply_gguf_row(const Panel *panel, size_t output, size_t row) {
    const BlockType *type = &block_types[panel->matrix->block_type];
    size_t rows = min_size(PASS_ROWS, panel->batch - row);
    const uint8_t *block = panel->data + output * panel->row_bytes;
    float totals[PASS_ROWS] = {0};
    for (size_t k = 0; k < panel->matrix->inputs; k += type->weights, block += type->bytes) {
        DecodedBlock weights;
        decode_block(panel->matrix->block_type, block, &weights);
        for (size_t r = 0; r < rows; r++) {
            const uint8_t *prepared = panel->activations + (row + r) * panel->activation_stride;
            const ActivationBlock *x = (const ActivationBlock *)prepared + k / BLOCK;
            totals[r] = type->group == BLOCK ? add_terms(type, BLOCK, &weights, x, totals[r])
                                             : add_terms(type, MIN_GROUP, &weights, x, totals[r]);
        }
    }
    for (size_t r = 0; r < rows; r++) store_output(panel, row + r, output, totals[r]);
}

INLINE int64_t dot_int16(const uint8_t *weights, const uint8_t *activations, size_t bytes) {
    int64_t sum = 0;
    for (size_t i = 0; i < bytes; i += sizeof(int16_t))
        sum += (int16_t)load_u16(weights + i) * (int16_t)load_u16(activations + i);
    return sum;
}

INLINE void multiply_integers(WeightType type, const Panel *panel) {
    for (size_t output = 0; output < panel->outputs; output++) {
        const uint8_t *weights = panel->data + output * panel->row_bytes;
        for (size_t row = 0; row < panel->batch; row++) {
            const uint8_t *x = panel->activations + row * panel->activation_stride;
            int64_t sum =
                type == I8 ? dot_int8((const int8_t *)weights, (const int8_t *)x, panel->row_bytes)
                           : dot_int16(weights, x, panel->row_bytes);
            float scale = panel->weight_scale * row_scale(panel, row)->scale;
            store_output(panel, row, output, (float)sum * scale);
        }
    }
}

static void multiply_blocks(const Panel *panel) {
    BlockTypeId id = panel->matrix->block_type;
    if (id == TYPE_q8_0) multiply_planes(BLOCK_TYPE(q8_0), panel);
    else if (id == TYPE_q4_0) multiply_planes(BLOCK_TYPE(q4_0), panel);
    else
        for (size_t output = 0; output < panel->outputs; output++)
            for (size_t row = 0; row < panel->batch; row += PASS_ROWS)
                multiply_gguf_row(panel, output, row);
}
static void multiply_int8(const Panel *panel) { multiply_integers(I8, panel); }
static void multiply_int16(const Panel *panel) { multiply_integers(I16, panel); }

static const CommonKernels common = {
    ELEMENTWISE_KERNELS,
    .multiply_floats = multiply_floats,
    .multiply_int16 = multiply_int16,
};

const Kernels portable_kernels = {
    .name = "portable",
    .layout = "portable",
    .block_tiling = {1, 0},
    .intgemm_tiling = {1, 0},
    .common = &common,
    .quantize_activations = quantize_activations,
    .multiply_blocks = multiply_blocks,
    .multiply_int8 = multiply_int8,
};
