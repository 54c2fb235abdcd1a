/* Fits a model to a job that has only some of the ranks that it was meant for. */
#pragma once

#include "driver/model/model.h"

/* Refuses a model that could not run on `min_ranks`, since it names its devices. */
Status model_check_min_ranks(Ctx *cx, const Model *m, int min_ranks);

/* The job's rank i is `ranks.at[i]` of those that the model was opened for. The hosts of its mesh
 * configuration follow. A split that does not fit any more becomes its one kind over all the ranks,
 * or is left to the compiler if it has several. */
Status model_keep_ranks(Arena *a, Model *m, IntVec ranks);
