/* x @ w.T + bias, for a matrix of any type. Nothing here checks sizes: the bindings do.
 *
 * A product has two steps, which a caller with threads of its own runs apart: prepare each row of
 * activations, then multiply any range of outputs by any range of prepared rows. Unless the matrix
 * is `fused`, a result's bits do not depend on those ranges, nor on the ISA. */
#ifndef LC_PRODUCT_H
#define LC_PRODUCT_H

#include "arrays.h"

#define OUTPUT_STEP 32 /* ranges of outputs are fastest in multiples of this */
#define BATCH_STEP 12  /* and ranges of rows in multiples of this */

/* Of a matrix of blocks that hold their own scales. */
INLINE size_t tiled_rows(const Matrix *matrix) { return matrix->outputs / ROW_GROUP * ROW_GROUP; }
INLINE size_t tile_height(const Matrix *matrix, size_t row) {
    return row < tiled_rows(matrix) ? matrix->tiling.rows : 1;
}

/* product.c: all on the calling thread. */

/* Whether rows that were prepared for one matrix serve the other too. */
bool same_preparation(const Matrix *, const Matrix *);
/* The bytes of a prepared row, and the distance between rows: a multiple of CACHE_LINE. */
size_t prepared_bytes(const Matrix *);
/* `x` is `inputs` f32. `prepared` is aligned to 4 bytes, or for speed to CACHE_LINE. */
void prepare_row(const Kernels *, const Matrix *, const uint8_t *x, uint8_t *prepared);

typedef struct {
    const uint8_t *prepared;
    size_t batch;
    const uint8_t *bias; /* f32, or NULL; entry 0 is for output `first` */
    uint8_t *out;        /* f32; entry 0 of each row is for output `first` */
    size_t out_stride;   /* bytes */
} Operands;

/* Work out `count` outputs from `first`, which is a multiple of ROW_GROUP. This takes the thread's
 * WEIGHT_SCRATCH, and returns false if memory runs out. */
bool multiply_outputs(const Kernels *, const Matrix *, size_t first, size_t count, Operands);

/* dequantize.c */
void dequantize_row(const Matrix *, size_t row, uint8_t *floats);

/* matmul.c: both steps, on up to `threads` threads; 0 means every usable core. It returns false if
 * memory runs out. */
bool matmul(const Kernels *, const Matrix *, const uint8_t *x, size_t batch, const uint8_t *bias,
            uint8_t *out, size_t threads);

#endif
