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

/* One byte of LANES blocks, each widened to the size of a lane. */
typedef uint32_t LaneBytes[LANES];

/* Add `zero` to whole numbers, and put their bits from `position` up into a range of the blocks. */
INLINE void write_bits(LaneBytes *bytes, BitRange range, Reals numbers, int zero,
                       unsigned position) {
    Lanes lanes = lanes_of(numbers);
    uint32_t mask = (1u << range.count) - 1;
    NO_UNROLL for (int lane = 0; lane < LANES; lane++) {
        uint32_t stored = (uint32_t)((int32_t)lanes.lane[lane] + zero);
        bytes[range.at][lane] |= (stored >> position & mask) << range.shift;
    }
}

INLINE void write_codes(LaneBytes *bytes, const BlockType *type, CodeField field, unsigned position,
                        const Reals *codes) {
    const Reals *end = codes + type->weights;
    int zero = type->codes.zero;
    for (unsigned index = 0; codes < end; index++) {
        BitRange range = span_bits(field, index);
        for (size_t i = 0; i < field.span; i++)
            write_bits(bytes + i, range, *codes++, zero, position);
    }
}

INLINE void write_multiples(LaneBytes *bytes, MultipleField field, Reals multiples) {
    write_bits(bytes, field.low, multiples, field.zero, 0);
    if (field.high.count) write_bits(bytes, field.high, multiples, field.zero, field.low.count);
}

/* Write the first `count` lanes as GGUF's blocks, one after another. */
static void pack(const BlockType *type, const Blocks *blocks, size_t count, uint8_t *to) {
    const ScalarCodes codes = type->codes;
    const size_t size = type->bytes;
    LaneBytes bytes[MAX_BLOCK_BYTES];
    memset(bytes, 0, size * sizeof *bytes);
    write_codes(bytes, type, codes.low, 0, blocks->codes);
    if (codes.high.bits) write_codes(bytes, type, codes.high, codes.low.bits, blocks->codes);
    for (unsigned group = 0; has_multiples(type) && group * type->group < type->weights; group++) {
        const Grid *multiples = &blocks->multiples[group];
        write_multiples(bytes, scale_multiple_field(type, group), multiples->step);
        if (has_offsets(type))
            write_multiples(bytes, offset_multiple_field(type, group), multiples->base);
    }
    Lanes scales = lanes_of(blocks->scale);
    Lanes offsets = lanes_of(has_multiples(type) ? magnitude(blocks->offset) : blocks->offset);
    for (size_t lane = 0; lane < count; lane++, to += size) {
        for (size_t i = 0; i < size; i++) to[i] = (uint8_t)bytes[i][lane];
        store_u16(to + type->scale_at, f32_to_f16(scales.lane[lane]));
        if (has_offsets(type)) store_u16(to + type->offset_at, f32_to_f16(offsets.lane[lane]));
    }
}

/* A weight's cost grows by `emphasis` for each mean magnitude of its block that it measures. That
 * brings models closer with IQ4's levels, which are sparse at the ends, and not with even ones. */
INLINE void weigh(const Search *search, Blocks *blocks) {
    Reals total = splat(0);
    for (int i = 0; i < search->weights; i++) total = add(total, magnitude(blocks->values[i]));
    Reals growth = ratio(splat(search->settings.emphasis * (float)search->weights), total);
    for (int i = 0; i < search->weights; i++) {
        Reals factor = add(splat(1), multiply(growth, magnitude(blocks->values[i])));
        blocks->costs[i] = multiply(blocks->costs[i], factor);
    }
}

/* Give false if the scale or offset overflows. */
INLINE bool round_to_nearest(Levels levels, const Search *search, Blocks *blocks) {
    Grid grids[MAX_GROUPS];
    search_block(levels, search, blocks, grids);
    if (!all_finite(blocks->scale) || !all_finite(blocks->offset)) return false;
    for (int group = 0, first = 0; first < search->weights; group++, first += search->group) {
        Grid multiples = search_multiples(levels, search, blocks, first, grids[group]);
        blocks->multiples[group] = multiples;
        Grid grid = stored_grid(blocks, multiples);
        Reals inverse = ratio(splat(1), grid.step);
        for (int i = first; i < first + search->group; i++) {
            Reals position = multiply(above_base(levels, blocks->values[i], grid), inverse);
            blocks->codes[i] = nearest_level(levels, search->codes, position).code;
        }
    }
    return true;
}

INLINE QuantizeStatus check_range(const CommonKernels *kernels, const uint8_t *floats, size_t count) {
    float peak = kernels->max_abs(floats, count);
    if (magnitude_bits(peak) >= F32_INFINITY) return NOT_FINITE;
    return peak < TOO_LARGE ? QUANTIZED : SCALE_OVERFLOW;
}

/* Spread `width` floats over one lane of as many Reals. */
INLINE void fill_lane(Reals *to, size_t lane, const uint8_t *floats, size_t width) {
    for (size_t i = 0; i < width; i++) set_lane(to + i, lane, float_at(floats, i));
}

static QuantizeStatus round_blocks(const CommonKernels *kernels, const Rounding *job) {
    const Search *search = job->search;
    size_t width = (size_t)search->weights, bytes = (size_t)search->type->bytes;
    size_t total = job->weights.count / width;
    uint8_t widened[LANES * SUPER_BLOCK * sizeof(float)];
    Blocks blocks;
    blocks.tries = job->importance ? &search->settings.calibrated : &search->settings.plain;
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
        weigh(search, &blocks);
        bool fits = search->levels == SYMMETRIC      ? round_to_nearest(SYMMETRIC, search, &blocks)
                    : search->levels == WITH_OFFSET ? round_to_nearest(WITH_OFFSET, search, &blocks)
                                              : round_to_nearest(IQ4_TABLE, search, &blocks);
        if (!fits) return SCALE_OVERFLOW;
        pack(search->type, &blocks, count, job->blocks + first * bytes);
    }
    return QUANTIZED;
}
