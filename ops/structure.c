/* The ops that give a program its structure. Passes and the binder give them their meaning. */
#include "ops/build.h"
#include "ops/registry.h"

#define HOLDS_REGIONS(count) .max_out = VARIADIC, .resultless = true, .n_regions = (count)

const OpDef structure_ops[] = {
    {"cluster", .max_in = VARIADIC, HOLDS_REGIONS(1), .syntax = SYNTAX_CLUSTER},
    {"parallel", HOLDS_REGIONS(1), .syntax = SYNTAX_BLOCK},
    {"fork", HOLDS_REGIONS(1), .syntax = SYNTAX_BLOCK},
    {"call", .max_in = VARIADIC, HOLDS_REGIONS(0), .attrs = "callee:s!", .syntax = SYNTAX_CALL},
    {"if", .min_in = 1, .max_in = VARIADIC, HOLDS_REGIONS(2), .syntax = SYNTAX_IF},
    {"while", .min_in = 1, .max_in = VARIADIC, HOLDS_REGIONS(1), .syntax = SYNTAX_WHILE},
    {"send", .min_in = 1, .max_in = 1, .resultless = true, .attrs = "key:s!", .flags = OP_EFFECT},
    {"recv", .attrs = "key:s!", .flags = OP_EFFECT},
    {"transfer", .min_in = 1, .max_in = 1, .attrs = "key:s kind:s"},
    {0},
};
