/* Where several ranks give the same thing, only one copy is used. These refuse copies that differ.
 */
#pragma once

#include "api/settings.h"
#include "driver/model/signature.h"
#include "launcher/comm/world.h"

/* Collective. Replaces each rank's own settings with rank 0's. Refuses an option that rank 0 does
 * not give, and a path, which may be NULL, of a file that is not like rank 0's. */
Status agree_on_model(Ctx *cx, const World *w, const char *path, Settings *settings);

/* One rank's inputs to a run. */
typedef struct {
    const World *world;
    const Ports *ports;
    TileSpecs tiles;
    const NamedTensors *own;
    bool has_copies;   /* On some rank; known once they have been gathered. */
    uint64_t *digests; /* On rank 0, once gathered: by rank and then by port. */
} GivenInputs;

/* Whether this rank gives an input or a tile that an earlier rank has too. */
bool gives_copies(const GivenInputs *g);

/* Collective, and needed only if some rank does. */
Status gather_digests(Arena *a, GivenInputs *g);

/* On rank 0. Refuses a copy that differs from that of the first rank to have it. */
Status compare_digests(Ctx *cx, const GivenInputs *g);

/* Copies can also be compared by one sum over all ranks. Of the k ranks that give the same input or
 * tile, the first adds 1 - k times its hash and each other its hash, so equal copies cancel. */
typedef struct {
    uint64_t factor, seed;
} CopyTerm;

/* One for each of this rank's inputs, for runs in which every rank gives what it has given now. */
CopyTerm *copy_terms(Arena *a, const GivenInputs *g);

uint64_t copy_checksum(CopyTerm term, const Tensor *input);
