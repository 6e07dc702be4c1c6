/* A step's way back into Python, while it runs without the GIL. */
#ifndef LC_RUNTIME_HOST_H
#define LC_RUNTIME_HOST_H

#include "records.h"

#define EXPERT_CAPSULE "llama_convert.native.Expert"

typedef struct {
    Host host;
    PyObject *hook, *fetch; /* functions, or None */
    PyObject *experts;     /* what `fetch` last gave */
    PyThreadState *thread;
    uint64_t float_mode;
    double checked_at; /* seconds */
} PythonHost;

/* Release the GIL, and give a step with no rows yet. `threads` 0 means every usable core. */
Step begin_step(PythonHost *, PyObject *hook, PyObject *fetch, size_t threads);
/* Take the GIL again, and give None, or NULL with the exception that the step's status calls for. */
PyObject *end_step(Step *);

#endif
