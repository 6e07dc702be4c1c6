/* The block types that products take, as data: where each keeps its codes and its scales.
 *
 * A weight is scale * value(code) + offset. A `group` of 16 or 32 weights shares the scale and the
 * offset, each of which is an f16 of the block times a small integer of the group. */
#ifndef LC_FORMS_H
#define LC_FORMS_H

#include "scalar.h"

#define BLOCK 32        /* activations that share a scale, and the weights of the smallest blocks */
#define SUPER_BLOCK 256 /* weights of the largest blocks */
#define LEAST_GROUP 16
#define MAX_BLOCK_BYTES 210
#define SCALE_BYTES 2 /* f16 */
#define BLOCK_RUN 4   /* bytes of a run in every tiling of a block type */

/* Some bits of every code. Each of `span` bytes holds those of one weight, the next higher bits of
 * the same bytes serve the next `span` weights, and when the bytes are full, others follow. */
typedef struct {
    uint8_t at, bits, span;
} CodeField;

/* How the groups' integers are packed; scale_field and offset_field decode them. */
typedef enum {
    NO_INTEGERS,
    EXPONENT, /* none either, and in place of the f16 a byte x that means 2^(x - 128) */
    NIBBLE_PAIRS,
    SIXTEEN_SIXES,
    SIX_BIT_PAIRS,
    SIGNED_BYTES,
    EIGHT_SIXES,
} Packing;

typedef struct {
    const char *name;
    uint16_t weights, bytes, group;
    uint8_t body, body_end; /* the bytes that are tiled in runs of BLOCK_RUN */
    CodeField low, high;
    const int8_t *table; /* from a code to its value, before `zero` is taken off */
    bool wide;           /* values take all of int8; the others are unsigned and below 64 */
    /* Products subtract this from each value, which keeps a group's sum within 16 bits. A type
     * with offsets adds it back through them; in any other it is the code that means 0. */
    uint8_t zero;
    uint8_t scale_at, offset_at; /* of the f16s; offset_at is 0 if there is none */
    Packing packing;
    uint8_t integers_at;
    bool scale_plane; /* the f16 is not in the block, but in a plane of its own */
} Form;

static const int8_t iq4_values[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
/* Twice the values of E2M1, plus 12. */
static const int8_t fp4_values[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

/* X(name, weights, bytes, group, body, body_end, the other members) */
#define EACH_FORM(X)                                                                               \
    X(q8_0, 32, 32, 32, 0, 32, .low = {0, 8, 32}, .wide = true, .scale_plane = true)               \
    X(q4_0, 32, 16, 32, 0, 16, .low = {0, 4, 16}, .zero = 8, .scale_plane = true)                  \
    X(q4_1, 32, 20, 32, 4, 20, .low = {4, 4, 16}, .offset_at = 2)                                  \
    X(q5_0, 32, 22, 32, 2, 22, .low = {6, 4, 16}, .high = {2, 1, 1}, .zero = 16)                   \
    X(q5_1, 32, 24, 32, 4, 24, .low = {8, 4, 16}, .high = {4, 1, 1}, .zero = 16, .offset_at = 2)   \
    X(iq4_nl, 32, 18, 32, 2, 18, .low = {2, 4, 16}, .table = iq4_values, .wide = true)             \
    X(mxfp4, 32, 17, 32, 1, 17, .low = {1, 4, 16}, .table = fp4_values, .zero = 12,                \
      .packing = EXPONENT)                                                                         \
    X(q2_K, 256, 84, 16, 0, 80, .low = {16, 2, 32}, .scale_at = 80, .offset_at = 82,               \
      .packing = NIBBLE_PAIRS)                                                                     \
    X(q3_K, 256, 110, 16, 0, 108, .low = {32, 2, 32}, .high = {0, 1, 32}, .zero = 4,               \
      .scale_at = 108, .packing = SIXTEEN_SIXES, .integers_at = 96)                                \
    X(q4_K, 256, 144, 32, 4, 144, .low = {16, 4, 32}, .offset_at = 2, .packing = SIX_BIT_PAIRS,    \
      .integers_at = 4)                                                                            \
    X(q5_K, 256, 176, 32, 4, 176, .low = {48, 4, 32}, .high = {16, 1, 32}, .zero = 16,             \
      .offset_at = 2, .packing = SIX_BIT_PAIRS, .integers_at = 4)                                  \
    X(q6_K, 256, 210, 16, 0, 208, .low = {0, 4, 64}, .high = {128, 2, 32}, .zero = 32,             \
      .scale_at = 208, .packing = SIGNED_BYTES, .integers_at = 192)                                \
    X(iq4_xs, 256, 136, 32, 4, 136, .low = {8, 4, 16}, .table = iq4_values, .wide = true,          \
      .packing = EIGHT_SIXES, .integers_at = 2)

#define FORM_NAME(name, ...) FORM_##name,
typedef enum { EACH_FORM(FORM_NAME) FORMS } FormId;

/* Each file has its own copy, so that the compiler makes constants of the entry that it inlines. */
#define FORM_ENTRY(name, ...) {#name, __VA_ARGS__},
static const Form forms[FORMS] = {EACH_FORM(FORM_ENTRY)};

#define HALF_EXPONENT_REBIAS (127 - 128 / 2) /* makes an f32's exponent of half an EXPONENT */

INLINE bool has_offsets(const Form *form) { return form->offset_at != 0; }
INLINE bool has_integers(const Form *form) { return form->packing > EXPONENT; }

/* `count` bits of a block, from bit `shift` of its byte `at`. */
typedef struct {
    unsigned at, shift, count;
} BitRange;

INLINE BitRange code_bits(CodeField field, unsigned weight) {
    unsigned layer = weight / field.span, layers = 8u / field.bits;
    return (BitRange){field.at + layer / layers * field.span + weight % field.span,
                      layer % layers * field.bits, field.bits};
}

/* GGUF gives neighbouring weights of q5_0 and q5_1 neighbouring fifth bits. Tiling moves those
 * into neighbouring bytes, where all other bits of codes already are. */
INLINE bool spreads_high_bits(const Form *form) { return form->high.span == 1; }

INLINE CodeField tiled_high_field(const Form *form) {
    CodeField field = form->high;
    if (spreads_high_bits(form)) field.span = BLOCK_RUN;
    return field;
}

/* A group's integer is its `low` bits with its `high` ones above them, less `zero`. */
typedef struct {
    BitRange low, high;
    int zero;
} IntegerField;

/* Twelve bytes hold 8 scales and 8 offsets. The first four of each fill the low 6 bits of a byte.
 * The others have a nibble of the last four bytes, and the 2 bits left over in the first eight. */
INLINE IntegerField six_bit_field(unsigned at, unsigned group, unsigned is_offset) {
    unsigned own = at + 4 * is_offset + group % 4;
    if (group < 4) return (IntegerField){.low = {own, 0, 6}};
    return (IntegerField){{at + 4 + group, 4 * is_offset, 4}, {own, 6, 2}, 0};
}

INLINE IntegerField scale_field(const Form *form, unsigned group) {
    unsigned at = form->integers_at;
    switch (form->packing) {
    case NIBBLE_PAIRS: return (IntegerField){.low = {at + group, 0, 4}};
    case SIXTEEN_SIXES:
        return (IntegerField){
            {at + group % 8, group / 8 * 4, 4}, {at + 8 + group % 4, group / 4 * 2, 2}, 32};
    case SIX_BIT_PAIRS: return six_bit_field(at, group, 0);
    case EIGHT_SIXES:
        return (IntegerField){
            {at + 2 + group / 2, group % 2 * 4, 4}, {at + group / 4, group % 4 * 2, 2}, 32};
    default: return (IntegerField){.low = {at + group, 0, 8}}; /* the readers extend its sign */
    }
}

/* These integers times the f16 are subtracted, where a block's lone offset is added. */
INLINE IntegerField offset_field(const Form *form, unsigned group) {
    if (form->packing == SIX_BIT_PAIRS) return six_bit_field(form->integers_at, group, 1);
    return (IntegerField){.low = {form->integers_at + group, 4, 4}};
}

/* Products round an offset, and the sum of activations that it multiplies, to 12 significant bits
 * each. Their product is then exact, so FMA gives the same result as a multiply and an add. */
#define SHORT_FLOAT_HALF 0x800
#define SHORT_FLOAT_MASK (-2 * SHORT_FLOAT_HALF)

INLINE float short_float(float value) {
    return float_of((bits_of(value) + SHORT_FLOAT_HALF) & (uint32_t)SHORT_FLOAT_MASK);
}

/* forms.c, for the types that are stored as GGUF has them. */

/* One block as plain numbers: a weight is scale * value + offset. */
typedef struct {
    int8_t values[SUPER_BLOCK];
    float scales[SUPER_BLOCK / LEAST_GROUP], offsets[SUPER_BLOCK / LEAST_GROUP];
} DecodedBlock;

void decode_block(FormId, const uint8_t *block, DecodedBlock *);

/* Some rows of blocks, in tiles of `height` rows. A height of 1 is GGUF's own order. */
typedef struct {
    uint8_t *bytes;
    size_t height;
} BlockRows;

/* Put `rows` of `row_bytes` each into another tiling, in memory apart from theirs. */
void retile_blocks(FormId, BlockRows from, BlockRows to, size_t rows, size_t row_bytes);
/* Copy one block of one row out in GGUF's order. */
void untile_block(FormId, BlockRows from, size_t row_bytes, size_t row, size_t block, uint8_t *to);

#endif
