/* How the end of a call reaches the library's caller. */
#pragma once

#include "api/meshc.h"
#include "base/context.h"

/* After a failure, keeps the context's message for meshc_error. `lost`: the ranks have parted. */
meshc_status conclude(const Ctx *cx, Status status, bool lost);

/* For a failure without a context. */
meshc_status fail_early(meshc_status status, const char *message);
