/* Rounding with error feedback, as in GPTQ: the columns after a column make up for its error.
 *
 * Feedback moves the weights, which would undo a choice of scale made beforehand. So every
 * candidate is judged by the error that is left after rounding the group with feedback.
 * Lanes are rows of the matrix. */
#include "grid.h"
#include "pack.h"
#include "search.h"

/* Candidates that are tried together, since each is one long chain of dependent steps. */
#define INTERLEAVED 8

/* Fill `totals` with the cost of rounding the group at `first` with each of the scales. */
INLINE void try_with_feedback(Levels levels, const FeedbackJob *job, const Blocks *blocks,
                              int first, const Scales *scales, Reals *totals) {
    const Search *search = job->search;
    Reals inverses[INTERLEAVED], errors[MAX_GROUP][INTERLEAVED];
    UNROLL for (int c = 0; c < INTERLEAVED; c++) {
        inverses[c] = divide_or_zero(splat(1), scales[c].scale);
        totals[c] = splat(0);
    }
    for (int i = 0; i < search->group; i++) {
        Reals values[INTERLEAVED];
        UNROLL for (int c = 0; c < INTERLEAVED; c++)
            values[c] = less_offset(levels, blocks->values[first + i], scales[c]);
        for (int j = 0; j < i; j++) {
            Reals part = feedback_at(job, first + i, first + j);
            UNROLL for (int c = 0; c < INTERLEAVED; c++)
                values[c] = subtract(values[c], multiply(errors[j][c], part));
        }
        UNROLL for (int c = 0; c < INTERLEAVED; c++) {
            Reals position = multiply(values[c], inverses[c]);
            Reals level = nearest_level(levels, search->codes, position).level;
            Reals error = errors[i][c] = subtract(values[c], multiply(level, scales[c].scale));
            totals[c] = add(totals[c], multiply(blocks->costs[first + i], multiply(error, error)));
        }
    }
}

/* The nearest scales that the block can store for a group. */
INLINE Scales nearest_storable(const Search *search, const Blocks *blocks, Scales wanted) {
    if (!has_multiples(search->type)) return (Scales){as_f16(wanted.scale), as_f16(wanted.offset)};
    return stored_scales(blocks, multiples_near(search, blocks, wanted, 0, 0));
}

INLINE Scales search_with_feedback(Levels levels, const FeedbackJob *job, const Blocks *blocks,
                                   int first) {
    const Search *search = job->search;
    const Candidates *candidates = &search->settings.calibrated;
    Extremes extremes = extremes_of(search, blocks->values + first);
    int count = count_candidates(levels, candidates);
    Fit best = {{splat(0), splat(0)}, splat(WORST)};
    for (int index = 0; index < count; index += INTERLEAVED) {
        Scales scales[INTERLEAVED];
        Reals totals[INTERLEAVED];
        for (int c = 0; c < INTERLEAVED; c++) {
            int which = (index + c) % count;
            Scales wanted = candidate_scales(levels, search, candidates, extremes, which);
            scales[c] = nearest_storable(search, blocks, wanted);
        }
        /* If every candidate overflows, none is kept, and the caller must still see infinity. */
        if (!index) best.scales = scales[0];
        try_with_feedback(levels, job, blocks, first, scales, totals);
        for (int c = 0; c < INTERLEAVED; c++) keep_better(&best, (Fit){scales[c], totals[c]});
    }
    return best.scales;
}

/* Round a group, replace its values by what was stored, and pass its errors on. */
INLINE void round_group(Levels levels, const FeedbackJob *job, Blocks *blocks, int first,
                        Scales scales) {
    const Search *search = job->search;
    Reals inverse = divide_or_zero(splat(1), scales.scale);
    for (int i = first; i < first + search->group; i++) {
        Reals position = multiply(less_offset(levels, blocks->values[i], scales), inverse);
        Rounded rounded = nearest_level(levels, search->codes, position);
        Reals stored = multiply(rounded.level, scales.scale);
        if (levels == WITH_OFFSET) stored = add(stored, scales.offset);
        Reals error = subtract(blocks->values[i], stored);
        blocks->codes[job->order[i]] = rounded.code;
        blocks->values[i] = stored;
        for (int later = i + 1; later < search->weights; later++)
            blocks->values[later] =
                subtract(blocks->values[later], multiply(error, feedback_at(job, later, i)));
    }
}

/* Return false if the scale or offset overflows. */
INLINE bool round_groups(Levels levels, const FeedbackJob *job, Blocks *blocks) {
    const Search *search = job->search;
    Scales unused[MAX_GROUPS];
    if (has_multiples(search->type)) search_block(levels, search, blocks, unused);
    for (int first = 0; first < search->weights; first += search->group) {
        Scales scales = search_with_feedback(levels, job, blocks, first);
        if (!has_multiples(search->type)) {
            blocks->scale = scales.scale;
            blocks->offset = scales.offset;
        }
        if (!all_finite(blocks->scale) || !all_finite(blocks->offset)) return false;
        blocks->multiples[job->order[first] / search->group] =
            multiples_near(search, blocks, scales, 0, 0);
        round_group(levels, job, blocks, first, scales);
    }
    return true;
}

static QuantizeStatus round_with_feedback(const CommonKernels *kernels, const FeedbackJob *job) {
    const Search *search = job->search;
    size_t width = (size_t)search->weights, bytes = (size_t)search->type->bytes;
    QuantizeStatus status = check_range(kernels, job->columns, width * job->rows);
    if (status != QUANTIZED) return status;
    Blocks blocks;
    blocks.candidates = &search->settings.plain;
    for (size_t i = 0; i < width; i++) blocks.costs[i] = splat(float_at(job->costs, i));
    for (size_t row = 0; row < job->rows; row += LANES) {
        size_t count = min_size(LANES, job->rows - row), stride = job->rows * sizeof(float);
        uint8_t *columns = job->columns + row * sizeof(float);
        for (size_t i = 0; i < width; i++) {
            blocks.values[i] = splat(0);
            memcpy(&blocks.values[i], columns + i * stride, count * sizeof(float));
        }
        bool fits = search->levels == GRID          ? round_to_grid(search, job, &blocks)
                    : search->levels == SYMMETRIC   ? round_groups(SYMMETRIC, job, &blocks)
                    : search->levels == WITH_OFFSET ? round_groups(WITH_OFFSET, job, &blocks)
                                                    : round_groups(IQ4_TABLE, job, &blocks);
        if (!fits) return SCALE_OVERFLOW;
        for (size_t i = 0; i < width; i++)
            memcpy(columns + i * stride, &blocks.values[i], count * sizeof(float));
        pack(search, &blocks, count, job->blocks + row * bytes);
    }
    return QUANTIZED;
}
