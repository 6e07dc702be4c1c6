/* The two steps of a product, on the calling thread. */
#include "product.h"
#include "threads.h"

#define INT16_MULTIPLIER 1024.0f /* Marian's */
#define MULTIPLIER_BITS 6        /* significant bits of an int8 row's multiplier */
#define MAX_MULTIPLIER 0x1p120f  /* for rows of zeros, or nearly */

bool same_preparation(const Matrix *a, const Matrix *b) {
    if (a->inputs != b->inputs) return false;
    if (a->type != BLOCKS || b->type != BLOCKS)
        return a->type == b->type && a->activation_multiplier == b->activation_multiplier;
    const BlockType *first = &block_types[a->block_type], *second = &block_types[b->block_type];
    return first->group == second->group && level_excess(first) == level_excess(second) &&
           first->codes.is_signed == second->codes.is_signed &&
           has_offsets(first) == has_offsets(second);
}

size_t prepared_bytes(const Matrix *matrix) {
    size_t size = matrix->row_bytes + sizeof(ActivationScale);
    if (matrix->type == BLOCKS) size = matrix->inputs / BLOCK * sizeof(ActivationBlock);
    if (matrix->type == FLOATS) size = (matrix->inputs + SUM_LANES) * sizeof(float);
    /* An odd number of lines spreads the same place of many rows over all of a cache's sets. */
    return (divide_up(size, CACHE_LINE) | 1) * CACHE_LINE;
}

static float row_multiplier(const Matrix *matrix, float peak) {
    if (matrix->type == I16)
        return INT16_MAX / peak < INT16_MULTIPLIER ? INT16_MAX / peak : INT16_MULTIPLIER;
    if (matrix->activation_multiplier != 0) return matrix->activation_multiplier;
    /* Truncating it lets a row that is already int8, near full range, pass unchanged. */
    float exact = INT8_MAX / peak < MAX_MULTIPLIER ? INT8_MAX / peak : MAX_MULTIPLIER;
    return float_of(bits_of(exact) & ~0u << (F32_FRACTION_BITS + 1 - MULTIPLIER_BITS));
}

static void prepare_integers(const CommonKernels *kernels, const Matrix *matrix, const uint8_t *x,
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
    if (matrix->type == BLOCKS) {
        kernels->quantize_activations(x, matrix->inputs / BLOCK, matrix->block_type,
                                      (ActivationBlock *)prepared);
    } else if (matrix->type == FLOATS) {
        size_t size = matrix->inputs * sizeof(float);
        memcpy(prepared, x, size);
        memset(prepared + size, 0, prepared_bytes(matrix) - size);
    } else {
        prepare_integers(kernels->common, matrix, x, prepared);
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

static void run_kernel(const Kernels *kernels, const Panel *panel) {
    WeightType type = panel->matrix->type;
    if (type == FLOATS) kernels->common->multiply_floats(panel);
    else if (type == I8) kernels->multiply_int8(panel);
    else if (type == I16) kernels->common->multiply_int16(panel);
    else kernels->multiply_blocks(panel);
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
        if (has_scale_plane(matrix))
            reorder_rows(panel.scales, scales, rows, panel.scale_row_bytes,
                         scale_tiling(matrix->tiling), scale_tiling(own));
        panel.data = data;
        panel.scales = scales;
        run_kernel(kernels, &panel);
    }
    return true;
}

/* The same for GGUF's blocks, whose last rows are never tiled unless they fill a group. */
static bool multiply_gguf_blocks(const Kernels *kernels, const Panel *whole, size_t first) {
    const Matrix *matrix = whole->matrix;
    size_t own = kernels->block_tiling.rows, done = 0, room = ROW_GROUP * matrix->row_bytes;
    if (matrix->tiling.rows == own) {
        Panel ready = part_of(whole, 0, own == 1 ? whole->outputs : tiled_rows(matrix) - first);
        run_kernel(kernels, &ready);
        done = ready.outputs;
    }
    for (; done < whole->outputs; done += ROW_GROUP) {
        Panel panel = part_of(whole, done, ROW_GROUP);
        BlockRows from = {(uint8_t *)panel.data, tile_height(matrix, first + done)};
        BlockRows to = {thread_scratch(WEIGHT_SCRATCH, room), own};
        if (!to.bytes) return false;
        if (panel.outputs < ROW_GROUP) memset(to.bytes, 0, room);
        retile_blocks(matrix->block_type, from, to, panel.outputs, matrix->row_bytes);
        panel.data = to.bytes;
        run_kernel(kernels, &panel);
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
        .scales = matrix->scales + first * matrix->scale_row_bytes,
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
    bool blocks = matrix->type == BLOCKS;
    if (blocks && !has_scale_plane(matrix)) return multiply_gguf_blocks(kernels, &panel, first);
    if (matrix->type != FLOATS) {
        panel.weight_scale = blocks ? 0 : 1 / matrix->multiplier;
        Tiling own = blocks ? kernels->block_tiling : kernels->intgemm_tiling;
        if (!same_tiling(matrix->tiling, own)) return multiply_reordering(kernels, &panel, own);
    }
    run_kernel(kernels, &panel);
    return true;
}
