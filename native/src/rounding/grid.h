/* Rounding to the grid types. An octet is rounded as a whole, to the best of all the grid's points.
 * With feedback, its error then moves the later columns: this is block LDLQ, as in QuIP#.
 *
 * Points are compared by the diagonal of the octet's block of the Hessian, and scales by all of it.
 * The entries off the diagonal are small, as the later columns take up what the inputs have in
 * common: in a layer of SmolLM2-1.7B, using them could save 0.1 to 1.3% of the error.
 *
 * As in search.h, each lane holds a different block. */
#ifndef LC_GRID_H
#define LC_GRID_H

#include "search.h"

#define HEADROOM 1.12f    /* a block's largest scale, over the largest guess for its groups */
#define MULTIPLES_TRIED 8 /* all 16 would leave 0.3% less error, and 4 would leave 3% more */
#define TRIALS 4          /* scales that share one pass through the grid */
#define EACH_TRIAL(t) UNROLL for (int t = 0; t < TRIALS; t++)
typedef Reals Trials[TRIALS];

/* The search adds whole numbers, which floats hold exactly up to 2^24. Costs are multiples of TAGS,
 * and below them a sum carries the number of its point's lower half. */
#define TAGS 128
#define COST_OF_A_STEP 256 /* for an error of one step between magnitudes, in an average column */
#define MAX_COST ((1 << 24) / TAGS / OCTET - 1)

/* Divide whole numbers, rounding down. */
INLINE Reals quotient_of(Reals number, int divisor) {
    Reals centred = subtract(number, splat((float)(divisor - 1) / 2));
    return nearest_whole(multiply(centred, splat(1.0f / (float)divisor)), 0, 1 << 22);
}

/* Fill `sums` with the cost of every half that a point could have, plus `tag` times its number.
 * `sizes` are the magnitudes of that half's weights, over the scale. */
static void cost_halves(const Grid *grid, Trials *sizes, const Reals *costs, float tag,
                        Trials *sums) {
    int count = 1;
    EACH_TRIAL(t) sums[0][t] = splat(0);
    for (int i = 0; i < grid->width / 2; i++, count *= grid->base) {
        Trials own[MAX_MAGNITUDES], least;
        EACH_TRIAL(t) least[t] = splat(WORST);
        for (int digit = 0; digit < grid->base; digit++) {
            Reals level = splat(grid->magnitudes[digit]);
            EACH_TRIAL(t) {
                Reals error = subtract(sizes[i][t], level);
                own[digit][t] = multiply(multiply(error, error), costs[i]);
                least[t] = lesser(own[digit][t], least[t]);
            }
        }
        for (int digit = grid->base - 1; digit >= 0; digit--) {
            Trials cost;
            EACH_TRIAL(t) {
                Reals whole = nearest_whole(subtract(own[digit][t], least[t]), 0, MAX_COST);
                cost[t] = add(multiply(whole, splat(TAGS)), splat(tag * (float)(digit * count)));
            }
            for (int k = 0; k < count; k++)
                EACH_TRIAL(t) sums[digit * count + k][t] = add(sums[k][t], cost[t]);
        }
    }
}

/* Take a half's digits from its number, and store their magnitudes. */
static void spell_half(const Grid *grid, const Reals *numbers, Trials *magnitudes) {
    NO_UNROLL for (int t = 0; t < TRIALS; t++) {
        Reals number = numbers[t];
        for (int i = 0; i < grid->width / 2; i++) {
            Reals rest = quotient_of(number, grid->base), level = splat(grid->magnitudes[0]);
            Reals digit = subtract(number, multiply(rest, splat((float)grid->base)));
            for (int d = 1; d < grid->base; d++)
                level = if_less(digit, splat((float)d), level, splat(grid->magnitudes[d]));
            magnitudes[i][t] = level;
            number = rest;
        }
    }
}

/* Replace `sizes` by the magnitudes of the nearest point. That takes one operation a point, since
 * the points that share an upper half need only the least cost of their lower halves. */
static void nearest_point(const Grid *grid, Trials *sizes, const Reals *costs) {
    const int half = grid->width / 2;
    Trials lower[MAX_HALVES], upper[MAX_HALVES], best, best_upper, best_lower;
    cost_halves(grid, sizes, costs, 1, lower);
    cost_halves(grid, sizes + half, costs + half, 0, upper);
    EACH_TRIAL(t) best[t] = splat(WORST), best_upper[t] = splat(0);
    for (int number = 0, index = 0; index < grid->count; number++) {
        Trials least;
        EACH_TRIAL(t) least[t] = splat(WORST);
        for (int end = grid->starts[number + 1]; index < end; index++)
            EACH_TRIAL(t) least[t] = lesser(least[t], lower[grid->lower_halves[index]][t]);
        EACH_TRIAL(t) {
            Reals total = add(least[t], upper[number][t]);
            best_upper[t] = if_less(total, best[t], splat((float)number), best_upper[t]);
            best[t] = lesser(total, best[t]);
        }
    }
    EACH_TRIAL(t)
        best_lower[t] = subtract(best[t], multiply(quotient_of(best[t], TAGS), splat(TAGS)));
    spell_half(grid, best_lower, sizes);
    spell_half(grid, best_upper, sizes + half);
}

/* Where the number of negative signs is odd, change the one that costs least. That weight's size
 * becomes negative, so that the search counts its true error. */
INLINE void make_signs_even(Trials *sizes, Trials *signs, const Reals *costs, int t) {
    Reals product = splat(1), least = splat(WORST), cheapest = splat(0);
    NO_UNROLL for (int i = 0; i < OCTET; i++) {
        Reals cost = multiply(sizes[i][t], costs[i]);
        product = multiply(product, signs[i][t]);
        cheapest = if_less(cost, least, splat((float)i), cheapest);
        least = lesser(cost, least);
    }
    NO_UNROLL for (int i = 0; i < OCTET; i++) {
        Reals distance = magnitude(subtract(cheapest, splat((float)i)));
        Reals factor = if_less(distance, splat(1), product, splat(1));
        sizes[i][t] = multiply(sizes[i][t], factor);
        signs[i][t] = multiply(signs[i][t], factor);
    }
}

/* Find the levels that are nearest to an octet's `targets`, whose errors cost `costs`. */
static void nearest_octet(const Grid *grid, Trials *targets, const Reals *inverse_scales,
                          const Reals *costs, Trials *levels) {
    Trials signs[OCTET];
    NO_UNROLL for (int t = 0; t < TRIALS; t++) {
        NO_UNROLL for (int i = 0; i < OCTET; i++) {
            signs[i][t] = if_less(targets[i][t], splat(0), splat(-1), splat(1));
            levels[i][t] = multiply(magnitude(targets[i][t]), inverse_scales[t]);
        }
        if (grid->even_signs) make_signs_even(levels, signs, costs, t);
    }
    for (int first = 0; first < OCTET; first += grid->width)
        nearest_point(grid, levels + first, costs + first);
    NO_UNROLL for (int i = 0; i < OCTET; i++)
        EACH_TRIAL(t) levels[i][t] = multiply(levels[i][t], signs[i][t]);
}

/* With its targets t and stored values q, an octet leaves the errors r that solve F r = t - q,
 * where F is its block of the feedback. Find what each of t - q costs alone, which is the
 * diagonal of the octet's block of the Hessian, once the later columns have made up for it. */
static void octet_costs(const FeedbackJob *job, int first, Reals *costs) {
    NO_UNROLL for (int column = 0; column < OCTET; column++) {
        Reals errors[OCTET];
        costs[column] = splat(0);
        for (int i = column; i < OCTET; i++) {
            errors[i] = splat(i == column);
            for (int j = column; j < i; j++) {
                Reals part = feedback_at(job, first + i, first + j);
                errors[i] = subtract(errors[i], multiply(errors[j], part));
            }
            Reals cost = splat(float_at(job->costs, (size_t)(first + i)));
            costs[column] = add(costs[column], multiply(cost, multiply(errors[i], errors[i])));
        }
    }
}

/* Fill in `blocks->point_costs`, in the units of nearest_point. */
static void set_point_costs(const Search *search, const FeedbackJob *job, Blocks *blocks) {
    const Grid *grid = &search->grid;
    float step = grid->magnitudes[1] - grid->magnitudes[0];
    for (int first = 0; first < SUPER_BLOCK; first += OCTET) {
        Reals *costs = blocks->point_costs + first, total = splat(0);
        if (job) octet_costs(job, first, costs);
        else memcpy(costs, blocks->costs + first, OCTET * sizeof *costs);
        NO_UNROLL for (int i = 0; i < OCTET; i++) total = add(total, costs[i]);
        Reals factor = divide_or_zero(splat(OCTET * COST_OF_A_STEP / (step * step)), total);
        NO_UNROLL for (int i = 0; i < OCTET; i++) costs[i] = multiply(costs[i], factor);
    }
}

/* A group, rounded with each of several scales. */
typedef struct {
    Trials scales, totals;
    Trials levels[MAX_GROUP], errors[MAX_GROUP]; /* the errors are those that feedback leaves */
} GroupTrials;

/* Take the errors of columns `from` to `to` of a group out of `value`, which is column i's. */
INLINE void feed_back(const FeedbackJob *job, const GroupTrials *trials, int first, int i, int from,
                      int to, Reals *value) {
    for (int j = from; job && j < to; j++) {
        Reals part = feedback_at(job, first + i, first + j);
        EACH_TRIAL(t) value[t] = subtract(value[t], multiply(trials->errors[j][t], part));
    }
}

/* Round the group at `first` with `trials->scales`. `job` is NULL if there is no feedback. */
static void try_grid_scales(const Search *search, const FeedbackJob *job, const Blocks *blocks,
                            int first, GroupTrials *trials) {
    Trials inverses;
    EACH_TRIAL(t) {
        inverses[t] = divide_or_zero(splat(1), trials->scales[t]);
        trials->totals[t] = splat(0);
    }
    for (int start = 0; start < search->group; start += OCTET) {
        for (int i = start; i < start + OCTET; i++) {
            EACH_TRIAL(t) trials->errors[i][t] = blocks->values[first + i];
            feed_back(job, trials, first, i, 0, start, trials->errors[i]);
        }
        nearest_octet(&search->grid, trials->errors + start, inverses,
                      blocks->point_costs + first + start, trials->levels + start);
        for (int i = start; i < start + OCTET; i++) {
            Reals *errors = trials->errors[i];
            feed_back(job, trials, first, i, start, i, errors);
            EACH_TRIAL(t) {
                errors[t] = subtract(errors[t], multiply(trials->levels[i][t], trials->scales[t]));
                Reals cost = multiply(blocks->costs[first + i], multiply(errors[t], errors[t]));
                trials->totals[t] = add(trials->totals[t], cost);
            }
        }
    }
}

/* A first guess at the scale of the group at `first`. */
static Reals guess_scale(const Search *search, const Blocks *blocks, int first) {
    Reals sum = splat(0), costs = splat(0), peak = splat(0);
    for (int i = first; i < first + search->group; i++) {
        Reals size = magnitude(blocks->values[i]);
        sum = add(sum, multiply(size, blocks->costs[i]));
        costs = add(costs, blocks->costs[i]);
        peak = greater(peak, size);
    }
    return add(multiply(divide_or_zero(sum, costs), splat(search->settings.by_mean)),
               multiply(peak, splat(search->settings.by_peak)));
}

INLINE Reals grid_scale(const Search *search, const Blocks *blocks, Reals multiple) {
    Reals step = multiply(blocks->scale, splat(search->type->grid.unit));
    return multiply(step, add(multiple, splat(0.5f)));
}

typedef struct {
    Reals multiple, levels[MAX_GROUP], errors[MAX_GROUP];
} RoundedGroup;

/* Round a group with the multiples around its guessed scale, and keep the best. */
static void search_grid_group(const Search *search, const FeedbackJob *job, const Blocks *blocks,
                              int first, RoundedGroup *best) {
    Reals step = grid_scale(search, blocks, splat(0.5f));
    Reals guess = divide_or_zero(guess_scale(search, blocks, first), step);
    Reals lowest = nearest_whole(subtract(guess, splat(MULTIPLES_TRIED / 2)), 0,
                                 search->multiples.high + 1 - MULTIPLES_TRIED);
    Reals least = splat(WORST);
    memset(best, 0, sizeof *best);
    for (int tried = 0; tried < MULTIPLES_TRIED; tried += TRIALS) {
        GroupTrials trials;
        Trials multiples;
        EACH_TRIAL(t) {
            multiples[t] = add(lowest, splat((float)(tried + t)));
            trials.scales[t] = grid_scale(search, blocks, multiples[t]);
        }
        try_grid_scales(search, job, blocks, first, &trials);
        NO_UNROLL for (int t = 0; t < TRIALS; t++) {
            Reals total = tried + t ? trials.totals[t] : splat(0); /* the first is always kept */
            for (int i = 0; i < search->group; i++) {
                best->levels[i] = if_less(total, least, trials.levels[i][t], best->levels[i]);
                best->errors[i] = if_less(total, least, trials.errors[i][t], best->errors[i]);
            }
            best->multiple = if_less(total, least, multiples[t], best->multiple);
            least = lesser(trials.totals[t], least);
        }
    }
}

/* Replace a group's values by what was stored, and pass its errors on to the later groups. */
static void finish_grid_group(const FeedbackJob *job, Blocks *blocks, int first,
                              const RoundedGroup *rounded) {
    const int group = job->search->group;
    Reals scale = grid_scale(job->search, blocks, rounded->multiple);
    for (int i = 0; i < group; i++) blocks->values[first + i] = multiply(rounded->levels[i], scale);
    for (int later = first + group; later < SUPER_BLOCK; later += OCTET) {
        Reals values[OCTET];
        UNROLL for (int k = 0; k < OCTET; k++) values[k] = blocks->values[later + k];
        for (int i = 0; i < group; i++)
            UNROLL for (int k = 0; k < OCTET; k++) {
                Reals part = feedback_at(job, later + k, first + i);
                values[k] = subtract(values[k], multiply(rounded->errors[i], part));
            }
        UNROLL for (int k = 0; k < OCTET; k++) blocks->values[later + k] = values[k];
    }
}

/* `job` is NULL if there is no feedback. Return false if the scale overflows. */
static bool round_to_grid(const Search *search, const FeedbackJob *job, Blocks *blocks) {
    Reals largest = splat(0);
    for (int first = 0; first < SUPER_BLOCK; first += search->group)
        largest = greater(largest, guess_scale(search, blocks, first));
    float reach = search->type->grid.unit * ((float)search->multiples.high + 0.5f);
    blocks->scale = as_f16(multiply(largest, splat(HEADROOM / reach)));
    if (!all_finite(blocks->scale)) return false;

    set_point_costs(search, job, blocks);
    for (int first = 0; first < SUPER_BLOCK; first += search->group) {
        RoundedGroup rounded;
        search_grid_group(search, job, blocks, first, &rounded);
        for (int i = 0; i < search->group; i++)
            blocks->codes[job ? job->order[first + i] : first + i] = rounded.levels[i];
        int place = job ? job->order[first] : first;
        blocks->multiples[place / search->group].scale = rounded.multiple;
        if (job) finish_grid_group(job, blocks, first, &rounded);
    }
    return true;
}

#endif
