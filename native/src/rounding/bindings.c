/* The Python bindings of the quantisers; _rounding.pyi lists them. */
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

static const BlockType *read_block_type(Arguments *call) {
    PyObject *name = read_object(call);
    for (size_t i = 0; name && PyUnicode_Check(name) && i < block_type_count; i++)
        if (!PyUnicode_CompareWithASCIIString(name, block_types[i].name)) return &block_types[i];
    require(call, false, "no such block type");
    return block_types;
}

BINDING(round_blocks) {
    BEGIN(5);
    const BlockType *type = read_block_type(&call);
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
    Rounding job = {type, weights, importance.bytes, columns, blocks.bytes};
    const Rounders *rounders = selected_rounders();
    const Elementwise *kernels = selected_kernels()->elementwise;
    QuantizeStatus status;
    WITHOUT_GIL(status = rounders->round_blocks(kernels, &job));
    return finish(&call, PyLong_FromLong(status));
}

/* Whether `order` lists each place in a block once, a group at a time. */
static bool is_order(const BlockType *type, const uint8_t *order) {
    bool seen[MAX_BLOCK] = {false};
    for (int i = 0; i < type->weights; i++) {
        int place = order[i], leader = order[i - i % type->group];
        if (place >= type->weights || seen[place] || place / type->group != leader / type->group)
            return false;
        seen[place] = true;
    }
    return true;
}

BINDING(round_with_feedback) {
    BEGIN(4);
    const BlockType *type = read_block_type(&call);
    Bytes columns = read_bytes(&call, PyBUF_WRITABLE), plan = read_bytes(&call, PyBUF_SIMPLE);
    Bytes blocks = read_bytes(&call, PyBUF_WRITABLE);
    size_t width = (size_t)type->weights, row_bytes = width * sizeof(float);
    size_t rows = columns.size / row_bytes;
    require(&call, columns.size % row_bytes == 0 && holds(blocks.size, rows, (size_t)type->bytes),
            "the floats and the blocks differ in number");
    if (require(&call, plan.size == width + (1 + width) * row_bytes, "the plan is not one block's"))
        require(&call, is_order(type, plan.bytes), "the order splits a group or repeats a column");
    require(&call, apart(columns, blocks) && apart(plan, blocks) && apart(plan, columns),
            "the output overlaps an input");
    if (call.failed) return finish(&call, NULL);
    const uint8_t *costs = plan.bytes + width;
    Feedback job = {type, rows, columns.bytes, plan.bytes, costs, costs + row_bytes, blocks.bytes};
    const Rounders *rounders = selected_rounders();
    const Elementwise *kernels = selected_kernels()->elementwise;
    QuantizeStatus status;
    WITHOUT_GIL(status = rounders->round_with_feedback(kernels, &job));
    return finish(&call, PyLong_FromLong(status));
}

BINDING(group_size) {
    BEGIN(1);
    const BlockType *type = read_block_type(&call);
    return finish(&call, call.failed ? NULL : PyLong_FromLong(type->group));
}

PyMethodDef rounding_methods[] = {
    METHOD(group_size),
    METHOD(round_with_feedback),
    METHOD(round_blocks),
    {NULL, NULL, 0, NULL},
};
