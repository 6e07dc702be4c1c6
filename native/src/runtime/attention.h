/* What attention.c shares with latent_attention.c: all that follows the first projection. */
#ifndef LC_RUNTIME_ATTENTION_H
#define LC_RUNTIME_ATTENTION_H

#include "../sync.h"
#include "fields.h"

typedef struct {
    size_t heads, kv_heads, key_width, value_width;
    /* Where things lie in a projected row, in floats. The queries are first. */
    size_t row_width, query_step, keys_at, values_at;
    Norm query_norm, key_norm, value_norm; /* as wide as one head or, the first two, as all */
    bool norms_follow_rope;
    const float *frequencies; /* RoPE's, in radians a position, one a pair; NULL for none */
    size_t pairs, rope_at;    /* the second is where in a head the pairs start */
    float rope_factor;        /* of the cosines and sines */
    bool interleaved, causal;
    float scale, cap; /* of the scores; a cap of 0 is none */
    float temperature;
    size_t temperature_length;
    size_t window;      /* positions that a query sees, its own included; 0 for all */
    const float *sinks; /* a score for each head, or NULL */
    enum { NO_GATE, IN_QUERY, BY_ELEMENT, BY_HEAD } gate;
    size_t gates_at;
    bool lends, borrows; /* its keys and values are also carried in the rows */
} Heads;

typedef struct Item Item;

typedef struct {
    Step *step;
    const Block *block;
    const Heads *heads;
    float *projected;
    float *attended; /* each row's heads of values */
    /* The rest is attention.c's own. */
    size_t group;     /* query heads that read each head of keys */
    float *rotations; /* each row's cosines, then its sines */
    uint16_t *temporary;
    Item *items;
    uint8_t *softmaxes;          /* [row][head][slot] */
    size_t softmax_bytes, slots; /* one slot, or one for each span if they are shared out */
    Atomic out_of_range;
} Attending;

/* Take RoPE's fields, check the widths, and set the block's state. */
void read_heads(Record *, Block *, Heads *);
/* Store the keys and values, drop the rows that may go, and attend. Takes INPUTS. */
bool attend_rows(Attending *);
/* A row source, which makes a row of `attended`. */
const float *attended_row(void *attending, size_t row);

#endif
