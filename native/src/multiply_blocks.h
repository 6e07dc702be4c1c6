/* The product of every block type, for any ISA that defines the vector operations which ssse3.c
 * lists.
 *
 * A tile is LANES rows of weights, and a vector holds one run of each:
 *
 *     | row 0: k..k+3 | row 1: k..k+3 | ...  times  | x: k..k+3 | x: k..k+3 | ...
 *
 * So each lane sums one output, and nothing is added across lanes. */

#include "fetch.h"
#include "unpack_blocks.h"

/* Rows of activations that share one unpacking. Their totals and current blocks stay in L1. */
#define PASS_ROWS 64

/* A single row waits for memory, which some cores read faster at several places at once. */
#ifndef ROW_STREAMS
#define ROW_STREAMS 1
#endif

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

/* Add BLOCK inputs' terms to the totals of `rows` of activations, `stride` bytes apart, by `tiles`
 * of weights. */
INLINE void add_terms(const Form *form, size_t rows, size_t tiles, const Unpacked *weights,
                      const uint8_t *activations, size_t stride, Reals *totals) {
    const size_t runs = form->group / BLOCK_RUN;
    const ActivationBlock *x[BLOCK_BATCH];
    UNROLL for (size_t r = 0; r < rows; r++)
        x[r] = (const ActivationBlock *)(activations + r * stride);
    UNROLL for (size_t g = 0; g < BLOCK / form->group; g++) {
        Ints sums[BLOCK_BATCH][BLOCK_TILES];
        UNROLL for (size_t r = 0; r < rows; r++)
            UNROLL for (size_t t = 0; t < tiles; t++)
                sums[r][t] = splat_int(zero_of(form) ? x[r]->starts[g] : 0);
        UNROLL for (size_t i = 0; i < runs; i++) {
            size_t run = g * runs + i;
            UNROLL for (size_t r = 0; r < rows; r++) {
                Ints values = splat_run(x[r], run);
                UNROLL for (size_t t = 0; t < tiles; t++) {
                    Ints w = weights[t].values[run];
                    sums[r][t] = form->wide ? dot_int8(sums[r][t], prepare_int8(w), values)
                                            : dot_narrow(sums[r][t], w, values);
                }
            }
        }
        UNROLL for (size_t r = 0; r < rows; r++) {
            UNROLL for (size_t t = 0; t < tiles; t++) {
                Reals sum = to_reals(form->wide ? sums[r][t] : end_narrow(sums[r][t]));
                Reals scale = multiply_reals(weights[t].scales[g], splat_real(x[r]->scale));
                Reals total = add_reals(totals[r * tiles + t], multiply_reals(sum, scale));
                if (has_offsets(form))
                    total = multiply_add(weights[t].offsets[g], splat_real(x[r]->sums[g]), total);
                totals[r * tiles + t] = total;
            }
        }
    }
}

/* Where one tile's blocks lie. */
typedef struct {
    const uint8_t *data, *scales;
} Tile;

INLINE Tile tile_at(const Panel *panel, size_t first) {
    return (Tile){panel->data + first * panel->row_bytes,
                  panel->scales + first * panel->scale_row_bytes};
}

INLINE Tile block_of(const Form *form, Tile tile, size_t block) {
    return (Tile){tile.data + block * form->bytes * LANES,
                  tile.scales + (form->scale_plane ? block * SCALE_BYTES * LANES : 0)};
}

/* One row of activations by `count` tiles, `apart` outputs from each other from output `first`. */
INLINE void multiply_streams(const Form *form, const Panel *panel, size_t first, size_t count,
                             size_t apart) {
    const size_t ahead = count > 1 ? SHARED_STREAM_AHEAD : STREAM_AHEAD;
    const size_t parts = form->weights / BLOCK, blocks = panel->matrix->inputs / form->weights;
    Tile tiles[ROW_STREAMS];
    Reals totals[ROW_STREAMS];
    for (size_t t = 0; t < count; t++) {
        tiles[t] = tile_at(panel, first + t * apart);
        totals[t] = splat_real(0);
    }
    for (size_t block = 0; block < blocks; block++) {
        const uint8_t *x = panel->activations + block * parts * sizeof(ActivationBlock);
        NO_UNROLL for (size_t t = 0; t < count; t++) {
            Tile at = block_of(form, tiles[t], block);
            BlockScales by = read_block_scales(form, at.data, at.scales);
            Reals total = totals[t];
            if (form->scale_plane) fetch_stream(at.scales, LANES * SCALE_BYTES, ahead);
            UNROLL for (unsigned part = 0; part < parts; part++) {
                size_t share = divide_up(form->bytes * LANES, parts);
                fetch_stream(at.data, share, (parts > 1 ? form->bytes * LANES : 0) + ahead + part * share);
                Unpacked weights;
                unpack(form, at.data, by, part * BLOCK, &weights);
                add_terms(form, 1, 1, &weights, x + part * sizeof(ActivationBlock), 0, &total);
            }
            totals[t] = total;
        }
    }
    for (size_t t = 0; t < count; t++) store_lanes(panel, 0, first + t * apart, totals[t]);
}

INLINE void multiply_one_row(const Form *form, const Panel *panel) {
    size_t apart = panel->outputs / (ROW_STREAMS * LANES) * LANES;
    for (size_t first = 0; first < panel->outputs;) {
        multiply_streams(form, panel, first, first < apart ? ROW_STREAMS : 1, apart);
        first += LANES;
        if (first == apart) first *= ROW_STREAMS;
    }
}

/* `rows` of activations from `row`, by BLOCK_TILES tiles from output `first`. Each BLOCK of weights
 * is unpacked once and meets all the rows. `fetchers` follow the data and the plane of scales. */
INLINE void multiply_pass(const Form *form, const Panel *panel, size_t row, size_t rows,
                          size_t first, Fetcher *fetchers) {
    const size_t stride = panel->activation_stride, parts = form->weights / BLOCK;
    Tile tiles[BLOCK_TILES];
    Reals totals[PASS_ROWS * BLOCK_TILES];
    /* A tile that lies beyond the panel repeats the first, and is not stored. */
    UNROLL for (size_t t = 0; t < BLOCK_TILES; t++)
        tiles[t] = tile_at(panel, first + t * LANES < panel->outputs ? first + t * LANES : first);
    for (size_t i = 0; i < rows * BLOCK_TILES; i++) totals[i] = splat_real(0);

    for (size_t step = 0, steps = panel->matrix->inputs / BLOCK; step < steps; step++) {
        Unpacked weights[BLOCK_TILES];
        UNROLL for (size_t t = 0; t < BLOCK_TILES; t++) {
            Tile at = block_of(form, tiles[t], step / parts);
            unpack(form, at.data, read_block_scales(form, at.data, at.scales),
                   (unsigned)(step % parts) * BLOCK, &weights[t]);
        }
        fetch_step(&fetchers[0]);
        if (form->scale_plane) fetch_step(&fetchers[1]);
        const uint8_t *x = panel->activations + row * stride + step * sizeof(ActivationBlock);
        size_t r = 0;
        NO_UNROLL for (; r + BLOCK_BATCH <= rows; r += BLOCK_BATCH, x += BLOCK_BATCH * stride) {
            UNROLL for (size_t i = 0; i < BLOCK_BATCH; i++) prefetch(x, i * stride + 2 * CACHE_LINE);
            add_terms(form, BLOCK_BATCH, BLOCK_TILES, weights, x, stride, totals + r * BLOCK_TILES);
        }
        NO_UNROLL for (; BLOCK_BATCH > 1 && r < rows; r++, x += stride)
            add_terms(form, 1, BLOCK_TILES, weights, x, stride, totals + r * BLOCK_TILES);
    }
    for (size_t r = 0; r < rows; r++)
        for (size_t t = 0; t < BLOCK_TILES; t++)
            store_lanes(panel, row + r, first + t * LANES, totals[r * BLOCK_TILES + t]);
}

INLINE void multiply_batch(const Form *form, const Panel *panel) {
    const size_t height = BLOCK_TILES * LANES, passes = divide_up(panel->batch, PASS_ROWS);
    const size_t pass_rows = round_up(divide_up(panel->batch, passes), BLOCK_BATCH);
    for (size_t first = 0; first < panel->outputs; first += height) {
        Tile tile = tile_at(panel, first);
        Fetcher fetchers[] = {
            fetch_following(tile.data, height, panel->row_bytes,
                            divide_up(form->bytes, form->weights / BLOCK), passes),
            fetch_following(tile.scales, height, panel->scale_row_bytes, SCALE_BYTES, passes),
        };
        for (size_t row = 0; row < panel->batch; row += pass_rows)
            multiply_pass(form, panel, row, min_size(pass_rows, panel->batch - row), first,
                          fetchers);
    }
}

#define DEFINE_PRODUCT(name, ...)                                                                  \
    static void multiply_##name(const Panel *panel) {                                              \
        if (panel->batch == 1) multiply_one_row(&forms[FORM_##name], panel);                       \
        else multiply_batch(&forms[FORM_##name], panel);                                           \
    }
EACH_FORM(DEFINE_PRODUCT)

static void multiply_blocks(const Panel *panel) {
#define PRODUCT_ENTRY(name, ...) multiply_##name,
    static void (*const products[FORMS])(const Panel *) = {EACH_FORM(PRODUCT_ENTRY)};
    products[panel->matrix->form](panel);
}
