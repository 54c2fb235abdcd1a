#include "formats/onnx_save.h"

#include <inttypes.h>

#include "base/out_file.h"
#include "formats/onnx_tensor.h"
#include "formats/wire.h"

enum { FLOAT_DATA = 4, RAW_DATA = 9, DOUBLE_DATA = 10, EXTERNAL_DATA = 13 };
enum { INITIALIZER_DEPTH = 2 }; /* In the model's graph. */
enum { DATA_ALIGNMENT = 64 };

typedef struct {
    Folder folder;
    Arena *brief; /* Holds one tensor. */
    DataFile *source;
    const NewValues *values;
    const char *data_path;
    OutFile *data; /* NULL until a tensor is external. */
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

static Status put_external(Saver *s, const Tensor *t, Text *out) {
    static const char padding[DATA_ALIGNMENT];
    const char *slash = strrchr(s->data_path, '/');
    int64_t bytes = type_bytes(&t->type), offset = round_up(s->data_bytes, DATA_ALIGNMENT);
    if (!s->data) TRY(out_file_create(s->folder.arena, s->data_path, &s->data));
    TRY(out_file_write(s->data, padding, (size_t)(offset - s->data_bytes)));
    TRY(out_file_write(s->data, t->data, (size_t)bytes));
    s->data_bytes = offset + bytes;
    put_external_entry(out, "location", slash ? slash + 1 : s->data_path);
    put_external_entry(out, "offset", arena_printf(s->brief, "%" PRId64, offset));
    put_external_entry(out, "length", arena_printf(s->brief, "%" PRId64, bytes));
    return STATUS_OK;
}

static Status edit_tensor(void *saver, const ProtobufCMessage *message, int depth, Text *out,
                          uint64_t *dropped) {
    Saver *s = saver;
    const Onnx__Tensor *proto = (const Onnx__Tensor *)message;
    bool changed = depth == INITIALIZER_DEPTH && s->values->has(s->values->user, proto->name);
    bool external = proto->data_location == ONNX_LOCATION_EXTERNAL;
    if (!changed && !external) return STATUS_OK;
    Loc loc = FILE_LOC(s->source->path);
    Tensor old, now;
    arena_reset(s->brief);
    TRY(onnx_tensor(&s->folder, s->source, loc, proto, &old));
    if (external && old.file && same_file(old.file->path, s->data_path))
        return REFUSE(s->brief->cx, loc,
                      "its weights in %s would be overwritten; choose another -o", s->data_path);
    TRY(changed ? tensor_allocate(s->brief, loc, &old.type, &now)
                : tensor_load(s->brief, &old, &now));
    if (changed) TRY(s->values->fetch(s->values->user, proto->name, now.data));
    *dropped = 1U << FLOAT_DATA | 1U << RAW_DATA | 1U << DOUBLE_DATA | 1U << EXTERNAL_DATA;
    if (external) return put_external(s, &now, out);
    put_bytes(out, RAW_DATA, now.data, (size_t)type_bytes(&now.type));
    return STATUS_OK;
}

Status onnx_check_target(Arena *a, const char *from, const char *to) {
    if (same_file(from, to))
        return FAIL(a->cx, STATUS_USAGE, NO_LOC,
                    "-o %s would overwrite the model; name another file", to);
    Arena *brief = arena_child(a);
    OutFile *trial = NULL;
    Status status = out_file_create(brief, to, &trial);
    arena_reset(brief);
    return status;
}

Status onnx_save(Arena *a, const char *from, const char *to, const NewValues *values) {
    Saver s = {
        {.arena = a, .model = from}, arena_child(a), NULL, values, arena_printf(a, "%s.data", to)};
    TRY(data_file_open(a, from, &s.source));
    Text model = {.arena = a};
    TRY(wire_rewrite(&(WireSource){from, "an ONNX model", s.source}, &onnx__model__descriptor,
                     &(WireEdit){&onnx__tensor__descriptor, edit_tensor, &s}, &model));
    OutFile *file = NULL;
    TRY(out_file_create(a, to, &file));
    TRY(out_file_write(file, model.data, model.length));
    TRY(out_file_finish(file));
    if (s.data) TRY(out_file_commit(s.data));
    return out_file_commit(file);
}
