/* The cost model, in seconds. It decides stages, micro-batches, forks, the schedule and the
 * automatic split. It reads only the options, never the machine, so plans are reproducible.
 * This part prices ops; links.h prices transfers. */
#pragma once

#include "lowering/options.h"

typedef struct {
    const Module *module;
    const LowerOptions *options;
    IntVec host_of_rank, assignment;
    /* For an op that has no mesh yet, and for every op if the devices `are_alike`. */
    Costs costs;
    int threads;
    bool are_alike;
    Map *judged; /* By mesh: the positions among which an op's slowest is. */
} CostModel;

CostModel cost_model(const Module *m, const LowerOptions *options);

/* The same model if every device were like this one. */
CostModel cost_model_of(const CostModel *model, int device);

int host_of(const CostModel *model, int device);
Costs device_costs(const CostModel *model, int device);

/* Of all its threads: gigabytes a second from memory. */
double device_bandwidth(const CostModel *model, int device);

/* What an op costs one thread of its slowest device: that device's tile, at its speed. */
typedef struct {
    double scaling; /* The part that shrinks with the number of rows. */
    double fixed;   /* Starting it, and streaming its weights. */
    int threads;    /* Of that device. */
} OpCost;

/* How often the model takes a node's regions to run: a loop's constant count, and otherwise 1. */
double predicted_trips(const Node *n);

/* `constants` is by value id. Both branches of an `if` count. */
OpCost op_cost(const CostModel *model, const bool *constants, const Node *n);

/* The time on `threads` threads, which a small op cannot keep busy. */
double op_seconds(OpCost cost, int threads);

/* Of one message between hosts. */
double network_seconds(const CostModel *model, double bytes);
