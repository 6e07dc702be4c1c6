/* File reads whose loops would be too slow in Python. */
#ifndef LC_FILE_IO_H
#define LC_FILE_IO_H

#include <Python.h>

PyObject *py_read_runs(PyObject *module, PyObject *arguments);

#define READ_RUNS_METHOD {"read_runs", py_read_runs, METH_VARARGS, NULL}

#endif
