/* Tells from its first bytes what a file is, so that a wrong one is refused by its real name. */
#pragma once

#include "base/files/data_file.h"

typedef enum {
    FILE_BINARY, /* None of the others. Protobuf has no signature, so ONNX files are this. */
    FILE_TEXT,   /* None of the others, and reads as UTF-8 or UTF-16. */
    FILE_EMPTY,
    FILE_ZEROS,
    FILE_LFS_POINTER,
    FILE_HTML,
    FILE_JSON,
    FILE_ZIP,
    FILE_COMPRESSED,
    FILE_TAR,
    FILE_NPY,
    FILE_SAFETENSORS,
    FILE_PICKLE,
    FILE_HDF5,
    FILE_GGUF,
    FILE_TFLITE,
    FILE_ORT,
} FileKind;

/* Looks at no more than the first kilobyte. */
FileKind sniff_bytes(const void *data, size_t length);
Status sniff_file(DataFile *file, FileKind *kind);

/* Records "PATH: is a Git LFS pointer, not an ONNX model; fetch ..." for `wanted` =
 * "an ONNX model", and returns STATUS_REFUSED. */
Status refuse_file_kind(Ctx *cx, const char *path, FileKind kind, const char *wanted);
