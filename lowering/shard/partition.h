/* What the files of the pass `partition` share. */
#pragma once

#include "lowering/graph.h"
#include "lowering/shard/sharding.h"
#include "lowering/shard/tree.h"

typedef struct Halos Halos;

typedef struct {
    Module *module;
    Arena *scratch;
    const bool *floating; /* By value id, below n_known. */
    int n_known;
    Map versions; /* Value id to a ValueVec: the same tensor in other layouts. */
    Trees trees;
    Node *user; /* The node being served; NULL at the end of `region`. */
    Region *region;
    const Origin *origin;
    Factors rule;
    Halos *halos;
    const bool *summed_further; /* By value id, below n_known. */
} Partitioner;

bool is_floating(const Partitioner *p, const Value *v);

/* In the region of `v`, just before what needs it. */
Site site_for(const Partitioner *p, const Value *v);

/* A transfer, unless `v` has that layout. If `kind` is NULL, the meshes decide it. */
Value *move_to(Partitioner *p, Site site, Value *v, const Layout *to, const char *kind);

/* The same as one transfer, whose layout the caller may still widen. */
Value *move_directly(Partitioner *p, Site site, Value *v, const Layout *to, const char *kind);

/* A version without partial sums from which to reach `layout`. */
Value *source_for(Partitioner *p, Value *v, const Layout *layout);

/* The value in a layout without partial sums. */
Value *require(Partitioner *p, Value *v, const Layout *layout);

/* The sum of a value's terms, in a layout from which `target` is cheap to reach. */
Value *add_up(Partitioner *p, Site site, Value *v, const Layout *target);

/* By value id: whether its one use is to be summed along some axes, perhaps through reshapes. If it
 * is a partial sum, each device does that with its own term, and sends less. */
bool *find_summed_further(const Module *m);

/* Whether `v` is such a value, and would be a partial sum in that layout. */
bool keeps_terms(const Partitioner *p, const Value *v, const Layout *layout);

/* Whether `n` can run on the terms that its input has kept. If so, sets its result's layout. */
bool runs_on_terms(Partitioner *p, const Node *n, Layout *made);
