/* What a worker pool's callers share with its thread. Others see only pool.h. */
#pragma once

#include <stdatomic.h>
#include <stdlib.h>

#include "base/thread.h"
#include "driver/workers/child.h"
#include "driver/workers/pool.h"
#include "driver/workers/wire.h"

struct Ticket {
    Ticket *next;
    uint64_t tag;
    Arena *arena;
    _Atomic int owners; /* The arena, and the pool's queue. */
    pthread_cond_t changed;
    bool has_ended;
    Frame reply;

    bool is_streaming;
    char *unread;
    size_t n_unread;
};

struct WorkerPool {
    PoolOptions options;
    pid_t owner;
    _Atomic int64_t n_merged;

    pthread_mutex_t sending; /* Taken before `lock`. Keeps `socket` open, and frames whole. */
    pthread_mutex_t lock;    /* For all down to `message`. */
    pthread_cond_t changed;
    PoolState state;
    bool stopping;
    Ticket *first; /* Those that await their reply, the oldest first. */
    uint64_t last_tag;
    double due_since; /* The last reply, or the start of the wait for one. */
    Frame ready;
    PoolStanding standing;
    Status status; /* Why it is down, or has no ranks. */
    char message[MESSAGE_BYTES];

    /* The watcher's, while there is one. */
    bool watched;
    pthread_t watcher;
    Child child;
    int listener, socket, wake;
    FrameReader incoming;
    char verdict[256]; /* Why the pool itself gave up on the ranks. */
};

static inline void ticket_release(void *ticket) {
    Ticket *t = ticket;
    if (--t->owners) return;
    pthread_cond_destroy(&t->changed);
    free(t->reply.body);
    free(t->unread);
    free(t);
}

/* Under the lock. The end of the list if there is none. */
static inline Ticket **find_ticket(WorkerPool *p, uint64_t tag) {
    Ticket **link = &p->first;
    while (*link && (*link)->tag != tag) link = &(*link)->next;
    return link;
}

/* Starts the thread, for a child and its listener or for a socket. The pool is then starting. */
Status watcher_start(Ctx *cx, WorkerPool *p);

/* Ends the ranks, and joins the thread. */
void watcher_stop(WorkerPool *p);
