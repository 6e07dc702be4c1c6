/* Reading the records of native/runtime.py, and checking that their sizes agree.
 *
 * The results point into bytes and capsules that the record holds, so they stay valid while it
 * lives unchanged. Each reader returns 0, with an exception set, on failure. */
#ifndef LC_RUNTIME_RECORDS_H
#define LC_RUNTIME_RECORDS_H

#include "../bindings.h"
#include "fields.h"

int read_norm(PyObject *record_or_none, void *norm);
int read_projection(PyObject *, void *projection);
/* These return memory for PyMem_Free, or NULL. */
void *read_block(PyObject *dict);
void *read_expert(PyObject *dict);

/* Return `condition`, and raise ValueError if it is false. */
bool check(bool condition, const char *message);

#endif
