/* The product of f32, f16 and bf16 matrices, for any ISA that defines the vector operations which
 * ssse3.c lists.
 *
 * Each result has SUM_LANES partial sums, which fill PARTS vectors. Input k goes to sum k mod
 * SUM_LANES, and at the end the upper half of the sums is added to the lower until one is left. */

#include "prefetch.h"

#define PARTS (SUM_LANES / LANES)
/* A column-major matrix is multiplied for this many outputs and rows at a time, which fit in L1. */
#define COLUMN_OUTPUTS 256
#define COLUMN_BATCH 8
#define COLUMNS_AHEAD 4 /* how many inputs ahead it prefetches */

INLINE Reals load_weights(FloatType type, const uint8_t *from) {
    return type == F32 ? load_reals(from) : type == F16 ? load_halves(from) : load_bfloats(from);
}

INLINE Reals add_product(bool fused, Reals sum, Reals a, Reals b) {
    return fused ? multiply_add(a, b, sum) : add_reals(sum, multiply_reals(a, b));
}

INLINE float sum_parts(Reals *parts) {
    UNROLL for (size_t i = PARTS - 1, half = PARTS / 2; i > 0; i--) {
        if (i < half) half /= 2;
        parts[i - half] = add_reals(parts[i - half], parts[i]);
    }
    return sum_reals(parts[0]);
}

/* The rows of weights for some neighbouring outputs. Those beyond the panel repeat its last. */
typedef struct {
    const uint8_t *rows[FLOAT_OUTPUTS];
    /* What is left of each row after its whole steps of SUM_LANES, padded with zeros. */
    uint8_t ends[FLOAT_OUTPUTS][SUM_LANES * sizeof(float)];
    size_t first;
    Prefetcher prefetcher; /* of the next tile */
} FloatTile;

INLINE void multiply_float_tile(FloatType type, bool fused, size_t rows, const Panel *panel,
                                FloatTile *tile, size_t row) {
    const size_t inputs = panel->matrix->inputs, stride = panel->activation_stride;
    const uint8_t *x = panel->activations + row * stride, *from[FLOAT_OUTPUTS];
    Prefetcher prefetcher = tile->prefetcher;
    Reals sums[FLOAT_BATCH][FLOAT_OUTPUTS][PARTS];
    UNROLL for (size_t r = 0; r < rows; r++)
        UNROLL for (size_t i = 0; i < FLOAT_OUTPUTS; i++)
            UNROLL for (size_t p = 0; p < PARTS; p++) sums[r][i][p] = splat_real(0);
    for (size_t left = inputs, count; left; left -= min_size(count, left)) {
        count = max_size(left - left % SUM_LANES, SUM_LANES);
        UNROLL for (size_t i = 0; i < FLOAT_OUTPUTS; i++)
            from[i] = left < SUM_LANES ? tile->ends[i] : tile->rows[i];
        for (size_t k = 0; k < count; k += SUM_LANES, x += SUM_LANES * sizeof(float)) {
            prefetch_step(&prefetcher);
            UNROLL for (size_t p = 0; p < PARTS; p++) {
                Reals values[FLOAT_BATCH];
                UNROLL for (size_t r = 0; r < rows; r++)
                    values[r] = load_reals(x + r * stride + p * LANES * sizeof(float));
                UNROLL for (size_t i = 0; i < FLOAT_OUTPUTS; i++) {
                    Reals w = load_weights(type, from[i] + (k + p * LANES) * float_bytes(type));
                    UNROLL for (size_t r = 0; r < rows; r++)
                        sums[r][i][p] = add_product(fused, sums[r][i][p], w, values[r]);
                }
            }
        }
    }
    tile->prefetcher = prefetcher;
    UNROLL for (size_t r = 0; r < rows; r++) {
        float results[FLOAT_OUTPUTS];
        UNROLL for (size_t i = 0; i < FLOAT_OUTPUTS; i++) results[i] = sum_parts(sums[r][i]);
        store_outputs(panel, row + r, tile->first, results, FLOAT_OUTPUTS);
    }
}

INLINE void multiply_float_rows(FloatType type, const Panel *panel) {
    const size_t step = SUM_LANES * float_bytes(type), spare = panel->row_bytes % step;
    const size_t together = panel->batch / FLOAT_BATCH * FLOAT_BATCH;
    const size_t passes = together / FLOAT_BATCH + panel->batch - together;
    const bool fused = HAS_FMA && panel->matrix->fused;
    FloatTile tile = {.first = 0};
    for (; tile.first < panel->outputs; tile.first += FLOAT_OUTPUTS) {
        for (size_t i = 0; i < FLOAT_OUTPUTS; i++) {
            size_t output = min_size(tile.first + i, panel->outputs - 1);
            tile.rows[i] = panel->data + output * panel->row_bytes;
            if (spare) memcpy(tile.ends[i], tile.rows[i] + panel->row_bytes - spare, spare);
        }
        tile.prefetcher =
            prefetch_next_rows(tile.rows[0], FLOAT_OUTPUTS, panel->row_bytes, step, passes);
        size_t row = 0;
        for (; FLOAT_BATCH > 1 && row < together; row += FLOAT_BATCH) {
            if (fused) multiply_float_tile(type, true, FLOAT_BATCH, panel, &tile, row);
            else multiply_float_tile(type, false, FLOAT_BATCH, panel, &tile, row);
        }
        /* A single row is limited by memory, and so would gain nothing by FMA. */
        for (; row < panel->batch; row++) multiply_float_tile(type, false, 1, panel, &tile, row);
    }
}

/* Here neighbouring weights belong to different outputs, so each result has a single sum. */
static void multiply_float_columns(const Panel *panel, size_t row, size_t first) {
    FloatType type = panel->matrix->float_type;
    size_t rows = min_size(COLUMN_BATCH, panel->batch - row);
    size_t count = min_size(COLUMN_OUTPUTS, panel->outputs - first);
    const uint8_t *from = panel->data + first * float_bytes(type);
    float sums[COLUMN_BATCH][COLUMN_OUTPUTS], weights[COLUMN_OUTPUTS];
    memset(sums, 0, rows * sizeof sums[0]);
    for (size_t k = 0; k < panel->matrix->inputs; k++) {
        const uint8_t *column = from + k * panel->row_bytes;
        for (size_t line = 0; line < count * float_bytes(type); line += CACHE_LINE)
            prefetch(column, COLUMNS_AHEAD * panel->row_bytes + line);
        if (type == F32) memcpy(weights, column, count * sizeof(float));
        else widen(type, column, count, (uint8_t *)weights);
        for (size_t r = 0; r < rows; r++) {
            float value = float_at(panel->activations + (row + r) * panel->activation_stride, k);
            for (size_t i = 0; i < count; i++) sums[r][i] += weights[i] * value;
        }
    }
    for (size_t r = 0; r < rows; r++) store_outputs(panel, row + r, first, sums[r], count);
}

static void multiply_floats(const Panel *panel) {
    const Matrix *matrix = panel->matrix;
    if (matrix->column_major) {
        for (size_t first = 0; first < panel->outputs; first += COLUMN_OUTPUTS)
            for (size_t row = 0; row < panel->batch; row += COLUMN_BATCH)
                multiply_float_columns(panel, row, first);
    } else if (matrix->float_type == F32) {
        multiply_float_rows(F32, panel);
    } else if (matrix->float_type == F16) {
        multiply_float_rows(F16, panel);
    } else {
        multiply_float_rows(BF16, panel);
    }
}
