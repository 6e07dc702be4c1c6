/* The two steps of a product, on the calling thread. */
#include "product.h"
#include "threads.h"

#define INT16_MULTIPLIER 1024.0f /* Marian's */
#define MULTIPLIER_BITS 6        /* significant bits of an int8 row's multiplier */
#define MAX_MULTIPLIER 0x1p120f  /* for rows of zeros, or nearly */

bool same_preparation(const Matrix *a, const Matrix *b) {
    return a->type == b->type && a->inputs == b->inputs &&
           a->activation_multiplier == b->activation_multiplier;
}

size_t prepared_bytes(const Matrix *matrix) {
    if (has_blocks(matrix->type))
        return round_up(matrix->inputs / BLOCK * sizeof(ActivationBlock), CACHE_LINE);
    /* The extra line keeps rows whose length is a power of two from evicting each other. */
    if (matrix->type == FLOATS)
        return round_up(matrix->inputs, SUM_LANES) * sizeof(float) + CACHE_LINE;
    return matrix->row_bytes + CACHE_LINE;
}

static float row_multiplier(const Matrix *matrix, float peak) {
    if (matrix->type == I16)
        return INT16_MAX / peak < INT16_MULTIPLIER ? INT16_MAX / peak : INT16_MULTIPLIER;
    if (matrix->activation_multiplier != 0) return matrix->activation_multiplier;
    /* Truncating it lets a row that is already int8, near full range, pass unchanged. */
    float exact = INT8_MAX / peak < MAX_MULTIPLIER ? INT8_MAX / peak : MAX_MULTIPLIER;
    return float_of(bits_of(exact) & ~0u << (F32_FRACTION_BITS + 1 - MULTIPLIER_BITS));
}

static void prepare_integers(const Elementwise *kernels, const Matrix *matrix, const uint8_t *x,
                             uint8_t *to) {
    ActivationScale *by = (ActivationScale *)(to + matrix->row_bytes);
    float peak = kernels->max_abs(x, matrix->inputs);
    bool finite = magnitude_bits(peak) < F32_INFINITY;
    float multiplier = row_multiplier(matrix, peak);
    memset(to + matrix->row_bytes - CACHE_LINE, 0, CACHE_LINE); /* the padding */
    kernels->quantize_integers(matrix->type, x, matrix->inputs, multiplier, to);
    int32_t sum = 0;
    if (matrix->type == I8)
        for (size_t i = 0; i < matrix->row_bytes; i++) sum += (int8_t)to[i];
    by->scale = finite ? 1 / multiplier : float_of(F32_NAN);
    by->offset = -I8_ZERO * sum;
}

void prepare_row(const Kernels *kernels, const Matrix *matrix, const uint8_t *x,
                 uint8_t *prepared) {
    if (has_blocks(matrix->type)) {
        kernels->elementwise->quantize_activations(x, matrix->inputs / BLOCK,
                                                   matrix->type == Q4_0 ? Q4_ZERO : I8_ZERO,
                                                   (ActivationBlock *)prepared);
    } else if (matrix->type == FLOATS) {
        size_t size = matrix->inputs * sizeof(float);
        memcpy(prepared, x, size);
        memset(prepared + size, 0, prepared_bytes(matrix) - size);
    } else {
        prepare_integers(kernels->elementwise, matrix, x, prepared);
    }
}

/* Up to `count` outputs of a panel, from its `first`. */
static Panel part_of(const Panel *whole, size_t first, size_t count) {
    Panel part = *whole;
    part.data += first * whole->row_bytes;
    part.scales += first * whole->scale_row_bytes;
    part.outputs = min_size(count, whole->outputs - first);
    if (part.bias) part.bias += first * sizeof(float);
    part.out += first * sizeof(float);
    return part;
}

/* Weights in another ISA's tiling are put into this one's, a few rows at a time. */
static bool multiply_reordering(const Kernels *kernels, const Panel *whole, Tiling own) {
    const Matrix *matrix = whole->matrix;
    uint8_t *data =
        thread_scratch(WEIGHT_SCRATCH, OUTPUT_STEP * (whole->row_bytes + whole->scale_row_bytes));
    if (!data) return false;
    uint8_t *scales = data + OUTPUT_STEP * whole->row_bytes;
    for (size_t first = 0; first < whole->outputs; first += OUTPUT_STEP) {
        Panel panel = part_of(whole, first, OUTPUT_STEP);
        size_t rows = round_up(panel.outputs, ROW_GROUP);
        reorder_rows(panel.data, data, rows, panel.row_bytes, matrix->tiling, own);
        if (has_blocks(matrix->type))
            reorder_rows(panel.scales, scales, rows, panel.scale_row_bytes,
                         scale_tiling(matrix->tiling), scale_tiling(own));
        panel.data = data;
        panel.scales = scales;
        kernels->multiply[matrix->type](&panel);
    }
    return true;
}

bool multiply_outputs(const Kernels *kernels, const Matrix *matrix, size_t first, size_t count,
                      Operands operands) {
    if (!count || !operands.batch) return true;
    size_t output_bytes =
        matrix->column_major ? float_bytes(matrix->float_type) : matrix->row_bytes;
    Panel panel = {
        .matrix = matrix,
        .data = matrix->data + first * output_bytes,
        .row_bytes = matrix->row_bytes,
        .scale_row_bytes = matrix->scale_row_bytes,
        .outputs = count,
        .activations = operands.prepared,
        .batch = operands.batch,
        .activation_stride = prepared_bytes(matrix),
        .bias = operands.bias,
        .out = operands.out,
        .out_stride = operands.out_stride,
    };
    if (matrix->type == FLOATS) {
        panel.scratch = thread_scratch(WEIGHT_SCRATCH, MAX_FLOAT_OUTPUTS * panel.activation_stride);
        if (!panel.scratch) return false;
    } else {
        panel.scales = matrix->scales + first * matrix->scale_row_bytes;
        panel.weight_scale = has_blocks(matrix->type) ? 0 : 1 / matrix->multiplier;
        Tiling own = has_blocks(matrix->type) ? kernels->block_tiling : kernels->intgemm_tiling;
        if (!same_tiling(matrix->tiling, own)) return multiply_reordering(kernels, &panel, own);
    }
    kernels->multiply[matrix->type](&panel);
    return true;
}
