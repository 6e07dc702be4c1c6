/* The product of every block type, for any ISA that defines the vector operations which ssse3.c
 * lists.
 *
 * A tile is LANES rows of weights, and a vector holds one run of each:
 *
 *     | row 0: k..k+3 | row 1: k..k+3 | ...  times  | x: k..k+3 | x: k..k+3 | ...
 *
 * So each lane sums one output, and nothing is added across lanes. */

#include "activations.h"
#include "prefetch.h"
#include "unpack_blocks.h"

INLINE void store_lanes(const Panel *panel, size_t row, size_t first, Reals values) {
    if (first + LANES <= panel->outputs) {
        if (panel->bias)
            values = add_reals(values, load_reals(panel->bias + first * sizeof(float)));
        store_reals(panel->out + row * panel->out_stride + first * sizeof(float),
                    canonical_nans(values));
        return;
    }
    float lanes[LANES];
    store_reals((uint8_t *)lanes, values);
    for (size_t i = 0; i < LANES; i++) store_output(panel, row, first + i, lanes[i]);
}

INLINE Ints splat_run(const ActivationBlock *x, size_t run) {
    return splat_int((int32_t)load_u32(x->values + run * BLOCK_RUN));
}

/* A group's integer sum is begun, grows by a run at a time, and is then added to a float total. */
INLINE Ints begin_sum(const BlockType *type, const ActivationBlock *x, size_t group) {
    return splat_int(kernel_excess(type) ? x->starts[group] : 0);
}

INLINE Ints add_run(const BlockType *type, Ints sum, Ints weights, Ints x) {
    if (type->codes.is_signed) return dot_int8(sum, prepare_int8(weights), x);
    return dot_small(sum, weights, x);
}

INLINE Scales scales_of(const ActivationBlock *x, size_t group) {
    return (Scales){splat_real(x->scale), splat_real(x->sums[group])};
}

INLINE Reals add_sum(const BlockType *type, Reals total, Ints sum, const Scales *weights,
                     Scales x) {
    Reals scale = multiply_reals(weights->scale, x.scale);
    if (!type->codes.is_signed) sum = finish_small(sum);
    total = add_reals(total, multiply_reals(to_reals(sum), scale));
    return has_offsets(type) ? multiply_add(weights->offset, x.offset, total) : total;
}

INLINE Tile tile_at(const Panel *panel, size_t first) {
    return (Tile){panel->data + first * panel->row_bytes,
                  panel->scales + first * panel->scale_row_bytes};
}

/* One row of activations: each weight is unpacked in registers and used at once. */

INLINE size_t scales_ahead(const BlockType *type) {
    return STREAM_AHEAD * SCALE_BYTES / tiled_bytes(type);
}

INLINE Reals add_block(const BlockType *type, Reals total, Tile at, const ActivationBlock *x) {
    const unsigned groups = type->weights / type->group, bytes = tiled_bytes(type) * LANES;
    Scales by = read_block_scales(type, at.data, at.scales);
    if (type->scale_plane) prefetch(at.scales, scales_ahead(type));
    UNROLL for (unsigned group = 0; group < groups; group++) {
        const unsigned first = group * type->group, within = first % BLOCK / type->group;
        /* A block's bytes are not read in order, so the distance counts from its end. */
        prefetch_stream(at.data + bytes, group * bytes / groups, (group + 1) * bytes / groups);
        Ints sum = begin_sum(type, &x[first / BLOCK], within);
        UNROLL for (unsigned k = first; k < first + type->group; k += BLOCK_RUN)
            sum = add_run(type, sum, read_levels(type, at.data, k),
                          splat_run(&x[k / BLOCK], k % BLOCK / BLOCK_RUN));
        Scales own = read_group_scales(type, at.data, by, group);
        total = computed_now(add_sum(type, total, sum, &own, scales_of(&x[first / BLOCK], within)));
    }
    return total;
}

INLINE void multiply_one_row(const BlockType *type, const Panel *panel) {
    const ActivationBlock *x = (const ActivationBlock *)panel->activations;
    const size_t blocks = panel->matrix->inputs / type->weights, step = type->weights / BLOCK;
    prefetch_bytes(panel->data, STREAM_AHEAD + tiled_bytes(type) * LANES);
    if (type->scale_plane) prefetch_bytes(panel->scales, scales_ahead(type));
    for (size_t first = 0; first < panel->outputs; first += LANES) {
        Tile tile = tile_at(panel, first);
        Reals total = splat_real(0);
        NO_UNROLL for (size_t b = 0; b < blocks; b++)
            total = add_block(type, total, block_of(type, tile, b), x + b * step);
        store_lanes(panel, 0, first, total);
    }
}

/* A batch: strips of weights are unpacked into L1, and each is multiplied by many rows. */

#define PASS_ROWS 128 /* of activations, that share one unpacking */

/* The state of multiplying up to PASS_ROWS of activations by BLOCK_TILES tiles, strip by strip. */
typedef struct {
    Strip strips[BLOCK_TILES];
    Reals totals[PASS_ROWS][BLOCK_TILES];
    const uint8_t *activations; /* where the strips start, in the first row */
    size_t stride, rows, blocks;
    Prefetcher prefetcher; /* of the next tiles */
} Pass;

/* Multiply `rows` of the pass, from `row`: as many as have room for their sums in registers. */
INLINE void multiply_strip_rows(const BlockType *type, size_t rows, Pass *pass, size_t row) {
    const size_t runs = type->group / BLOCK_RUN, groups = BLOCK / type->group;
    const ActivationBlock *x[BLOCK_BATCH];
    const uint8_t *values[BLOCK_TILES];
    Reals(*totals)[BLOCK_TILES] = &pass->totals[row];
    Prefetcher prefetcher = pass->prefetcher;
    UNROLL for (size_t r = 0; r < rows; r++)
        x[r] = (const ActivationBlock *)(pass->activations + (row + r) * pass->stride);
    UNROLL for (size_t t = 0; t < BLOCK_TILES; t++) values[t] = pass->strips[t].values;

    NO_UNROLL for (size_t block = 0, blocks = pass->blocks; block < blocks; block++) {
        prefetch_step(&prefetcher);
        UNROLL for (size_t g = 0; g < groups; g++) {
            Ints sums[BLOCK_BATCH][BLOCK_TILES];
            UNROLL for (size_t r = 0; r < rows; r++)
                UNROLL for (size_t t = 0; t < BLOCK_TILES; t++)
                    sums[r][t] = begin_sum(type, x[r], g);
            UNROLL for (size_t i = 0; i < runs; i++) {
                Ints weights[BLOCK_TILES];
                UNROLL for (size_t t = 0; t < BLOCK_TILES; t++)
                    weights[t] = computed_now(load_ints(values[t] + (g * runs + i) * VECTOR_BYTES));
                UNROLL for (size_t r = 0; r < rows; r++) {
                    Ints run = splat_run(x[r], g * runs + i);
                    UNROLL for (size_t t = 0; t < BLOCK_TILES; t++)
                        sums[r][t] = add_run(type, sums[r][t], weights[t], run);
                }
            }
            UNROLL for (size_t r = 0; r < rows; r++) {
                Scales by = scales_of(x[r], g);
                UNROLL for (size_t t = 0; t < BLOCK_TILES; t++)
                    totals[r][t] = add_sum(type, totals[r][t], sums[r][t],
                                           &pass->strips[t].scales[block * groups + g], by);
            }
        }
        UNROLL for (size_t t = 0; t < BLOCK_TILES; t++) values[t] += RUNS * VECTOR_BYTES;
        UNROLL for (size_t r = 0; r < rows; r++) x[r]++;
    }
    pass->prefetcher = prefetcher;
}

INLINE void multiply_strips(const BlockType *type, Pass *pass) {
    size_t row = 0;
    for (; row + BLOCK_BATCH <= pass->rows; row += BLOCK_BATCH)
        multiply_strip_rows(type, BLOCK_BATCH, pass, row);
    for (; BLOCK_BATCH > 3 && row + BLOCK_BATCH / 2 <= pass->rows; row += BLOCK_BATCH / 2)
        multiply_strip_rows(type, BLOCK_BATCH / 2, pass, row);
    for (; row < pass->rows; row++) multiply_strip_rows(type, 1, pass, row);
}

/* Once unpacked, types differ only in their group, their offsets, and whether their levels are
 * signed or have an excess. So every type is multiplied like one of these, and a type with another
 * combination needs an entry here and in strip_kernel. */
#define EACH_STRIP_KERNEL(X) X(q8_0) X(q4_0) X(q4_1) X(q5_1) X(q2_K) X(q6_K)
#define DEFINE_STRIP_KERNEL(name)                                                                  \
    static void multiply_like_##name(Pass *pass) { multiply_strips(BLOCK_TYPE(name), pass); }
EACH_STRIP_KERNEL(DEFINE_STRIP_KERNEL)

typedef void (*MultiplyStrips)(Pass *);

INLINE MultiplyStrips strip_kernel(const BlockType *type) {
    if (type->codes.is_signed) return multiply_like_q8_0;
    if (type->group < BLOCK) return has_offsets(type) ? multiply_like_q2_K : multiply_like_q6_K;
    if (!has_offsets(type)) return multiply_like_q4_0;
    return level_excess(type) ? multiply_like_q5_1 : multiply_like_q4_1;
}

static void multiply_batch(const Panel *panel, MultiplyStrips multiply) {
    const UnpackStrip unpack = COMMON_KERNELS.unpack[panel->matrix->block_type];
    const BlockType *type = &block_types[panel->matrix->block_type];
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
        pass.prefetcher = prefetch_next_rows(tiles[0].data, height, panel->row_bytes,
                                             divide_up(tiled_bytes(type) * BLOCK, type->weights),
                                             divide_up(panel->batch, BLOCK_BATCH));
        Prefetcher scales = prefetch_next_rows(tiles[0].scales, height, panel->scale_row_bytes,
                                               STRIP_BLOCKS * SCALE_BYTES, passes);
        for (size_t row = 0; row < panel->batch; row += pass_rows) {
            pass.rows = min_size(pass_rows, panel->batch - row);
            memset(pass.totals, 0, pass.rows * sizeof pass.totals[0]);
            for (size_t k = 0; k < inputs; k += SUPER_BLOCK) {
                size_t count = min_size(SUPER_BLOCK, inputs - k);
                for (size_t t = 0; t < BLOCK_TILES; t++)
                    unpack(tiles[t], k, count, &pass.strips[t]);
                if (type->scale_plane) prefetch_step(&scales);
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

/* A grid type's time goes into unpacking, so it has no kernel of its own for one row. */
#define DEFINE_PRODUCT(name, ...)                                                                  \
    static void multiply_##name(const Panel *panel) {                                              \
        if (panel->batch == 1 && !has_grid(BLOCK_TYPE(name)))                                      \
            multiply_one_row(BLOCK_TYPE(name), panel);                                             \
        else multiply_batch(panel, strip_kernel(BLOCK_TYPE(name)));                                \
    }
EACH_BLOCK_TYPE(DEFINE_PRODUCT)

static void multiply_blocks(const Panel *panel) {
#define PRODUCT_ENTRY(name, ...) multiply_##name,
    static void (*const products[BLOCK_TYPES])(const Panel *) = {EACH_BLOCK_TYPE(PRODUCT_ENTRY)};
    products[panel->matrix->block_type](panel);
}
