/* A mixture of experts: route each row, run each expert on the rows that chose it, and add up. */
#include "fields.h"

#define MAX_CHOICES (1u << 31) /* of experts, by all the rows of a step */

#define MAX_EXPERT_GROUPS 256

typedef struct {
    Projection router; /* a score for each expert, then perhaps the shared expert's gate */
    size_t experts, experts_used, groups, groups_used;
    bool sigmoid, renormalize, has_shared, has_shared_gate;
    float score_scale, weight_scale;
    const float *choice_bias, *expert_scales; /* or NULL */
    Projection latent_in, latent_out;         /* around the experts; they have no parts if absent */
    FeedForward shared;
    /* Gemma 4's. The first two take the place of the block's input norm. */
    Norm router_norm, expert_norm, expert_output_norm, shared_output_norm;
} Mixture;

static void read_mixture(Record *record, Block *block, void *op) {
    Mixture *m = op;
    size_t width = block->width;
    m->router = take_projection(record, "router");
    m->experts = take_count(record, "experts");
    m->experts_used = take_count(record, "experts_used");
    m->groups = take_count(record, "groups");
    m->groups_used = min_size(take_count(record, "groups_used"), m->groups);
    m->sigmoid = take_flag(record, "sigmoid");
    m->renormalize = take_flag(record, "renormalize");
    m->score_scale = take_float(record, "score_scale");
    m->weight_scale = take_float(record, "weight_scale");
    m->has_shared_gate = take_flag(record, "has_shared_gate");
    if (take_flag(record, "has_choice_bias"))
        m->choice_bias = take_floats(record, "choice_bias", m->experts);
    Vector scales = take_vector(record, "expert_scale");
    m->expert_scales = scales.values;
    /* The experts come later, and are checked then. */
    take_count(record, "expert_width");
    take_flag(record, "gated");
    Activation activation = read_activation(record);
    size_t shared_width = take_count(record, "shared_width");
    if ((m->has_shared = shared_width)) {
        read_feed_forward(record, "shared_", activation, &m->shared);
        expect(record, projects(&m->shared.out, shared_width, width),
               "the shared expert has the wrong width");
    }
    size_t latent_width = take_count(record, "latent_width");
    if (latent_width) {
        m->latent_in = take_projection(record, "latent_in");
        m->latent_out = take_projection(record, "latent_out");
        expect(record,
               projects(&m->latent_in, width, latent_width) &&
                   projects(&m->latent_out, latent_width, width),
               "the latent projections have the wrong width");
    }
    Norm *norms[] = {&m->router_norm, &m->expert_norm, &m->expert_output_norm, &m->shared_output_norm};
    const char *names[] = {"router_norm", "expert_norm", "expert_output_norm", "shared_output_norm"};
    for (size_t i = 0; i < sizeof norms / sizeof *norms; i++) {
        *norms[i] = take_norm(record, names[i]);
        expect(record, norm_fits(norms[i], width), "a norm does not fit the block");
    }
    expect(record, m->groups && m->groups <= MAX_EXPERT_GROUPS && m->experts % m->groups == 0,
           "the experts do not form equal groups");
    expect(record, m->experts_used && m->groups && m->experts_used <= m->experts / m->groups * m->groups_used,
           "experts_used is not from 1 to the experts");
    expect(record,
           projects(&m->router, width, m->experts + m->has_shared_gate) &&
               absent_or_of(scales, m->experts),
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
    size_t width, expert_width; /* the second is that of an expert's input and output */
    const float *inputs;        /* the experts' */
    size_t input_stride;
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
    float *routed;               /* their weighted sum, unless that goes straight into `out` */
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

INLINE float merit_of(const Mixture *mixture, const float *scores, size_t expert) {
    return mixture->choice_bias ? scores[expert] + mixture->choice_bias[expert] : scores[expert];
}

/* Keep the best `count` of all that are offered, best first. Of equals, the earlier is better. */
INLINE void offer(Choice *best, size_t count, size_t offered, uint32_t number, float merit) {
    size_t rank = min_size(offered, count);
    for (; rank && merit > best[rank - 1].weight; rank--)
        if (rank < count) best[rank] = best[rank - 1];
    if (rank < count) best[rank] = (Choice){number, 0, merit};
}

/* A group is as good as its two best experts together. */
static void choose_groups(const Mixture *mixture, const float *scores, bool *is_open) {
    size_t size = mixture->experts / mixture->groups;
    Choice best[MAX_EXPERT_GROUPS];
    for (uint32_t group = 0; group < mixture->groups; group++) {
        Choice two[2] = {{0}};
        for (size_t i = 0; i < size; i++) offer(two, 2, i, 0, merit_of(mixture, scores, group * size + i));
        offer(best, mixture->groups_used, group, group, two[0].weight + two[1].weight);
        is_open[group] = false;
    }
    for (size_t rank = 0; rank < mixture->groups_used; rank++) is_open[best[rank].expert] = true;
}

static void choose_experts(void *context, size_t row) {
    const Mixing *job = context;
    const Mixture *mixture = job->mixture;
    size_t experts = mixture->experts, used = mixture->experts_used, size = experts / mixture->groups;
    float *scores = job->scores + row * mixture->router.outputs;
    for (size_t i = 0; i < experts; i++) scores[i] *= mixture->score_scale;
    for (size_t i = 0; mixture->sigmoid && i < experts; i++) scores[i] = times_sigmoid(1, scores[i]);
    bool is_open[MAX_EXPERT_GROUPS];
    is_open[0] = true;
    if (mixture->groups > 1) choose_groups(mixture, scores, is_open);
    Choice *best = job->choices + row * used;
    for (size_t group = 0, offered = 0; group < mixture->groups; group++)
        for (size_t i = group * size; is_open[group] && i < (group + 1) * size; i++)
            offer(best, used, offered++, (uint32_t)i, merit_of(mixture, scores, i));

    float peak = scores[best->expert], total = 0;
    for (size_t rank = 0; rank < used; rank++) {
        float score = scores[best[rank].expert];
        total += best[rank].weight = mixture->sigmoid ? score : portable_exp(score - peak);
    }
    if (!mixture->renormalize) {
        total = mixture->sigmoid;
        for (size_t i = 0; !mixture->sigmoid && i < experts; i++) total += portable_exp(scores[i] - peak);
    }
    for (Choice *choice = best; choice < best + used; choice++) {
        choice->weight = choice->weight / total * mixture->weight_scale;
        if (mixture->expert_scales) choice->weight *= mixture->expert_scales[choice->expert];
    }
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
    return job->inputs + job->rows_at_work[row] * job->input_stride;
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
                                        job->expert_outputs + place * job->expert_width,
                                        job->expert_width};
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

static void finish_shared(const Mixing *job, size_t row) {
    const Mixture *mixture = job->mixture;
    float *out = job->out + row * job->width;
    if (!mixture->has_shared) memset(out, 0, job->width * sizeof(float));
    if (mixture->shared_output_norm.weight)
        job->step->arithmetic->normalize(&mixture->shared_output_norm, out, out);
    if (mixture->has_shared_gate) {
        float gate = times_sigmoid(1, job->scores[(row + 1) * mixture->router.outputs - 1]);
        for (size_t i = 0; i < job->width; i++) out[i] *= gate;
    }
}

/* Sum in the order of the choices, however the experts were fetched. */
static void combine(void *context, size_t row) {
    const Mixing *job = context;
    size_t used = job->mixture->experts_used, width = job->expert_width;
    float *sums = (job->routed ? job->routed : job->out) + row * width;
    finish_shared(job, row);
    if (job->routed) memset(sums, 0, width * sizeof(float));
    for (const Choice *choice = job->choices + row * used; used--; choice++)
        job->step->arithmetic->add_scaled(sums, job->expert_outputs + choice->place * width, width,
                                          choice->weight);
}

static void add_routed(void *context, size_t row) {
    const Mixing *job = context;
    const Arithmetic *arithmetic = job->step->arithmetic;
    const Norm *norm = &job->mixture->expert_output_norm;
    float *routed = job->routed + row * job->width;
    if (norm->weight) arithmetic->normalize(norm, routed, routed);
    arithmetic->add_scaled(job->out + row * job->width, routed, job->width, 1);
}

static void normalize_row(void *normalizing, size_t row) { normalized_row(normalizing, row); }

/* Project rows that lie one after another into a buffer. */
static float *project_rows(Step *step, const Projection *projection, const float *x, size_t stride,
                           Buffer buffer) {
    const Norm none = {0};
    Normalizing source = {step->arithmetic, &none, x, NULL, projection->inputs, stride};
    float *out = reserve(step, buffer, step->rows, projection->outputs * sizeof(float));
    Job job = {projection, 0, step->rows, NULL, out, projection->outputs};
    return out && project(step, &job, 1, normalized_row, &source) ? out : NULL;
}

/* Score and choose the experts, and make their inputs. */
static bool route(Mixing *job, const Norm *norm) {
    Step *step = job->step;
    const Mixture *mixture = job->mixture;
    float *normalized = reserve(step, MIXTURE_INPUTS, step->rows, job->width * sizeof(float));
    if (!normalized || !reserve_routing(job)) return false;
    Normalizing source = {step->arithmetic, mixture->router_norm.weight ? &mixture->router_norm : norm,
                          step->hidden, normalized, job->width, step->row_width};
    Job routing = {&mixture->router, 0, step->rows, NULL, job->scores, mixture->router.outputs};
    if (!project(step, &routing, 1, normalized_row, &source)) return false;
    for_each_row(step, choose_experts, job, step->rows, mixture->experts_used * mixture->experts);
    if (mixture->expert_norm.weight) {
        source.norm = &mixture->expert_norm;
        for_each_row(step, normalize_row, &source, step->rows, job->width);
    }
    job->inputs = source.norm->weight ? normalized : step->hidden;
    job->input_stride = source.norm->weight ? job->width : step->row_width;
    if (mixture->latent_in.count) {
        job->inputs = project_rows(step, &mixture->latent_in, job->inputs, job->input_stride, SECOND);
        job->input_stride = job->expert_width;
    }
    return job->inputs;
}

static float *run_mixture(Step *step, const Block *block) {
    const Mixture *mixture = block->op;
    size_t width = block->width, rows = step->rows, used = mixture->experts_used;
    size_t narrow = mixture->latent_in.count ? mixture->latent_in.outputs : width;
    Mixing job = {.step = step, .mixture = mixture, .width = width, .expert_width = narrow};
    if (rows >= MAX_CHOICES / used) {
        fail(step, OUT_OF_MEMORY);
        return NULL;
    }
    job.out = mixture->has_shared ? run_feed_forward(step, &block->input_norm, &mixture->shared)
                                  : reserve(step, OUTPUTS, rows, width * sizeof(float));
    job.expert_outputs = reserve(step, EXPERT_OUTPUTS, rows * used, narrow * sizeof(float));
    if (!job.out || !job.expert_outputs || !route(&job, &block->input_norm)) return NULL;

    for (job.wanted_count = sort_choices(&job); job.wanted_count;) {
        Host *host = step->host;
        bool found = host->fetch_experts(host, block->layer, narrow, job.wanted, job.wanted_count, job.found);
        if (!(found ? run_experts(&job) : fail(step, HOST_FAILED))) return NULL;
    }
    bool is_apart = mixture->latent_out.count || mixture->expert_output_norm.weight;
    if (is_apart && !(job.routed = reserve(step, THIRD, rows, narrow * sizeof(float)))) return NULL;
    for_each_row(step, combine, &job, rows, used * narrow);
    if (mixture->latent_out.count &&
        !(job.routed = project_rows(step, &mixture->latent_out, job.routed, narrow, SECOND)))
        return NULL;
    if (is_apart) for_each_row(step, add_routed, &job, rows, width);
    return job.out;
}

const OpKind mixture_op = {"mixture", sizeof(Mixture), read_mixture, run_mixture};
