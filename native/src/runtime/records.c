#include "records.h"

#define MAX_COUNT (1 << 30) /* of anything that a record counts */

static const OpKind *const op_kinds[] = {
    &attention_op,         &latent_attention_op, &feed_forward_op, &mixture_op,
    &short_convolution_op, &gated_delta_op,      &mamba2_op,       &layer_input_op,
};

bool check(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

static bool is_record(PyObject *object) {
    if (!PyTuple_Check(object)) PyErr_SetString(PyExc_TypeError, "expected a tuple");
    return PyTuple_Check(object);
}

static int read_count(PyObject *object, void *count) {
    size_t value = *(size_t *)count = PyLong_AsSize_t(object);
    return !PyErr_Occurred() && check(value <= MAX_COUNT, "a count is too large");
}

static int read_flag(PyObject *object, void *flag) {
    *(bool *)flag = object == Py_True;
    return check(object == Py_True || object == Py_False, "expected True or False");
}

static int read_vector(PyObject *object, void *vector) {
    char *bytes = NULL;
    Py_ssize_t size = 0;
    if (object != Py_None && PyBytes_AsStringAndSize(object, &bytes, &size) < 0) return 0;
    *(Vector *)vector = (Vector){(const float *)bytes, (size_t)size / sizeof(float)};
    return check(object == Py_None || (size && ((uintptr_t)bytes | (size_t)size) % sizeof(float) == 0),
                 "a vector does not hold whole floats");
}

int read_norm(PyObject *record, void *result) {
    Norm *norm = memset(result, 0, sizeof(Norm));
    Vector weight, bias;
    if (record == Py_None) return 1;
    if (!is_record(record) || !PyArg_ParseTuple(record, "O&O&fO&", read_vector, &weight, read_vector,
                                                &bias, &norm->epsilon, read_flag, &norm->centered))
        return 0;
    norm->weight = weight.values;
    norm->bias = bias.values;
    norm->width = weight.count;
    return check(weight.values && absent_or_of(bias, weight.count),
                 "a norm's weight and bias differ in length");
}

static bool read_linear(PyObject *record, Linear *linear) {
    PyObject *capsule;
    Vector bias;
    if (!is_record(record) || !PyArg_ParseTuple(record, "OO&", &capsule, read_vector, &bias))
        return false;
    const HeldMatrix *held = PyCapsule_GetPointer(capsule, MATRIX_CAPSULE);
    if (!held) return false;
    *linear = (Linear){&held->matrix, bias.values};
    return check(absent_or_of(bias, held->matrix.outputs), "a bias has the wrong length");
}

int read_projection(PyObject *record, void *result) {
    Projection *projection = memset(result, 0, sizeof(Projection));
    PyObject *parts, *tag;
    Vector order; /* of uint32 */
    if (!is_record(record) ||
        !PyArg_ParseTuple(record, "O!OO&", &PyTuple_Type, &parts, &tag, read_vector, &order))
        return 0;
    projection->tag = tag == Py_None ? NULL : tag;
    projection->order = (const uint32_t *)order.values;
    projection->count = (size_t)PyTuple_Size(parts);
    if (!check(projection->count && projection->count <= MAX_PARTS,
               "a projection has one to four matrices"))
        return 0;
    for (size_t i = 0; i < projection->count; i++) {
        if (!read_linear(PyTuple_GetItem(parts, (Py_ssize_t)i), &projection->parts[i])) return 0;
        const Matrix *matrix = projection->parts[i].matrix;
        if (!check(!i || matrix->inputs == projection->inputs,
                   "the matrices of a projection differ in their inputs"))
            return 0;
        projection->inputs = matrix->inputs;
        projection->outputs += matrix->outputs;
    }
    bool is_sound = absent_or_of(order, projection->outputs);
    for (size_t i = 0; i < order.count; i++) is_sound &= projection->order[i] < order.count;
    return check(is_sound, "the order does not fit the outputs");
}

struct Record {
    PyObject *whole, *untaken; /* dicts */
    bool failed;
};

bool expect(Record *record, bool condition, const char *message) {
    record->failed = record->failed || !check(condition, message);
    return !record->failed;
}

/* Return a field, or NULL if the record lacks it or has failed. */
static PyObject *take(Record *record, const char *name, bool required) {
    PyObject *field = record->failed ? NULL : PyDict_GetItemString(record->whole, name);
    if (field && PyDict_DelItemString(record->untaken, name) < 0) record->failed = true;
    if (!field && required && !record->failed) {
        PyErr_Format(PyExc_ValueError, "the record lacks '%s'", name);
        record->failed = true;
    }
    return record->failed ? NULL : field;
}

static void take_with(Record *record, const char *name, bool required,
                      int (*read)(PyObject *, void *), void *result, size_t bytes) {
    PyObject *field = take(record, name, required);
    if (field && field != Py_None) record->failed = !read(field, result);
    if (record->failed || !field || field == Py_None) memset(result, 0, bytes);
}

static int read_real(PyObject *object, void *real) {
    *(float *)real = (float)PyFloat_AsDouble(object);
    return !PyErr_Occurred();
}

#define DEFINE_TAKE(function, Type, read, required)                                                \
    Type function(Record *record, const char *name) {                                              \
        Type result;                                                                               \
        take_with(record, name, required, read, &result, sizeof result);                           \
        return result;                                                                             \
    }
DEFINE_TAKE(take_count, size_t, read_count, true)
DEFINE_TAKE(take_float, float, read_real, true)
DEFINE_TAKE(take_flag, bool, read_flag, true)
DEFINE_TAKE(take_vector, Vector, read_vector, false)
DEFINE_TAKE(take_norm, Norm, read_norm, false)
DEFINE_TAKE(take_projection, Projection, read_projection, false)

bool take_is_given(Record *record, const char *name) {
    PyObject *field = take(record, name, true);
    return field && field != Py_None;
}

const float *take_floats(Record *record, const char *name, size_t count) {
    Vector vector = take_vector(record, name);
    if (!record->failed && (!vector.values || vector.count != count)) {
        PyErr_Format(PyExc_ValueError, "the record's '%s' does not have %zu values", name, count);
        record->failed = true;
    }
    return vector.values;
}

const Projection *take_projections(Record *record, const char *name, size_t count) {
    PyObject *tuple = take(record, name, true);
    if (record->failed ||
        !expect(record, PyTuple_Check(tuple) && (size_t)PyTuple_Size(tuple) == count,
                "expected a projection for each head"))
        return NULL;
    /* The dict owns the memory, in the place of the tuple, which that memory points into. */
    PyObject *memory = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(count * sizeof(Projection)));
    PyObject *both = memory ? PyTuple_Pack(2, tuple, memory) : NULL;
    record->failed = !both || PyDict_SetItemString(record->whole, name, both) < 0;
    Projection *projections = record->failed ? NULL : (Projection *)PyBytes_AsString(memory);
    for (size_t i = 0; !record->failed && i < count; i++)
        record->failed = !read_projection(PyTuple_GetItem(tuple, (Py_ssize_t)i), projections + i);
    Py_XDECREF(memory);
    Py_XDECREF(both);
    return record->failed ? NULL : projections;
}

static bool is_text(PyObject *object, const char *text) {
    return object && PyUnicode_Check(object) && PyUnicode_CompareWithASCIIString(object, text) == 0;
}

size_t take_choice(Record *record, const char *name, const char *const *choices) {
    PyObject *field = take(record, name, true);
    for (size_t i = 0; choices[i]; i++)
        if (is_text(field, choices[i])) return i;
    if (field) PyErr_Format(PyExc_ValueError, "no such %s: %R", name, field);
    record->failed = true;
    return 0;
}

static Record open_record(PyObject *dict) {
    PyObject *untaken = PyDict_Copy(dict);
    return (Record){dict, untaken, !untaken};
}

/* Return `result`, or free it and return NULL if anything was amiss. */
static void *close_record(Record *record, void *result) {
    Py_ssize_t place = 0;
    PyObject *name;
    if (!record->failed && !result) PyErr_NoMemory();
    else if (!record->failed && PyDict_Next(record->untaken, &place, &name, NULL))
        PyErr_Format(PyExc_ValueError, "nothing reads the record's %R", name);
    Py_XDECREF(record->untaken);
    if (!PyErr_Occurred()) return result;
    PyMem_Free(result);
    return NULL;
}

void *read_block(PyObject *dict) {
    Record opened = open_record(dict), *record = &opened;
    PyObject *name = take(record, "kind", true);
    const OpKind *kind = NULL;
    for (size_t i = 0; i < sizeof op_kinds / sizeof *op_kinds; i++)
        if (is_text(name, op_kinds[i]->name)) kind = op_kinds[i];
    Block *block =
        expect(record, kind, "no such kind of op") ? PyMem_Calloc(1, sizeof(Block) + kind->bytes) : NULL;
    if (!block) return close_record(record, NULL);
    block->kind = kind;
    block->op = block + 1;
    block->layer = take_count(record, "layer");
    block->width = take_count(record, "width");
    block->input_norm = take_norm(record, "input_norm");
    block->output_norm = take_norm(record, "output_norm");
    block->sum_norm = take_norm(record, "sum_norm");
    block->residual_scale = take_float(record, "residual_scale");
    block->sum_scale = take_float(record, "sum_scale");
    expect(record,
           norm_fits(&block->input_norm, block->width) &&
               norm_fits(&block->output_norm, block->width) &&
               norm_fits(&block->sum_norm, block->width),
           "a norm does not fit the block");
    kind->read(record, block, block + 1);
    if (block->state.kind != STATELESS) block->state.offset = take_count(record, "offset");
    if (block->state.kind == PAGED || block->state.kind == BORROWED)
        block->state.pool = take_count(record, "pool");
    if (block->carried) block->carried_at = block->width + take_count(record, "carried_at");
    expect(record, block->state.pool < MAX_POOLS, "there are too many pools");
    return close_record(record, block);
}

void *read_expert(PyObject *dict) {
    Record record = open_record(dict);
    FeedForward *network = PyMem_Malloc(sizeof *network);
    if (network) read_feed_forward(&record, "expert_", read_activation(&record), network);
    return close_record(&record, network);
}
