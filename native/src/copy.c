/* Copying without caching the target, which avoids the read that precedes a cached write.
 * memcpy does that only for copies far larger than one checksummed piece. */
#include "arrays.h"

#define PREFETCH_BYTES 1024 /* the processor's own prefetching stops at each page */

void copy_uncached(const uint8_t *from, uint8_t *to, size_t size) {
    size_t done = 0;
#ifdef X86_64
    done = min_size(size, (CACHE_LINE - (uintptr_t)to % CACHE_LINE) % CACHE_LINE);
    memcpy(to, from, done);
    for (; size - done >= CACHE_LINE; done += CACHE_LINE) {
        if (size - done > PREFETCH_BYTES)
            _mm_prefetch((const char *)from + done + PREFETCH_BYTES, _MM_HINT_T0);
        UNROLL for (size_t i = 0; i < CACHE_LINE; i += sizeof(__m128i)) {
            __m128i bytes = _mm_loadu_si128((const __m128i *)(from + done + i));
            _mm_stream_si128((__m128i *)(to + done + i), bytes);
        }
    }
    _mm_sfence();
#endif
    memcpy(to + done, from + done, size - done);
}
