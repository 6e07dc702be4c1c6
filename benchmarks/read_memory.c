/* Read memory and do nothing else. memory.py builds this for the CPU that it runs on. */
#include <stddef.h>
#include <stdint.h>

typedef uint64_t Line __attribute__((vector_size(64)));

/* Read `streams` equal parts of the lines side by side, fetching `ahead` lines early unless that
 * is 0. The result only keeps the compiler from leaving the reads out. */
static inline uint64_t read_streams(const Line *lines, size_t count, size_t streams, size_t ahead) {
    Line seen = {0};
    size_t part = count / streams;
    for (size_t i = 0; i < part; i++) {
#pragma GCC unroll 4 /* the hardware tells streams apart by the instruction that reads them */
        for (size_t stream = 0; stream < streams; stream++) {
            if (ahead) __builtin_prefetch(lines + stream * part + i + ahead);
            seen |= lines[stream * part + i];
        }
    }
    return seen[0] | seen[1] | seen[2] | seen[3] | seen[4] | seen[5] | seen[6] | seen[7];
}

uint64_t read_lines(const Line *lines, size_t count, size_t streams, size_t ahead) {
    if (streams == 1) return read_streams(lines, count, 1, ahead);
    if (streams == 2) return read_streams(lines, count, 2, ahead);
    return read_streams(lines, count, 4, ahead);
}
