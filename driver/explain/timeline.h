/* When each op and transfer would run: the simulation whose end is predicted_ms. */
#pragma once

#include "driver/model/compile.h"
#include "lowering/cost/cost.h"
#include "lowering/pipeline.h"

/* A branch or a loop is one interval, as long as its longest region takes once. */
typedef struct {
    const Node *node;
    double start_ms, end_ms;
} Interval;

/* Intervals of no length are left out. */
typedef struct {
    const Mesh *mesh;
    VEC(Interval) ops;       /* In order, and apart. */
    VEC(Interval) transfers; /* That end on the mesh, or leave it for rank 0. They may overlap. */
    double busy_ms;
} TimelineRow;

typedef struct {
    VEC(TimelineRow) rows; /* One for each of the user's or the split's meshes. */
    double total_ms;
    CostModel model;
} Timeline;

/* Lowers a copy of `typed` as far as its schedule, with the placement of `compiled`. */
Status predict_timeline(const Lowering *typed, const Compiled *compiled, Timeline *out);
