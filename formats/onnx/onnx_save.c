#include "formats/onnx/onnx_save.h"

#include <inttypes.h>

#include "base/files/out_file.h"
#include "base/files/overwrite.h"
#include "formats/onnx/onnx_tensor.h"
#include "formats/protobuf/wire.h"

enum { FLOAT_DATA = 4, RAW_DATA = 9, DOUBLE_DATA = 10, EXTERNAL_DATA = 13 };
enum { INITIALIZER_DEPTH = 2 }; /* In the model's graph. */
enum { DATA_ALIGNMENT = 64, COPY_BYTES = 1 << 20 };

/* A tensor whose bytes are written apart from the draft. */
typedef struct {
    const char *name; /* NULL unless it has new values. */
    Tensor old;
    int64_t padding; /* Before it, in the data file. */
} Piece;

typedef struct {
    Arena *arena, *brief;
    OnnxFiles *from;
    const NewValues *values; /* NULL in a trial. */
    const char *path, *data_path;
    WireDraft draft;
    VEC(const Piece *) external;
    int64_t data_bytes;
} Saver;

static void put_bytes(Text *t, uint32_t field, const void *data, size_t length) {
    wire_put_tag(t, field, PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED);
    wire_put_varint(t, length);
    text_append(t, data, length);
}

static void put_external_entry(Text *t, const char *key, const char *value) {
    size_t begun = wire_begin(t, EXTERNAL_DATA);
    put_bytes(t, 1, key, strlen(key));
    put_bytes(t, 2, value, strlen(value));
    wire_end(t, begun);
}

static Status put_external(Saver *s, const Onnx__Tensor *proto, Piece *piece, Text *out) {
    Loc loc = FILE_LOC(s->from->model->path);
    DataFile *file = NULL;
    TRY(folder_find(&s->from->data, loc,
                    onnx_entry(proto->external_data, proto->n_external_data, "location"), &file));
    const char *slash = strrchr(s->data_path, '/');
    int64_t bytes = type_bytes(&piece->old.type), offset = round_up(s->data_bytes, DATA_ALIGNMENT);
    piece->padding = offset - s->data_bytes;
    s->data_bytes = offset + bytes;
    PUSH(s->arena, &s->external, piece);
    put_external_entry(out, "location", slash ? slash + 1 : s->data_path);
    put_external_entry(out, "offset", arena_printf(s->brief, "%" PRId64, offset));
    put_external_entry(out, "length", arena_printf(s->brief, "%" PRId64, bytes));
    return data_file_hold(file);
}

static Status edit_tensor(void *saver, const ProtobufCMessage *message, int depth, WireDraft *out,
                          uint64_t *dropped) {
    Saver *s = saver;
    const Onnx__Tensor *proto = (const Onnx__Tensor *)message;
    bool changed =
        s->values && depth == INITIALIZER_DEPTH && s->values->has(s->values->user, proto->name);
    bool external = proto->data_location == ONNX_LOCATION_EXTERNAL;
    if (!changed && !external) return STATUS_OK;
    Piece *piece = NEW(s->arena, Piece);
    piece->name = changed ? arena_strdup(s->arena, proto->name) : NULL;
    TRY(onnx_weight(&s->from->data, s->from->model, FILE_LOC(s->from->model->path), proto,
                    &piece->old));
    *dropped = 1U << FLOAT_DATA | 1U << RAW_DATA | 1U << DOUBLE_DATA | 1U << EXTERNAL_DATA;
    if (external) return put_external(s, proto, piece, &out->text);
    wire_put_gap(out, RAW_DATA, type_bytes(&piece->old.type), piece);
    return STATUS_OK;
}

static Status draft(Arena *a, OnnxFiles *from, const char *to, const NewValues *values, Saver *s) {
    *s = (Saver){.arena = a,
                 .brief = arena_child(a),
                 .from = from,
                 .values = values,
                 .path = to,
                 .data_path = arena_printf(a, "%s.data", to),
                 .draft.text.arena = a};
    return wire_rewrite(&(WireSource){from->model->path, "an ONNX model", from->model},
                        &onnx__model__descriptor,
                        &(WireEdit){&onnx__tensor__descriptor, edit_tensor, s}, &s->draft);
}

static Status write_piece(const Saver *s, const Piece *piece, OutFile *file) {
    const int64_t bytes = type_bytes(&piece->old.type);
    const Type chunk = {DTYPE_U8, 1, {piece->name ? bytes : min_i64(bytes, COPY_BYTES)}};
    Tensor buffer;
    arena_reset(s->brief);
    TRY(tensor_allocate(s->brief, FILE_LOC(s->from->model->path), &chunk, &buffer));
    for (int64_t at = 0; at < bytes; at += chunk.dims[0]) {
        int64_t length = min_i64(chunk.dims[0], bytes - at);
        TRY(piece->name ? s->values->fetch(s->values->user, piece->name, buffer.data)
                        : tensor_read(&piece->old, at, length, buffer.data));
        TRY(out_file_write(file, buffer.data, (size_t)length));
    }
    return STATUS_OK;
}

static Status write_model(const Saver *s, OutFile *file) {
    const WireDraft *d = &s->draft;
    size_t done = 0;
    for (int i = 0; i < d->gaps.n; i++) {
        const WireGap *gap = &d->gaps.at[i];
        Piece kept = {.old = {{DTYPE_U8, 1, {gap->bytes}}, NULL, s->from->model, gap->offset}};
        TRY(out_file_write(file, d->text.data + done, gap->at - done));
        TRY(write_piece(s, gap->item ? gap->item : &kept, file));
        done = gap->at;
    }
    return out_file_write(file, d->text.data + done, d->text.length - done);
}

static Status write_data(const Saver *s, OutFile *file) {
    static const char zeros[DATA_ALIGNMENT];
    for (int i = 0; i < s->external.n; i++) {
        TRY(out_file_write(file, zeros, (size_t)s->external.at[i]->padding));
        TRY(write_piece(s, s->external.at[i], file));
    }
    return STATUS_OK;
}

Status onnx_check_target(Arena *a, OnnxFiles *from, const char *to) {
    TRY(overwrite_note_target(a->cx, to, "-o"));
    TRY(out_file_try(a, to));
    Arena *trial = arena_child(a);
    Saver s;
    TRY(draft(trial, from, to, NULL, &s));
    if (s.external.n) {
        TRY(overwrite_note_target(a->cx, s.data_path, "the weights of -o in"));
        TRY(out_file_try(a, s.data_path));
    }
    arena_reset(trial);
    return STATUS_OK;
}

Status onnx_save(Arena *a, OnnxFiles *from, const char *to, const NewValues *values) {
    Saver s;
    TRY(draft(a, from, to, values, &s));
    OutFile *files[2];
    int n = 0;
    if (s.external.n) {
        TRY(out_file_create(a, s.data_path, &files[n]));
        TRY(write_data(&s, files[n++]));
    }
    TRY(out_file_create(a, to, &files[n]));
    TRY(write_model(&s, files[n++]));
    return out_files_commit(files, n);
}
