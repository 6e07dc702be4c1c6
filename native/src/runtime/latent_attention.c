/* DeepSeek's attention. Each head's query is taken into the space of the latent vector, all heads
 * attend to that one vector, and each then takes what it gathered out to its own values. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* POSIX, under -std=c11 */
#endif
#include "attention.h"

typedef struct {
    /* `in` gives the queries, or their short form, and then the latent vector and the turned key. */
    Projection in, query_up, out;
    const Projection *key_up, *value_up; /* one for each head */
    Norm query_norm, latent_norm;
    size_t rank, plain_width, turned_width, value_width;
    Heads heads;
} LatentAttention;

static void read_op(Record *record, Block *block, void *op) {
    LatentAttention *a = op;
    size_t heads = take_count(record, "heads"), query_rank = take_count(record, "query_rank");
    size_t rank = a->rank = take_count(record, "rank");
    a->plain_width = take_count(record, "plain_width");
    a->value_width = take_count(record, "value_width");
    a->in = take_projection(record, "in");
    a->query_up = take_projection(record, "query_up");
    a->out = take_projection(record, "out");
    a->query_norm = take_norm(record, "query_down_norm");
    a->latent_norm = take_norm(record, "latent_norm");
    a->key_up = take_projections(record, "key_up", heads);
    a->value_up = take_projections(record, "value_up", heads);
    size_t key = a->turned_width = take_count(record, "turned_width");
    key += rank;
    a->heads = (Heads){heads, 1, key, rank, (heads + 1) * key, key, heads * key, heads * key,
                       .rope_at = rank, .causal = true};
    read_heads(record, block, &a->heads);
    uint64_t queries = (uint64_t)heads * (a->plain_width + a->turned_width);
    bool fits = projects(&a->in, block->width, (query_rank ? query_rank : queries) + key) &&
                (query_rank ? projects(&a->query_up, query_rank, queries) : !a->query_up.count) &&
                a->query_norm.width == query_rank && a->latent_norm.width == rank &&
                projects(&a->out, heads * a->value_width, block->width);
    for (size_t head = 0; fits && a->key_up && a->value_up && head < heads; head++)
        fits = projects(a->key_up + head, a->plain_width, rank) &&
               projects(a->value_up + head, rank, a->value_width);
    expect(record, fits, "the projections do not fit the heads");
}

/* A row source that goes through the rows once for each head, and gives that head's part. */
typedef struct {
    const float *x;
    size_t rows, stride, head_step;
} ByHead;

static const float *head_row(void *context, size_t number) {
    const ByHead *source = context;
    return source->x + number % source->rows * source->stride + number / source->rows * source->head_step;
}

static bool project_heads(Step *step, const Projection *projections, size_t heads, ByHead source,
                          float *out, size_t stride, size_t head_step) {
    Job *jobs = reserve(step, JOBS, heads, sizeof(Job));
    for (size_t head = 0; jobs && head < heads; head++)
        jobs[head] = (Job){projections + head, head * step->rows, step->rows, NULL,
                           out + head * head_step, stride};
    return jobs && (!step->rows || project(step, jobs, heads, head_row, &source));
}

typedef struct {
    const Step *step;
    const LatentAttention *op;
    const float *first, *queries;
    size_t query_stride;
    float *projected;
} Folding;

/* Put what is not projected again in its place: the turned part of each query, and the key. */
static void complete_row(void *context, size_t row) {
    const Folding *job = context;
    const LatentAttention *a = job->op;
    size_t key = a->heads.key_width, turned_bytes = a->turned_width * sizeof(float);
    const float *query = job->queries + row * job->query_stride + a->plain_width;
    const float *latent = job->first + (row + 1) * a->in.outputs - key;
    float *out = job->projected + row * a->heads.row_width;
    for (size_t head = 0; head < a->heads.heads; head++, out += key)
        memcpy(out + a->rank, query + head * (a->plain_width + a->turned_width), turned_bytes);
    job->step->arithmetic->normalize(&a->latent_norm, latent, out);
    memcpy(out + a->rank, latent + a->rank, turned_bytes);
}

/* Return rows of the heads' folded queries and the one key, in THIRD. */
static float *fold_queries(Step *step, const Block *block) {
    const LatentAttention *a = block->op;
    size_t rows = step->rows, rank = a->query_up.inputs;
    const float *first = project_hidden(step, &block->input_norm, &a->in, NULL);
    Folding job = {step, a, first, first, a->in.outputs,
                   reserve(step, THIRD, rows, a->heads.row_width * sizeof(float))};
    if (!first || !job.projected) return NULL;
    if (a->query_up.count) {
        float *queries = reserve(step, SECOND, rows, a->query_up.outputs * sizeof(float));
        Normalizing source = {step->arithmetic, &a->query_norm, first,
                              reserve(step, INPUTS, rows, rank * sizeof(float)), rank, a->in.outputs};
        Job up = {&a->query_up, 0, rows, NULL, queries, a->query_up.outputs};
        if (!queries || !source.out || !project(step, &up, 1, normalized_row, &source)) return NULL;
        job.queries = queries;
        job.query_stride = a->query_up.outputs;
    }
    for_each_row(step, complete_row, &job, rows, a->heads.heads * a->turned_width + a->rank);
    ByHead plain = {job.queries, rows, job.query_stride, a->plain_width + a->turned_width};
    bool done = project_heads(step, a->key_up, a->heads.heads, plain, job.projected,
                              a->heads.row_width, a->heads.key_width);
    return done ? job.projected : NULL;
}

static void gather_row(void *attending, size_t row) { attended_row(attending, row); }

static float *run_op(Step *step, const Block *block) {
    const LatentAttention *a = block->op;
    size_t heads = a->heads.heads, width = a->out.inputs;
    float *projected = fold_queries(step, block);
    Attending job = {.step = step, .block = block, .heads = &a->heads, .projected = projected};
    if (!attend_rows(&job)) return NULL;
    for_each_row(step, gather_row, &job, step->rows, heads * a->rank);
    float *values = reserve(step, SECOND, step->rows, width * sizeof(float));
    ByHead gathered = {job.attended, step->rows, heads * a->rank, a->rank};
    if (!values || !project_heads(step, a->value_up, heads, gathered, values, width, a->value_width))
        return NULL;
    ByHead whole = {values, step->rows, width, 0};
    return project_to_outputs(step, &a->out, head_row, &whole);
}

const OpKind latent_attention_op = {"latent_attention", sizeof(LatentAttention), read_op, run_op};
