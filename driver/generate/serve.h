/* A generator as the ranks' side of a worker pool (driver/workers/pool.h). */
#pragma once

#include "driver/generate/generate.h"

/* Loads it, tells the pool that the ranks are up, and serves until the pool shuts the socket.
 *
 * A request with "ids" starts a sequence, and its other inputs are the settings. It is refused, or
 * gets an empty piece of stream at once, then one for each token, and an empty reply. The reply to
 * a request without inputs has the generator's limits and counters. */
Status generator_serve(Ctx *cx, Generator *g, Session *s, const ExecutorOptions *executor,
                       int socket);
