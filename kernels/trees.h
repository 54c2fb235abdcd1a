/* Ensembles of decision trees. */
#pragma once

#include "kernels/job.h"
#include "mesh/type.h"

/* How a feature can compare with a threshold. */
enum { TREE_LESS = 1, TREE_EQUAL = 2, TREE_GREATER = 4, TREE_MISSING = 8, TREE_LEAF = 16 };

/* Four i32 of a table. A leaf's votes are those from next[0] up to next[1]. */
typedef struct {
    int32_t test; /* TREE_LEAF, or the outcomes that lead to next[1]. The others lead to next[0]. */
    int32_t feature;
    int32_t next[2];
} TreeNode;

typedef enum { VOTES_SUM, VOTES_MIN, VOTES_MAX } VoteRule;

typedef struct {
    DType dtype; /* f32 or f64. */
    VoteRule rule;
    int64_t rows, features, targets, trees, nodes, votes;
} Forest;

/* The job's operands, which are dense. Those with no type here have the forest's. */
enum {
    FOREST_FEATURES,   /* [rows, features] */
    FOREST_ROOTS,      /* i32[trees] */
    FOREST_NODES,      /* TreeNode[nodes] */
    FOREST_THRESHOLDS, /* [nodes] */
    FOREST_TARGETS,    /* i32[votes] */
    FOREST_WEIGHTS,    /* [votes] */
    FOREST_SCORES,     /* A result, [rows, targets]: 0 where no leaf voted. */
    FOREST_VOTED,      /* A result, bool[rows, targets]. */
};

/* A row's votes are combined in the order of the trees. Fails on a table that leads out of range,
 * or round in a circle. */
Job forest_job(Arena *a, const Forest *forest);
