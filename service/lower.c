#include "service/lower.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>

#include "base/clock.h"
#include "base/files/data_file.h"
#include "base/files/descriptor.h"
#include "base/files/private_folder.h"
#include "base/text.h"
#include "driver/workers/child.h"
#include "service/body.h"

enum { MAX_VALUE_BYTES = 4096, MAX_FILE_NAME = 200, MAX_NOTES = 32, NOTE_BYTES = 1024 };

/* Those of `meshc compile` that name no file. */
static const char *const options[] = {
    "-n",       "--threads", "--split", "--dim",      "--microbatches", "--fork", "--memory-limit",
    "--output", "--grad",    "--loss",  "--quantize", "--activations"};

typedef struct {
    Exchange *x;
    const char *folder, *model, *result;
    StringVec words;
    Child child;
    char notes[MAX_NOTES][NOTE_BYTES];
    int n_notes; /* With those that found no room. */
} Upload;

static Status cannot_store(Ctx *cx) {
    return FAIL(cx, STATUS_FAILED, NO_LOC, "cannot store the upload: %s", strerror(errno));
}

/* Keeps only the cause of the last failure, whose message starts with a path of the server's. */
static Status fail_without_path(Ctx *cx, const char *what) {
    const char *cause = strrchr(cx->message, ':');
    return FAIL(cx, STATUS_FAILED, NO_LOC, "%s%s", what, cause ? cause : "");
}

static bool is_plain_name(const char *name) {
    return name && *name && *name != '.' && !strchr(name, '/') && strlen(name) <= MAX_FILE_NAME;
}

static Status store(const Upload *u, const char *name, const Field *f) {
    Ctx *cx = u->x->arena->cx;
    int fd = open(arena_printf(u->x->arena, "%s/%s", u->folder, name),
                  O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0 && errno == EEXIST) return REFUSE(cx, NO_LOC, "two files are named \"%s\"", name);
    if (fd < 0) return cannot_store(cx);
    Status status = write_all(fd, f->value, f->length) ? STATUS_OK : cannot_store(cx);
    close(fd);
    return status;
}

static Status take_option(Upload *u, const Field *f) {
    Arena *a = u->x->arena;
    if (f->length > MAX_VALUE_BYTES || memchr(f->value, 0, f->length))
        return REFUSE(a->cx, NO_LOC, "the field \"%s\" must be text of at most %d bytes", f->name,
                      MAX_VALUE_BYTES);
    const char *value = arena_strndup(a, f->value, f->length);
    if (same_text(f->name, "emit")) {
        u->result = same_text(value, "ir") ? LOWERED_TEXT : LOWERED_PLAN;
        if (same_text(value, "ir") || same_text(value, "plan")) return STATUS_OK;
        return REFUSE(a->cx, NO_LOC, "emit is \"%s\", but must be plan or ir", value);
    }
    Text known = {.arena = a};
    for (int i = 0; i < COUNT_OF(options); i++) {
        const char *name = options[i] + strspn(options[i], "-");
        text_printf(&known, ", %s", name);
        if (!same_text(name, f->name)) continue;
        PUSH(a, &u->words, arena_printf(a, "%s=%s", options[i], value));
        return STATUS_OK;
    }
    return REFUSE(a->cx, NO_LOC, "unknown field \"%s\"; there are model, mesh, data, emit%s",
                  f->name, known.data);
}

static Status take_field(Upload *u, const Field *f) {
    Arena *a = u->x->arena;
    const char *name = is_plain_name(f->file_name) ? f->file_name : f->name;
    if (same_text(f->name, "model")) {
        u->model = name;
    } else if (same_text(f->name, "mesh")) {
        PUSH(a, &u->words, arena_printf(a, "--mesh=%s", name));
    } else if (!same_text(f->name, "data")) {
        return take_option(u, f);
    } else if (name != f->file_name) {
        return REFUSE(a->cx, NO_LOC,
                      "a data file needs the name that the model knows it by, with no folder and "
                      "no leading dot");
    }
    return store(u, name, f);
}

static Status check_given_once(Ctx *cx, Fields fields, int index) {
    static const char *const repeatable[] = {"data", "dim", "output", "grad"};
    const char *name = fields.at[index].name;
    for (int i = 0; i < COUNT_OF(repeatable); i++)
        if (same_text(repeatable[i], name)) return STATUS_OK;
    for (int i = 0; i < index; i++)
        if (same_text(fields.at[i].name, name))
            return REFUSE(cx, NO_LOC, "the field \"%s\" is given twice", name);
    return STATUS_OK;
}

static Status take_fields(Upload *u) {
    Exchange *x = u->x;
    Fields fields = x->query;
    if (body_is_form(x))
        TRY(body_read_form(x, &fields));
    else if (x->body_bytes)
        PUSH(x->arena, &fields, (Field){"model", x->body, x->body_bytes});
    for (int i = 0; i < fields.n; i++) {
        TRY(check_given_once(x->arena->cx, fields, i));
        TRY(take_field(u, &fields.at[i]));
    }
    if (u->model) return STATUS_OK;
    return REFUSE(x->arena->cx, NO_LOC,
                  "there is no model; send it as the body, or as the field \"model\" of a form");
}

/* It becomes a header, so all but printable ASCII goes. */
static void keep_note(void *upload, const char *text) {
    Upload *u = upload;
    if (u->n_notes++ >= MAX_NOTES) return;
    char *note = u->notes[u->n_notes - 1];
    for (int i = 0; text[i] && i < NOTE_BYTES - 1; i++)
        note[i] = text[i] >= ' ' && text[i] < 0x7f ? text[i] : '?';
}

static void add_notes(const Upload *u) {
    for (int i = 0; i < u->n_notes && i < MAX_NOTES; i++)
        exchange_add_header(u->x, "Meshc-Note", u->notes[i]);
    if (u->n_notes > MAX_NOTES)
        exchange_add_header(u->x, "Meshc-Note",
                            arena_printf(u->x->arena, "and %d more, which meshc compile shows",
                                         u->n_notes - MAX_NOTES));
}

/* False if it had to be killed. */
static bool await_child(Upload *u, double seconds) {
    Child *c = &u->child;
    bool in_time = true;
    for (double due = clock_ms() + seconds * 1e3; !child_reap(c);) {
        in_time &= clock_ms() < due;
        if (!in_time) child_signal(c, SIGKILL);
        poll(&(struct pollfd){c->errors, POLLIN}, 1, c->errors < 0 ? 1 : 100);
        child_listen(c, keep_note, u);
    }
    child_listen(c, keep_note, u);
    close_once(&c->errors);
    return in_time;
}

static Status compile_upload(Upload *u, double seconds) {
    Exchange *x = u->x;
    Arena *a = x->arena;
    PUSH(a, &u->words, arena_printf(a, "-o=%s", u->result));
    PUSH(a, &u->words, "--");
    PUSH(a, &u->words, arena_printf(a, "%s/%s", u->folder, u->model));
    PUSH(a, &u->words, NULL);
    if (child_start(a, u->words.at, NULL, &u->child) != STATUS_OK)
        return fail_without_path(a->cx, "cannot start the compiler");
    if (!await_child(u, seconds))
        return ANSWER_FAILURE(x, HTTP_TOO_LARGE, "lowering takes longer than the limit of %g s",
                              seconds);
    const Child *c = &u->child;
    if (c->code == STATUS_OK) return STATUS_OK;
    if (!c->error[0])
        return FAIL(a->cx, STATUS_FAILED, NO_LOC, "the compiler ended with status %d", c->code);
    if (c->code != STATUS_FAILED) return REFUSE(a->cx, NO_LOC, "%s", c->error);
    return ANSWER_FAILURE(x, HTTP_TOO_LARGE, "%s; lowering may use %s of memory and give %s",
                          c->error, bytes_text(a, (double)MAX_LOWERING_MEMORY),
                          bytes_text(a, (double)MAX_LOWERED_BYTES));
}

static Status send_result(const Upload *u) {
    Exchange *x = u->x;
    DataFile *file = NULL;
    const char *path = arena_printf(x->arena, "%s/%s", u->folder, u->result);
    if (data_file_open(x->arena, path, &file) != STATUS_OK)
        return fail_without_path(x->arena->cx, "cannot open the result");
    TRY(exchange_hold(x, file->size));
    void *bytes = arena_try_bulk(x->arena, (size_t)file->size);
    if (!bytes) return FAIL(x->arena->cx, STATUS_FAILED, NO_LOC, "out of memory for the result");
    if (data_file_read(file, 0, file->size, bytes) != STATUS_OK)
        return fail_without_path(x->arena->cx, "cannot read the result");
    exchange_add_bytes(x, bytes, (size_t)file->size);
    exchange_add_header(x, "Content-Type",
                        same_text(u->result, LOWERED_TEXT) ? "text/plain; charset=utf-8"
                                                           : "application/octet-stream");
    return STATUS_OK;
}

Status answer_lower(Exchange *x, const char *program, const char *stem, double seconds) {
    Upload *u = NEW(x->arena, Upload);
    u->x = x;
    u->result = LOWERED_PLAN;
    PUSH(x->arena, &u->words, program);
    PUSH(x->arena, &u->words, "lower");
    Arena *brief = arena_child(x->arena);
    u->folder = make_private_folder(brief, stem);
    if (!u->folder) return cannot_store(x->arena->cx);
    Status status = take_fields(u);
    if (status == STATUS_OK) status = compile_upload(u, seconds);
    add_notes(u);
    if (status == STATUS_OK) status = send_result(u);
    arena_reset(brief);
    return status;
}
