/* Inputs and outputs of which each rank's caller has its own tile: distributed tensors whose data
 * are the caller's. Every rank has the same `specs`. */
#pragma once

#include "api/tensors.h"
#include "driver/session/session.h"

/* Collective. Rank 0 gets the types of all ranks' `own` tiles, by rank and then by spec. */
Status tiles_gather(Arena *a, const World *w, TileSpecs specs, const NamedTensors *own,
                    const Type **types);

/* On rank 0: its `own` inputs, with the whole type and no data in the place of each tile. Refuses
 * tiles that do not make a tensor. */
Status tiles_join(Arena *a, const World *w, TileSpecs specs, const Type *types,
                  const NamedTensors *own, NamedTensors *whole);

/* For a prepared session: adds memory for this rank's tiles of the outputs to `outputs`. */
Status tiles_allocate(Arena *a, const World *w, TileSpecs specs, const Session *session,
                      NamedTensors *outputs);

/* Hands it those, and this rank's `own` tiles of the inputs. */
void tiles_attach(TileSpecs specs, Session *session, const NamedTensors *own,
                  const NamedTensors *outputs);
