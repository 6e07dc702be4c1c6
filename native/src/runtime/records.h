/* Reading the records of native/runtime.py, and checking that their sizes agree.
 *
 * The results point into the records, which are tuples of bytes and capsules, so they stay valid
 * and unchanged while the outermost tuple lives. Each reader is a converter for PyArg_ParseTuple:
 * it gives 0, with an exception set, on failure. */
#ifndef LC_RUNTIME_RECORDS_H
#define LC_RUNTIME_RECORDS_H

#include "../bindings.h"
#include "step.h"

typedef struct {
    Block block; /* which points to one of the rest */
    Attention attention;
    FeedForward feed_forward;
    Mixture mixture;
} HeldBlock;

int read_norm(PyObject *record_or_none, void *norm);
int read_projection(PyObject *, void *projection);
int read_feed_forward(PyObject *, void *feed_forward);
int read_block(PyObject *, void *held_block);

/* Give `condition`, and raise ValueError if it is false. */
bool check(bool condition, const char *message);

#endif
