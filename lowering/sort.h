/* Puts definitions before uses. */
#pragma once

#include "ir/ir.h"

/* Sorts each region of @main, keeping the written order where dependence allows. `partner`, by
 * node id, gives a recv its send. Refuses a cycle, listing its ops. A manual region stays as it is
 * written. */
Status sort_module(Module *m, Node *const *partner);
