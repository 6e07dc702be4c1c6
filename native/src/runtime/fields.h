/* Taking an op's fields from the record that Python describes it in, by their names.
 *
 * After the first fault the record is marked as failed, and everything that is taken is zero. So a
 * reader need not stop early. A field that nothing takes is a fault too. */
#ifndef LC_RUNTIME_FIELDS_H
#define LC_RUNTIME_FIELDS_H

#include "step.h"

typedef struct {
    const float *values; /* NULL if there is none */
    size_t count;
} Vector;

/* None is 0 for these two. */
size_t take_count(Record *, const char *name);
float take_float(Record *, const char *name);
bool take_is_given(Record *, const char *name); /* whether it is other than None */
bool take_flag(Record *, const char *name);
/* Return the place of a string among `choices`, which end with NULL. */
size_t take_choice(Record *, const char *name, const char *const *choices);
/* These three may be absent, and are then all zeros. */
Vector take_vector(Record *, const char *name);
Norm take_norm(Record *, const char *name);
Projection take_projection(Record *, const char *name);

/* Return `count` projections, from a tuple. They live as long as the block. */
const Projection *take_projections(Record *, const char *name, size_t count);
/* Return the values of a vector that must be there. */
const float *take_floats(Record *, const char *name, size_t count);

/* Return whether the record is sound so far. It fails with `message` if the condition is false. */
bool expect(Record *, bool condition, const char *message);

INLINE bool norm_fits(const Norm *norm, size_t width) {
    return !norm->weight || norm->width == width;
}

INLINE bool absent_or_of(Vector vector, size_t count) {
    return !vector.values || vector.count == count;
}

/* Whether a projection is there, and takes and gives these widths. */
INLINE bool projects(const Projection *projection, size_t inputs, uint64_t outputs) {
    return projection->count && projection->inputs == inputs && projection->outputs == outputs;
}

#endif
