/* The product of f32, f16 and bf16 matrices, for any ISA that defines the vector operations which
 * ssse3.c lists.
 *
 * Each result has SUM_LANES partial sums, which fill PARTS vectors. Input k goes to sum k mod
 * SUM_LANES, and at the end the upper half of the sums is added to the lower until one is left. */

#include "fetch.h"

#define PARTS (SUM_LANES / LANES)
#define WIDEN_BATCH 4      /* from this many rows, it pays to widen the weights once for all */
#define COLUMN_OUTPUTS 256 /* a column-major matrix has this many sums a row in L1, */
#define COLUMN_BATCH 8     /* for this many rows, */
#define COLUMNS_AHEAD 4    /* and fetches this many inputs ahead */

_Static_assert(FLOAT_OUTPUTS <= MAX_FLOAT_OUTPUTS, "the scratch must hold a tile");

INLINE Reals load_weights(FloatType type, const uint8_t *from) {
    return type == F32 ? load_reals(from) : type == F16 ? load_halves(from) : load_bfloats(from);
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
    size_t first;
} FloatTile;

/* `stream` says that the weights come from memory, and that the next tile follows them. */
INLINE void multiply_float_tile(FloatType type, bool fused, bool stream, size_t rows,
                                const Panel *panel, const FloatTile *tile, size_t row) {
    const uint8_t *x = panel->activations + row * panel->activation_stride;
    Reals sums[FLOAT_BATCH][FLOAT_OUTPUTS][PARTS];
    UNROLL for (size_t r = 0; r < rows; r++)
        UNROLL for (size_t i = 0; i < FLOAT_OUTPUTS; i++)
            UNROLL for (size_t p = 0; p < PARTS; p++) sums[r][i][p] = splat_real(0);
    for (size_t k = 0, inputs = panel->matrix->inputs; k < inputs; k += SUM_LANES) {
        UNROLL for (size_t p = 0; p < PARTS; p++) {
            size_t at = k + p * LANES;
            Reals values[FLOAT_BATCH];
            UNROLL for (size_t r = 0; r < rows; r++)
                values[r] = load_reals(x + r * panel->activation_stride + at * sizeof(float));
            UNROLL for (size_t i = 0; i < FLOAT_OUTPUTS; i++) {
                const uint8_t *from = tile->rows[i] + at * float_bytes(type);
                if (stream && p == 0) prefetch(from, FLOAT_OUTPUTS * panel->row_bytes);
                Reals weights = load_weights(type, from);
                UNROLL for (size_t r = 0; r < rows; r++)
                    sums[r][i][p] =
                        fused ? multiply_add(weights, values[r], sums[r][i][p])
                              : add_reals(sums[r][i][p], multiply_reals(weights, values[r]));
            }
        }
    }
    UNROLL for (size_t r = 0; r < rows; r++)
        UNROLL for (size_t i = 0; i < FLOAT_OUTPUTS; i++)
            store_output(panel, row + r, tile->first + i, sum_parts(sums[r][i]));
}

INLINE FloatTile float_tile(const Panel *panel, size_t first) {
    FloatTile tile = {.first = first};
    for (size_t i = 0; i < FLOAT_OUTPUTS; i++)
        tile.rows[i] = panel->data + min_size(first + i, panel->outputs - 1) * panel->row_bytes;
    return tile;
}

/* A few rows wait for memory, so they read the weights where they lie and gain nothing by FMA. */
INLINE void multiply_stored_floats(FloatType type, const Panel *panel) {
    for (size_t first = 0; first < panel->outputs; first += FLOAT_OUTPUTS) {
        FloatTile tile = float_tile(panel, first);
        for (size_t row = 0; row < panel->batch; row++)
            multiply_float_tile(type, false, true, 1, panel, &tile, row);
    }
}

INLINE void widen_any(FloatType type, const uint8_t *from, size_t count, uint8_t *floats) {
    if (type == F32) memcpy(floats, from, count * sizeof(float));
    else widen(type, from, count, floats);
}

INLINE void multiply_widened_floats(bool fused, const Panel *panel) {
    size_t inputs = panel->matrix->inputs, stride = panel->activation_stride;
    for (size_t first = 0; first < panel->outputs; first += FLOAT_OUTPUTS) {
        FloatTile tile = float_tile(panel, first);
        for (size_t i = 0; i < FLOAT_OUTPUTS; i++) {
            uint8_t *wide = panel->scratch + i * stride;
            widen_any(panel->matrix->float_type, tile.rows[i], inputs, wide);
            memset(wide + inputs * sizeof(float), 0, SUM_LANES * sizeof(float));
            tile.rows[i] = wide;
        }
        size_t row = 0;
        for (; row + FLOAT_BATCH <= panel->batch; row += FLOAT_BATCH)
            multiply_float_tile(F32, fused, false, FLOAT_BATCH, panel, &tile, row);
        for (; FLOAT_BATCH > 1 && row < panel->batch; row++)
            multiply_float_tile(F32, fused, false, 1, panel, &tile, row);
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
        widen_any(type, column, count, (uint8_t *)weights);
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
    } else if (panel->batch >= WIDEN_BATCH || matrix->inputs % SUM_LANES) {
        if (HAS_FMA && matrix->fused) multiply_widened_floats(true, panel);
        else multiply_widened_floats(false, panel);
    } else if (matrix->float_type == F32) {
        multiply_stored_floats(F32, panel);
    } else if (matrix->float_type == F16) {
        multiply_stored_floats(F16, panel);
    } else {
        multiply_stored_floats(BF16, panel);
    }
}
