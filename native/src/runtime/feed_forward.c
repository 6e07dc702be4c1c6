/* A feed-forward network: a block's op, or one of a mixture's experts. */
#include <stdio.h>

#include "fields.h"

Activation read_activation(Record *record) {
    static const char *const names[] = {
        [SILU] = "silu", [GELU_TANH] = "gelu_tanh", [GELU_ERF] = "gelu",
        [RELU2] = "relu2", [CLAMPED_SWIGLU] = "clamped_swiglu", [ACTIVATIONS] = NULL};
    return (Activation)take_choice(record, "activation", names);
}

void read_feed_forward(Record *record, const char *kind, Activation activation,
                       FeedForward *network) {
    char name[32];
    snprintf(name, sizeof name, "%sin", kind);
    network->in = take_projection(record, name);
    snprintf(name, sizeof name, "%sout", kind);
    network->out = take_projection(record, name);
    network->activation = activation;
    size_t inner = network->out.inputs, width = network->out.outputs;
    expect(record,
           projects(&network->in, width, 2 * inner) ||
               (projects(&network->in, width, inner) && activation != CLAMPED_SWIGLU),
           "the projections of a feed-forward network do not fit each other");
}

const float *activated_row(void *context, size_t row) {
    const Activating *job = context;
    const FeedForward *shape = job->shape;
    float *out = job->out + row * shape->out.inputs;
    job->arithmetic->activate(shape->activation, shape->in.outputs > shape->out.inputs,
                              job->inner + row * shape->in.outputs, shape->out.inputs, out);
    return out;
}

float *run_feed_forward(Step *step, const Norm *norm, const FeedForward *network) {
    const float *inner = project_hidden(step, norm, &network->in, NULL);
    if (!inner) return NULL;
    float *activated = reserve(step, INPUTS, step->rows, network->out.inputs * sizeof(float));
    Activating source = {step->arithmetic, network, inner, activated};
    return activated ? project_to_outputs(step, &network->out, activated_row, &source) : NULL;
}

static void read_op(Record *record, Block *block, void *op) {
    FeedForward *network = op;
    read_feed_forward(record, "", read_activation(record), network);
    size_t inner = take_count(record, "inner_width"), parts = take_flag(record, "gated") ? 2 : 1;
    expect(record,
           projects(&network->in, block->width, parts * inner) && network->out.inputs == inner,
           "the feed-forward network does not fit the block");
}

static float *run_op(Step *step, const Block *block) {
    return run_feed_forward(step, &block->input_norm, block->op);
}

const OpKind feed_forward_op = {"feed_forward", sizeof(FeedForward), read_op, run_op};
