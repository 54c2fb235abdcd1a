/* Computes values at compile time, with the same kernels that run them later. */
#pragma once

#include "ops/build.h"

/* What a value depends on. Each includes those before it. */
typedef enum {
    DEPENDS_ON_CONSTANTS = 1,
    DEPENDS_ON_INPUTS, /* Small ones, whose values may decide shapes. */
    DEPENDS_ON_DATA,   /* Only a run can tell. */
} Dependence;

enum { MAX_SHAPE_INPUT_ELEMENTS = 4096 };

Evaluator *evaluator_new(Module *m);

/* Makes an argument of @main available. The tensor may lack data, if only its type is known. It is
 * NULL for an input that stays on the ranks. */
void evaluator_offer_input(Evaluator *e, const Value *input, const Tensor *tensor);

/* The names of the inputs whose values have been used. */
StringVec evaluator_inputs_used(const Evaluator *e);

Dependence evaluator_dependence(Evaluator *e, const Value *v);

/* For a value that does not depend on data. The result lives as long as the module. */
Status evaluate(Evaluator *e, const Value *v, const Tensor **out);
