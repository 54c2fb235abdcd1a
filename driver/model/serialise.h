/* A module as one block of bytes, to be sent to the other ranks of a job. Tensors that are in
 * files travel as references, so that each rank reads just its own tiles, on its own host
 * if the copy there matches, and else from rank 0. */
#pragma once

#include "ir/ir.h"
#include "launcher/comm/world.h"

typedef struct {
    const void *data;
    size_t bytes;
    const Tensor *originals; /* On rank 0 alone: a tensor of each place. */
} SerialisedModule;

/* On rank 0. The module's files must outlive what is unpacked. So must, on a lone rank, its
 * tensors in memory, but for those in the arena of its context. */
Status module_serialise(Arena *a, const World *w, const Module *m, SerialisedModule *out);

/* The module lives in `cx`, and refers to those bytes. */
Status module_deserialise(Ctx *cx, const World *w, SerialisedModule serialised, Module **out);
