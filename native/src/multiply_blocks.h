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

/* A group's sum starts so, takes a run at a time, and is then added to a total. */
INLINE Ints begin_sum(const Form *form, const ActivationBlock *x, size_t group) {
    return splat_int(zero_of(form) ? x->starts[group] : 0);
}

INLINE Ints add_run(const Form *form, Ints sum, Ints weights, Ints x) {
    return form->wide ? dot_int8(sum, prepare_int8(weights), x) : dot_narrow(sum, weights, x);
}

INLINE Scales scales_of(const ActivationBlock *x, size_t group) {
    return (Scales){splat_real(x->scale), splat_real(x->sums[group])};
}

INLINE Reals add_sum(const Form *form, Reals total, Ints sum, const Scales *weights, Scales x) {
    Reals scale = multiply_reals(weights->scale, x.scale);
    total = add_reals(total, multiply_reals(to_reals(form->wide ? sum : end_narrow(sum)), scale));
    return has_offsets(form) ? multiply_add(weights->offset, x.offset, total) : total;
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

/* One row of activations: each weight is unpacked in registers and used at once. */

INLINE size_t scales_ahead(const Form *form) { return STREAM_AHEAD * SCALE_BYTES / form->bytes; }

INLINE Reals add_block(const Form *form, Reals total, Tile at, const ActivationBlock *x) {
    const unsigned groups = form->weights / form->group, bytes = form->bytes * LANES;
    Scales by = read_block_scales(form, at.data, at.scales);
    if (form->scale_plane) prefetch(at.scales, scales_ahead(form));
    UNROLL for (unsigned group = 0; group < groups; group++) {
        const unsigned first = group * form->group, within = first % BLOCK / form->group;
        /* A block's bytes are not read in order, so the distance counts from its end. */
        fetch_stream(at.data + bytes, group * bytes / groups, (group + 1) * bytes / groups);
        Ints sum = begin_sum(form, &x[first / BLOCK], within);
        UNROLL for (unsigned k = first; k < first + form->group; k += BLOCK_RUN)
            sum = add_run(form, sum, read_values(form, at.data, k),
                          splat_run(&x[k / BLOCK], k % BLOCK / BLOCK_RUN));
        Scales own = read_group_scales(form, at.data, by, group);
        total = settled(add_sum(form, total, sum, &own, scales_of(&x[first / BLOCK], within)));
    }
    return total;
}

INLINE void multiply_one_row(const Form *form, const Panel *panel) {
    const ActivationBlock *x = (const ActivationBlock *)panel->activations;
    const size_t blocks = panel->matrix->inputs / form->weights, step = form->weights / BLOCK;
    fetch_bytes(panel->data, STREAM_AHEAD + form->bytes * LANES);
    if (form->scale_plane) fetch_bytes(panel->scales, scales_ahead(form));
    for (size_t first = 0; first < panel->outputs; first += LANES) {
        Tile tile = tile_at(panel, first);
        Reals total = splat_real(0);
        NO_UNROLL for (size_t b = 0; b < blocks; b++)
            total = add_block(form, total, block_of(form, tile, b), x + b * step);
        store_lanes(panel, 0, first, total);
    }
}

/* A batch: some weights are unpacked into L1, where they meet many rows. */

#define STRIP_BLOCKS (SUPER_BLOCK / BLOCK)
#define PASS_ROWS 128 /* of activations, that share one unpacking */

/* Up to SUPER_BLOCK inputs of one tile, unpacked. */
typedef struct {
    Ints room[STRIP_BLOCKS * RUNS];
    Scales scales[STRIP_BLOCKS * MAX_GROUPS];
    const uint8_t *values; /* `room`, or q8_0's own bytes */
} Strip;

INLINE void unpack_strip(const Form *form, Tile tile, size_t first, size_t inputs, Strip *strip) {
    const unsigned groups = form->weights / form->group;
    tile = block_of(form, tile, first / form->weights);
    strip->values = form->low.bits == 8 ? tile.data : (const uint8_t *)strip->room;
    const size_t blocks = groups > 1 ? 1 : inputs / BLOCK;
    NO_UNROLL for (size_t b = 0; b < blocks; b++) {
        Tile at = block_of(form, tile, b);
        Scales by = read_block_scales(form, at.data, at.scales);
        UNROLL for (unsigned group = 0; group < groups; group++) {
            Scales own = read_group_scales(form, at.data, by, group);
            strip->scales[b + group].scale = own.scale;
            if (has_offsets(form)) strip->scales[b + group].offset = own.offset;
            if (form->low.bits == 8) continue;
            UNROLL for (unsigned k = 0; k < form->group; k += BLOCK_RUN) {
                unsigned weight = group * form->group + k;
                strip->room[b * RUNS + weight / BLOCK_RUN] = read_values(form, at.data, weight);
            }
        }
    }
}

/* Some rows of activations on their way along BLOCK_TILES tiles. */
typedef struct {
    Strip strips[BLOCK_TILES];
    Reals totals[PASS_ROWS][BLOCK_TILES];
    const uint8_t *activations; /* where the strips start, in the first row */
    size_t stride, rows, blocks;
    Fetcher fetcher; /* of the next tiles */
} Pass;

/* `rows` of the pass from `row`, which fit in registers. */
INLINE void multiply_strip_rows(const Form *form, size_t rows, Pass *pass, size_t row) {
    const size_t runs = form->group / BLOCK_RUN, groups = BLOCK / form->group;
    const ActivationBlock *x[BLOCK_BATCH];
    const uint8_t *values[BLOCK_TILES];
    Reals(*totals)[BLOCK_TILES] = &pass->totals[row];
    Fetcher fetcher = pass->fetcher;
    UNROLL for (size_t r = 0; r < rows; r++)
        x[r] = (const ActivationBlock *)(pass->activations + (row + r) * pass->stride);
    UNROLL for (size_t t = 0; t < BLOCK_TILES; t++) values[t] = pass->strips[t].values;

    NO_UNROLL for (size_t block = 0, blocks = pass->blocks; block < blocks; block++) {
        fetch_step(&fetcher);
        UNROLL for (size_t g = 0; g < groups; g++) {
            Ints sums[BLOCK_BATCH][BLOCK_TILES];
            UNROLL for (size_t r = 0; r < rows; r++)
                UNROLL for (size_t t = 0; t < BLOCK_TILES; t++)
                    sums[r][t] = begin_sum(form, x[r], g);
            UNROLL for (size_t i = 0; i < runs; i++) {
                Ints weights[BLOCK_TILES];
                UNROLL for (size_t t = 0; t < BLOCK_TILES; t++)
                    weights[t] = settled(load_ints(values[t] + (g * runs + i) * VECTOR_BYTES));
                UNROLL for (size_t r = 0; r < rows; r++) {
                    Ints run = splat_run(x[r], g * runs + i);
                    UNROLL for (size_t t = 0; t < BLOCK_TILES; t++)
                        sums[r][t] = add_run(form, sums[r][t], weights[t], run);
                }
            }
            UNROLL for (size_t r = 0; r < rows; r++) {
                Scales by = scales_of(x[r], g);
                UNROLL for (size_t t = 0; t < BLOCK_TILES; t++)
                    totals[r][t] = add_sum(form, totals[r][t], sums[r][t],
                                           &pass->strips[t].scales[block * groups + g], by);
            }
        }
        UNROLL for (size_t t = 0; t < BLOCK_TILES; t++) values[t] += RUNS * VECTOR_BYTES;
        UNROLL for (size_t r = 0; r < rows; r++) x[r]++;
    }
    pass->fetcher = fetcher;
}

INLINE void multiply_strips(const Form *form, Pass *pass) {
    size_t row = 0;
    for (; row + BLOCK_BATCH <= pass->rows; row += BLOCK_BATCH)
        multiply_strip_rows(form, BLOCK_BATCH, pass, row);
    for (; BLOCK_BATCH > 3 && row + BLOCK_BATCH / 2 <= pass->rows; row += BLOCK_BATCH / 2)
        multiply_strip_rows(form, BLOCK_BATCH / 2, pass, row);
    for (; row < pass->rows; row++) multiply_strip_rows(form, 1, pass, row);
}

/* Once unpacked, every type is multiplied like one of these. */
#define EACH_SHAPE(X) X(q8_0) X(q4_0) X(q4_1) X(q5_1) X(q2_K) X(q6_K)
#define DEFINE_SHAPE(name)                                                                         \
    static void multiply_like_##name(Pass *pass) { multiply_strips(&forms[FORM_##name], pass); }
EACH_SHAPE(DEFINE_SHAPE)

typedef void (*MultiplyStrips)(Pass *);
typedef void (*UnpackStrip)(Tile, size_t first, size_t inputs, Strip *);

INLINE MultiplyStrips strip_kernel(const Form *form) {
    if (form->wide) return multiply_like_q8_0;
    if (form->group < BLOCK) return has_offsets(form) ? multiply_like_q2_K : multiply_like_q6_K;
    if (!has_offsets(form)) return multiply_like_q4_0;
    return form->zero ? multiply_like_q5_1 : multiply_like_q4_1;
}

static void multiply_batch(const Panel *panel, UnpackStrip unpack, MultiplyStrips multiply) {
    const Form *form = &forms[panel->matrix->form];
    const size_t inputs = panel->matrix->inputs, height = BLOCK_TILES * LANES;
    const size_t passes = divide_up(panel->batch, PASS_ROWS);
    const size_t pass_rows = round_up(divide_up(panel->batch, passes), BLOCK_BATCH);
    Pass pass;
    pass.stride = panel->activation_stride;
    for (size_t first = 0; first < panel->outputs; first += height) {
        /* A tile that lies beyond the panel repeats the first, and is not stored. */
        Tile tiles[BLOCK_TILES];
        for (size_t t = 0, output = first; t < BLOCK_TILES; t++, output += LANES)
            tiles[t] = tile_at(panel, output < panel->outputs ? output : first);
        pass.fetcher = fetch_following(tiles[0].data, height, panel->row_bytes,
                                       divide_up(form->bytes * BLOCK, form->weights),
                                       divide_up(panel->batch, BLOCK_BATCH));
        Fetcher scales = fetch_following(tiles[0].scales, height, panel->scale_row_bytes,
                                         STRIP_BLOCKS * SCALE_BYTES, passes);
        for (size_t row = 0; row < panel->batch; row += pass_rows) {
            pass.rows = min_size(pass_rows, panel->batch - row);
            memset(pass.totals, 0, pass.rows * sizeof pass.totals[0]);
            for (size_t k = 0; k < inputs; k += SUPER_BLOCK) {
                size_t count = min_size(SUPER_BLOCK, inputs - k);
                for (size_t t = 0; t < BLOCK_TILES; t++)
                    unpack(tiles[t], k, count, &pass.strips[t]);
                if (form->scale_plane) fetch_step(&scales);
                pass.blocks = count / BLOCK;
                pass.activations =
                    panel->activations + row * pass.stride + k / BLOCK * sizeof(ActivationBlock);
                multiply(&pass);
            }
            for (size_t r = 0; r < pass.rows; r++)
                for (size_t t = 0; t < BLOCK_TILES; t++)
                    store_lanes(panel, row + r, first + t * LANES, pass.totals[r][t]);
        }
    }
}

#define DEFINE_PRODUCT(name, ...)                                                                  \
    static void unpack_##name(Tile tile, size_t first, size_t inputs, Strip *strip) {              \
        unpack_strip(&forms[FORM_##name], tile, first, inputs, strip);                             \
    }                                                                                              \
    static void multiply_##name(const Panel *panel) {                                              \
        if (panel->batch == 1) multiply_one_row(&forms[FORM_##name], panel);                       \
        else multiply_batch(panel, unpack_##name, strip_kernel(&forms[FORM_##name]));              \
    }
EACH_FORM(DEFINE_PRODUCT)

static void multiply_blocks(const Panel *panel) {
#define PRODUCT_ENTRY(name, ...) multiply_##name,
    static void (*const products[FORMS])(const Panel *) = {EACH_FORM(PRODUCT_ENTRY)};
    products[panel->matrix->form](panel);
}
