/* Reading a block type's tiles, for any ISA that defines the vector operations which ssse3.c lists.
 *
 * A tile is LANES rows of weights, and each lane of a vector belongs to one of them. `form` is
 * always a constant, so that only its own type's steps are compiled. */

#define RUNS (BLOCK / BLOCK_RUN)
#define MAX_GROUPS (BLOCK / LEAST_GROUP)
#define EVERY_BYTE 0x01010101

/* BLOCK weights of each row of a tile. */
typedef struct {
    Ints values[RUNS];
    Reals scales[MAX_GROUPS], offsets[MAX_GROUPS];
} Unpacked;

/* Keep `count` bits from bit `shift` of each lane, or of each of its bytes, and move them to bit
 * `position`. `ones` marks the lowest bit of each. */
INLINE Ints move_bits(Ints v, unsigned shift, unsigned count, unsigned position, int32_t ones) {
    if (shift > position) v = shift_right(v, shift - position);
    if (shift < position) v = shift_left(v, position - shift);
    return and_ints(v, splat_int(ones * (((1 << count) - 1) << position)));
}

INLINE Ints read_codes(const uint8_t *block, CodeField field, unsigned weight, unsigned position) {
    BitRange range = code_bits(field, weight);
    Ints run = load_ints(block + range.at * LANES);
    return field.bits == 8 ? run : move_bits(run, range.shift, range.count, position, EVERY_BYTE);
}

/* The values of BLOCK_RUN weights from `weight`, a byte each. */
INLINE Ints read_values(const Form *form, const uint8_t *block, unsigned weight) {
    Ints codes = read_codes(block, form->low, weight, 0);
    if (form->high.bits)
        codes = or_ints(codes, read_codes(block, tiled_high_field(form), weight, form->low.bits));
    return form->table ? look_up(form->table, codes) : codes;
}

INLINE Ints read_range(const Form *form, const uint8_t *block, BitRange range, unsigned position) {
    bool in_body = form->integers_at >= form->body || range.at >= form->body;
    unsigned within = range.at % (in_body ? BLOCK_RUN : SCALE_BYTES);
    const uint8_t *from = block + (range.at - within) * LANES;
    Ints run = in_body ? load_ints(from) : load_shorts(from);
    if (range.count == 8) return top_bytes(shift_left(run, 24 - 8 * within));
    return move_bits(run, 8 * within + range.shift, range.count, position, 1);
}

INLINE Reals read_integers(const Form *form, const uint8_t *block, IntegerField field) {
    Ints integers = read_range(form, block, field.low, 0);
    if (field.high.count)
        integers = or_ints(integers, read_range(form, block, field.high, field.low.count));
    return to_reals(add_ints(integers, splat_int(-field.zero)));
}

/* As power_of_two in forms.c. */
INLINE Reals read_powers_of_two(const uint8_t *from) {
    Ints doubled = add_ints(load_bytes(from), splat_int(2 * HALF_EXPONENT_REBIAS));
    Ints lesser = shift_right(doubled, 1), greater = shift_right(add_ints(doubled, splat_int(1)), 1);
    return multiply_reals(as_reals(shift_left(lesser, F32_FRACTION_BITS)),
                          as_reals(shift_left(greater, F32_FRACTION_BITS)));
}

INLINE Reals short_reals(Reals v) {
    Ints raised = add_ints(as_ints(v), splat_int(SHORT_FLOAT_HALF));
    return as_reals(and_ints(raised, splat_int(SHORT_FLOAT_MASK)));
}

/* What a block's groups multiply their integers by. */
typedef struct {
    Reals scale, offset;
} BlockScales;

INLINE BlockScales read_block_scales(const Form *form, const uint8_t *block,
                                     const uint8_t *scale_plane) {
    const uint8_t *scale = form->scale_plane ? scale_plane : block + form->scale_at * LANES;
    BlockScales by = {form->packing == EXPONENT ? read_powers_of_two(scale) : load_halves(scale),
                      splat_real(0)};
    if (has_offsets(form)) by.offset = load_halves(block + form->offset_at * LANES);
    if (has_offsets(form) && has_integers(form))
        by.offset = multiply_reals(by.offset, splat_real(-1));
    return by;
}

/* Unpack the weights from `first`, a multiple of BLOCK, of a tile's block. */
INLINE void unpack(const Form *form, const uint8_t *block, BlockScales by, unsigned first,
                   Unpacked *to) {
    UNROLL for (unsigned run = 0; run < RUNS; run++)
        to->values[run] = read_values(form, block, first + run * BLOCK_RUN);
    UNROLL for (unsigned g = 0; g < BLOCK / form->group; g++) {
        unsigned group = first / form->group + g;
        Reals scale = by.scale, offset = by.offset;
        if (has_integers(form))
            scale = multiply_reals(scale, read_integers(form, block, scale_field(form, group)));
        if (has_integers(form) && has_offsets(form))
            offset = multiply_reals(offset, read_integers(form, block, offset_field(form, group)));
        if (form->zero) /* a power of two, so FMA changes nothing */
            offset = multiply_add(scale, splat_real(form->zero), offset);
        to->scales[g] = scale;
        to->offsets[g] = short_reals(offset);
    }
}
