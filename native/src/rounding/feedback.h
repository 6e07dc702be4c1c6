/* Rounding with error feedback: each column's error is taken from the columns after it.
 *
 * Feedback moves the weights, which would undo a choice of scale made beforehand. So every
 * candidate grid is judged by the error that is left after rounding the group with feedback.
 * Lanes are rows of the matrix. */
#include "blocks.h"

#define ABREAST 8 /* grids tried together, since each is one long chain of dependent steps */

INLINE Reals share(const Feedback *job, int to, int from) {
    return splat(float_at(job->feedback, (size_t)(to * job->search->weights + from)));
}

/* Give the cost of rounding the group that starts at `first` to each of the grids. */
INLINE void try_with_feedback(Levels levels, const Feedback *job, const Blocks *blocks, int first,
                              const Grid *grids, Reals *totals) {
    const Search *search = job->search;
    Reals inverses[ABREAST], errors[MAX_GROUP][ABREAST];
    UNROLL for (int g = 0; g < ABREAST; g++) {
        inverses[g] = ratio(splat(1), grids[g].step);
        totals[g] = splat(0);
    }
    for (int i = 0; i < search->group; i++) {
        Reals values[ABREAST];
        UNROLL for (int g = 0; g < ABREAST; g++)
            values[g] = above_base(levels, blocks->values[first + i], grids[g]);
        for (int j = 0; j < i; j++) {
            Reals part = share(job, first + i, first + j);
            UNROLL for (int g = 0; g < ABREAST; g++)
                values[g] = subtract(values[g], multiply(errors[j][g], part));
        }
        UNROLL for (int g = 0; g < ABREAST; g++) {
            Reals level = nearest_level(levels, search->codes, multiply(values[g], inverses[g])).level;
            Reals error = errors[i][g] = subtract(values[g], multiply(level, grids[g].step));
            totals[g] = add(totals[g], multiply(blocks->costs[first + i], multiply(error, error)));
        }
    }
}

/* The nearest grid that the block can store for a group. */
INLINE Grid storable(const Search *search, const Blocks *blocks, Grid grid) {
    if (has_multiples(search->type)) return stored_grid(blocks, multiples_near(search, blocks, grid, 0, 0));
    return (Grid){as_f16(grid.step), as_f16(grid.base)};
}

INLINE Grid search_with_feedback(Levels levels, const Feedback *job, const Blocks *blocks,
                                 int first) {
    const Search *search = job->search;
    Span span = span_of(search, blocks->values + first);
    int count = count_grids(levels, &search->settings.calibrated);
    Fit best = {{splat(0), splat(0)}, splat(WORST)};
    for (int index = 0; index < count; index += ABREAST) {
        Grid grids[ABREAST];
        Reals totals[ABREAST];
        for (int g = 0; g < ABREAST; g++) {
            Grid grid = grid_for(levels, search, &search->settings.calibrated, span, (index + g) % count);
            grids[g] = storable(search, blocks, grid);
        }
        if (!index) best.grid = grids[0]; /* so that an overflow shows if all overflow */
        try_with_feedback(levels, job, blocks, first, grids, totals);
        for (int g = 0; g < ABREAST; g++) keep_better(&best, (Fit){grids[g], totals[g]});
    }
    return best.grid;
}

/* Round a group, replace its values by what was stored, and pass its errors on. */
INLINE void settle_group(Levels levels, const Feedback *job, Blocks *blocks, int first, Grid grid) {
    const Search *search = job->search;
    Reals inverse = ratio(splat(1), grid.step);
    for (int i = first; i < first + search->group; i++) {
        Reals position = multiply(above_base(levels, blocks->values[i], grid), inverse);
        Rounded rounded = nearest_level(levels, search->codes, position);
        Reals stored = multiply(rounded.level, grid.step);
        if (levels == WITH_OFFSET) stored = add(stored, grid.base);
        Reals error = subtract(blocks->values[i], stored);
        blocks->codes[job->order[i]] = rounded.code;
        blocks->values[i] = stored;
        for (int later = i + 1; later < search->weights; later++)
            blocks->values[later] =
                subtract(blocks->values[later], multiply(error, share(job, later, i)));
    }
}

/* Give false if the scale or offset overflows. */
INLINE bool round_in_turn(Levels levels, const Feedback *job, Blocks *blocks) {
    const Search *search = job->search;
    Grid unused[MAX_GROUPS];
    if (has_multiples(search->type)) search_block(levels, search, blocks, unused);
    for (int first = 0; first < search->weights; first += search->group) {
        Grid grid = search_with_feedback(levels, job, blocks, first);
        if (!has_multiples(search->type)) {
            blocks->scale = grid.step;
            blocks->offset = grid.base;
        }
        if (!all_finite(blocks->scale) || !all_finite(blocks->offset)) return false;
        blocks->multiples[job->order[first] / search->group] =
            multiples_near(search, blocks, grid, 0, 0);
        settle_group(levels, job, blocks, first, grid);
    }
    return true;
}

static QuantizeStatus round_with_feedback(const CommonKernels *kernels, const Feedback *job) {
    const Search *search = job->search;
    size_t width = (size_t)search->weights, bytes = (size_t)search->type->bytes;
    QuantizeStatus status = check_range(kernels, job->columns, width * job->rows);
    if (status != QUANTIZED) return status;
    Blocks blocks;
    blocks.tries = &search->settings.plain;
    for (size_t i = 0; i < width; i++) blocks.costs[i] = splat(float_at(job->costs, i));
    for (size_t row = 0; row < job->rows; row += LANES) {
        size_t count = min_size(LANES, job->rows - row), stride = job->rows * sizeof(float);
        uint8_t *columns = job->columns + row * sizeof(float);
        for (size_t i = 0; i < width; i++) {
            blocks.values[i] = splat(0);
            memcpy(&blocks.values[i], columns + i * stride, count * sizeof(float));
        }
        bool fits = search->levels == SYMMETRIC      ? round_in_turn(SYMMETRIC, job, &blocks)
                    : search->levels == WITH_OFFSET ? round_in_turn(WITH_OFFSET, job, &blocks)
                                              : round_in_turn(IQ4_TABLE, job, &blocks);
        if (!fits) return SCALE_OVERFLOW;
        for (size_t i = 0; i < width; i++)
            memcpy(columns + i * stride, &blocks.values[i], count * sizeof(float));
        pack(search->type, &blocks, count, job->blocks + row * bytes);
    }
    return QUANTIZED;
}
