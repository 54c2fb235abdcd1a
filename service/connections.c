#include "service/connections.h"

#include <sys/socket.h>

#include "base/arena.h"
#include "base/clock.h"

Connection *connection_open(Connections *cs, int socket) {
    Connection *vacant = NULL, *oldest = NULL;
    int n_open = 0;
    pthread_mutex_lock(&cs->lock);
    for (Connection *c = cs->all; c < cs->all + COUNT_OF(cs->all); c++) {
        if (!c->is_open) vacant = c;
        if (!c->is_open || c->is_evicted) continue;
        n_open++;
        if (!c->is_busy && (!oldest || c->since < oldest->since)) oldest = c;
    }
    if (n_open >= MAX_CONNECTIONS && oldest) {
        shutdown(oldest->socket, SHUT_RDWR);
        oldest->is_evicted = true;
    }
    if (vacant) *vacant = (Connection){.is_open = true, .socket = socket, .since = clock_ms()};
    pthread_mutex_unlock(&cs->lock);
    return vacant;
}

void connection_set_busy(Connections *cs, Connection *c, bool busy) {
    if (!c) return;
    pthread_mutex_lock(&cs->lock);
    c->is_busy = busy;
    c->since = clock_ms();
    pthread_mutex_unlock(&cs->lock);
}

void connection_close(Connections *cs, Connection *c) {
    if (!c) return;
    pthread_mutex_lock(&cs->lock);
    c->is_open = false;
    pthread_mutex_unlock(&cs->lock);
}
