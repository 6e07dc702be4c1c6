/* Fetching weights before a product needs them, so that memory and arithmetic overlap. */
#ifndef LC_PREFETCH_H
#define LC_PREFETCH_H

#include "../scalar.h"

/* Bytes. It covers a walk of the page tables as well as the wait for memory: with one page in place
 * of two, a Zen 5 in a virtual machine reads the k-quants a quarter slower. */
#define STREAM_AHEAD 8192

INLINE void fetch_bytes(const uint8_t *from, size_t count) {
    NO_UNROLL for (size_t line = 0; line < count; line += CACHE_LINE) prefetch(from, line);
}

/* One row of activations reads the weights once, in order. A step of that, from byte `start` to
 * `end` after `current`, fetches as many lines. */
INLINE void fetch_stream(const uint8_t *current, size_t start, size_t end) {
    UNROLL for (size_t line = round_up(start, CACHE_LINE); line < end; line += CACHE_LINE)
        prefetch(current, STREAM_AHEAD + line);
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
