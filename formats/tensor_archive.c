/* Files of several named tensors.
 *
 * .npz is a zip archive of NAME.npy files. .safetensors is the length of a header (8 bytes,
 * little-endian), that header in JSON, and the elements. The header maps each name to
 * {"dtype": "F32", "shape": [3, 5], "data_offsets": [begin, end]}, counted from its own end. */
#include <jansson.h>
#include <zip.h>

#include "formats/folder.h"
#include "formats/npy.h"
#include "formats/sniff.h"
#include "formats/tensor_file.h"
#include "formats/unicode.h"

enum { MAX_ARCHIVE_TENSORS = 1 << 16, MAX_JSON_BYTES = 16 << 20 };

/* The most that deflate can expand. A larger claim is refused before memory is set aside for it. */
enum { MAX_INFLATION = 1032 };

typedef struct {
    Ctx *cx;
    Arena *arena, *brief;
    DataFile *file;
    NamedTensors *list;
    Map names;
} Archive;

static Status add_tensor(Archive *r, const char *name, size_t length, const Tensor *tensor) {
    Text clean = {.arena = r->arena};
    text_put_as_utf8(&clean, name, length);
    name = text_string(&clean);
    void **slot = map_slot_name(r->brief, &r->names, name);
    if (*slot)
        return REFUSE(r->cx, FILE_LOC(r->file->path), "\"%s\" is given twice; keep one", name);
    if (r->list->n >= MAX_ARCHIVE_TENSORS)
        return REFUSE(r->cx, FILE_LOC(r->file->path), "holds more than the limit of %d tensors",
                      MAX_ARCHIVE_TENSORS);
    *slot = r;
    PUSH(r->arena, r->list, (NamedTensor){name, *tensor});
    return STATUS_OK;
}

typedef struct {
    Ctx *cx;
    zip_file_t *file;
} ZipEntry;

static void close_zip(void *zip) { zip_discard(zip); }
static void close_entry(void *file) { zip_fclose(file); }

static Status read_from_entry(NpyStream *s, int64_t bytes, void *to) {
    const ZipEntry *entry = s->source;
    char past_end = 0;
    /* The checksum is compared only by the read that meets the end. */
    if (zip_fread(entry->file, to, (uint64_t)bytes) == bytes &&
        (s->at + bytes < s->size || zip_fread(entry->file, &past_end, 1) == 0))
        return STATUS_OK;
    bool explained = zip_error_code_zip(zip_file_get_error(entry->file)) != ZIP_ER_OK;
    return REFUSE(entry->cx, FILE_LOC(s->path), "is damaged (%s); copy or save it again",
                  explained ? zip_file_strerror(entry->file) : "its size is not as stated");
}

static Status read_npz_entry(Archive *r, zip_t *zip, uint64_t index) {
    Loc loc = FILE_LOC(r->file->path);
    zip_stat_t info;
    if (zip_stat_index(zip, index, 0, &info) != 0)
        return REFUSE(r->cx, loc, "is damaged: %s", zip_strerror(zip));
    size_t length = strlen(info.name);
    if (length < 4 || !same_text(info.name + length - 4, ".npy"))
        return REFUSE(r->cx, loc, "holds \"%s\", so it is no .npz file; save it with numpy.savez",
                      info.name);
    if (info.size / MAX_INFLATION > (uint64_t)r->file->size)
        return REFUSE(r->cx, loc, "is damaged: \"%s\" claims more than the file can hold",
                      info.name);
    Arena *open = arena_child(r->brief);
    ZipEntry entry = {r->cx, zip_fopen_index(zip, index, 0)};
    if (!entry.file)
        return REFUSE(r->cx, loc, "cannot read \"%s\": %s", info.name, zip_strerror(zip));
    arena_defer(open, close_entry, entry.file);
    NpyStream stream = {.path = arena_printf(open, "%s: %s", loc.file, info.name),
                        .size = (int64_t)info.size,
                        .read = read_from_entry,
                        .source = &entry};
    Tensor tensor;
    TRY(npy_read(r->arena, &stream, &tensor));
    arena_reset(open);
    return add_tensor(r, info.name, length - 4, &tensor);
}

static Status read_npz(Archive *r) {
    zip_t *zip = zip_open(r->file->path, ZIP_RDONLY, NULL);
    if (!zip)
        return REFUSE(r->cx, FILE_LOC(r->file->path),
                      "is a truncated or damaged zip archive; copy or save it again");
    arena_defer(r->brief, close_zip, zip);
    for (int64_t i = 0, n = zip_get_num_entries(zip, 0); i < n; i++)
        TRY(read_npz_entry(r, zip, (uint64_t)i));
    return STATUS_OK;
}

static void release_json(void *json) { json_decref(json); }

/* Their names are ours in capitals. */
static DType safetensors_dtype(const char *name) {
    for (int t = 0; t < DTYPE_END; t++)
        if (dtype_is_valid(t) && strcasecmp(dtype_name((DType)t), name) == 0) return (DType)t;
    return DTYPE_UNKNOWN;
}

static bool parse_shape(const json_t *shape, Type *type) {
    if (!json_is_array(shape) || json_array_size(shape) > MAX_RANK) return false;
    type->rank = (int)json_array_size(shape);
    for (int i = 0; i < type->rank; i++) {
        const json_t *size = json_array_get(shape, (size_t)i);
        type->dims[i] = json_is_integer(size) ? json_integer_value(size) : -1;
    }
    return type_is_static(type);
}

/* `unclaimed` counts down the file's bytes, so that overlapping tensors cannot multiply them. */
static Status read_safetensor(Archive *r, const char *name, json_t *entry, int64_t start,
                              int64_t *unclaimed) {
    Loc loc = FILE_LOC(r->file->path);
    const char *dtype = NULL;
    json_t *shape = NULL;
    json_int_t begin = 0, end = 0;
    if (json_unpack(entry, "{s:s, s:o, s:[II!]}", "dtype", &dtype, "shape", &shape, "data_offsets",
                    &begin, &end) != 0)
        return REFUSE(r->cx, loc, "is damaged: \"%s\" lacks a dtype, shape or data_offsets", name);
    Tensor tensor = {.type.dtype = safetensors_dtype(dtype)};
    if (tensor.type.dtype == DTYPE_UNKNOWN)
        return REFUSE(r->cx, loc, "\"%s\" has the element type %s, which is not supported", name,
                      dtype);
    if (!parse_shape(shape, &tensor.type))
        return REFUSE(r->cx, loc, "\"%s\" has no shape of at most %d axes and 2^48 elements", name,
                      MAX_RANK);
    if (begin < 0 || end < begin || end - begin != type_bytes(&tensor.type))
        return REFUSE(r->cx, loc, "is damaged: the data_offsets of \"%s\" do not fit %s", name,
                      type_text(r->brief, &tensor.type));
    if (end > r->file->size - start)
        return REFUSE(r->cx, loc, "is truncated: it ends before \"%s\" does", name);
    *unclaimed -= end - begin;
    if (*unclaimed < 0) return REFUSE(r->cx, loc, "is damaged: its tensors overlap");
    tensor.file = r->file;
    tensor.offset = start + begin;
    TRY(tensor_load(r->arena, &tensor, &tensor));
    tensor_normalise_bools(&tensor);
    return add_tensor(r, name, strlen(name), &tensor);
}

static Status read_safetensors(Archive *r) {
    Loc loc = FILE_LOC(r->file->path);
    int64_t length = 0;
    TRY(data_file_read(r->file, 0, sizeof length, &length));
    if (length > MAX_JSON_BYTES)
        return REFUSE(r->cx, loc, "has a header larger than the limit of %s",
                      bytes_text(r->brief, MAX_JSON_BYTES));
    char *text = NEW_ARRAY(r->brief, char, length);
    TRY(data_file_read(r->file, sizeof length, length, text));
    json_error_t error;
    json_t *header = json_loadb(text, (size_t)length, JSON_REJECT_DUPLICATES, &error);
    if (!header) return REFUSE(r->cx, loc, "has a damaged header: %s", error.text);
    arena_defer(r->brief, release_json, header);

    int64_t start = (int64_t)sizeof length + length, unclaimed = r->file->size - start;
    for (void *at = json_object_iter(header); at; at = json_object_iter_next(header, at)) {
        const char *name = json_object_iter_key(at);
        if (!same_text(name, "__metadata__"))
            TRY(read_safetensor(r, name, json_object_iter_value(at), start, &unclaimed));
    }
    return STATUS_OK;
}

static Status read_archive(Archive *r, const char *path) {
    FileKind kind = FILE_BINARY;
    TRY(data_file_open(r->brief, path, &r->file));
    TRY(sniff_file(r->file, &kind));
    if (kind == FILE_ZIP) return read_npz(r);
    if (kind == FILE_SAFETENSORS) return read_safetensors(r);
    if (kind == FILE_NPY)
        return REFUSE(r->cx, FILE_LOC(path),
                      "is an .npy file, whose one tensor has no name; give it as --input NAME=%s",
                      path);
    return refuse_file_kind(r->cx, path, kind, "an .npz or .safetensors file");
}

Status tensor_archive_read(Arena *a, const char *path, NamedTensors *list) {
    Archive r = {.cx = a->cx, .arena = a, .brief = arena_child(a), .list = list};
    for (int i = 0; i < list->n; i++) *map_slot_name(r.brief, &r.names, list->at[i].name) = &r;
    Status status = read_archive(&r, path);
    arena_reset(r.brief);
    return status;
}
