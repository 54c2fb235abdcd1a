#include "formats/onnx/onnx_tensor.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/text.h"

enum { FIELD_FLOAT_DATA = 4, FIELD_RAW_DATA = 9 };

const char *onnx_entry(Onnx__Entry *const *entries, size_t n, const char *key) {
    for (size_t i = 0; i < n; i++)
        if (same_text(entries[i]->key, key)) return entries[i]->value;
    return NULL;
}

typedef struct {
    Ctx *cx;
    Arena *arena;
    Loc loc;
    const Onnx__Tensor *proto;
    Tensor *out;
    bool takes_codes;
} Reader;

static const char *subject(const Reader *r) {
    return *r->proto->name ? arena_printf(&r->cx->scratch, "tensor \"%s\"", r->proto->name)
                           : "the tensor";
}

#define REFUSE_TENSOR(r, format, ...)                                                              \
    REFUSE((r)->cx, (r)->loc, "%s " format, subject(r), __VA_ARGS__)

static Status read_type(const Reader *r) {
    const Onnx__Tensor *p = r->proto;
    if (!dtype_is_valid(p->data_type) && !(r->takes_codes && dtype_is_coded(p->data_type)))
        return REFUSE_TENSOR(r, "has the element type %s, which is not supported",
                             foreign_dtype_name(r->arena, p->data_type));
    if (p->n_dims > MAX_RANK)
        return REFUSE_TENSOR(r, "has %zu axes; the limit is %d", p->n_dims, MAX_RANK);
    Type *type = &r->out->type;
    *type = (Type){.dtype = (DType)p->data_type, .rank = (int)p->n_dims};
    for (int i = 0; i < type->rank; i++) type->dims[i] = p->dims[i];
    if (!type_is_static(type))
        return REFUSE_TENSOR(r, "has the shape %s, with a negative size or more than 2^48 elements",
                             type_text(r->arena, type));
    if (dtype_is_coded(type->dtype))
        *type = (Type){.dtype = DTYPE_U8,
                       .rank = 1,
                       .dims = {ceil_div(type_elements(type) * dtype_bits(type->dtype), 8)}};
    return STATUS_OK;
}

static Status check_count(const Reader *r, int64_t found, int64_t needed, const char *unit) {
    if (found == needed) return STATUS_OK;
    return REFUSE_TENSOR(r, "holds %" PRId64 " %s, but %s needs %" PRId64 "; the file is damaged",
                         found, unit, type_text(r->arena, &r->out->type), needed);
}

static Status read_external_number(const Reader *r, const char *key, int64_t *value) {
    const char *text = onnx_entry(r->proto->external_data, r->proto->n_external_data, key);
    if (!text) return STATUS_OK;
    char *end = NULL;
    errno = 0;
    *value = strtoll(text, &end, 10);
    if (end != text && !*end && !errno && *value >= 0) return STATUS_OK;
    return REFUSE_TENSOR(r, "has the external %s \"%s\", which is not a number of bytes", key,
                         text);
}

static Status read_external(const Reader *r, Folder *folder) {
    const char *location =
        onnx_entry(r->proto->external_data, r->proto->n_external_data, "location");
    if (!location || !*location) return REFUSE_TENSOR(r, "%s", "is external, but names no file");
    int64_t bytes = type_bytes(&r->out->type), offset = 0, length = bytes;
    TRY(read_external_number(r, "offset", &offset));
    TRY(read_external_number(r, "length", &length));
    TRY(check_count(r, length, bytes, "bytes"));
    DataFile *file = NULL;
    TRY(folder_find(folder, r->loc, location, &file));
    TRY(tensor_refer(r->loc, subject(r), file, offset, r->out));
    return bytes > SMALL_TENSOR_BYTES ? STATUS_OK : tensor_load(r->arena, r->out, r->out);
}

static Status read_extent(const Reader *r, DataFile *file) {
    const Onnx__Extent *extent = r->proto->extents[0];
    DType dtype = r->out->type.dtype;
    if (extent->field != FIELD_RAW_DATA &&
        dtype != (extent->field == FIELD_FLOAT_DATA ? DTYPE_F32 : DTYPE_F64))
        return REFUSE_TENSOR(r, "keeps its values in a field that is not for %s",
                             dtype_name(dtype));
    TRY(check_count(r, extent->length, type_bytes(&r->out->type), "bytes"));
    return tensor_refer(r->loc, subject(r), file, extent->offset, r->out);
}

/* Each element type has one list. Narrow ones, 16-bit floats too, fill the low bytes of its
 * entries. */
static Status read_inline(const Reader *r) {
    const Onnx__Tensor *p = r->proto;
    const Type type = r->out->type;
    const size_t size = (size_t)dtype_size(type.dtype);
    struct {
        const void *data;
        size_t count, stride;
    } list = {.data = p->int32_data, .count = p->n_int32_data, .stride = 4};
    if (p->raw_data.len) {
        TRY(check_count(r, (int64_t)p->raw_data.len, type_bytes(&type), "bytes"));
        list.data = p->raw_data.data, list.count = p->raw_data.len / size, list.stride = size;
    } else if (type.dtype == DTYPE_F32) {
        list.data = p->float_data, list.count = p->n_float_data;
    } else if (type.dtype == DTYPE_F64) {
        list.data = p->double_data, list.count = p->n_double_data, list.stride = 8;
    } else if (type.dtype == DTYPE_I64) {
        list.data = p->int64_data, list.count = p->n_int64_data, list.stride = 8;
    } else if (type.dtype == DTYPE_U32 || type.dtype == DTYPE_U64) {
        list.data = p->uint64_data, list.count = p->n_uint64_data, list.stride = 8;
    }
    TRY(check_count(r, (int64_t)list.count, type_elements(&type), "values"));
    TRY(tensor_allocate(r->arena, r->loc, &type, r->out));
    for (size_t i = 0; i < list.count; i++)
        memcpy((char *)r->out->data + i * size, (const char *)list.data + i * list.stride, size);
    return STATUS_OK;
}

static size_t count_pieces(const Onnx__Tensor *p) {
    return p->n_extents + (p->data_location == ONNX_LOCATION_EXTERNAL) + (p->raw_data.len > 0) +
           (p->n_float_data > 0) + (p->n_double_data > 0) + (p->n_int32_data > 0) +
           (p->n_int64_data > 0) + (p->n_uint64_data > 0);
}

static Status read_tensor(const Reader *r, Folder *folder, DataFile *file) {
    const Onnx__Tensor *proto = r->proto;
    *r->out = (Tensor){0};
    TRY(read_type(r));
    if (proto->segment || count_pieces(proto) > 1)
        return REFUSE_TENSOR(r, "%s", "keeps its values in several pieces; save it as raw_data");
    if (proto->data_location == ONNX_LOCATION_EXTERNAL)
        TRY(read_external(r, folder));
    else
        TRY(proto->n_extents ? read_extent(r, file) : read_inline(r));
    if (r->out->data) tensor_normalise_bools(r->out);
    return STATUS_OK;
}

Status onnx_tensor(Folder *folder, DataFile *file, Loc loc, const Onnx__Tensor *proto,
                   Tensor *out) {
    const Reader r = {
        .cx = folder->arena->cx, .arena = folder->arena, .loc = loc, .proto = proto, .out = out};
    return read_tensor(&r, folder, file);
}

Status onnx_weight(Folder *folder, DataFile *file, Loc loc, const Onnx__Tensor *proto,
                   Tensor *out) {
    const Reader r = {.cx = folder->arena->cx,
                      .arena = folder->arena,
                      .loc = loc,
                      .proto = proto,
                      .out = out,
                      .takes_codes = true};
    return read_tensor(&r, folder, file);
}
