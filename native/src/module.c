/* The extension module, and its settings: the ISA and the threads. _core.pyi lists the bindings. */
#include "bindings.h"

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

static PyMethodDef methods[] = {
    METHOD(supported_isas),
    METHOD(select_isa),
    METHOD(isa),
    METHOD(usable_cores),
    METHOD(limit_cores),
    METHOD(team_is_resting),
    METHOD(share_threads),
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
        init_grids();
        supported_count = supported_kernels(supported);
        selected = supported[supported_count - 1];
    }
    PyObject *module = PyModule_Create(&definition);
#define ADD(constant) (PyModule_AddIntMacro(module, constant) == 0)
#define ADD_ALL(functions) (PyModule_AddFunctions(module, functions) == 0)
    if (module && !(ADD(F32) && ADD(F16) && ADD(BF16) && ADD(I8) && ADD(I16) && ADD(QUANTIZED) &&
                    ADD(NOT_FINITE) && ADD(SCALE_OVERFLOW) && ADD_ALL(array_methods) &&
                    ADD_ALL(file_methods) && ADD_ALL(matrix_methods) &&
                    ADD_ALL(rounding_methods) && ADD_ALL(runtime_methods)))
        Py_CLEAR(module);
#ifdef Py_GIL_DISABLED /* every binding already does its work without the GIL */
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
