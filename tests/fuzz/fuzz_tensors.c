/* .npy, .pb, .npz and .safetensors, and the conversion of what they hold. */
#include "formats/tensor_file.h"
#include "tests/fuzz/fuzz.h"

Status fuzz_file(Ctx *cx, const char *path) {
    NamedTensors list = {0};
    Tensor tensor;
    if (tensor_file_read(&cx->arena, path, &tensor) != STATUS_OK)
        return tensor_archive_read(&cx->arena, path, &list);
    for (int t = 0; t < DTYPE_END; t++) {
        Tensor converted = tensor;
        if (dtype_is_valid(t)) tensor_convert_input(&cx->arena, NO_LOC, "x", (DType)t, &converted);
    }
    return STATUS_OK;
}
