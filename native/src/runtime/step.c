/* The order of a step, and its working memory. */
#include <stdlib.h>

#include "step.h"

#define FLOATS_PER_ITEM (8 << 10) /* fewer are done before another thread could help */

bool fail(Step *step, Status status) {
    step->status = status;
    return false;
}

void *reserve(Step *step, Buffer buffer, size_t count, size_t item_bytes) {
    bool fits = count < SIZE_MAX / 2 / max_size(1, item_bytes);
    uint8_t **memory = &step->workspace.buffers[buffer];
    size_t *capacity = &step->workspace.capacities[buffer];
    if (fits && (!*memory || *capacity < count * item_bytes)) {
        free(*memory);
        *capacity = count * item_bytes;
        *memory = malloc(count * item_bytes + CACHE_LINE);
    }
    if (fits && *memory) return *memory + (0 - (uintptr_t)*memory) % CACHE_LINE;
    fail(step, OUT_OF_MEMORY);
    return NULL;
}

size_t workspace_bytes(const Workspace *workspace) {
    size_t bytes = 0;
    for (size_t buffer = 0; buffer < BUFFERS; buffer++) bytes += workspace->capacities[buffer];
    return bytes;
}

void free_workspace(Workspace *workspace) {
    for (size_t buffer = 0; buffer < BUFFERS; buffer++) free(workspace->buffers[buffer]);
}

typedef struct {
    Task task;
    void *context;
    size_t rows, rows_per_item;
} RowLoop;

static void run_rows(void *context, size_t item) {
    const RowLoop *loop = context;
    size_t first = item * loop->rows_per_item;
    for (size_t row = first; row < min_size(first + loop->rows_per_item, loop->rows); row++)
        loop->task(loop->context, row);
}

void for_each_row(Step *step, Task task, void *context, size_t rows, size_t floats_per_row) {
    RowLoop loop = {task, context, rows, divide_up(FLOATS_PER_ITEM, floats_per_row)};
    if (rows <= loop.rows_per_item) run_rows(&loop, 0);
    else run_parallel(run_rows, &loop, divide_up(rows, loop.rows_per_item), step->threads);
}

const float *normalized_row(void *normalizing, size_t row) {
    const Normalizing *job = normalizing;
    const float *x = job->x + row * job->x_stride;
    if (!job->norm->weight) return x;
    job->arithmetic->normalize(job->norm, x, job->out + row * job->width);
    return job->out + row * job->width;
}

float *project_hidden(Step *step, const Norm *norm, const Projection *projection, float *out) {
    size_t width = projection->inputs;
    float *inputs = reserve(step, INPUTS, step->rows, width * sizeof(float));
    if (!out) out = reserve(step, INNER, step->rows, projection->outputs * sizeof(float));
    Normalizing source = {step->arithmetic, norm, step->hidden, inputs, width, step->row_width};
    Job job = {projection, 0, step->rows, NULL, out, projection->outputs};
    return inputs && out && project(step, &job, 1, normalized_row, &source) ? out : NULL;
}

float *project_to_outputs(Step *step, const Projection *last, RowSource source, void *context) {
    float *out = reserve(step, OUTPUTS, step->rows, last->outputs * sizeof(float));
    Job job = {last, 0, step->rows, NULL, out, last->outputs};
    return out && (!step->rows || project(step, &job, 1, source, context)) ? out : NULL;
}

static void number_rows(Step *step) {
    step->rows = 0;
    for (size_t i = 0; i < step->sequence_count; i++) {
        Sequence *sequence = &step->sequences[i];
        sequence->first_row = step->rows;
        for (size_t row = 0; row < sequence->rows; row++) step->sequence_of[step->rows++] = sequence;
    }
}

static float *move_kept_rows(const Step *step, float *rows, size_t width) {
    float *to = rows + step->rows * width;
    for (size_t i = step->sequence_count; i--;) {
        const Sequence *sequence = &step->sequences[i];
        const float *from = rows + (sequence->first_row + sequence->rows - sequence->kept) * width;
        to -= sequence->kept * width;
        if (to != from) memmove(to, from, sequence->kept * width * sizeof(float));
    }
    return to;
}

void drop_rows(Step *step, float **along, size_t along_width) {
    if (!step->may_drop_rows) return;
    step->may_drop_rows = false;
    step->rotated_for = NULL;
    step->hidden = move_kept_rows(step, step->hidden, step->row_width);
    if (along) *along = move_kept_rows(step, *along, along_width);
    for (size_t i = 0; i < step->sequence_count; i++) {
        Sequence *sequence = &step->sequences[i];
        sequence->start += sequence->rows - sequence->kept;
        sequence->rows = sequence->kept;
    }
    number_rows(step);
}

typedef struct {
    const Step *step;
    const Block *block;
    float *outputs;
} Residual;

static void add_to_hidden(void *context, size_t row) {
    const Residual *job = context;
    const Arithmetic *arithmetic = job->step->arithmetic;
    const Block *block = job->block;
    float *output = job->outputs + row * block->width;
    float *hidden = job->step->hidden + row * job->step->row_width;
    if (block->output_norm.weight) arithmetic->normalize(&block->output_norm, output, output);
    arithmetic->add_scaled(hidden, output, block->width, block->residual_scale);
    if (block->sum_norm.weight) arithmetic->normalize(&block->sum_norm, hidden, hidden);
    for (size_t i = 0; block->sum_scale != 1 && i < block->width; i++) hidden[i] *= block->sum_scale;
}

/* A sequence without pages carries the keys and values that it borrows in its rows. */
static bool needs_every_row(const Step *step, const BlockState *state) {
    for (size_t i = 0; state->kind == BORROWED && i < step->sequence_count; i++)
        if (!step->sequences[i].pages[state->pool]) return true;
    return state->kind == PAGED || state->kind == RECURRENT;
}

bool run_blocks(Step *step, const Block *const *blocks, size_t count) {
    step->sequence_of = reserve(step, ROW_SEQUENCES, step->rows, sizeof *step->sequence_of);
    if (!step->sequence_of) return false;
    number_rows(step);
    size_t last_stateful = 0;
    for (size_t i = 0; i < count; i++)
        if (needs_every_row(step, &blocks[i]->state)) last_stateful = i;
    for (size_t i = 0; i < count && step->rows; i++) {
        if (!step->host->check_interrupt(step->host)) return fail(step, HOST_FAILED);
        step->may_drop_rows = i == last_stateful;
        Residual residual = {step, blocks[i], blocks[i]->kind->run(step, blocks[i])};
        if (!residual.outputs) return false;
        for_each_row(step, add_to_hidden, &residual, step->rows, blocks[i]->width);
        drop_rows(step, NULL, 0); /* unless the op did so sooner */
    }
    return true;
}
