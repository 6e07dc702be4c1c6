/* One step of the forward pass: some rows of hidden state go through some blocks.
 *
 * A block is half of a layer. It normalises the rows, transforms them, and adds the result back.
 * Nothing here checks sizes: records.c and bindings.c do. */
#ifndef LC_RUNTIME_STEP_H
#define LC_RUNTIME_STEP_H

#include "../product.h"
#include "../threads.h"
#include "arithmetic.h"

#define MAX_PARTS 3 /* query, key and value */

typedef struct {
    const Matrix *matrix;
    const float *bias; /* or NULL */
} Linear;

/* Matrices that share an input. Their outputs lie side by side in a row. */
typedef struct {
    Linear parts[MAX_PARTS];
    size_t count, inputs, outputs;
    void *tag; /* what the host calls it */
} Projection;

typedef struct {
    Projection in, out;
    size_t heads, kv_heads, head_size;
    Norm query_norm, key_norm; /* as wide as one head, or as all of them */
    const float *frequencies;  /* RoPE's, one a pair; NULL for none */
    size_t pairs;
    float rope_factor; /* of the cosines and sines */
    bool neighbours, causal;
    float scale, cap;   /* of the scores; a cap of 0 is none */
    size_t window;      /* positions that a query sees, its own included; 0 for all */
    size_t layer;       /* its place in each page of the cache */
} Attention;

typedef struct {
    Projection in, out; /* if `in` gives twice what `out` takes, its first half is a gate */
    Activation activation;
} FeedForward;

typedef struct {
    Projection router; /* a score for each expert, then perhaps the shared expert's gate */
    size_t experts, top_k;
    bool renormalize;
    const FeedForward *shared; /* or NULL */
    void *tag;                 /* what the host finds its experts by */
} Mixture;

typedef struct {
    const Attention *attention; /* exactly one of these three */
    const FeedForward *feed_forward;
    const Mixture *mixture;
    size_t width;
    Norm input_norm, output_norm, sum_norm;
    float residual_scale;
} Block;

/* Consecutive rows that are consecutive positions of one text. */
typedef struct {
    size_t first_row, rows, start;
    /* Each is [layer][head][keys, values][SPAN][padded size]. Without pages, `start` is 0 and the
     * keys and values last only as long as their block. */
    uint16_t **pages;
    size_t temporary_offset; /* in positions */
} Sequence;

typedef enum { RUNNING, OUT_OF_MEMORY, OUT_OF_RANGE, HOST_FAILED } Status;

/* What a step asks of its caller, always on the calling thread. False means HOST_FAILED. */
typedef struct Host {
    bool (*check_interrupt)(struct Host *);
    /* Show the input of a projection. `picks` gives an expert's rows in the step. Optional. */
    bool (*tap)(struct Host *, const Projection *, const float *const *inputs, size_t rows,
                const uint32_t *picks);
    /* Find at least one wanted expert, valid until the next call, and give NULL for the rest. */
    bool (*fetch_experts)(struct Host *, const Mixture *, const uint32_t *wanted, size_t count,
                          const FeedForward **found);
} Host;

/* Working memory, by what it holds. */
typedef enum {
    INPUTS,     /* of a projection, as f32 */
    PREPARED,   /* the same, as the kernels read them */
    INNER,      /* what a block's first projection gives */
    OUTPUTS,    /* what its last one gives */
    PLAN,       /* how a projection is shared out */
    ROW_INPUTS, /* where each row of a projection's input lies */
    ROW_SEQUENCES,
    ROTATIONS,
    SOFTMAXES,
    TEMPORARY_CACHE,
    ATTENTION_ITEMS,
    MIXTURE_INPUTS,
    ROUTING,
    EXPERT_OUTPUTS,
    BUFFERS
} Buffer;

typedef struct {
    uint8_t *buffers[BUFFERS];
    size_t capacities[BUFFERS];
} Workspace;

typedef struct {
    const Kernels *kernels;
    const Arithmetic *arithmetic;
    Host *host;
    size_t threads;
    float *hidden;
    size_t rows;
    Sequence *sequences;
    size_t sequence_count;
    size_t rows_to_drop; /* once the next attention has stored their keys and values */
    const Attention *rotated_for; /* the attention whose angles ROTATIONS holds */
    Status status;
    Workspace workspace;
} Step;

/* Give a row of a projection's input, making it first if need be. Runs on any thread. */
typedef const float *(*RowSource)(void *context, size_t row);

/* A projection of the `rows` rows of a source that start at `first_row`. */
typedef struct {
    const Projection *projection;
    size_t first_row, rows;
    const uint32_t *picks; /* for `tap` */
    float *out;
    size_t out_stride; /* in floats */
} Job;

/* A row source that applies a norm, if there is one. */
typedef struct {
    const Arithmetic *arithmetic;
    const Norm *norm;
    const float *x;
    float *out;
    size_t width;
} Normalizing;

/* Those that give a pointer give NULL on failure, and those that give bool give false; the step's
 * status says why. A block's transform gives a row of its width for each of the step's rows. */

/* step.c */
void *reserve(Step *, Buffer, size_t count, size_t item_bytes); /* drops what the buffer held */
size_t workspace_bytes(const Workspace *);
void free_workspace(Workspace *);
bool fail(Step *, Status);
void for_each_row(Step *, Task, void *context, size_t rows, size_t floats_per_row);
const float *normalized_row(void *normalizing, size_t row);
/* Give the projection of the hidden rows after a norm, in `out` or else in INNER. */
float *project_hidden(Step *, const Norm *, const Projection *, float *out);
/* Only the last `kept` rows need to come out right. */
bool run_blocks(Step *, const Block *const *blocks, size_t count, size_t kept);

/* projecting.c; the jobs cover the source's rows in order. */
bool project(Step *, const Job *jobs, size_t count, RowSource, void *context);

/* attention.c */
float *run_attention(Step *, const Norm *, const Attention *);

/* feed_forward.c */
float *run_feed_forward(Step *, const Norm *, const FeedForward *);
float *run_mixture(Step *, const Norm *, const Mixture *);

#endif
