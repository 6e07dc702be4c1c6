/* Packed weights back to floats. Writing the floats is what takes the time, so plain C will do. */
#include "product.h"

/* A block of a type with a scale plane, whose codes and scale may lie apart. */
INLINE void split_block_to_floats(const BlockType *type, const uint8_t *restrict codes,
                                  const uint8_t *half, uint8_t *restrict floats) {
    float scale = f16_to_f32(load_u16(half));
    int8_t room[BLOCK];
    const int8_t *levels = plane_levels(type, codes, room);
    for (size_t i = 0; i < BLOCK; i++) store_f32(floats + 4 * i, levels[i] * scale);
}

INLINE void simple_blocks_to_floats(const BlockType *type, const uint8_t *blocks, size_t count,
                                    uint8_t *floats) {
    for (size_t b = 0; b < count; b++, blocks += type->bytes, floats += BLOCK * sizeof(float))
        split_block_to_floats(type, blocks + plane_bytes(type), blocks, floats);
}

static void any_blocks_to_floats(BlockTypeId id, const uint8_t *blocks, size_t count,
                                 uint8_t *floats) {
    const BlockType type = block_types[id];
    for (size_t b = 0; b < count; b++) {
        DecodedBlock block;
        decode_block(id, blocks + b * type.bytes, &block);
        for (size_t first = 0; first < type.weights; first += MIN_GROUP) {
            size_t group = type.group == BLOCK ? first / BLOCK : first / MIN_GROUP;
            float scale = block.scales[group];
            /* Adding -0 changes no float, not even the sign of a zero. */
            float offset = has_offsets(&type) ? block.offsets[group] : -0.0f;
            NO_UNROLL for (size_t i = 0; i < MIN_GROUP; i++)
                store_f32(floats + 4 * i, scale * block.levels[first + i] + offset);
            floats += MIN_GROUP * sizeof(float);
        }
    }
}

void blocks_to_floats(BlockTypeId id, const uint8_t *blocks, size_t count, uint8_t *floats) {
    if (id == TYPE_q8_0) simple_blocks_to_floats(BLOCK_TYPE(q8_0), blocks, count, floats);
    else if (id == TYPE_q4_0) simple_blocks_to_floats(BLOCK_TYPE(q4_0), blocks, count, floats);
    else any_blocks_to_floats(id, blocks, count, floats);
}

static void gguf_row(const Matrix *matrix, size_t row, uint8_t *floats) {
    BlockRows rows = {(uint8_t *)matrix->data, tile_height(matrix, row)};
    size_t weights = block_types[matrix->block_type].weights;
    for (size_t b = 0; b < matrix->inputs / weights; b++) {
        uint8_t block[MAX_BLOCK_BYTES];
        untile_block(matrix->block_type, rows, matrix->row_bytes, row, b, block);
        any_blocks_to_floats(matrix->block_type, block, 1, floats + b * weights * sizeof(float));
    }
}

/* A row's runs start at `first` and lie a tile's height times their own length apart. */
INLINE const uint8_t *first_run(const uint8_t *plane, size_t row_bytes, Tiling tiling, size_t row) {
    size_t within = row % tiling.rows;
    return plane + (row - within) * row_bytes + within * tiling.run;
}

INLINE void split_row(const BlockType *type, const Matrix *matrix, size_t row, uint8_t *floats) {
    size_t height = matrix->tiling.rows;
    const uint8_t *run = first_run(matrix->data, matrix->row_bytes, matrix->tiling, row);
    const uint8_t *scale =
        first_run(matrix->scales, matrix->scale_row_bytes, scale_tiling(matrix->tiling), row);
    for (size_t b = 0; b < matrix->inputs / BLOCK; b++, scale += height * SCALE_BYTES) {
        uint8_t codes[BLOCK];
        for (size_t i = 0; i < tiled_bytes(type); i += BLOCK_RUN, run += height * BLOCK_RUN)
            memcpy(codes + i, run, BLOCK_RUN);
        split_block_to_floats(type, codes, scale, floats + b * BLOCK * sizeof(float));
    }
}

INLINE void integer_row(WeightType type, const Matrix *matrix, size_t row,
                        uint8_t *restrict floats) {
    size_t run_bytes = matrix->tiling.rows == 1 ? matrix->row_bytes : matrix->tiling.run;
    size_t run_length = run_bytes / integer_bytes(type);
    const uint8_t *run = first_run(matrix->data, matrix->row_bytes, matrix->tiling, row);
    float multiplier = matrix->multiplier;
    for (size_t first = 0; first < matrix->inputs; first += run_length) {
        const uint8_t *integers = run + first / run_length * matrix->tiling.rows * run_bytes;
        size_t count = min_size(run_length, matrix->inputs - first);
        for (size_t i = 0; i < count; i++) {
            int value = type == I8 ? (int8_t)integers[i] : (int16_t)load_u16(integers + 2 * i);
            store_f32(floats + 4 * (first + i), (float)value / multiplier);
        }
    }
}

static void float_row(const Matrix *matrix, size_t row, uint8_t *floats) {
    FloatType type = matrix->float_type;
    size_t step = matrix->column_major ? matrix->row_bytes : float_bytes(type);
    const uint8_t *from =
        matrix->data + row * (matrix->column_major ? float_bytes(type) : matrix->row_bytes);
    for (size_t i = 0; i < matrix->inputs; i++)
        store_f32(floats + i * sizeof(float), load_float(type, from + i * step));
}

void dequantize_row(const Matrix *matrix, size_t row, uint8_t *floats) {
    if (matrix->type == FLOATS) float_row(matrix, row, floats);
    else if (matrix->type == I8) integer_row(I8, matrix, row, floats);
    else if (matrix->type == I16) integer_row(I16, matrix, row, floats);
    else if (matrix->block_type == TYPE_q8_0) split_row(BLOCK_TYPE(q8_0), matrix, row, floats);
    else if (matrix->block_type == TYPE_q4_0) split_row(BLOCK_TYPE(q4_0), matrix, row, floats);
    else gguf_row(matrix, row, floats);
}
