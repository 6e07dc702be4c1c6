/* The Python bindings of the rounding; _rounding.pyi lists them. */
#include "../bindings.h"
#include "rounding.h"

/* Call this with the GIL held. */
static const Rounders *selected_rounders(void) {
#ifdef X86_64
    const Kernels *kernels = selected_kernels();
    if (kernels == &avx512bw_kernels || kernels == &avx512vnni_kernels) return &avx512_rounders;
    if (kernels != &portable_kernels && kernels != &ssse3_kernels) return &avx2_rounders;
#endif
    return &baseline_rounders;
}

/* One argument: the id of a block type. */
static Search read_search(Arguments *call) {
    Search search;
    require(call, init_search(read_block_type(call), &search), "the type cannot be produced");
    return search;
}

BINDING(round_blocks) {
    BEGIN(5);
    const Search search = read_search(&call);
    const BlockType *type = search.type;
    Floats weights = read_floats(&call, PyBUF_SIMPLE);
    bool weighted = !skip_none(&call);
    Bytes importance = weighted ? read_bytes(&call, PyBUF_SIMPLE) : (Bytes){NULL, 0};
    Bytes blocks = read_bytes(&call, PyBUF_WRITABLE);
    size_t width = (size_t)type->weights, columns = importance.size / sizeof(float);
    require(&call,
            weights.count % width == 0 &&
                holds(blocks.size, weights.count / width, (size_t)type->bytes),
            "the floats and the blocks differ in number");
    require(&call,
            !weighted || (columns && importance.size % (width * sizeof(float)) == 0 &&
                          weights.count % columns == 0),
            "the importance is not one row of whole blocks");
    require(&call, apart(bytes_of(weights), blocks) && apart(importance, blocks),
            "the output overlaps an input");
    if (call.failed) return finish(&call, NULL);
    NearestJob job = {&search, weights, importance.bytes, columns, blocks.bytes};
    const Rounders *rounders = selected_rounders();
    const CommonKernels *kernels = selected_kernels()->common;
    QuantizeStatus status;
    WITHOUT_GIL(status = rounders->round_blocks(kernels, &job));
    return finish(&call, PyLong_FromLong(status));
}

/* Whether `order` lists each place in a block once, a group at a time, with each run as it
 * stands in the block. */
static bool is_order(const Search *search, const uint8_t *order) {
    bool seen[SUPER_BLOCK] = {false};
    const int group = search->group, run = (int)rounding_run(search->type);
    for (int i = 0; i < search->weights; i++) {
        int place = order[i], leader = order[i - i % group];
        if (place >= search->weights || seen[place] || place / group != leader / group ||
            place != order[i - i % run] / run * run + i % run)
            return false;
        seen[place] = true;
    }
    return true;
}

BINDING(round_with_feedback) {
    BEGIN(4);
    const Search search = read_search(&call);
    const BlockType *type = search.type;
    Bytes columns = read_bytes(&call, PyBUF_WRITABLE), plan = read_bytes(&call, PyBUF_SIMPLE);
    Bytes blocks = read_bytes(&call, PyBUF_WRITABLE);
    size_t width = (size_t)type->weights, row_bytes = width * sizeof(float);
    size_t rows = columns.size / row_bytes;
    require(&call, columns.size % row_bytes == 0 && holds(blocks.size, rows, (size_t)type->bytes),
            "the floats and the blocks differ in number");
    if (require(&call, plan.size == width + (1 + width) * row_bytes, "the plan is not one block's"))
        require(&call, is_order(&search, plan.bytes),
                "the order splits a group or repeats a column, or changes a run");
    require(&call, apart(columns, blocks) && apart(plan, blocks) && apart(plan, columns),
            "the output overlaps an input");
    if (call.failed) return finish(&call, NULL);
    const uint8_t *costs = plan.bytes + width;
    const uint8_t *feedback = costs + row_bytes;
    FeedbackJob job = {&search, rows, columns.bytes, plan.bytes, costs, feedback, blocks.bytes};
    const Rounders *rounders = selected_rounders();
    const CommonKernels *kernels = selected_kernels()->common;
    QuantizeStatus status;
    WITHOUT_GIL(status = rounders->round_with_feedback(kernels, &job));
    return finish(&call, PyLong_FromLong(status));
}

PyMethodDef rounding_methods[] = {
    METHOD(round_with_feedback),
    METHOD(round_blocks),
    {NULL, NULL, 0, NULL},
};
