#include "launcher/comm/remote_reader.h"

#include "base/text.h"
#include "launcher/comm/world_mpi.h"

typedef struct {
    int64_t index;
    Extents runs;   /* At most MAX_PIECE_BYTES in all. */
    int64_t writes; /* Then their bytes follow. */
} Request;

typedef struct {
    int64_t status;
    char bytes[MAX_PIECE_BYTES]; /* The runs one after another, or else the message. */
} Reply;

typedef struct {
    RemoteReader *reader; /* NULL once that has ended. */
    DataFile *file;       /* NULL for a sink. */
    Sink sink;
    Ctx *cx; /* That gets its failures. */
    int index;
} Offer;

struct RemoteReader {
    Arena *arena;
    VEC(Offer *) offers; /* NULL where one has been withdrawn. */
    Reply *reply;        /* Made when first needed. */
    bool announced;
};

static void end_reader(void *reader) {
    const RemoteReader *s = reader;
    for (int i = 0; i < s->offers.n; i++)
        if (s->offers.at[i]) s->offers.at[i]->reader = NULL;
}

RemoteReader *remote_reader_new(Arena *a) {
    RemoteReader *s = NEW(a, RemoteReader);
    s->arena = a;
    arena_defer(a, end_reader, s);
    return s;
}

static void withdraw(void *offer) {
    const Offer *o = offer;
    if (o->reader) o->reader->offers.at[o->index] = NULL;
}

static int64_t add_offer(Arena *a, const World *w, DataFile *original, Sink sink) {
    RemoteReader *s = w->reader;
    Offer *o = NEW(a, Offer);
    arena_defer(a, withdraw, o);
    while (o->index < s->offers.n && s->offers.at[o->index]) o->index++;
    if (o->index == s->offers.n) PUSH(s->arena, &s->offers, NULL);
    o->reader = s;
    o->file = original;
    o->sink = sink;
    o->cx = original ? original->arena->cx : a->cx;
    s->offers.at[o->index] = o;
    return o->index;
}

int64_t remote_reader_offer(Arena *a, const World *w, DataFile *original) {
    return add_offer(a, w, original, (Sink){0});
}

int64_t remote_reader_accept(Arena *a, const World *w, Sink sink) {
    return add_offer(a, w, NULL, sink);
}

static Status reserve_reply(Ctx *cx, const World *w) {
    RemoteReader *s = w->reader;
    if (!s->reply) s->reply = arena_try_bulk(s->arena, sizeof(Reply));
    if (s->reply) return STATUS_OK;
    return FAIL(cx, STATUS_FAILED, NO_LOC, "rank %d is out of memory", w->rank);
}

typedef struct {
    const World *world;
    int64_t index;
} Backing;

static Status send_to_rank_0(Ctx *cx, const World *w, const void *data, int64_t bytes) {
    if (world_is_lost(w)) return world_loss(cx, w);
    MPI_Request sent;
    int code =
        MPI_Isend(data, (int)bytes, MPI_BYTE, 0, TAG_REMOTE_READ, MPI_Comm_f2c(w->comm), &sent);
    return world_wait(cx, w, 0, code, &sent);
}

static Status receive(Ctx *cx, const World *w, int peer, void *data, size_t room) {
    MPI_Request received;
    int code = MPI_Irecv(data, (int)room, MPI_BYTE, peer, TAG_REMOTE_READ, MPI_Comm_f2c(w->comm),
                         &received);
    return world_wait(cx, w, peer, code, &received);
}

Status remote_write(Ctx *cx, const World *w, int64_t index, Extents runs, const void *data) {
    TRY(reserve_reply(cx, w));
    Request request = {.index = index, .runs = runs, .writes = true};
    Reply *reply = w->reader->reply;
    TRY(send_to_rank_0(cx, w, &request, sizeof request));
    TRY(send_to_rank_0(cx, w, data, runs.count * runs.bytes));
    TRY(receive(cx, w, 0, reply, sizeof *reply));
    if (reply->status == STATUS_OK) return STATUS_OK;
    return FAIL(cx, STATUS_FAILED, NO_LOC, "%.*s; rank 0 was writing for rank %d", MESSAGE_BYTES,
                reply->bytes, w->rank);
}

static Status fetch_piece(Ctx *cx, const Backing *b, Extents runs, char *to, int64_t to_stride) {
    const World *w = b->world;
    Request request = {.index = b->index, .runs = runs};
    Reply *reply = w->reader->reply;
    TRY(send_to_rank_0(cx, w, &request, sizeof request));
    TRY(receive(cx, w, 0, reply, sizeof *reply));
    if (reply->status != STATUS_OK)
        return FAIL(cx, reply->status == STATUS_REFUSED ? STATUS_REFUSED : STATUS_FAILED, NO_LOC,
                    "%.*s; that was rank 0's copy, read for rank %d", MESSAGE_BYTES, reply->bytes,
                    w->rank);
    for (int64_t i = 0; i < runs.count; i++)
        memcpy(to + i * to_stride, reply->bytes + i * runs.bytes, (size_t)runs.bytes);
    return STATUS_OK;
}

static Status fetch(const DataFile *f, Extents runs, char *to, int64_t to_stride) {
    Ctx *cx = f->arena->cx;
    const Backing *b = f->backing;
    TRY(reserve_reply(cx, b->world));
    int64_t runs_per_piece = max_i64(MAX_PIECE_BYTES / runs.bytes, 1);
    for (int64_t i = 0; i < runs.count; i += runs_per_piece)
        for (int64_t at = 0; at < runs.bytes; at += MAX_PIECE_BYTES) {
            Extents piece = {.offset = runs.offset + i * runs.stride + at,
                             .bytes = min_i64(runs.bytes - at, MAX_PIECE_BYTES),
                             .count = min_i64(runs.count - i, runs_per_piece),
                             .stride = runs.stride};
            TRY(fetch_piece(cx, b, piece, to + i * to_stride + at, to_stride));
        }
    return STATUS_OK;
}

void remote_reader_attach(const World *w, DataFile *copy, int64_t index) {
    Backing *b = copy->backing = NEW(copy->arena, Backing);
    *b = (Backing){w, index};
    copy->fetch = fetch;
}

/* Whether the runs are in order, start within the file, and fit into a reply. */
static bool is_piece_of(Extents runs, int64_t size) {
    return runs.offset >= 0 && runs.offset <= size && runs.bytes > 0 && runs.count > 0 &&
           runs.count <= MAX_PIECE_BYTES / runs.bytes &&
           (runs.count == 1 || (runs.stride >= 0 && runs.stride <= size / (runs.count - 1)));
}

static const Offer *find_offer(const RemoteReader *s, int64_t index) {
    return index >= 0 && index < s->offers.n ? s->offers.at[index] : NULL;
}

Status remote_reader_read(Ctx *cx, const RemoteReader *s, int64_t index, Extents runs, int asker,
                          void *to) {
    const Offer *o = find_offer(s, index);
    if (!o || !o->file || !is_piece_of(runs, o->file->size))
        return FAIL(cx, STATUS_FAILED, NO_LOC,
                    "rank %d asked for bytes that rank 0 has not offered", asker);
    Status status = data_file_read_extents(o->file, runs, to, runs.bytes);
    return status == STATUS_OK ? status : FAIL(cx, status, NO_LOC, "%s", o->cx->message);
}

Status remote_reader_write(Ctx *cx, const RemoteReader *s, int64_t index, Extents runs, int asker,
                           const void *data) {
    const Offer *o = find_offer(s, index);
    if (!o || o->file || !is_piece_of(runs, o->sink.size) ||
        (runs.count > 1 && runs.stride < runs.bytes) ||
        (runs.count - 1) * runs.stride + runs.bytes > o->sink.size - runs.offset)
        return FAIL(cx, STATUS_FAILED, NO_LOC, "rank %d sent bytes that rank 0 has no place for",
                    asker);
    Status status = o->sink.write(o->sink.user, runs, data);
    return status == STATUS_OK ? status : FAIL(cx, status, NO_LOC, "%s", o->cx->message);
}

/* Returns the size of the reply. Rank 0 may be waiting to tell of a failure of its own, so it keeps
 * that message. */
static int answer(Ctx *cx, const Request *request, int asker, RemoteReader *s) {
    Reply *reply = s->reply;
    Extents runs = request->runs;
    char own[MESSAGE_BYTES];
    memcpy(own, cx->message, MESSAGE_BYTES);
    reply->status = request->writes
                        ? remote_reader_write(cx, s, request->index, runs, asker, reply->bytes)
                        : remote_reader_read(cx, s, request->index, runs, asker, reply->bytes);
    if (reply->status != STATUS_OK) {
        memcpy(reply->bytes, cx->message, MESSAGE_BYTES);
        memcpy(cx->message, own, MESSAGE_BYTES);
        return (int)offsetof(Reply, bytes) + MESSAGE_BYTES;
    }
    if (request->writes) return (int)offsetof(Reply, bytes);
    const DataFile *f = s->offers.at[request->index]->file;
    if (!s->announced)
        ctx_notice(f->arena->cx, "%s: rank %d has no matching copy, so rank 0 sends it its tiles",
                   f->path, asker);
    s->announced = true;
    return (int)((int64_t)offsetof(Reply, bytes) + runs.count * runs.bytes);
}

Status remote_reader_serve(Ctx *cx, const World *w, bool *served) {
    MPI_Comm comm = MPI_Comm_f2c(w->comm);
    MPI_Status from;
    int found = 0;
    *served =
        MPI_Iprobe(MPI_ANY_SOURCE, TAG_REMOTE_READ, comm, &found, &from) == MPI_SUCCESS && found;
    if (!*served) return STATUS_OK;
    if (reserve_reply(cx, w) != STATUS_OK) {
        world_lose(w);
        return STATUS_FAILED;
    }
    int asker = from.MPI_SOURCE;
    Request request = {0};
    TRY(receive(cx, w, asker, &request, sizeof request));
    if (request.writes) TRY(receive(cx, w, asker, w->reader->reply->bytes, MAX_PIECE_BYTES));
    MPI_Request sent;
    int bytes = answer(cx, &request, asker, w->reader);
    int code = MPI_Isend(w->reader->reply, bytes, MPI_BYTE, asker, TAG_REMOTE_READ, comm, &sent);
    return world_wait(cx, w, asker, code, &sent);
}
