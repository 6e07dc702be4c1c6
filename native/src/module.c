/* The Python bindings. Each checks every size and releases the GIL; _core.pyi lists them. */
#include "bindings.h"
#include "file_io.h"

static const Kernels *supported[MAX_ISAS], *selected;
static size_t supported_count;

const Kernels *selected_kernels(void) { return selected; }

BINDING(supported_isas) {
    BEGIN(0);
    PyObject *result = call.failed ? NULL : PyDict_New();
    for (size_t i = 0; result && i < supported_count; i++) {
        PyObject *layout = PyUnicode_FromString(supported[i]->layout);
        if (!layout || PyDict_SetItemString(result, supported[i]->name, layout) < 0)
            Py_CLEAR(result);
        Py_XDECREF(layout);
    }
    return result;
}

BINDING(select_isa) {
    BEGIN(1);
    int index = read_choice(&call, supported_count);
    if (call.failed) return NULL;
    selected = supported[index];
    return Py_NewRef(Py_None);
}

BINDING(isa) {
    BEGIN(0);
    return call.failed ? NULL : PyUnicode_FromString(selected->name);
}

BINDING(usable_cores) {
    BEGIN(0);
    return call.failed ? NULL : PyLong_FromSize_t(usable_cores());
}

BINDING(limit_cores) {
    BEGIN(1);
    size_t cores = read_size(&call);
    if (call.failed) return NULL;
    limit_cores(cores);
    return Py_NewRef(Py_None);
}

BINDING(team_is_resting) {
    BEGIN(0);
    return call.failed ? NULL : PyBool_FromLong(team_is_resting());
}

BINDING(share_threads) {
    BEGIN(1);
    size_t address = read_size(&call);
    if (call.failed) return NULL;
    share_threads((GompParallel)address);
    return Py_NewRef(Py_None);
}

BINDING(cast) {
    BEGIN(4);
    Floats from = read_floats(&call, PyBUF_SIMPLE), to = read_floats(&call, PyBUF_WRITABLE);
    require(&call, from.count == to.count, "the input and the output differ in length");
    if (!require(&call, apart(bytes_of(from), bytes_of(to)), OVERLAP)) return finish(&call, NULL);
    const Kernels *kernels = selected;
    bool fits;
    WITHOUT_GIL(fits = cast_floats(kernels, from, to));
    return finish(&call, PyBool_FromLong(fits));
}

BINDING(max_abs) {
    BEGIN(2);
    Floats from = read_floats(&call, PyBUF_SIMPLE);
    if (call.failed) return finish(&call, NULL);
    const Kernels *kernels = selected;
    double largest;
    WITHOUT_GIL(largest = largest_float(kernels, from));
    return finish(&call, PyFloat_FromDouble(largest));
}

/* Give each type's id, weights, bytes, group, whether it has a scale plane, and where its scale and
 * its offset lie if they are f16. */
BINDING(block_types) {
    BEGIN(0);
    PyObject *result = call.failed ? NULL : PyDict_New();
    for (int id = 0; result && id < BLOCK_TYPES; id++) {
        const BlockType *type = &block_types[id];
        const char *halves = type->exponent_scale ? "()" : has_offsets(type) ? "(ii)" : "(i)";
        PyObject *entry = Py_BuildValue("iiiiNN", id, type->weights, type->bytes, type->group,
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
    const Kernels *kernels = selected;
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
    const Kernels *kernels = selected;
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

static PyMethodDef methods[] = {
    READ_RUNS_METHOD,
    METHOD(supported_isas),
    METHOD(select_isa),
    METHOD(isa),
    METHOD(usable_cores),
    METHOD(limit_cores),
    METHOD(team_is_resting),
    METHOD(share_threads),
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

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "llama_convert.native._core",
    .m_size = -1,
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__core(void) {
    if (!selected) {
        if (!init_pool() || !init_scratch()) return PyErr_NoMemory();
        supported_count = supported_kernels(supported);
        selected = supported[supported_count - 1];
    }
    PyObject *module = PyModule_Create(&definition);
#define ADD(constant) (PyModule_AddIntMacro(module, constant) == 0)
    if (module && !(ADD(F32) && ADD(F16) && ADD(BF16) && ADD(I8) && ADD(I16) &&
                    ADD(QUANTIZED) && ADD(NOT_FINITE) && ADD(SCALE_OVERFLOW) &&
                    PyModule_AddFunctions(module, matrix_methods) == 0 &&
                    PyModule_AddFunctions(module, rounding_methods) == 0 &&
                    PyModule_AddFunctions(module, runtime_methods) == 0))
        Py_CLEAR(module);
#ifdef Py_GIL_DISABLED /* every binding already does its work without the GIL */
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
