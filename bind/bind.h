/* From a lowered module to what one rank runs. */
#pragma once

#include "ir/ir.h"
#include "kernels/job.h"

typedef struct RankProgram RankProgram;

/* Resolves the rank's tiles, peers and kernels, and plans its memory. Reads no weights. The
 * result lives in `a`, and refers to the module. */
Status bind_rank(Arena *a, const Module *lowered, int rank, const Target *target,
                 RankProgram **out);

/* Verifies that no rank can hang, even if MPI buffers nothing, and that every message meets the
 * receive that was meant for it. Gives each manual region, in place of any that it has, the list of
 * its buffers that are `overwritten` before they are read. */
Status check_communication(Ctx *cx, Module *lowered);
