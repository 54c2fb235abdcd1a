/* A worker pool: ranks in other processes that keep one model loaded, and run the requests sent to
 * them.
 *
 * The calling process needs no MPI. It starts the meshc program, which starts mpirun if there are
 * several ranks, and talks to rank 0 over a local socket that only this user can use. So rank 0
 * must be on this host. The ranks end with the pool, and with this process however that ends.
 * Nothing here prints, exits or handles signals; a worker pool has one thread of its own.
 *
 * Any thread may call these at any time, each with a context of its own, except that pool_start
 * and pool_stop must not overlap. In a forked child the pool is down, and the ranks are left alone.
 */
#pragma once

#include "driver/model/signature.h"

typedef struct WorkerPool WorkerPool;

typedef struct {
    const char *program; /* The path of meshc, of this very version. */
    StringVec words;     /* The model and its options, as for `meshc run`. */
    double run_timeout;  /* Seconds without a reply while one is due, until the ranks are ended. */

    /* Optional, and called on the pool's thread. */
    /* A notice of the ranks, ahead of the reply that it concerns, or a line that they printed. */
    void (*on_notice)(void *user, const char *text);
    void (*on_change)(void *user); /* The pool has come up, or gone down. */
    void *user;
} PoolOptions;

typedef enum { POOL_DOWN, POOL_STARTING, POOL_UP } PoolState;

enum { WAIT_FOR_EVER = -1 };

/* Copies the options; a `run_timeout` of 0 is none. The pool is down. It is stopped and freed
 * with `a`, when no other call on it may be under way. */
WorkerPool *pool_new(Arena *a, const PoolOptions *options);

/* Starts the ranks if the pool is down, and does not wait for them. */
Status pool_start(Ctx *cx, WorkerPool *p);

/* The same for ranks that are there already, behind a connected socket, which the pool takes. */
Status pool_attach(Ctx *cx, WorkerPool *p, int socket);

/* Waits while the pool is starting, at most `timeout_ms`. */
PoolState pool_wait(WorkerPool *p, int timeout_ms);

/* Fails unless the pool is up, with the status and the message that the ranks ended with. */
Status pool_check(Ctx *cx, WorkerPool *p);

/* With --min-ranks a pool stays up while its ranks are replaced (driver/workers/relay.h). */
typedef struct {
    int n_ranks;    /* 0 unless they are ready. */
    int n_restarts; /* Other than by pool_start. */
} PoolStanding;

PoolStanding pool_standing(WorkerPool *p);

/* Fails, with the cause, if there are none. */
Status pool_count_ranks(Ctx *cx, WorkerPool *p, int *out);

/* Ends the ranks, and waits until they are gone. Requests without a reply fail. */
void pool_stop(WorkerPool *p);

/* Copies into `a` what the ranks said when they last came up. Fails if they never have. */
Status pool_signature(Arena *a, WorkerPool *p, Signature *out);

/* Stands for a request until its reply has been collected. */
typedef struct Ticket Ticket;

/* Sends a request, straight from the tensors' memory, which is free again on return. Blocks while
 * rank 0 has no room for it. Requests run in the order of these calls, several at once. The
 * ticket ends with `a`, even before its reply has come. With `afresh`, the ranks first forget the
 * state that they carry. Fails only as pool_check does. */
Status pool_submit(Arena *a, WorkerPool *p, const NamedTensors *inputs, bool afresh, Ticket **out);

/* Whether the request has ended, after waiting for that at most `timeout_ms`. */
bool pool_poll(WorkerPool *p, Ticket *t, int timeout_ms);

/* Waits for the reply. The outputs are writable, and last as long as the ticket's arena, even if
 * the pool does not. After a failure, ticket_fault says whose it was. */
Status pool_collect(WorkerPool *p, Ticket *t, NamedTensors *outputs);

/* For a request whose reply comes after a stream of bytes, which waits here until it is read. Takes
 * up to `size` of them, after waiting for any at most `timeout_ms`. `*n_read` is negative until the
 * stream has begun, and with a size of 0 only that is awaited. False once the request has ended and
 * nothing is left to read. */
bool pool_read(WorkerPool *p, Ticket *t, void *to, size_t size, int timeout_ms, int64_t *n_read);

/* Asks the ranks to end a stream early. Any thread may, also while another reads. */
void pool_cancel(WorkerPool *p, const Ticket *t);

typedef enum {
    FAULT_OF_REQUEST, /* It was refused, or its run failed on its data. */
    FAULT_OF_RANKS,   /* They could not get ready for it: memory ran out, or a file changed. */
    FAULT_RANKS_LOST, /* They ended before they could reply. */
} Fault;

Fault ticket_fault(const Ticket *t);

/* How many requests have run in one batch with others. */
int64_t pool_merged_requests(const WorkerPool *p);
