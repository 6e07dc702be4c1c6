#include "records.h"

#define MAX_COUNT (1 << 30) /* of anything that a record counts */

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

typedef struct {
    const float *values; /* NULL for None */
    size_t count;
} Vector;

static int read_vector(PyObject *object, void *vector) {
    char *bytes = NULL;
    Py_ssize_t size = 0;
    if (object != Py_None && PyBytes_AsStringAndSize(object, &bytes, &size) < 0) return 0;
    *(Vector *)vector = (Vector){(const float *)bytes, (size_t)size / sizeof(float)};
    return check(object == Py_None || (size && ((uintptr_t)bytes | (size_t)size) % sizeof(float) == 0),
                 "a vector does not hold whole floats");
}

static bool absent_or_of(Vector vector, size_t count) {
    return !vector.values || vector.count == count;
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

static bool norm_fits(const Norm *norm, size_t width) {
    return !norm->weight || norm->width == width;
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
    if (!is_record(record) || !PyArg_ParseTuple(record, "O!O", &PyTuple_Type, &parts, &tag))
        return 0;
    projection->tag = tag;
    projection->count = (size_t)PyTuple_Size(parts);
    if (!check(projection->count && projection->count <= MAX_PARTS,
               "a projection has one to three matrices"))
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
    return 1;
}

static bool head_norm_fits(const Norm *norm, size_t heads, size_t head_size) {
    return norm_fits(norm, head_size) || norm_fits(norm, heads * head_size);
}

static bool read_attention(PyObject *record, Attention *a) {
    Vector frequencies;
    if (!is_record(record) ||
        !PyArg_ParseTuple(record, "O&O&O&O&O&O&fO&O&O&fO&O&fO&", read_projection, &a->in,
                          read_projection, &a->out, read_count, &a->heads, read_count, &a->kv_heads,
                          read_count, &a->head_size, read_count, &a->layer, &a->scale, read_norm,
                          &a->query_norm, read_norm, &a->key_norm, read_vector, &frequencies,
                          &a->rope_factor, read_flag, &a->neighbours, read_flag, &a->causal, &a->cap,
                          read_count, &a->window))
        return false;
    a->frequencies = frequencies.values;
    a->pairs = frequencies.count;
    size_t size = a->head_size;
    return check(size && size <= MAX_HEAD_SIZE, "the heads are too large") &&
           check(a->kv_heads && a->heads % a->kv_heads == 0, "the heads do not form equal groups") &&
           check(holds(a->in.outputs, a->heads + 2 * a->kv_heads, size) &&
                     holds(a->out.inputs, a->heads, size) && a->out.outputs == a->in.inputs,
                 "the projections do not fit the heads") &&
           check(head_norm_fits(&a->query_norm, a->heads, size) &&
                     head_norm_fits(&a->key_norm, a->kv_heads, size),
                 "a norm does not fit the heads") &&
           check(2 * a->pairs <= size, "RoPE turns more than a head");
}

int read_feed_forward(PyObject *record, void *result) {
    FeedForward *network = result;
    size_t activation;
    if (!is_record(record) ||
        !PyArg_ParseTuple(record, "O&O&O&", read_projection, &network->in, read_projection,
                          &network->out, read_count, &activation) ||
        !check(activation < ACTIVATIONS, "no such activation"))
        return 0;
    network->activation = (Activation)activation;
    size_t inner = network->out.inputs;
    return check((network->in.outputs == inner || network->in.outputs == 2 * inner) &&
                     network->out.outputs == network->in.inputs,
                 "the projections of a feed-forward network do not fit each other");
}

static bool read_mixture(PyObject *record, Mixture *m, FeedForward *shared) {
    PyObject *shared_record, *tag;
    if (!is_record(record) ||
        !PyArg_ParseTuple(record, "O&O&O&O&OO", read_projection, &m->router, read_count, &m->experts,
                          read_count, &m->top_k, read_flag, &m->renormalize, &shared_record, &tag))
        return false;
    m->tag = tag;
    m->shared = shared_record == Py_None ? NULL : shared;
    return (!m->shared || (read_feed_forward(shared_record, shared) &&
                           check(shared->in.inputs == m->router.inputs,
                                 "the shared expert has the wrong width"))) &&
           check(m->top_k && m->top_k <= m->experts, "top_k is not from 1 to the experts") &&
           check(m->router.outputs == m->experts || (m->shared && m->router.outputs == m->experts + 1),
                 "the router does not fit the experts");
}

int read_block(PyObject *record, void *result) {
    HeldBlock *held = memset(result, 0, sizeof(HeldBlock));
    Block *block = &held->block;
    PyObject *attention, *network, *mixture;
    if (!is_record(record) ||
        !PyArg_ParseTuple(record, "OOOO&O&O&f", &attention, &network, &mixture, read_norm,
                          &block->input_norm, read_norm, &block->output_norm, read_norm,
                          &block->sum_norm, &block->residual_scale) ||
        !check((attention != Py_None) + (network != Py_None) + (mixture != Py_None) == 1,
               "a block has one transform"))
        return 0;
    if (attention != Py_None) {
        if (!read_attention(attention, &held->attention)) return 0;
        block->attention = &held->attention;
        block->width = held->attention.in.inputs;
    } else if (network != Py_None) {
        if (!read_feed_forward(network, &held->feed_forward)) return 0;
        block->feed_forward = &held->feed_forward;
        block->width = held->feed_forward.in.inputs;
    } else {
        if (!read_mixture(mixture, &held->mixture, &held->feed_forward)) return 0;
        block->mixture = &held->mixture;
        block->width = held->mixture.router.inputs;
    }
    return check(norm_fits(&block->input_norm, block->width) &&
                     norm_fits(&block->output_norm, block->width) &&
                     norm_fits(&block->sum_norm, block->width),
                 "a norm does not fit the block");
}
