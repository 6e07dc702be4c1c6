/* Norms, activations, recurrences and RoPE, in plain C that compilers vectorise.
 * Each ISA includes this once. */

INLINE float add_lanes(float lanes[PARTIAL_SUMS]) {
    UNROLL for (size_t half = PARTIAL_SUMS / 2; half; half /= 2)
        UNROLL for (size_t lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
    return lanes[0];
}

/* The mean of x - center, or of its square. */
INLINE float moment(const float *x, size_t width, float center, bool squared) {
    float lanes[PARTIAL_SUMS] = {0};
    size_t i = 0;
    for (; i + PARTIAL_SUMS <= width; i += PARTIAL_SUMS)
        NO_UNROLL for (size_t lane = 0; lane < PARTIAL_SUMS; lane++)
            lanes[lane] += (x[i + lane] - center) * (squared ? x[i + lane] - center : 1);
    for (size_t lane = 0; i < width; i++, lane++)
        lanes[lane] += (x[i] - center) * (squared ? x[i] - center : 1);
    return add_lanes(lanes) / (float)width;
}

static void normalize(const Norm *norm, const float *x, float *out) {
    const float *weight = norm->weight, *bias = norm->bias;
    size_t width = norm->width;
    float center = norm->centered ? moment(x, width, 0, false) : 0;
    float scale = 1 / sqrtf(moment(x, width, center, true) + norm->epsilon);
    for (size_t i = 0; i < width; i++) out[i] = (x[i] - center) * scale * weight[i];
    if (bias)
        for (size_t i = 0; i < width; i++) out[i] += bias[i];
}

static void activate(Activation activation, bool gated, const float *restrict x, size_t width,
                     float *restrict out) {
    if (activation == CLAMPED_SWIGLU) { /* gpt-oss's, which is always gated */
        const float limit = 7, slope = 1.702f;
        for (size_t i = 0; i < width; i++) {
            float gate = at_most(x[i], limit), up = at_most(at_least(x[width + i], -limit), limit);
            out[i] = times_sigmoid(gate, slope * gate) * (up + 1);
        }
        return;
    }
    if (activation == RELU2)
        for (size_t i = 0; i < width; i++) out[i] = at_least(x[i], 0) * at_least(x[i], 0);
    else if (activation == SILU)
        for (size_t i = 0; i < width; i++) out[i] = times_sigmoid(x[i], x[i]);
    else if (activation == GELU_TANH)
        for (size_t i = 0; i < width; i++) out[i] = gelu_tanh(x[i]);
    else
        for (size_t i = 0; i < width; i++) out[i] = gelu_erf(x[i]);
    if (gated)
        for (size_t i = 0; i < width; i++) out[i] *= x[width + i];
}

static void add_scaled(float *restrict sums, const float *restrict x, size_t count, float scale) {
    for (size_t i = 0; i < count; i++) sums[i] += x[i] * scale;
}

static void add_products(float *restrict sums, const float *x, const float *y, size_t count) {
    for (size_t i = 0; i < count; i++) sums[i] += x[i] * y[i];
}

static void soft_cap(float *x, size_t count, float cap) {
    float inverse = 1 / cap;
    for (size_t i = 0; i < count; i++) x[i] = cap * portable_tanh(x[i] * inverse);
}

static void gate_by_sigmoid(float *restrict x, const float *restrict gates, size_t count) {
    for (size_t i = 0; i < count; i++) x[i] = times_sigmoid(x[i], gates[i]);
}

/* Each column has sums of its own, added in the order of the state's rows. The pass that updates
 * the state also works out the next token's S'key, with the bits that a pass of its own gives. */
INLINE void recur_by(const StateTile *tile, bool delta_rule) {
    float recalled[RECURRENCE_TILE] = {0};
    for (size_t i = 0; delta_rule && i < tile->depth; i++)
        for (size_t c = 0; c < RECURRENCE_TILE; c++)
            recalled[c] += tile->state[i * RECURRENCE_TILE + c] * tile->keys[i];
    for (size_t row = 0, at = 0; row < tile->rows; row++, at += tile->stride) {
        const float *key = tile->keys + at, *query = tile->queries + at;
        const float *next_key = row + 1 < tile->rows ? key + tile->stride : key;
        float decay = tile->decays[at], gain = tile->gains[at];
        float change[RECURRENCE_TILE] = {0}, out[RECURRENCE_TILE] = {0};
        memcpy(change, tile->values + at, tile->columns * sizeof(float));
        for (size_t c = 0; c < RECURRENCE_TILE; c++) {
            change[c] = (change[c] - recalled[c] * decay) * gain;
            recalled[c] = 0;
        }
        for (size_t i = 0; i < tile->depth; i++) {
            float *restrict state = tile->state + i * RECURRENCE_TILE;
            float k = key[i], q = query[i], next = next_key[i];
            for (size_t c = 0; c < RECURRENCE_TILE; c++) {
                float s = state[c] = state[c] * decay + k * change[c];
                out[c] += s * q;
                if (delta_rule) recalled[c] += s * next;
            }
        }
        memcpy(tile->out + row * tile->out_stride, out, tile->columns * sizeof(float));
    }
}

static void recur(const StateTile *tile) {
    if (tile->delta_rule) recur_by(tile, true);
    else recur_by(tile, false);
}

/* Compilers may fuse a product into "subtract one, add the other" even when told not to fuse, as
 * it looks like a complex product. So the products are made in a loop of their own. */
INLINE void rotate_pairs(const Rotation *rotation, float *a, float *b, size_t step) {
    float terms[4][MAX_HEAD_WIDTH / 2];
    const float *cosines = rotation->cosines, *sines = rotation->sines;
    size_t pairs = rotation->pairs;
    for (size_t i = 0; i < pairs; i++) {
        terms[0][i] = a[i * step] * cosines[i];
        terms[1][i] = b[i * step] * sines[i];
        terms[2][i] = b[i * step] * cosines[i];
        terms[3][i] = a[i * step] * sines[i];
    }
    for (size_t i = 0; i < pairs; i++) {
        a[i * step] = terms[0][i] - terms[1][i];
        b[i * step] = terms[2][i] + terms[3][i];
    }
}

static void rotate(const Rotation *rotation, float *head) {
    if (rotation->interleaved) rotate_pairs(rotation, head, head + 1, 2);
    else rotate_pairs(rotation, head, head + rotation->pairs, 1);
}
