/* Casting, quantising and reordering whole arrays. None of these checks sizes: the bindings do.
 * Those that return bool and say nothing else return false when memory runs out. */
#ifndef LC_ARRAYS_H
#define LC_ARRAYS_H

#include "kernels.h"

typedef struct {
    FloatType type;
    uint8_t *bytes;
    size_t count;
} Floats;

INLINE Tiling scale_tiling(Tiling data) {
    Tiling scales = {data.rows, data.rows == 1 ? 0 : SCALE_BYTES};
    return scales;
}

/* floats.c */
bool cast_floats(const Kernels *, Floats from, Floats to); /* false if a finite value overflowed */
float largest_float(const Kernels *, Floats);
QuantizeStatus floats_to_blocks(const Kernels *, BlockTypeId, Floats, uint8_t *blocks);
void floats_to_integers(const Kernels *, WeightType, Floats, float multiplier, uint8_t *integers);

/* dequantize.c */
void blocks_to_floats(BlockTypeId, const uint8_t *blocks, size_t count, uint8_t *floats);

/* reorder.c; `rows` is a multiple of both tile heights, and `row_bytes` of both runs. */
void reorder_rows(const uint8_t *from, uint8_t *to, size_t rows, size_t row_bytes, Tiling old,
                  Tiling wanted);
bool reorder_in_place(uint8_t *plane, size_t rows, size_t row_bytes, Tiling old, Tiling wanted);
/* The same for whole ROW_GROUPs of GGUF's blocks, between tiles of two heights. */
bool retile_in_place(BlockTypeId, BlockRows, size_t rows, size_t row_bytes, size_t wanted_height);

/* copy.c */
void copy_uncached(const uint8_t *from, uint8_t *to, size_t size);

#endif
