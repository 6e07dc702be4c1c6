/* LFM's short convolution: project to B, C and x, and project C * convolution(B * x). */
#include "fields.h"

void convolve_row(const Step *step, const Convolution *convolution, const float *x, size_t stride,
                  size_t row, float *out) {
    const Sequence *sequence = step->sequence_of[row];
    size_t channels = convolution->channels, past = convolution->taps - 1;
    size_t place = row - sequence->first_row;
    if (convolution->bias) memcpy(out, convolution->bias, channels * sizeof(float));
    else memset(out, 0, channels * sizeof(float));
    for (size_t tap = 0; tap <= past; tap++) {
        if (sequence->start + place + tap < past) continue; /* before the text */
        const float *input = place + tap >= past
                                 ? x + (row + tap - past) * stride
                                 : sequence->recurrent + convolution->offset + (place + tap) * channels;
        step->arithmetic->add_products(out, input, convolution->kernel + tap * channels, channels);
    }
}

void remember_inputs(const Step *step, const Convolution *convolution, const float *x,
                     size_t stride) {
    size_t channels = convolution->channels, past = convolution->taps - 1;
    for (size_t i = 0; i < step->sequence_count; i++) {
        const Sequence *sequence = &step->sequences[i];
        for (size_t slot = 0; sequence->recurrent && slot < past; slot++) {
            float *inputs = sequence->recurrent + convolution->offset;
            size_t later = slot + sequence->rows; /* counted from the oldest input in the state */
            const float *from = later < past ? inputs + later * channels
                                             : x + (sequence->first_row + later - past) * stride;
            memcpy(inputs + slot * channels, from, channels * sizeof(float));
        }
    }
}

typedef struct {
    Projection in, out;
    Convolution convolution;
} ShortConvolution;

static void read_op(Record *record, Block *block, void *op) {
    ShortConvolution *s = op;
    size_t width = block->width, taps = take_count(record, "taps");
    Vector kernel = take_vector(record, "short_convolution");
    Vector bias = take_vector(record, "short_convolution_bias");
    s->in = take_projection(record, "in");
    s->out = take_projection(record, "out");
    s->convolution = (Convolution){kernel.values, bias.values, width, taps, 0};
    expect(record, projects(&s->in, width, 3 * (uint64_t)width) && projects(&s->out, width, width),
           "the projections do not fit the convolution");
    expect(record, taps && kernel.count == (uint64_t)taps * width && absent_or_of(bias, width),
           "the kernel does not fit the convolution");
    block->state = (BlockState){RECURRENT, .size = (taps - 1) * width};
}

typedef struct {
    const Step *step;
    Convolution convolution;
    float *projected; /* each row's B, C and x */
    float *out;
} Convolving;

/* B * x takes the place of B. */
static void gate_input(void *context, size_t row) {
    const Convolving *job = context;
    size_t width = job->convolution.channels;
    float *b = job->projected + 3 * row * width;
    for (size_t i = 0; i < width; i++) b[i] *= b[2 * width + i];
}

static const float *convolved_row(void *context, size_t row) {
    const Convolving *job = context;
    size_t width = job->convolution.channels;
    const float *c = job->projected + (3 * row + 1) * width;
    float *out = job->out + row * width;
    convolve_row(job->step, &job->convolution, job->projected, 3 * width, row, out);
    for (size_t i = 0; i < width; i++) out[i] *= c[i];
    return out;
}

static float *run_op(Step *step, const Block *block) {
    const ShortConvolution *op = block->op;
    Convolving job = {step, op->convolution, project_hidden(step, &block->input_norm, &op->in, NULL),
                      NULL};
    job.convolution.offset = block->state.offset;
    if (!job.projected || !(job.out = reserve(step, INPUTS, step->rows, block->width * sizeof(float))))
        return NULL;
    for_each_row(step, gate_input, &job, step->rows, block->width);
    float *out = project_to_outputs(step, &op->out, convolved_row, &job);
    if (out) remember_inputs(step, &job.convolution, job.projected, 3 * block->width);
    return out;
}

const OpKind short_convolution_op = {"short_convolution", sizeof(ShortConvolution), read_op, run_op};
