/* Computes values at compile time, with the same kernels that run them later. */
#pragma once

#include "ops/build.h"

/* What a value depends on. Each includes those before it. */
typedef enum {
    DEPENDS_ON_CONSTANTS = 1,
    /* Through ops that give no fewer elements than they take. So the inputs are no larger than the
     * value, and a lowering may as well be specific to them. */
    DEPENDS_ON_INPUTS,
    DEPENDS_ON_WORK, /* Through other ops too, which are better left to the ranks. */
    DEPENDS_ON_DATA, /* Only a run can tell. */
} Dependence;

Evaluator *evaluator_new(Module *m);

/* Makes an argument of @main available. The tensor may lack data, if only its type is known. It is
 * NULL for an input that stays on the ranks. */
void evaluator_offer_input(Evaluator *e, const Value *input, const Tensor *tensor);

/* The names of the inputs whose values have been used. */
StringVec evaluator_inputs_used(const Evaluator *e);

Dependence evaluator_dependence(Evaluator *e, const Value *v);

/* For a value that does not depend on data. The result lives as long as the module. */
Status evaluate(Evaluator *e, const Value *v, const Tensor **out);
