/* Fetching weights before a product needs them, so that memory and arithmetic overlap. */
#ifndef LC_FETCH_H
#define LC_FETCH_H

#include "scalar.h"

#define STREAM_AHEAD 4096 /* bytes: a page, since the hardware's own fetching stops at each */
/* Several streams keep the hardware busy by themselves, and would evict lines fetched earlier. */
#define SHARED_STREAM_AHEAD 512

/* One row of activations reads the weights once, in order, `bytes` at a step. */
INLINE void fetch_stream(const uint8_t *current, size_t bytes, size_t ahead) {
    UNROLL for (size_t line = 0; line < bytes; line += CACHE_LINE) prefetch(current, ahead + line);
}

/* A batch passes over a few rows of weights several times, and all the while fetches the next. */
typedef struct {
    const uint8_t *current;
    size_t fetched, due, step; /* bytes from `current` */
} Fetcher;

/* Follow `rows` at `current`, of which each of `passes` reads `step` bytes a row at a time. */
INLINE Fetcher fetch_following(const uint8_t *current, size_t rows, size_t row_bytes, size_t step,
                               size_t passes) {
    return (Fetcher){current, rows * row_bytes, rows * row_bytes, divide_up(rows * step, passes)};
}

INLINE void fetch_step(Fetcher *fetcher) {
    for (fetcher->due += fetcher->step; fetcher->fetched < fetcher->due;
         fetcher->fetched += CACHE_LINE)
        prefetch(fetcher->current, fetcher->fetched);
}

#endif
