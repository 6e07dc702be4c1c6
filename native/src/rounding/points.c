/* The parts of rounding to a grid that need no vectors: listing its points, and writing indices. */
#include "rounding.h"

/* The number that `count` of a point's digits make, from digit `first`. */
static unsigned number_of(const GridCodes *codes, uint32_t point, unsigned first, unsigned count) {
    unsigned number = 0;
    while (count--)
        number = number * codes->magnitudes + (point >> digit_shift(first + count) & 15);
    return number;
}

void arrange_grid(const BlockType *type, Grid *grid) {
    const GridCodes *codes = &type->grid;
    const unsigned half = codes->width / 2;
    *grid = (Grid){.count = (int)grid_points(codes), .width = codes->width,
                   .base = codes->magnitudes, .even_signs = codes->even_signs};
    for (int digit = 0; digit < grid->base; digit++)
        grid->magnitudes[digit] = (float)(type->codes.table[digit] - type->codes.zero);
    for (int index = 0; index < grid->count; index++) {
        grid->lower_halves[index] = (uint8_t)number_of(codes, codes->points[index], 0, half);
        grid->starts[number_of(codes, codes->points[index], half, half) + 1]++;
    }
    for (int number = 0; number < MAX_HALVES; number++)
        grid->starts[number + 1] += grid->starts[number];
}

/* The index of the point that has these levels' magnitudes. */
static unsigned index_of(const Grid *grid, const float *levels, size_t stride) {
    unsigned halves[2] = {0};
    for (int i = grid->width - 1; i >= 0; i--) {
        unsigned digit = 0, *number = &halves[2 * i >= grid->width];
        int32_t size = magnitude_bits(levels[(size_t)i * stride]);
        for (int d = 1; d < grid->base; d++) digit += size >= magnitude_bits(grid->magnitudes[d]);
        *number = *number * (unsigned)grid->base + digit;
    }
    unsigned index = grid->starts[halves[1]], end = grid->starts[halves[1] + 1];
    while (index + 1 < end && grid->lower_halves[index] != halves[0]) index++;
    return index;
}

void write_points(const BlockType *type, const Grid *grid, const float *levels, size_t stride,
                  uint8_t *block) {
    const GridCodes *codes = &type->grid;
    const unsigned stored_signs = codes->even_signs ? OCTET - 1 : OCTET;
    for (unsigned n = 0; n < SUPER_BLOCK / BLOCK; n++, levels += BLOCK * stride) {
        for (unsigned i = 0; i < BLOCK / codes->width; i++) {
            unsigned index = index_of(grid, levels + i * codes->width * stride, stride);
            BitRange high = high_index_bits(codes, n, i);
            block[field_at(codes->indices, n) + i] = (uint8_t)index;
            block[high.at] |= (uint8_t)(index >> 8 << high.shift);
        }
        uint32_t signs = load_u32(block + field_at(codes->signs, n));
        for (unsigned octet = 0, bit = 0; octet < BLOCK / OCTET; octet++)
            for (unsigned i = 0; i < stored_signs; i++)
                signs |= (uint32_t)(levels[(octet * OCTET + i) * stride] < 0) << bit++;
        memcpy(block + field_at(codes->signs, n), &signs, sizeof signs);
    }
    if (codes->joined) join_fields(block);
}
