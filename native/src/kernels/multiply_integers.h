/* The intgemm types' product, for any ISA that defines the vector operations which ssse3.c lists.
 *
 * A tile is 8 rows of weights, and a vector holds one run of one row:
 *
 *     | row 0: k..k+VECTOR_BYTES | row 1: the same | ... | row 7 | row 0: the next run | ...
 *
 * So each output has a vector of partial sums, which are added up at the end of the row. */

#include "prefetch.h"

_Static_assert(INT8_BATCH <= 3, "multiply_integers handles at most two rows left over");

#define HALF_TILE (INTGEMM_ROWS / 2) /* outputs whose sums are finished together */

/* An int16 sum needs 48 bits. The sum of the terms' high halves fits in 32; so does that of their
 * low halves, unsigned, since a row has at most 2^16 terms. The kernel keeps the former and the
 * wrapping sum of the whole terms, and the latter is their difference. */
INLINE int64_t join_halves(int32_t wrapped, int32_t highs) {
    return (int64_t)highs * 65536 + ((uint32_t)wrapped - ((uint32_t)highs << 16));
}

INLINE void store_half_tile(WeightType type, const Panel *panel, size_t row, size_t first,
                            const Ints *sums, const Ints *highs) {
    ActivationScale by = *row_scale(panel, row);
    float scale = panel->weight_scale * by.scale, values[HALF_TILE];
    int32_t totals[HALF_TILE], high_totals[HALF_TILE];
    sum_four(sums, totals);
    if (type == I16) sum_four(highs, high_totals);
    uint32_t offset = UNSIGNED_WEIGHTS ? (uint32_t)by.offset : 0;
    NO_UNROLL for (size_t i = 0; i < HALF_TILE; i++)
        values[i] = scale * (type == I8 ? (float)(int32_t)((uint32_t)totals[i] + offset)
                                        : (float)join_halves(totals[i], high_totals[i]));
    store_outputs(panel, row, first, values, HALF_TILE);
}

/* `rows` of activations from `row`, by a tile or half of one from output `first`. `prefetcher` is
 * NULL where the weights are read once, in order. */
INLINE void multiply_tile(WeightType type, size_t rows, size_t outputs, const Panel *panel,
                          size_t row, size_t first, Prefetcher *prefetcher) {
    size_t within = first % INTGEMM_ROWS;
    const uint8_t *data = panel->data + (first - within) * panel->row_bytes + within * VECTOR_BYTES;
    const uint8_t *x = panel->activations + row * panel->activation_stride;
    Ints sums[INT8_BATCH][INTGEMM_ROWS], highs[INT8_BATCH][INTGEMM_ROWS];
    UNROLL for (size_t r = 0; r < rows; r++)
        UNROLL for (size_t i = 0; i < outputs; i++) sums[r][i] = highs[r][i] = splat_int(0);

    const uint8_t *end = x + panel->row_bytes;
    do {
        if (prefetcher) prefetch_step(prefetcher);
        else prefetch_stream(data, 0, INTGEMM_ROWS * VECTOR_BYTES);
        Ints values[INT8_BATCH];
        UNROLL for (size_t r = 0; r < rows; r++)
            values[r] = load_ints(x + r * panel->activation_stride);
        UNROLL for (size_t i = 0; i < outputs; i++) {
            Ints weights = load_ints(data + i * VECTOR_BYTES);
            Int8Weights prepared = prepare_int8(weights);
            UNROLL for (size_t r = 0; r < rows; r++) {
                if (type == I8) {
                    sums[r][i] = dot_int8(sums[r][i], prepared, values[r]);
                } else {
                    Ints terms = dot_int16(weights, values[r]);
                    sums[r][i] = computed_now(add_ints(sums[r][i], terms));
                    highs[r][i] = computed_now(add_ints(highs[r][i], high_halves(terms)));
                }
            }
        }
        data += INTGEMM_ROWS * VECTOR_BYTES;
    } while ((x += VECTOR_BYTES) < end);
    /* Without this gcc keeps a second copy of every sum, and runs out of registers. */
    UNROLL for (size_t r = 0; r < rows; r++)
        UNROLL for (size_t i = 0; i < outputs; i++) sums[r][i] = computed_now(sums[r][i]);
    UNROLL for (size_t r = 0; r < rows; r++)
        UNROLL for (size_t i = 0; i < outputs; i += HALF_TILE)
            store_half_tile(type, panel, row + r, first + i, sums[r] + i, highs[r] + i);
}

INLINE void multiply_whole_tile(WeightType type, size_t rows, size_t outputs, const Panel *panel,
                                size_t row, size_t first, Prefetcher *prefetcher) {
    for (size_t part = 0; part < INTGEMM_ROWS; part += outputs)
        multiply_tile(type, rows, outputs, panel, row, first + part, prefetcher);
}

INLINE void multiply_integers(WeightType type, size_t rows, size_t outputs, const Panel *panel) {
    size_t passes = divide_up(panel->batch, rows) * (INTGEMM_ROWS / outputs);
    for (size_t first = 0; first < panel->outputs; first += INTGEMM_ROWS) {
        if (panel->batch == 1) {
            multiply_tile(type, 1, INTGEMM_ROWS, panel, 0, first, NULL);
            continue;
        }
        Prefetcher prefetcher =
            prefetch_next_rows(panel->data + first * panel->row_bytes, INTGEMM_ROWS,
                               panel->row_bytes, VECTOR_BYTES, passes);
        size_t row = 0;
        for (; row + rows <= panel->batch; row += rows)
            multiply_whole_tile(type, rows, outputs, panel, row, first, &prefetcher);
        if (rows > 2 && row + 2 == panel->batch)
            multiply_whole_tile(type, 2, outputs, panel, row, first, &prefetcher);
        else if (rows > 1 && row < panel->batch)
            multiply_whole_tile(type, 1, outputs, panel, row, first, &prefetcher);
    }
}
