/* The Python bindings that describe, expand and multiply matrices; _core.pyi lists them. */
#include "bindings.h"

static void release_matrix(PyObject *capsule) {
    HeldMatrix *held = PyCapsule_GetPointer(capsule, MATRIX_CAPSULE);
    PyBuffer_Release(&held->view);
    PyMem_Free(held);
}

/* Wrap a matrix whose bytes are the call's one buffer, which the result then owns. */
static PyObject *hold_matrix(Arguments *call, Matrix matrix, Bytes slab) {
    HeldMatrix *held = PyMem_Malloc(sizeof *held);
    if (!held) return finish(call, PyErr_NoMemory());
    *held = (HeldMatrix){matrix, slab, call->views[0]};
    PyObject *capsule = PyCapsule_New(held, MATRIX_CAPSULE, release_matrix);
    if (capsule) return capsule;
    PyMem_Free(held);
    return finish(call, NULL);
}

/* Finish a matrix of an intgemm type, or of blocks with a scale plane. */
static PyObject *hold_planes(Arguments *call, Matrix m, Bytes slab) {
    bool blocks = m.type == BLOCKS;
    require(call,
            m.tiling.rows == 1 || (blocks ? m.tiling.run == BLOCK_RUN : m.tiling.run > BLOCK_RUN),
            "the tiling belongs to another type");
    if (!require(call,
                 m.outputs && m.inputs && m.inputs <= MAX_INPUTS && !(blocks && m.inputs % BLOCK),
                 "the type cannot hold this shape"))
        return finish(call, NULL);
    m.row_bytes = blocks ? m.inputs / BLOCK * tiled_bytes(&block_types[m.block_type])
                         : round_up(m.inputs * integer_bytes(m.type), CACHE_LINE);
    m.scale_row_bytes = blocks ? m.inputs / BLOCK * SCALE_BYTES : 0;
    size_t rows_held = slab.size / (m.row_bytes + m.scale_row_bytes) / ROW_GROUP * ROW_GROUP;
    if (!require(call, m.outputs <= rows_held, "the buffer is too short for the matrix"))
        return finish(call, NULL);
    m.data = slab.bytes;
    m.scales = slab.bytes + round_up(m.outputs, ROW_GROUP) * m.row_bytes;
    return hold_matrix(call, m, slab);
}

BINDING(intgemm_matrix) {
    BEGIN(8);
    Matrix m = {.type = (WeightType)read_choice(&call, INTGEMM_TYPES)};
    Bytes slab = read_bytes(&call, PyBUF_SIMPLE);
    m.outputs = read_size(&call);
    m.inputs = read_size(&call);
    m.tiling = read_tiling(&call);
    m.multiplier = read_float(&call);
    m.activation_multiplier = read_float(&call);
    return hold_planes(&call, m, slab);
}

BINDING(scale_plane_matrix) {
    BEGIN(6);
    Matrix m = {.type = BLOCKS, .block_type = read_block_type(&call)};
    require(&call, block_types[m.block_type].scale_plane, "the type has no scale plane");
    Bytes slab = read_bytes(&call, PyBUF_SIMPLE);
    m.outputs = read_size(&call);
    m.inputs = read_size(&call);
    m.tiling = read_tiling(&call);
    return hold_planes(&call, m, slab);
}

BINDING(float_matrix) {
    BEGIN(6);
    Floats floats = read_floats(&call, PyBUF_SIMPLE);
    Matrix m = {.type = FLOATS, .float_type = floats.type, .data = floats.bytes};
    m.scales = m.data; /* unused, but kernels add 0 to it */
    m.outputs = read_size(&call);
    m.inputs = read_size(&call);
    m.column_major = read_choice(&call, 2);
    m.fused = read_choice(&call, 2);
    if (!require(&call, m.outputs && m.inputs && holds(floats.count, m.outputs, m.inputs),
                 "the buffer does not hold a matrix of this shape"))
        return finish(&call, NULL);
    m.row_bytes = (m.column_major ? m.outputs : m.inputs) * float_bytes(floats.type);
    return hold_matrix(&call, m, bytes_of(floats));
}

static BlockTypeId read_gguf_type(Arguments *call) {
    BlockTypeId id = read_block_type(call);
    require(call, !block_types[id].scale_plane, "the type is not stored as GGUF's blocks");
    return id;
}

static size_t read_height(Arguments *call) {
    size_t height = read_size(call);
    require(call, height == 1 || height == 4 || height == 8 || height == 16, "no such tiling");
    return height;
}

BINDING(gguf_matrix) {
    BEGIN(5);
    Matrix m = {.type = BLOCKS, .block_type = read_gguf_type(&call)};
    const BlockType *type = &block_types[m.block_type];
    Bytes blocks = read_bytes(&call, PyBUF_SIMPLE);
    m.outputs = read_size(&call);
    m.inputs = read_size(&call);
    m.tiling.rows = read_height(&call);
    m.data = m.scales = blocks.bytes;
    m.row_bytes = m.inputs / type->weights * type->bytes;
    if (!require(&call,
                 m.outputs && m.inputs && m.inputs % type->weights == 0 &&
                     holds(blocks.size, m.outputs, m.row_bytes),
                 "the buffer does not hold a matrix of this shape"))
        return finish(&call, NULL);
    return hold_matrix(&call, m, blocks);
}

BINDING(retile_gguf_blocks) {
    BEGIN(5);
    BlockTypeId id = read_gguf_type(&call);
    Bytes blocks = read_bytes(&call, PyBUF_WRITABLE);
    size_t row_bytes = read_size(&call), old = read_height(&call), wanted = read_height(&call);
    size_t block_bytes = block_types[id].bytes;
    if (!require(&call, row_bytes && row_bytes % block_bytes == 0 && blocks.size % row_bytes == 0,
                 "the buffer does not hold whole rows of blocks"))
        return finish(&call, NULL);
    size_t rows = blocks.size / row_bytes / ROW_GROUP * ROW_GROUP;
    BlockRows stored = {blocks.bytes, old};
    bool done = true;
    if (rows) WITHOUT_GIL(done = retile_in_place(id, stored, rows, row_bytes, wanted));
    return finish(&call, done ? Py_NewRef(Py_None) : PyErr_NoMemory());
}

/* False at the first id that is out of range. Checking each as it is used is safe even if
 * another thread changes them. */
static bool gather_rows(const Matrix *matrix, Bytes ids, uint8_t *out) {
    for (size_t i = 0; i < ids.size / sizeof(uint64_t); i++) {
        uint64_t row;
        memcpy(&row, ids.bytes + i * sizeof row, sizeof row);
        if (row >= matrix->outputs) return false;
        dequantize_row(matrix, (size_t)row, out + i * matrix->inputs * sizeof(float));
    }
    return true;
}

BINDING(dequantize_rows) {
    BEGIN(3);
    const HeldMatrix *held = read_matrix(&call);
    Bytes ids = read_bytes(&call, PyBUF_SIMPLE), out = read_bytes(&call, PyBUF_WRITABLE);
    if (call.failed) return finish(&call, NULL);
    const Matrix *matrix = &held->matrix;
    require(&call,
            ids.size % sizeof(uint64_t) == 0 &&
                holds(out.size, ids.size / sizeof(uint64_t), matrix->inputs * sizeof(float)),
            "the ids and the output differ in length");
    if (!require(&call, apart(held->slab, out), OVERLAP)) return finish(&call, NULL);
    bool in_range;
    WITHOUT_GIL(in_range = gather_rows(matrix, ids, out.bytes));
    return finish(&call, PyBool_FromLong(in_range));
}

BINDING(matmul) {
    BEGIN(5);
    Bytes x = read_bytes(&call, PyBUF_SIMPLE), bias = {NULL, 0};
    const HeldMatrix *held = read_matrix(&call);
    bool biased = !skip_none(&call);
    if (biased) bias = read_bytes(&call, PyBUF_SIMPLE);
    Bytes out = read_bytes(&call, PyBUF_WRITABLE);
    size_t threads = read_size(&call);
    if (call.failed) return finish(&call, NULL);
    const Matrix *matrix = &held->matrix;
    size_t batch = x.size / (matrix->inputs * sizeof(float));
    require(&call, holds(x.size, batch, matrix->inputs * sizeof(float)),
            "x does not hold whole rows");
    require(&call, holds(out.size, batch, matrix->outputs * sizeof(float)),
            "out has the wrong size");
    require(&call, !biased || holds(bias.size, matrix->outputs, sizeof(float)),
            "bias has the wrong size");
    if (!require(&call, apart(out, x) && apart(out, bias) && apart(out, held->slab),
                 "out overlaps x, w or bias; give it memory of its own"))
        return finish(&call, NULL);
    const Kernels *kernels = selected_kernels();
    bool done;
    WITHOUT_GIL(done = matmul(kernels, matrix, x.bytes, batch, bias.bytes, out.bytes, threads));
    return finish(&call, done ? Py_NewRef(Py_None) : PyErr_NoMemory());
}

PyMethodDef matrix_methods[] = {
    METHOD(intgemm_matrix),
    METHOD(scale_plane_matrix),
    METHOD(float_matrix),
    METHOD(gguf_matrix),
    METHOD(retile_gguf_blocks),
    METHOD(dequantize_rows),
    METHOD(matmul),
    {NULL, NULL, 0, NULL},
};
