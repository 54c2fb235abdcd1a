/* All besides its rows that decides the bytes of a run over a data set, and so must be the same
 * when the run is resumed. */
#pragma once

#include "driver/batches/batching.h"
#include "driver/session/session.h"
#include "formats/journal.h"

/* `compiled` is for the first batch, and `found` has each rank's threads. Reads the model's weights
 * through. */
Status list_settings(Arena *a, const Model *m, const Compiled *compiled, const MeshConfig *found,
                     const ExecutorOptions *options, const Batching *batching, Settings *out);

/* Adds the setting under which the ranks, and what follows from them, may differ. */
void allow_other_ranks(Arena *a, Settings *settings);

/* Refuses, naming the first that differs. The version of meshc may differ. */
Status check_settings(Arena *a, const char *folder, const Settings *then, const Settings *now);

/* The version of meshc that began a run; NULL if it is this one. */
const char *other_version(const Settings *then);

Status refuse_to_resume(Ctx *cx, const char *folder, const char *cause);
