/* Qwen's linear attention, and the recurrence that it shares with Mamba-2.
 *
 * The columns of a head's state do not affect each other, so each tile of them is an item of work
 * that goes through all of a sequence's rows while it stays in the L1 cache. */
#include <math.h>

#include "fields.h"

#define WORK_TO_SHARE (16 << 10) /* floats of state; fewer are done before a thread could help */

INLINE size_t tiles_of(const Recurrence *r) { return divide_up(r->width, RECURRENCE_TILE); }
INLINE size_t state_floats(const Recurrence *r) {
    return r->heads * tiles_of(r) * r->depth * RECURRENCE_TILE;
}

void read_recurrence(Record *record, Block *block, Recurrence *r, size_t channels) {
    size_t taps = take_count(record, "taps");
    Vector bias = take_vector(record, "ssm_convolution_bias");
    expect(record, r->depth && r->depth <= MAX_STATE_DEPTH && r->width, "the heads are too large");
    expect(record, r->key_heads && r->heads % r->key_heads == 0, "the heads do not form equal groups");
    expect(record, taps && absent_or_of(bias, channels), "the kernel does not fit the convolution");
    const float *kernel = take_floats(record, "ssm_convolution", taps * channels);
    r->convolution = (Convolution){kernel, bias.values, channels, taps, state_floats(r)};
    block->state = (BlockState){RECURRENT, .size = state_floats(r) + (taps - 1) * channels};
}

typedef struct {
    const Step *step;
    const Block *block;
    const Recurrence *recurrence;
    Convolution convolution;
    const float *projected;
    size_t stride, inputs_at;
    float *convolved, *out;
} Recurring;

static void prepare_row_of(void *context, size_t row) {
    const Recurring *job = context;
    size_t channels = job->convolution.channels;
    float *out = job->convolved + row * convolved_width(job->recurrence), gates[RECURRENCE_TILE * 8];
    convolve_row(job->step, &job->convolution, job->projected + job->inputs_at, job->stride, row, out);
    for (size_t at = 0, count; at < channels; at += count) { /* SiLU, in place */
        count = min_size(channels - at, sizeof gates / sizeof *gates);
        job->step->arithmetic->gate_by_sigmoid(out + at, memcpy(gates, out + at, count * sizeof *gates), count);
    }
    job->recurrence->prepare(job->step, job->block->op, job->projected + row * job->stride, out);
}

static void run_tile(void *context, size_t item) {
    const Recurring *job = context;
    const Recurrence *r = job->recurrence;
    size_t tiles = r->heads * tiles_of(r), floats = r->depth * RECURRENCE_TILE;
    const Sequence *sequence = &job->step->sequences[item / tiles];
    size_t head = item % tiles / tiles_of(r), column = item % tiles_of(r) * RECURRENCE_TILE;
    size_t key_head = r->tiled ? head % r->key_heads : head / (r->heads / r->key_heads);
    const float *row = job->convolved + sequence->first_row * convolved_width(r);
    const float *decays = row + r->convolution.channels;
    float temporary[MAX_STATE_DEPTH * RECURRENCE_TILE];
    StateTile tile = {
        .state = sequence->recurrent
                     ? sequence->recurrent + job->block->state.offset + item % tiles * floats
                     : memset(temporary, 0, floats * sizeof(float)),
        .depth = r->depth,
        .columns = min_size(RECURRENCE_TILE, r->width - column),
        .rows = sequence->rows,
        .keys = row + r->keys_at + key_head * r->depth,
        .queries = row + r->queries_at + key_head * r->depth,
        .values = row + r->values_at + head * r->width + column,
        .decays = decays + head,
        .gains = decays + r->heads + head,
        .stride = convolved_width(r),
        .out = job->out + (sequence->first_row * r->heads + head) * r->width + column,
        .out_stride = r->heads * r->width,
        .delta_rule = r->delta_rule,
    };
    job->step->arithmetic->recur(&tile);
}

float *run_recurrence(Step *step, const Block *block, const Recurrence *r, const float *projected,
                      size_t stride, size_t inputs_at, const float **convolved) {
    Recurring job = {step, block, r, r->convolution, projected, stride, inputs_at, NULL, NULL};
    job.convolution.offset += block->state.offset;
    *convolved = job.convolved = reserve(step, SECOND, step->rows, convolved_width(r) * sizeof(float));
    job.out = reserve(step, INPUTS, step->rows, r->heads * r->width * sizeof(float));
    if (!projected || !job.convolved || !job.out) return NULL;
    for_each_row(step, prepare_row_of, &job, step->rows, 8 * r->convolution.channels);
    remember_inputs(step, &job.convolution, projected + inputs_at, stride);
    size_t threads = step->rows * state_floats(r) > WORK_TO_SHARE ? step->threads : 1;
    run_parallel(run_tile, &job, step->sequence_count * r->heads * tiles_of(r), threads);
    return job.out;
}

typedef struct {
    Projection in, out; /* `in` gives the queries, keys and values, then the gates, beta and alpha */
    Recurrence recurrence;
    const float *step_bias, *rates;
    Norm norm, query_norm, key_norm; /* the last two give unit length, and scale the queries */
    float query_weight[MAX_STATE_DEPTH], key_weight[MAX_STATE_DEPTH];
} GatedDelta;

static void prepare(const Step *step, const void *op, const float *projected, float *convolved) {
    const GatedDelta *d = op;
    const Recurrence *r = &d->recurrence;
    for (size_t at = 0; at < r->keys_at; at += r->depth) {
        float *query = convolved + at, *key = query + r->keys_at;
        step->arithmetic->normalize(&d->query_norm, query, query);
        step->arithmetic->normalize(&d->key_norm, key, key);
    }
    const float *beta = projected + d->in.outputs - 2 * r->heads, *alpha = beta + r->heads;
    float *decays = convolved + r->convolution.channels, *gains = decays + r->heads;
    for (size_t head = 0; head < r->heads; head++) {
        decays[head] = decay_by(d->rates[head] * softplus(alpha[head] + d->step_bias[head]));
        gains[head] = times_sigmoid(1, beta[head]);
    }
}

static void read_op(Record *record, Block *block, void *op) {
    GatedDelta *d = op;
    Recurrence *r = &d->recurrence;
    r->heads = take_count(record, "value_heads");
    r->key_heads = take_count(record, "key_heads");
    r->depth = take_count(record, "key_width");
    r->width = take_count(record, "value_width");
    r->tiled = take_flag(record, "reordered");
    r->keys_at = r->key_heads * r->depth;
    r->values_at = 2 * r->keys_at;
    r->delta_rule = true;
    r->prepare = prepare;
    size_t values = r->heads * r->width;
    read_recurrence(record, block, r, r->values_at + values);
    d->in = take_projection(record, "in");
    d->out = take_projection(record, "out");
    d->step_bias = take_floats(record, "ssm_step_bias", r->heads);
    d->rates = take_floats(record, "ssm_a", r->heads);
    d->norm = take_norm(record, "ssm_norm");
    if (!expect(record,
                projects(&d->in, block->width, r->values_at + 2 * (uint64_t)values + 2 * r->heads) &&
                    projects(&d->out, values, block->width) && d->norm.width == r->width,
                "the projections do not fit the heads"))
        return;
    float depth = (float)r->depth;
    for (size_t i = 0; i < r->depth; i++) {
        d->key_weight[i] = 1 / sqrtf(depth);
        d->query_weight[i] = 1 / depth;
    }
    d->key_norm = (Norm){d->key_weight, NULL, r->depth, 1e-6f / depth, false};
    d->query_norm = (Norm){d->query_weight, NULL, r->depth, 1e-6f / depth, false};
}

typedef struct {
    const Step *step;
    const GatedDelta *op;
    const float *projected;
    float *heads;
} Gating;

/* Normalise each head, and multiply by SiLU of the gates. */
static const float *gated_row(void *context, size_t row) {
    const Gating *job = context;
    const GatedDelta *d = job->op;
    size_t count = d->out.inputs;
    const float *gates = job->projected + row * d->in.outputs + d->recurrence.convolution.channels;
    float *out = job->heads + row * count;
    for (size_t at = 0; at < count; at += d->norm.width)
        job->step->arithmetic->normalize(&d->norm, out + at, out + at);
    for (size_t i = 0; i < count; i++) out[i] *= gates[i];
    job->step->arithmetic->gate_by_sigmoid(out, gates, count);
    return out;
}

static float *run_op(Step *step, const Block *block) {
    const GatedDelta *d = block->op;
    Gating job = {step, d, project_hidden(step, &block->input_norm, &d->in, NULL), NULL};
    const float *convolved;
    job.heads = run_recurrence(step, block, &d->recurrence, job.projected, d->in.outputs, 0, &convolved);
    return job.heads ? project_to_outputs(step, &d->out, gated_row, &job) : NULL;
}

const OpKind gated_delta_op = {"gated_delta", sizeof(GatedDelta), read_op, run_op};
