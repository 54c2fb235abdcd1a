/* GGUF, versions 2 and 3, little-endian. A string is a u64 length and its bytes.
 *
 *   "GGUF", u32 version, u64 number of tensors, u64 number of keys
 *   for each key:     string, u32 type, value (a list is u32 type, u64 length, values)
 *   for each tensor:  string, u32 rank, u64 lengths (fastest first), u32 type, u64 offset
 *   padding to general.alignment, and the data from which offsets count
 *
 * Each file of a set is such a file, named STEM-00001-of-00003.gguf and so on. */
#include "formats/language/gguf_file.h"

#include <inttypes.h>
#include <math.h>

#include "base/text.h"
#include "formats/language/settings.h"
#include "formats/sniff.h"
#include "formats/unicode.h"

enum {
    MAX_HEADER_BYTES = 256 << 20, /* Of all the files of a set together. */
    MAX_KEYS = 1 << 12,
    MAX_NAME_BYTES = 256, /* Also what is kept of a longer text. */
    MAX_KEPT_NUMBERS = 1 << 10,
    MAX_KEPT_VALUES = 1 << 22,
    MAX_TEXT_BYTES = 1 << 20,
    MAX_MARKER_BYTES = 24,
    MAX_GGUF_RANK = 4,
    BUFFER_BYTES = 64 << 10,
};

enum { VALUE_STRING = 8, VALUE_LIST = 9 };

static const DType value_types[] = {DTYPE_U8,  DTYPE_I8,  DTYPE_U16,  DTYPE_I16,     DTYPE_U32,
                                    DTYPE_I32, DTYPE_F32, DTYPE_BOOL, DTYPE_UNKNOWN, DTYPE_UNKNOWN,
                                    DTYPE_U64, DTYPE_I64, DTYPE_F64};

/* Tensor types other than those of kernels/quant/format.h. Those with a name are not supported. */
static const struct {
    DType dtype;
    const char *name;
} tensor_types[] = {
    [0] = {DTYPE_F32},          [1] = {DTYPE_F16},          [9] = {.name = "Q8_1"},
    [15] = {.name = "Q8_K"},    [16] = {.name = "IQ2_XXS"}, [17] = {.name = "IQ2_XS"},
    [18] = {.name = "IQ3_XXS"}, [19] = {.name = "IQ1_S"},   [21] = {.name = "IQ3_S"},
    [22] = {.name = "IQ2_S"},   [24] = {DTYPE_I8},          [25] = {DTYPE_I16},
    [26] = {DTYPE_I32},         [27] = {DTYPE_I64},         [28] = {DTYPE_F64},
    [29] = {.name = "IQ1_M"},   [30] = {DTYPE_BF16},        [34] = {.name = "TQ1_0"},
    [35] = {.name = "TQ2_0"},   [40] = {.name = "NVFP4"},   [41] = {.name = "Q1_0"},
};

typedef struct {
    Ctx *cx;
    Arena *arena;
    Weights *weights;
    int64_t bytes_left, values_left; /* Under the limits. */
    bool keeps_all;                  /* Of the metadata. */
    DataFile *file;
    int64_t at;
    char *text, *buffer;
    int64_t buffer_start, buffer_end;
} Reader;

#define REFUSE_FILE(r, ...) REFUSE((r)->cx, FILE_LOC((r)->file->path), __VA_ARGS__)

/* ---- Bytes */

static Status skip(Reader *r, uint64_t count, int size) {
    if (count > (uint64_t)(r->file->size - r->at) / (uint64_t)size)
        return REFUSE_FILE(r, "is truncated or damaged: its header runs past its end");
    r->at += (int64_t)count * size;
    r->bytes_left -= (int64_t)count * size;
    if (r->bytes_left >= 0) return STATUS_OK;
    return REFUSE_FILE(r, "has a header larger than the limit of %s",
                       bytes_text(r->arena, MAX_HEADER_BYTES));
}

static Status take(Reader *r, int bytes, void *to) {
    const int64_t start = r->at;
    TRY(skip(r, (uint64_t)bytes, 1));
    if (r->at > r->buffer_end) {
        r->buffer_start = start;
        r->buffer_end = min_i64(start + BUFFER_BYTES, r->file->size);
        TRY(data_file_read(r->file, start, r->buffer_end - start, r->buffer));
    }
    memcpy(to, r->buffer + (start - r->buffer_start), (size_t)bytes);
    return STATUS_OK;
}

#define TAKE(r, variable) take(r, sizeof(variable), &(variable))

/* Keeps the first `most` bytes in `to`. */
static Status take_string(Reader *r, uint64_t most, char *to, uint64_t *length) {
    TRY(TAKE(r, *length));
    uint64_t kept = *length < most ? *length : most;
    for (uint64_t at = 0; at < kept; at += BUFFER_BYTES)
        TRY(take(r, (int)min_i64((int64_t)(kept - at), BUFFER_BYTES), to + at));
    return skip(r, *length - kept, 1);
}

static Status take_text(Reader *r, bool is_name, const char **out) {
    const uint64_t most = r->keeps_all && !is_name ? MAX_TEXT_BYTES : MAX_NAME_BYTES;
    uint64_t length = 0;
    TRY(take_string(r, most, r->text, &length));
    if ((is_name || r->keeps_all) && length > most)
        return REFUSE_FILE(r, "is damaged, or has a %s longer than the limit of %" PRIu64 " bytes",
                           is_name ? "name" : "text", most);
    Text text = {.arena = r->arena};
    text_put_as_utf8(&text, r->text, length < most ? length : most);
    *out = text_string(&text);
    return STATUS_OK;
}

/* ---- Metadata */

/* Gives the new value to `container`: a list, or with a key an object. */
static Status put(Reader *r, json_t *container, const char *key, json_t *value) {
    if ((key ? json_object_set_new_nocheck(container, key, value)
             : json_array_append_new(container, value)) != 0)
        return FAIL(r->cx, STATUS_FAILED, NO_LOC, "out of memory");
    if (--r->values_left >= 0) return STATUS_OK;
    return REFUSE_FILE(r, "has more than the limit of %d values in its metadata", MAX_KEPT_VALUES);
}

static Status read_number(Reader *r, DType dtype, json_t *container, const char *key) {
    _Alignas(8) char bytes[8];
    TRY(take(r, dtype_size(dtype), bytes));
    if (dtype == DTYPE_BOOL) return put(r, container, key, json_boolean(bytes[0]));
    double value = element_as_double(dtype, bytes, 0);
    if (!isfinite(value)) return put(r, container, key, json_string(json_non_finite(value)));
    bool is_int = dtype_is_int(dtype) && fabs(value) < 0x1p53;
    return put(r, container, key, is_int ? json_integer((json_int_t)value) : json_real(value));
}

static Status read_value(Reader *r, uint32_t type, json_t *container, const char *key) {
    if (type != VALUE_STRING) return read_number(r, value_types[type], container, key);
    const char *text = NULL;
    TRY(take_text(r, false, &text));
    return put(r, container, key, json_string_nocheck(text));
}

static Status read_strings(Reader *r, uint64_t count, json_t *markers) {
    for (uint64_t id = 0; id < count; id++) {
        char text[MAX_MARKER_BYTES + 1] = {0};
        uint64_t length = 0;
        TRY(take_string(r, MAX_MARKER_BYTES, text, &length));
        if (markers && text[0] == '<' && strlen(text) == length && text[length - 1] == '>')
            TRY(put(r, markers, text, json_integer((json_int_t)id)));
    }
    return STATUS_OK;
}

static Status check_value_type(const Reader *r, const char *key, uint32_t type) {
    if (type == VALUE_STRING || (type < COUNT_OF(value_types) && value_types[type]))
        return STATUS_OK;
    return REFUSE_FILE(r, "is damaged: \"%s\" has values of the type %" PRIu32, key, type);
}

static Status read_list(Reader *r, json_t *metadata, const char *key) {
    uint32_t type = 0;
    uint64_t count = 0;
    TRY(TAKE(r, type));
    TRY(TAKE(r, count));
    TRY(check_value_type(r, key, type));
    if (!r->keeps_all && type == VALUE_STRING && same_text(key, GGUF_VOCABULARY)) {
        TRY(put(r, metadata, key, json_object()));
        return read_strings(r, count, json_object_get(metadata, key));
    }
    if (!r->keeps_all && (type == VALUE_STRING || count > MAX_KEPT_NUMBERS)) {
        TRY(put(r, metadata, key, json_sprintf("a list of %" PRIu64 " values", count)));
        return type == VALUE_STRING ? read_strings(r, count, NULL)
                                    : skip(r, count, dtype_size(value_types[type]));
    }
    TRY(put(r, metadata, key, json_array()));
    for (uint64_t i = 0; i < count; i++)
        TRY(read_value(r, type, json_object_get(metadata, key), NULL));
    return STATUS_OK;
}

static Status read_key(Reader *r, json_t *metadata) {
    const char *key = NULL;
    uint32_t type = 0;
    TRY(take_text(r, true, &key));
    TRY(TAKE(r, type));
    if (json_object_get(metadata, key)) return REFUSE_FILE(r, "repeats the setting \"%s\"", key);
    if (type == VALUE_LIST) return read_list(r, metadata, key);
    TRY(check_value_type(r, key, type));
    return read_value(r, type, metadata, key);
}

/* ---- Tensors */

static Status set_stored_type(const Reader *r, uint32_t type, Weight *w) {
    w->stored.type = w->shape;
    w->format = quant_format_of_gguf(type);
    if (w->format) {
        if (w->shape.dims[w->shape.rank - 1] % w->format->elements)
            return REFUSE_FILE(r, "is damaged: the rows of \"%s\" are not whole blocks of %s",
                               w->name, w->format->name);
        int64_t blocks = type_elements(&w->shape) / w->format->elements;
        w->stored.type = (Type){.dtype = DTYPE_U8, .rank = 1, .dims = {blocks * w->format->bytes}};
        return STATUS_OK;
    }
    const bool is_listed = type < COUNT_OF(tensor_types);
    w->stored.type.dtype = is_listed ? tensor_types[type].dtype : DTYPE_UNKNOWN;
    if (w->stored.type.dtype) return STATUS_OK;
    const char *name = is_listed ? tensor_types[type].name : NULL;
    return REFUSE_FILE(r,
                       "the tensor \"%s\" has the type %s, which is not supported; take a file in "
                       "another quantisation, such as Q4_K_M",
                       w->name, name ? name : arena_printf(r->arena, "%" PRIu32, type));
}

/* Leaves the offset counting from the start of the data, which is not known yet. */
static Status read_tensor_info(Reader *r) {
    Weight w = {.shape.dtype = DTYPE_F32, .stored.file = r->file};
    uint32_t rank = 0, type = 0;
    TRY(take_text(r, true, &w.name));
    TRY(TAKE(r, rank));
    if (rank < 1 || rank > MAX_GGUF_RANK)
        return REFUSE_FILE(r, "is damaged: the tensor \"%s\" has %" PRIu32 " axes", w.name, rank);
    w.shape.rank = (int)rank;
    for (int axis = w.shape.rank - 1; axis >= 0; axis--) TRY(TAKE(r, w.shape.dims[axis]));
    TRY(TAKE(r, type));
    TRY(TAKE(r, w.stored.offset));
    if (!type_is_static(&w.shape) || w.stored.offset < 0 || w.stored.offset > MAX_ELEMENTS)
        return REFUSE_FILE(r, "is damaged: the tensor \"%s\" has an impossible shape or offset",
                           w.name);
    TRY(set_stored_type(r, type, &w));
    return weights_add(r->weights, w);
}

static Status place_tensors(Reader *r, json_t *metadata, int first) {
    Settings s = settings_of(r->arena, r->file->path, metadata, "");
    const int64_t alignment = setting_int(&s, "general.alignment", 32, 1, 1 << 30);
    TRY(*s.status);
    const int64_t start = round_up(r->at, alignment);
    int64_t unclaimed = r->file->size - start;
    for (int i = first; i < r->weights->all.n; i++) {
        Weight *w = r->weights->all.at[i];
        const int64_t bytes = type_bytes(&w->stored.type);
        if (w->stored.offset % alignment)
            return REFUSE_FILE(r, "is damaged: the tensor \"%s\" is not aligned", w->name);
        w->stored.offset += start;
        if (bytes > r->file->size - w->stored.offset)
            return REFUSE_FILE(r, "is truncated: it ends before the tensor \"%s\" does", w->name);
        unclaimed -= bytes;
        if (unclaimed < 0) return REFUSE_FILE(r, "is damaged: its tensors overlap");
    }
    return STATUS_OK;
}

/* ---- Files */

static Status read_file(Reader *r, DataFile *file, json_t **metadata) {
    FileKind kind = FILE_BINARY;
    TRY(sniff_file(file, &kind));
    if (kind != FILE_GGUF) return refuse_file_kind(r->cx, file->path, kind, "a GGUF file");
    r->file = file;
    r->at = r->buffer_start = r->buffer_end = 0;
    uint32_t magic = 0, version = 0;
    uint64_t n_tensors = 0, n_keys = 0;
    TRY(TAKE(r, magic));
    TRY(TAKE(r, version));
    if (version && !(version & 0xffffff))
        return REFUSE_FILE(r, "is a big-endian GGUF file, which is not supported");
    if (version != 2 && version != 3)
        return REFUSE_FILE(r, "has GGUF version %" PRIu32 "; meshc reads 2 and 3", version);
    TRY(TAKE(r, n_tensors));
    TRY(TAKE(r, n_keys));
    if (n_tensors > MAX_WEIGHTS || n_keys > MAX_KEYS)
        return REFUSE_FILE(r, "is damaged, or is past the limits of %d tensors and %d settings",
                           MAX_WEIGHTS, MAX_KEYS);
    *metadata = json_keep(r->arena, json_object());
    for (uint64_t i = 0; i < n_keys; i++) TRY(read_key(r, *metadata));
    const int first = r->weights->all.n;
    for (uint64_t i = 0; i < n_tensors; i++) TRY(read_tensor_info(r));
    return place_tensors(r, *metadata, first);
}

typedef struct {
    int64_t number, count, tensors; /* `number` counts from 1. */
} SetMember;

static Status read_member(Reader *r, DataFile *file, json_t **metadata, SetMember *out) {
    TRY(read_file(r, file, metadata));
    Settings s = settings_of(r->arena, file->path, *metadata, "");
    out->number = setting_int(&s, "split.no", 0, 0, MAX_WEIGHT_FILES - 1) + 1;
    out->count = setting_int(&s, "split.count", 1, 0, MAX_WEIGHT_FILES);
    out->tensors = setting_int(&s, "split.tensors.count", 0, 0, MAX_WEIGHTS);
    return *s.status;
}

static const char *member_ending(Arena *a, int64_t number, int64_t count) {
    return arena_printf(a, "-%05" PRId64 "-of-%05" PRId64 ".gguf", number, count);
}

static Status read_rest_of_set(Reader *r, DataFile *first, SetMember set) {
    const char *ending = member_ending(r->arena, 1, set.count);
    const int stem = (int)strlen(first->path) - (int)strlen(ending);
    if (set.number != 1 || stem < 0 || !same_text(first->path + stem, ending))
        return REFUSE_FILE(r,
                           "is file %" PRId64 " of a set of %" PRId64
                           "; give the first, whose name must end in \"%s\"",
                           set.number, set.count, ending);
    for (int64_t number = 2; number <= set.count; number++) {
        const char *path = arena_printf(r->arena, "%.*s%s", stem, first->path,
                                        member_ending(r->arena, number, set.count));
        DataFile *file = NULL;
        json_t *metadata = NULL;
        SetMember own;
        TRY(weights_open_file(r->weights, first->arena, path, &file));
        TRY(read_member(r, file, &metadata, &own));
        if (own.number != number || own.count != set.count || own.tensors != set.tensors)
            return REFUSE_FILE(r, "is not file %" PRId64 " of the same set as \"%s\"", number,
                               first->path);
    }
    if (r->weights->all.n == set.tensors) return STATUS_OK;
    return REFUSE(r->cx, FILE_LOC(first->path), "states %" PRId64 " tensors, but its set has %d",
                  set.tensors, r->weights->all.n);
}

static Reader reader_new(Weights *weights, bool keeps_all) {
    Arena *a = weights->arena;
    return (Reader){.cx = a->cx,
                    .arena = a,
                    .weights = weights,
                    .bytes_left = MAX_HEADER_BYTES,
                    .values_left = MAX_KEPT_VALUES,
                    .keeps_all = keeps_all,
                    .text = NEW_ARRAY(a, char, keeps_all ? MAX_TEXT_BYTES : MAX_NAME_BYTES),
                    .buffer = NEW_ARRAY(a, char, BUFFER_BYTES)};
}

Status gguf_read(DataFile *first, Weights *weights, json_t **metadata) {
    Reader r = reader_new(weights, false);
    SetMember set;
    TRY(read_member(&r, first, metadata, &set));
    return set.count > 1 ? read_rest_of_set(&r, first, set) : STATUS_OK;
}

Status gguf_read_whole_metadata(Arena *a, DataFile *first, json_t **metadata) {
    Weights weights = {.arena = a};
    Reader r = reader_new(&weights, true);
    return read_file(&r, first, metadata);
}
