/* Converts between a model's request and its plan's description. model_save_plan is here too. */
#pragma once

#include "driver/model/model.h"

/* Merges the options of m->plan into `o`, the requested ones, or refuses a conflict. */
Status adopt_plan(Ctx *cx, Model *m, LowerOptions *o);

/* Whether the model has a plan whose lowered program suits this meshc and the request. */
bool plan_is_usable(const Model *m);

/* What the plan has chosen, if it was compiled for this request and these shapes; else NULL. That
 * holds where it must be lowered again, as for tiles of files, whatever the costs are now. */
const Placement *planned_placement(Arena *a, const Model *m, Shapes shapes);

/* The plan's split if one was asked for when it was compiled, and else auto. */
Strategy planned_split_request(const Model *m);

/* The size that the plan was compiled for, or -1. */
int64_t planned_dim(const Model *m, const char *name);

/* Verified, but its communication is not yet checked. */
Status read_planned_lowering(Ctx *cx, const Model *m, Compiled *out);
