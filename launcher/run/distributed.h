/* A tensor that lies in tiles on the ranks between runs: carried state, a trained weight, or a
 * caller's tiles. Every rank knows its type and layout, and has the data of its own tile. */
#pragma once

#include "launcher/comm/messenger.h"

typedef struct {
    Type type;
    Layout layout; /* The devices of its mesh are ranks. */
    void *data;
    Arena memory; /* Holds `data`, unless that is borrowed. */
} DistTensor;

/* A tensor without data that lies as a value of a lowered program does. `a` gets its mesh. */
Status dist_like(Arena *a, const Module *lowered, const Value *v, DistTensor *out);

/* One that rank 0 holds whole, in borrowed memory. */
DistTensor dist_on_rank_0(const Type *type, void *data);

/* Has no elements on a rank outside the mesh. */
Type dist_tile(const DistTensor *t, int rank);

/* Not collective. Gives this rank's tile its memory, uninitialised unless `zeroed`. */
Status dist_allocate(Ctx *cx, const World *w, bool zeroed, DistTensor *t);

/* Frees a DistTensor and zeroes it. It suits arena_defer. */
void dist_free(void *tensor);

/* Moves distributed tensors as a run moves its values: along mesh/route.h, through a messenger. */
typedef struct {
    const World *world;
    Messenger *messenger;
    Arena *scratch;
} Router;

/* All that follows is collective, and the ranks agree on the status. */
Status router_open(Arena *a, const World *w, Router *out);

/* Copies between any two layouts. The types are the same. */
Status dist_redistribute(const Router *r, const DistTensor *from, const DistTensor *to);

/* `whole` is dense, and only rank 0 has it. */
Status dist_read(const Router *r, const DistTensor *t, void *whole);
Status dist_write(const Router *r, const DistTensor *t, const void *whole);
