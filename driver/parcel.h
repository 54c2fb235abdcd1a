/* A module as one block of bytes, to be sent to the other ranks of a job. Tensors that are in
 * files travel as references, so that each rank reads just its own tiles, on its own host. */
#pragma once

#include "ir/ir.h"

typedef struct {
    const void *data;
    size_t bytes;
} Parcel;

Parcel parcel_pack(Arena *a, const Module *m);

/* The module lives in `cx`, and refers to the parcel's bytes. */
Status parcel_unpack(Ctx *cx, Parcel parcel, Module **out);
