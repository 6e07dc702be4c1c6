/* x @ w.T + bias: quantise a slice of x's rows, then share out the rows of w. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* POSIX, under -std=c11 */
#endif
#include "operations.h"
#include "sync.h"

/* Quantised activations held at once. It bounds scratch, and they are read again from L2. */
#define SLICE_BYTES (512 << 10)
#define SLICE_STEP 12 /* rows: a multiple of what each kernel keeps in registers */
#define PANEL_ROWS 32 /* rows of weights: the same */
#define FREE_BATCH 3  /* rows whose arithmetic takes about as long as fetching the weights */
/* Work is counted in weights fetched. Less than this is done before another thread could help. */
#define WORK_PER_THREAD (256 << 10)
#define WORK_PER_ITEM (64 << 10)
#define ITEMS_PER_THREAD 32        /* the last item leaves threads idle for 1/64 of the time */
#define FLOATS_PER_ITEM (16 << 10) /* of x, when threads quantise it */

#define INT16_MULTIPLIER 1024.0f /* Marian's */
#define MULTIPLIER_BITS 6        /* significant bits of an int8 row's multiplier */
#define MAX_MULTIPLIER 0x1p120f  /* for rows of zeros, or nearly */

typedef struct {
    const Kernels *kernels;
    const Matrix *matrix;
    const uint8_t *x;
    uint8_t *activations;
    Panel whole;
    size_t x_rows_per_item, outputs_per_item;
    Atomic out_of_memory;
} Product;

static size_t activation_stride(const Matrix *matrix) {
    if (has_blocks(matrix->type)) return matrix->inputs / BLOCK * sizeof(ActivationBlock);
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

static void quantize_row(const Elementwise *kernels, const Matrix *matrix, const uint8_t *x,
                         uint8_t *to) {
    if (has_blocks(matrix->type)) {
        kernels->quantize_activations(x, matrix->inputs / BLOCK,
                                      matrix->type == Q4_0 ? Q4_ZERO : I8_ZERO,
                                      (ActivationBlock *)to);
        return;
    }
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

static void quantize_item(void *context, size_t item) {
    const Product *product = context;
    size_t first = item * product->x_rows_per_item;
    size_t end = min_size(first + product->x_rows_per_item, product->whole.batch);
    for (size_t row = first; row < end; row++)
        quantize_row(product->kernels->elementwise, product->matrix,
                     product->x + row * product->matrix->inputs * sizeof(float),
                     product->activations + row * product->whole.activation_stride);
}

static Panel part_of(const Panel *whole, size_t first, size_t outputs) {
    Panel part = *whole;
    part.data += first * whole->row_bytes;
    part.scales += first * whole->scale_row_bytes;
    part.outputs = min_size(outputs, whole->outputs - first);
    if (part.bias) part.bias += first * sizeof(float);
    part.out += first * sizeof(float);
    return part;
}

static void multiply_item(void *context, size_t item) {
    Product *product = context;
    WeightType type = product->matrix->type;
    const Kernels *kernels = product->kernels;
    Panel share =
        part_of(&product->whole, item * product->outputs_per_item, product->outputs_per_item);
    Tiling stored = product->matrix->tiling;
    Tiling own = has_blocks(type) ? kernels->block_tiling : kernels->intgemm_tiling;
    if (same_tiling(stored, own)) {
        kernels->multiply[type](&share);
        return;
    }

    uint8_t *data =
        thread_scratch(WEIGHT_SCRATCH, PANEL_ROWS * (share.row_bytes + share.scale_row_bytes));
    if (!data) {
        atomic_set(&product->out_of_memory, 1);
        return;
    }
    uint8_t *scales = data + PANEL_ROWS * share.row_bytes;
    for (size_t first = 0; first < share.outputs; first += PANEL_ROWS) {
        Panel panel = part_of(&share, first, PANEL_ROWS);
        size_t rows = round_up(panel.outputs, ROW_GROUP);
        reorder_rows(panel.data, data, rows, panel.row_bytes, stored, own);
        if (has_blocks(type))
            reorder_rows(panel.scales, scales, rows, panel.scale_row_bytes, scale_tiling(stored),
                         scale_tiling(own));
        panel.data = data;
        panel.scales = scales;
        kernels->multiply[type](&panel);
    }
}

static void multiply_slice(Product *product, size_t threads) {
    const Matrix *matrix = product->matrix;
    size_t batch = product->whole.batch;
    size_t work_per_output = matrix->inputs * divide_up(batch, FREE_BATCH);
    size_t useful = matrix->outputs / divide_up(WORK_PER_THREAD, work_per_output);
    threads = useful < 2 ? 1 : min_size(useful, threads ? threads : usable_cores());

    size_t share = max_size(WORK_PER_ITEM / work_per_output,
                            divide_up(matrix->outputs, threads * ITEMS_PER_THREAD));
    product->outputs_per_item = round_up(threads == 1 ? matrix->outputs : share, PANEL_ROWS);
    product->x_rows_per_item = divide_up(FLOATS_PER_ITEM, matrix->inputs);
    run_parallel(quantize_item, product, divide_up(batch, product->x_rows_per_item), threads);
    run_parallel(multiply_item, product, divide_up(matrix->outputs, product->outputs_per_item),
                 threads);
}

bool matmul(const Kernels *kernels, const Matrix *matrix, const uint8_t *x, size_t batch,
            const uint8_t *bias, uint8_t *out, size_t threads) {
    if (!batch) return true;
    size_t stride = activation_stride(matrix);
    size_t slices = divide_up(batch, max_size(1, SLICE_BYTES / stride));
    size_t slice = min_size(batch, round_up(divide_up(batch, slices), SLICE_STEP));
    uint8_t *activations = thread_scratch(ACTIVATION_SCRATCH, slice * stride);
    if (!activations) return false;

    Product product = {
        .kernels = kernels,
        .matrix = matrix,
        .activations = activations,
        .whole =
            {
                .data = matrix->data,
                .scales = matrix->scales,
                .row_bytes = matrix->row_bytes,
                .scale_row_bytes = matrix->scale_row_bytes,
                .outputs = matrix->outputs,
                .weight_scale = has_blocks(matrix->type) ? 0 : 1 / matrix->multiplier,
                .activations = activations,
                .activation_stride = stride,
                .bias = bias,
                .out_stride = matrix->outputs * sizeof(float),
            },
    };
    for (size_t row = 0; row < batch; row += slice) {
        product.x = x + row * matrix->inputs * sizeof(float);
        product.whole.out = out + row * product.whole.out_stride;
        product.whole.batch = min_size(slice, batch - row);
        multiply_slice(&product, threads);
    }
    return !atomic_get(&product.out_of_memory);
}
