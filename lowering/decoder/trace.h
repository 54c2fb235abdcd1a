/* Tracing follows a decoder's ops once, with its lengths as unknowns, and builds a typed graph in
 * which attention keeps its own cache. What it concludes holds at every length; what it cannot
 * prove, it refuses, by ctx_escape.
 *
 * Shapes, positions and masks become fields, and the cache and the scores are followed until they
 * are known to be causal attention. Every other op is built as it is. */
#pragma once

#include "lowering/decoder/decoder.h"
#include "lowering/decoder/field.h"
#include "lowering/graph.h"
#include "ops/shape.h"

/* The unknown number of tokens is typed as this prime, so a length that is a multiple of it counts
 * tokens. It is also the longest sequence for which anything is proved. */
enum { MANY_TOKENS = 16777213 };

/* Likewise, another prime for the length of an encoder's output. */
enum { MANY_ENCODED = 16777199 };

/* A cache is [batch, heads, length, size]. */
enum { CACHE_BATCH, CACHE_HEADS, CACHE_LENGTH, CACHE_SIZE, CACHE_RANK };

typedef struct {
    CarryPair names;
    Value *fresh; /* The rows that a run appends; NULL until they are met. */
    bool is_attended;
    bool is_encoded; /* Its rows are not the tokens', but those of an encoder's output. */
} Cache;

/* Views only move these about, and Expand adds copies. */
typedef struct {
    enum { PART_BATCH, PART_HEADS, PART_COPIES, PART_KEYS, PART_SIZE } role;
    Affine length; /* Never 1. */
} AxisPart;

enum { MAX_AXIS_PARTS = 8 };

/* A cache with its new rows, times `scale`. Its axes are made of the parts, outermost first. */
typedef struct {
    Cache *cache;
    double scale;
    AxisPart parts[MAX_AXIS_PARTS];
    int n_parts;
} CacheView;

/* A tensor whose elements depend on how far a key lies behind a query, or else on the key's
 * position, and perhaps on one more index, such as the head. */
typedef struct {
    Value *values;     /* [TABLE_ROWS, columns], a row for each distance or position. */
    Affine index;      /* Of each element among those, in order. */
    const Field *mask; /* Optional: it has been added to them. */
} Table;

/* The most tokens of a sequence whose attention has a bias. */
enum { TABLE_ROWS = 1 << 16 };

typedef struct {
    Value *queries; /* [batch, heads, tokens, size] */
    Cache *keys;
    double scale;
    double softcap;       /* Not 0 once they have been through Tanh, and then their factor. */
    const Field *visible; /* With the extent of the scores. */
    double hidden;        /* The highest that a mask makes, or adds to, a score that it hides. */
    bool is_masked;
    Value *bias; /* Optional, as causal_attention takes it. */
    bool bias_by_key;
    int64_t window; /* After the softmax. */
} Scores;

/* An op is traced by the rules for the last of these that is among its operands. */
typedef enum {
    TRACED_PLAIN,  /* A value of the new graph. */
    TRACED_FIELD,  /* It has a value too, once an ordinary op has needed one. */
    TRACED_PREFIX, /* The first rows of a constant table, which is its value. */
    TRACED_TABLE,
    TRACED_PAST,    /* A cache as it comes in. */
    TRACED_CACHE,   /* With the new rows. */
    TRACED_SCORES,  /* Of queries against a cache. */
    TRACED_WEIGHTS, /* Their softmax. */
} TracedKind;

typedef struct {
    TracedKind kind;
    DType dtype;
    const Extent *extent; /* NULL if plain, or a past whose sizes are not declared. */
    Value *value;
    const Field *field;
    const Table *table;
    const CacheView *view; /* Of a past too. */
    const Scores *scores;
} Traced;

/* Where there is no past, a value whose rows are all of a cache. */
typedef struct {
    Cache *cache;
    const Node *transpose; /* If they are that only after this op. */
} CacheStart;

typedef struct Tracer Tracer;

/* Makes attention from operands that are [batch, tokens, heads, size], and any bias. */
typedef Value *AttentionMaker(Tracer *t, Value *q, Value *k, Value *v, Value *bias, Attrs attrs,
                              const Cache *keys, const Cache *values);

struct Tracer {
    Ctx *cx;
    Arena *arena; /* Lasts as long as the tracing. */
    Builder builder, folder;
    const Node *node; /* That is being traced. */
    Traced **traced;  /* By value id. */

    Lengths lengths;
    Affine batch, added, past; /* `added` is unknown until it is given, or the first cache grows. */
    int64_t shortest_past;
    int64_t longest; /* Of the past and, where their number is unknown, the new tokens. */
    /* For one run's batch and tokens: its past. What depends on a comparison of lengths is then
     * taken as at that run, and the lengths are narrowed to those that agree. Else 0. */
    int64_t present_past;
    bool is_padded; /* The mask may have zeros. */
    Affine encoded; /* The length of an encoder's output; unknown without one. */
    bool masks_encoded;

    VEC(Cache *) caches;
    CacheStart *starts; /* By value id; NULL if there is a past. */

    AttentionMaker *make_attention;
    Value *positions;   /* i64[batch, tokens], unless there is a `present_past`. */
    Value *past_length; /* If there is: i64[]. */
    void *user;
};

/* ---- trace.c */

/* Empties @main of `sorted`, in which it then builds, and gives its old body. The caller sets what
 * else it knows of the run, and says what each argument is. */
Tracer *tracer_new(Module *sorted, Affine batch, Affine added, Affine past, Region **source);

void trace_bind(Tracer *t, const Value *source, Traced *traced);

/* `extent` may be NULL. */
Traced *trace_past(Tracer *t, CarryPair names, DType dtype, const Extent *extent);

/* Traces the body, and checks that each cache leaves it with just its new rows added. Gives the
 * other results of @main, and leaves only their names. */
ValueVec trace_main(Tracer *t, const Region *source);

#define FOLLOWS_LENGTH "depends on the state's length, other than as causal attention to a cache"

/* ---- trace_values.c */

_Noreturn void trace_refuse(const Tracer *t, const char *reason);

static inline void trace_require(const Tracer *t, bool condition, const char *reason) {
    if (!condition) trace_refuse(t, reason);
}

/* For a step whose refusal is that of the op. */
static inline void trace_must(const Tracer *t, Status status) {
    if (status != STATUS_OK) ctx_escape(t->cx, status);
}

/* Of the node that is being traced; NULL if omitted. */
Traced *operand_at(const Tracer *t, int index);

Traced *traced_plain(Tracer *t, Value *value);
Traced *traced_field(Tracer *t, const Field *field); /* NULL for NULL. */
Extent extent_of(Tracer *t, const Traced *x);

/* Refuses what has none. */
Value *value_of(Tracer *t, Traced *x);

/* An integer field's one piece as a value, which broadcasts to the extent. */
Value *build_form(Tracer *t, const Extent *e, Affine form);

/* `count` rows of a table along an axis, from `first` on. */
Value *build_table_rows(Tracer *t, Value *table, int axis, Affine first, Affine count);

/* NULL unless it is one, or is a constant that can be written so. */
const Field *field_behind(Tracer *t, const Traced *x);

/* The length that a form has in the new graph. */
int64_t typed_length(const Tracer *t, Affine form);

/* Whether a form in the lengths is at least 0. Refuses if that depends on them. */
bool decide(Tracer *t, Affine form);

/* From now on, a form in the lengths is at least 0. */
void assume_lengths(Tracer *t, Affine form);

/* From now on, the past and the new tokens are at most so many. */
void limit_length(Tracer *t, int64_t longest);

/* A short list of integers. */
typedef struct {
    Affine at[MAX_LISTED_ELEMENTS];
    int n; /* -1 if the operand is omitted. */
} Sizes;

/* An operand's elements, or those of the attribute that older opsets have instead. */
Sizes sizes_of(Tracer *t, const char *attr, int input);

/* From -rank to rank - 1, as a non-negative axis. */
int axis_of(const Tracer *t, Affine axis, int rank);

/* A bit for each of the axes. Refuses one that is named twice. */
unsigned axes_mask(const Tracer *t, const Sizes *axes, int rank);

/* ---- trace_fields.c */

/* For an op with a field among its operands; NULL if the result is no field. */
Traced *trace_on_fields(Tracer *t);

/* For Reshape, Flatten, Squeeze and Unsqueeze: the result's extent. False for any other op. */
bool reshaped_extent(Tracer *t, const Extent *from, Extent *out);

Extent expanded_extent(Tracer *t, const Extent *from);
void transposed_axes(Tracer *t, int rank, int *axes);

/* NULL if an operand is. */
const Field *apply_to_fields(Tracer *t, const OpDef *op, const Field *a, const Field *b);

/* True where all the inequalities hold. */
const Field *field_where(Tracer *t, const Extent *e, Inequalities rows);

/* A mask of ones and zeros, which VAR_MASK stands for. */
const Field *padding_field(Tracer *t, DType dtype, const Extent *e);

/* ---- trace_slice.c */

/* Gives a field, the first rows of a constant table, or a plain value. */
Traced *trace_slice(Tracer *t);

/* ---- trace_tables.c */

/* For an op with a table among its operands, or with fields that have the keys' axis and give no
 * field. NULL for any other op, and if the result is no table. */
Traced *trace_on_tables(Tracer *t);

/* The table as [heads, TABLE_ROWS], for scores of that extent. */
Value *table_as_bias(Tracer *t, const Traced *x, const Extent *scores, int64_t heads, bool *by_key);

/* ---- trace_attention.c */

/* A key is hidden if its score is lowered by so much, as by -10000 in any float type. Its weight is
 * then 0 in f32, unless the scores differ by thousands. */
#define HIDDEN_SCORE (-9000.0)

/* For an op with a past, a cache, scores or weights among its operands. */
Traced *trace_on_cache(Tracer *t);

/* The steps of attention. `fresh` is [batch, heads, tokens, size]. */
Traced *cache_append(Tracer *t, Cache *cache, DType dtype, Value *fresh);
Traced *past_append(Tracer *t, const Traced *past, Value *fresh);
Traced *cache_reshape(Tracer *t, const Traced *cache, const Extent *to);
Traced *cache_transpose(Tracer *t, const Traced *cache, const int *axes);
Traced *cache_repeat_heads(Tracer *t, const Traced *cache, int64_t heads);
Traced *scores_new(Tracer *t, Value *queries, const Traced *transposed_keys);
Traced *scores_times(Tracer *t, const Traced *scores, double factor);
Traced *scores_tanh(Tracer *t, const Traced *scores);
Traced *scores_hide(Tracer *t, const Traced *scores, const Field *visible, double hidden);
Traced *scores_add(Tracer *t, const Traced *scores, const Traced *mask);
Traced *scores_softmax(Tracer *t, const Traced *scores);
Value *weigh_values(Tracer *t, const Traced *weights, const Traced *values);

/* How far the key lies behind the query, in the indices of scores. */
Affine distance_behind(const Tracer *t, const Extent *scores);

/* ---- trace_attention_ops.c */

/* For the ops that are all of attention. False if it is none of them. */
bool trace_attention_op(Tracer *t, Traced **out);

/* ---- tokens.c */

/* For a graph that was traced with MANY_TOKENS, whose one argument is the ids and whose one result
 * the logits. Proves that only attention mixes tokens, and makes it a canonical decoder. */
void free_token_count(Tracer *t);

/* For a graph whose one argument is an encoder's output. Proves that no op mixes its rows, and lets
 * it take any number. */
void free_encoded_length(Tracer *t, Module *m);
