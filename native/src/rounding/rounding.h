/* Rounding floats to the block types of block_types.h. One search serves the types with a code
 * for each weight, and another the grid types. */
#ifndef LC_ROUNDING_H
#define LC_ROUNDING_H

#include "../arrays.h"

typedef struct {
    int low, high; /* both are included */
} Range;

/* Evenly spaced candidates. */
typedef struct {
    float first, spacing;
    int count;
} Sweep;

/* The scales that the search tries for a group. Without an offset, a candidate is the level that
 * the group's largest weight is mapped to, near either end of the range. With one, it is a pair of
 * distances, in levels, by which the lowest and the highest weight overshoot the range. */
typedef struct {
    Sweep low_end, high_end;
} Candidates;

typedef struct {
    Candidates plain, calibrated; /* without and with statistics of the inputs */
    int radius;     /* how far from the best real multiple to look for the best whole one */
    float emphasis; /* how much more the error of a large weight counts; see nearest.h */
    /* For a grid type, the search starts from a group's mean and largest magnitudes times these. */
    float by_mean, by_peak;
} SearchSettings;

/* Each of these gets its own copy of the search's loops. */
typedef enum {
    SYMMETRIC,   /* evenly spaced levels, and no offset */
    WITH_OFFSET, /* evenly spaced levels from 0 */
    IQ4_TABLE,   /* IQ4_LEVELS, and no offset */
    GRID,        /* this has a search of its own, in grid.h */
} Levels;

#define MAX_MAGNITUDES 8
#define MAX_HALVES 81
#define MAX_POINTS 1024

/* A grid, arranged for searching. The digits of each half of a point make a number, and GGUF's
 * order of the points is that of their upper halves. */
typedef struct {
    int count, width, base; /* points, digits of each, and values of a digit */
    bool even_signs;
    float magnitudes[MAX_MAGNITUDES];
    uint16_t starts[MAX_HALVES + 1]; /* the first point whose upper half is at least this */
    uint8_t lower_halves[MAX_POINTS];
} Grid;

/* points.c */

void arrange_grid(const BlockType *, Grid *);
/* Write the indices and signs of one block into bytes that are zero. The levels lie `stride` floats
 * apart. */
void write_points(const BlockType *, const Grid *, const float *levels, size_t stride,
                  uint8_t *block);

/* What the search needs to know of a block type. */
typedef struct {
    const BlockType *type;
    int weights, group;
    Levels levels;
    Range codes, multiples; /* less their zeros */
    SearchSettings settings;
    Grid grid;
} Search;

/* Return false for a type that cannot be produced. */
bool init_search(BlockTypeId, Search *);

typedef struct {
    const Search *search;
    Floats weights;            /* whole blocks */
    const uint8_t *importance; /* f32 for each of `columns`, or NULL */
    size_t columns;
    uint8_t *blocks;
} NearestJob;

/* One block of each row of a matrix. Columns come in the order in which they are to be rounded,
 * and a group's are together. All are f32 but `order`. */
typedef struct {
    const Search *search;
    size_t rows;
    uint8_t *columns;        /* (weights, rows): the targets, and afterwards what was stored */
    const uint8_t *order;    /* u8: each column's place in the block */
    const uint8_t *costs;    /* of each column's squared error */
    const uint8_t *feedback; /* (weights, weights): how much of j's error to take from i, at i, j */
    uint8_t *blocks;
} FeedbackJob;

typedef struct {
    QuantizeStatus (*round_blocks)(const CommonKernels *, const NearestJob *);
    QuantizeStatus (*round_with_feedback)(const CommonKernels *, const FeedbackJob *);
} Rounders;

extern const Rounders baseline_rounders, avx2_rounders, avx512_rounders;

#endif
