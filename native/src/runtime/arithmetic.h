/* The arithmetic of the forward pass, apart from its products. docs/runtime.md defines it.
 *
 * It is written once, in row_kernels.h and attention_kernels.h, and compiled for each ISA. */
#ifndef LC_RUNTIME_ARITHMETIC_H
#define LC_RUNTIME_ARITHMETIC_H

#include "functions.h"

#define PARTIAL_SUMS 16 /* of a long sum, whatever the width of a register */
#define SPAN 256        /* positions that share a softmax peak, and a page of the cache */
#define KEY_GROUP 32    /* positions whose keys are stored side by side */
#define HEAD_STEP 16    /* cached heads are padded with zeros to a multiple of this size */
#define MAX_HEAD_WIDTH 576 /* that of DeepSeek's latent keys */
#define RECURRENCE_TILE 32 /* columns of a head's state that go through the tokens together */

typedef struct {
    const float *weight, *bias; /* no weight means no norm; the bias is optional */
    size_t width;
    float epsilon;
    bool centered; /* LayerNorm, not RMS */
} Norm;

typedef enum { SILU, GELU_TANH, GELU_ERF, RELU2, CLAMPED_SWIGLU, ACTIVATIONS } Activation;

/* RoPE at one position. */
typedef struct {
    const float *cosines, *sines;
    size_t pairs;
    bool interleaved; /* a pair is (2i, 2i + 1), not (i, i + pairs) */
} Rotation;

/* One head's f16 keys and values for up to SPAN positions. */
typedef struct {
    uint16_t *keys;   /* [position / KEY_GROUP][padded size][position % KEY_GROUP] */
    uint16_t *values; /* [position][padded size] */
    size_t key_size, padded_key_size, value_size, padded_value_size;
} Span;

/* A softmax over some of the positions: its weights are exp(score - peak). */
typedef struct {
    float peak, total; /* the total is 0 until there is a position */
    float sums[];      /* of the weighted values */
} Softmax;

typedef struct {
    const float *values; /* from `round_query` */
    size_t first, end;   /* the positions in the span that it attends to: at least one */
    Softmax *softmax;
} Query;

/* Some tokens' way through one tile of a head's state S, which is [depth][RECURRENCE_TILE]:
 *
 *     S *= decay;  S += key * (gain * (value - S'key));  out = S'query
 *
 * Without the delta rule, S'key is not subtracted. */
typedef struct {
    float *state;
    size_t depth, columns, rows; /* `columns` of the tile are in use */
    const float *keys, *queries, *values, *decays, *gains;
    size_t stride; /* of all five, from one row to the next */
    float *out;
    size_t out_stride;
    bool delta_rule;
} StateTile;

typedef struct {
    /* `out` may be `x`. */
    void (*normalize)(const Norm *, const float *x, float *out);
    /* Activate `width` values. If `gated`, multiply them by the `width` that follow. */
    void (*activate)(Activation, bool gated, const float *x, size_t width, float *out);
    void (*add_scaled)(float *sums, const float *x, size_t count, float scale);
    void (*add_products)(float *sums, const float *x, const float *y, size_t count);
    /* Return cap * tanh(x / cap). */
    void (*soft_cap)(float *x, size_t count, float cap);
    void (*gate_by_sigmoid)(float *x, const float *gates, size_t count);
    void (*recur)(const StateTile *);
    void (*rotate)(const Rotation *, float *head);
    /* These two give false for a number that is too large, or NaN. */
    bool (*round_query)(float *head, size_t size, float scale);
    bool (*store)(const Span *, size_t position, const float *key, const float *value);
    /* Add a span to each query's softmax. `cap` is that of the scores, or 0. */
    void (*attend)(const Span *, const Query *, size_t count, float cap);
    void (*merge)(Softmax *, float peak, float total, const float *sums, size_t size);
} Arithmetic;

extern const Arithmetic baseline_arithmetic, avx2_arithmetic, avx512_arithmetic;

#endif
