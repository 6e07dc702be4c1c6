/* The Python bindings of the forward pass; _runtime.pyi lists them. */
#include "host.h"

#define BLOCK_CAPSULE "llama_convert.native.Block"
#define MAX_POSITION (1 << 24) /* the last that f32 holds exactly, for RoPE */

/* A capsule's context is the record that its contents point into. */
static void release_record(PyObject *capsule) {
    PyMem_Free(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

/* The capsule holds a copy of the dict, which nothing else can change. */
static PyObject *hold(PyObject *dict, void *(*read)(PyObject *), const char *name) {
    PyObject *record = check(PyDict_Check(dict), "expected a dict") ? PyDict_Copy(dict) : NULL;
    void *contents = record ? read(record) : NULL;
    PyObject *capsule = contents ? PyCapsule_New(contents, name, release_record) : NULL;
    if (capsule) PyCapsule_SetContext(capsule, Py_NewRef(record));
    else PyMem_Free(contents);
    Py_XDECREF(record);
    return capsule;
}

BINDING(check_block) {
    BEGIN(1);
    return call.failed ? NULL : hold(*values, read_block, BLOCK_CAPSULE);
}

BINDING(check_expert) {
    BEGIN(1);
    return call.failed ? NULL : hold(*values, read_expert, EXPERT_CAPSULE);
}

BINDING(runtime_limits) {
    BEGIN(0);
    if (call.failed) return NULL;
    return Py_BuildValue("iiiiiii", SPAN, KEY_GROUP, HEAD_STEP, RECURRENCE_TILE, MAX_HEAD_WIDTH,
                         MAX_STATE_DEPTH, MAX_POSITION);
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

/* What the blocks need of one kind of state. */
typedef struct {
    bool is_used;
    uint64_t size; /* in items of a page, or of the recurrent state */
    size_t window; /* the widest */
} Needs;

/* What `run_blocks` holds while it runs. */
typedef struct {
    const Block **blocks;
    Sequence *sequences;
    Py_buffer *views;
    uint16_t **pages;
    size_t block_count, sequence_count, view_count, page_count, width, least_row_width;
    Needs pools[MAX_POOLS], recurrent;
} Run;

static void release_run(Run *run) {
    while (run->view_count) PyBuffer_Release(&run->views[--run->view_count]);
    PyMem_Free((void *)run->blocks);
    PyMem_Free(run->sequences);
    PyMem_Free(run->views);
    PyMem_Free(run->pages);
}

static bool add_needs(Run *run, const BlockState *state) {
    if (state->kind == STATELESS) return true;
    Needs *needs = state->kind == RECURRENT ? &run->recurrent : &run->pools[state->pool];
    if (!check(state->kind == BORROWED || state->offset >= needs->size,
               "the states of two blocks overlap")) return false;
    size_t window = state->window ? state->window : MAX_POSITION;
    uint64_t end = (uint64_t)state->offset + state->size;
    *needs = (Needs){true, end > needs->size ? end : needs->size, max_size(needs->window, window)};
    return true;
}

static bool read_blocks(Run *run, PyObject *tuple) {
    run->block_count = (size_t)PyTuple_Size(tuple);
    if (!(run->blocks = PyMem_Calloc(run->block_count, sizeof *run->blocks)))
        return PyErr_NoMemory();
    for (size_t i = 0; i < run->block_count; i++) {
        const Block *block = run->blocks[i] =
            PyCapsule_GetPointer(PyTuple_GetItem(tuple, (Py_ssize_t)i), BLOCK_CAPSULE);
        if (!block || !check(!i || block->width == run->width, "the blocks differ in width") ||
            !add_needs(run, &block->state))
            return false;
        run->width = block->width;
        run->least_row_width = max_size(max_size(run->least_row_width, block->width),
                                        block->carried_at + block->carried);
    }
    return check(run->block_count, "there are no blocks");
}

static void *read_state(Run *run, PyObject *buffer, const Needs *needs, size_t item_bytes) {
    Py_buffer *view = &run->views[run->view_count];
    if (PyObject_GetBuffer(buffer, view, PyBUF_WRITABLE) < 0) return NULL;
    run->view_count++;
    bool fits = view->buf && (size_t)view->len / item_bytes >= needs->size &&
                (uintptr_t)view->buf % item_bytes == 0;
    return check(fits, "a page or a recurrent state is too small or not aligned") ? view->buf : NULL;
}

/* Pages that lie wholly before the window are not looked at. */
static bool read_pages(Run *run, Sequence *sequence, size_t pool, PyObject *tuple) {
    const Needs *needs = &run->pools[pool];
    size_t first = sequence->start < needs->window ? 0 : (sequence->start + 1 - needs->window) / SPAN;
    size_t end = divide_up(sequence->start + sequence->rows, SPAN);
    if (!check(PyTuple_Check(tuple) && (size_t)PyTuple_Size(tuple) >= end,
               "a sequence has too few pages"))
        return false;
    uint16_t **pages = sequence->pages[pool] = run->pages + run->page_count;
    run->page_count += end;
    for (size_t i = first; i < end; i++)
        if (!(pages[i] = read_state(run, PyTuple_GetItem(tuple, (Py_ssize_t)i), needs, sizeof **pages)))
            return false;
    return true;
}

static bool read_states(Run *run, Sequence *sequence, PyObject *pools, PyObject *recurrent) {
    bool is_whole = !run->recurrent.is_used || recurrent != Py_None;
    if (run->recurrent.is_used && is_whole &&
        !(sequence->recurrent = read_state(run, recurrent, &run->recurrent, sizeof(float))))
        return false;
    for (Py_ssize_t pool = 0; pool < MAX_POOLS; pool++) {
        if (!run->pools[pool].is_used) continue;
        PyObject *pages = pool < PyTuple_Size(pools) ? PyTuple_GetItem(pools, pool) : Py_None;
        if (pages == Py_None) is_whole = false;
        else if (!read_pages(run, sequence, (size_t)pool, pages)) return false;
    }
    return check(is_whole || !sequence->start, "a sequence without its state must start at 0");
}

/* Each sequence is (rows, start, kept, each pool's pages or None, recurrent state or None). */
static bool read_sequences(Run *run, PyObject *tuple, size_t rows) {
    run->sequence_count = (size_t)PyTuple_Size(tuple);
    if (!(run->sequences = PyMem_Calloc(run->sequence_count, sizeof(Sequence))))
        return PyErr_NoMemory();
    size_t total = 0, pages = 0, pools_used = 0;
    for (size_t pool = 0; pool < MAX_POOLS; pool++) pools_used += run->pools[pool].is_used;
    for (size_t i = 0; i < run->sequence_count; i++) {
        PyObject *record = PyTuple_GetItem(tuple, (Py_ssize_t)i), *pools, *recurrent;
        int count, start, kept;
        if (!check(PyTuple_Check(record), "expected a tuple") ||
            !PyArg_ParseTuple(record, "iiiO!O", &count, &start, &kept, &PyTuple_Type, &pools,
                              &recurrent) ||
            !check(count > 0 && start >= 0 && count <= MAX_POSITION - start && kept >= 0 &&
                       kept <= count,
                   "a sequence's positions are out of range"))
            return false;
        run->sequences[i] =
            (Sequence){.rows = (size_t)count, .start = (size_t)start, .kept = (size_t)kept};
        total += (size_t)count;
        pages += pools_used * divide_up((size_t)(start + count), SPAN);
    }
    if (!check(total == rows, "the sequences and the hidden state differ in rows")) return false;
    run->views = PyMem_Calloc(pages + run->sequence_count, sizeof *run->views);
    run->pages = PyMem_Calloc(pages, sizeof *run->pages);
    if (!run->views || !run->pages) return PyErr_NoMemory();
    for (size_t i = 0; i < run->sequence_count; i++) {
        PyObject *record = PyTuple_GetItem(tuple, (Py_ssize_t)i);
        if (!read_states(run, &run->sequences[i], PyTuple_GetItem(record, 3), PyTuple_GetItem(record, 4)))
            return false;
    }
    return true;
}

BINDING(run_blocks) {
    BEGIN(7);
    Run run = {0};
    size_t rows;
    PyObject *blocks = read_tuple(&call), *result = NULL;
    call.failed = call.failed || !read_blocks(&run, blocks);
    size_t row_width = read_size(&call);
    require(&call, row_width >= run.least_row_width, "the rows are too narrow for the blocks");
    float *hidden = read_rows(&call, PyBUF_WRITABLE, row_width, &rows);
    PyObject *sequences = read_tuple(&call);
    call.failed = call.failed || !read_sequences(&run, sequences, rows);
    size_t threads = read_size(&call);
    PyObject *hook = read_object(&call), *fetch = read_object(&call);
    if (!call.failed) {
        PythonHost host;
        Step step = begin_step(&host, hook, fetch, threads);
        step.hidden = hidden;
        step.rows = rows;
        step.row_width = row_width;
        step.sequences = run.sequences;
        step.sequence_count = run.sequence_count;
        run_blocks(&step, run.blocks, run.block_count);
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
    step.row_width = projection.inputs;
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
    Normalizing job = {step.arithmetic, &norm, x, x, norm.width, norm.width};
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
    METHOD(runtime_limits),
    {NULL, NULL, 0, NULL},
};
