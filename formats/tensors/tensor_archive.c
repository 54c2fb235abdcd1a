/* Files of several named tensors.
 *
 * .npz is a zip archive of NAME.npy files. .safetensors is the length of a header (8 bytes,
 * little-endian), that header in JSON, and the elements. The header maps each name to
 * {"dtype": "F32", "shape": [3, 5], "data_offsets": [begin, end]}, counted from its own end. */
#include <zip.h>

#include "base/map.h"
#include "formats/json.h"
#include "formats/sniff.h"
#include "formats/tensors/npy.h"
#include "formats/tensors/tensor_file.h"
#include "formats/unicode.h"

enum { MAX_ARCHIVE_TENSORS = 1 << 16, MAX_JSON_BYTES = 16 << 20 };

/* The most that deflate can expand. A larger claim is refused before memory is set aside for it. */
enum { MAX_INFLATION = 1032 };

typedef struct {
    Ctx *cx;
    Arena *arena, *brief;
    DataFile *file;
    NamedTensors *references; /* Of a safetensors file. */
    StoredTensors *list;
    Map names;
} Archive;

static Status add_tensor(Archive *r, const char *name, size_t length, StoredTensor tensor) {
    Text clean = {.arena = r->arena};
    text_put_as_utf8(&clean, name, length);
    tensor.name = text_string(&clean);
    void **slot = map_slot_name(r->brief, &r->names, tensor.name);
    if (*slot)
        return REFUSE(r->cx, FILE_LOC(r->file->path), "\"%s\" is given twice; keep one",
                      tensor.name);
    if (r->list->n >= MAX_ARCHIVE_TENSORS)
        return REFUSE(r->cx, FILE_LOC(r->file->path), "holds more than the limit of %d tensors",
                      MAX_ARCHIVE_TENSORS);
    *slot = r;
    PUSH(r->arena, r->list, tensor);
    return STATUS_OK;
}

typedef struct {
    Ctx *cx;
    zip_t *zip;
    uint64_t index;
    zip_file_t *file; /* Open only part of the way through, since there may be many entries. */
    int64_t at;
    bool verified; /* Until then no byte is skipped, since the checksum needs them all. */
} ZipEntry;

static void close_zip(void *zip) { zip_discard(zip); }

static void close_entry(void *zip_entry) {
    ZipEntry *entry = zip_entry;
    if (entry->file) zip_fclose(entry->file);
    entry->file = NULL;
    entry->at = 0;
}

static bool read_on(ZipEntry *entry, int64_t bytes, void *to) {
    entry->at += bytes;
    return zip_fread(entry->file, to, (uint64_t)bytes) == bytes;
}

static bool move_to(const ByteSource *s, int64_t offset) {
    ZipEntry *entry = s->state;
    if (!s->compressed && entry->verified && offset != entry->at) {
        entry->at = offset;
        return zip_fseek(entry->file, offset, SEEK_SET) == 0;
    }
    char passed[1 << 14];
    while (entry->at < offset)
        if (!read_on(entry, min_i64(offset - entry->at, sizeof passed), passed)) return false;
    return true;
}

static Status read_from_entry(const ByteSource *s, int64_t offset, int64_t bytes, void *to) {
    ZipEntry *entry = s->state;
    Loc loc = FILE_LOC(s->path);
    if (offset < entry->at) close_entry(entry);
    if (!entry->file) entry->file = zip_fopen_index(entry->zip, entry->index, 0);
    if (!entry->file) return REFUSE(entry->cx, loc, "cannot read: %s", zip_strerror(entry->zip));
    Status status = STATUS_OK;
    bool ends = offset + bytes == s->size;
    char past_end = 0;
    /* The checksum is compared only by the read that meets the end. */
    if (!move_to(s, offset) || !read_on(entry, bytes, to) ||
        (ends && zip_fread(entry->file, &past_end, 1) != 0)) {
        bool explained = zip_error_code_zip(zip_file_get_error(entry->file)) != ZIP_ER_OK;
        status = REFUSE(entry->cx, loc, "is damaged (%s); copy or save it again",
                        explained ? zip_file_strerror(entry->file) : "its size is not as stated");
    }
    if (ends || status != STATUS_OK) close_entry(entry);
    entry->verified |= ends && status == STATUS_OK;
    return status;
}

static Status verify_entry(const ByteSource *s) {
    char last = 0;
    return ((ZipEntry *)s->state)->verified ? STATUS_OK : read_from_entry(s, s->size - 1, 1, &last);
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
    ZipEntry *entry = NEW(r->arena, ZipEntry);
    *entry = (ZipEntry){r->cx, zip, index};
    arena_defer(r->arena, close_entry, entry);
    ByteSource source = {.path = arena_printf(r->arena, "%s: %s", loc.file, info.name),
                         .size = (int64_t)info.size,
                         .read = read_from_entry,
                         .state = entry,
                         .compressed = info.comp_method != ZIP_CM_STORE,
                         .verify = verify_entry};
    Arena *header = arena_child(r->brief);
    StoredTensor tensor;
    TRY(npy_open(header, source, &tensor));
    arena_reset(header);
    close_entry(entry);
    return add_tensor(r, info.name, length - 4, tensor);
}

static Status read_npz(Archive *r) {
    zip_t *zip = zip_open(r->file->path, ZIP_RDONLY, NULL);
    if (!zip)
        return REFUSE(r->cx, FILE_LOC(r->file->path),
                      "is a truncated or damaged zip archive; copy or save it again");
    arena_defer(r->arena, close_zip, zip);
    for (int64_t i = 0, n = zip_get_num_entries(zip, 0); i < n; i++)
        TRY(read_npz_entry(r, zip, (uint64_t)i));
    return STATUS_OK;
}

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
    PUSH(r->arena, r->references, (NamedTensor){arena_strdup(r->arena, name), tensor});
    return STATUS_OK;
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
    json_keep(r->brief, header);

    int64_t start = (int64_t)sizeof length + length, unclaimed = r->file->size - start;
    for (void *at = json_object_iter(header); at; at = json_object_iter_next(header, at)) {
        const char *name = json_object_iter_key(at);
        if (!same_text(name, "__metadata__"))
            TRY(read_safetensor(r, name, json_object_iter_value(at), start, &unclaimed));
    }
    return STATUS_OK;
}

Status safetensors_refer(Arena *a, DataFile *file, NamedTensors *out) {
    *out = (NamedTensors){0};
    FileKind kind = FILE_BINARY;
    TRY(sniff_file(file, &kind));
    if (kind != FILE_SAFETENSORS)
        return refuse_file_kind(a->cx, file->path, kind, "a safetensors file");
    Archive r = {.cx = a->cx, .arena = a, .brief = arena_child(a), .file = file, .references = out};
    Status status = read_safetensors(&r);
    arena_reset(r.brief);
    return status;
}

static Status list_safetensors(Archive *r) {
    NamedTensors tensors;
    TRY(safetensors_refer(r->brief, r->file, &tensors));
    for (int i = 0; i < tensors.n; i++)
        TRY(add_tensor(r, tensors.at[i].name, strlen(tensors.at[i].name),
                       stored_from(r->arena, r->file->path, &tensors.at[i].tensor)));
    return STATUS_OK;
}

static Status read_archive(Archive *r, const char *path) {
    FileKind kind = FILE_BINARY;
    TRY(data_file_open(r->arena, path, &r->file));
    TRY(sniff_file(r->file, &kind));
    if (kind == FILE_ZIP) return read_npz(r);
    if (kind == FILE_SAFETENSORS) return list_safetensors(r);
    if (kind == FILE_NPY)
        return REFUSE(r->cx, FILE_LOC(path),
                      "is an .npy file, whose one tensor has no name; give it as --input NAME=%s",
                      path);
    return refuse_file_kind(r->cx, path, kind, "an .npz or .safetensors file");
}

Status tensor_archive_open(Arena *a, const char *path, StoredTensors *out) {
    *out = (StoredTensors){0};
    Archive r = {.cx = a->cx, .arena = a, .brief = arena_child(a), .list = out};
    Status status = read_archive(&r, path);
    arena_reset(r.brief);
    return status;
}

Status tensor_archive_read(Arena *a, const char *path, NamedTensors *out) {
    *out = (NamedTensors){0};
    Arena *brief = arena_child(a);
    StoredTensors stored;
    TRY(tensor_archive_open(brief, path, &stored));
    for (int i = 0; i < stored.n; i++) {
        PUSH(a, out, (NamedTensor){arena_strdup(a, stored.at[i].name)});
        TRY(stored_load(a, &stored.at[i], &out->at[i].tensor));
    }
    arena_reset(brief);
    return STATUS_OK;
}
