#include "api/status.h"

#include <stdio.h>

_Static_assert((int)MESHC_REFUSED == STATUS_REFUSED && (int)MESHC_USAGE == STATUS_USAGE &&
                   (int)MESHC_FAILED == STATUS_FAILED,
               "statuses convert by a cast");

static _Thread_local char last_error[MESSAGE_BYTES];

const char *meshc_version(void) { return MESHC_VERSION; }

const char *meshc_error(void) { return last_error; }

meshc_status fail_early(meshc_status status, const char *message) {
    snprintf(last_error, sizeof last_error, "%s", message);
    return status;
}

meshc_status conclude(const Ctx *cx, Status status, bool lost) {
    if (status == STATUS_OK) return MESHC_OK;
    return fail_early(lost ? MESHC_LOST : (meshc_status)status, cx->message);
}
