#include "driver/trace.h"

#include "base/files/out_file.h"
#include "formats/json.h"
#include "ops/registry.h"

enum { MESSAGE_TRACK = 1 << 16, FLUSH_BYTES = 1 << 20 };

typedef struct {
    Arena *arena;
    Text text;        /* Events are streamed, since there may be millions. */
    Map nodes, names; /* By order. */
    Map tracks;       /* Those that have been named. */
    Map arrows;       /* (Transfer, sender, receiver, end) to how many it has had. */
} Tracer;

static const char *name_of(Tracer *t, const Node *n) {
    void **slot = map_slot(t->arena, &t->names, &n->order, sizeof n->order);
    const char *key = node_string(n, "key", NULL);
    if (!*slot) *slot = (void *)json_quoted(t->arena, key ? key : node_label(t->arena, n));
    return *slot;
}

static void name_track(Tracer *t, int rank, int track) {
    const int key[] = {rank, track};
    void **slot = map_slot(t->arena, &t->tracks, key, sizeof key);
    if (*slot) return;
    *slot = t;
    text_printf(&t->text, ",\n{\"ph\":\"M\",\"name\":\"thread_name\",\"pid\":%d,\"tid\":%d,", rank,
                track);
    if (track == MESSAGE_TRACK)
        text_put(&t->text, "\"args\":{\"name\":\"messages\"}}");
    else
        text_printf(&t->text, "\"args\":{\"name\":\"thread %d\"}}", track);
}

/* Messages of one transfer between two ranks keep their order, so counting pairs the ends up. */
static void add_arrow_end(Tracer *t, const Event *e, const Node *n) {
    bool starts = e->kind == EVENT_SEND;
    const int key[] = {(int)node_int(n, "id", 0), starts ? e->rank : e->peer,
                       starts ? e->peer : e->rank, starts};
    void **slot = map_slot(t->arena, &t->arrows, key, sizeof key);
    if (!*slot) *slot = NEW(t->arena, int);
    text_printf(
        &t->text,
        ",\n{\"ph\":\"%s\",\"bp\":\"e\",\"cat\":\"transfer\",\"name\":%s,\"id\":\"%d.%d.%d.%d\","
        "\"pid\":%d,\"tid\":%d,\"ts\":%.3f}",
        starts ? "s" : "f", name_of(t, n), key[0], key[1], key[2], (*(int *)*slot)++, e->rank,
        MESSAGE_TRACK, (starts ? e->start : e->end - 0.01 * (e->end - e->start)) * 1e6);
}

static void add_event(Tracer *t, const Event *e, const Event *previous) {
    const Node *n = map_get(&t->nodes, &e->order, sizeof e->order);
    if (!n) return;
    bool sends = node_is(n, &op_mpi_isend);
    int track = e->kind == EVENT_KERNEL ? e->thread : MESSAGE_TRACK;
    const char *category = e->kind == EVENT_KERNEL ? "op"
                           : e->kind == EVENT_SEND ? "send"
                           : e->kind == EVENT_RECV ? "post"
                           : sends                 ? "sent"
                                                   : "recv";
    name_track(t, e->rank, track);
    /* The messages of one step share a slice. */
    if (!previous || previous->order != e->order || previous->end != e->end)
        text_printf(&t->text,
                    ",\n{\"ph\":\"X\",\"cat\":\"%s\",\"name\":%s,\"pid\":%d,\"tid\":%d,\"ts\":%.3f,"
                    "\"dur\":%.3f,\"args\":{\"op\":\"%s\"}}",
                    category, name_of(t, n), e->rank, track, e->start * 1e6,
                    (e->end - e->start) * 1e6, n->op->name);
    if (e->kind == EVENT_SEND || (e->kind == EVENT_WAIT && !sends)) add_arrow_end(t, e, n);
}

static Status flush(Tracer *t, OutFile *file) {
    size_t length = t->text.length;
    t->text.length = 0;
    return out_file_write(file, t->text.data, length);
}

Status trace_write(Arena *a, const char *path, const Module *lowered, const Record *record) {
    Tracer t = {a, {.arena = a}};
    for (int f = 0; f < lowered->funcs.n; f++)
        EACH_NESTED_NODE(n, &lowered->funcs.at[f]->body)
            if (n->order) *map_slot(a, &t.nodes, &n->order, sizeof n->order) = n;
    OutFile *file = NULL;
    TRY(out_file_create(a, path, &file));
    text_put(&t.text, "{\"displayTimeUnit\":\"ms\",\"traceEvents\":[");
    for (int rank = 0; rank < lowered->assignment.n; rank++) {
        text_printf(&t.text,
                    "%s\n{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%d,\"args\":{\"name\":"
                    "\"rank %d\"}}",
                    rank ? "," : "", rank, rank);
        name_track(&t, rank, 0);
    }
    for (int i = 0; i < record->n_events; i++) {
        add_event(&t, &record->events[i], i ? &record->events[i - 1] : NULL);
        if (t.text.length > FLUSH_BYTES) TRY(flush(&t, file));
    }
    text_put(&t.text, "\n]}\n");
    TRY(flush(&t, file));
    if (record->truncated)
        ctx_notice(a->cx, "the trace holds only each rank's first %d events", MAX_EVENTS_PER_RANK);
    return out_file_commit(file);
}
