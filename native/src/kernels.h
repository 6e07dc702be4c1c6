/* What an ISA provides. docs/kernels.md defines the arithmetic that all of them share. */
#ifndef LC_KERNELS_H
#define LC_KERNELS_H

#include "block_types.h"

#define ROW_GROUP 16         /* matrices are padded to a multiple of this many rows */
#define INTGEMM_ROWS 8       /* rows of a tile in every tiling of the intgemm types */
#define MAX_INPUTS (1 << 17) /* the longest row whose int8 sum fits in 32 bits */
#define SUM_LANES 16         /* partial sums of a float product, whatever the vectors' width */
#define I8_ZERO 128          /* what flipping its top bit adds to an int8, to make it unsigned */
#define CHUNK_BLOCKS 16      /* blocks whose scales the quantisers work out together, in vectors */
/* The most groups of weights that a BLOCK of activations meets. */
#define ACTIVATION_GROUPS (BLOCK / MIN_GROUP)

typedef enum { F32, F16, BF16, FLOAT_TYPES } FloatType;
typedef enum { I8, I16, FLOATS, BLOCKS } WeightType;
#define INTGEMM_TYPES (I16 + 1)
typedef enum { QUANTIZED, NOT_FINITE, SCALE_OVERFLOW } QuantizeStatus;

INLINE size_t float_bytes(FloatType type) { return type == F32 ? 4 : 2; }
INLINE float load_float(FloatType type, const uint8_t *from) {
    if (type == F32) return load_f32(from);
    return type == F16 ? f16_to_f32(load_u16(from)) : bf16_to_f32(load_u16(from));
}
INLINE size_t integer_bytes(WeightType type) { return type == I8 ? 1 : 2; }

typedef struct {
    size_t rows, run; /* row-major is {1, 0} */
} Tiling;

INLINE bool same_tiling(Tiling a, Tiling b) { return a.rows == b.rows && a.run == b.run; }

/* A matrix of weights of any type: one slab of a packed tensor, or an array of floats. */
typedef struct {
    WeightType type;
    size_t outputs, inputs;
    const uint8_t *data, *scales;
    size_t row_bytes, scale_row_bytes;
    /* Blocks that hold their own scales are tiled only in whole ROW_GROUPs. Any rows after those
     * are row-major. */
    Tiling tiling;
    BlockTypeId block_type;      /* BLOCKS */
    float multiplier;            /* intgemm types */
    float activation_multiplier; /* Alpha types; 0 where each row gets its own */
    FloatType float_type;        /* this and the rest are for FLOATS */
    bool column_major;           /* stored as (inputs, outputs), in rows of `row_bytes` */
    bool fused;                  /* may use FMA, so that the bits depend on the ISA */
} Matrix;

INLINE bool has_scale_plane(const Matrix *matrix) { return matrix->scale_row_bytes != 0; }

/* Products multiply by unsigned bytes that exceed the levels by this much, and correct the sum
 * afterwards. Five-bit types with an offset are centred too: 16 is taken off each level and 16
 * scales are added to the offset, which keeps a group's sum within 16 bits. */
INLINE int32_t level_excess(const BlockType *type) {
    return has_offsets(type) && type->codes.high.bits ? 16 : type->codes.zero;
}

/* Activations are rounded to integers up to this size. Half of a group's products must add up
 * within 16 bits, and eight of IQ2's levels, which reach 43, leave room for only 95. */
INLINE float activation_limit(const BlockType *type) {
    return type->codes.zero > 32 ? 95.0f : 127.0f;
}

/* Products round an offset, and the sum of activations that it multiplies, to 12 significant bits
 * each. Their product is then exact, so FMA gives the same result as a multiply and an add. */
#define HALF_OF_12TH_BIT 0x800
#define TOP_12_BITS (-2 * HALF_OF_12TH_BIT)

INLINE float round_to_12_bits(float value) {
    return float_of((bits_of(value) + HALF_OF_12TH_BIT) & (uint32_t)TOP_12_BITS);
}

/* A prepared row of activations for a block type is an array of these. `starts` and `sums` have an
 * entry for each group of weights that the block meets. */
typedef struct {
    int8_t values[BLOCK];
    float scale;
    /* What a kernel starts its sum at: -kernel_excess * the sum of the group's values. */
    int32_t starts[ACTIVATION_GROUPS];
    float sums[ACTIVATION_GROUPS]; /* scale * that sum, which the weights' offset multiplies */
} ActivationBlock;

/* A prepared row for an intgemm type is `row_bytes` of integers, with zeros in the padding, and
 * then this. A kernel that multiplies by unsigned weights adds `offset`: -I8_ZERO * their sum. */
typedef struct {
    float scale;
    int32_t offset;
} ActivationScale;

/* A prepared row for a float matrix is f32, padded with zeros to a multiple of SUM_LANES. */

/* Whole row groups of weights in the kernel's own tiling, times some rows of activations. */
typedef struct {
    const Matrix *matrix; /* that the weights are part of */
    const uint8_t *data, *scales;
    size_t row_bytes, scale_row_bytes;
    size_t outputs;     /* rows of weights, padding left out */
    float weight_scale; /* intgemm types */
    const uint8_t *activations;
    size_t batch, activation_stride;
    const uint8_t *bias; /* f32, or NULL */
    uint8_t *out;        /* f32 */
    size_t out_stride;   /* like every stride, in bytes */
} Panel;

/* For the ISAs' `gather`. */
INLINE size_t lane_index(const uint8_t *indices, size_t lane, size_t size) {
    return size == 1 ? indices[lane * BLOCK_RUN] : load_u32(indices + lane * BLOCK_RUN);
}

/* Where the blocks of one tile of weights lie. */
typedef struct {
    const uint8_t *data, *scales;
} Tile;

typedef struct Strip Strip; /* kernels/unpack_blocks.h */
typedef void (*UnpackStrip)(Tile, size_t first, size_t inputs, Strip *);

/* The kernels that multiply no bytes. VNNI does nothing for them, so ISAs with the same vectors
 * have one copy in common. Byte pointers may be unaligned, and those called `floats` hold f32. */
typedef struct {
    void (*widen)(FloatType, const uint8_t *from, size_t count, uint8_t *floats);
    bool (*narrow)(FloatType, const uint8_t *floats, size_t count, uint8_t *to);
    float (*max_abs)(const uint8_t *floats, size_t count);
    QuantizeStatus (*quantize_blocks)(BlockTypeId, const uint8_t *floats, size_t blocks,
                                      uint8_t *to);
    void (*quantize_integers)(WeightType, const uint8_t *floats, size_t count, float multiplier,
                              uint8_t *to);
    void (*multiply_floats)(const Panel *), (*multiply_int16)(const Panel *);
    UnpackStrip unpack[BLOCK_TYPES]; /* the portable kernels have none */
} CommonKernels;

typedef struct {
    const char *name, *layout;
    Tiling block_tiling, intgemm_tiling;
    const CommonKernels *common;
    void (*quantize_activations)(const uint8_t *floats, size_t blocks, BlockTypeId,
                                 ActivationBlock *to);
    void (*multiply_blocks)(const Panel *), (*multiply_int8)(const Panel *);
} Kernels;

INLINE float largest_magnitude(const uint8_t *floats, size_t count) {
    int32_t peak = 0;
    for (size_t i = 0; i < count; i++) {
        int32_t size = magnitude_bits(float_at(floats, i));
        peak = size > peak ? size : peak;
    }
    return float_of((uint32_t)peak);
}

/* Add the bias and store one result. Processors disagree on the bits of a NaN that they make. */
INLINE void store_output(const Panel *panel, size_t row, size_t output, float value) {
    if (output >= panel->outputs) return;
    if (panel->bias) value += load_f32(panel->bias + output * sizeof(float));
    store_f32(panel->out + row * panel->out_stride + output * sizeof(float),
              value == value ? value : float_of(F32_NAN));
}

/* The same for a few neighbouring results, written so that the compiler vectorises it. */
INLINE void store_outputs(const Panel *panel, size_t row, size_t first, float *values,
                          size_t count) {
    if (first + count > panel->outputs) {
        for (size_t i = 0; i < count; i++) store_output(panel, row, first + i, values[i]);
        return;
    }
    if (panel->bias)
        NO_UNROLL for (size_t i = 0; i < count; i++)
            values[i] += load_f32(panel->bias + (first + i) * sizeof(float));
    NO_UNROLL for (size_t i = 0; i < count; i++)
        values[i] = values[i] == values[i] ? values[i] : float_of(F32_NAN);
    memcpy(panel->out + row * panel->out_stride + first * sizeof(float), values,
           count * sizeof(float));
}

INLINE const ActivationScale *row_scale(const Panel *panel, size_t row) {
    return (const ActivationScale *)(panel->activations + row * panel->activation_stride +
                                     panel->row_bytes);
}

/* Older clang hides the dot-product intrinsics unless the whole build targets them. */
#if defined(ARM64) &&                                                                              \
    (defined(__ARM_FEATURE_DOTPROD) || !defined(__clang__) || __clang_major__ >= 16)
#define NEON_KERNELS 1
#endif

/* Compilers have known AVX-VNNI's own encoding since 2021. */
#if defined(X86_64) && (__clang_major__ >= 13 || __GNUC__ >= 11 || _MSC_VER >= 1930)
#define AVXVNNI_KERNELS 1
#endif

extern const Kernels portable_kernels, ssse3_kernels, avx2_kernels, avxvnni_kernels,
    avxvnni_vl_kernels, avx512bw_kernels, avx512vnni_kernels, neon_kernels;
extern const CommonKernels ssse3_common, avx2_common, avx512_common, neon_common;

#define MAX_ISAS 6

/* List the tables that this processor and OS can run, slowest first, and count them. */
size_t supported_kernels(const Kernels *tables[MAX_ISAS]);

#endif
