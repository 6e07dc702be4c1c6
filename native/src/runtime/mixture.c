/* A mixture of experts: route each row, run each expert on the rows that chose it, and add up. */
#include "fields.h"

#define MAX_CHOICES (1u << 31) /* of experts, by all the rows of a step */

typedef struct {
    Projection router; /* a score for each expert, then perhaps the shared expert's gate */
    size_t experts, experts_used;
    bool renormalize, has_shared;
    FeedForward shared;
} Mixture;

static void read_mixture(Record *record, Block *block, void *op) {
    Mixture *m = op;
    m->router = take_projection(record, "router");
    m->experts = take_count(record, "experts");
    m->experts_used = take_count(record, "experts_used");
    m->renormalize = take_flag(record, "renormalize");
    take_count(record, "expert_width"); /* the experts come later, and are checked then */
    Activation activation = read_activation(record);
    size_t shared_width = take_count(record, "shared_width");
    if ((m->has_shared = shared_width)) {
        read_feed_forward(record, "shared_", activation, &m->shared);
        expect(record, projects(&m->shared.out, shared_width, block->width),
               "the shared expert has the wrong width");
    }
    expect(record, m->experts_used && m->experts_used <= m->experts,
           "experts_used is not from 1 to the experts");
    expect(record,
           projects(&m->router, block->width, m->experts) ||
               (m->has_shared && projects(&m->router, block->width, m->experts + 1)),
           "the router does not fit the experts");
}

/* One of the experts that a row chose. */
typedef struct {
    uint32_t expert, place; /* its place among all the choices, once they are sorted by expert */
    float weight;
} Choice;

typedef struct {
    Step *step;
    const Mixture *mixture;
    size_t width;
    const float *inputs; /* normalised */
    float *scores;       /* the router's, for each row */
    Choice *choices;     /* [row][experts_used], best first */
    uint32_t *row_at;    /* by place */
    uint32_t *ends;      /* of each expert's places */
    uint32_t *wanted;    /* the experts that some row chose, and that have not run yet */
    size_t wanted_count;
    const FeedForward **found;
    Job *first_jobs, *last_jobs; /* the two projections of each expert at work */
    uint32_t *rows_at_work;      /* those experts' part of `row_at` */
    float *expert_outputs;       /* by place */
    float *out;
} Mixing;

/* Lay the tables out in one buffer, those with the widest items first. */
static bool reserve_routing(Mixing *job) {
    size_t rows = job->step->rows, experts = job->mixture->experts;
    size_t choices = rows * job->mixture->experts_used, scores = rows * job->mixture->router.outputs;
    size_t bytes = experts * (2 * sizeof(Job) + sizeof *job->found + 2 * sizeof(uint32_t)) +
                   choices * (sizeof(Choice) + 2 * sizeof(uint32_t)) + scores * sizeof(float);
    if (!(job->first_jobs = reserve(job->step, ROUTING, bytes, 1))) return false;
    job->last_jobs = job->first_jobs + experts;
    job->found = (const FeedForward **)(job->last_jobs + experts);
    job->choices = (Choice *)(job->found + experts);
    job->scores = (float *)(job->choices + choices);
    job->row_at = (uint32_t *)(job->scores + scores);
    job->rows_at_work = job->row_at + choices;
    job->ends = job->rows_at_work + choices;
    job->wanted = job->ends + experts;
    return true;
}

/* Of equal scores, the earlier expert is chosen. */
static void choose_experts(void *context, size_t row) {
    const Mixing *job = context;
    const Mixture *mixture = job->mixture;
    const float *scores = job->scores + row * mixture->router.outputs;
    Choice *best = job->choices + row * mixture->experts_used;
    for (uint32_t expert = 0; expert < mixture->experts; expert++) {
        size_t rank = min_size(expert, mixture->experts_used);
        for (; rank && scores[expert] > best[rank - 1].weight; rank--)
            if (rank < mixture->experts_used) best[rank] = best[rank - 1];
        if (rank < mixture->experts_used) best[rank] = (Choice){expert, 0, scores[expert]};
    }
    float peak = best->weight, total = 0;
    for (size_t rank = 0; rank < mixture->experts_used; rank++)
        total += best[rank].weight = portable_exp(best[rank].weight - peak);
    if (!mixture->renormalize) {
        total = 0;
        for (size_t expert = 0; expert < mixture->experts; expert++)
            total += portable_exp(scores[expert] - peak);
    }
    for (size_t rank = 0; rank < mixture->experts_used; rank++) best[rank].weight /= total;
}

/* A counting sort. Return the number of experts wanted. */
static size_t sort_choices(const Mixing *job) {
    size_t experts_used = job->mixture->experts_used, choices = job->step->rows * experts_used, wanted = 0;
    memset(job->ends, 0, job->mixture->experts * sizeof *job->ends);
    for (size_t i = 0; i < choices; i++) job->ends[job->choices[i].expert]++;
    for (uint32_t expert = 0, start = 0; expert < job->mixture->experts; expert++) {
        uint32_t count = job->ends[expert];
        if (count) job->wanted[wanted++] = expert;
        job->ends[expert] = start;
        start += count;
    }
    for (size_t i = 0; i < choices; i++) {
        job->choices[i].place = job->ends[job->choices[i].expert]++;
        job->row_at[job->choices[i].place] = (uint32_t)(i / experts_used);
    }
    return wanted;
}

static const float *chosen_row(void *context, size_t row) {
    const Mixing *job = context;
    return job->inputs + job->rows_at_work[row] * job->width;
}

/* List the last projections of the experts that were found, and leave the others wanted. */
static size_t take_found(Mixing *job) {
    size_t count = 0, left = 0, first = 0;
    for (size_t i = 0; i < job->wanted_count; i++) {
        uint32_t expert = job->wanted[i];
        if (!job->found[i]) {
            job->wanted[left++] = expert;
            continue;
        }
        size_t place = expert ? job->ends[expert - 1] : 0, rows = job->ends[expert] - place;
        memcpy(job->rows_at_work + first, job->row_at + place, rows * sizeof *job->row_at);
        job->found[count] = job->found[i];
        job->last_jobs[count++] = (Job){&job->found[i]->out, first, rows, job->row_at + place,
                                        job->expert_outputs + place * job->width, job->width};
        first += rows;
    }
    job->wanted_count = left;
    return count;
}

/* Run the experts that were found, all at once. */
static bool run_experts(Mixing *job) {
    Step *step = job->step;
    size_t count = take_found(job);
    const FeedForward *shape = job->found[0];
    const Job *final = &job->last_jobs[count - 1];
    size_t rows = final->first_row + final->rows, stride = shape->in.outputs;
    float *inner = reserve(step, INNER, rows, stride * sizeof(float));
    float *activated = reserve(step, INPUTS, rows, shape->out.inputs * sizeof(float));
    if (!inner || !activated) return false;
    for (size_t i = 0; i < count; i++) {
        const Job *last = &job->last_jobs[i];
        job->first_jobs[i] = (Job){&job->found[i]->in, last->first_row, last->rows, last->picks,
                                   inner + last->first_row * stride, stride};
    }
    Activating source = {step->arithmetic, shape, inner, activated};
    return project(step, job->first_jobs, count, chosen_row, job) &&
           project(step, job->last_jobs, count, activated_row, &source);
}

/* Sum in the order of the choices, however the experts were fetched. */
static void combine(void *context, size_t row) {
    const Mixing *job = context;
    const Mixture *mixture = job->mixture;
    float *out = job->out + row * job->width;
    if (!mixture->has_shared) {
        memset(out, 0, job->width * sizeof(float));
    } else if (mixture->router.outputs > mixture->experts) {
        float gate = times_sigmoid(1, job->scores[(row + 1) * mixture->router.outputs - 1]);
        for (size_t i = 0; i < job->width; i++) out[i] *= gate;
    }
    for (size_t rank = 0; rank < mixture->experts_used; rank++) {
        const Choice *choice = &job->choices[row * mixture->experts_used + rank];
        job->step->arithmetic->add_scaled(out, job->expert_outputs + choice->place * job->width,
                                          job->width, choice->weight);
    }
}

static float *run_mixture(Step *step, const Block *block) {
    const Mixture *mixture = block->op;
    const Norm *norm = &block->input_norm;
    size_t width = block->width, rows = step->rows, row_bytes = width * sizeof(float);
    Mixing job = {.step = step, .mixture = mixture, .width = width};
    if (rows >= MAX_CHOICES / mixture->experts_used) {
        fail(step, OUT_OF_MEMORY);
        return NULL;
    }
    job.out = mixture->has_shared ? run_feed_forward(step, norm, &mixture->shared)
                                  : reserve(step, OUTPUTS, rows, row_bytes);
    if (!job.out) return NULL;
    float *normalized = reserve(step, MIXTURE_INPUTS, rows, row_bytes);
    job.expert_outputs = reserve(step, EXPERT_OUTPUTS, rows * mixture->experts_used, row_bytes);
    if (!normalized || !job.expert_outputs || !reserve_routing(&job)) return NULL;
    job.inputs = norm->weight ? normalized : step->hidden;

    Normalizing source = {step->arithmetic, norm, step->hidden, normalized, width};
    Job routing = {&mixture->router, 0, rows, NULL, job.scores, mixture->router.outputs};
    if (!project(step, &routing, 1, normalized_row, &source)) return NULL;
    for_each_row(step, choose_experts, &job, rows, mixture->experts_used * mixture->experts);

    for (job.wanted_count = sort_choices(&job); job.wanted_count;) {
        Host *host = step->host;
        bool found = host->fetch_experts(host, block, job.wanted, job.wanted_count, job.found);
        if (!(found ? run_experts(&job) : fail(step, HOST_FAILED))) return NULL;
    }
    for_each_row(step, combine, &job, rows, mixture->experts_used * width);
    return job.out;
}

const OpKind mixture_op = {"mixture", sizeof(Mixture), read_mixture, run_mixture};
