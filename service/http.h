/* Carries exchanges over HTTP, on libmicrohttpd, with a thread for each connection. It keeps the
 * limits on connections and bodies. */
#pragma once

#include "service/exchange.h"
#include "service/listener.h"

typedef struct {
    int64_t max_body;
    int idle_timeout;   /* Seconds of silence that close a connection. */
    int upload_timeout; /* Seconds for a whole body to arrive. */

    /* Called on connections' threads, under a guard, and may block. `admit` sees only the headers,
     * and may leave something in `*state`. A failure of either is answered with its message. */
    Status (*admit)(void *user, Exchange *x, void **state);
    Status (*answer)(void *user, Exchange *x, void *state);
    /* After every `admit`, once the response is sent, or the client has gone. */
    void (*finish)(void *user, const Exchange *x, void *state);
    void *user;
} HttpOptions;

/* Takes the listener's socket. Ends with `a`, which waits for the calls that are under way. */
Status http_start(Arena *a, Listener *listener, const HttpOptions *options);
