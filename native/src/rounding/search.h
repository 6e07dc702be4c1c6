/* Choosing scales, written once over the operations on `Reals` that each ISA's file gives.
 *
 * Each of the LANES lanes holds another block and lanes never meet, so a block's result does not
 * depend on its neighbours or on the processor. `levels` is always a constant, which gives each
 * of its values loops of its own. */

#define NEGLIGIBLE 1e-30f /* divisors below this count as zero */
#define WORST 3e38f

/* What a group can hold: step * level + base. */
typedef struct {
    Reals step, base;
} Grid;

/* LANES blocks. */
typedef struct {
    Reals values[SUPER_BLOCK];
    Reals costs[SUPER_BLOCK]; /* what each value's squared error is multiplied by */
    Reals codes[SUPER_BLOCK];
    Grid multiples[MAX_GROUPS];
    Reals scale, offset;
    const Candidates *tries;
} Blocks;

typedef struct {
    Grid grid;
    Reals error;
} Fit;

INLINE Reals ratio(Reals a, Reals b) {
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

INLINE Rounded nearest_level(Levels levels, Range codes, Reals position) {
    if (levels != IQ4_TABLE) {
        Reals code = nearest_whole(position, codes.low, codes.high);
        return (Rounded){code, code};
    }
    /* This curve is within 0.2 of the table's inverse, less a half. So it finds two neighbouring
     * codes of which one is the nearest. */
    Reals bend = multiply(lesser(magnitude(position), splat(200)), splat(0.0002f));
    Reals guess = add(multiply(position, subtract(splat(0.087f), bend)), splat(7.4f));
    Reals lower = nearest_whole(guess, 0, 14), upper = add(lower, splat(1));
    Reals below = table_levels(lower), above = table_levels(upper);
    Reals twice = add(position, position), sum = add(below, above);
    return (Rounded){if_less(twice, sum, lower, upper), if_less(twice, sum, below, above)};
}

INLINE Reals above_base(Levels levels, Reals value, Grid grid) {
    return levels == WITH_OFFSET ? subtract(value, grid.base) : value;
}

INLINE void keep_better(Fit *best, Fit other) {
    best->grid.step = if_less(other.error, best->error, other.grid.step, best->grid.step);
    best->grid.base = if_less(other.error, best->error, other.grid.base, best->grid.base);
    best->error = lesser(other.error, best->error);
}

/* Sums over a group, weighted by cost, of the products of residual, level and 1. */
typedef struct {
    Reals residual_residual, residual_level, level_level, residual, level, one;
} Moments;

INLINE void add_moments(Moments *sums, Reals cost, Reals residual, Reals level, Reals one) {
    Reals by_residual = multiply(cost, residual), by_level = multiply(cost, level);
    sums->residual_residual = add(sums->residual_residual, multiply(by_residual, residual));
    sums->residual_level = add(sums->residual_level, multiply(by_residual, level));
    sums->level_level = add(sums->level_level, multiply(by_level, level));
    sums->residual = add(sums->residual, multiply(by_residual, one));
    sums->level = add(sums->level, multiply(by_level, one));
    sums->one = add(sums->one, multiply(cost, multiply(one, one)));
}

INLINE Moments no_moments(void) {
    return (Moments){splat(0), splat(0), splat(0), splat(0), splat(0), splat(0)};
}

/* Round the group that starts at `first` to the grid. Sums that go unused are optimised away. */
INLINE Moments try_grid(Levels levels, const Search *search, const Blocks *blocks, int first,
                        Grid grid) {
    Reals inverse = ratio(splat(1), grid.step);
    Moments sums = no_moments();
    for (int i = first; i < first + search->group; i++) {
        Reals value = above_base(levels, blocks->values[i], grid);
        Reals level = nearest_level(levels, search->codes, multiply(value, inverse)).level;
        Reals residual = subtract(value, multiply(level, grid.step));
        add_moments(&sums, blocks->costs[i], residual, level, splat(1));
    }
    return sums;
}

/* Move the grid to where it fits the levels that were chosen best, by least squares. */
INLINE Fit refit(Levels levels, const Search *search, Grid grid, Moments sums) {
    Reals error = sums.residual_residual;
    if (levels == WITH_OFFSET) {
        Reals mean_level = ratio(sums.level, sums.level_level);
        Reals pull = subtract(sums.residual, multiply(mean_level, sums.residual_level));
        Reals stiffness = subtract(sums.one, multiply(mean_level, sums.level));
        /* If all levels are equal, step and base can't be told apart, and the base stays. */
        Reals shift = if_less(stiffness, multiply(sums.one, splat(1e-4f)), splat(0),
                              ratio(pull, stiffness));
        if (has_multiples(search->type)) shift = lesser(shift, subtract(splat(0), grid.base));
        Reals gain = subtract(add(sums.residual, sums.residual), multiply(shift, sums.one));
        error = subtract(error, multiply(shift, gain));
        sums.residual_level = subtract(sums.residual_level, multiply(shift, sums.level));
        grid.base = add(grid.base, shift);
    }
    Reals stretch = ratio(sums.residual_level, sums.level_level);
    grid.step = add(grid.step, stretch);
    return (Fit){grid, subtract(error, multiply(stretch, sums.residual_level))};
}

INLINE float candidate(Sweep sweep, int index) {
    return sweep.first + sweep.spacing * (float)index;
}

INLINE int count_grids(Levels levels, const Candidates *tries) {
    int low = tries->low_end.count, high = tries->high_end.count;
    return levels == WITH_OFFSET ? low * high : low + high;
}

typedef struct {
    Reals lowest, highest;
} Span;

INLINE Span span_of(const Search *search, const Reals *group) {
    Span span = {has_multiples(search->type) ? splat(0) : group[0], group[0]};
    for (int i = 0; i < search->group; i++) {
        span.lowest = lesser(span.lowest, group[i]);
        span.highest = greater(span.highest, group[i]);
    }
    return span;
}

/* One of the `count_grids` candidates for a group. */
INLINE Grid grid_for(Levels levels, const Search *search, const Candidates *tries, Span span,
                     int index) {
    int lows = tries->low_end.count;
    if (levels != WITH_OFFSET) {
        float level = index < lows ? candidate(tries->low_end, index)
                                   : candidate(tries->high_end, index - lows);
        return (Grid){divide(larger_in_magnitude(span.lowest, span.highest), splat(level)),
                      splat(0)};
    }
    float under = candidate(tries->low_end, index % lows);
    float over = candidate(tries->high_end, index / lows);
    Reals steps = splat((float)search->codes.high + under + over);
    Reals step = divide(subtract(span.highest, span.lowest), steps);
    return (Grid){step, add(span.lowest, multiply(step, splat(under)))};
}

/* The best grid for a group, as if any step and base could be stored. */
INLINE Grid search_grid(Levels levels, const Search *search, const Blocks *blocks, int first) {
    Span span = span_of(search, blocks->values + first);
    Fit best = {{splat(0), splat(0)}, splat(WORST)};
    int count = count_grids(levels, blocks->tries);
    for (int index = 0; index <= count; index++) { /* the last try polishes the best */
        Grid grid = index < count ? grid_for(levels, search, blocks->tries, span, index) : best.grid;
        keep_better(&best, refit(levels, search, grid, try_grid(levels, search, blocks, first, grid)));
    }
    return best.grid;
}

/* Find each group's grid, and from those the block's scale and offset. */
INLINE void search_block(Levels levels, const Search *search, Blocks *blocks, Grid *grids) {
    Reals step = splat(0), base = splat(0);
    for (int group = 0; group * search->group < search->weights; group++) {
        grids[group] = search_grid(levels, search, blocks, group * search->group);
        step = larger_in_magnitude(step, grids[group].step);
        base = larger_in_magnitude(base, grids[group].base);
    }
    Range multiples = search->multiples;
    Reals largest = splat((float)(multiples.low < 0 ? multiples.low : multiples.high));
    blocks->scale = as_f16(divide(step, largest));
    blocks->offset = as_f16(divide(base, largest));
}

/* A `Grid` of multiples times the block's scale and offset. */
INLINE Grid stored_grid(const Blocks *blocks, Grid multiples) {
    return (Grid){multiply(multiples.step, blocks->scale),
                  multiply(multiples.base, blocks->offset)};
}

INLINE Grid multiples_near(const Search *search, const Blocks *blocks, Grid grid, int steps,
                           int bases) {
    Range range = search->multiples;
    Reals step = add(ratio(grid.step, blocks->scale), splat((float)steps));
    Reals base = add(ratio(grid.base, blocks->offset), splat((float)bases));
    return (Grid){nearest_whole(step, range.low, range.high),
                  nearest_whole(base, range.low, range.high)};
}

/* The best whole multiples for a group whose best grid is `wanted`. */
INLINE Grid search_multiples(Levels levels, const Search *search, const Blocks *blocks, int first,
                             Grid wanted) {
    Fit best = {multiples_near(search, blocks, wanted, 0, 0), splat(WORST)};
    int reach = search->settings.radius, base_reach = levels == WITH_OFFSET ? reach : 0;
    for (int steps = -reach; reach && steps <= reach; steps++)
        for (int bases = -base_reach; bases <= base_reach; bases++) {
            Grid multiples = multiples_near(search, blocks, wanted, steps, bases);
            Moments sums = try_grid(levels, search, blocks, first, stored_grid(blocks, multiples));
            keep_better(&best, (Fit){multiples, sums.residual_residual});
        }
    return best.grid;
}
