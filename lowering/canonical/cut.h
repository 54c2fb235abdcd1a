/* Cutting a graph where data decides a shape.
 *
 * bind-shapes types all that it can, which is one *part*. The ops that it had to put off
 * (ops/defer.h) become a program of their own, the *rest*. Its inputs are what they use of this
 * part's inputs and results. Once those have values it is lowered like any model, and may be cut
 * again. */
#pragma once

#include "lowering/pipeline.h"
#include "ops/defer.h"

typedef struct {
    const char *name; /* In the part before. */
    bool is_output;   /* Of that part; else one of its inputs. */
} Crossing;

/* It shares nothing with the lowering that made it, and ends with the last arena that holds it. */
struct Rest {
    Module *module;          /* Sorted. Its results are the model's outputs. */
    VEC(Crossing) crossings; /* One for each of its arguments. */
    uint64_t key[2];         /* Equal for equal programs. */
    Loc loc;                 /* Of the first op that was put off, */
    const char *wanted;      /* and the operand that it waits for. */

    Arena arena;
    int n_holders;
};

void rest_hold(Arena *holder, Rest *rest);

static inline bool same_rest(const Rest *a, const Rest *b) {
    return a && b ? a->key[0] == b->key[0] && a->key[1] == b->key[1] : a == b;
}

typedef struct {
    int n_values; /* That the part before computes for it. */
    int64_t bytes;
    int n_ops; /* Without constants. */
} CutSummary;

CutSummary summarise_cut(const Rest *rest);

/* Gradients, and values that stay on the ranks, need the whole graph in one program. */
bool may_be_cut(const Module *source, const LowerOptions *options);

/* If the results of @main need any op that was put off: sets l->rest, which the module's arena
 * holds, and makes @main return what that needs. */
Status cut_graph(Lowering *l, Deferral *deferral);
