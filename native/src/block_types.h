/* The layouts of GGUF's block types. Products, dequantising and rounding all read this one table.
 *
 * A block is one or more groups of 16 or 32 weights, which GGUF calls sub-blocks. Each weight is
 * stored as a code, which stands for a small integer, its level:
 *
 *     weight = the group's scale * level + the group's offset
 *
 * A block has one scale and perhaps one offset. If it has several groups, each group's scale and
 * offset are multiples of those.
 *
 * Most types store each weight's code. The grid types, IQ2 and IQ3, store its sign, and choose the
 * magnitudes of 4 or 8 weights together, by an index into a fixed grid. */
#ifndef LC_BLOCK_TYPES_H
#define LC_BLOCK_TYPES_H

#include "scalar.h"

#define BLOCK 32        /* weights of the smallest blocks, and activations that share a scale */
#define SUPER_BLOCK 256 /* weights of the largest blocks */
#define MIN_GROUP 16
#define MAX_GROUP 32
#define MAX_GROUPS (SUPER_BLOCK / MIN_GROUP) /* in a block */
#define SCALE_BYTES 2                        /* f16 */
#define BLOCK_RUN 4                          /* bytes of a run in every tiling of a block type */

/* `bits` of every code, from byte `at` of the block. The lowest bits of `span` bytes belong to the
 * first `span` weights, a byte each. The next bits of the same bytes belong to the next `span`
 * weights, and when those bytes are full, the field goes on in the next `span` bytes. */
typedef struct {
    uint8_t at, bits, span;
} CodeField;

/* Where each weight's code lies, and the level that it stands for. A grid type has only the second
 * part: its codes are a digit of the grid's point, plus SIGN_BIT for a negative weight. */
typedef struct {
    CodeField low, high; /* the low bits of a code, and any others */
    const int8_t *table; /* if there is one, a code is an index into it */
    uint8_t zero;        /* the level is the code, or the table's entry, less this */
    bool is_signed;      /* codes or entries span all of int8; otherwise they are from 0 to 86 */
} ScalarCodes;

#define OCTET 8 /* weights whose signs are stored together, and which are rounded together */
#define SIGN_BIT 8

/* The bytes of the nth BLOCK of weights start at `at + n * stride`. */
typedef struct {
    uint8_t at, stride;
} GridField;

typedef struct {
    const uint32_t *points; /* digit_shift says where a point has each weight's digit */
    uint8_t width;          /* weights of a point */
    uint8_t magnitudes;     /* values of a digit */
    GridField indices;      /* the low byte of each index */
    /* One 32-bit word, with 8 bits for each octet, in which a set bit means negative. With
     * `even_signs` an octet has 7, and its last sign makes the number of negatives even. */
    GridField signs;
    bool even_signs;
    GridField high; /* one byte, which from bit `high_shift` has `high_bits` for each index */
    uint8_t high_shift, high_bits;
    bool joined; /* the fields above describe the block after split_fields */
    float unit;  /* a group's scale is the block's * unit * (its multiple + 1/2) */
} GridCodes;

/* How the groups' multiples are packed. The two `_multiple_field` functions spell it out. */
typedef enum {
    ONE_GROUP, /* so there are no multiples */
    NIBBLE_PAIRS,
    SIX_BIT_PAIRS,
    EIGHT_SIX_BITS,
    SIXTEEN_SIX_BITS,
    SIGNED_BYTES,
    NIBBLES,
    ABOVE_SIGNS, /* a nibble in each word of signs, for two groups */
} MultiplePacking;

/* Members that end in `_at` count bytes from the start of GGUF's block. */
typedef struct {
    const char *name;
    uint16_t weights, bytes, group;
    ScalarCodes codes;
    GridCodes grid;
    uint8_t scale_at, offset_at; /* f16; offset_at is 0 if there is no offset */
    bool exponent_scale;         /* the scale is not an f16, but a byte x that means 2^(x - 128) */
    MultiplePacking packing;
    uint8_t multiples_at;
    bool scale_plane; /* our files move the scales out of the blocks, to a plane of their own */
} BlockType;

#define IQ4_LEVELS -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
static const int8_t iq4_table[16] = {IQ4_LEVELS};
/* Twice the values of E2M1, plus 12. */
static const int8_t fp4_table[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
/* A grid type's table has the magnitudes, and from SIGN_BIT their negatives, all plus the largest.
 * Those of iq3_xxs are half of GGUF's, which its `unit` makes up for. */
static const int8_t iq2_table[16] = {51, 68, 86, [SIGN_BIT] = 35, 18, 0};
static const int8_t iq3_xxs_table[16] = {33, 37, 41, 45, 49, 53, 57, 62,
                                         29, 25, 21, 17, 13, 9, 5, 0};
static const int8_t iq3_s_table[16] = {16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0};

/* grids.c fills these in, when the module is loaded. */
#define EACH_GRID(X) X(iq2_xxs, 256) X(iq2_xs, 512) X(iq2_s, 1024) X(iq3_xxs, 256) X(iq3_s, 512)
#define DECLARE_GRID(name, points) extern uint32_t name##_grid[points];
EACH_GRID(DECLARE_GRID)
void init_grids(void);

/* X(name, weights, bytes, group, the other members) */
#define EACH_BLOCK_TYPE(X)                                                                         \
    X(q8_0, 32, 34, 32, .codes = {.low = {2, 8, 32}, .is_signed = true}, .scale_plane = true)      \
    X(q4_0, 32, 18, 32, .codes = {.low = {2, 4, 16}, .zero = 8}, .scale_plane = true)              \
    X(q4_1, 32, 20, 32, .codes = {.low = {4, 4, 16}}, .offset_at = 2)                              \
    X(q5_0, 32, 22, 32, .codes = {.low = {6, 4, 16}, .high = {2, 1, 1}, .zero = 16})               \
    X(q5_1, 32, 24, 32, .codes = {.low = {8, 4, 16}, .high = {4, 1, 1}}, .offset_at = 2)           \
    X(iq4_nl, 32, 18, 32, .codes = {.low = {2, 4, 16}, .table = iq4_table, .is_signed = true})     \
    X(mxfp4, 32, 17, 32, .codes = {.low = {1, 4, 16}, .table = fp4_table, .zero = 12},             \
      .exponent_scale = true)                                                                      \
    X(q2_K, 256, 84, 16, .codes = {.low = {16, 2, 32}},                                            \
      .scale_at = 80, .offset_at = 82, .packing = NIBBLE_PAIRS, .multiples_at = 0)                 \
    X(q3_K, 256, 110, 16, .codes = {.low = {32, 2, 32}, .high = {0, 1, 32}, .zero = 4},            \
      .scale_at = 108, .packing = SIXTEEN_SIX_BITS, .multiples_at = 96)                            \
    X(q4_K, 256, 144, 32, .codes = {.low = {16, 4, 32}},                                           \
      .offset_at = 2, .packing = SIX_BIT_PAIRS, .multiples_at = 4)                                 \
    X(q5_K, 256, 176, 32, .codes = {.low = {48, 4, 32}, .high = {16, 1, 32}},                      \
      .offset_at = 2, .packing = SIX_BIT_PAIRS, .multiples_at = 4)                                 \
    X(q6_K, 256, 210, 16, .codes = {.low = {0, 4, 64}, .high = {128, 2, 32}, .zero = 32},          \
      .scale_at = 208, .packing = SIGNED_BYTES, .multiples_at = 192)                               \
    X(iq4_xs, 256, 136, 32, .codes = {.low = {8, 4, 16}, .table = iq4_table, .is_signed = true},   \
      .packing = EIGHT_SIX_BITS, .multiples_at = 2)                                                \
    X(iq2_xxs, 256, 66, 16, .codes = {.table = iq2_table, .zero = 43}, .packing = ABOVE_SIGNS,     \
      .grid = {iq2_xxs_grid, 8, 3, .indices = {2, 8}, .signs = {6, 8}, .even_signs = true,         \
               .unit = 0.25f})                                                                     \
    X(iq2_xs, 256, 74, 16, .codes = {.table = iq2_table, .zero = 43},                              \
      .packing = NIBBLES, .multiples_at = 66,                                                      \
      .grid = {iq2_xs_grid, 8, 3, .indices = {2, 8}, .signs = {6, 8}, .even_signs = true,          \
               .high = {9, 8}, .high_shift = 4, .high_bits = 1, .joined = true, .unit = 0.25f})    \
    X(iq2_s, 256, 82, 16, .codes = {.table = iq2_table, .zero = 43},                               \
      .packing = NIBBLES, .multiples_at = 74,                                                      \
      .grid = {iq2_s_grid, 8, 3, .indices = {2, 4}, .signs = {34, 4},                              \
               .high = {66, 1}, .high_bits = 2, .unit = 0.25f})                                    \
    X(iq3_xxs, 256, 98, 16, .codes = {.table = iq3_xxs_table, .zero = 31}, .packing = ABOVE_SIGNS, \
      .grid = {iq3_xxs_grid, 4, 8, .indices = {2, 8}, .signs = {66, 4}, .even_signs = true,        \
               .unit = 1})                                                                         \
    X(iq3_s, 256, 110, 32, .codes = {.table = iq3_s_table, .zero = 15},                            \
      .packing = NIBBLES, .multiples_at = 106,                                                     \
      .grid = {iq3_s_grid, 4, 8, .indices = {2, 8}, .signs = {74, 4},                              \
               .high = {66, 1}, .high_bits = 1, .unit = 2})

#define TYPE_ID(name, ...) TYPE_##name,
typedef enum { EACH_BLOCK_TYPE(TYPE_ID) BLOCK_TYPES } BlockTypeId;

/* Each file has its own copy, so that the compiler makes constants of the entry that it inlines. */
#define TYPE_ENTRY(name, ...) {#name, __VA_ARGS__},
static const BlockType block_types[BLOCK_TYPES] = {EACH_BLOCK_TYPE(TYPE_ENTRY)};
#define BLOCK_TYPE(name) (&block_types[TYPE_##name])

#define TYPE_BYTES(name, weights, bytes, ...) uint8_t name[bytes];
typedef union {
    EACH_BLOCK_TYPE(TYPE_BYTES)
} AnyBlock;
#define MAX_BLOCK_BYTES sizeof(AnyBlock)

INLINE bool has_offsets(const BlockType *type) { return type->offset_at != 0; }
INLINE bool has_multiples(const BlockType *type) { return type->packing != ONE_GROUP; }
INLINE bool has_grid(const BlockType *type) { return type->grid.width != 0; }
INLINE size_t grid_points(const GridCodes *grid) { return (size_t)256 << grid->high_bits; }
/* The weights that share a scale. Where GGUF gives one to 32 large levels, we have two groups with
 * that scale, which keeps a product's sums within 16 bits. */
INLINE unsigned weights_per_scale(const BlockType *type) {
    return type->packing == ABOVE_SIGNS ? 2u * type->group : type->group;
}
/* The neighbouring weights that are rounded together. */
INLINE unsigned rounding_run(const BlockType *type) { return has_grid(type) ? OCTET : 1; }
/* Whether the stored bytes need no decoding. */
INLINE bool codes_are_levels(const BlockType *type) { return type->codes.low.bits == 8; }

/* Where the bits of a block lie. */

/* `count` bits of a block, from bit `shift` of its byte `at`. */
typedef struct {
    unsigned at, shift, count;
} BitRange;

INLINE unsigned read_bits(const uint8_t *block, BitRange range) {
    return block[range.at] >> range.shift & ((1u << range.count) - 1);
}

/* A field's bits for weight `index * span`. The rest of that span have the same bits of the bytes
 * that follow. */
INLINE BitRange span_bits(CodeField field, unsigned index) {
    unsigned bit = index * field.bits;
    return (BitRange){field.at + bit / 8 * field.span, bit % 8, field.bits};
}

INLINE BitRange code_bits(CodeField field, unsigned weight) {
    BitRange range = span_bits(field, weight / field.span);
    range.at += weight % field.span;
    return range;
}

INLINE unsigned field_at(GridField field, unsigned n) { return field.at + n * field.stride; }

/* The bits above the low byte of the `i`th index of the nth BLOCK of weights. */
INLINE BitRange high_index_bits(const GridCodes *grid, unsigned n, unsigned i) {
    return (BitRange){field_at(grid->high, n), grid->high_shift + i * grid->high_bits,
                      grid->high_bits};
}

/* An octet's codes fill a word: four in the low nibbles of its bytes, then four in the high. */
INLINE unsigned digit_shift(unsigned weight) { return weight % 4 * 8 + weight / 4 * 4; }

/* GGUF's iq2_xs has a 16-bit word for each octet: 9 bits of index under 7 of signs. Turn each four
 * into four low bytes and a word of signs, with the ninth bits on top, or turn them back. */
void split_fields(uint8_t *block);
void join_fields(uint8_t *block);

/* A multiple is its `low` bits with its `high` ones above them, read as an int8, less `zero`. */
typedef struct {
    BitRange low, high;
    int zero;
} MultipleField;

/* Twelve bytes hold 8 scales and 8 offsets. The first four of each fill the low 6 bits of a byte.
 * The others have a nibble of the last four bytes, and the 2 bits left over in the first eight. */
INLINE MultipleField six_bit_pair_field(unsigned at, unsigned group, unsigned is_offset) {
    unsigned own = at + 4 * is_offset + group % 4;
    if (group < 4) return (MultipleField){.low = {own, 0, 6}};
    return (MultipleField){{at + 4 + group, 4 * is_offset, 4}, {own, 6, 2}, 0};
}

INLINE MultipleField scale_multiple_field(const BlockType *type, unsigned group) {
    unsigned at = type->multiples_at;
    switch (type->packing) {
    case NIBBLE_PAIRS: return (MultipleField){.low = {at + group, 0, 4}};
    case SIX_BIT_PAIRS: return six_bit_pair_field(at, group, 0);
    case EIGHT_SIX_BITS:
        return (MultipleField){
            {at + 2 + group / 2, group % 2 * 4, 4}, {at + group / 4, group % 4 * 2, 2}, 32};
    case SIXTEEN_SIX_BITS:
        return (MultipleField){
            {at + group % 8, group / 8 * 4, 4}, {at + 8 + group % 4, group / 4 * 2, 2}, 32};
    case NIBBLES: return (MultipleField){.low = {at + group / 2, group % 2 * 4, 4}};
    case ABOVE_SIGNS:
        return (MultipleField){.low = {field_at(type->grid.signs, group / 2) + 3, 4, 4}};
    default: return (MultipleField){.low = {at + group, 0, 8}};
    }
}

/* A block that has these multiples stores its offset negated. */
INLINE MultipleField offset_multiple_field(const BlockType *type, unsigned group) {
    if (type->packing == SIX_BIT_PAIRS) return six_bit_pair_field(type->multiples_at, group, 1);
    return (MultipleField){.low = {type->multiples_at + group, 4, 4}};
}

/* What tiling does to a block; block_types.c draws it. */

/* The bytes at the start of a block that go to the scale plane, and those that stay. */
INLINE unsigned plane_bytes(const BlockType *type) { return type->scale_plane ? SCALE_BYTES : 0; }
INLINE unsigned tiled_bytes(const BlockType *type) { return type->bytes - plane_bytes(type); }

/* The body of a block is tiled in runs of BLOCK_RUN. It is all that lies before the scale, or else
 * as many whole runs as fit after the scale and the offset. */
INLINE unsigned body_start(const BlockType *type) {
    return type->scale_at ? 0 : (type->bytes - 1u) % BLOCK_RUN + 1;
}
INLINE unsigned body_end(const BlockType *type) {
    return type->scale_at ? type->scale_at : type->bytes;
}

/* GGUF gives neighbouring weights of q5_0 and q5_1 neighbouring fifth bits. Tiling moves those
 * into neighbouring bytes, where all other bits of codes already are. */
INLINE bool spreads_high_bits(const BlockType *type) { return type->codes.high.span == 1; }

/* Tiling also splits a grid type's fields, and moves the sign of weight `i` of octet `j` to bit
 * digit_shift(i) + j of its word. The four bits beside `even_signs` stay on top. */
#define ABOVE_SIGNS_MASK 0xf0000000u

INLINE CodeField tiled_field(const BlockType *type, CodeField field) {
    return (CodeField){(uint8_t)(field.at - plane_bytes(type)), field.bits,
                       field.span == 1 ? BLOCK_RUN : field.span};
}

/* Decoding without an ISA's vector operations. */

/* Put a field's bits into each of `weights` codes, from bit `position` up. */
INLINE void merge_field(CodeField field, unsigned position, unsigned weights,
                        const uint8_t *restrict block, unsigned missing, uint8_t *restrict codes) {
    UNROLL for (unsigned first = 0; first < weights; first += field.span) {
        BitRange range = code_bits(field, first);
        range.at -= missing;
        NO_UNROLL for (size_t i = 0; i < field.span; i++) {
            unsigned lower = position ? codes[first + i] : 0;
            codes[first + i] = (uint8_t)(lower | read_bits(block + i, range) << position);
        }
    }
}

/* `block` has GGUF's order, but lacks its first `missing` bytes. With `restrict` here, gcc would
 * gather a table's entries into vectors, which is slower. */
INLINE void decode_levels(const BlockType *type, const uint8_t *block, unsigned missing,
                          int8_t *levels) {
    const ScalarCodes *codes = &type->codes;
    const unsigned weights = type->weights;
    uint8_t merged[SUPER_BLOCK];
    merge_field(codes->low, 0, weights, block, missing, merged);
    if (codes->high.bits)
        merge_field(codes->high, codes->low.bits, weights, block, missing, merged);
    NO_UNROLL for (size_t i = 0; i < weights; i++)
        levels[i] = (int8_t)((codes->table ? codes->table[merged[i]] : merged[i]) - codes->zero);
}

/* The levels of a block of a type with a scale plane: its own bytes, or else `room`, filled in. */
INLINE const int8_t *plane_levels(const BlockType *type, const uint8_t *block, int8_t room[BLOCK]) {
    if (codes_are_levels(type)) return (const int8_t *)block;
    decode_levels(type, block, plane_bytes(type), room);
    return room;
}

/* An exponent scale is made as the product of two floats that each take half of the exponent,
 * because the least is subnormal. This turns such a half into an f32's exponent field. */
#define HALF_EXPONENT_REBIAS (127 - 128 / 2)

/* block_types.c */

/* One block as plain numbers: a weight is scale * level + offset. */
typedef struct {
    int8_t levels[SUPER_BLOCK];
    float scales[MAX_GROUPS], offsets[MAX_GROUPS];
} DecodedBlock;

void decode_block(BlockTypeId, const uint8_t *block, DecodedBlock *);

/* Some rows of blocks that hold their own scales, in tiles of `height` rows. A height of 1 is
 * GGUF's own order. */
typedef struct {
    uint8_t *bytes;
    size_t height;
} BlockRows;

/* Copy `rows` of `row_bytes` each into another tiling. The two must not overlap. */
void retile_blocks(BlockTypeId, BlockRows from, BlockRows to, size_t rows, size_t row_bytes);
/* Copy one block of one row out in GGUF's order. */
void untile_block(BlockTypeId, BlockRows from, size_t row_bytes, size_t row, size_t block,
                  uint8_t *to);

#endif
