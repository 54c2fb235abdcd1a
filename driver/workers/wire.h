/* What passes between a worker pool and its rank 0. Both ends are one build of meshc, on one host
 * and of one user, so the form is native, trusted, and free to change.
 *
 * Rank 0 sends FRAME_READY once, notices at any time, and for each request a reply with its tag.
 * When the pool shuts its end, the ranks finish. A frame is a header and a body: a table of items,
 * their names, and their data, each at a multiple of FRAME_ALIGNMENT, so it is used where it lands.
 */
#pragma once

#include <sys/socket.h>

#include "driver/model/signature.h"

/* In the ranks' environment: the abstract name of the pool's socket. */
#define POOL_SOCKET_VARIABLE "MESHC_POOL_SOCKET"

enum { FRAME_ALIGNMENT = 64 };

typedef enum {
    FRAME_READY,
    FRAME_REQUEST,
    FRAME_FRESH_REQUEST, /* One that first forgets the carried state. */
    FRAME_CANCEL,        /* Of the request with that tag, which still gets its reply. */
    FRAME_NOTICE,
    FRAME_STREAM, /* Bytes ahead of the reply. They are the whole body, and may be none. */
    FRAME_REPLY,
    FRAME_MERGED_REPLY,   /* To a request that ran in one batch with others. */
    FRAME_INTERNAL_ERROR, /* The reply to a request that failed by no fault of its own. */
    FRAME_RANKS_LOST,     /* The reply that the pool or a relay makes up. */
    FRAME_STANDING,       /* See wire_send_standing. */
} FrameKind;

typedef struct {
    char build[64]; /* this_build. Stays first in every version. */
    FrameKind kind;
    Status status; /* Of a reply. */
    uint64_t tag;  /* Of a request, and of its reply. */
    int64_t n_items;
    size_t body_bytes;
} FrameHeader;

typedef struct {
    FrameHeader header;
    char *body;
} Frame;

/* A frame on its way out, which borrows the tensors' data. */
typedef VEC(struct iovec) Pieces;

Pieces pack_signature(Arena *a, const Signature *s);
Pieces pack_tensors(Arena *a, FrameKind kind, const NamedTensors *tensors);

/* The results refer to the body. */
Signature unpack_signature(Arena *a, const Frame *f);
NamedTensors unpack_tensors(Arena *a, const Frame *f);

/* These block, raise no signal, and are false if the other end has gone. */
bool wire_send(int socket, uint64_t tag, Pieces pieces);
bool wire_send_text(int socket, FrameHeader header, const char *text); /* It is the whole body. */
bool wire_send_bytes(int socket, FrameHeader header, const void *body);
bool wire_receive(int socket, void *to, size_t bytes);

/* How many ranks there are, and whether they have just been started again. With none, `cause` says
 * why. The count is the frame's tag, and the flag its number of items. */
bool wire_send_standing(int socket, int n_ranks, bool is_restart, const char *cause);

/* ---- Without waiting */

/* Goes on after the `*n_sent` bytes that have gone. Returns whether all have. */
bool wire_send_some(int socket, const Frame *f, size_t *n_sent);

/* A frame on its way in. Start one as zero. */
typedef struct {
    Frame frame;
    size_t received; /* Of its header and body. */
} FrameReader;

typedef enum {
    ARRIVAL_PENDING,
    ARRIVAL_WHOLE, /* The caller frees the body. */
    ARRIVAL_CLOSED,
    ARRIVAL_OF_OTHER_BUILD,
    ARRIVAL_TOO_LARGE,
} Arrival;

/* Reads what has arrived of the next frame. */
Arrival wire_receive_some(int socket, FrameReader *reader, Frame *out);

/* The message for one of the last two. */
const char *arrival_failure(Arrival arrival);

void frame_reader_reset(FrameReader *reader);
