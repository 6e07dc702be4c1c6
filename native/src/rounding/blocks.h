/* Rounding blocks to the nearest codes: from floats, through search.h, to GGUF's bytes. */
#include "search.h"

/* No f16 scale reaches this far, and the squares of smaller values can't overflow. */
#define TOO_LARGE 1e9f

typedef struct {
    float lane[LANES];
} Lanes;

INLINE Lanes lanes_of(Reals reals) {
    Lanes lanes;
    memcpy(&lanes, &reals, sizeof lanes);
    return lanes;
}

INLINE void set_lane(Reals *reals, size_t lane, float value) {
    store_f32((uint8_t *)reals + lane * sizeof(float), value);
}

INLINE bool all_finite(Reals reals) {
    Lanes lanes = lanes_of(reals);
    bool finite = true;
    for (int i = 0; i < LANES; i++) finite &= magnitude_bits(lanes.lane[i]) < F32_INFINITY;
    return finite;
}

INLINE void store_multiples(const BlockType *type, Blocks *blocks, int group, Grid multiples) {
    blocks->integers[MULTIPLES + group] = multiples.step;
    blocks->integers[MULTIPLES + type->weights / type->group + group] = multiples.base;
}

/* Write the first `count` lanes as blocks that start `stride` bytes apart. */
static void pack(const BlockType *type, const Blocks *blocks, size_t count, uint8_t *to,
                 size_t stride) {
    uint32_t bytes[MAX_BLOCK_BYTES][LANES];
    memset(bytes, 0, (size_t)type->bytes * sizeof *bytes);
    for (const Field *field = type->fields; field < type->fields + MAX_FIELDS; field++) {
        int32_t bias = field->first < MULTIPLES ? type->codes.bias : type->multiples.bias;
        uint32_t mask = (1u << field->bits) - 1;
        int byte = field->byte, bit = field->bit, shift = field->shift;
        for (int done = 0; done < field->count; done += field->run) {
            for (int i = 0; i < field->run; i++) {
                Lanes integers = lanes_of(blocks->integers[field->first + done + i]);
                NO_UNROLL for (int lane = 0; lane < LANES; lane++) {
                    uint32_t stored = (uint32_t)((int32_t)integers.lane[lane] + bias);
                    bytes[byte + i][lane] |= (stored >> shift & mask) << bit;
                }
            }
            bit = (bit + field->bits) % 8;
            if (!bit) byte += field->run;
        }
    }
    Lanes scales = lanes_of(blocks->scale);
    Lanes offsets = lanes_of(has_groups(type) ? magnitude(blocks->offset) : blocks->offset);
    for (size_t lane = 0; lane < count; lane++, to += stride) {
        for (int i = 0, size = type->bytes; i < size; i++) to[i] = (uint8_t)bytes[i][lane];
        store_u16(to + type->scale_at, f32_to_f16(scales.lane[lane]));
        if (type->levels == SHIFTED) store_u16(to + type->offset_at, f32_to_f16(offsets.lane[lane]));
    }
}

/* A weight's cost grows by `emphasis` for each mean magnitude of its block that it measures. That
 * brings models closer with IQ4's levels, which are sparse at the ends, and not with even ones. */
INLINE void weigh(const BlockType *type, Blocks *blocks) {
    Reals total = splat(0);
    for (int i = 0; i < type->weights; i++) total = add(total, magnitude(blocks->values[i]));
    Reals growth = ratio(splat(type->emphasis * (float)type->weights), total);
    for (int i = 0; i < type->weights; i++) {
        Reals factor = add(splat(1), multiply(growth, magnitude(blocks->values[i])));
        blocks->costs[i] = multiply(blocks->costs[i], factor);
    }
}

/* Give false if the scale or offset overflows. */
INLINE bool round_to_nearest(Levels levels, const BlockType *type, Blocks *blocks) {
    Grid grids[MAX_GROUPS];
    search_block(levels, type, blocks, grids);
    if (!all_finite(blocks->scale) || !all_finite(blocks->offset)) return false;
    for (int group = 0, first = 0; first < type->weights; group++, first += type->group) {
        Grid multiples = search_multiples(levels, type, blocks, first, grids[group]);
        store_multiples(type, blocks, group, multiples);
        Grid grid = stored_grid(blocks, multiples);
        Reals inverse = ratio(splat(1), grid.step);
        for (int i = first; i < first + type->group; i++) {
            Reals position = multiply(above_base(levels, blocks->values[i], grid), inverse);
            blocks->integers[i] = nearest_level(levels, type->codes, position).code;
        }
    }
    return true;
}

INLINE QuantizeStatus check_range(const Elementwise *kernels, const uint8_t *floats, size_t count) {
    float peak = kernels->max_abs(floats, count);
    if (magnitude_bits(peak) >= F32_INFINITY) return NOT_FINITE;
    return peak < TOO_LARGE ? QUANTIZED : SCALE_OVERFLOW;
}

/* Spread `width` floats over one lane of as many Reals. */
INLINE void fill_lane(Reals *to, size_t lane, const uint8_t *floats, size_t width) {
    for (size_t i = 0; i < width; i++) set_lane(to + i, lane, float_at(floats, i));
}

static QuantizeStatus round_blocks(const Elementwise *kernels, const Rounding *job) {
    const BlockType *type = job->type;
    size_t width = (size_t)type->weights, bytes = (size_t)type->bytes;
    size_t total = job->weights.count / width;
    uint8_t widened[LANES * MAX_BLOCK * sizeof(float)];
    Blocks blocks;
    blocks.tries = job->importance ? &type->calibrated : &type->plain;
    for (size_t first = 0; first < total; first += LANES) {
        size_t count = min_size(LANES, total - first);
        const uint8_t *floats = job->weights.bytes + first * width * float_bytes(job->weights.type);
        if (job->weights.type != F32) {
            kernels->widen(job->weights.type, floats, count * width, widened);
            floats = widened;
        }
        QuantizeStatus status = check_range(kernels, floats, count * width);
        if (status != QUANTIZED) return status;

        for (size_t i = 0; i < width; i++) blocks.costs[i] = splat(1);
        for (size_t lane = 0; lane < LANES; lane++) {
            size_t start = min_size(lane, count - 1) * width; /* spare lanes repeat the last */
            fill_lane(blocks.values, lane, floats + start * sizeof(float), width);
            if (!job->importance) continue;
            size_t column = (first * width + start) % job->columns;
            fill_lane(blocks.costs, lane, job->importance + column * sizeof(float), width);
        }
        weigh(type, &blocks);
        bool fits = type->levels == EVEN      ? round_to_nearest(EVEN, type, &blocks)
                    : type->levels == SHIFTED ? round_to_nearest(SHIFTED, type, &blocks)
                                              : round_to_nearest(TABLE, type, &blocks);
        if (!fits) return SCALE_OVERFLOW;
        pack(type, &blocks, count, job->blocks + first * bytes, bytes);
    }
    return QUANTIZED;
}
