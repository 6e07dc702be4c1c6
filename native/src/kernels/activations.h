/* Quantising activations for the block types, as plain loops that the compiler vectorises. */

/* How much the bytes that this ISA multiplies by exceed a type's levels. */
INLINE int32_t kernel_excess(const BlockType *type) {
    return !type->codes.is_signed ? level_excess(type) : UNSIGNED_WEIGHTS ? I8_ZERO : 0;
}

/* Between these, a sum times any offset is exact. Beyond them, it counts as 0 or infinite. */
#define MIN_SUM 0x1p-100f
#define MAX_SUM 0x1p100f

INLINE float bounded_sum(float sum) {
    int32_t size = magnitude_bits(sum);
    if (size < magnitude_bits(MIN_SUM)) return 0;
    return size > magnitude_bits(MAX_SUM) ? sum * float_of(F32_INFINITY) : round_to_12_bits(sum);
}

/* Fill in `starts` and `sums`, for each `group` of a block's values. */
INLINE void sum_groups(const BlockType *type, size_t group, const int32_t *values,
                       ActivationBlock *block) {
    UNROLL for (size_t g = 0; g < BLOCK / group; g++) {
        uint32_t columns[BLOCK_RUN] = {0}; /* unsigned, because NaN rounds to any integer at all */
        for (size_t run = 0; run < group; run += BLOCK_RUN)
            NO_UNROLL for (size_t i = 0; i < BLOCK_RUN; i++)
                columns[i] += (uint32_t)values[g * group + run + i];
        uint32_t low = columns[0] + columns[1], high = columns[2] + columns[3];
        uint32_t factor = (uint32_t)-kernel_excess(type);
        block->starts[g] = (int32_t)(PAIRED_SUMS ? (factor * low & 0xffff) | factor * high << 16
                                                 : factor * (low + high));
        if (has_offsets(type)) block->sums[g] = bounded_sum(block->scale * (int16_t)(low + high));
    }
}

static void quantize_activations(const uint8_t *restrict floats, size_t blocks, BlockTypeId id,
                                 ActivationBlock *restrict to) {
    const BlockType type = block_types[id];
    const float limit = activation_limit(&type);
    for (size_t first = 0; first < blocks; first += CHUNK_BLOCKS) {
        size_t count = min_size(CHUNK_BLOCKS, blocks - first);
        float scales[CHUNK_BLOCKS] = {0}, multipliers[CHUNK_BLOCKS];
        for (size_t b = 0; b < count; b++)
            scales[b] = largest_magnitude(floats + (first + b) * BLOCK * sizeof(float), BLOCK);
        NO_UNROLL for (size_t b = 0; b < CHUNK_BLOCKS; b++) {
            float multiplier = limit / scales[b], scale = scales[b] / limit;
            multipliers[b] = magnitude_bits(multiplier) < F32_INFINITY ? multiplier : 0;
            scales[b] = magnitude_bits(scale) < F32_INFINITY ? scale : float_of(F32_NAN);
        }
        for (size_t b = 0; b < count; b++) {
            ActivationBlock *block = &to[first + b];
            int32_t values[BLOCK];
            for (size_t i = 0; i < BLOCK; i++) {
                values[i] = round_even(float_at(floats, (first + b) * BLOCK + i) * multipliers[b]);
                block->values[i] = (int8_t)values[i];
            }
            block->scale = scales[b];
            if (type.group < BLOCK) sum_groups(&type, MIN_GROUP, values, block);
            else if (kernel_excess(&type) || has_offsets(&type))
                sum_groups(&type, BLOCK, values, block);
        }
    }
}
