/* Casting and quantising from any float type, by widening a little at a time. */
#include "arrays.h"

#define CHUNK 1024 /* floats: whole blocks, and few enough to stay in L1 */

typedef struct {
    const CommonKernels *kernels;
    Floats source;
    size_t first, count;
    const uint8_t *floats; /* elements first to first + count, as f32 */
    uint8_t space[CHUNK * sizeof(float) + CACHE_LINE];
} Chunks;

static void begin_chunks(Chunks *chunks, const Kernels *kernels, Floats source) {
    chunks->kernels = kernels->common;
    chunks->source = source;
    chunks->first = chunks->count = 0;
}

static bool next_chunk(Chunks *chunks) {
    Floats source = chunks->source;
    chunks->first += chunks->count;
    chunks->count = min_size(CHUNK, source.count - chunks->first);
    if (!chunks->count) return false;
    chunks->floats = source.bytes + chunks->first * float_bytes(source.type);
    if (source.type != F32) {
        uint8_t *aligned = chunks->space + (0 - (uintptr_t)chunks->space) % CACHE_LINE;
        chunks->kernels->widen(source.type, chunks->floats, chunks->count, aligned);
        chunks->floats = aligned;
    }
    return true;
}

bool cast_floats(const Kernels *kernels, Floats from, Floats to) {
    if (!from.count) return true;
    if (from.type == to.type) {
        memcpy(to.bytes, from.bytes, from.count * float_bytes(from.type));
        return true;
    }
    if (to.type == F32) {
        kernels->common->widen(from.type, from.bytes, from.count, to.bytes);
        return true;
    }
    bool fits = true;
    Chunks chunks;
    for (begin_chunks(&chunks, kernels, from); next_chunk(&chunks);)
        fits &= chunks.kernels->narrow(to.type, chunks.floats, chunks.count,
                                       to.bytes + chunks.first * float_bytes(to.type));
    return fits;
}

float largest_float(const Kernels *kernels, Floats from) {
    float largest = 0;
    Chunks chunks;
    for (begin_chunks(&chunks, kernels, from); next_chunk(&chunks);) {
        float peak = chunks.kernels->max_abs(chunks.floats, chunks.count);
        if (magnitude_bits(peak) > magnitude_bits(largest)) largest = peak;
    }
    return largest;
}

QuantizeStatus floats_to_blocks(const Kernels *kernels, BlockTypeId id, Floats from,
                                uint8_t *blocks) {
    Chunks chunks;
    for (begin_chunks(&chunks, kernels, from); next_chunk(&chunks);) {
        uint8_t *to = blocks + chunks.first / BLOCK * block_types[id].bytes;
        QuantizeStatus status =
            chunks.kernels->quantize_blocks(id, chunks.floats, chunks.count / BLOCK, to);
        if (status != QUANTIZED) return status;
    }
    return QUANTIZED;
}

void floats_to_integers(const Kernels *kernels, WeightType type, Floats from, float multiplier,
                        uint8_t *integers) {
    Chunks chunks;
    for (begin_chunks(&chunks, kernels, from); next_chunk(&chunks);)
        chunks.kernels->quantize_integers(type, chunks.floats, chunks.count, multiplier,
                                          integers + chunks.first * integer_bytes(type));
}
