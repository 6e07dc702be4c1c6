/* The Python bindings of the forward pass; _runtime.pyi lists them. */
#include "../bindings.h"

PyMethodDef runtime_methods[] = {
    {NULL, NULL, 0, NULL},
};
