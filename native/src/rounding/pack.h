/* Writing rounded blocks as GGUF's bytes, by the table of block_types.h. */
#ifndef LC_PACK_H
#define LC_PACK_H

#include "search.h"

/* One byte of LANES blocks, each widened to the size of a lane. */
typedef uint32_t LaneBytes[LANES];

/* Add `zero` to whole numbers, and put their bits from `position` up into a range of the blocks. */
INLINE void write_bits(LaneBytes *bytes, BitRange range, Reals numbers, int zero,
                       unsigned position) {
    Lanes lanes = lanes_of(numbers);
    uint32_t mask = (1u << range.count) - 1;
    NO_UNROLL for (int lane = 0; lane < LANES; lane++) {
        uint32_t stored = (uint32_t)((int32_t)lanes.lane[lane] + zero);
        bytes[range.at][lane] |= (stored >> position & mask) << range.shift;
    }
}

INLINE void write_codes(LaneBytes *bytes, const BlockType *type, CodeField field, unsigned position,
                        const Reals *codes) {
    const Reals *end = codes + type->weights;
    int zero = type->codes.zero;
    for (unsigned index = 0; codes < end; index++) {
        BitRange range = span_bits(field, index);
        for (size_t i = 0; i < field.span; i++)
            write_bits(bytes + i, range, *codes++, zero, position);
    }
}

INLINE void write_multiples(LaneBytes *bytes, MultipleField field, Reals multiples) {
    write_bits(bytes, field.low, multiples, field.zero, 0);
    if (field.high.count) write_bits(bytes, field.high, multiples, field.zero, field.low.count);
}

/* Write the first `count` lanes as GGUF's blocks, one after another. */
static void pack(const Search *search, const Blocks *blocks, size_t count, uint8_t *to) {
    const BlockType *type = search->type;
    const ScalarCodes codes = type->codes;
    const size_t size = type->bytes;
    LaneBytes bytes[MAX_BLOCK_BYTES];
    memset(bytes, 0, size * sizeof *bytes);
    if (codes.low.bits) write_codes(bytes, type, codes.low, 0, blocks->codes);
    if (codes.high.bits) write_codes(bytes, type, codes.high, codes.low.bits, blocks->codes);
    for (unsigned group = 0; has_multiples(type) && group * type->group < type->weights; group++) {
        const Scales *multiples = &blocks->multiples[group * type->group / (unsigned)search->group];
        write_multiples(bytes, scale_multiple_field(type, group), multiples->scale);
        if (has_offsets(type))
            write_multiples(bytes, offset_multiple_field(type, group), multiples->offset);
    }
    Lanes scales = lanes_of(blocks->scale);
    Lanes offsets = lanes_of(has_multiples(type) ? magnitude(blocks->offset) : blocks->offset);
    for (size_t lane = 0; lane < count; lane++, to += size) {
        for (size_t i = 0; i < size; i++) to[i] = (uint8_t)bytes[i][lane];
        if (has_grid(type))
            write_points(type, &search->grid, (const float *)blocks->codes + lane, LANES, to);
        store_u16(to + type->scale_at, f32_to_f16(scales.lane[lane]));
        if (has_offsets(type)) store_u16(to + type->offset_at, f32_to_f16(offsets.lane[lane]));
    }
}

#endif
