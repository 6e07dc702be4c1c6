#include "host.h"

#include "../sync.h"

#define INTERRUPT_SECONDS 0.1 /* seldom, because taking the GIL may mean waiting for it */
#define MOST_SPARE_BYTES (16 << 20) /* above what network.py plans for a step */

/* The last step's memory, which saves the next one its page faults. The GIL guards it. */
static Workspace spare;

static void leave_python(PythonHost *host) {
    host->thread = PyEval_SaveThread();
    host->float_mode = enter_default_floats();
}

static PythonHost *enter_python(Host *base) {
    PythonHost *host = (PythonHost *)base;
    leave_default_floats(host->float_mode);
    PyEval_RestoreThread(host->thread);
    return host;
}

static bool check_interrupt(Host *base) {
    if (seconds() < ((PythonHost *)base)->checked_at + INTERRUPT_SECONDS) return true;
    PythonHost *host = enter_python(base);
    bool go_on = PyErr_CheckSignals() == 0;
    host->checked_at = seconds();
    leave_python(host);
    return go_on;
}

static bool call_hook(Host *base, const Projection *projection, const float *const *inputs,
                     size_t rows, const uint32_t *picks) {
    PythonHost *host = enter_python(base);
    size_t row_bytes = projection->inputs * sizeof(float);
    PyObject *x = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)(rows * row_bytes));
    PyObject *result = NULL;
    if (x) {
        for (size_t row = 0; row < rows; row++)
            memcpy(PyByteArray_AsString(x) + row * row_bytes, inputs[row], row_bytes);
        PyObject *picked =
            picks ? PyBytes_FromStringAndSize((const char *)picks, (Py_ssize_t)(rows * sizeof *picks))
                  : Py_NewRef(Py_None);
        if (picked) result = PyObject_CallFunctionObjArgs(host->hook, projection->tag, x, picked, NULL);
        Py_XDECREF(picked);
    }
    Py_XDECREF(x);
    Py_XDECREF(result);
    leave_python(host);
    return result != NULL;
}

static PyObject *list_of(const uint32_t *numbers, size_t count) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *number = PyLong_FromSize_t(numbers[i]);
        if (!number || PyList_SetItem(list, (Py_ssize_t)i, number) < 0) Py_CLEAR(list);
    }
    return list;
}

static bool read_experts(PyObject *tuple, size_t width, size_t count,
                         const FeedForward **found) {
    if (!check(PyTuple_Check(tuple) && (size_t)PyTuple_Size(tuple) == count,
               "expected a tuple with an entry for each wanted expert"))
        return false;
    const FeedForward *first = NULL;
    for (size_t i = 0; i < count; i++) {
        PyObject *entry = PyTuple_GetItem(tuple, (Py_ssize_t)i);
        found[i] = NULL;
        if (entry == Py_None) continue;
        if (!(found[i] = PyCapsule_GetPointer(entry, EXPERT_CAPSULE))) return false;
        if (!first) first = found[i];
        if (!check(found[i]->in.inputs == width &&
                       found[i]->in.outputs == first->in.outputs &&
                       found[i]->activation == first->activation &&
                       found[i]->out.inputs == first->out.inputs,
                   "an expert has the wrong shape"))
            return false;
    }
    return check(first, "expected at least one wanted expert");
}

static bool fetch_experts(Host *base, size_t layer, size_t width, const uint32_t *wanted,
                          size_t count, const FeedForward **found) {
    PythonHost *host = enter_python(base);
    Py_CLEAR(host->experts);
    PyObject *numbers = list_of(wanted, count);
    if (numbers)
        host->experts = PyObject_CallFunction(host->fetch, "nO", (Py_ssize_t)layer, numbers);
    Py_XDECREF(numbers);
    bool sound = host->experts && read_experts(host->experts, width, count, found);
    leave_python(host);
    return sound;
}

static const Arithmetic *arithmetic_for(const Kernels *kernels) {
#ifdef X86_64
    if (strncmp(kernels->name, "avx512", 6) == 0) return &avx512_arithmetic;
    if (strncmp(kernels->name, "avx", 3) == 0) return &avx2_arithmetic;
#endif
    (void)kernels;
    return &baseline_arithmetic;
}

Step begin_step(PythonHost *host, PyObject *hook, PyObject *fetch, size_t threads) {
    *host = (PythonHost){
        .host = {check_interrupt, hook == Py_None ? NULL : call_hook, fetch_experts},
        .hook = hook,
        .fetch = fetch,
        .checked_at = seconds(),
    };
    Step step = {
        .kernels = selected_kernels(),
        .arithmetic = arithmetic_for(selected_kernels()),
        .host = &host->host,
        .threads = threads ? threads : usable_cores(),
        .workspace = spare,
    };
    spare = (Workspace){0};
    leave_python(host);
    return step;
}

PyObject *end_step(Step *step) {
    PythonHost *host = enter_python(step->host);
    free_workspace(&spare); /* that of a step that ran meanwhile */
    /* Calibration's hooked steps are larger, and come by the hundred. Any other step frees theirs. */
    bool keep = step->host->hook || workspace_bytes(&step->workspace) <= MOST_SPARE_BYTES;
    spare = keep ? step->workspace : (Workspace){0};
    if (!keep) free_workspace(&step->workspace);
    Py_CLEAR(host->experts);
    if (step->status == OUT_OF_MEMORY) PyErr_NoMemory();
    if (step->status == OUT_OF_RANGE)
        PyErr_SetString(PyExc_FloatingPointError, "a key or value is NaN or too large for f16");
    return step->status == RUNNING ? Py_NewRef(Py_None) : NULL;
}
