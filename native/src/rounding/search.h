/* Searching for the scales and offsets that leave the least squared error. Each ISA's file first
 * defines `Reals`, a vector of LANES floats, and its operations.
 *
 * Each lane holds a different block and no operation crosses lanes, so a block's result does not
 * depend on its neighbours or on the processor. `levels` is always a constant, so the compiler
 * makes separate loops for each of its values. */
#ifndef LC_SEARCH_H
#define LC_SEARCH_H

#define NEGLIGIBLE 1e-30f /* divisors below this count as zero */
#define WORST 3e38f       /* an error that any candidate beats */
/* No f16 scale reaches this far, and the squares of smaller values cannot overflow. */
#define TOO_LARGE 1e9f

/* A group's weights are scale * level + offset. */
typedef struct {
    Reals scale, offset;
} Scales;

/* LANES blocks. */
typedef struct {
    Reals values[SUPER_BLOCK]; /* the floats to round */
    Reals costs[SUPER_BLOCK];  /* what each value's squared error is multiplied by */
    Reals codes[SUPER_BLOCK];  /* for a grid type, the levels */
    Reals point_costs[SUPER_BLOCK]; /* what a grid's search takes for `costs` */
    Scales multiples[MAX_GROUPS]; /* each group's, of the block's scale and offset */
    Reals scale, offset;
    const Candidates *candidates;
} Blocks;

typedef struct {
    Scales scales;
    Reals error;
} Fit;

typedef struct {
    float lane[LANES];
} Lanes;

INLINE Lanes lanes_of(Reals reals) {
    Lanes lanes;
    memcpy(&lanes, &reals, sizeof lanes);
    return lanes;
}

INLINE bool all_finite(Reals reals) {
    Lanes lanes = lanes_of(reals);
    bool finite = true;
    for (int i = 0; i < LANES; i++) finite &= magnitude_bits(lanes.lane[i]) < F32_INFINITY;
    return finite;
}

INLINE QuantizeStatus check_range(const CommonKernels *kernels, const uint8_t *floats,
                                  size_t count) {
    float peak = kernels->max_abs(floats, count);
    if (magnitude_bits(peak) >= F32_INFINITY) return NOT_FINITE;
    return peak < TOO_LARGE ? QUANTIZED : SCALE_OVERFLOW;
}

/* How much of column `from`'s error is subtracted from column `to`. */
INLINE Reals feedback_at(const FeedbackJob *job, int to, int from) {
    return splat(float_at(job->feedback, (size_t)(to * job->search->weights + from)));
}

INLINE Reals divide_or_zero(Reals a, Reals b) {
    return if_less(magnitude(b), splat(NEGLIGIBLE), splat(0), divide(a, b));
}

INLINE Reals larger_in_magnitude(Reals a, Reals b) {
    return if_less(magnitude(a), magnitude(b), b, a);
}

INLINE Reals nearest_whole(Reals value, int low, int high) {
    Reals one_apart = splat(12582912.0f); /* 1.5 * 2^23: the floats around it are the integers */
    Reals clamped = lesser(greater(value, splat((float)low)), splat((float)high));
    return subtract(add(clamped, one_apart), one_apart);
}

typedef struct {
    Reals code, level;
} Rounded;

/* `position` is a weight less the offset, over the scale. */
INLINE Rounded nearest_level(Levels levels, Range codes, Reals position) {
    if (levels != IQ4_TABLE) {
        Reals code = nearest_whole(position, codes.low, codes.high);
        return (Rounded){code, code};
    }
    /* This curve maps each IQ4 level to its code less a half, to within 0.2. So the nearest code
     * is the rounded result or the one above it. */
    Reals bend = multiply(lesser(magnitude(position), splat(200)), splat(0.0002f));
    Reals guess = add(multiply(position, subtract(splat(0.087f), bend)), splat(7.4f));
    Reals lower = nearest_whole(guess, 0, 14), upper = add(lower, splat(1));
    Reals below = iq4_levels(lower), above = iq4_levels(upper);
    Reals twice = add(position, position), sum = add(below, above);
    return (Rounded){if_less(twice, sum, lower, upper), if_less(twice, sum, below, above)};
}

INLINE Reals less_offset(Levels levels, Reals value, Scales scales) {
    return levels == WITH_OFFSET ? subtract(value, scales.offset) : value;
}

INLINE void keep_better(Fit *best, Fit other) {
    Scales *kept = &best->scales;
    kept->scale = if_less(other.error, best->error, other.scales.scale, kept->scale);
    kept->offset = if_less(other.error, best->error, other.scales.offset, kept->offset);
    best->error = lesser(other.error, best->error);
}

/* Sums over a group, weighted by cost, of the products of residual, level and 1. */
typedef struct {
    Reals residual_residual, residual_level, level_level, residual, level, one;
} FitSums;

INLINE void add_to_sums(FitSums *sums, Reals cost, Reals residual, Reals level) {
    Reals by_residual = multiply(cost, residual), by_level = multiply(cost, level);
    sums->residual_residual = add(sums->residual_residual, multiply(by_residual, residual));
    sums->residual_level = add(sums->residual_level, multiply(by_residual, level));
    sums->level_level = add(sums->level_level, multiply(by_level, level));
    sums->residual = add(sums->residual, by_residual);
    sums->level = add(sums->level, by_level);
    sums->one = add(sums->one, cost);
}

/* Round the group that starts at `first` with these scales. Unused sums are optimised away. */
INLINE FitSums try_scales(Levels levels, const Search *search, const Blocks *blocks, int first,
                          Scales scales) {
    Reals inverse = divide_or_zero(splat(1), scales.scale);
    FitSums sums = {splat(0), splat(0), splat(0), splat(0), splat(0), splat(0)};
    for (int i = first; i < first + search->group; i++) {
        Reals value = less_offset(levels, blocks->values[i], scales);
        Reals level = nearest_level(levels, search->codes, multiply(value, inverse)).level;
        Reals residual = subtract(value, multiply(level, scales.scale));
        add_to_sums(&sums, blocks->costs[i], residual, level);
    }
    return sums;
}

/* With the chosen levels fixed, correct the scale and the offset by weighted least squares. The
 * offset's correction, `shift`, is solved for first, by eliminating the scale's. */
INLINE Fit refit(Levels levels, const Search *search, Scales scales, FitSums sums) {
    Reals error = sums.residual_residual;
    if (levels == WITH_OFFSET) {
        Reals factor = divide_or_zero(sums.level, sums.level_level);
        Reals numerator = subtract(sums.residual, multiply(factor, sums.residual_level));
        Reals denominator = subtract(sums.one, multiply(factor, sums.level));
        /* If all levels are equal, scale and offset can't be told apart, and the offset stays. */
        Reals shift = if_less(denominator, multiply(sums.one, splat(1e-4f)), splat(0),
                              divide_or_zero(numerator, denominator));
        /* Multiples are unsigned and the block's offset is negated, so none may be positive. */
        if (has_multiples(search->type)) shift = lesser(shift, subtract(splat(0), scales.offset));
        Reals gain = subtract(add(sums.residual, sums.residual), multiply(shift, sums.one));
        error = subtract(error, multiply(shift, gain));
        sums.residual_level = subtract(sums.residual_level, multiply(shift, sums.level));
        scales.offset = add(scales.offset, shift);
    }
    Reals correction = divide_or_zero(sums.residual_level, sums.level_level);
    scales.scale = add(scales.scale, correction);
    return (Fit){scales, subtract(error, multiply(correction, sums.residual_level))};
}

INLINE float sweep_at(Sweep sweep, int index) {
    return sweep.first + sweep.spacing * (float)index;
}

INLINE int count_candidates(Levels levels, const Candidates *candidates) {
    int low = candidates->low_end.count, high = candidates->high_end.count;
    return levels == WITH_OFFSET ? low * high : low + high;
}

typedef struct {
    Reals lowest, highest;
} Extremes;

INLINE Extremes extremes_of(const Search *search, const Reals *group) {
    Extremes extremes = {has_multiples(search->type) ? splat(0) : group[0], group[0]};
    for (int i = 0; i < search->group; i++) {
        extremes.lowest = lesser(extremes.lowest, group[i]);
        extremes.highest = greater(extremes.highest, group[i]);
    }
    return extremes;
}

/* `index` is below count_candidates. */
INLINE Scales candidate_scales(Levels levels, const Search *search, const Candidates *candidates,
                               Extremes extremes, int index) {
    int lows = candidates->low_end.count;
    if (levels != WITH_OFFSET) {
        float level = index < lows ? sweep_at(candidates->low_end, index)
                                   : sweep_at(candidates->high_end, index - lows);
        Reals peak = larger_in_magnitude(extremes.lowest, extremes.highest);
        return (Scales){divide(peak, splat(level)), splat(0)};
    }
    float under = sweep_at(candidates->low_end, index % lows);
    float over = sweep_at(candidates->high_end, index / lows);
    Reals steps = splat((float)search->codes.high + under + over);
    Reals scale = divide(subtract(extremes.highest, extremes.lowest), steps);
    return (Scales){scale, add(extremes.lowest, multiply(scale, splat(under)))};
}

/* The best scale and offset for a group, as if any floats could be stored. */
INLINE Scales search_group(Levels levels, const Search *search, const Blocks *blocks, int first) {
    Extremes extremes = extremes_of(search, blocks->values + first);
    Fit best = {{splat(0), splat(0)}, splat(WORST)};
    int count = count_candidates(levels, blocks->candidates);
    for (int index = 0; index <= count; index++) { /* the last turn refits the best once more */
        Scales scales = index < count
                            ? candidate_scales(levels, search, blocks->candidates, extremes, index)
                            : best.scales;
        FitSums sums = try_scales(levels, search, blocks, first, scales);
        keep_better(&best, refit(levels, search, scales, sums));
    }
    return best.scales;
}

/* Fill `wanted` with each group's best scales, and set the block's so as to reach the largest. */
INLINE void search_block(Levels levels, const Search *search, Blocks *blocks, Scales *wanted) {
    Reals scale = splat(0), offset = splat(0);
    for (int group = 0; group * search->group < search->weights; group++) {
        wanted[group] = search_group(levels, search, blocks, group * search->group);
        scale = larger_in_magnitude(scale, wanted[group].scale);
        offset = larger_in_magnitude(offset, wanted[group].offset);
    }
    Range multiples = search->multiples;
    Reals largest = splat((float)(multiples.low < 0 ? multiples.low : multiples.high));
    blocks->scale = as_f16(divide(scale, largest));
    blocks->offset = as_f16(divide(offset, largest));
}

/* The scales of a group that has these multiples. */
INLINE Scales stored_scales(const Blocks *blocks, Scales multiples) {
    return (Scales){multiply(multiples.scale, blocks->scale),
                    multiply(multiples.offset, blocks->offset)};
}

/* The multiples that come nearest to `wanted`, moved by whole steps and kept within their range. */
INLINE Scales multiples_near(const Search *search, const Blocks *blocks, Scales wanted,
                             int scale_step, int offset_step) {
    Range range = search->multiples;
    Reals scale = add(divide_or_zero(wanted.scale, blocks->scale), splat((float)scale_step));
    Reals offset = add(divide_or_zero(wanted.offset, blocks->offset), splat((float)offset_step));
    return (Scales){nearest_whole(scale, range.low, range.high),
                    nearest_whole(offset, range.low, range.high)};
}

/* The best multiples for a group whose best scales are `wanted`. */
INLINE Scales search_multiples(Levels levels, const Search *search, const Blocks *blocks, int first,
                               Scales wanted) {
    Fit best = {multiples_near(search, blocks, wanted, 0, 0), splat(WORST)};
    int radius = search->settings.radius, offset_radius = levels == WITH_OFFSET ? radius : 0;
    for (int scale_step = -radius; radius && scale_step <= radius; scale_step++)
        for (int offset_step = -offset_radius; offset_step <= offset_radius; offset_step++) {
            Scales multiples = multiples_near(search, blocks, wanted, scale_step, offset_step);
            Scales scales = stored_scales(blocks, multiples);
            FitSums sums = try_scales(levels, search, blocks, first, scales);
            keep_better(&best, (Fit){multiples, sums.residual_residual});
        }
    return best.scales;
}

#endif
