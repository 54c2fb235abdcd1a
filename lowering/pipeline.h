/* The passes, as one table, and the loop that runs them. */
#pragma once

#include "lowering/options.h"

typedef struct Rest Rest; /* lowering/canonical/cut.h */

/* One lowering of one module. */
typedef struct Lowering {
    Ctx *cx;
    Module *module; /* Changed in place. */
    const LowerOptions *options;
    Shapes shapes;
    Placement placement; /* Starts as the request has it. The passes decide what is open. */

    /* Optional: called after each pass, once its result is verified. */
    void (*after_pass)(void *user, const char *pass, const Module *m, double milliseconds);
    void *user;
    bool verify_each; /* Else only the last result is verified. */

    bool may_cut; /* The caller can run a model in parts. */

    int next_pass;  /* The first row of the pipeline that has not had its turn. */
    bool unchanged; /* Set by a pass that found nothing to do, to skip its row's `then`. */

    /* What the passes found. */
    StringVec shape_inputs; /* Inputs whose values decided a shape. */
    Rest *rest;             /* If the graph was cut: what follows the module. */
    bool assumes_unclamped; /* A Slice was spared a cut, so a run fails if it is clamped. */
    double predicted_ms;

    Value *first_output; /* The model's own, from select-outputs until select-gradients. */
    bool differentiated;
} Lowering;

/* The rows before which callers stop, where the module's form does not tell. */
typedef enum {
    STAGE_TYPING = 1,   /* Before it, the outputs are selected. */
    STAGE_RECOGNITION,  /* Before it, all types are static, and no op is fused. */
    STAGE_DISTRIBUTION, /* Before it, nothing depends on the placement. */
    STAGE_SCHEDULING,
} Stage;

typedef struct {
    const char *name;
    Status (*run)(Lowering *l);
    Form needs, leaves;
    const char *summary;
    Stage begins;
    Status (*then[3])(Lowering *l); /* Run in order after the pass, before it is verified. */
} Pass;

extern const Pass pipeline[];
extern const int pipeline_length;

Lowering lowering_start(Ctx *cx, Module *module, const LowerOptions *options, Shapes shapes);

/* At the same row, with a clone of the module in `a`. */
Lowering lowering_copy(Arena *a, const Lowering *l);

/* Runs the passes that are left until the module has the form `goal`. */
Status lower_to(Lowering *l, Form goal);

/* Runs the passes that are left before the stage. */
Status lower_until(Lowering *l, Stage stage);

/* For `meshc opt`: runs the passes that are left, up to and including the next of that name. A name
 * that is unknown, or whose turn is over, is wrong usage. */
Status lower_pass(Lowering *l, const char *name);
