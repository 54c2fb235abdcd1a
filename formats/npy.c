#include "formats/npy.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>

#include "base/text.h"
#include "formats/folder.h"
#include "formats/tensor_file.h"
#include "mesh/half.h"
#include "mesh/view.h"

static const char magic[] = "\x93NUMPY";
enum { MAGIC_BYTES = sizeof magic - 1, MAX_HEADER_BYTES = 1 << 16, DATA_ALIGNMENT = 64 };

/* NumPy has no bfloat16, and saves that of ml_dtypes and JAX as two opaque bytes. */
static const char *const type_codes[DTYPE_END] = {
    [DTYPE_BOOL] = "b1", [DTYPE_I8] = "i1",  [DTYPE_I16] = "i2", [DTYPE_I32] = "i4",
    [DTYPE_I64] = "i8",  [DTYPE_U8] = "u1",  [DTYPE_U16] = "u2", [DTYPE_U32] = "u4",
    [DTYPE_U64] = "u8",  [DTYPE_F16] = "f2", [DTYPE_F32] = "f4", [DTYPE_F64] = "f8",
    [DTYPE_BF16] = "V2",
};

typedef struct {
    Type type;
    bool big_endian, fortran_order;
} Header;

static Status take(Ctx *cx, NpyStream *s, int64_t bytes, void *to) {
    if (bytes > s->size - s->at)
        return REFUSE(cx, FILE_LOC(s->path), "is truncated: it ends inside its header");
    TRY(s->read(s, bytes, to));
    s->at += bytes;
    return STATUS_OK;
}

static const char *skip_spaces(const char *text) { return text + strspn(text, " \t\r\n"); }

/* Where the value of a key starts; "" if the key is missing. */
static const char *find_value(const char *header, const char *key) {
    const char *at = strstr(header, key);
    if (!at) return "";
    at += strlen(key);
    if (*at != '\'' && *at != '"') return "";
    at = skip_spaces(at + 1);
    return *at == ':' ? skip_spaces(at + 1) : "";
}

static bool parse_descr(const char *text, Header *h) {
    const char quote = *text++;
    if (quote != '\'' && quote != '"') return false;
    h->big_endian = *text == '>';
    if (*text && strchr("<>|=", *text)) text++;
    for (int t = 0; t < DTYPE_END; t++)
        if (type_codes[t] && strncmp(text, type_codes[t], 2) == 0 && text[2] == quote)
            h->type.dtype = (DType)t;
    return h->type.dtype != DTYPE_UNKNOWN;
}

static bool parse_shape(const char *text, Type *type) {
    if (*text != '(') return false;
    for (text = skip_spaces(text + 1); isdigit((unsigned char)*text);) {
        int64_t size = 0;
        for (; isdigit((unsigned char)*text); text++)
            size = min_i64(size * 10 + (*text - '0'), MAX_ELEMENTS + 1);
        if (type->rank < MAX_RANK) type->dims[type->rank] = size;
        type->rank++;
        text = skip_spaces(text + (*text == 'L')); /* Python 2 wrote 3L. */
        if (*text != ',') break;
        text = skip_spaces(text + 1);
    }
    return *text == ')';
}

static Status parse_header(Ctx *cx, const char *path, const char *text, Header *h) {
    const char *descr = find_value(text, "descr"), *order = find_value(text, "fortran_order");
    *h = (Header){.fortran_order = strncmp(order, "True", 4) == 0};
    if (!*descr || (!h->fortran_order && strncmp(order, "False", 5) != 0) ||
        !parse_shape(find_value(text, "shape"), &h->type))
        return REFUSE(cx, FILE_LOC(path), "is damaged: its header is not that of a NumPy array");
    if (!parse_descr(descr, h))
        return REFUSE(cx, FILE_LOC(path),
                      "has the NumPy type %.*s; save it as floats, integers or bools",
                      (int)min_i64((int64_t)strcspn(descr, ",}"), 40), descr);
    if (type_is_static(&h->type)) return STATUS_OK;
    return REFUSE(cx, FILE_LOC(path), "exceeds the limits of %d axes and 2^48 elements", MAX_RANK);
}

/* Leaves the stream at the elements, which are all there. */
static Status read_header(Arena *a, NpyStream *s, Header *h) {
    Ctx *cx = a->cx;
    uint8_t start[MAGIC_BYTES + 2];
    TRY(take(cx, s, sizeof start, start));
    if (memcmp(start, magic, MAGIC_BYTES) != 0)
        return REFUSE(cx, FILE_LOC(s->path), "is not a NumPy array");
    int version = start[MAGIC_BYTES];
    if (version < 1 || version > 3)
        return REFUSE(cx, FILE_LOC(s->path), "has .npy version %d; 1 to 3 are supported", version);
    uint32_t length = 0;
    TRY(take(cx, s, version == 1 ? 2 : 4, &length));
    if (length > MAX_HEADER_BYTES)
        return REFUSE(cx, FILE_LOC(s->path), "has a header longer than the limit of %d bytes",
                      MAX_HEADER_BYTES);
    char *text = NEW_ARRAY(a, char, length + 1);
    TRY(take(cx, s, length, text));
    TRY(parse_header(cx, s->path, text, h));
    int64_t left = s->size - s->at, needed = type_bytes(&h->type);
    if (left == needed) return STATUS_OK;
    return REFUSE(cx, FILE_LOC(s->path), "%s: %s needs %" PRId64 " bytes, and there are %" PRId64,
                  left < needed ? "is truncated" : "holds more than one array, or is damaged",
                  type_text(a, &h->type), needed, left);
}

static void swap_bytes(const Tensor *t) {
    int size = dtype_size(t->type.dtype);
    for (char *e = t->data, *end = e + type_bytes(&t->type); e < end; e += size)
        for (int i = 0; i < size / 2; i++) {
            char byte = e[i];
            e[i] = e[size - 1 - i];
            e[size - 1 - i] = byte;
        }
}

static void copy_from_fortran_order(const char *from, const Tensor *to) {
    const Type *type = &to->type;
    View view = {.type = *type};
    for (int i = 0; i < type->rank; i++) view.strides[i] = dims_product(type->dims, 0, i);
    const int last = type->rank - 1;
    const int64_t size = dtype_size(type->dtype), step = view.strides[last] * size;
    char *next = to->data;
    for (int64_t row = 0, n_rows = dims_product(type->dims, 0, last); row < n_rows; row++) {
        const char *first = from + view_offset_of(&view, last, row) * size;
        for (int64_t i = 0; i < type->dims[last]; i++, next += size)
            memcpy(next, first + i * step, (size_t)size);
    }
}

static bool is_transposed(const Header *h) {
    return h->fortran_order && h->type.rank > 1 && type_elements(&h->type) > 0;
}

static Status read_elements(Arena *a, NpyStream *s, const Header *h, Tensor *out) {
    TRY(tensor_allocate(a, FILE_LOC(s->path), &h->type, out));
    if (is_transposed(h)) {
        Arena *brief = arena_child(a);
        Tensor stored;
        TRY(tensor_allocate(brief, FILE_LOC(s->path), &h->type, &stored));
        TRY(take(a->cx, s, type_bytes(&h->type), stored.data));
        copy_from_fortran_order(stored.data, out);
        arena_reset(brief);
    } else {
        TRY(take(a->cx, s, type_bytes(&h->type), out->data));
    }
    if (h->big_endian) swap_bytes(out);
    tensor_normalise_bools(out);
    return STATUS_OK;
}

Status npy_read(Arena *a, NpyStream *s, Tensor *out) {
    Header h;
    TRY(read_header(a, s, &h));
    return read_elements(a, s, &h, out);
}

static Status read_from_file(NpyStream *s, int64_t bytes, void *to) {
    return data_file_read(s->source, s->at, bytes, to);
}

static NpyStream file_stream(DataFile *file) {
    return (NpyStream){file->path, file->size, .read = read_from_file, .source = file};
}

Status npy_read_file(Arena *a, DataFile *file, Tensor *out) {
    NpyStream s = file_stream(file);
    return npy_read(a, &s, out);
}

Status npy_refer(Arena *a, DataFile *file, Tensor *out) {
    NpyStream s = file_stream(file);
    Header h;
    TRY(read_header(a, &s, &h));
    if (h.big_endian || is_transposed(&h)) return read_elements(a, &s, &h, out);
    *out = (Tensor){.type = h.type, .file = file, .offset = s.at};
    return STATUS_OK;
}

static Status write_header(OutFile *file, const Type *type, DType dtype) {
    enum { START = MAGIC_BYTES + 4 };
    char header[128 + 24 * MAX_RANK + DATA_ALIGNMENT];
    int n = START + sprintf(header + START, "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
                            dtype_size(dtype) == 1 ? '|' : '<', type_codes[dtype]);
    for (int i = 0; i < type->rank; i++)
        n += sprintf(header + n, "%s%" PRId64, i ? ", " : "", type->dims[i]);
    n += sprintf(header + n, "%s), }", type->rank == 1 ? "," : "");
    while ((n + 1) % DATA_ALIGNMENT) header[n++] = ' ';
    header[n++] = '\n';
    memcpy(header, magic, MAGIC_BYTES);
    const uint8_t version_and_length[] = {1, 0, (uint8_t)(n - START), (uint8_t)((n - START) >> 8)};
    memcpy(header + MAGIC_BYTES, version_and_length, sizeof version_and_length);
    return out_file_write(file, header, (size_t)n);
}

static Status write_widened(OutFile *file, const uint16_t *halves, int64_t count) {
    float block[4096];
    for (int64_t done = 0; done < count; done += COUNT_OF(block)) {
        int64_t n = min_i64(count - done, COUNT_OF(block));
        for (int64_t i = 0; i < n; i++) block[i] = bf16_to_f32(halves[done + i]);
        TRY(out_file_write(file, block, (size_t)n * sizeof *block));
    }
    return STATUS_OK;
}

Status npy_write(OutFile *file, const Tensor *tensor) {
    const Type *type = &tensor->type;
    bool widen = type->dtype == DTYPE_BF16;
    TRY(write_header(file, type, widen ? DTYPE_F32 : type->dtype));
    if (widen) return write_widened(file, tensor->data, type_elements(type));
    return out_file_write(file, tensor->data, (size_t)type_bytes(type));
}
