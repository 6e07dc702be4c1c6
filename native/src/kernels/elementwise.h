/* Casts and the weights' quantisers, as plain loops that the compiler vectorises.
 *
 * An ISA that has f16 instructions first defines HALF_INSTRUCTIONS and its vector operations. */

static void widen(FloatType type, const uint8_t *restrict from, size_t count,
                  uint8_t *restrict floats) {
    size_t i = 0;
    if (type == BF16) {
        for (; i < count; i++) store_f32(floats + 4 * i, bf16_to_f32(load_u16(from + 2 * i)));
        return;
    }
#ifdef HALF_INSTRUCTIONS
    for (; i < count - count % LANES; i += LANES)
        store_reals(floats + 4 * i, load_halves(from + 2 * i));
#endif
    for (; i < count; i++) store_f32(floats + 4 * i, f16_to_f32(load_u16(from + 2 * i)));
}

static bool narrow(FloatType type, const uint8_t *restrict floats, size_t count,
                   uint8_t *restrict to) {
    int32_t limit = type == BF16 ? BF16_OVERFLOW : F16_OVERFLOW, overflowed = 0;
    for (size_t i = 0; i < count; i++) {
        int32_t size = magnitude_bits(float_at(floats, i));
        overflowed |= (size >= limit) & (size < F32_INFINITY);
    }
    size_t i = 0;
    if (type == BF16) {
        for (; i < count; i++) store_u16(to + 2 * i, f32_to_bf16(float_at(floats, i)));
        return !overflowed;
    }
#ifdef HALF_INSTRUCTIONS
    for (; i < count - count % LANES; i += LANES)
        store_halves(to + 2 * i, load_reals(floats + 4 * i));
#endif
    for (; i < count; i++) store_u16(to + 2 * i, f32_to_f16(float_at(floats, i)));
    return !overflowed;
}

static float max_abs(const uint8_t *floats, size_t count) {
    return largest_magnitude(floats, count);
}

/* The first value of a block that has its largest magnitude, sign included. */
INLINE float signed_peak(const uint8_t *floats) {
    /* Where both signs occur, these find the largest positive and the largest negative. */
    int32_t positive = INT32_MIN;
    uint32_t negative = 0;
    NO_UNROLL for (size_t i = 0; i < BLOCK; i++) {
        uint32_t bits = load_u32(floats + i * sizeof(float));
        positive = (int32_t)bits > positive ? (int32_t)bits : positive;
        negative = bits > negative ? bits : negative;
    }
    if (((uint32_t)positive ^ negative) == F32_SIGN) {
        size_t first = 0;
        while (magnitude_bits(float_at(floats, first)) != positive) first++;
        return float_at(floats, first);
    }
    bool positive_wins = (positive & F32_MAGNITUDE) > (int32_t)(negative & F32_MAGNITUDE);
    return float_of(positive_wins ? (uint32_t)positive : negative);
}

INLINE void round_q8_0(const uint8_t *restrict floats, float inverse, uint8_t *restrict to) {
    /* Adding the float just below 0.5 and truncating rounds halves away from zero. */
    const uint32_t almost_half = bits_of(0.5f) - 1;
    for (size_t i = 0; i < BLOCK; i++) {
        float scaled = float_at(floats, i) * inverse;
        to[i] = (uint8_t)(int32_t)(scaled + float_of(almost_half | (bits_of(scaled) & F32_SIGN)));
    }
}

INLINE void round_q4_0(const uint8_t *restrict floats, float inverse, uint8_t *restrict to) {
    uint8_t nibbles[BLOCK];
    for (size_t i = 0; i < BLOCK; i++) {
        float shifted = float_at(floats, i) * inverse + (BLOCK_TYPE(q4_0)->codes.zero + 0.5f);
        nibbles[i] = (uint8_t)(int32_t)(shifted < 15 ? shifted : 15);
    }
    NO_UNROLL for (size_t i = 0; i < BLOCK / 2; i++)
        to[i] = (uint8_t)(nibbles[i] | nibbles[i + BLOCK / 2] << 4);
}

INLINE QuantizeStatus quantize_chunk(BlockTypeId id, const uint8_t *floats, size_t blocks,
                                     uint8_t *to) {
    const BlockType *type = &block_types[id];
    float scales[CHUNK_BLOCKS] = {0}, inverses[CHUNK_BLOCKS];
    uint8_t halves[CHUNK_BLOCKS * SCALE_BYTES];
    for (size_t b = 0; b < blocks; b++) {
        const uint8_t *block = floats + b * BLOCK * sizeof(float);
        scales[b] = id == TYPE_q8_0 ? largest_magnitude(block, BLOCK) : signed_peak(block);
    }
    NO_UNROLL for (size_t b = 0; b < CHUNK_BLOCKS; b++) {
        scales[b] /= id == TYPE_q8_0 ? 127.0f : -(float)type->codes.zero;
        float inverse = 1.0f / scales[b];
        inverses[b] = scales[b] == 0 ? 0 : inverse;
    }
    int32_t largest = magnitude_bits(largest_magnitude((const uint8_t *)scales, CHUNK_BLOCKS));
    if (largest >= F16_OVERFLOW) return largest >= F32_INFINITY ? NOT_FINITE : SCALE_OVERFLOW;
    narrow(F16, (const uint8_t *)scales, CHUNK_BLOCKS, halves);

    for (size_t b = 0; b < blocks; b++, to += type->bytes) {
        const uint8_t *block = floats + b * BLOCK * sizeof(float);
        uint8_t *codes = to + type->codes.low.at;
        memcpy(to + type->scale_at, halves + b * SCALE_BYTES, SCALE_BYTES);
        /* A scale too small to invert is zero as an f16. GGUF's quantiser then writes zeros. */
        if (magnitude_bits(inverses[b]) == F32_INFINITY) memset(codes, 0, tiled_bytes(type));
        else if (id == TYPE_q8_0) round_q8_0(block, inverses[b], codes);
        else round_q4_0(block, inverses[b], codes);
    }
    return QUANTIZED;
}

static QuantizeStatus quantize_blocks(BlockTypeId id, const uint8_t *floats, size_t blocks,
                                      uint8_t *to) {
    QuantizeStatus status = QUANTIZED;
    for (size_t b = 0; b < blocks && status == QUANTIZED; b += CHUNK_BLOCKS) {
        const uint8_t *from = floats + b * BLOCK * sizeof(float);
        uint8_t *chunk = to + b * block_types[id].bytes;
        size_t count = min_size(CHUNK_BLOCKS, blocks - b);
        status = id == TYPE_q8_0 ? quantize_chunk(TYPE_q8_0, from, count, chunk)
                                 : quantize_chunk(TYPE_q4_0, from, count, chunk);
    }
    return status;
}

/* NaN gives the lower limit, as in intgemm. */
INLINE int32_t round_clamped(float value, float lowest, float highest) {
    value = value > lowest ? value : lowest;
    return round_even(value < highest ? value : highest);
}

static void quantize_integers(WeightType type, const uint8_t *restrict floats, size_t count,
                              float multiplier, uint8_t *restrict to) {
    if (type == I8) {
        for (size_t i = 0; i < count; i++)
            to[i] = (uint8_t)round_clamped(float_at(floats, i) * multiplier, -INT8_MAX, INT8_MAX);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        int32_t value = round_clamped(float_at(floats, i) * multiplier, INT16_MIN, INT16_MAX);
        store_u16(to + 2 * i, (uint16_t)value);
    }
}

#define ELEMENTWISE_KERNELS                                                                        \
    .widen = widen, .narrow = narrow, .max_abs = max_abs, .quantize_blocks = quantize_blocks,      \
    .quantize_integers = quantize_integers
