#include "kernels.h"
size_t supported_kernels(const Kernels *tables[MAX_ISAS]) {
    tables[0] = &portable_kernels;
    return 1;
}
