/* Statuses, located messages, and the context that owns both and the arenas.
 *
 * Library code returns a Status and never exits or prints. Two kinds of failure leave by a jump
 * to the innermost ctx_guard instead, because checking them at each call would bury the logic:
 * an arena without memory, and an op that cannot be built (ops/build.h). Whatever is acquired
 * under a guard belongs to an arena (arena_defer), so the jump leaks nothing. */
#pragma once

#include <setjmp.h>

#include "base/arena.h"

/* The values are the program's exit statuses. */
typedef enum {
    STATUS_OK = 0,
    STATUS_REFUSED = 1, /* Bad input, found before anything ran. */
    STATUS_USAGE = 2,
    STATUS_FAILED = 3, /* Failed while running. */
    STATUS_DIFFERS = 4,
} Status;

/* A place in the user's input. Any part may be missing. */
typedef struct {
    const char *file;
    int line, column; /* From 1. Columns count characters. */
    const char *node; /* An ONNX node's name. */
    const char *op;   /* The op as the user's file names it. */
} Loc;

#define NO_LOC ((Loc){0})
#define FILE_LOC(path) ((Loc){.file = (path)})

enum { MESSAGE_BYTES = 8192 }; /* A longer message is cut. */

/* How far some long work has come. It has ended when `done` reaches `total`, which is negative
 * while it is unknown. The first report starts its clock. */
typedef struct {
    const char *work; /* "Loading weights". */
    const char *unit; /* "rows"; NULL for bytes. */
    int64_t done, total;
} Progress;

/* Used by one thread at a time, and never moved after ctx_init. */
struct Ctx {
    Arena arena;                 /* Lives as long as the context. */
    Arena scratch;               /* Reset after each pass. */
    char message[MESSAGE_BYTES]; /* The last failure: "place: cause; what to do". */
    void (*on_notice)(void *user, const char *text);
    void (*on_progress)(void *user, const Progress *progress);
    void *user;
    struct Source *sources;         /* See base/source.h. */
    struct FileLog *file_log;       /* See base/files/data_file.h. */
    struct NamedFiles *named_files; /* See base/files/overwrite.h. */
    int64_t allocations_left;       /* Tests count this down to a failure. Negative: no limit. */
    jmp_buf *guard;
    Status escaped;
};

void ctx_init(Ctx *cx);
void ctx_destroy(Ctx *cx);

/* Runs `body`, and returns its status or the one that it escaped with. Guards nest. */
Status ctx_guard(Ctx *cx, Status (*body)(Ctx *, void *), void *argument);
_Noreturn void ctx_escape(Ctx *cx, Status status);

bool ctx_may_allocate(Ctx *cx);

/* Records the message and returns `status`. The arguments may point into cx->message.
 * It is UTF-8 with no control character but newline, so names cannot drive a terminal. */
Status ctx_fail(Ctx *cx, Status status, Loc loc, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

/* Tells the user something that is not a failure. */
void ctx_notice(Ctx *cx, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Cheap enough to call for each small piece of the work: the listener decides when to show it. */
static inline void ctx_progress(Ctx *cx, Progress progress) {
    if (cx->on_progress) cx->on_progress(cx->user, &progress);
}

static inline void ctx_advance(Ctx *cx, Progress *progress, int64_t amount) {
    progress->done += amount;
    ctx_progress(cx, *progress);
}

/* For work that ends before its total, or had none. */
static inline void ctx_finish(Ctx *cx, Progress progress) {
    progress.total = progress.done;
    ctx_progress(cx, progress);
}

/* `model.onnx: node "fc1" (Gemm)` or `ring.meshir:12:3`; empty for NO_LOC. */
const char *loc_text(Arena *a, Loc loc);

/* The comma lets static analysis see that a failure is never STATUS_OK. */
#define FAIL(cx, status, loc, ...) (ctx_fail(cx, status, loc, __VA_ARGS__), status)
#define REFUSE(cx, loc, ...) FAIL(cx, STATUS_REFUSED, loc, __VA_ARGS__)

#define TRY(call)                                                                                  \
    do {                                                                                           \
        Status tried_ = (call);                                                                    \
        if (tried_ != STATUS_OK) return tried_;                                                    \
    } while (0)
