/* Mamba-2. In the terms of gated_delta.c's recurrence, B is the key, C the query and x the value. */
#include "fields.h"

typedef struct {
    Projection in, out; /* `in` gives the gates, then x, B and C, and then each head's step */
    Recurrence recurrence;
    const float *step_bias, *rates, *skips;
    Norm norm;
} Mamba2;

static void prepare(const Step *step, const void *op, const float *projected, float *convolved) {
    const Mamba2 *m = op;
    size_t heads = m->recurrence.heads;
    const float *steps = projected + m->in.outputs - heads;
    float *decays = convolved + m->recurrence.convolution.channels, *gains = decays + heads;
    (void)step;
    for (size_t head = 0; head < heads; head++) {
        gains[head] = softplus(steps[head] + m->step_bias[head]);
        decays[head] = decay_by(m->rates[head] * gains[head]);
    }
}

static void read_op(Record *record, Block *block, void *op) {
    Mamba2 *m = op;
    Recurrence *r = &m->recurrence;
    r->heads = take_count(record, "heads");
    r->key_heads = take_count(record, "groups");
    r->depth = take_count(record, "state_width");
    r->width = take_count(record, "head_width");
    size_t inner = r->keys_at = r->heads * r->width, keys = r->key_heads * r->depth;
    r->queries_at = inner + keys;
    r->prepare = prepare;
    read_recurrence(record, block, r, inner + 2 * keys);
    m->in = take_projection(record, "in");
    m->out = take_projection(record, "out");
    m->step_bias = take_floats(record, "ssm_step_bias", r->heads);
    m->rates = take_floats(record, "ssm_a", r->heads);
    m->skips = take_floats(record, "ssm_d", r->heads);
    m->norm = take_norm(record, "ssm_norm");
    expect(record,
           projects(&m->in, block->width, 2 * ((uint64_t)inner + keys) + r->heads) &&
               projects(&m->out, inner, block->width) && m->norm.width == inner && !m->norm.bias,
           "the projections do not fit the heads");
}

typedef struct {
    const Step *step;
    const Mamba2 *op;
    const float *projected, *convolved;
    float *heads;
} Gating;

/* Add D * x, multiply by SiLU of the gates, and normalise each group. */
static const float *gated_row(void *context, size_t row) {
    const Gating *job = context;
    const Mamba2 *m = job->op;
    const Recurrence *r = &m->recurrence;
    const Arithmetic *arithmetic = job->step->arithmetic;
    size_t inner = m->out.inputs;
    const float *gates = job->projected + row * m->in.outputs;
    const float *x = job->convolved + row * convolved_width(r);
    float *out = job->heads + row * inner;
    for (size_t head = 0; head < r->heads; head++)
        arithmetic->add_scaled(out + head * r->width, x + head * r->width, r->width, m->skips[head]);
    for (size_t i = 0; i < inner; i++) out[i] *= gates[i];
    arithmetic->gate_by_sigmoid(out, gates, inner);
    Norm group = m->norm;
    group.width = inner / r->key_heads;
    for (size_t at = 0; at < inner; at += group.width, group.weight += group.width)
        arithmetic->normalize(&group, out + at, out + at);
    return out;
}

static float *run_op(Step *step, const Block *block) {
    const Mamba2 *m = block->op;
    Gating job = {step, m, project_hidden(step, &block->input_norm, &m->in, NULL), NULL, NULL};
    job.heads = run_recurrence(step, block, &m->recurrence, job.projected, m->in.outputs,
                               m->out.inputs, &job.convolved);
    return job.heads ? project_to_outputs(step, &m->out, gated_row, &job) : NULL;
}

const OpKind mamba2_op = {"mamba2", sizeof(Mamba2), read_op, run_op};
