/* Compares a distributed run's outputs with those of one rank, or with given ones. */
#pragma once

#include "driver/check/diagnose.h"

typedef struct {
    const char *name;
    Type type;
    double largest;         /* Absolute difference. */
    const char *difference; /* NULL within the tolerance. */
    double rms;             /* Of the difference, if there is one. */
    const char *rounding;   /* If rounding activations to 8 bits explains it: words for that. */
} Verdict;

typedef VEC(Verdict) Verdicts;

/* All but `world` and `options` matter only on rank 0. */
typedef struct {
    const World *world;
    const ExecutorOptions *options;
    const Model *model;
    const NamedTensors *inputs;
    const char *expect; /* A file of outputs, or NULL for a run on one rank. */
    Tolerance tolerance;

    Verdicts verdicts; /* Filled in: one per output that was compared. */
} Check;

/* Collective. Runs `s`, and checks it. With STATUS_DIFFERS, the message says where the
 * difference starts and what causes it. */
Status check_outputs(Ctx *cx, Check *c, Session *s);
