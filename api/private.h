/* What the Python module needs beyond meshc.h. It comes with its own copy of the library, so these
 * calls may change in any release, although they are exported. */
#pragma once

#include "api/meshc.h"

#pragma GCC visibility push(default)

/* Collective. Stands in for meshc_run on a rank that has no inputs to give, and refuses the run. */
meshc_status meshc_private_refuse(meshc_session *session, const char *why);

/* The rest is for a session whose ranks are a worker pool (driver/workers/pool.h). Of meshc.h it
 * takes the calls that are not collective, and meshc_close when no other is under way. Its notices
 * include all that mpirun and the ranks print. No call waits long, so that Python can handle its
 * signals in between, and any thread may make one at any time. */

typedef struct meshc_request meshc_request;

/* `words` are the model and its options, and end with NULL. Close `*out` after a failure too. */
meshc_status meshc_private_start(const char *program, const char *const *words,
                                 meshc_session **out);

/* Waits at most `timeout_ms` for the ranks. Repeat it until it fails or is `done`. */
meshc_status meshc_private_await_start(meshc_session *session, int timeout_ms, int *done);

/* With `afresh`, the ranks first forget the state that they carry. */
meshc_status meshc_private_submit(meshc_session *session, const meshc_tensor *inputs,
                                  size_t n_inputs, int afresh, meshc_request **out);

/* The same wait for a run. */
meshc_status meshc_private_await_run(meshc_request *request, int timeout_ms, int *done);

/* For a reply that is a stream: as pool_read. */
meshc_status meshc_private_read(meshc_request *request, void *to, size_t size, int timeout_ms,
                                int64_t *n_read);
void meshc_private_cancel(meshc_request *request);

int meshc_private_is_up(meshc_session *session);

/* As pool_standing. */
void meshc_private_standing(meshc_session *session, int *n_ranks, int *n_restarts);

/* Waits at most that long for a stream to be whole, and takes nothing from it. */
void meshc_private_await_end(meshc_request *request, int timeout_ms);

/* The data is writable, and lasts until the request is released, even if the session does not. */
const meshc_tensor *meshc_private_result(const meshc_request *request, const char *name);

/* Also before the run has ended. */
void meshc_private_release(meshc_request *request);

/* Waits until the ranks are gone. Calls of this must not overlap. */
void meshc_private_stop(meshc_session *session);

#pragma GCC visibility pop
