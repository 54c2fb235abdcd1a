#include "driver/workers/wire.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/build.h"

typedef enum { ROLE_TENSOR, ROLE_TEXT, ROLE_INPUT, ROLE_OPTIONAL, ROLE_OUTPUT, ROLE_SYMBOL } Role;

typedef struct {
    int64_t role;
    Type type;
    size_t name, data; /* Offsets in the body. */
} Item;

typedef struct {
    Role role;
    const char *name;
    Tensor tensor;
} Content;

typedef VEC(Content) Contents;

static size_t aligned(size_t bytes) { return (size_t)round_up((int64_t)bytes, FRAME_ALIGNMENT); }

static Pieces pack(Arena *a, FrameKind kind, Contents contents) {
    static char padding[FRAME_ALIGNMENT];
    size_t name = (size_t)contents.n * sizeof(Item), end = name;
    for (int i = 0; i < contents.n; i++) end += strlen(contents.at[i].name) + 1;
    FrameHeader *header = arena_alloc(a, 1, sizeof *header + end);
    Item *items = (Item *)(header + 1);
    Pieces pieces = {0};
    PUSH(a, &pieces, (struct iovec){header, sizeof *header + end});
    for (int i = 0; i < contents.n; i++) {
        const Content *c = &contents.at[i];
        items[i] = (Item){.role = c->role, .type = c->tensor.type, .name = name};
        size_t length = strlen(c->name) + 1;
        memcpy((char *)items + name, c->name, length);
        name += length;
        size_t bytes = c->role == ROLE_TENSOR ? (size_t)type_bytes(&c->tensor.type) : 0;
        if (!bytes) continue;
        items[i].data = aligned(end);
        PUSH(a, &pieces, (struct iovec){padding, items[i].data - end});
        PUSH(a, &pieces, (struct iovec){c->tensor.data, bytes});
        end = items[i].data + bytes;
    }
    *header = (FrameHeader){.kind = kind, .n_items = contents.n, .body_bytes = end};
    return pieces;
}

Pieces pack_signature(Arena *a, const Signature *s) {
    Contents c = {0};
    PUSH(a, &c, (Content){ROLE_TEXT, s->distribution});
    for (const Port *p = s->inputs.at; c.n <= s->inputs.n; p++)
        PUSH(a, &c,
             (Content){.role = p->optional ? ROLE_OPTIONAL : ROLE_INPUT,
                       .name = p->name,
                       .tensor = {p->type}});
    for (int i = 0; i < s->outputs.n; i++)
        PUSH(a, &c,
             (Content){.role = ROLE_OUTPUT,
                       .name = s->outputs.at[i].name,
                       .tensor = {s->outputs.at[i].type}});
    for (int i = 0; i < s->symbols.n; i++) PUSH(a, &c, (Content){ROLE_SYMBOL, s->symbols.at[i]});
    return pack(a, FRAME_READY, c);
}

Pieces pack_tensors(Arena *a, FrameKind kind, const NamedTensors *tensors) {
    Contents c = {0};
    for (int i = 0; i < tensors->n; i++)
        PUSH(a, &c,
             (Content){.role = ROLE_TENSOR,
                       .name = tensors->at[i].name,
                       .tensor = tensors->at[i].tensor});
    return pack(a, kind, c);
}

static const Item *items_of(const Frame *f) { return (const Item *)f->body; }

Signature unpack_signature(Arena *a, const Frame *f) {
    Signature s = {0};
    for (const Item *item = items_of(f); item < items_of(f) + f->header.n_items; item++) {
        Port port = {.name = f->body + item->name,
                     .type = item->type,
                     .optional = item->role == ROLE_OPTIONAL};
        if (item->role == ROLE_TEXT)
            s.distribution = port.name;
        else if (item->role == ROLE_SYMBOL)
            PUSH(a, &s.symbols, port.name);
        else if (item->role == ROLE_OUTPUT)
            PUSH(a, &s.outputs, port);
        else
            PUSH(a, &s.inputs, port);
    }
    return s;
}

NamedTensors unpack_tensors(Arena *a, const Frame *f) {
    NamedTensors tensors = {0};
    for (const Item *item = items_of(f); item < items_of(f) + f->header.n_items; item++)
        PUSH(a, &tensors, (NamedTensor){f->body + item->name, {item->type, f->body + item->data}});
    return tensors;
}

bool wire_send(int socket, uint64_t tag, Pieces pieces) {
    FrameHeader *header = pieces.at[0].iov_base;
    header->tag = tag;
    snprintf(header->build, sizeof header->build, "%s", this_build);
    struct iovec *next = pieces.at, *end = next + pieces.n;
    while (next < end) {
        struct msghdr message = {.msg_iov = next,
                                 .msg_iovlen = (size_t)min_i64(end - next, IOV_MAX)};
        ssize_t sent = sendmsg(socket, &message, MSG_NOSIGNAL);
        if (sent < 0 && errno == EINTR) continue;
        if (sent < 0) return false;
        for (; next < end && (size_t)sent >= next->iov_len; next++) sent -= (ssize_t)next->iov_len;
        if (sent)
            *next = (struct iovec){(char *)next->iov_base + sent, next->iov_len - (size_t)sent};
    }
    return true;
}

bool wire_send_bytes(int socket, FrameHeader header, const void *body) {
    struct iovec pieces[] = {{&header, sizeof header}, {(void *)body, header.body_bytes}};
    return wire_send(socket, header.tag, (Pieces){pieces, COUNT_OF(pieces)});
}

bool wire_send_text(int socket, FrameHeader header, const char *text) {
    header.body_bytes = strlen(text) + 1;
    return wire_send_bytes(socket, header, text);
}

bool wire_receive(int socket, void *to, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got = recv(socket, (char *)to + done, bytes - done, MSG_WAITALL);
        if (got == 0 || (got < 0 && errno != EINTR)) return false;
        if (got > 0) done += (size_t)got;
    }
    return true;
}

bool wire_send_standing(int socket, int n_ranks, bool is_restart, const char *cause) {
    return wire_send_text(
        socket,
        (FrameHeader){.kind = FRAME_STANDING, .tag = (uint64_t)n_ranks, .n_items = is_restart},
        cause);
}

/* What follows the first `done` bytes of a frame, up to the end of its header or of its body. */
static struct iovec rest_of(const Frame *f, size_t done) {
    const size_t head = sizeof f->header;
    if (done < head) return (struct iovec){(char *)&f->header + done, head - done};
    return (struct iovec){f->body + (done - head), head + f->header.body_bytes - done};
}

bool wire_send_some(int socket, const Frame *f, size_t *n_sent) {
    for (struct iovec rest; (rest = rest_of(f, *n_sent)).iov_len;) {
        const ssize_t sent = send(socket, rest.iov_base, rest.iov_len, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent <= 0) return false;
        *n_sent += (size_t)sent;
    }
    return true;
}

Arrival wire_receive_some(int socket, FrameReader *reader, Frame *out) {
    Frame *f = &reader->frame;
    for (struct iovec rest; (rest = rest_of(f, reader->received)).iov_len;) {
        const ssize_t got = recv(socket, rest.iov_base, rest.iov_len, MSG_DONTWAIT);
        if (got < 0 && (errno == EAGAIN || errno == EINTR)) return ARRIVAL_PENDING;
        if (got <= 0) return ARRIVAL_CLOSED;
        reader->received += (size_t)got;
        if (reader->received != sizeof f->header) continue;
        if (strncmp(f->header.build, this_build, sizeof f->header.build) != 0)
            return ARRIVAL_OF_OTHER_BUILD;
        if (posix_memalign((void **)&f->body, FRAME_ALIGNMENT, f->header.body_bytes + 1) != 0)
            return ARRIVAL_TOO_LARGE;
    }
    *out = *f;
    *reader = (FrameReader){0};
    return ARRIVAL_WHOLE;
}

const char *arrival_failure(Arrival arrival) {
    return arrival == ARRIVAL_TOO_LARGE
               ? "out of memory for a run's tensors"
               : "the meshc program is another build than this process has loaded; restart this "
                 "process, or install meshc again";
}

void frame_reader_reset(FrameReader *reader) {
    free(reader->frame.body);
    *reader = (FrameReader){0};
}
