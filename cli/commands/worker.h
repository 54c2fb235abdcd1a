/* What the ranks of a worker pool and those of a service have in common. */
#pragma once

#include "cli/start.h"
#include "driver/model/signature.h"

/* On rank 0. Loads the model ahead of requests. */
Status load_for_requests(Ctx *cx, const Rank *rank, Signature *out);
