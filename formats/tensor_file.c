#include "formats/tensor_file.h"

#include <inttypes.h>
#include <math.h>

#include "formats/npy.h"
#include "formats/onnx_tensor.h"
#include "formats/sniff.h"
#include "formats/wire.h"

static const char wanted[] = "a tensor in NumPy's .npy or ONNX's .pb format";

static Status read_pb(Arena *a, DataFile *file, Tensor *out) {
    const WireSource source = {.path = file->path, .what = wanted, .file = file};
    ProtobufCMessage *message = NULL;
    TRY(wire_read(file->arena, &source, &onnx__tensor__descriptor, &message));
    const Onnx__Tensor *proto = (const Onnx__Tensor *)message;
    if (!proto->has_data_type) return refuse_file_kind(a->cx, file->path, FILE_BINARY, wanted);
    Folder folder = {.arena = a, .model = file->path};
    TRY(onnx_tensor(&folder, file, FILE_LOC(file->path), proto, out));
    TRY(tensor_load(a, out, out));
    tensor_normalise_bools(out);
    return STATUS_OK;
}

Status tensor_file_read(Arena *a, const char *path, Tensor *out) {
    Arena *brief = arena_child(a);
    DataFile *file = NULL;
    FileKind kind = FILE_BINARY;
    TRY(data_file_open(brief, path, &file));
    TRY(sniff_file(file, &kind));
    Status status = kind == FILE_NPY ? npy_read_file(a, file, out) : read_pb(a, file, out);
    arena_reset(brief);
    if (status == STATUS_OK || kind == FILE_NPY || kind == FILE_BINARY) return status;
    if (kind == FILE_ZIP || kind == FILE_SAFETENSORS)
        return REFUSE(a->cx, FILE_LOC(path),
                      "is an archive, not %s; give an .npz or .safetensors file with --inputs",
                      wanted);
    return refuse_file_kind(a->cx, path, kind, wanted);
}

/* A long double holds every value of every element type. */
static long double exact_element(const Tensor *t, int64_t i) {
    if (dtype_is_float(t->type.dtype)) return tensor_double(t, i);
    if (t->type.dtype == DTYPE_U64) return (uint64_t)tensor_int(t, i);
    return tensor_int(t, i);
}

Status tensor_convert_input(Arena *a, Loc loc, const char *name, DType declared, Tensor *tensor) {
    const DType given = tensor->type.dtype;
    if (declared == DTYPE_UNKNOWN || declared == given) return STATUS_OK;
    const bool may_round = given == DTYPE_F64 && declared == DTYPE_F32;
    Type type = tensor->type;
    type.dtype = declared;
    Tensor converted;
    TRY(tensor_allocate(a, loc, &type, &converted));
    for (int64_t i = 0, n = type_elements(&type); i < n; i++) {
        if (dtype_is_int(given) && dtype_is_int(declared))
            element_set_int(declared, converted.data, i, tensor_int(tensor, i));
        else
            element_set_double(declared, converted.data, i, tensor_double(tensor, i));
        long double before = exact_element(tensor, i), after = exact_element(&converted, i);
        if (before == after || (isnan(before) && isnan(after)) || (may_round && isfinite(after)))
            continue;
        return REFUSE(a->cx, loc,
                      "the input \"%s\" is %s, but the model needs %s, which cannot hold its "
                      "element %" PRId64 " (%.*Lg); convert it first",
                      name, dtype_name(given), dtype_name(declared), i,
                      dtype_is_float(given) ? 9 : 20, before);
    }
    if (may_round) ctx_notice(a->cx, "the input \"%s\" is converted from f64 to f32", name);
    *tensor = converted;
    return STATUS_OK;
}
