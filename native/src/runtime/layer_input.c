/* Gemma 4's per-layer input: a small network whose gate multiplies a slice that each row carries. */
#include "fields.h"

static void read_op(Record *record, Block *block, void *op) {
    FeedForward *network = op;
    read_feed_forward(record, "", read_activation(record), network);
    size_t layers = take_count(record, "layers"), inner = take_count(record, "inner_width");
    expect(record,
           projects(&network->in, block->width, inner) && network->out.inputs == inner &&
               block->layer < layers,
           "the network does not fit the block");
    block->carried = layers * inner;
}

typedef struct {
    Activating activating;
    const float *slices;
    size_t stride;
} Slicing;

static const float *sliced_row(void *context, size_t row) {
    Slicing *job = context;
    size_t inner = job->activating.shape->out.inputs;
    float *out = job->activating.out + row * inner;
    activated_row(&job->activating, row);
    for (size_t i = 0; i < inner; i++) out[i] *= job->slices[row * job->stride + i];
    return out;
}

static float *run_op(Step *step, const Block *block) {
    const FeedForward *network = block->op;
    size_t inner = network->out.inputs;
    const float *gates = project_hidden(step, &block->input_norm, &network->in, NULL);
    float *out = gates ? reserve(step, INPUTS, step->rows, inner * sizeof(float)) : NULL;
    Slicing job = {{step->arithmetic, network, gates, out},
                   step->hidden + block->carried_at + block->layer * inner,
                   step->row_width};
    return out ? project_to_outputs(step, &network->out, sliced_row, &job) : NULL;
}

const OpKind layer_input_op = {"layer_input", sizeof(FeedForward), read_op, run_op};
