/* What the files of Python bindings share. Each binding checks every size and releases the GIL. */
#ifndef LC_BINDINGS_H
#define LC_BINDINGS_H

#include <Python.h>

#include "product.h"
#include "threads.h"

/* Reading a call's arguments. After the first failure every reader does nothing, so a binding
 * reads them all, asks `require` about their sizes, and checks for failure once. */

#define MAX_BUFFERS 3 /* that one call holds */

typedef struct {
    PyObject *const *next;
    Py_buffer views[MAX_BUFFERS];
    int held;
    bool failed; /* and an exception is set */
} Arguments;

typedef struct {
    uint8_t *bytes;
    size_t size;
} Bytes;

static inline void begin(Arguments *call, PyObject *const *values, Py_ssize_t count,
                         Py_ssize_t expected) {
    call->next = values;
    call->held = 0;
    call->failed = count != expected;
    if (call->failed)
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, count);
}

/* Release the buffers and pass `result` on. */
static inline PyObject *finish(Arguments *call, PyObject *result) {
    while (call->held) PyBuffer_Release(&call->views[--call->held]);
    return result;
}

static inline bool require(Arguments *call, bool condition, const char *message) {
    if (!call->failed && !condition) {
        PyErr_SetString(PyExc_ValueError, message);
        call->failed = true;
    }
    return !call->failed;
}

static inline PyObject *read_object(Arguments *call) { return call->failed ? NULL : *call->next++; }

static inline bool skip_none(Arguments *call) {
    if (call->failed || *call->next != Py_None) return false;
    call->next++;
    return true;
}

static inline size_t read_size(Arguments *call) {
    if (call->failed) return 0;
    size_t value = PyLong_AsSize_t(read_object(call));
    call->failed = value == (size_t)-1 && PyErr_Occurred();
    return call->failed ? 0 : value;
}

static inline int read_choice(Arguments *call, size_t choices) {
    size_t value = read_size(call);
    return require(call, value < choices, "no such choice") ? (int)value : 0;
}

static inline BlockTypeId read_block_type(Arguments *call) {
    return (BlockTypeId)read_choice(call, BLOCK_TYPES);
}

static inline float read_float(Arguments *call) {
    if (call->failed) return 0;
    double value = PyFloat_AsDouble(read_object(call));
    call->failed = value == -1 && PyErr_Occurred();
    return (float)value;
}

/* `flags` is PyBUF_SIMPLE or PyBUF_WRITABLE; both demand C-contiguous memory. */
static inline Bytes read_bytes(Arguments *call, int flags) {
    Bytes result = {NULL, 0};
    if (call->failed) return result;
    Py_buffer *view = &call->views[call->held];
    call->failed = PyObject_GetBuffer(read_object(call), view, flags) < 0;
    if (call->failed) return result;
    call->held++;
    result.bytes = view->buf;
    result.size = (size_t)view->len;
    return result;
}

/* Two arguments: a type and a buffer. */
static inline Floats read_floats(Arguments *call, int flags) {
    FloatType type = (FloatType)read_choice(call, FLOAT_TYPES);
    Bytes buffer = read_bytes(call, flags);
    require(call, buffer.size % float_bytes(type) == 0, "the buffer does not hold whole floats");
    Floats result = {type, buffer.bytes, buffer.size / float_bytes(type)};
    return result;
}

/* Two arguments: rows and run. */
static inline Tiling read_tiling(Arguments *call) {
    Tiling tiling;
    tiling.rows = read_size(call);
    tiling.run = read_size(call);
    bool blocks = (tiling.rows == 4 || tiling.rows == 8 || tiling.rows == 16) &&
                  (tiling.run == BLOCK_RUN || tiling.run == SCALE_BYTES);
    bool intgemm =
        tiling.rows == INTGEMM_ROWS && (tiling.run == 16 || tiling.run == 32 || tiling.run == 64);
    require(call, blocks || intgemm || (tiling.rows == 1 && tiling.run == 0), "no such tiling");
    return tiling;
}

static inline Bytes bytes_of(Floats floats) {
    Bytes result = {floats.bytes, floats.count * float_bytes(floats.type)};
    return result;
}

static inline bool apart(Bytes a, Bytes b) {
    uintptr_t first = (uintptr_t)a.bytes, second = (uintptr_t)b.bytes;
    return !a.size || !b.size || first + a.size <= second || second + b.size <= first;
}

/* Whether `size` is exactly `count` items, without a product that could overflow. */
static inline bool holds(size_t size, size_t count, size_t item) {
    return size % item == 0 && size / item == count;
}

#define BINDING(name)                                                                              \
    static PyObject *py_##name(PyObject *module, PyObject *const *values, Py_ssize_t count)
#define BEGIN(expected)                                                                            \
    Arguments call;                                                                                \
    (void)module;                                                                                  \
    begin(&call, values, count, expected)
#define WITHOUT_GIL(statement)                                                                     \
    do {                                                                                           \
        PyThreadState *state = PyEval_SaveThread();                                                \
        uint64_t float_mode = enter_default_floats();                                              \
        statement;                                                                                 \
        leave_default_floats(float_mode);                                                          \
        PyEval_RestoreThread(state);                                                               \
    } while (0)

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))py_##name, METH_FASTCALL, NULL}

#define OVERLAP "the input and the output overlap"
#define MATRIX_CAPSULE "llama_convert.native.Matrix"

/* A matrix that was checked once, and the buffer that keeps its bytes alive. */
typedef struct {
    Matrix matrix;
    Bytes slab;
    Py_buffer view;
} HeldMatrix;

/* One argument: a matrix that one of the bindings in matrix_bindings.c returned. */
static inline const HeldMatrix *read_matrix(Arguments *call) {
    if (call->failed) return NULL;
    const HeldMatrix *held = PyCapsule_GetPointer(read_object(call), MATRIX_CAPSULE);
    call->failed = !held;
    return held;
}

/* The table of the ISA in use. Call this with the GIL held. */
const Kernels *selected_kernels(void);

extern PyMethodDef array_methods[], file_methods[], matrix_methods[], rounding_methods[],
    runtime_methods[];

#endif
