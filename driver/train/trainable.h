/* Which of an ONNX model's initializers are weights to train, and which are only constants. */
#pragma once

#include "ir/ir.h"

/* A floating-point tensor that is stored in the model. */
typedef struct {
    const char *name;
    StringVec aliases; /* The other names that globs see. */
    Tensor tensor;
    const char *why_left_out; /* NULL if it is trained. */
} Parameter;

typedef VEC(Parameter) Parameters;

/* Lists them in the module's arena. Those are trained that match `train`, if that has any globs,
 * and do not match `freeze`; what looks like a constant must be named exactly. Only `savable`
 * tensors are trained. Warns of each trained one that has several users. */
Status choose_trainable(const Module *source, NamedTensors savable, StringVec train,
                        StringVec freeze, Parameters *out);

/* Of the names and values of all other initializers. Checkpoints keep it, so it may not change. */
Status hash_untrained(const Module *source, StringVec trained, uint64_t *out);
