/* Fetching weights before a product needs them, so that memory and arithmetic overlap. */
#ifndef LC_PREFETCH_H
#define LC_PREFETCH_H

#include "../scalar.h"

/* How many bytes ahead to prefetch. That must cover a walk of the page tables as well as the wait
 * for memory: with one page in place of two, a Zen 5 in a virtual machine reads the k-quants a
 * quarter slower. */
#define STREAM_AHEAD 8192

INLINE void prefetch_bytes(const uint8_t *from, size_t count) {
    NO_UNROLL for (size_t line = 0; line < count; line += CACHE_LINE) prefetch(from, line);
}

/* One row of activations reads the weights once, in order. A step that reads bytes `start` to `end`
 * after `current` prefetches the lines STREAM_AHEAD beyond those. */
INLINE void prefetch_stream(const uint8_t *current, size_t start, size_t end) {
    UNROLL for (size_t line = round_up(start, CACHE_LINE); line < end; line += CACHE_LINE)
        prefetch(current, STREAM_AHEAD + line);
}

/* A batch passes over a few rows of weights several times, and meanwhile prefetches the next. */
typedef struct {
    const uint8_t *current;
    size_t fetched, due, step; /* bytes from `current` */
} Prefetcher;

/* Spread the prefetching of the next `rows` evenly over `passes` through the `rows` at `current`.
 * Each step of a pass reads `step` bytes of every row. */
INLINE Prefetcher prefetch_next_rows(const uint8_t *current, size_t rows, size_t row_bytes,
                                     size_t step, size_t passes) {
    size_t next = rows * row_bytes;
    return (Prefetcher){current, next, next, divide_up(rows * step, passes)};
}

INLINE void prefetch_step(Prefetcher *prefetcher) {
    for (prefetcher->due += prefetcher->step; prefetcher->fetched < prefetcher->due;
         prefetcher->fetched += CACHE_LINE)
        prefetch(prefetcher->current, prefetcher->fetched);
}

#endif
