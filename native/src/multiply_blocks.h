/* The q8_0 and q4_0 product, for any ISA that defines the vector operations which ssse3.c lists.
 *
 * A tile is LANES rows of weights, and a vector holds one run of each:
 *
 *     | row 0: k..k+3 | row 1: k..k+3 | ...  times  | x: k..k+3 | x: k..k+3 | ...
 *
 * So each lane sums one output, and nothing is added across lanes. */

#include "fetch.h"

/* Rows that fit in registers beside one tile. */
#define ONE_TILE_BATCH (BLOCK_BATCH * BLOCK_TILES)

/* A single row waits for memory, which some cores read faster at several places at once. */
#ifndef ROW_STREAMS
#define ROW_STREAMS 1
#endif
#define MAX_TILES (ROW_STREAMS > BLOCK_TILES ? ROW_STREAMS : BLOCK_TILES)

INLINE void store_lanes(const Panel *panel, size_t row, size_t first, Reals values) {
    if (first + LANES <= panel->outputs) {
        if (panel->bias)
            values = add_reals(values, load_reals(panel->bias + first * sizeof(float)));
        store_reals(panel->out + row * panel->out_stride + first * sizeof(float), one_nan(values));
        return;
    }
    float lanes[LANES];
    store_reals((uint8_t *)lanes, values);
    for (size_t i = 0; i < LANES; i++) store_output(panel, row, first + i, lanes[i]);
}

INLINE Ints splat_run(const ActivationBlock *x, size_t run) {
    return splat_int((int32_t)load_u32(x->values + run * BLOCK_RUN));
}

typedef Ints BlockSums[ONE_TILE_BATCH][MAX_TILES];

INLINE void sum_q8_0(size_t rows, size_t tiles, const uint8_t *const *data,
                     const ActivationBlock *const *x, BlockSums sums) {
    UNROLL for (size_t r = 0; r < rows; r++)
        UNROLL for (size_t t = 0; t < tiles; t++)
            sums[r][t] = splat_int(UNSIGNED_WEIGHTS ? x[r]->by.offset : 0);
    UNROLL for (size_t run = 0; run < BLOCK / BLOCK_RUN; run++) {
        Int8Weights weights[MAX_TILES];
        UNROLL for (size_t t = 0; t < tiles; t++)
            weights[t] = prepare_int8(load_ints(data[t] + run * VECTOR_BYTES));
        UNROLL for (size_t r = 0; r < rows; r++) {
            Ints values = splat_run(x[r], run);
            UNROLL for (size_t t = 0; t < tiles; t++)
                sums[r][t] = dot_int8(sums[r][t], weights[t], values);
        }
    }
}

/* Byte i of a block holds weight i in its low nibble and weight i + 16 in its high one. */
INLINE void sum_q4_0(size_t rows, size_t tiles, const uint8_t *const *data,
                     const ActivationBlock *const *x, BlockSums sums) {
    const size_t runs = BLOCK / 2 / BLOCK_RUN;
    UNROLL for (size_t r = 0; r < rows; r++)
        UNROLL for (size_t t = 0; t < tiles; t++) sums[r][t] = begin_nibbles(x[r]->by.offset);
    UNROLL for (size_t step = 0; step < 2 * runs; step++) {
        size_t run = step / 2, high = step % 2;
        Ints nibbles[MAX_TILES];
        UNROLL for (size_t t = 0; t < tiles; t++) {
            Ints bytes = load_ints(data[t] + run * VECTOR_BYTES);
            nibbles[t] = high ? high_nibbles(bytes) : low_nibbles(bytes);
        }
        UNROLL for (size_t r = 0; r < rows; r++) {
            Ints values = splat_run(x[r], run + high * runs);
            UNROLL for (size_t t = 0; t < tiles; t++)
                sums[r][t] = dot_nibbles(sums[r][t], nibbles[t], values);
        }
    }
    UNROLL for (size_t r = 0; r < rows; r++)
        UNROLL for (size_t t = 0; t < tiles; t++)
            sums[r][t] = end_nibbles(sums[r][t], x[r]->by.offset);
}

/* `rows` of activations from `row`, by `tiles` of weights that start `apart` outputs from each
 * other at output `first`, all in registers. `fetchers` follow the data and the scales of a batch,
 * and are NULL for a single row. */
INLINE void multiply_block_tiles(WeightType type, size_t rows, size_t tiles, const Panel *panel,
                                 size_t row, size_t first, size_t apart, Fetcher *fetchers) {
    const size_t step = LANES * block_bytes(type);
    const size_t ahead = tiles > 1 ? SHARED_STREAM_AHEAD : STREAM_AHEAD;
    const uint8_t *data[MAX_TILES], *scales[MAX_TILES];
    const ActivationBlock *x[ONE_TILE_BATCH];
    Reals totals[ONE_TILE_BATCH][MAX_TILES];
    UNROLL for (size_t t = 0; t < tiles; t++) {
        data[t] = panel->data + (first + t * apart) * panel->row_bytes;
        scales[t] = panel->scales + (first + t * apart) * panel->scale_row_bytes;
    }
    UNROLL for (size_t r = 0; r < rows; r++) {
        x[r] = (const ActivationBlock *)(panel->activations + (row + r) * panel->activation_stride);
        UNROLL for (size_t t = 0; t < tiles; t++) totals[r][t] = splat_real(0);
    }
    for (size_t left = panel->scale_row_bytes / SCALE_BYTES; left; left--) {
        BlockSums sums;
        if (type == Q8_0) sum_q8_0(rows, tiles, data, x, sums);
        else sum_q4_0(rows, tiles, data, x, sums);
        UNROLL for (size_t t = 0; t < tiles; t++) {
            Reals weight_scales = load_halves(scales[t]);
            UNROLL for (size_t r = 0; r < rows; r++) {
                Reals scale = multiply_reals(weight_scales, splat_real(x[r]->by.scale));
                totals[r][t] = add_reals(totals[r][t], multiply_reals(to_reals(sums[r][t]), scale));
            }
            if (!fetchers) {
                fetch_stream(data[t], step, ahead);
                fetch_stream(scales[t], LANES * SCALE_BYTES, ahead);
            }
            data[t] += step;
            scales[t] += LANES * SCALE_BYTES;
        }
        UNROLL for (size_t r = 0; r < rows; r++) x[r]++;
        if (fetchers) {
            fetch_step(&fetchers[0]);
            fetch_step(&fetchers[1]);
        }
    }
    UNROLL for (size_t r = 0; r < rows; r++)
        UNROLL for (size_t t = 0; t < tiles; t++)
            store_lanes(panel, row + r, first + t * apart, totals[r][t]);
}

INLINE void multiply_block_batch(WeightType type, size_t rows, size_t tiles, const Panel *panel,
                                 size_t first) {
    size_t row = 0, passes = divide_up(panel->batch, rows), height = tiles * LANES;
    Fetcher fetchers[] = {
        fetch_following(panel->data + first * panel->row_bytes, height, panel->row_bytes,
                        block_bytes(type), passes),
        fetch_following(panel->scales + first * panel->scale_row_bytes, height,
                        panel->scale_row_bytes, SCALE_BYTES, passes),
    };
    for (; row + rows <= panel->batch; row += rows)
        multiply_block_tiles(type, rows, tiles, panel, row, first, LANES, fetchers);
    for (; rows > 4 && row + 4 <= panel->batch; row += 4)
        multiply_block_tiles(type, 4, tiles, panel, row, first, LANES, fetchers);
    for (; rows > 2 && row + 2 <= panel->batch; row += 2)
        multiply_block_tiles(type, 2, tiles, panel, row, first, LANES, fetchers);
    if (row < panel->batch)
        multiply_block_tiles(type, 1, tiles, panel, row, first, LANES, fetchers);
}

INLINE void multiply_blocks(WeightType type, const Panel *panel) {
    size_t first = 0;
    if (panel->batch == 1) {
#if ROW_STREAMS > 1
        size_t apart = panel->outputs / (ROW_STREAMS * LANES) * LANES;
        for (; first < apart; first += LANES)
            multiply_block_tiles(type, 1, ROW_STREAMS, panel, 0, first, apart, NULL);
        first *= ROW_STREAMS;
#endif
        for (; first < panel->outputs; first += LANES)
            multiply_block_tiles(type, 1, 1, panel, 0, first, LANES, NULL);
        return;
    }
#ifdef SMALL_BATCH_IN_ONE_PASS
    if (type == Q8_0 && panel->batch <= ONE_TILE_BATCH) {
        for (; first < panel->outputs; first += LANES)
            multiply_block_batch(type, ONE_TILE_BATCH, 1, panel, first);
        return;
    }
#endif
    for (; first + BLOCK_TILES * LANES <= round_up(panel->outputs, ROW_GROUP);
         first += BLOCK_TILES * LANES)
        multiply_block_batch(type, BLOCK_BATCH, BLOCK_TILES, panel, first);
    if (BLOCK_TILES * LANES > ROW_GROUP && first < panel->outputs)
        multiply_block_batch(type, BLOCK_BATCH, ROW_GROUP / LANES, panel, first);
}

static void multiply_q8_0(const Panel *panel) { multiply_blocks(Q8_0, panel); }
static void multiply_q4_0(const Panel *panel) { multiply_blocks(Q4_0, panel); }
