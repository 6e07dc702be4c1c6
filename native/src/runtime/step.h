/* One step of the forward pass: some rows of hidden state go through some blocks.
 *
 * A block is a part of a layer. It normalises the rows, runs its op, and adds the result back.
 * Nothing here checks sizes: each op does as it reads its record, and bindings.c does the rest. */
#ifndef LC_RUNTIME_STEP_H
#define LC_RUNTIME_STEP_H

#include "../product.h"
#include "../threads.h"
#include "arithmetic.h"

#define MAX_PARTS 4 /* query, key, value and gate */

typedef struct {
    const Matrix *matrix;
    const float *bias; /* or NULL */
} Linear;

/* Matrices that share an input. Their outputs lie side by side in a row. */
typedef struct {
    Linear parts[MAX_PARTS];
    size_t count, inputs, outputs;
    const uint32_t *order; /* the product's output that each output is, or NULL if they agree */
    void *tag;             /* what the host calls it, or NULL if it is not to be shown */
} Projection;

typedef struct {
    Projection in, out; /* if `in` gives twice what `out` takes, its first half is a gate */
    Activation activation;
} FeedForward;

/* Where a block keeps what it has read of each sequence. */
typedef struct {
    enum { STATELESS, PAGED, BORROWED, RECURRENT } kind; /* BORROWED pages are an earlier block's */
    size_t pool;         /* of pages */
    size_t offset, size; /* in f16s of each page, or in floats of the recurrent state */
    size_t window;       /* positions that a query sees, its own included; 0 for all */
} BlockState;

typedef struct Block Block;
typedef struct Record Record;
typedef struct Step Step;

/* One kind of op. Each has a file, and an entry in the table in records.c. */
typedef struct {
    const char *name;
    size_t bytes; /* of what `read` fills */
    /* Take the op's fields from its record and check them. Set the block's state too. */
    void (*read)(Record *, Block *, void *op);
    /* Return a row of the block's width for each of the step's rows, or NULL. */
    float *(*run)(Step *, const Block *);
} OpKind;

struct Block {
    const OpKind *kind;
    const void *op;
    size_t layer, width;
    Norm input_norm, output_norm, sum_norm;
    float residual_scale, sum_scale;
    BlockState state;
    size_t carried_at, carried; /* the floats that it uses in each row, beyond the stream */
};

#define MAX_POOLS 8

/* Consecutive rows that are consecutive positions of one text. */
typedef struct {
    size_t first_row, rows, start;
    size_t kept; /* how many of the last rows need to come out right */
    /* A block's part of a page is [head][keys, values][SPAN][padded size]. Where the pages or the
     * recurrent state are NULL, `start` is 0, and what a block reads lasts only while it runs. */
    uint16_t **pages[MAX_POOLS];
    float *recurrent;
    size_t temporary_offset; /* in positions */
} Sequence;

typedef enum { RUNNING, OUT_OF_MEMORY, OUT_OF_RANGE, HOST_FAILED } Status;

/* What a step asks of its caller, always on the calling thread. False means HOST_FAILED. */
typedef struct Host {
    bool (*check_interrupt)(struct Host *);
    /* Show the input of a projection. `picks` gives an expert's rows in the step. Optional. */
    bool (*hook)(struct Host *, const Projection *, const float *const *inputs, size_t rows,
                const uint32_t *picks);
    /* Find at least one wanted expert, valid until the next call, and give NULL for the rest. */
    bool (*fetch_experts)(struct Host *, size_t layer, size_t width, const uint32_t *wanted,
                          size_t count, const FeedForward **found);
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
    SECOND,     /* these two are for ops with more stages than two projections */
    THIRD,
    JOBS,
    REORDERED,
    BUFFERS
} Buffer;

typedef struct {
    uint8_t *buffers[BUFFERS];
    size_t capacities[BUFFERS];
} Workspace;

struct Step {
    const Kernels *kernels;
    const Arithmetic *arithmetic;
    Host *host;
    size_t threads;
    float *hidden;
    size_t rows, row_width; /* a row has the stream, and then what it carries for some blocks */
    Sequence *sequences;
    size_t sequence_count;
    const Sequence **sequence_of; /* each row's */
    bool may_drop_rows;           /* no later block has state, so only the kept rows still matter */
    const void *rotated_for;      /* the op whose angles ROTATIONS holds */
    Status status;
    Workspace workspace;
};

/* Return a row of a projection's input, making it first if need be. Runs on any thread. */
typedef const float *(*RowSource)(void *context, size_t row);

/* A projection of the `rows` rows of a source that start at `first_row`. */
typedef struct {
    const Projection *projection;
    size_t first_row, rows;
    const uint32_t *picks; /* for `hook` */
    float *out;
    size_t out_stride; /* in floats */
} Job;

/* A row source that applies a norm, if there is one. */
typedef struct {
    const Arithmetic *arithmetic;
    const Norm *norm;
    const float *x;
    float *out;
    size_t width, x_stride;
} Normalizing;

/* Those that give a pointer give NULL on failure, and those that give bool give false; the step's
 * status says why. */

/* step.c */
void *reserve(Step *, Buffer, size_t count, size_t item_bytes); /* drops what the buffer held */
size_t workspace_bytes(const Workspace *);
void free_workspace(Workspace *);
bool fail(Step *, Status);
void for_each_row(Step *, Task, void *context, size_t rows, size_t floats_per_row);
const float *normalized_row(void *normalizing, size_t row);
/* Return the projection of the hidden rows after a norm, in `out` or else in INNER. */
float *project_hidden(Step *, const Norm *, const Projection *, float *out);
/* Project the rows that a source makes, as a block's last step. The source may use INPUTS. */
float *project_to_outputs(Step *, const Projection *, RowSource, void *context);
/* Go on with only the kept rows, if that is allowed now. They move to the end of the hidden rows,
 * and so do those of `*along`, unless that is NULL. */
void drop_rows(Step *, float **along, size_t along_width);
bool run_blocks(Step *, const Block *const *blocks, size_t count);

/* projecting.c; the jobs cover the source's rows in order. */
bool project(Step *, const Job *jobs, size_t count, RowSource, void *context);

/* feed_forward.c; `kind` goes before the names "in" and "out". */
void read_feed_forward(Record *, const char *kind, Activation, FeedForward *);
Activation read_activation(Record *);
float *run_feed_forward(Step *, const Norm *, const FeedForward *);

/* A row source that applies the activation to what a network's first projection gave. */
typedef struct {
    const Arithmetic *arithmetic;
    const FeedForward *shape; /* any of the networks, which differ only in their weights */
    const float *inner;
    float *out;
} Activating;
const float *activated_row(void *activating, size_t row);

/* short_convolution.c: a causal convolution that keeps its channels apart. */
typedef struct {
    const float *kernel, *bias; /* [tap][channel], and [channel] or NULL */
    size_t channels, taps;
    size_t offset; /* of its last taps - 1 inputs in the recurrent state */
} Convolution;
/* The inputs of the step's rows are `stride` floats apart in `x`. Runs on any thread. */
void convolve_row(const Step *, const Convolution *, const float *x, size_t stride, size_t row,
                  float *out);
/* Put each sequence's last inputs in its state, once all the rows have been convolved. */
void remember_inputs(const Step *, const Convolution *, const float *x, size_t stride);

/* gated_delta.c: a convolution, an activation, and then a recurrence for each head. */
#define MAX_STATE_DEPTH 256

typedef struct {
    Convolution convolution;
    size_t heads, key_heads, depth, width; /* a head's state is depth by width */
    size_t keys_at, queries_at, values_at; /* in a convolved row */
    bool tiled, delta_rule;                /* if `tiled`, head h has key head h % key_heads */
    /* Finish a convolved row, and put each head's decay and then each head's gain after it. */
    void (*prepare)(const Step *, const void *op, const float *projected, float *convolved);
} Recurrence;

/* Take the convolution's fields, check the sizes, and set the block's state. */
void read_recurrence(Record *, Block *, Recurrence *, size_t channels);
/* Return each row's heads, in INPUTS. The convolution's inputs are at `inputs_at` in each row. */
float *run_recurrence(Step *, const Block *, const Recurrence *, const float *projected,
                      size_t stride, size_t inputs_at, const float **convolved);
INLINE size_t convolved_width(const Recurrence *r) { return r->convolution.channels + 2 * r->heads; }
/* A decay that is this small would leave subnormal numbers, which are slow. */
INLINE float decay_by(float exponent) { return exponent < -30 ? 0 : portable_exp(exponent); }

extern const OpKind attention_op, latent_attention_op, feed_forward_op, mixture_op,
    short_convolution_op, gated_delta_op, mamba2_op, layer_input_op;

#endif
