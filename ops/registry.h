/* The list of all ops. */
#pragma once

#include "ir/op.h"

/* Each file of ops/ defines one family, `const OpDef NAME_ops[]`, which ends with `{0}`, and
 * has a line in families.def. */
#define FAMILY(name) extern const OpDef name##_ops[];
#include "ops/families.def"
#undef FAMILY

const OpList *all_ops(void);
