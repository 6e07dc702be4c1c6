/* The Python bindings of the quantisers; _rounding.pyi lists them. */
#include "../bindings.h"

PyMethodDef rounding_methods[] = {
    {NULL, NULL, 0, NULL},
};
