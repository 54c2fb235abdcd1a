/* The plan file: a program as written and as lowered, with its options and its weights.
 *
 *   bytes 0-7     "\x89MESHC\r\n"
 *   bytes 8-15    the format's version; like all numbers here, little-endian
 *   bytes 16-23   the length of the description
 *   bytes 24-31   XXH3 of everything from byte 32 up to the weights
 *   from byte 32  the description: a PlanFile of proto/plan.proto, then zeros
 *   from the next multiple of 4096 to the end: the weights, each at a multiple of 64
 *
 * The version rises only when an older reader would misread a file. Every reader takes all the
 * versions before its own; tests/data holds a sample of each. */
#pragma once

#include "ir/ir.h"
#include "proto/plan.pb-c.h"

typedef Meshc__PlanFile PlanDescription;

typedef struct {
    const PlanDescription *description;
    DataFile *file; /* Checks the weights as they are read. */
} Plan;

/* By its signature. */
bool file_is_plan(DataFile *file);

/* Reads and checks all but the weights. The result lives in the file's arena. */
Status plan_open(DataFile *file, Plan *out);

/* Reads the description's `source` or `lowered`. Its tensors refer to the plan's file. */
Status plan_read_module(Ctx *cx, const Plan *plan, ProtobufCBinaryData text, Module **out);

/* Fills in the programs and all that concerns the weights, which it copies a chunk at a time.
 * `lowered` may be NULL. */
Status plan_write(Arena *a, const char *path, PlanDescription description, const Module *source,
                  const Module *lowered);
