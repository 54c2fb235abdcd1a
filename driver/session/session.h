/* A model that is kept ready to run on the ranks of a job, behind a queue of requests.
 *
 * Rank 0 alone has the model and the inputs. Inside session_lead it submits requests and polls for
 * replies, while the other ranks follow its commands. A lone rank needs no session_lead. Calls that
 * are not marked otherwise are for rank 0. */
#pragma once

#include "driver/model/model.h"
#include "driver/session/file_runs.h"
#include "launcher/run/executor.h"

typedef struct Session Session;

/* On every rank, and needs no message. Borrows the world, and the model, which counts only on
 * rank 0. The session ends with `a`, which must be before MPI does. */
Session *session_new(Arena *a, const World *w, const Model *model, const ExecutorOptions *options);

typedef struct {
    Status (*body)(Ctx *cx, void *user); /* On rank 0. */
    /* For requests with a `call`: collective work, after which the ranks have the same status. */
    Status (*on_call)(Ctx *cx, void *user, const void *call);
    void *user;
    /* Programs that are loaded get memory for as many runs at once as keep the ranks busy, and an
     * idle rank goes to sleep sooner. Not for requests with a `call`, or that record. */
    bool overlaps;
    /* On every rank, if the options tile files. Each request is then for one run at most. */
    const FileHooks *files;
} Leader;

/* Collective. Runs the body, and lets the runs that it has left in flight end. Unless the world is
 * lost, all ranks get the body's status and message. */
Status session_lead(Session *s, const Leader *leader);

/* For shapes, or values that decide them, that the session has not met lately, it lowers the model
 * again under the same split; the weights stay where they are.
 *
 * Where data decides a shape, a run is one of each part of the model, and no other overlaps with
 * it. Loading concerns the first part, and a record the last.
 *
 * With `carry` in the options, each run takes the state that the one before it has left, so they
 * run one at a time. A carried input that is given starts that state afresh. One that is left out
 * goes on from the last run that succeeded, or else starts empty or as zeros. */
typedef struct {
    NamedTensors inputs; /* Borrowed until the last reply. */
    void *tag;           /* Comes back in each reply. */
    /* Optional: the encoder program of the model's step program (lowering/state/paged.h), to run in
     * its place, under the same split. A session takes only one, after it has loaded a step. */
    const Module *encoder;
    /* Each run has a reply, and a failure is the last. The inputs' values may be changed between a
     * reply and the next poll, unless they decide shapes. With 0, the program is only loaded, and
     * the one reply has no outputs. */
    int64_t runs;
    bool records; /* The last reply tells what happened on every rank. */
    /* Optional: at most 64 bytes for every rank's `on_call`, which comes before the first run. */
    const void *call;
    size_t call_bytes;
    int64_t batch; /* For the leader's `files`. */
} Request;

/* It lasts until the next poll, as does all that it refers to. */
typedef struct {
    void *tag;
    Status status;          /* After a failure, the context has the message. */
    bool is_internal_error; /* It failed for a host's memory or a file, not for its inputs. */
    NamedTensors outputs;
    Record record;
} Reply;

enum { MAX_RUNS_IN_FLIGHT = MAX_RUN_SLOTS };

/* Whether a request may be submitted now. That is so whenever the session is idle. */
bool session_has_room(const Session *s);

/* Whether every request has had its last reply. */
bool session_is_idle(const Session *s);

void session_submit(Session *s, Request request);

/* Does some of the work, or waits briefly. `reply` is NULL unless one is ready; those of runs come
 * in the order of the requests. Fails only if the world is lost. */
Status session_poll(Session *s, const Reply **reply);

/* Polls until there is a reply, and returns its status. */
Status session_wait(Session *s, const Reply **reply);

/* For an idle session: submit one request, and wait for its reply. */
Status session_run(Session *s, const NamedTensors *inputs, NamedTensors *outputs);
Status session_load(Session *s, const NamedTensors *inputs);

/* For an idle session. Random ops go on with the numbers that they draw after so many runs. */
void session_set_run_count(Session *s, uint64_t count);

/* When the session has room. The next run starts with no state. */
void session_forget_state(Session *s);

/* For an idle session. Gives the carried outputs, whole, in `a`. */
Status session_gather_state(Session *s, Arena *a, NamedTensors *out);

/* For a step program (lowering/state/paged.h): how many pages the ranks have room for. The first
 * program that is loaded settles that, so it should be the largest. 0 until then. */
int64_t session_pages(const Session *s);

/* What lowering and loading its programs has taken so far. */
double session_loading_ms(const Session *s);

/* On any rank: the program of the latest request; NULL if none. Other ranks than 0 know only
 * `lowered`. */
const Compiled *session_compiled(const Session *s);
Executor *session_executor(const Session *s);

/* On every rank, in `on_call`: where it gives and gets its tiles of the options' resident values.
 * Each one in whose mesh the rank lies needs dense memory for its tile, shared with no other. */
const TileArguments *session_tile_arguments(const Session *s);
void session_set_tile(Session *s, const TileArgument *tile, void *data);

/* ---- Repeating a run. Every rank makes these calls, outside session_lead. No command is sent, so
 * the run's own end is the only collective. */

/* After a request for one run has succeeded: whether it can be repeated, which stays so until
 * another request is made. All ranks get the same answer. */
bool session_may_repeat(Session *s);

/* Not collective, and due before a repeat that this rank does not decline. Rank 0 gives inputs with
 * the names and types of that request's. Returns whether they want the same program. */
bool session_prepare_repeat(Session *s, const NamedTensors *inputs);

/* Collective. Runs the latest program again, with the tiles that have been set. A rank that
 * declines needs only those of the outputs. STATUS_DIFFERS means that the run is void: it has
 * changed nothing but the memory of the outputs, old and new. */
Status session_repeat(Session *s, Vote vote, NamedTensors *outputs);
