/* The Python bindings of the forward pass; _runtime.pyi lists them. */
#include "host.h"

#define BLOCK_CAPSULE "llama_convert.native.Block"
#define MAX_POSITION (1 << 24) /* the last that f32 holds exactly, for RoPE */
#define MAX_CHOICES (1u << 31) /* of experts, by all the rows of a step */

/* A capsule's context is the record that its contents point into. */
static void release_record(PyObject *capsule) {
    PyMem_Free(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

static PyObject *hold(PyObject *record, int (*read)(PyObject *, void *), size_t bytes,
                      const char *name) {
    void *contents = PyMem_Malloc(bytes);
    if (!contents) return PyErr_NoMemory();
    PyObject *capsule = read(record, contents) ? PyCapsule_New(contents, name, release_record) : NULL;
    if (capsule) PyCapsule_SetContext(capsule, Py_NewRef(record));
    else PyMem_Free(contents);
    return capsule;
}

BINDING(check_block) {
    BEGIN(1);
    return call.failed ? NULL : hold(*values, read_block, sizeof(HeldBlock), BLOCK_CAPSULE);
}

BINDING(check_expert) {
    BEGIN(1);
    return call.failed ? NULL : hold(*values, read_feed_forward, sizeof(FeedForward), EXPERT_CAPSULE);
}

static void read_record(Arguments *call, int (*read)(PyObject *, void *), void *result) {
    call->failed = call->failed || !read(read_object(call), result);
}

static PyObject *read_tuple(Arguments *call) {
    PyObject *tuple = read_object(call);
    return require(call, tuple && PyTuple_Check(tuple), "expected a tuple") ? tuple : NULL;
}

static float *read_rows(Arguments *call, int flags, size_t width, size_t *rows) {
    Bytes buffer = read_bytes(call, flags);
    *rows = call->failed ? 0 : buffer.size / sizeof(float) / width;
    require(call,
            buffer.size == *rows * width * sizeof(float) &&
                (uintptr_t)buffer.bytes % sizeof(float) == 0,
            "the buffer does not hold whole, aligned rows");
    return (float *)buffer.bytes;
}

/* What `run_blocks` holds while it runs. */
typedef struct {
    const Block **blocks;
    Sequence *sequences;
    Py_buffer *views;
    uint16_t **pages;
    size_t block_count, sequence_count, page_count;
    size_t width, top_k;
    double page_bytes; /* the least that the blocks need; a double, which cannot overflow */
} Run;

static void release_run(Run *run) {
    while (run->page_count) PyBuffer_Release(&run->views[--run->page_count]);
    PyMem_Free((void *)run->blocks);
    PyMem_Free(run->sequences);
    PyMem_Free(run->views);
    PyMem_Free(run->pages);
}

static bool read_blocks(Run *run, PyObject *tuple) {
    run->block_count = (size_t)PyTuple_Size(tuple);
    if (!(run->blocks = PyMem_Calloc(run->block_count, sizeof *run->blocks)))
        return PyErr_NoMemory();
    for (size_t i = 0; i < run->block_count; i++) {
        const HeldBlock *held =
            PyCapsule_GetPointer(PyTuple_GetItem(tuple, (Py_ssize_t)i), BLOCK_CAPSULE);
        if (!held || !check(!i || held->block.width == run->width, "the blocks differ in width"))
            return false;
        run->blocks[i] = &held->block;
        run->width = held->block.width;
        run->top_k = max_size(run->top_k, held->mixture.top_k);
        const Attention *a = &held->attention;
        double bytes = ((double)a->layer + 1) * (double)a->kv_heads * 2 * SPAN *
                       (double)round_up(a->head_size, HEAD_STEP) * sizeof(uint16_t);
        if (bytes > run->page_bytes) run->page_bytes = bytes;
    }
    return check(run->block_count, "there are no blocks");
}

static bool read_pages(Run *run, Sequence *sequence, PyObject *tuple) {
    size_t count = divide_up(sequence->start + sequence->rows, SPAN);
    if (!check(PyTuple_Check(tuple) && (size_t)PyTuple_Size(tuple) >= count,
               "a sequence has too few pages"))
        return false;
    sequence->pages = run->pages + run->page_count;
    for (size_t i = 0; i < count; i++) {
        Py_buffer *view = &run->views[run->page_count];
        if (PyObject_GetBuffer(PyTuple_GetItem(tuple, (Py_ssize_t)i), view, PyBUF_WRITABLE) < 0)
            return false;
        run->pages[run->page_count++] = view->buf;
        if (!check((double)view->len >= run->page_bytes && (uintptr_t)view->buf % sizeof(uint16_t) == 0,
                   "a page is too small or not aligned"))
            return false;
    }
    return true;
}

/* Each sequence is (rows, start, pages or None). */
static bool read_sequences(Run *run, PyObject *tuple, size_t rows) {
    run->sequence_count = (size_t)PyTuple_Size(tuple);
    if (!(run->sequences = PyMem_Calloc(run->sequence_count, sizeof(Sequence))))
        return PyErr_NoMemory();
    size_t first_row = 0, pages = 0;
    for (size_t i = 0; i < run->sequence_count; i++) {
        PyObject *record = PyTuple_GetItem(tuple, (Py_ssize_t)i), *cache;
        int count, start;
        if (!check(PyTuple_Check(record), "expected a tuple") ||
            !PyArg_ParseTuple(record, "iiO", &count, &start, &cache) ||
            !check(count > 0 && start >= 0 && count <= MAX_POSITION - start &&
                       (cache != Py_None || !start),
                   "a sequence's positions are out of range"))
            return false;
        run->sequences[i] = (Sequence){first_row, (size_t)count, (size_t)start, NULL, 0};
        first_row += (size_t)count;
        pages += divide_up((size_t)(start + count), SPAN);
    }
    if (!check(first_row == rows && rows < MAX_CHOICES / max_size(1, run->top_k),
               "the sequences and the hidden state differ in rows"))
        return false;
    run->views = PyMem_Calloc(pages, sizeof *run->views);
    run->pages = PyMem_Calloc(pages, sizeof *run->pages);
    if (!run->views || !run->pages) return PyErr_NoMemory();
    for (size_t i = 0; i < run->sequence_count; i++) {
        PyObject *cache = PyTuple_GetItem(PyTuple_GetItem(tuple, (Py_ssize_t)i), 2);
        if (cache != Py_None && !read_pages(run, &run->sequences[i], cache)) return false;
    }
    return true;
}

BINDING(run_blocks) {
    BEGIN(7);
    Run run = {0};
    size_t rows;
    PyObject *blocks = read_tuple(&call), *result = NULL;
    call.failed = call.failed || !read_blocks(&run, blocks);
    float *hidden = read_rows(&call, PyBUF_WRITABLE, run.width, &rows);
    PyObject *sequences = read_tuple(&call);
    call.failed = call.failed || !read_sequences(&run, sequences, rows);
    size_t kept = read_size(&call), threads = read_size(&call);
    PyObject *tap = read_object(&call), *fetch = read_object(&call);
    if (!call.failed &&
        check(kept == rows || (kept < rows && run.sequence_count == 1 && run.sequences->pages),
              "only one sequence with a cache can drop rows")) {
        PythonHost host;
        Step step = begin_step(&host, tap, fetch, threads);
        step.hidden = hidden;
        step.rows = rows;
        step.sequences = run.sequences;
        step.sequence_count = run.sequence_count;
        run_blocks(&step, run.blocks, run.block_count, kept);
        result = end_step(&step);
    }
    release_run(&run);
    return finish(&call, result);
}

BINDING(project_rows) {
    BEGIN(4);
    Projection projection = {0};
    size_t rows, out_rows;
    read_record(&call, read_projection, &projection);
    float *x = read_rows(&call, PyBUF_SIMPLE, projection.inputs, &rows);
    float *out = read_rows(&call, PyBUF_WRITABLE, projection.outputs, &out_rows);
    size_t threads = read_size(&call);
    if (!require(&call, rows == out_rows, "the input and the output differ in rows"))
        return finish(&call, NULL);
    PythonHost host;
    Step step = begin_step(&host, Py_None, Py_None, threads);
    step.hidden = x;
    step.rows = rows;
    const Norm none = {0};
    if (rows) project_hidden(&step, &none, &projection, out);
    return finish(&call, end_step(&step));
}

static void normalize_in_place(void *normalizing, size_t row) { normalized_row(normalizing, row); }

BINDING(normalize_rows) {
    BEGIN(3);
    Norm norm = {0};
    size_t rows;
    read_record(&call, read_norm, &norm);
    require(&call, norm.weight, "expected a norm");
    float *x = read_rows(&call, PyBUF_WRITABLE, norm.width, &rows);
    size_t threads = read_size(&call);
    if (call.failed) return finish(&call, NULL);
    PythonHost host;
    Step step = begin_step(&host, Py_None, Py_None, threads);
    Normalizing job = {step.arithmetic, &norm, x, x, norm.width};
    for_each_row(&step, normalize_in_place, &job, rows, norm.width);
    return finish(&call, end_step(&step));
}

BINDING(soft_cap) {
    BEGIN(2);
    size_t size;
    float *x = read_rows(&call, PyBUF_WRITABLE, 1, &size), cap = read_float(&call);
    if (call.failed) return finish(&call, NULL);
    PythonHost host;
    Step step = begin_step(&host, Py_None, Py_None, 1);
    step.arithmetic->soft_cap(x, size, cap);
    return finish(&call, end_step(&step));
}

PyMethodDef runtime_methods[] = {
    METHOD(check_block),  METHOD(check_expert),   METHOD(run_blocks),
    METHOD(project_rows), METHOD(normalize_rows), METHOD(soft_cap),
    {NULL, NULL, 0, NULL},
};
