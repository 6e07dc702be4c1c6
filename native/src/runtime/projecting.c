/* Projections in two phases: make and prepare the input rows, then share out all the products. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* POSIX, under -std=c11 */
#endif
#include "../sync.h"
#include "step.h"

#define SLICE_BYTES (256 << 10) /* of prepared rows, which an item reads again and again from L2 */
#define FREE_BATCH 3            /* rows whose arithmetic takes as long as fetching the weights */
/* Work is counted in weights fetched. */
#define LEAST_ITEM_WORK (32 << 10)
#define ITEMS_PER_THREAD 16 /* the last item leaves threads idle for 1/32 of the time */

/* One matrix of one job. Its items go through the outputs, one slice of the rows after another. */
typedef struct {
    const Linear *linear;
    const Job *job;
    float *out;
    size_t prepared_offset;
    bool prepares; /* its rows, unless an earlier matrix of the job has done so in the same way */
    size_t slice_rows, item_outputs, end_item;
} Product;

typedef struct {
    const Kernels *kernels;
    Product *products;
    size_t count;
    uint8_t *prepared;
    RowSource source;
    void *context;
    const float **inputs;
    Atomic out_of_memory;
} Plan;

static void prepare(void *context, size_t row) {
    const Plan *plan = context;
    const float *x = plan->inputs[row] = plan->source(plan->context, row);
    const Product *product = plan->products;
    while (row >= product->job->first_row + product->job->rows) product++;
    const Job *job = product->job;
    for (size_t part = 0; part < job->projection->count; part++, product++) {
        const Matrix *matrix = product->linear->matrix;
        size_t offset = product->prepared_offset + (row - job->first_row) * prepared_bytes(matrix);
        if (product->prepares)
            prepare_row(plan->kernels, matrix, (const uint8_t *)x, plan->prepared + offset);
    }
}

static void multiply(void *context, size_t item) {
    Plan *plan = context;
    const Product *product = plan->products;
    while (item >= product->end_item) product++;
    if (product > plan->products) item -= product[-1].end_item;
    const Matrix *matrix = product->linear->matrix;
    const float *bias = product->linear->bias;
    size_t per_slice = divide_up(matrix->outputs, product->item_outputs);
    size_t row = item / per_slice * product->slice_rows;
    size_t first = item % per_slice * product->item_outputs, stride = product->job->out_stride;
    Operands operands = {
        .prepared = plan->prepared + product->prepared_offset + row * prepared_bytes(matrix),
        .batch = min_size(product->slice_rows, product->job->rows - row),
        .bias = bias ? (const uint8_t *)(bias + first) : NULL,
        .out = (uint8_t *)(product->out + row * stride + first),
        .out_stride = stride * sizeof(float),
    };
    size_t count = min_size(product->item_outputs, matrix->outputs - first);
    if (!multiply_outputs(plan->kernels, matrix, first, count, operands))
        atomic_set(&plan->out_of_memory, 1);
}

/* List the products, and give the bytes of all their prepared rows. */
static size_t list_products(Plan *plan, const Job *jobs, size_t count) {
    size_t bytes = 0;
    for (const Job *job = jobs; job < jobs + count; job++) {
        float *out = job->out;
        for (size_t part = 0; part < job->projection->count; part++) {
            const Linear *linear = &job->projection->parts[part];
            Product *product = &plan->products[plan->count++];
            *product = (Product){linear, job, out, bytes, .prepares = true};
            for (const Product *earlier = product - part; earlier < product; earlier++)
                if (same_preparation(earlier->linear->matrix, linear->matrix)) {
                    product->prepared_offset = earlier->prepared_offset;
                    product->prepares = false;
                }
            if (product->prepares) bytes += job->rows * prepared_bytes(linear->matrix);
            out += linear->matrix->outputs;
        }
    }
    return bytes;
}

INLINE size_t work_per_output(const Product *product, size_t rows) {
    return product->linear->matrix->inputs * divide_up(rows, FREE_BATCH);
}

/* Cut the products into items of about equal work, and count them. */
static size_t share_out(Plan *plan, size_t threads) {
    size_t work = 0, items = 0;
    Product *end = plan->products + plan->count;
    for (const Product *product = plan->products; product < end; product++)
        work += product->linear->matrix->outputs * work_per_output(product, product->job->rows);
    size_t item_work = threads == 1 ? work : work / threads / ITEMS_PER_THREAD;
    item_work = max_size(item_work, LEAST_ITEM_WORK);
    for (Product *product = plan->products; product < end; product++) {
        const Matrix *matrix = product->linear->matrix;
        size_t rows = product->job->rows;
        size_t slices = divide_up(rows * prepared_bytes(matrix), SLICE_BYTES);
        size_t slice = round_up(divide_up(rows, slices), BATCH_STEP);
        size_t outputs = divide_up(item_work, work_per_output(product, min_size(slice, rows)));
        product->slice_rows = slice;
        product->item_outputs = round_up(outputs, OUTPUT_STEP);
        items += divide_up(rows, slice) * divide_up(matrix->outputs, product->item_outputs);
        product->end_item = items;
    }
    return items;
}

/* Only a few checkpoints interleave a matrix's parts, and GGUF none, so this takes one thread. */
static bool reorder(Step *step, const Job *job) {
    const Projection *projection = job->projection;
    float *products = reserve(step, REORDERED, projection->outputs, sizeof(float));
    for (size_t row = 0; products && row < job->rows; row++) {
        float *out = job->out + row * job->out_stride;
        memcpy(products, out, projection->outputs * sizeof(float));
        for (size_t i = 0; i < projection->outputs; i++) out[i] = products[projection->order[i]];
    }
    return products;
}

bool project(Step *step, const Job *jobs, size_t count, RowSource source, void *context) {
    size_t rows = jobs[count - 1].first_row + jobs[count - 1].rows;
    Plan plan = {
        .kernels = step->kernels,
        .products = reserve(step, PLAN, count, MAX_PARTS * sizeof(Product)),
        .source = source,
        .context = context,
        .inputs = reserve(step, ROW_INPUTS, rows, sizeof *plan.inputs),
    };
    if (!plan.products || !plan.inputs) return false;
    if (!(plan.prepared = reserve(step, PREPARED, list_products(&plan, jobs, count), 1)))
        return false;
    for_each_row(step, prepare, &plan, rows, 2 * jobs->projection->inputs);

    Host *host = step->host;
    for (const Job *job = jobs; host->hook && job < jobs + count; job++)
        if (job->projection->tag &&
            !host->hook(host, job->projection, plan.inputs + job->first_row, job->rows, job->picks))
            return fail(step, HOST_FAILED);

    run_parallel(multiply, &plan, share_out(&plan, step->threads), step->threads);
    for (const Job *job = jobs; job < jobs + count; job++)
        if (job->projection->order && !reorder(step, job)) return false;
    return !atomic_get(&plan.out_of_memory) || fail(step, OUT_OF_MEMORY);
}
