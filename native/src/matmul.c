/* x @ w.T + bias: prepare a slice of x's rows, then share out the rows of w. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* POSIX, under -std=c11 */
#endif
#include "product.h"
#include "sync.h"

/* Prepared activations held at once. It bounds scratch, and they are read again from L2. */
#define SLICE_BYTES (512 << 10)
/* The arithmetic for this many rows of x takes about as long as fetching the weights. */
#define MEMORY_BOUND_BATCH 3
/* Work is counted in weights fetched. Less than this would be over before a helper could start. */
#define WORK_PER_THREAD (256 << 10)
#define WORK_PER_ITEM (64 << 10)
#define ITEMS_PER_THREAD 32        /* the last item leaves threads idle for 1/64 of the time */
#define FLOATS_PER_ITEM (16 << 10) /* of x, when threads prepare it */

/* One slice of x's rows. */
typedef struct {
    const Kernels *kernels;
    const Matrix *matrix;
    const uint8_t *x, *bias;
    uint8_t *prepared, *out;
    size_t batch, x_rows_per_item, outputs_per_item;
    Atomic out_of_memory;
} Product;

static void prepare_item(void *context, size_t item) {
    const Product *product = context;
    const Matrix *matrix = product->matrix;
    size_t first = item * product->x_rows_per_item;
    size_t end = min_size(first + product->x_rows_per_item, product->batch);
    for (size_t row = first; row < end; row++)
        prepare_row(product->kernels, matrix, product->x + row * matrix->inputs * sizeof(float),
                    product->prepared + row * prepared_bytes(matrix));
}

static void multiply_item(void *context, size_t item) {
    Product *product = context;
    const Matrix *matrix = product->matrix;
    size_t first = item * product->outputs_per_item;
    size_t count = min_size(product->outputs_per_item, matrix->outputs - first);
    Operands operands = {
        .prepared = product->prepared,
        .batch = product->batch,
        .bias = product->bias ? product->bias + first * sizeof(float) : NULL,
        .out = product->out + first * sizeof(float),
        .out_stride = matrix->outputs * sizeof(float),
    };
    if (!multiply_outputs(product->kernels, matrix, first, count, operands))
        atomic_set(&product->out_of_memory, 1);
}

static void multiply_slice(Product *product, size_t threads) {
    const Matrix *matrix = product->matrix;
    size_t work_per_output = matrix->inputs * divide_up(product->batch, MEMORY_BOUND_BATCH);
    size_t useful = matrix->outputs / divide_up(WORK_PER_THREAD, work_per_output);
    threads = useful < 2 ? 1 : min_size(useful, threads ? threads : usable_cores());

    size_t share = max_size(WORK_PER_ITEM / work_per_output,
                            divide_up(matrix->outputs, threads * ITEMS_PER_THREAD));
    product->outputs_per_item = round_up(threads == 1 ? matrix->outputs : share, OUTPUT_STEP);
    product->x_rows_per_item = divide_up(FLOATS_PER_ITEM, matrix->inputs);
    run_parallel(prepare_item, product, divide_up(product->batch, product->x_rows_per_item),
                 threads);
    run_parallel(multiply_item, product, divide_up(matrix->outputs, product->outputs_per_item),
                 threads);
}

bool matmul(const Kernels *kernels, const Matrix *matrix, const uint8_t *x, size_t batch,
            const uint8_t *bias, uint8_t *out, size_t threads) {
    if (!batch) return true;
    size_t stride = prepared_bytes(matrix);
    size_t slices = divide_up(batch, max_size(1, SLICE_BYTES / stride));
    size_t slice = min_size(batch, round_up(divide_up(batch, slices), BATCH_STEP));
    Product product = {.kernels = kernels, .matrix = matrix, .bias = bias};
    product.prepared = thread_scratch(ACTIVATION_SCRATCH, slice * stride);
    if (!product.prepared) return false;
    for (size_t row = 0; row < batch; row += slice) {
        product.x = x + row * matrix->inputs * sizeof(float);
        product.out = out + row * matrix->outputs * sizeof(float);
        product.batch = min_size(slice, batch - row);
        multiply_slice(&product, threads);
    }
    return !atomic_get(&product.out_of_memory);
}
