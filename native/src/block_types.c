/* GGUF's blocks to plain numbers, and to tiles and back.
 *
 * A tile interleaves the blocks of `height` rows, a run at a time, and so has their size.
 * A run is BLOCK_RUN bytes of a block's body, or one f16 or byte outside it. For q4_1 in twos:
 *
 *     row 0: d m a b c e        d D m M a A b B c C e E
 *     row 1: D M A B C E   ->
 *
 * So the run that starts at byte n of a block starts at byte n * height of the tile's. */
#include "block_types.h"

INLINE float read_multiple(const uint8_t *block, MultipleField field) {
    unsigned bits = read_bits(block, field.low) | read_bits(block, field.high) << field.low.count;
    return (float)((int8_t)bits - field.zero);
}

/* 2^(exponent - 128); see HALF_EXPONENT_REBIAS. */
INLINE float power_of_two(uint32_t exponent) {
    return float_of((exponent / 2 + HALF_EXPONENT_REBIAS) << F32_FRACTION_BITS) *
           float_of(((exponent + 1) / 2 + HALF_EXPONENT_REBIAS) << F32_FRACTION_BITS);
}

#define EACH_QUARTER(j) UNROLL for (unsigned j = 0; j < 4; j++)

INLINE uint8_t *joined_words(uint8_t *block, unsigned n) {
    return block + field_at(BLOCK_TYPE(iq2_xs)->grid.indices, n);
}

void split_fields(uint8_t *block) {
    for (unsigned n = 0; n < SUPER_BLOCK / BLOCK; n++) {
        uint32_t split[2] = {0};
        EACH_QUARTER(j) {
            uint32_t word = load_u16(joined_words(block, n) + 2 * j);
            split[0] |= (word & 0xff) << 8 * j;
            split[1] |= word >> 9 << 7 * j | (word >> 8 & 1) << (28 + j);
        }
        memcpy(joined_words(block, n), split, sizeof split);
    }
}

void join_fields(uint8_t *block) {
    for (unsigned n = 0; n < SUPER_BLOCK / BLOCK; n++) {
        uint8_t *words = joined_words(block, n);
        uint32_t low = load_u32(words), signs = load_u32(words + 4);
        EACH_QUARTER(j) {
            uint32_t index = (low >> 8 * j & 0xff) | (signs >> (28 + j) & 1) << 8;
            store_u16(words + 2 * j, (uint16_t)(index | signs >> 7 * j << 9));
        }
    }
}

INLINE unsigned octet_signs(const GridCodes *grid, uint32_t word, unsigned octet) {
    if (!grid->even_signs) return word >> 8 * octet & 0xff;
    unsigned seven = word >> 7 * octet & 0x7f;
    unsigned is_odd = 0x6996u >> ((seven ^ seven >> 4) & 15) & 1; /* the parity of each nibble */
    return seven | is_odd << 7;
}

/* The five types share one copy of this, to save compiling. */
static void decode_grid_levels(const BlockType *type, const uint8_t *block, int8_t *levels) {
    const GridCodes grid = type->grid;
    const int8_t *table = type->codes.table;
    const int zero = type->codes.zero;
    uint8_t split[MAX_BLOCK_BYTES];
    if (grid.joined) {
        block = memcpy(split, block, type->bytes);
        split_fields(split);
    }
    for (unsigned n = 0; n < SUPER_BLOCK / BLOCK; n++) {
        uint32_t word = load_u32(block + field_at(grid.signs, n));
        NO_UNROLL for (unsigned octet = 0, i = 0; octet < BLOCK / OCTET; octet++) {
            uint32_t digits = 0;
            for (unsigned first = 0; first < OCTET; first += grid.width, i++) {
                unsigned high = read_bits(block, high_index_bits(&grid, n, i));
                unsigned index = block[field_at(grid.indices, n) + i] | high << 8;
                digits |= grid.points[index] << digit_shift(first);
            }
            unsigned signs = octet_signs(&grid, word, octet);
            UNROLL for (unsigned k = 0; k < OCTET; k++) {
                unsigned code = (digits >> digit_shift(k) & 15) | (signs >> k & 1) * SIGN_BIT;
                *levels++ = (int8_t)(table[code] - zero);
            }
        }
    }
}

INLINE void decode(const BlockType *type, const uint8_t *block, DecodedBlock *to) {
    if (has_grid(type)) decode_grid_levels(type, block, to->levels);
    else decode_levels(type, block, 0, to->levels);
    float scale = type->exponent_scale ? power_of_two(block[type->scale_at])
                                       : f16_to_f32(load_u16(block + type->scale_at));
    float offset = has_offsets(type) ? f16_to_f32(load_u16(block + type->offset_at)) : 0;
    to->scales[0] = scale;
    to->offsets[0] = offset;
    if (!has_multiples(type)) return;
    UNROLL for (unsigned group = 0; group < type->weights / type->group; group++) {
        float multiple = read_multiple(block, scale_multiple_field(type, group));
        if (has_grid(type)) multiple = (multiple + 0.5f) * type->grid.unit;
        to->scales[group] = scale * multiple;
        if (has_offsets(type))
            to->offsets[group] = -offset * read_multiple(block, offset_multiple_field(type, group));
    }
}

#define DEFINE_DECODER(name, ...)                                                                  \
    static void decode_##name(const uint8_t *block, DecodedBlock *to) {                            \
        decode(BLOCK_TYPE(name), block, to);                                                       \
    }
EACH_BLOCK_TYPE(DEFINE_DECODER)

void decode_block(BlockTypeId id, const uint8_t *block, DecodedBlock *to) {
#define DECODER(name, ...) decode_##name,
    static void (*const decoders[])(const uint8_t *, DecodedBlock *) = {EACH_BLOCK_TYPE(DECODER)};
    decoders[id](block, to);
}

/* Exchange the bits in `mask` with those `distance` above them. */
INLINE uint32_t swap_bits(uint32_t bits, uint32_t mask, unsigned distance) {
    uint32_t differing = (bits ^ bits >> distance) & mask;
    return bits ^ differing ^ differing << distance;
}

/* Move bit 4 * j + i to 8 * i + j, or back. Each round of swaps sends the even bits to the low half
 * and the odd bits to the high one. */
INLINE uint32_t spread_bits(uint32_t bits, bool back) {
    static const uint32_t masks[] = {0x22222222, 0x0c0c0c0c, 0x00f000f0, 0x0000ff00};
    UNROLL for (unsigned i = 0; i < 8; i++) {
        unsigned step = back ? 3 - i % 4 : i % 4;
        bits = swap_bits(bits, masks[step], 1u << step);
    }
    return bits;
}

/* Exchange bit i of a nibble in byte j with bit j of that nibble in byte i. */
INLINE uint32_t transpose_nibbles(uint32_t bits) {
    return swap_bits(swap_bits(bits, 0x00aa00aa, 7), 0x0000cccc, 14);
}

/* Go from GGUF's bits to those that block_types.h describes for tiles. Seven signs first get a byte
 * of their own, under one of the word's top four bits, which the transposition puts back. */
static void spread_signs(const GridCodes *grid, uint8_t *block) {
    if (grid->joined) split_fields(block);
    for (unsigned n = 0; n < SUPER_BLOCK / BLOCK; n++) {
        uint32_t word = load_u32(block + field_at(grid->signs, n)), bytes = 0;
        EACH_QUARTER(j) bytes |= ((word >> 7 * j & 0x7f) | (word >> (28 + j) & 1) << 7) << 8 * j;
        word = transpose_nibbles(grid->even_signs ? bytes : word);
        memcpy(block + field_at(grid->signs, n), &word, sizeof word);
    }
}

static void unspread_signs(const GridCodes *grid, uint8_t *block) {
    for (unsigned n = 0; n < SUPER_BLOCK / BLOCK; n++) {
        uint32_t bytes = transpose_nibbles(load_u32(block + field_at(grid->signs, n))), word = 0;
        EACH_QUARTER(j)
            word |= (bytes >> 8 * j & 0x7f) << 7 * j | (bytes >> (8 * j + 7) & 1) << (28 + j);
        memcpy(block + field_at(grid->signs, n), grid->even_signs ? &word : &bytes, sizeof word);
    }
    if (grid->joined) join_fields(block);
}

/* How a type's block is cut into runs, worked out once for many blocks. */
typedef struct {
    size_t body_start, body_end, bytes;
    bool exponent_scale;
    size_t spread_at; /* where the high bits that tiling spreads lie, or 0 */
    const GridCodes *grid; /* or NULL */
} Runs;

INLINE Runs runs_of(const BlockType *type) {
    return (Runs){body_start(type), body_end(type), type->bytes, type->exponent_scale,
                  spreads_high_bits(type) ? type->codes.high.at : 0,
                  has_grid(type) ? &type->grid : NULL};
}

/* One row's part of a tile's block. */
typedef struct {
    uint8_t *block;
    size_t height, lane;
} Lane;

INLINE Lane lane_of(Runs runs, BlockRows rows, size_t row_bytes, size_t row, size_t block) {
    size_t lane = row & (rows.height - 1);
    uint8_t *tile = rows.bytes + (row - lane) * row_bytes;
    return (Lane){tile + block * runs.bytes * rows.height, rows.height, lane};
}

INLINE uint8_t *run_at(Lane lane, size_t at, size_t run) {
    return lane.block + at * lane.height + lane.lane * run;
}

INLINE void move_runs(Lane from, Lane to, size_t start, size_t end, size_t run) {
    for (size_t at = start; at < end; at += run)
        memcpy(run_at(to, at, run), run_at(from, at, run), run);
}

INLINE void move_block(Runs runs, Lane from, Lane to) {
    uint8_t spread[MAX_BLOCK_BYTES];
    if (runs.grid && from.height == 1 && to.height > 1) {
        from.block = memcpy(spread, from.block, runs.bytes);
        spread_signs(runs.grid, spread);
    }
    if (runs.exponent_scale) move_runs(from, to, 0, runs.body_start, 1);
    else move_runs(from, to, 0, runs.body_start, SCALE_BYTES);
    move_runs(from, to, runs.body_start, runs.body_end, BLOCK_RUN);
    move_runs(from, to, runs.body_end, runs.bytes, SCALE_BYTES);
    if (runs.grid && from.height > 1 && to.height == 1) unspread_signs(runs.grid, to.block);
    if (runs.spread_at && (from.height == 1) != (to.height == 1)) {
        uint8_t *high = run_at(to, runs.spread_at, BLOCK_RUN);
        uint32_t bits = load_u32(high);
        bits = to.height == 1 ? spread_bits(bits, true) : spread_bits(bits, false);
        memcpy(high, &bits, sizeof bits);
    }
}

void retile_blocks(BlockTypeId id, BlockRows from, BlockRows to, size_t rows, size_t row_bytes) {
    const Runs runs = runs_of(&block_types[id]);
    size_t band = max_size(from.height, to.height), blocks = row_bytes / runs.bytes;
    for (size_t first = 0; first < rows; first += band)
        for (size_t block = 0; block < blocks; block++)
            for (size_t row = first; row < min_size(first + band, rows); row++)
                move_block(runs, lane_of(runs, from, row_bytes, row, block),
                           lane_of(runs, to, row_bytes, row, block));
}

void untile_block(BlockTypeId id, BlockRows from, size_t row_bytes, size_t row, size_t block,
                  uint8_t *to) {
    const Runs runs = runs_of(&block_types[id]);
    move_block(runs, lane_of(runs, from, row_bytes, row, block), (Lane){to, 1, 0});
}
