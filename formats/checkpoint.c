#include "formats/checkpoint.h"

#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/out_file.h"
#include "base/text.h"
#include "formats/json.h"

#define VERSION_KEY "meshc.checkpoint"
#define VERSION "1"
#define UNTRAINED_KEY "untrained-hash" /* Optional. */

enum { MAX_HEADER_BYTES = 100 << 20 };

static const char *hex(Arena *a, uint64_t hash) { return arena_printf(a, "%016" PRIx64, hash); }

static Status out_of_memory(Arena *a) {
    return FAIL(a->cx, STATUS_FAILED, NO_LOC, "out of memory");
}

/* NULL without memory, as is anything that Jansson builds from a NULL. */
static json_t *describe(const Type *type, int64_t offset) {
    json_t *shape = json_array();
    int failed = 0;
    for (int i = 0; i < type->rank; i++)
        failed |= json_array_append_new(shape, json_integer(type->dims[i]));
    json_t *entry =
        json_pack("{ss so s[II]}", "dtype", type->dtype == DTYPE_F32 ? "F32" : "F64", "shape",
                  shape, "data_offsets", (json_int_t)offset, (json_int_t)offset + type_bytes(type));
    if (failed) json_decref(entry);
    return failed ? NULL : entry;
}

/* The length, then the JSON, padded so that the tensors are aligned. */
static Status make_header(Arena *a, const Checkpoint *c, uint64_t checksum, Text *out) {
    json_t *header = json_object();
    json_keep(a, header);
    json_t *facts = json_pack("{ss ss ss ss}", VERSION_KEY, VERSION, "step",
                              arena_printf(a, "%" PRId64, c->step), "checksum", hex(a, checksum),
                              UNTRAINED_KEY, hex(a, c->untrained));
    if (json_object_set_new(header, "__metadata__", facts)) return out_of_memory(a);
    int failed = 0;
    for (int i = 0; i < c->settings.n; i++)
        failed |=
            json_object_set_new(facts, c->settings.at[i].key, json_string(c->settings.at[i].value));
    int64_t offset = 0;
    for (int i = 0; i < c->tensors.n; i++) {
        const NamedTensor *t = &c->tensors.at[i];
        failed |= json_object_set_new(header, t->name, describe(&t->tensor.type, offset));
        offset += type_bytes(&t->tensor.type);
    }
    char *json = failed ? NULL : json_dumps(header, JSON_COMPACT);
    if (!json) return out_of_memory(a);
    arena_defer(a, free, json);
    int64_t length = round_up((int64_t)strlen(json), sizeof length);
    *out = (Text){.arena = a};
    text_append(out, (const char *)&length, sizeof length);
    text_printf(out, "%-*s", (int)length, json);
    return STATUS_OK;
}

static Status allocate_largest(Arena *a, const Checkpoint *c, void **out) {
    int64_t largest = 0;
    for (int i = 0; i < c->tensors.n; i++)
        largest = max_i64(largest, type_bytes(&c->tensors.at[i].tensor.type));
    *out = arena_try_bulk(a, (size_t)largest);
    return *out ? STATUS_OK : out_of_memory(a);
}

Status checkpoint_write(Arena *a, const char *path, const Checkpoint *c) {
    OutFile *file = NULL;
    void *data = NULL;
    Text header;
    TRY(allocate_largest(a, c, &data));
    TRY(make_header(a, c, 0, &header));
    TRY(out_file_create(a, path, &file));
    TRY(out_file_write(file, header.data, header.length));
    uint64_t checksum = XXH3_64bits(&c->step, sizeof c->step);
    for (int i = 0; i < c->tensors.n; i++) {
        size_t bytes = (size_t)type_bytes(&c->tensors.at[i].tensor.type);
        TRY(c->exchange(c->user, i, data));
        TRY(out_file_write(file, data, bytes));
        checksum = XXH3_64bits_withSeed(data, bytes, checksum);
    }
    TRY(make_header(a, c, checksum, &header));
    TRY(out_file_overwrite(file, 0, header.data, header.length));
    return out_file_commit(file);
}

/* ---- Reading */

typedef struct {
    Arena *arena;
    DataFile *file;
    json_t *header;
    int64_t start; /* Of the tensors. */
} Reader;

#define REFUSE_FILE(r, ...) REFUSE((r)->arena->cx, FILE_LOC((r)->file->path), __VA_ARGS__)

static Status refuse_damaged(const Reader *r) {
    return REFUSE_FILE(r, "is damaged, or is no checkpoint of meshc's; remove it to start anew");
}

static const char *fact(const Reader *r, const char *key) {
    const char *text =
        json_string_value(json_object_get(json_object_get(r->header, "__metadata__"), key));
    return text ? text : "";
}

static Status read_header(Reader *r) {
    int64_t length = 0;
    if (r->file->size < (int64_t)sizeof length) return refuse_damaged(r);
    TRY(data_file_read(r->file, 0, sizeof length, &length));
    if (length < 0 || length > min_i64(MAX_HEADER_BYTES, r->file->size - (int64_t)sizeof length))
        return refuse_damaged(r);
    char *text = NEW_ARRAY(r->arena, char, length);
    TRY(data_file_read(r->file, sizeof length, length, text));
    r->header = json_loadb(text, (size_t)length, JSON_REJECT_DUPLICATES, NULL);
    r->start = (int64_t)sizeof length + length;
    json_keep(r->arena, r->header);
    if (!*fact(r, VERSION_KEY)) return refuse_damaged(r);
    if (same_text(fact(r, VERSION_KEY), VERSION)) return STATUS_OK;
    return REFUSE_FILE(r,
                       "has checkpoint format version %s, but meshc " MESHC_VERSION
                       " reads up to version " VERSION "; use a newer meshc",
                       fact(r, VERSION_KEY));
}

static Status find_tensor(const Reader *r, const NamedTensor *t, int64_t *offset) {
    json_t *entry = json_object_get(r->header, t->name);
    *offset = json_integer_value(json_array_get(json_object_get(entry, "data_offsets"), 0));
    if (*offset < 0 || *offset > r->file->size) return refuse_damaged(r);
    json_t *expected = describe(&t->tensor.type, *offset);
    bool fits = json_equal(entry, expected);
    json_decref(expected);
    if (!fits)
        return REFUSE_FILE(
            r, "has no \"%s\" of type %s; resume with the same model, --train and --freeze",
            t->name, type_text(r->arena, &t->tensor.type));
    *offset += r->start;
    return *offset + type_bytes(&t->tensor.type) <= r->file->size ? STATUS_OK : refuse_damaged(r);
}

/* In the file's order, which the checksum follows. */
typedef struct {
    int64_t offset;
    int index;
} Place;

static int by_offset(const void *a, const void *b) {
    const Place *x = a, *y = b;
    return (x->offset > y->offset) - (x->offset < y->offset);
}

Status checkpoint_read(Arena *a, const char *path, Checkpoint *c) {
    Reader r = {a};
    TRY(data_file_open(a, path, &r.file));
    TRY(read_header(&r));
    for (int i = 0; i < c->settings.n; i++) {
        const Setting *s = &c->settings.at[i];
        if (!same_text(fact(&r, s->key), s->value))
            return REFUSE_FILE(&r,
                               "is of a run whose %s was %s, not %s; resume with the same, or "
                               "name another folder",
                               s->key, fact(&r, s->key), s->value);
    }
    Place *places = NEW_ARRAY(a, Place, c->tensors.n);
    for (int i = 0; i < c->tensors.n; i++) {
        places[i].index = i;
        TRY(find_tensor(&r, &c->tensors.at[i], &places[i].offset));
    }
    if (json_object_size(r.header) != (size_t)c->tensors.n + 1)
        return REFUSE_FILE(
            &r,
            "has more weights than are trained; resume with the same model, --train and --freeze");
    if (*fact(&r, UNTRAINED_KEY) && !same_text(fact(&r, UNTRAINED_KEY), hex(a, c->untrained)))
        return REFUSE_FILE(&r,
                           "is of a model whose untrained weights had other values; resume with "
                           "the same model, or name another folder");
    qsort(places, (size_t)c->tensors.n, sizeof *places, by_offset);

    void *data = NULL;
    TRY(allocate_largest(a, c, &data));
    c->step = strtoll(fact(&r, "step"), NULL, 10);
    uint64_t checksum = XXH3_64bits(&c->step, sizeof c->step);
    for (int i = 0; i < c->tensors.n; i++) {
        int64_t bytes = type_bytes(&c->tensors.at[places[i].index].tensor.type);
        TRY(data_file_read(r.file, places[i].offset, bytes, data));
        TRY(c->exchange(c->user, places[i].index, data));
        checksum = XXH3_64bits_withSeed(data, (size_t)bytes, checksum);
    }
    bool intact = c->step >= 0 && same_text(fact(&r, "checksum"), hex(a, checksum));
    return intact ? STATUS_OK : refuse_damaged(&r);
}
