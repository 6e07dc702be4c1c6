/* Reading a block type's tiles, for any ISA that defines the vector operations which ssse3.c lists.
 *
 * A tile is LANES rows of weights, and each lane of a vector belongs to one of them. `type` is
 * always a constant, so that only its own steps are compiled. */

#define RUNS (BLOCK / BLOCK_RUN)
#define EVERY_BYTE 0x01010101
#define TOP_BYTE 0x01000000

INLINE Ints shift_between(Ints v, unsigned from, unsigned to) {
    return from > to ? shift_right(v, from - to) : from < to ? shift_left(v, to - from) : v;
}

/* Keep `count` bits from bit `shift` of each byte, and move them to bit `position`. */
INLINE Ints move_bits(Ints v, unsigned shift, unsigned count, unsigned position) {
    if (count == 8) return v;
    int32_t mask = EVERY_BYTE * (((1 << count) - 1) << position);
    return and_ints(shift_between(v, shift, position), splat_int(mask));
}

/* The same for each whole lane. */
INLINE Ints move_bits_of_lane(Ints v, unsigned shift, unsigned count, unsigned position) {
    return and_ints(shift_between(v, shift, position), splat_int(((1 << count) - 1) << position));
}

INLINE Ints read_codes(const uint8_t *block, CodeField field, unsigned weight, unsigned position) {
    BitRange range = code_bits(field, weight);
    return move_bits(load_ints(block + range.at * LANES), range.shift, range.count, position);
}

/* The levels of BLOCK_RUN weights from `weight`, a byte each, with the codes' zero still added. */
INLINE Ints read_levels(const BlockType *type, const uint8_t *block, unsigned weight) {
    const ScalarCodes *codes = &type->codes;
    Ints merged = read_codes(block, tiled_field(type, codes->low), weight, 0);
    if (codes->high.bits) {
        Ints high = read_codes(block, tiled_field(type, codes->high), weight, codes->low.bits);
        merged = or_ints(merged, high);
    }
    return codes->table ? look_up(codes->table, merged) : merged;
}

/* The place of a block's byte `at` in its run. */
INLINE unsigned byte_in_run(const BlockType *type, unsigned at) {
    return (at - body_start(type)) % BLOCK_RUN;
}

/* The run that holds a range, with that range's bits of every byte moved to `position`. */
INLINE Ints read_run(const BlockType *type, const uint8_t *block, BitRange range,
                     unsigned position) {
    Ints run = range.at >= body_start(type)
                   ? load_ints(block + (range.at - byte_in_run(type, range.at)) * LANES)
                   : shift_left(load_shorts(block + SCALE_BYTES * LANES), 16);
    return move_bits(run, range.shift, range.count, position);
}

/* A group's multiple, times TOP_BYTE: in the top byte it needs no step to extend its sign. Four
 * groups usually share all but the last steps, which the compiler then takes once. A grid
 * type's comes with its half added. */
INLINE Reals read_multiples(const BlockType *type, const uint8_t *block, MultipleField field) {
    unsigned low_byte = byte_in_run(type, field.low.at);
    unsigned high_byte = byte_in_run(type, field.high.at);
    Ints run = read_run(type, block, field.low, 0);
    if (field.high.count) {
        Ints high = read_run(type, block, field.high, field.low.count);
        run = or_ints(run, shift_between(high, 8 * high_byte, 8 * low_byte));
    }
    if (low_byte < 3) run = shift_left(run, 24 - 8 * low_byte);
    if (low_byte > 0) run = and_ints(run, splat_int(-TOP_BYTE));
    if (has_grid(type)) return to_reals(or_ints(run, splat_int(TOP_BYTE / 2)));
    return to_reals(field.zero ? add_ints(run, splat_int(-field.zero * TOP_BYTE)) : run);
}

/* As power_of_two in block_types.c. */
INLINE Reals read_powers_of_two(const uint8_t *from) {
    Ints doubled = add_ints(load_bytes(from), splat_int(2 * HALF_EXPONENT_REBIAS));
    Ints lesser = shift_right(doubled, 1);
    Ints greater = shift_right(add_ints(doubled, splat_int(1)), 1);
    return multiply_reals(as_reals(shift_left(lesser, F32_FRACTION_BITS)),
                          as_reals(shift_left(greater, F32_FRACTION_BITS)));
}

INLINE Reals round_reals_to_12_bits(Reals v) {
    Ints raised = add_ints(as_ints(v), splat_int(HALF_OF_12TH_BIT));
    return as_reals(and_ints(raised, splat_int(TOP_12_BITS)));
}

/* Of a group, or of a block. A block's are divided by TOP_BYTE if it has multiples. */
typedef struct {
    Reals scale, offset;
} Scales;

INLINE Scales read_block_scales(const BlockType *type, const uint8_t *block, const uint8_t *plane) {
    const uint8_t *scale = type->scale_plane ? plane : block + type->scale_at * LANES;
    Scales by = {type->exponent_scale ? read_powers_of_two(scale) : load_halves(scale),
                 has_offsets(type) ? load_halves(block + type->offset_at * LANES) : splat_real(0)};
    if (has_multiples(type)) {
        float unit = has_grid(type) ? type->grid.unit : 1;
        by.scale = multiply_reals(by.scale, splat_real(unit / TOP_BYTE));
        by.offset = multiply_reals(by.offset, splat_real(-1.0f / TOP_BYTE));
    }
    return by;
}

INLINE Scales read_group_scales(const BlockType *type, const uint8_t *block, Scales by,
                                unsigned group) {
    if (has_multiples(type)) {
        Reals multiples = read_multiples(type, block, scale_multiple_field(type, group));
        by.scale = multiply_reals(by.scale, multiples);
    }
    if (!has_offsets(type)) return by;
    if (has_multiples(type)) {
        Reals multiples = read_multiples(type, block, offset_multiple_field(type, group));
        by.offset = multiply_reals(by.offset, multiples);
    }
    /* The excess is a power of two, so FMA changes nothing. */
    if (level_excess(type))
        by.offset = multiply_add(by.scale, splat_real((float)level_excess(type)), by.offset);
    by.offset = round_reals_to_12_bits(by.offset);
    return by;
}

INLINE Tile block_of(const BlockType *type, Tile tile, size_t block) {
    return (Tile){tile.data + block * tiled_bytes(type) * LANES,
                  tile.scales + (type->scale_plane ? block * SCALE_BYTES * LANES : 0)};
}

#define STRIP_BLOCKS (SUPER_BLOCK / BLOCK)

/* Up to SUPER_BLOCK inputs of one tile, unpacked. */
struct Strip {
    Ints room[STRIP_BLOCKS * RUNS];
    Scales scales[STRIP_BLOCKS * ACTIVATION_GROUPS];
    const uint8_t *values; /* `room`, or q8_0's own bytes */
};

/* Grid types. Their loops are not unrolled, since a look-up takes instructions for every lane. */

/* The whole indices of one block, a vector for each point. */
INLINE void read_indices(const BlockType *type, const uint8_t *block, Ints *indices) {
    const GridCodes *grid = &type->grid;
    NO_UNROLL for (unsigned n = 0; n < STRIP_BLOCKS; n++) {
        const uint8_t *low = block + field_at(grid->indices, n) * LANES;
        unsigned at = field_at(grid->high, n), byte = byte_in_run(type, at);
        Ints high = shift_right(load_ints(block + (at - byte) * LANES), 8 * byte);
        UNROLL for (unsigned i = 0; i < BLOCK / grid->width; i++) {
            Ints run = load_ints(low + i / BLOCK_RUN * VECTOR_BYTES);
            unsigned shift = high_index_bits(grid, n, i).shift;
            Ints upper = move_bits_of_lane(high, shift, grid->high_bits, 8);
            *indices++ = or_ints(move_bits_of_lane(run, i % BLOCK_RUN * 8, 8, 0), upper);
        }
    }
}

INLINE Ints read_signs(const GridCodes *grid, const uint8_t *block, unsigned n) {
    Ints signs = load_ints(block + field_at(grid->signs, n) * LANES);
    if (!grid->even_signs) return signs;
    Ints parity = signs = and_ints(signs, splat_int(~ABOVE_SIGNS_MASK));
    UNROLL for (unsigned distance = 16; distance >= 4; distance /= 2)
        parity = xor_ints(parity, shift_left(parity, distance));
    return or_ints(signs, and_ints(parity, splat_int((int32_t)ABOVE_SIGNS_MASK)));
}

INLINE void unpack_grid_levels(const BlockType *type, const uint8_t *block, Ints *levels) {
    const GridCodes *grid = &type->grid;
    const unsigned points = BLOCK / grid->width;
    Ints indices[STRIP_BLOCKS * RUNS];
    if (grid->high_bits) read_indices(type, block, indices);
    NO_UNROLL for (unsigned n = 0; n < STRIP_BLOCKS; n++) {
        const uint8_t *low = block + field_at(grid->indices, n) * LANES;
        Ints signs = read_signs(grid, block, n);
        UNROLL for (unsigned octet = 0; octet < BLOCK / OCTET; octet++) {
            Ints codes = and_ints(shift_left(signs, 3 - octet), splat_int(SIGN_BIT * 0x11111111u));
            UNROLL for (unsigned first = 0; first < OCTET; first += grid->width) {
                unsigned i = (octet * OCTET + first) / grid->width;
                Ints digits = grid->high_bits
                    ? gather(grid->points, (const uint8_t *)&indices[n * points + i], 4)
                    : gather(grid->points, low + i / 4 * VECTOR_BYTES + i % 4, 1);
                codes = or_ints(codes, shift_left(digits, digit_shift(first)));
            }
            *levels++ = look_up(type->codes.table, move_bits(codes, 0, 4, 0));
            *levels++ = look_up(type->codes.table, move_bits(codes, 4, 4, 0));
        }
    }
}

INLINE void unpack_strip(const BlockType *type, Tile tile, size_t first, size_t inputs,
                         Strip *strip) {
    const unsigned groups = type->weights / type->group;
    tile = block_of(type, tile, first / type->weights);
    strip->values = codes_are_levels(type) ? tile.data : (const uint8_t *)strip->room;
    const size_t blocks = groups > 1 ? 1 : inputs / BLOCK;
    NO_UNROLL for (size_t b = 0; b < blocks; b++) {
        Tile at = block_of(type, tile, b);
        Scales by = read_block_scales(type, at.data, at.scales);
        UNROLL for (unsigned group = 0; group < groups; group++) {
            Scales own = read_group_scales(type, at.data, by, group);
            strip->scales[b + group].scale = own.scale;
            if (has_offsets(type)) strip->scales[b + group].offset = own.offset;
            if (codes_are_levels(type) || has_grid(type)) continue;
            UNROLL for (unsigned k = 0; k < type->group; k += BLOCK_RUN) {
                unsigned weight = group * type->group + k;
                strip->room[b * RUNS + weight / BLOCK_RUN] = read_levels(type, at.data, weight);
            }
        }
        if (has_grid(type)) unpack_grid_levels(type, at.data, strip->room);
    }
}
