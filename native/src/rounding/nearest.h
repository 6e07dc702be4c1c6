/* Rounding each weight to its nearest level, with the scales that search.h finds. */
#include "grid.h"
#include "pack.h"
#include "search.h"

/* Multiply each cost by 1 + emphasis * |weight| / the block's mean magnitude. That lowers a model's
 * KL with IQ4's levels, which are sparse at the ends, but not with evenly spaced ones. */
INLINE void emphasize_large_weights(const Search *search, Blocks *blocks) {
    Reals total = splat(0);
    for (int i = 0; i < search->weights; i++) total = add(total, magnitude(blocks->values[i]));
    Reals growth = divide_or_zero(splat(search->settings.emphasis * (float)search->weights), total);
    for (int i = 0; i < search->weights; i++) {
        Reals factor = add(splat(1), multiply(growth, magnitude(blocks->values[i])));
        blocks->costs[i] = multiply(blocks->costs[i], factor);
    }
}

/* Return false if the scale or offset overflows. */
INLINE bool round_to_nearest(Levels levels, const Search *search, Blocks *blocks) {
    Scales wanted[MAX_GROUPS];
    search_block(levels, search, blocks, wanted);
    if (!all_finite(blocks->scale) || !all_finite(blocks->offset)) return false;
    for (int group = 0, first = 0; first < search->weights; group++, first += search->group) {
        Scales multiples = search_multiples(levels, search, blocks, first, wanted[group]);
        blocks->multiples[group] = multiples;
        Scales scales = stored_scales(blocks, multiples);
        Reals inverse = divide_or_zero(splat(1), scales.scale);
        for (int i = first; i < first + search->group; i++) {
            Reals position = multiply(less_offset(levels, blocks->values[i], scales), inverse);
            blocks->codes[i] = nearest_level(levels, search->codes, position).code;
        }
    }
    return true;
}

/* Put `width` floats into the same lane of `width` vectors. */
INLINE void fill_lane(Reals *to, size_t lane, const uint8_t *floats, size_t width) {
    for (size_t i = 0; i < width; i++)
        store_f32((uint8_t *)(to + i) + lane * sizeof(float), float_at(floats, i));
}

static QuantizeStatus round_blocks(const CommonKernels *kernels, const NearestJob *job) {
    const Search *search = job->search;
    size_t width = (size_t)search->weights, bytes = (size_t)search->type->bytes;
    size_t total = job->weights.count / width;
    uint8_t widened[LANES * SUPER_BLOCK * sizeof(float)];
    Blocks blocks;
    blocks.candidates = job->importance ? &search->settings.calibrated : &search->settings.plain;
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
        emphasize_large_weights(search, &blocks);
        bool fits = search->levels == GRID          ? round_to_grid(search, NULL, &blocks)
                    : search->levels == SYMMETRIC   ? round_to_nearest(SYMMETRIC, search, &blocks)
                    : search->levels == WITH_OFFSET ? round_to_nearest(WITH_OFFSET, search, &blocks)
                                                    : round_to_nearest(IQ4_TABLE, search, &blocks);
        if (!fits) return SCALE_OVERFLOW;
        pack(search, &blocks, count, job->blocks + first * bytes);
    }
    return QUANTIZED;
}
