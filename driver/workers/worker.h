/* The ranks' side of a worker pool. */
#pragma once

#include "driver/model/signature.h"
#include "driver/session/session.h"

/* For rank 0 of a job that a worker pool has started. The socket closes with `a`. */
Status worker_connect(Arena *a, int *out);

/* On rank 0. Tells the pool that the ranks are up, and runs its requests until it shuts the socket.
 * If `merged` is the session's model, and not NULL, waiting requests may run as one batch. */
Status worker_serve(Ctx *cx, Session *s, int socket, const Signature *signature,
                    const Model *merged);
