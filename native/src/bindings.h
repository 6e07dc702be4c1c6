/* What the files of Python bindings share. */
#ifndef LC_BINDINGS_H
#define LC_BINDINGS_H

#include "arguments.h"
#include "product.h"
#include "threads.h"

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

extern PyMethodDef matrix_methods[], rounding_methods[], runtime_methods[];

#endif
