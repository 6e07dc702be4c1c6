/* Any tiling to any other, a group of rows at a time. */
#include "operations.h"
#include "threads.h"

INLINE size_t position(Tiling tiling, size_t row_bytes, size_t row, size_t column) {
    if (tiling.rows == 1) return row * row_bytes + column;
    return (row - row % tiling.rows) * row_bytes + column / tiling.run * tiling.rows * tiling.run +
           row % tiling.rows * tiling.run + column % tiling.run;
}

void reorder_rows(const uint8_t *from, uint8_t *to, size_t rows, size_t row_bytes, Tiling old,
                  Tiling wanted) {
    size_t step = min_size(old.run ? old.run : row_bytes, wanted.run ? wanted.run : row_bytes);
    for (size_t row = 0; row < rows; row++)
        for (size_t column = 0; column < row_bytes; column += step)
            memcpy(to + position(wanted, row_bytes, row, column),
                   from + position(old, row_bytes, row, column), step);
}

bool reorder_in_place(uint8_t *plane, size_t rows, size_t row_bytes, Tiling old, Tiling wanted) {
    size_t group = max_size(old.rows, wanted.rows);
    uint8_t *copy = thread_scratch(WEIGHT_SCRATCH, group * row_bytes);
    if (!copy) return false;
    for (size_t row = 0; row < rows; row += group) {
        memcpy(copy, plane + row * row_bytes, group * row_bytes);
        reorder_rows(copy, plane + row * row_bytes, group, row_bytes, old, wanted);
    }
    return true;
}
