/* The Python bindings that cast, quantise and reorder whole arrays; _core.pyi lists them. */
#include "bindings.h"

BINDING(cast) {
    BEGIN(4);
    Floats from = read_floats(&call, PyBUF_SIMPLE), to = read_floats(&call, PyBUF_WRITABLE);
    require(&call, from.count == to.count, "the input and the output differ in length");
    if (!require(&call, apart(bytes_of(from), bytes_of(to)), OVERLAP)) return finish(&call, NULL);
    const Kernels *kernels = selected_kernels();
    bool fits;
    WITHOUT_GIL(fits = cast_floats(kernels, from, to));
    return finish(&call, PyBool_FromLong(fits));
}

BINDING(max_abs) {
    BEGIN(2);
    Floats from = read_floats(&call, PyBUF_SIMPLE);
    if (call.failed) return finish(&call, NULL);
    const Kernels *kernels = selected_kernels();
    double largest;
    WITHOUT_GIL(largest = largest_float(kernels, from));
    return finish(&call, PyFloat_FromDouble(largest));
}

/* Return a dict from each type's name to the fields of BlockType in kernels.py. */
BINDING(block_types) {
    BEGIN(0);
    PyObject *result = call.failed ? NULL : PyDict_New();
    for (int id = 0; result && id < BLOCK_TYPES; id++) {
        const BlockType *type = &block_types[id];
        const char *halves = type->exponent_scale ? "()" : has_offsets(type) ? "(ii)" : "(i)";
        PyObject *entry = Py_BuildValue("iiiiiNN", id, type->weights, type->bytes,
                                        (int)weights_per_scale(type), (int)rounding_run(type),
                                        PyBool_FromLong(type->scale_plane),
                                        Py_BuildValue(halves, type->scale_at, type->offset_at));
        if (!entry || PyDict_SetItemString(result, type->name, entry) < 0) Py_CLEAR(result);
        Py_XDECREF(entry);
    }
    return result;
}

static bool require_blocks(Arguments *call, const BlockType *type, Floats floats, Bytes blocks) {
    require(call, floats.count % type->weights == 0, "the floats do not fill whole blocks");
    require(call, holds(blocks.size, floats.count / type->weights, type->bytes),
            "the blocks and the floats differ in length");
    return require(call, apart(bytes_of(floats), blocks), OVERLAP);
}

BINDING(quantize_blocks) {
    BEGIN(4);
    BlockTypeId id = read_block_type(&call);
    Floats from = read_floats(&call, PyBUF_SIMPLE);
    Bytes blocks = read_bytes(&call, PyBUF_WRITABLE);
    require(&call, id == TYPE_q8_0 || id == TYPE_q4_0, "the type needs round_blocks");
    if (!require_blocks(&call, &block_types[id], from, blocks)) return finish(&call, NULL);
    const Kernels *kernels = selected_kernels();
    QuantizeStatus status;
    WITHOUT_GIL(status = floats_to_blocks(kernels, id, from, blocks.bytes));
    return finish(&call, PyLong_FromLong(status));
}

BINDING(dequantize_blocks) {
    BEGIN(4);
    BlockTypeId id = read_block_type(&call);
    Bytes blocks = read_bytes(&call, PyBUF_SIMPLE);
    Floats to = read_floats(&call, PyBUF_WRITABLE);
    require(&call, to.type == F32, "the output must be float32");
    if (!require_blocks(&call, &block_types[id], to, blocks)) return finish(&call, NULL);
    WITHOUT_GIL(blocks_to_floats(id, blocks.bytes, to.count / block_types[id].weights, to.bytes));
    return finish(&call, Py_NewRef(Py_None));
}

BINDING(quantize_integers) {
    BEGIN(5);
    WeightType type = (WeightType)read_choice(&call, INTGEMM_TYPES);
    Floats from = read_floats(&call, PyBUF_SIMPLE);
    float multiplier = read_float(&call);
    Bytes to = read_bytes(&call, PyBUF_WRITABLE);
    require(&call, holds(to.size, from.count, integer_bytes(type)),
            "the input and the output differ in length");
    if (!require(&call, apart(bytes_of(from), to), OVERLAP)) return finish(&call, NULL);
    const Kernels *kernels = selected_kernels();
    WITHOUT_GIL(floats_to_integers(kernels, type, from, multiplier, to.bytes));
    return finish(&call, Py_NewRef(Py_None));
}

BINDING(reorder) {
    BEGIN(7);
    Bytes from = read_bytes(&call, PyBUF_SIMPLE), to = read_bytes(&call, PyBUF_WRITABLE);
    size_t row_bytes = read_size(&call);
    Tiling old = read_tiling(&call), wanted = read_tiling(&call);
    size_t longer_run = max_size(1, max_size(old.run, wanted.run));
    require(&call, from.size == to.size, "the input and the output differ in length");
    require(&call, from.bytes == to.bytes || apart(from, to), OVERLAP);
    require(&call,
            !old.run || !wanted.run || old.run == wanted.run ||
                min_size(old.run, wanted.run) > BLOCK_RUN,
            "the tilings belong to different types");
    if (!require(&call, row_bytes && row_bytes % longer_run == 0, "a row does not hold whole runs"))
        return finish(&call, NULL);
    size_t rows = from.size / row_bytes;
    if (!require(&call, from.size % row_bytes == 0 && rows % max_size(old.rows, wanted.rows) == 0,
                 "the buffer does not hold whole tiles of rows"))
        return finish(&call, NULL);
    bool done = true;
    if (rows && from.bytes == to.bytes)
        WITHOUT_GIL(done = reorder_in_place(to.bytes, rows, row_bytes, old, wanted));
    else if (rows) WITHOUT_GIL(reorder_rows(from.bytes, to.bytes, rows, row_bytes, old, wanted));
    return finish(&call, done ? Py_NewRef(Py_None) : PyErr_NoMemory());
}

BINDING(copy_uncached) {
    BEGIN(2);
    Bytes from = read_bytes(&call, PyBUF_SIMPLE), to = read_bytes(&call, PyBUF_WRITABLE);
    require(&call, from.size == to.size, "the input and the output differ in length");
    if (!require(&call, apart(from, to), OVERLAP)) return finish(&call, NULL);
    if (from.size) WITHOUT_GIL(copy_uncached(from.bytes, to.bytes, from.size));
    return finish(&call, Py_NewRef(Py_None));
}

PyMethodDef array_methods[] = {
    METHOD(cast),
    METHOD(max_abs),
    METHOD(block_types),
    METHOD(quantize_blocks),
    METHOD(dequantize_blocks),
    METHOD(quantize_integers),
    METHOD(reorder),
    METHOD(copy_uncached),
    {NULL, NULL, 0, NULL},
};
