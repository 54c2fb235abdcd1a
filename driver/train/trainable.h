/* Which of an ONNX model's initializers are weights to train, and which are only constants. */
#pragma once

#include "ir/ir.h"

/* Gives the names of those that match `train`, if that has any globs, and do not match `freeze`.
 * What looks like a constant must be named exactly. Warns of each that has several users. */
Status choose_trainable(const Module *source, StringVec train, StringVec freeze, StringVec *out);

/* Of the names and values of all other initializers. Checkpoints keep it, so it may not change. */
Status hash_untrained(const Module *source, StringVec trained, uint64_t *out);
