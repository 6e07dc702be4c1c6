/* An attention block: project, rotate and store, attend, and project again.
 *
 * Each span of positions gets a softmax of its own, and those of a query are merged in order. So
 * it changes no result whether one thread takes all of a query's spans or each takes some. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* POSIX, under -std=c11 */
#endif
#include "../sync.h"
#include "fields.h"

#define QUERIES_PER_ITEM 48 /* a multiple of a tile, that reads a span while it is in the cache */
#define MOST_ROWS_TO_SPLIT 4 /* with more, the queries alone give every thread work */
#define WORK_TO_SHARE (32 << 10) /* multiplications; fewer are done before a thread could help */

typedef struct {
    Projection in, out; /* `in` gives the queries, then the keys, then the values */
    size_t heads, kv_heads, head_width;
    Norm query_norm, key_norm; /* as wide as one head, or as all of them */
    const float *frequencies;  /* RoPE's, in radians a position, one a pair; NULL for none */
    size_t pairs;
    float rope_factor; /* of the cosines and sines */
    bool interleaved, causal;
    float scale, cap; /* of the scores; a cap of 0 is none */
    size_t window;    /* positions that a query sees, its own included; 0 for all */
} Attention;

static void read_attention(Record *record, Block *block, void *op) {
    Attention *a = op;
    a->in = take_projection(record, "in");
    a->out = take_projection(record, "out");
    size_t heads = a->heads = take_count(record, "heads");
    size_t kv_heads = a->kv_heads = take_count(record, "kv_heads");
    size_t size = a->head_width = take_count(record, "head_width");
    a->query_norm = take_norm(record, "query_norm");
    a->key_norm = take_norm(record, "key_norm");
    Vector frequencies = take_vector(record, "rope");
    a->frequencies = frequencies.values;
    a->pairs = frequencies.count;
    a->rope_factor = a->pairs ? take_float(record, "rope_magnitude") : 1;
    a->interleaved = take_flag(record, "reordered");
    a->causal = take_flag(record, "causal");
    a->scale = take_float(record, "scale");
    a->cap = take_float(record, "cap");
    a->window = take_count(record, "window");
    bool normed = take_flag(record, "normed_heads"), spans = take_flag(record, "norms_span_heads");
    expect(record, size && size <= MAX_HEAD_WIDTH, "the heads are too large");
    expect(record, kv_heads && heads % kv_heads == 0, "the heads do not form equal groups");
    expect(record,
           projects(&a->in, block->width, ((uint64_t)heads + 2 * kv_heads) * size) &&
               projects(&a->out, heads * size, block->width),
           "the projections do not fit the heads");
    expect(record,
           a->query_norm.width == normed * (spans ? heads : 1) * size &&
               a->key_norm.width == normed * (spans ? kv_heads : 1) * size,
           "a norm does not fit the heads");
    expect(record, 2 * a->pairs <= size, "RoPE turns more than a head");
    size_t halves = kv_heads * 2 * SPAN * round_up(size, HEAD_STEP);
    block->state = (BlockState){PAGED, .size = halves, .window = a->window};
}

/* Some queries of one sequence that read the same keys. They are counted by row, then by head. */
typedef struct {
    const Sequence *sequence;
    size_t kv_head, first_query, queries, first_span, end_span;
} Item;

typedef struct {
    Step *step;
    const Attention *attention;
    const BlockState *state;
    size_t padded_size, group; /* `group` query heads read each head of keys */
    float *projected;          /* each row's queries, keys and values */
    float *rotations; /* each row's cosines, then its sines */
    uint16_t *temporary;
    Item *items;
    uint8_t *softmaxes; /* [row][head][slot] */
    size_t softmax_bytes, slots; /* one slot, or one for each span if they are shared out */
    float *attended;
    Atomic out_of_range;
} Attending;

INLINE size_t position_of(const Sequence *sequence, size_t row) {
    return sequence->start + row - sequence->first_row;
}

INLINE float *head_at(const Attending *job, size_t row, size_t head) {
    return job->projected + row * job->attention->in.outputs + head * job->attention->head_width;
}

INLINE Softmax *softmax_at(const Attending *job, size_t row, size_t head, size_t slot) {
    size_t index = (row * job->attention->heads + head) * job->slots + slot;
    return (Softmax *)(job->softmaxes + index * job->softmax_bytes);
}

INLINE size_t first_seen(const Attention *attention, size_t position) {
    return attention->window && position >= attention->window ? position + 1 - attention->window : 0;
}

INLINE size_t end_seen(const Attention *attention, const Sequence *sequence, size_t position) {
    return attention->causal ? position + 1 : sequence->start + sequence->rows;
}

static Span span_at(const Attending *job, const Sequence *sequence, size_t head, size_t number) {
    size_t heads = job->attention->kv_heads, size = job->padded_size, positions = SPAN;
    uint16_t *keys;
    uint16_t **pages = sequence->pages[job->state->pool];
    if (pages) {
        keys = pages[number] + job->state->offset + head * 2 * SPAN * size;
    } else {
        positions = round_up(sequence->rows, KEY_GROUP);
        keys = job->temporary +
               (2 * (sequence->temporary_offset * heads + head * positions) + number * SPAN) * size;
    }
    return (Span){keys, keys + positions * size, job->attention->head_width, size};
}

static void work_out_angles(void *context, size_t row) {
    const Attending *job = context;
    const Attention *attention = job->attention;
    float position = (float)position_of(job->step->sequence_of[row], row);
    float *cosines = job->rotations + 2 * row * attention->pairs;
    float *sines = cosines + attention->pairs;
    for (size_t i = 0; i < attention->pairs; i++) {
        /* The angle is rounded to f32, as it was when the model was trained. */
        cosine_and_sine(position * attention->frequencies[i], &cosines[i], &sines[i]);
        cosines[i] *= attention->rope_factor;
        sines[i] *= attention->rope_factor;
    }
}

static bool same_angles(const Attention *a, const Attention *b) {
    return a && a->frequencies == b->frequencies && a->rope_factor == b->rope_factor;
}

static void normalize_heads(const Attending *job, const Norm *norm, float *first, size_t heads) {
    for (size_t at = 0; norm->weight && at < heads * job->attention->head_width; at += norm->width)
        job->step->arithmetic->normalize(norm, first + at, first + at);
}

static void rotate_and_store(void *context, size_t row) {
    Attending *job = context;
    const Attention *attention = job->attention;
    const Arithmetic *arithmetic = job->step->arithmetic;
    size_t heads = attention->heads, kv_heads = attention->kv_heads;
    normalize_heads(job, &attention->query_norm, head_at(job, row, 0), heads);
    normalize_heads(job, &attention->key_norm, head_at(job, row, heads), kv_heads);
    if (attention->pairs) {
        const float *cosines = job->rotations + 2 * row * attention->pairs;
        Rotation rotation = {cosines, cosines + attention->pairs, attention->pairs,
                             attention->interleaved};
        for (size_t head = 0; head < heads + kv_heads; head++)
            arithmetic->rotate(&rotation, head_at(job, row, head));
    }
    bool fits = arithmetic->round_query(head_at(job, row, 0), heads * attention->head_width,
                                        attention->scale);
    const Sequence *sequence = job->step->sequence_of[row];
    size_t position = position_of(sequence, row);
    for (size_t head = 0; head < kv_heads; head++) {
        Span span = span_at(job, sequence, head, position / SPAN);
        fits &= arithmetic->store(&span, position % SPAN, head_at(job, row, heads + head),
                                  head_at(job, row, heads + kv_heads + head));
    }
    if (!fits) atomic_set(&job->out_of_range, 1);
}

static bool store_keys_and_values(Attending *job) {
    Step *step = job->step;
    const Attention *attention = job->attention;
    size_t temporary_positions = 0;
    for (size_t i = 0; i < step->sequence_count; i++) {
        Sequence *sequence = &step->sequences[i];
        sequence->temporary_offset = temporary_positions;
        if (!sequence->pages[job->state->pool])
            temporary_positions += round_up(sequence->rows, KEY_GROUP);
    }
    job->temporary = reserve(step, TEMPORARY_CACHE, temporary_positions,
                             2 * attention->kv_heads * job->padded_size * sizeof(uint16_t));
    job->rotations = reserve(step, ROTATIONS, step->rows, 2 * attention->pairs * sizeof(float));
    if (!job->temporary || !job->rotations) return false;
    if (attention->pairs && !same_angles(step->rotated_for, attention)) {
        for_each_row(step, work_out_angles, job, step->rows, 16 * attention->pairs);
        step->rotated_for = attention;
    }
    for_each_row(step, rotate_and_store, job, step->rows, 4 * attention->in.outputs);
    return !atomic_get(&job->out_of_range) || fail(step, OUT_OF_RANGE);
}

static void attend_item(void *context, size_t number) {
    const Attending *job = context;
    const Attention *attention = job->attention;
    const Item *item = &job->items[number];
    const Sequence *sequence = item->sequence;
    for (size_t span = item->first_span; span < item->end_span; span++) {
        Query queries[QUERIES_PER_ITEM];
        size_t count = 0, base = span * SPAN;
        for (size_t q = item->first_query; q < item->first_query + item->queries; q++) {
            size_t row = sequence->first_row + q / job->group;
            size_t head = item->kv_head * job->group + q % job->group;
            size_t position = position_of(sequence, row);
            size_t first = max_size(first_seen(attention, position), base);
            size_t end = min_size(end_seen(attention, sequence, position), base + SPAN);
            Softmax *softmax = softmax_at(job, row, head, job->slots > 1 ? span : 0);
            if (span == item->first_span) softmax->total = 0;
            if (first < end)
                queries[count++] = (Query){head_at(job, row, head), first - base, end - base, softmax};
        }
        Span cached = span_at(job, sequence, item->kv_head, span);
        job->step->arithmetic->attend(&cached, queries, count, attention->cap);
    }
}

/* The spans that some query of a sequence reads. */
static void spans_seen(const Attention *attention, const Sequence *sequence, size_t *first,
                       size_t *end) {
    *first = first_seen(attention, sequence->start) / SPAN;
    *end = divide_up(sequence->start + sequence->rows, SPAN);
}

/* Count the items, and list them if there is room for them yet. */
static size_t list_items(const Attending *job) {
    size_t count = 0;
    for (size_t i = 0; i < job->step->sequence_count; i++) {
        const Sequence *sequence = &job->step->sequences[i];
        size_t queries = sequence->rows * job->group, first, end;
        spans_seen(job->attention, sequence, &first, &end);
        size_t spans = job->slots > 1 ? 1 : end - first;
        for (size_t head = 0; head < job->attention->kv_heads; head++)
            for (size_t q = 0; q < queries; q += QUERIES_PER_ITEM)
                for (size_t span = first; span < end; span += spans, count++)
                    if (job->items)
                        job->items[count] = (Item){
                            sequence, head, q, min_size(QUERIES_PER_ITEM, queries - q),
                            span,     span + spans};
    }
    return count;
}

static bool attend_all(Attending *job) {
    Step *step = job->step;
    const Attention *attention = job->attention;
    size_t longest = 0;
    for (size_t i = 0; i < step->sequence_count; i++)
        longest = max_size(longest, step->sequences[i].start + step->sequences[i].rows);
    job->slots = step->rows <= MOST_ROWS_TO_SPLIT ? divide_up(longest, SPAN) : 1;
    job->softmax_bytes = sizeof(Softmax) + attention->head_width * sizeof(float);
    job->softmaxes =
        reserve(step, SOFTMAXES, step->rows * job->slots, attention->heads * job->softmax_bytes);
    job->items = reserve(step, ATTENTION_ITEMS, list_items(job), sizeof(Item));
    if (!job->softmaxes || !job->items) return false;
    bool shared = step->rows * longest > WORK_TO_SHARE / attention->out.inputs;
    run_parallel(attend_item, job, list_items(job), shared ? step->threads : 1);
    return true;
}

static const float *attended_row(void *context, size_t row) {
    const Attending *job = context;
    const Attention *attention = job->attention;
    const Arithmetic *arithmetic = job->step->arithmetic;
    size_t size = attention->head_width, first = 0, end = 1;
    if (job->slots > 1) spans_seen(attention, job->step->sequence_of[row], &first, &end);
    float *out = job->attended + row * attention->out.inputs;
    memset(out, 0, attention->out.inputs * sizeof(float));
    for (size_t head = 0; head < attention->heads; head++) {
        Softmax *whole = softmax_at(job, row, head, first);
        for (size_t slot = first + 1; slot < end; slot++) {
            const Softmax *part = softmax_at(job, row, head, slot);
            if (part->total != 0) arithmetic->merge(whole, part->peak, part->total, part->sums, size);
        }
        arithmetic->add_scaled(out + head * size, whole->sums, size, 1 / whole->total);
    }
    return out;
}

static float *run_attention(Step *step, const Block *block) {
    const Attention *attention = block->op;
    Attending job = {
        .step = step,
        .attention = attention,
        .state = &block->state,
        .padded_size = round_up(attention->head_width, HEAD_STEP),
        .group = attention->heads / attention->kv_heads,
        .projected = project_hidden(step, &block->input_norm, &attention->in, NULL),
    };
    if (!job.projected || !store_keys_and_values(&job)) return NULL;
    drop_rows(step, block->width, &job.projected, attention->in.outputs);
    job.attended = reserve(step, INPUTS, step->rows, attention->out.inputs * sizeof(float));
    if (!job.attended || (step->rows && !attend_all(&job))) return NULL;
    return project_to_outputs(step, &attention->out, attended_row, &job);
}

const OpKind attention_op = {"attention", sizeof(Attention), read_attention, run_attention};
