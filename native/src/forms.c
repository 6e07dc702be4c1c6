/* GGUF's blocks to plain numbers, and to the kernel form and back.
 *
 * The kernel form interleaves the blocks of `height` rows, a run at a time, and so has their size.
 * A run is BLOCK_RUN bytes of a block's body, or one f16 or byte outside it. For q4_1 in twos:
 *
 *     row 0: d m a b c e        d D m M a A b B c C e E
 *     row 1: D M A B C E   ->
 *
 * So the run that starts at byte n of a block starts at byte n * height of the tile's. */
#include "forms.h"

INLINE unsigned read_bits(const uint8_t *block, BitRange range) {
    return block[range.at] >> range.shift & ((1u << range.count) - 1);
}

INLINE float read_integer(const uint8_t *block, IntegerField field) {
    unsigned bits = read_bits(block, field.low) | read_bits(block, field.high) << field.low.count;
    return (float)((int8_t)bits - field.zero);
}

/* Add a field to the codes, above their lowest `position` bits. */
INLINE void merge_field(const Form *form, const uint8_t *restrict block, CodeField field,
                        unsigned position, uint8_t *restrict codes) {
    UNROLL for (unsigned first = 0; first < form->weights; first += field.span) {
        BitRange range = code_bits(field, first);
        NO_UNROLL for (size_t i = 0; i < field.span; i++)
            codes[first + i] |= (uint8_t)(read_bits(block + i, range) << position);
    }
}

/* In two steps, because the least result is subnormal and the greatest exponent is not infinity. */
INLINE float power_of_two(uint32_t exponent) {
    return float_of((exponent / 2 + HALF_EXPONENT_REBIAS) << F32_FRACTION_BITS) *
           float_of(((exponent + 1) / 2 + HALF_EXPONENT_REBIAS) << F32_FRACTION_BITS);
}

INLINE void decode(const Form *form, const uint8_t *block, DecodedBlock *to) {
    uint8_t codes[SUPER_BLOCK];
    memset(codes, 0, form->weights);
    merge_field(form, block, form->low, 0, codes);
    if (form->high.bits) merge_field(form, block, form->high, form->low.bits, codes);
    int zero = has_offsets(form) ? 0 : form->zero;
    NO_UNROLL for (size_t i = 0; i < form->weights; i++)
        to->values[i] = (int8_t)((form->table ? form->table[codes[i]] : codes[i]) - zero);

    float scale = form->packing == EXPONENT ? power_of_two(block[form->scale_at])
                                            : f16_to_f32(load_u16(block + form->scale_at));
    float offset = has_offsets(form) ? f16_to_f32(load_u16(block + form->offset_at)) : 0;
    to->scales[0] = scale;
    to->offsets[0] = offset;
    if (!has_integers(form)) return;
    UNROLL for (unsigned group = 0; group < form->weights / form->group; group++) {
        to->scales[group] = scale * read_integer(block, scale_field(form, group));
        if (has_offsets(form))
            to->offsets[group] = -offset * read_integer(block, offset_field(form, group));
    }
}

void decode_block(FormId id, const uint8_t *block, DecodedBlock *to) {
#define DECODE(name, ...)                                                                          \
    if (id == FORM_##name && !forms[FORM_##name].scale_plane) decode(&forms[FORM_##name], block, to);
    EACH_FORM(DECODE)
}

/* Move bit 4 * j + i to 8 * i + j, or back. Each round of swaps sends the even bits to the low half
 * and the odd bits to the high one. */
INLINE uint32_t spread_bits(uint32_t bits, bool back) {
    static const uint32_t masks[] = {0x22222222, 0x0c0c0c0c, 0x00f000f0, 0x0000ff00};
    UNROLL for (unsigned i = 0; i < 8; i++) {
        unsigned step = back ? 3 - i % 4 : i % 4, distance = 1u << step;
        uint32_t differing = (bits ^ bits >> distance) & masks[step];
        bits ^= differing | differing << distance;
    }
    return bits;
}

/* One row's share of a tile's block. */
typedef struct {
    uint8_t *block;
    size_t height, lane;
} Lane;

INLINE Lane lane_of(const Form *form, BlockRows rows, size_t row_bytes, size_t row, size_t block) {
    size_t lane = row & (rows.height - 1);
    uint8_t *tile = rows.bytes + (row - lane) * row_bytes;
    return (Lane){tile + block * form->bytes * rows.height, rows.height, lane};
}

INLINE uint8_t *run_at(Lane lane, size_t at, size_t run) {
    return lane.block + at * lane.height + lane.lane * run;
}

INLINE void move_runs(Lane from, Lane to, size_t start, size_t end, size_t run) {
    for (size_t at = start; at < end; at += run)
        memcpy(run_at(to, at, run), run_at(from, at, run), run);
}

INLINE void move_block(const Form *form, Lane from, Lane to) {
    if (form->packing == EXPONENT) move_runs(from, to, 0, form->body, 1);
    else move_runs(from, to, 0, form->body, SCALE_BYTES);
    move_runs(from, to, form->body, form->body_end, BLOCK_RUN);
    move_runs(from, to, form->body_end, form->bytes, SCALE_BYTES);
    if (spreads_high_bits(form) && (from.height == 1) != (to.height == 1)) {
        uint8_t *high = run_at(to, form->high.at, BLOCK_RUN);
        uint32_t bits = load_u32(high);
        bits = to.height == 1 ? spread_bits(bits, true) : spread_bits(bits, false);
        memcpy(high, &bits, sizeof bits);
    }
}

void retile_blocks(FormId id, BlockRows from, BlockRows to, size_t rows, size_t row_bytes) {
    const Form form = forms[id];
    size_t band = max_size(from.height, to.height), blocks = row_bytes / form.bytes;
    for (size_t first = 0; first < rows; first += band)
        for (size_t block = 0; block < blocks; block++)
            for (size_t row = first; row < min_size(first + band, rows); row++)
                move_block(&form, lane_of(&form, from, row_bytes, row, block),
                           lane_of(&form, to, row_bytes, row, block));
}

void untile_block(FormId id, BlockRows from, size_t row_bytes, size_t row, size_t block,
                  uint8_t *to) {
    move_block(&forms[id], lane_of(&forms[id], from, row_bytes, row, block), (Lane){to, 1, 0});
}
