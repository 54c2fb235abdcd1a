/* The open connections of a service. When there are too many, the one that has waited longest for
 * its client is closed, so that idle or slow clients cannot keep others out. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

enum { MAX_CONNECTIONS = 512, SPARE_CONNECTIONS = 128 }; /* Spare: those on their way out. */

typedef struct {
    bool is_open, is_busy, is_evicted; /* Busy: a whole request has come, and is being answered. */
    int socket;
    double since;
} Connection;

/* Start one as `{PTHREAD_MUTEX_INITIALIZER}`. Any thread may use it. */
typedef struct {
    pthread_mutex_t lock;
    Connection all[MAX_CONNECTIONS + SPARE_CONNECTIONS];
} Connections;

/* NULL if there is no room. Here and below, a NULL connection is allowed. */
Connection *connection_open(Connections *cs, int socket);
void connection_set_busy(Connections *cs, Connection *c, bool busy);

/* Before its socket is closed. */
void connection_close(Connections *cs, Connection *c);
