/* What ONNX Runtime's forms of attention share. They come out as the plain ops that `recognise`
 * fuses. */
#pragma once

#include "ops/compose.h"

/* Each is [batch, length, heads, size]. */
typedef struct {
    Value *q, *k, *v;
} Qkv;

/* All but the first three are optional. */
typedef struct {
    Value *q, *k, *v; /* [batch, heads, length, size]; k and v may have a divisor of q's heads. */
    Value *bias;      /* Added to the scores. */
    Value *visible;   /* Where false, the score is minus infinity. */
    Value *sinks;     /* [heads]: one more score in each softmax, which weighs no value. */
    double softcap;
} Attending;

typedef struct {
    Value *y;                /* [batch, queries, heads * size] */
    Value *scores, *weights; /* Before and after the softmax. */
} Attended;

/* Takes the scale from the attribute of `n`. The results have the element type of the queries. */
Attended build_attending(Builder *b, const Node *n, Attending a);

/* An optional input that is [batch or 1, heads or 1, queries, keys], in its working type. */
Status attention_bias(Builder *b, const Node *n, int input, const Attending *a, Value **out);

/* [batch, length, heads * size] as [batch, length, heads, size]. */
Status split_heads(Builder *b, const Node *n, const char *name, Value *x, int64_t heads,
                   Value **out);

/* Rotates the heads of x[batch, length, heads, size] by the rows that positions[batch or 1, length]
 * name in the inputs `cosines` and `cosines` + 1. */
Status rotate_heads(Builder *b, const Node *n, int cosines, Value *positions, bool interleaved,
                    Value **x);

/* An index for Gather along `length` elements, in which a negative one is out of range. */
Value *build_without_wrapping(Builder *b, Value *index, int64_t length);

/* The input as [batch or 1, length] positions. A single number is the first of each row. */
Status given_positions(Builder *b, const Node *n, int input, int64_t batch, int64_t length,
                       Value **out);

enum { NO_INPUT = VARIADIC };

typedef struct {
    Value *q, *k, *v;     /* [batch, length, heads * size] */
    int mask, past, bias; /* Which inputs of the node those are. */
} Projected;

/* com.microsoft.Attention after its projection: sets the output and the present. */
Status expand_projected_attention(Builder *b, const Node *n, Projected p, Value **out);
