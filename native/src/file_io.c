/* Gathering evenly spaced runs from a file, as the columns of a transposed tensor lie. */
#include <Python.h>

#include <stdint.h>

#define MAX_TRANSFER (1 << 30) /* every system takes this much in one call */

/* read_some returns the bytes read, 0 at the end of the file, or minus the system's error code.
 * `file` is a HANDLE on Windows and a descriptor elsewhere. */
#ifdef _WIN32
#include <windows.h>

static int64_t read_some(intptr_t file, char *buffer, int64_t size, int64_t offset) {
    OVERLAPPED position = {0};
    position.Offset = (DWORD)offset;
    position.OffsetHigh = (DWORD)(offset >> 32);
    DWORD count;
    if (ReadFile((HANDLE)file, buffer, (DWORD)size, &count, &position)) return count;
    return GetLastError() == ERROR_HANDLE_EOF ? 0 : -(int64_t)GetLastError();
}

static PyObject *raise_system_error(int code) { return PyErr_SetFromWindowsErr(code); }
#else
#include <errno.h>
#include <unistd.h>

static int64_t read_some(intptr_t file, char *buffer, int64_t size, int64_t offset) {
    ssize_t count;
    do count = pread((int)file, buffer, (size_t)size, (off_t)offset);
    while (count < 0 && errno == EINTR);
    return count < 0 ? -errno : count;
}

static PyObject *raise_system_error(int code) {
    errno = code;
    return PyErr_SetFromErrno(PyExc_OSError);
}
#endif

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

/* Return the bytes read, or minus the system's error code. */
static int64_t read_runs(intptr_t file, char *buffer, int64_t size, int64_t offset, int64_t run,
                         int64_t stride) {
    int64_t done = 0, within_run = 0;
    while (done < size) {
        int64_t wanted = smaller(smaller(run - within_run, size - done), MAX_TRANSFER);
        int64_t count = read_some(file, buffer + done, wanted, offset + within_run);
        if (count <= 0) return count < 0 ? count : done;
        done += count;
        within_run += count;
        if (within_run == run) {
            if (stride > INT64_MAX - MAX_TRANSFER - offset) break; /* past the end of any file */
            offset += stride;
            within_run = 0;
        }
    }
    return done;
}

static PyObject *py_read_runs(PyObject *module, PyObject *arguments) {
    (void)module;
    Py_ssize_t file;
    PyObject *target;
    long long offset, run, stride;
    if (!PyArg_ParseTuple(arguments, "nOLLL", &file, &target, &offset, &run, &stride)) return NULL;
    if (offset < 0 || run <= 0 || stride < 0) {
        PyErr_SetString(PyExc_ValueError,
                        "a run cannot be empty, nor an offset or stride negative");
        return NULL;
    }
    Py_buffer view;
    if (PyObject_GetBuffer(target, &view, PyBUF_WRITABLE) < 0) return NULL;
    PyThreadState *state = PyEval_SaveThread();
    int64_t result = read_runs(file, view.buf, view.len, offset, run, stride);
    PyEval_RestoreThread(state);
    PyBuffer_Release(&view);
    return result < 0 ? raise_system_error((int)-result) : PyLong_FromLongLong(result);
}

PyMethodDef file_methods[] = {
    {"read_runs", py_read_runs, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
