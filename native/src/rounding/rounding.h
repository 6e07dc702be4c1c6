/* Rounding floats to GGUF's block types. One search serves them all, by reading `BlockType`.
 *
 * A block is one or more groups of weights, which GGUF calls sub-blocks. A weight is stored as
 * a code, which stands for
 *
 *     scale * (the group's multiple of it) * level(code) + offset * (the group's multiple of it)
 *
 * where `scale` and `offset` are the block's f16 values. */
#ifndef LC_ROUNDING_H
#define LC_ROUNDING_H

#include "../operations.h"

#define MAX_BLOCK 256       /* weights */
#define MAX_GROUP 32        /* weights */
#define MAX_GROUPS 16       /* in a block */
#define MAX_BLOCK_BYTES 210 /* q6_K */
#define MAX_FIELDS 8

#define IQ4_LEVELS -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

/* A block's integers are numbered: first the codes, then the groups' multiples of the scale,
 * and straight after those their multiples of the offset. */
#define MULTIPLES MAX_BLOCK
#define MAX_INTEGERS (MULTIPLES + 2 * MAX_GROUPS)

/* Some bits of consecutive integers. They fill the low bits of `run` bytes, then the next bits
 * of the same bytes, and go on to the next `run` bytes when those are full. */
typedef struct {
    int first, count; /* which integers */
    int shift, bits;  /* which bits of each */
    int byte, bit;    /* where the first one goes */
    int run;
} Field;

typedef struct {
    int low, high;
    int bias; /* added to give what is stored */
} Range;

/* Evenly spaced candidates. */
typedef struct {
    float first, spacing;
    int count;
} Sweep;

/* The grids that a search tries for a group. Without an offset: the levels that its largest
 * weight may land on, at either end of the range. With one: every pair of distances, in levels, by
 * which its lowest and highest weights may overshoot the range. */
typedef struct {
    Sweep low_end, high_end;
} Candidates;

typedef enum {
    EVEN,    /* a code is its own level, and there is no offset */
    SHIFTED, /* the same, with an offset */
    TABLE,   /* the levels are IQ4_LEVELS */
} Levels;

typedef struct {
    const char *name;
    int weights, group, bytes;
    Levels levels;
    Range codes, multiples;
    int scale_at, offset_at; /* bytes into the block */
    Field fields[MAX_FIELDS];

    Candidates plain, calibrated;
    int neighbours; /* how far from the best real multiple to look for the best whole one */
    float emphasis; /* how much more the error of a large weight counts; see `weigh` */
} BlockType;

/* With several groups the offset is stored negated, and so can't be positive. */
INLINE bool has_groups(const BlockType *type) { return type->group < type->weights; }

extern const BlockType block_types[];
extern const size_t block_type_count;

typedef struct {
    const BlockType *type;
    Floats weights;            /* whole blocks */
    const uint8_t *importance; /* f32 for each of `columns`, or NULL */
    size_t columns;
    uint8_t *blocks;
} Rounding;

/* One block of each row of a matrix. Columns come in the order in which they are to be rounded,
 * and a group's are together. All are f32 but `order`. */
typedef struct {
    const BlockType *type;
    size_t rows;
    uint8_t *columns;        /* (weights, rows): the targets, and afterwards what was stored */
    const uint8_t *order;    /* u8: each column's place in the block */
    const uint8_t *costs;    /* of each column's squared error */
    const uint8_t *feedback; /* (weights, weights): how much of j's error to take from i, at i, j */
    uint8_t *blocks;
} Feedback;

typedef struct {
    QuantizeStatus (*round_blocks)(const Elementwise *, const Rounding *);
    QuantizeStatus (*round_with_feedback)(const Elementwise *, const Feedback *);
} Rounders;

extern const Rounders baseline_rounders, avx2_rounders, avx512_rounders;

#endif
