/* Attention over one span of the cache. Each ISA includes this once, after row_kernels.h and after
 * defining Reals, a vector of LANES floats, its operations, and TILE_SUMS, the vectors of sums that
 * fit in its registers.
 *
 * A key or value has 11 significant bits, and queries and softmax weights are rounded to 13, so
 * their products are exact in f32 and `add_product` may be fused or not. Each lane holds one whole
 * sum, added in order, so neither the width of a vector nor the shape of a tile changes a result. */

#define TILE_QUERIES 6
#define TILE_VECTORS 4
#define PREFETCH_BYTES 2048

/* These keep every product within f32's normal range, where it is exact. */
#define LEAST_QUERY 0x1p-80f
#define MOST_QUERY 0x1p64f
#define LEAST_EXPONENT -55.0f /* a lower score, against the peak, has weight 0 */

/* Veltkamp's splitting, which drops 11 of the 24 bits. */
INLINE float round_to_13_bits(float x) {
    float spread = x * (0x1p11f + 1);
    return spread - (spread - x);
}

INLINE int32_t largest_magnitude(const float *x, size_t count) {
    int32_t largest = 0;
    for (size_t i = 0; i < count; i++)
        largest = magnitude_bits(x[i]) > largest ? magnitude_bits(x[i]) : largest;
    return largest;
}

static bool round_query(float *head, size_t size, float scale) {
    for (size_t i = 0; i < size; i++) {
        float x = head[i] * scale;
        head[i] = magnitude_bits(x) < magnitude_bits(LEAST_QUERY) ? 0 : round_to_13_bits(x);
    }
    return largest_magnitude(head, size) < magnitude_bits(MOST_QUERY);
}

INLINE void to_halves(const float *x, size_t count, uint16_t *halves) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) store_halves(halves + i, x + i);
    for (; i < count; i++) halves[i] = f32_to_f16(x[i]);
}

static bool store(const Span *span, size_t position, const float *key, const float *value) {
    size_t lane = position % KEY_GROUP, key_size = span->key_size, value_size = span->value_size;
    uint16_t halves[MAX_HEAD_WIDTH];
    uint16_t *keys = span->keys + (position - lane) * span->padded_key_size + lane;
    uint16_t *values = span->values + position * span->padded_value_size;
    to_halves(key, key_size, halves);
    for (size_t i = 0; i < key_size; i++) keys[i * KEY_GROUP] = halves[i];
    to_halves(value, value_size, values);
    for (size_t i = value_size; i < span->padded_value_size; i++) values[i] = 0;
    return largest_magnitude(key, key_size) < F16_OVERFLOW &&
           largest_magnitude(value, value_size) < F16_OVERFLOW;
}

static void merge(Softmax *softmax, float peak, float total, const float *sums, size_t size) {
    if (softmax->total == 0) {
        softmax->peak = peak;
        softmax->total = total;
        memcpy(softmax->sums, sums, size * sizeof(float));
        return;
    }
    float highest = at_least(peak, softmax->peak);
    float earlier = portable_exp(softmax->peak - highest), later = portable_exp(peak - highest);
    softmax->peak = highest;
    softmax->total = softmax->total * earlier + total * later;
    for (size_t i = 0; i < size; i++)
        softmax->sums[i] = softmax->sums[i] * earlier + sums[i] * later;
}

/* out[row][column] = the sum over k < depth of x[row][k] * halves[k][column]. */
typedef struct {
    const float *x[TILE_QUERIES];
    const uint16_t *halves;
    size_t depth, columns;
    float *out;
    size_t out_stride;
} HalfProduct;

INLINE void multiply_tile(const HalfProduct *product, size_t column, size_t rows, size_t vectors) {
    Reals sums[TILE_QUERIES][TILE_VECTORS];
    UNROLL for (size_t row = 0; row < rows; row++)
        UNROLL for (size_t v = 0; v < vectors; v++) sums[row][v] = splat_real(0);
    const uint16_t *halves = product->halves + column;
    for (size_t k = 0; k < product->depth; k++, halves += product->columns) {
        UNROLL for (size_t line = 0; line < vectors * LANES * sizeof *halves; line += CACHE_LINE)
            prefetch((const uint8_t *)halves, PREFETCH_BYTES + line);
        Reals loaded[TILE_VECTORS];
        UNROLL for (size_t v = 0; v < vectors; v++) loaded[v] = load_halves(halves + v * LANES);
        UNROLL for (size_t row = 0; row < rows; row++) {
            Reals x = splat_real(product->x[row][k]);
            UNROLL for (size_t v = 0; v < vectors; v++)
                sums[row][v] = add_product(sums[row][v], x, loaded[v]);
        }
    }
    UNROLL for (size_t row = 0; row < rows; row++)
        UNROLL for (size_t v = 0; v < vectors; v++)
            store_reals(product->out + row * product->out_stride + column + v * LANES,
                        sums[row][v]);
}

INLINE void multiply_tiles(const HalfProduct *product, size_t *column, size_t rows, size_t vectors) {
    for (; *column + vectors * LANES <= product->columns; *column += vectors * LANES)
        multiply_tile(product, *column, rows, vectors);
}

INLINE void multiply_rows(const HalfProduct *product, size_t rows) {
    size_t column = 0;
    if (rows * TILE_VECTORS <= TILE_SUMS) multiply_tiles(product, &column, rows, TILE_VECTORS);
    multiply_tiles(product, &column, rows, TILE_VECTORS / 2);
    multiply_tiles(product, &column, rows, 1);
}

static void multiply_halves(const HalfProduct *product, size_t rows) {
    switch (rows) {
    case 1: multiply_rows(product, 1); break;
    case 2: multiply_rows(product, 2); break;
    case 3: multiply_rows(product, 3); break;
    case 4: multiply_rows(product, 4); break;
    case 5: multiply_rows(product, 5); break;
    default: multiply_rows(product, TILE_QUERIES);
    }
}

/* Turn scores into weights, and give their total. `count` is a multiple of PARTIAL_SUMS. */
static float weigh(float *scores, size_t count, float *peak) {
    float lanes[PARTIAL_SUMS];
    memcpy(lanes, scores, sizeof lanes);
    for (size_t i = PARTIAL_SUMS; i < count; i += PARTIAL_SUMS)
        NO_UNROLL for (size_t lane = 0; lane < PARTIAL_SUMS; lane++)
            lanes[lane] = at_least(lanes[lane], scores[i + lane]);
    UNROLL for (size_t half = PARTIAL_SUMS / 2; half; half /= 2)
        UNROLL for (size_t lane = 0; lane < half; lane++)
            lanes[lane] = at_least(lanes[lane], lanes[lane + half]);
    float highest = *peak = lanes[0];

    for (size_t i = 0; i < count; i++) {
        float exponent = scores[i] - highest;
        float weight = round_to_13_bits(exp_in_range(at_least(exponent, LEAST_EXPONENT)));
        scores[i] = exponent < LEAST_EXPONENT ? 0 : weight;
    }
    float totals[PARTIAL_SUMS] = {0};
    for (size_t i = 0; i < count; i += PARTIAL_SUMS)
        NO_UNROLL for (size_t lane = 0; lane < PARTIAL_SUMS; lane++) totals[lane] += scores[i + lane];
    return add_lanes(totals);
}

/* A position that only other queries of the tile attend to has weight 0, so it changes no sum. */
static void attend_tile(const Span *span, const Query *queries, size_t count, float cap) {
    float scores[TILE_QUERIES][SPAN], sums[TILE_QUERIES][MAX_HEAD_WIDTH];
    float peaks[TILE_QUERIES], totals[TILE_QUERIES];
    HalfProduct product = {.depth = span->key_size, .columns = KEY_GROUP, .out_stride = SPAN};
    size_t first = SPAN, end = 0;
    for (size_t q = 0; q < count; q++) {
        first = min_size(first, queries[q].first);
        end = max_size(end, queries[q].end);
        product.x[q] = queries[q].values;
    }
    for (size_t at = first - first % KEY_GROUP; at < end; at += KEY_GROUP) {
        product.halves = span->keys + at * span->padded_key_size;
        product.out = (float *)scores + at;
        multiply_halves(&product, count);
    }

    size_t low = first - first % PARTIAL_SUMS, high = round_up(end, PARTIAL_SUMS);
    for (size_t q = 0; q < count; q++) {
        if (cap != 0) soft_cap(scores[q] + low, high - low, cap);
        for (size_t at = low; at < queries[q].first; at++) scores[q][at] = -INFINITY;
        for (size_t at = queries[q].end; at < high; at++) scores[q][at] = -INFINITY;
        totals[q] = weigh(scores[q] + low, high - low, &peaks[q]);
        product.x[q] = scores[q] + first;
    }

    product.halves = span->values + first * span->padded_value_size;
    product.depth = end - first;
    product.columns = span->padded_value_size;
    product.out = (float *)sums;
    product.out_stride = MAX_HEAD_WIDTH;
    multiply_halves(&product, count);
    for (size_t q = 0; q < count; q++)
        merge(queries[q].softmax, peaks[q], totals[q], sums[q], span->value_size);
}

static void attend(const Span *span, const Query *queries, size_t count, float cap) {
    for (size_t q = 0; q < count; q += TILE_QUERIES)
        attend_tile(span, queries + q, min_size(TILE_QUERIES, count - q), cap);
}

#define ARITHMETIC                                                                                 \
    {normalize, activate, add_scaled,  add_products, soft_cap, gate_by_sigmoid,                    \
     recur,     rotate,   round_query, store,        attend,   merge}
