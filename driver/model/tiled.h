/* Checks of the options' --tile against a model. */
#pragma once

#include "driver/model/model.h"
#include "driver/model/signature.h"

/* Refuses tiles that do not divide the ranks, or that are carried. */
Status tiles_check_request(Ctx *cx, const Model *m);

/* Refuses a name that is no input or output. */
Status tiles_check_names(Arena *a, TileSpecs specs, const Signature *signature);

/* The same without a signature. `compiled` is optional; without it, any gradient's name passes. */
Status tiles_check_model(Ctx *cx, const Model *m, const Compiled *compiled);
