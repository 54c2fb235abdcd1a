#include "formats/checkpoint.h"

#include <inttypes.h>
#include <stdlib.h>
#define XXH_STATIC_LINKING_ONLY /* For a state on the stack. */
#include <xxhash.h>

#include "formats/json.h"

#define VERSION_KEY "meshc.checkpoint"
#define VERSION "2"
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
Status checkpoint_header(Arena *a, const Checkpoint *c, Checksum sum, Text *out) {
    const uint64_t checksum = checksum_hash(sum, (uint64_t)c->step);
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

static bool is_version_1(const Reader *r) { return same_text(fact(r, VERSION_KEY), "1"); }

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
    if (same_text(fact(r, VERSION_KEY), VERSION) || is_version_1(r)) return STATUS_OK;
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

typedef struct {
    int64_t offset, bytes;
} Place;

static int by_offset(const void *a, const void *b) {
    const Place *x = a, *y = b;
    if (x->offset == y->offset) return (x->bytes > y->bytes) - (x->bytes < y->bytes);
    return (x->offset > y->offset) - (x->offset < y->offset);
}

static const Place *in_file_order(Arena *a, const Checkpoint *c, const int64_t *offsets) {
    Place *places = NEW_ARRAY(a, Place, c->tensors.n);
    for (int i = 0; i < c->tensors.n; i++)
        places[i] =
            (Place){.offset = offsets[i], .bytes = type_bytes(&c->tensors.at[i].tensor.type)};
    qsort(places, (size_t)c->tensors.n, sizeof *places, by_offset);
    return places;
}

static Status verify_version_1(const Reader *r, const Checkpoint *c, const int64_t *offsets) {
    const Place *places = in_file_order(r->arena, c, offsets);
    char *chunk = NEW_ARRAY(r->arena, char, CHECKED_CHUNK_BYTES);
    uint64_t checksum = XXH3_64bits(&c->step, sizeof c->step);
    for (int i = 0; i < c->tensors.n; i++) {
        const int64_t bytes = places[i].bytes;
        XXH3_state_t state;
        XXH3_INITSTATE(&state);
        XXH3_64bits_reset_withSeed(&state, checksum);
        for (int64_t at = 0; at < bytes; at += CHECKED_CHUNK_BYTES) {
            const int64_t length = min_i64(bytes - at, CHECKED_CHUNK_BYTES);
            TRY(data_file_read(r->file, places[i].offset + at, length, chunk));
            XXH3_64bits_update(&state, chunk, (size_t)length);
        }
        checksum = XXH3_64bits_digest(&state);
    }
    return same_text(fact(r, "checksum"), hex(r->arena, checksum)) ? STATUS_OK : refuse_damaged(r);
}

Status checkpoint_open(Arena *a, const char *path, Checkpoint *c, CheckpointFile *out) {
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
    *out = (CheckpointFile){.file = r.file,
                            .start = r.start,
                            .offsets = NEW_ARRAY(a, int64_t, c->tensors.n),
                            .is_verified = is_version_1(&r),
                            .checksum = fact(&r, "checksum")};
    for (int i = 0; i < c->tensors.n; i++)
        TRY(find_tensor(&r, &c->tensors.at[i], &out->offsets[i]));
    if (json_object_size(r.header) != (size_t)c->tensors.n + 1)
        return REFUSE_FILE(
            &r,
            "has more weights than are trained; resume with the same model, --train and --freeze");
    if (*fact(&r, UNTRAINED_KEY) && !same_text(fact(&r, UNTRAINED_KEY), hex(a, c->untrained)))
        return REFUSE_FILE(&r,
                           "is of a model whose untrained weights had other values; resume with "
                           "the same model, or name another folder");
    c->step = strtoll(fact(&r, "step"), NULL, 10);
    if (c->step < 0) return refuse_damaged(&r);
    if (is_version_1(&r)) return verify_version_1(&r, c, out->offsets);
    /* The checksum does not cover the header, so that must give each byte to one tensor. */
    const Place *places = in_file_order(a, c, out->offsets);
    int64_t end = r.start;
    for (int i = 0; i < c->tensors.n; i++) {
        if (places[i].offset != end) return refuse_damaged(&r);
        end += places[i].bytes;
    }
    return end == r.file->size ? STATUS_OK : refuse_damaged(&r);
}

Status checkpoint_verify(Arena *a, const Checkpoint *c, const CheckpointFile *f, Checksum sum) {
    if (same_text(f->checksum, hex(a, checksum_hash(sum, (uint64_t)c->step)))) return STATUS_OK;
    return refuse_damaged(&(Reader){.arena = a, .file = f->file});
}
