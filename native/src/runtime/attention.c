/* An attention block: project, rotate and store, attend, and project again.
 *
 * Each span of positions gets a softmax of its own, and those of a query are merged in order. So
 * it changes no result whether one thread takes all of a query's spans or each takes some. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* POSIX, under -std=c11 */
#endif
#include "attention.h"

#define QUERIES_PER_ITEM 48 /* a multiple of a tile, that reads a span while it is in the cache */
#define MOST_ROWS_TO_SPLIT 4 /* with more, the queries alone give every thread work */
#define WORK_TO_SHARE (32 << 10) /* multiplications; fewer are done before a thread could help */

/* Some queries of one sequence that read the same keys. They are counted by row, then by head. */
struct Item {
    const Sequence *sequence;
    size_t kv_head, first_query, queries, first_span, end_span;
};

INLINE size_t padded_widths(const Heads *heads) {
    return round_up(heads->key_width, HEAD_STEP) + round_up(heads->value_width, HEAD_STEP);
}

void read_heads(Record *record, Block *block, Heads *heads) {
    Vector frequencies = take_vector(record, "rope");
    heads->frequencies = frequencies.values;
    heads->pairs = frequencies.count;
    heads->rope_factor = heads->pairs ? take_float(record, "rope_magnitude") : 1;
    heads->interleaved = take_flag(record, "interleaved");
    heads->scale = take_float(record, "scale");
    expect(record, heads->value_width && heads->key_width <= MAX_HEAD_WIDTH, "the heads are too large");
    expect(record, heads->kv_heads && heads->heads % heads->kv_heads == 0,
           "the heads do not form equal groups");
    expect(record, heads->rope_at + 2 * heads->pairs <= heads->key_width, "RoPE turns more than a head");
    block->state = (BlockState){heads->borrows ? BORROWED : PAGED, .window = heads->window,
                                .size = heads->kv_heads * SPAN * padded_widths(heads)};
}

INLINE size_t position_of(const Sequence *sequence, size_t row) {
    return sequence->start + row - sequence->first_row;
}

INLINE float *query_at(const Attending *job, size_t row, size_t head) {
    return job->projected + row * job->heads->row_width + head * job->heads->query_step;
}

INLINE Softmax *softmax_at(const Attending *job, size_t row, size_t head, size_t slot) {
    size_t index = (row * job->heads->heads + head) * job->slots + slot;
    return (Softmax *)(job->softmaxes + index * job->softmax_bytes);
}

INLINE size_t first_seen(const Heads *heads, size_t position) {
    return heads->window && position >= heads->window ? position + 1 - heads->window : 0;
}

/* Without a causal mask, the window reaches as far forwards as back. */
INLINE size_t end_seen(const Heads *heads, const Sequence *sequence, size_t position) {
    size_t end = sequence->start + sequence->rows;
    return heads->causal ? position + 1 : heads->window ? min_size(position + heads->window, end) : end;
}

static Span span_at(const Attending *job, const Sequence *sequence, size_t head, size_t number) {
    const Heads *heads = job->heads;
    size_t key = round_up(heads->key_width, HEAD_STEP), both = padded_widths(heads);
    uint16_t **pages = sequence->pages[job->block->state.pool], *keys, *values;
    if (pages) {
        keys = pages[number] + job->block->state.offset + head * SPAN * both;
        values = keys + SPAN * key;
    } else {
        size_t positions = round_up(sequence->start + sequence->rows, KEY_GROUP); /* dropped ones too */
        keys = job->temporary + (sequence->temporary_offset * heads->kv_heads + head * positions) * both;
        values = keys + positions * key + number * SPAN * (both - key);
        keys += number * SPAN * key;
    }
    return (Span){keys, values, heads->key_width, key, heads->value_width, both - key};
}

static void work_out_angles(void *context, size_t row) {
    const Attending *job = context;
    const Heads *heads = job->heads;
    float position = (float)position_of(job->step->sequence_of[row], row);
    float *cosines = job->rotations + 2 * row * heads->pairs;
    float *sines = cosines + heads->pairs;
    for (size_t i = 0; i < heads->pairs; i++) {
        /* The angle is rounded to f32, as it was when the model was trained. */
        cosine_and_sine(position * heads->frequencies[i], &cosines[i], &sines[i]);
        cosines[i] *= heads->rope_factor;
        sines[i] *= heads->rope_factor;
    }
}

static bool same_angles(const Heads *a, const Heads *b) {
    return a && a->frequencies == b->frequencies && a->rope_factor == b->rope_factor;
}

/* Normalise a query or key, unless the norm spans all the heads, and turn it. */
static void finish_head(const Attending *job, const Norm *norm, size_t row, float *head) {
    const Heads *heads = job->heads;
    const Arithmetic *arithmetic = job->step->arithmetic;
    const float *cosines = job->rotations + 2 * row * heads->pairs;
    Rotation rotation = {cosines, cosines + heads->pairs, heads->pairs, heads->interleaved};
    bool is_normed = norm->width == heads->key_width;
    if (is_normed && !heads->norms_follow_rope) arithmetic->normalize(norm, head, head);
    if (heads->pairs) arithmetic->rotate(&rotation, head + heads->rope_at);
    if (is_normed && heads->norms_follow_rope) arithmetic->normalize(norm, head, head);
}

static bool store_head(const Attending *job, size_t row, size_t head) {
    const Heads *heads = job->heads;
    const Step *step = job->step;
    const Sequence *sequence = step->sequence_of[row];
    size_t position = position_of(sequence, row), width = heads->key_width;
    float *carried = step->hidden + row * step->row_width + job->block->carried_at;
    float *key, *value, normed[MAX_HEAD_WIDTH];
    if (heads->borrows) {
        if (sequence->pages[job->block->state.pool]) return true;
        key = carried + 2 * head * width;
        value = key + width;
    } else {
        key = query_at(job, row, 0) + heads->keys_at + head * width;
        value = query_at(job, row, 0) + heads->values_at + head * heads->value_width;
        if (heads->value_norm.weight) { /* first, since the value may be the key */
            step->arithmetic->normalize(&heads->value_norm, value, normed);
            value = normed;
        }
        finish_head(job, &heads->key_norm, row, key);
    }
    if (heads->lends) {
        memcpy(carried + 2 * head * width, key, width * sizeof(float));
        memcpy(carried + (2 * head + 1) * width, value, width * sizeof(float));
    }
    Span span = span_at(job, sequence, head, position / SPAN);
    return step->arithmetic->store(&span, position % SPAN, key, value);
}

static void rotate_and_store(void *context, size_t row) {
    Attending *job = context;
    const Heads *heads = job->heads;
    const Arithmetic *arithmetic = job->step->arithmetic;
    float *queries = query_at(job, row, 0), *keys = queries + heads->keys_at, scale = heads->scale;
    if (heads->query_norm.width > heads->key_width) arithmetic->normalize(&heads->query_norm, queries, queries);
    if (heads->key_norm.width > heads->key_width) arithmetic->normalize(&heads->key_norm, keys, keys);
    if (heads->temperature != 0) {
        size_t laps = position_of(job->step->sequence_of[row], row) / heads->temperature_length;
        scale *= 1 + heads->temperature * portable_log1p((float)laps);
    }
    bool fits = true;
    for (size_t head = 0; head < heads->heads; head++) {
        finish_head(job, &heads->query_norm, row, query_at(job, row, head));
        fits &= arithmetic->round_query(query_at(job, row, head), heads->key_width, scale);
    }
    for (size_t head = 0; head < heads->kv_heads; head++) fits &= store_head(job, row, head);
    if (!fits) atomic_set(&job->out_of_range, 1);
}

static bool store_keys_and_values(Attending *job) {
    Step *step = job->step;
    const Heads *heads = job->heads;
    size_t temporary_positions = 0;
    for (size_t i = 0; i < step->sequence_count; i++) {
        Sequence *sequence = &step->sequences[i];
        sequence->temporary_offset = temporary_positions;
        if (!sequence->pages[job->block->state.pool])
            temporary_positions += round_up(sequence->rows, KEY_GROUP);
    }
    job->temporary = reserve(step, TEMPORARY_CACHE, temporary_positions,
                             heads->kv_heads * padded_widths(heads) * sizeof(uint16_t));
    job->rotations = reserve(step, ROTATIONS, step->rows, 2 * heads->pairs * sizeof(float));
    if (!job->temporary || !job->rotations) return false;
    if (heads->pairs && !same_angles(step->rotated_for, heads)) {
        for_each_row(step, work_out_angles, job, step->rows, 16 * heads->pairs);
        step->rotated_for = heads;
    }
    for_each_row(step, rotate_and_store, job, step->rows, 4 * heads->row_width);
    return !atomic_get(&job->out_of_range) || fail(step, OUT_OF_RANGE);
}

static void attend_item(void *context, size_t number) {
    const Attending *job = context;
    const Heads *heads = job->heads;
    const Item *item = &job->items[number];
    const Sequence *sequence = item->sequence;
    for (size_t span = item->first_span; span < item->end_span; span++) {
        Query queries[QUERIES_PER_ITEM];
        size_t count = 0, base = span * SPAN;
        for (size_t q = item->first_query; q < item->first_query + item->queries; q++) {
            size_t row = sequence->first_row + q / job->group;
            size_t head = item->kv_head * job->group + q % job->group;
            size_t position = position_of(sequence, row);
            size_t first = max_size(first_seen(heads, position), base);
            size_t end = min_size(end_seen(heads, sequence, position), base + SPAN);
            Softmax *softmax = softmax_at(job, row, head, job->slots > 1 ? span : 0);
            if (span == item->first_span) softmax->total = 0;
            if (first < end)
                queries[count++] = (Query){query_at(job, row, head), first - base, end - base, softmax};
        }
        Span cached = span_at(job, sequence, item->kv_head, span);
        job->step->arithmetic->attend(&cached, queries, count, heads->cap);
    }
}

/* The spans that some query of a sequence reads. */
static void spans_seen(const Heads *heads, const Sequence *sequence, size_t *first,
                       size_t *end) {
    *first = first_seen(heads, sequence->start) / SPAN;
    *end = divide_up(sequence->start + sequence->rows, SPAN);
}

/* Count the items, and list them if there is room for them yet. */
static size_t list_items(const Attending *job) {
    size_t count = 0;
    for (size_t i = 0; i < job->step->sequence_count; i++) {
        const Sequence *sequence = &job->step->sequences[i];
        size_t queries = sequence->rows * job->group, first, end;
        spans_seen(job->heads, sequence, &first, &end);
        size_t spans = job->slots > 1 ? 1 : end - first;
        for (size_t head = 0; head < job->heads->kv_heads; head++)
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
    const Heads *heads = job->heads;
    size_t longest = 0;
    for (size_t i = 0; i < step->sequence_count; i++)
        longest = max_size(longest, step->sequences[i].start + step->sequences[i].rows);
    job->slots = step->rows <= MOST_ROWS_TO_SPLIT ? divide_up(longest, SPAN) : 1;
    job->softmax_bytes = sizeof(Softmax) + heads->value_width * sizeof(float);
    job->softmaxes =
        reserve(step, SOFTMAXES, step->rows * job->slots, heads->heads * job->softmax_bytes);
    job->items = reserve(step, ATTENTION_ITEMS, list_items(job), sizeof(Item));
    if (!job->softmaxes || !job->items) return false;
    bool shared = step->rows * longest > WORK_TO_SHARE / (heads->heads * heads->key_width);
    run_parallel(attend_item, job, list_items(job), shared ? step->threads : 1);
    return true;
}

bool attend_rows(Attending *job) {
    Step *step = job->step;
    const Heads *heads = job->heads;
    job->group = heads->heads / heads->kv_heads;
    if (!job->projected || !store_keys_and_values(job)) return false;
    drop_rows(step, &job->projected, heads->row_width);
    job->attended = reserve(step, INPUTS, step->rows, heads->heads * heads->value_width * sizeof(float));
    return job->attended && (!step->rows || attend_all(job));
}

const float *attended_row(void *context, size_t row) {
    static const float nothing[MAX_HEAD_WIDTH]; /* a sink's value */
    const Attending *job = context;
    const Heads *heads = job->heads;
    const Arithmetic *arithmetic = job->step->arithmetic;
    size_t size = heads->value_width, first = 0, end = 1;
    if (job->slots > 1) spans_seen(heads, job->step->sequence_of[row], &first, &end);
    const float *gates = query_at(job, row, 0) + heads->gates_at;
    float *out = job->attended + row * heads->heads * size;
    memset(out, 0, heads->heads * size * sizeof(float));
    for (size_t head = 0; head < heads->heads; head++) {
        Softmax *whole = softmax_at(job, row, head, first);
        for (size_t slot = first + 1; slot < end; slot++) {
            const Softmax *part = softmax_at(job, row, head, slot);
            if (part->total != 0) arithmetic->merge(whole, part->peak, part->total, part->sums, size);
        }
        if (heads->sinks) arithmetic->merge(whole, heads->sinks[head], 1, nothing, size);
        float weight = 1 / whole->total;
        if (heads->gate == BY_HEAD) weight = times_sigmoid(weight, gates[head]);
        arithmetic->add_scaled(out + head * size, whole->sums, size, weight);
        if (heads->gate == IN_QUERY || heads->gate == BY_ELEMENT)
            arithmetic->gate_by_sigmoid(out + head * size, gates + head * heads->query_step, size);
    }
    return out;
}

typedef struct {
    Projection in, out; /* `in` gives the queries, then the keys, the values and the gates */
    Heads heads;
    float ones[MAX_HEAD_WIDTH]; /* the weight of the values' norm */
} Attention;

static void read_attention(Record *record, Block *block, void *op) {
    static const char *const gates[] = {"none", "in_query", "by_element", "by_head", NULL};
    Attention *a = op;
    Heads *h = &a->heads;
    a->in = take_projection(record, "in");
    a->out = take_projection(record, "out");
    size_t heads = h->heads = take_count(record, "heads");
    size_t kv_heads = h->kv_heads = take_count(record, "kv_heads");
    size_t size = h->key_width = h->value_width = take_count(record, "head_width");
    h->query_norm = take_norm(record, "query_norm");
    h->key_norm = take_norm(record, "key_norm");
    h->norms_follow_rope = take_flag(record, "norms_follow_rope");
    h->causal = take_flag(record, "causal");
    h->cap = take_float(record, "cap");
    h->window = take_count(record, "window");
    h->temperature = take_float(record, "temperature");
    h->temperature_length = max_size(1, take_count(record, "temperature_length"));
    h->gate = take_choice(record, "gate", gates);
    h->sinks = take_flag(record, "has_sinks") ? take_floats(record, "sinks", heads) : NULL;
    h->lends = take_flag(record, "lends");
    h->borrows = take_is_given(record, "borrows");
    read_heads(record, block, h);
    h->interleaved ^= take_flag(record, "reordered");
    bool normed = take_flag(record, "normed_heads"), spans = take_flag(record, "norms_span_heads");
    bool normed_values = take_flag(record, "normed_values"), same = take_flag(record, "values_are_keys");
    if (!expect(record, normed_values || !same, "values that are keys need a norm")) return;

    for (size_t i = 0; i < size; i++) a->ones[i] = 1;
    if (normed_values) h->value_norm = (Norm){a->ones, NULL, size, h->query_norm.epsilon, false};
    if (h->lends || h->borrows) block->carried = 2 * kv_heads * size;
    uint64_t keys = h->borrows ? 0 : (uint64_t)kv_heads * size;
    uint64_t own_gates = h->gate == BY_ELEMENT ? (uint64_t)heads * size : h->gate == BY_HEAD ? heads : 0;
    h->query_step = h->gate == IN_QUERY ? 2 * size : size;
    h->keys_at = heads * h->query_step;
    h->values_at = h->keys_at + (same ? 0 : keys);
    h->gates_at = h->gate == IN_QUERY ? size : h->values_at + keys;
    h->row_width = a->in.outputs;
    expect(record,
           projects(&a->in, block->width, (uint64_t)heads * h->query_step + (same ? 1 : 2) * keys + own_gates) &&
               projects(&a->out, heads * size, block->width),
           "the projections do not fit the heads");
    expect(record,
           h->query_norm.width == normed * (spans ? heads : 1) * size &&
               h->key_norm.width == (normed && !h->borrows) * (spans ? kv_heads : 1) * size &&
               !(spans && (h->gate == IN_QUERY || h->norms_follow_rope || same)),
           "a norm does not fit the heads");
}

static float *run_attention(Step *step, const Block *block) {
    const Attention *a = block->op;
    float *projected = project_hidden(step, &block->input_norm, &a->in, NULL);
    Attending job = {.step = step, .block = block, .heads = &a->heads, .projected = projected};
    return attend_rows(&job) ? project_to_outputs(step, &a->out, attended_row, &job) : NULL;
}

const OpKind attention_op = {"attention", sizeof(Attention), read_attention, run_attention};
