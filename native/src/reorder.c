/* Any tiling to any other, a group of rows at a time.
 *
 * Memory is the bottleneck, so the 16-byte vectors that every processor of a family has will do.
 * The one routine is inlined for each pair of tilings, which makes its arithmetic constant. */
#include "arrays.h"
#include "threads.h"

#ifdef ARM64
#include <arm_neon.h>
#endif

/* A group is moved in bands of a few rows, this many bytes at a time. More rows at once would
 * evict each other where rows are a power of two long, and more bytes would not stay in L1. */
#define SPAN 512
#define QUAD 4 /* the side of a square that is transposed at once; no tile is lower */

/* Transpose a square of runs of 2 or 4 bytes. */
INLINE void transpose(size_t run, const uint8_t *from, size_t from_stride, uint8_t *to,
                      size_t to_stride) {
#if defined(X86_64)
    __m128i v[QUAD];
    UNROLL for (size_t i = 0; i < QUAD; i++) {
        const __m128i *row = (const __m128i *)(from + i * from_stride);
        v[i] = run == BLOCK_RUN ? _mm_loadu_si128(row) : _mm_cvtsi64_si128((int64_t)load_u64(row));
    }
    if (run == BLOCK_RUN) {
        __m128i upper[2] = {_mm_unpacklo_epi32(v[0], v[1]), _mm_unpackhi_epi32(v[0], v[1])};
        __m128i lower[2] = {_mm_unpacklo_epi32(v[2], v[3]), _mm_unpackhi_epi32(v[2], v[3])};
        UNROLL for (size_t i = 0; i < 2; i++, to += 2 * to_stride) {
            _mm_storeu_si128((__m128i *)to, _mm_unpacklo_epi64(upper[i], lower[i]));
            _mm_storeu_si128((__m128i *)(to + to_stride), _mm_unpackhi_epi64(upper[i], lower[i]));
        }
    } else {
        __m128i upper = _mm_unpacklo_epi16(v[0], v[1]), lower = _mm_unpacklo_epi16(v[2], v[3]);
        __m128i columns[2] = {_mm_unpacklo_epi32(upper, lower), _mm_unpackhi_epi32(upper, lower)};
        UNROLL for (size_t i = 0; i < QUAD; i++)
            memcpy(to + i * to_stride, (uint8_t *)columns + i * QUAD * run, QUAD * run);
    }
#else
#ifdef ARM64
    if (run == BLOCK_RUN) {
        uint32x4_t v[QUAD];
        UNROLL for (size_t i = 0; i < QUAD; i++)
            v[i] = vreinterpretq_u32_u8(vld1q_u8(from + i * from_stride));
        uint32x4x2_t even = vzipq_u32(v[0], v[2]), odd = vzipq_u32(v[1], v[3]);
        UNROLL for (size_t i = 0; i < 2; i++, to += 2 * to_stride) {
            uint32x4x2_t columns = vzipq_u32(even.val[i], odd.val[i]);
            vst1q_u8(to, vreinterpretq_u8_u32(columns.val[0]));
            vst1q_u8(to + to_stride, vreinterpretq_u8_u32(columns.val[1]));
        }
        return;
    }
#endif
    for (size_t i = 0; i < QUAD; i++)
        for (size_t j = 0; j < QUAD; j++)
            memcpy(to + j * to_stride + i * run, from + i * from_stride + j * run, run);
#endif
}

INLINE size_t position(Tiling tiling, size_t row_bytes, size_t row, size_t column) {
    if (tiling.rows == 1) return row * row_bytes + column;
    return (row - row % tiling.rows) * row_bytes + column / tiling.run * tiling.rows * tiling.run +
           row % tiling.rows * tiling.run + column % tiling.run;
}

/* Move `rows` from `first` of one group, and `width` columns from where the pointers are, in the
 * largest pieces that the two tilings have in common. */
INLINE void move_patch(const uint8_t *from, uint8_t *to, size_t row_bytes, size_t first,
                       size_t rows, size_t width, Tiling old, Tiling wanted) {
    size_t group = max_size(old.rows, wanted.rows), low = min_size(old.rows, wanted.rows);
    size_t run = low == 1 ? max_size(old.run, wanted.run) : min_size(old.run, wanted.run);
    bool squares = low == 1 && run <= BLOCK_RUN && width % (QUAD * run) == 0;
    size_t piece_rows = squares ? QUAD : old.run == wanted.run ? low : 1;
    size_t piece_columns = squares ? QUAD * run : run;
    from += position(old, row_bytes, first, 0);
    to += position(wanted, row_bytes, first, 0);
    UNROLL for (size_t row = 0; row < rows; row += piece_rows) {
        UNROLL for (size_t column = 0; column < width; column += piece_columns) {
            const uint8_t *source = from + position(old, row_bytes, row, column);
            uint8_t *target = to + position(wanted, row_bytes, row, column);
            if (!squares) memcpy(target, source, piece_rows * run);
            else if (old.rows == 1) transpose(run, source, row_bytes, target, group * run);
            else transpose(run, source, group * run, target, row_bytes);
        }
    }
}

typedef struct {
    const uint8_t *from;
    uint8_t *to;
    size_t rows, row_bytes;
    Tiling old, wanted;
} Move;

INLINE void move_rows(const Move *move, Tiling old, Tiling wanted) {
    if (same_tiling(old, wanted)) return; /* never called so, and this saves the code */
    size_t group = max_size(old.rows, wanted.rows), run = max_size(old.run, wanted.run);
    size_t row_bytes = move->row_bytes, group_bytes = group * row_bytes;
    size_t width = run == SCALE_BYTES ? 2 * QUAD * SCALE_BYTES : CACHE_LINE;
    size_t whole = row_bytes / width * width,
           band = max_size(QUAD, min_size(old.rows, wanted.rows));
    /* The side with the taller tiles is one stream. The other is many short ones, which the
     * hardware cannot follow, so its next group is fetched in order. */
    size_t from_ahead = old.rows == group ? group * SPAN : group_bytes;
    size_t to_ahead = wanted.rows == group ? group * SPAN : group_bytes;
    const uint8_t *from = move->from, *end = from + move->rows * row_bytes;
    for (uint8_t *to = move->to; from < end; from += group_bytes, to += group_bytes) {
        size_t done = 0;
        for (size_t start = 0; start < whole; start += SPAN) {
            size_t stop = min_size(start + SPAN, whole);
            for (size_t row = 0; row < group; row += band) {
                for (size_t column = start; column < stop; column += width) {
                    UNROLL for (size_t line = 0; line < band * width; line += CACHE_LINE) {
                        prefetch(from, from_ahead + done + line);
                        prefetch(to, to_ahead + done + line);
                    }
                    done += band * width;
                    move_patch(from + column * old.rows, to + column * wanted.rows, row_bytes, row,
                               band, width, old, wanted);
                }
            }
        }
        for (size_t column = whole; column < row_bytes; column += run)
            move_patch(from + column * old.rows, to + column * wanted.rows, row_bytes, 0, group,
                       run, old, wanted);
    }
}

/* Row-major and a, b and c are the tilings of one kind of plane. */
INLINE void move_from(const Move *move, Tiling old, Tiling a, Tiling b, Tiling c) {
    if (same_tiling(move->wanted, a)) move_rows(move, old, a);
    else if (same_tiling(move->wanted, b)) move_rows(move, old, b);
    else if (same_tiling(move->wanted, c)) move_rows(move, old, c);
    else move_rows(move, old, (Tiling){1, 0});
}

INLINE void move_among(const Move *move, Tiling a, Tiling b, Tiling c) {
    if (same_tiling(move->old, a)) move_from(move, a, a, b, c);
    else if (same_tiling(move->old, b)) move_from(move, b, a, b, c);
    else if (same_tiling(move->old, c)) move_from(move, c, a, b, c);
    else move_from(move, (Tiling){1, 0}, a, b, c);
}

void reorder_rows(const uint8_t *from, uint8_t *to, size_t rows, size_t row_bytes, Tiling old,
                  Tiling wanted) {
    Move move = {from, to, rows, row_bytes, old, wanted};
    size_t run = max_size(old.run, wanted.run);
    if (same_tiling(old, wanted)) memcpy(to, from, rows * row_bytes);
    else if (run == SCALE_BYTES) move_among(&move, (Tiling){4, 2}, (Tiling){8, 2}, (Tiling){16, 2});
    else if (run == BLOCK_RUN) move_among(&move, (Tiling){4, 4}, (Tiling){8, 4}, (Tiling){16, 4});
    else move_among(&move, (Tiling){8, 16}, (Tiling){8, 32}, (Tiling){8, 64});
}

bool reorder_in_place(uint8_t *plane, size_t rows, size_t row_bytes, Tiling old, Tiling wanted) {
    if (same_tiling(old, wanted)) return true;
    size_t group = max_size(old.rows, wanted.rows);
    uint8_t *copy = thread_scratch(WEIGHT_SCRATCH, group * row_bytes);
    if (!copy) return false;
    for (size_t row = 0; row < rows; row += group) {
        memcpy(copy, plane + row * row_bytes, group * row_bytes);
        reorder_rows(copy, plane + row * row_bytes, group, row_bytes, old, wanted);
    }
    return true;
}

bool retile_in_place(BlockTypeId id, BlockRows stored, size_t rows, size_t row_bytes,
                     size_t wanted_height) {
    size_t group_bytes = ROW_GROUP * row_bytes;
    BlockRows copy = {thread_scratch(WEIGHT_SCRATCH, group_bytes), stored.height};
    if (!copy.bytes) return false;
    for (size_t row = 0; row < rows; row += ROW_GROUP) {
        BlockRows group = {stored.bytes + row * row_bytes, wanted_height};
        memcpy(copy.bytes, group.bytes, group_bytes);
        retile_blocks(id, copy, group, ROW_GROUP, row_bytes);
    }
    return true;
}
