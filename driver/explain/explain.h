/* What a lowered program does, and what other splits would. Needs no MPI job. */
#pragma once

#include "driver/explain/shares.h"
#include "driver/explain/tilings.h"
#include "driver/explain/timeline.h"
#include "driver/explain/traffic.h"
#include "driver/model/model.h"
#include "lowering/search/search.h"

typedef struct {
    const Mesh *mesh;
    int n_ops; /* That compute, not counting the copies for micro-batches. */
    const Node *first_op, *last_op;
    int n_weights, n_split_weights;
} MeshSummary;

typedef struct {
    int64_t weight_bytes, peak_bytes;
    int64_t working_bytes; /* All that a run needs beside the constants. */
} RankSummary;

typedef struct {
    const Node *node; /* A `per_device`, which has the analysis in its attributes. */
    bool proven;
} ManualSummary;

typedef struct {
    VEC(MeshSummary) meshes;
    VEC(ManualSummary) manual_regions;
    VEC(RankSummary) ranks;
    Candidates alternatives; /* On as many ranks; none if meshes are given. */
    const char *advice;      /* Set if more ranks will not help. */
    RankShares shares;       /* None if the ranks are alike and get equal shares. */
    FewerHosts fewer_hosts;
    Traffic traffic;

    /* Only if figures were asked for: */
    Timeline timeline;
    TensorGroups tensor_groups;
} Explanation;

Status explain(Ctx *cx, const Model *model, const NamedTensors *inputs, const Compiled *compiled,
               bool with_figures, Explanation *out);

bool is_chosen(const Compiled *compiled, const Candidate *c);

enum { MAX_SHOWN_ALTERNATIVES = 8 };

/* The fastest few, and the chosen one wherever it stands. */
Candidates leading_alternatives(Arena *a, const Compiled *compiled, const Explanation *e, int most);
