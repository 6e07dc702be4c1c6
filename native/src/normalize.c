/* RMS normalisation. torch takes eight operations over it, which for one row of a small model cost
 * more than the products on either side. */
#include <math.h>

#include "operations.h"
#include "threads.h"

#define PARTIAL_SUMS 16            /* independent, so that the compiler makes vectors of them */
#define FLOATS_PER_ITEM (64 << 10) /* fewer are done before another thread could help */

typedef struct {
    const uint8_t *x, *weight;
    uint8_t *out;
    size_t rows, width, rows_per_item;
    float epsilon;
} Normalization;

static float sum_of_squares(const uint8_t *x, size_t width) {
    float sums[PARTIAL_SUMS] = {0}, total = 0;
    size_t i = 0;
    for (; i + PARTIAL_SUMS <= width; i += PARTIAL_SUMS)
        NO_UNROLL for (size_t lane = 0; lane < PARTIAL_SUMS; lane++)
            sums[lane] += float_at(x, i + lane) * float_at(x, i + lane);
    for (size_t lane = 0; i < width; i++, lane++) sums[lane] += float_at(x, i) * float_at(x, i);
    for (size_t lane = 0; lane < PARTIAL_SUMS; lane++) total += sums[lane];
    return total;
}

static void normalize_row(const uint8_t *restrict x, const uint8_t *restrict weight, size_t width,
                          float epsilon, uint8_t *restrict out) {
    float scale = 1 / sqrtf(sum_of_squares(x, width) / (float)width + epsilon);
    for (size_t i = 0; i < width; i++)
        store_f32(out + i * sizeof(float), float_at(weight, i) * (float_at(x, i) * scale));
}

static void normalize_item(void *context, size_t item) {
    const Normalization *job = context;
    size_t first = item * job->rows_per_item, row_bytes = job->width * sizeof(float);
    for (size_t row = first; row < min_size(first + job->rows_per_item, job->rows); row++)
        normalize_row(job->x + row * row_bytes, job->weight, job->width, job->epsilon,
                      job->out + row * row_bytes);
}

void rms_norm(const uint8_t *x, size_t rows, const uint8_t *weight, size_t width, float epsilon,
              uint8_t *out, size_t threads) {
    Normalization job = {x, weight, out, rows, width, divide_up(FLOATS_PER_ITEM, width), epsilon};
    if (rows) run_parallel(normalize_item, &job, divide_up(rows, job.rows_per_item), threads);
}
