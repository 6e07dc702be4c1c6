/* Feed-forward blocks: a single network, or a mixture of experts. */
#include "step.h"

/* A row source that applies the activation to what the first projection gave. */
typedef struct {
    const Arithmetic *arithmetic;
    const FeedForward *shape; /* any of the networks, which differ only in their weights */
    const float *inner;
    float *out;
} Activating;

static const float *activated_row(void *context, size_t row) {
    const Activating *job = context;
    const FeedForward *shape = job->shape;
    float *out = job->out + row * shape->out.inputs;
    job->arithmetic->activate(shape->activation, shape->in.outputs > shape->out.inputs,
                              job->inner + row * shape->in.outputs, shape->out.inputs, out);
    return out;
}

float *run_feed_forward(Step *step, const Norm *norm, const FeedForward *network) {
    const Projection *last = &network->out;
    const float *inner = project_hidden(step, norm, &network->in, NULL);
    if (!inner) return NULL;
    float *activated = reserve(step, INPUTS, step->rows, last->inputs * sizeof(float));
    float *out = reserve(step, OUTPUTS, step->rows, last->outputs * sizeof(float));
    Activating source = {step->arithmetic, network, inner, activated};
    Job job = {last, 0, step->rows, NULL, out, last->outputs};
    return activated && out && project(step, &job, 1, activated_row, &source) ? out : NULL;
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
    Choice *choices;     /* [row][top_k], best first */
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
    size_t choices = rows * job->mixture->top_k, scores = rows * job->mixture->router.outputs;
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
    Choice *best = job->choices + row * mixture->top_k;
    for (uint32_t expert = 0; expert < mixture->experts; expert++) {
        size_t rank = min_size(expert, mixture->top_k);
        for (; rank && scores[expert] > best[rank - 1].weight; rank--)
            if (rank < mixture->top_k) best[rank] = best[rank - 1];
        if (rank < mixture->top_k) best[rank] = (Choice){expert, 0, scores[expert]};
    }
    float peak = best->weight, total = 0;
    for (size_t rank = 0; rank < mixture->top_k; rank++)
        total += best[rank].weight = portable_exp(best[rank].weight - peak);
    if (!mixture->renormalize) {
        total = 0;
        for (size_t expert = 0; expert < mixture->experts; expert++)
            total += portable_exp(scores[expert] - peak);
    }
    for (size_t rank = 0; rank < mixture->top_k; rank++) best[rank].weight /= total;
}

/* A counting sort. Give the number of experts wanted. */
static size_t sort_choices(const Mixing *job) {
    size_t top_k = job->mixture->top_k, choices = job->step->rows * top_k, wanted = 0;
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
        job->row_at[job->choices[i].place] = (uint32_t)(i / top_k);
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
    if (!mixture->shared) {
        memset(out, 0, job->width * sizeof(float));
    } else if (mixture->router.outputs > mixture->experts) {
        float gate = times_sigmoid(1, job->scores[(row + 1) * mixture->router.outputs - 1]);
        for (size_t i = 0; i < job->width; i++) out[i] *= gate;
    }
    for (size_t rank = 0; rank < mixture->top_k; rank++) {
        const Choice *choice = &job->choices[row * mixture->top_k + rank];
        job->step->arithmetic->add_scaled(out, job->expert_outputs + choice->place * job->width,
                                          job->width, choice->weight);
    }
}

float *run_mixture(Step *step, const Norm *norm, const Mixture *mixture) {
    size_t width = mixture->router.inputs, rows = step->rows, row_bytes = width * sizeof(float);
    Mixing job = {.step = step, .mixture = mixture, .width = width};
    job.out = mixture->shared ? run_feed_forward(step, norm, mixture->shared)
                              : reserve(step, OUTPUTS, rows, row_bytes);
    if (!job.out) return NULL;
    float *normalized = reserve(step, MIXTURE_INPUTS, rows, row_bytes);
    job.expert_outputs = reserve(step, EXPERT_OUTPUTS, rows * mixture->top_k, row_bytes);
    if (!normalized || !job.expert_outputs || !reserve_routing(&job)) return NULL;
    job.inputs = norm->weight ? normalized : step->hidden;

    Normalizing source = {step->arithmetic, norm, step->hidden, normalized, width};
    Job routing = {&mixture->router, 0, rows, NULL, job.scores, mixture->router.outputs};
    if (!project(step, &routing, 1, normalized_row, &source)) return NULL;
    for_each_row(step, choose_experts, &job, rows, mixture->top_k * mixture->experts);

    for (job.wanted_count = sort_choices(&job); job.wanted_count;) {
        Host *host = step->host;
        bool found = host->fetch_experts(host, mixture, job.wanted, job.wanted_count, job.found);
        if (!(found ? run_experts(&job) : fail(step, HOST_FAILED))) return NULL;
    }
    for_each_row(step, combine, &job, rows, mixture->top_k * width);
    return job.out;
}
