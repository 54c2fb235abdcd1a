#include "formats/sniff.h"

#include <ctype.h>
#include <strings.h>

#include "formats/unicode.h"

enum { SNIFFED_BYTES = 1024 };

#define SIGNATURE(kind, offset, bytes)                                                             \
    { kind, offset, sizeof(bytes) - 1, bytes }

static const struct {
    FileKind kind;
    size_t offset, length;
    const char *bytes;
} signatures[] = {
    SIGNATURE(FILE_LFS_POINTER, 0, "version https://git-lfs"),
    SIGNATURE(FILE_NPY, 0, "\x93NUMPY"),
    SIGNATURE(FILE_ZIP, 0, "PK\3\4"),
    SIGNATURE(FILE_ZIP, 0, "PK\5\6"),
    SIGNATURE(FILE_COMPRESSED, 0, "\x1f\x8b"),
    SIGNATURE(FILE_COMPRESSED, 0, "\3757zXZ"),
    SIGNATURE(FILE_COMPRESSED, 0, "\x28\xb5\x2f\xfd"),
    SIGNATURE(FILE_COMPRESSED, 0, "BZh91AY"),
    SIGNATURE(FILE_TAR, 257, "ustar\0"),
    SIGNATURE(FILE_TAR, 257, "ustar  \0"),
    SIGNATURE(FILE_SAFETENSORS, 4, "\0\0\0\0{"),
    SIGNATURE(FILE_PICKLE, 0, "\x80\x02"),
    SIGNATURE(FILE_PICKLE, 0, "\x80\x03"),
    SIGNATURE(FILE_PICKLE, 0, "\x80\x04"),
    SIGNATURE(FILE_PICKLE, 0, "\x80\x05"),
    SIGNATURE(FILE_HDF5, 0, "\x89HDF"),
    SIGNATURE(FILE_GGUF, 0, "GGUF"),
    SIGNATURE(FILE_TFLITE, 4, "TFL3"),
    SIGNATURE(FILE_ORT, 4, "ORTM"),
};

static const struct {
    const char *name, *advice;
} kinds[] = {
    [FILE_BINARY] = {"a binary file of an unknown kind", ""},
    [FILE_TEXT] = {"a text file", ""},
    [FILE_EMPTY] = {"empty", "; write or copy it again"},
    [FILE_ZEROS] = {"filled with zeros", "; it may be an unfinished download"},
    [FILE_LFS_POINTER] = {"a Git LFS pointer", "; fetch the real file with `git lfs pull`"},
    [FILE_HTML] = {"an HTML page", "; download the file itself, not the page that shows it"},
    [FILE_JSON] = {"a JSON document", ""},
    [FILE_ZIP] = {"a zip archive (such as an .npz file or a PyTorch checkpoint)", ""},
    [FILE_COMPRESSED] = {"a compressed file", "; decompress it first"},
    [FILE_TAR] = {"a tar archive", "; unpack it first"},
    [FILE_NPY] = {"a NumPy .npy file", ""},
    [FILE_SAFETENSORS] = {"a safetensors file", ""},
    [FILE_PICKLE] = {"a Python pickle", "; export its contents from Python"},
    [FILE_HDF5] = {"an HDF5 file", "; convert it first"},
    [FILE_GGUF] = {"a GGUF file", ""},
    [FILE_TFLITE] = {"a TensorFlow Lite model", "; convert it to ONNX"},
    [FILE_ORT] = {"in ONNX Runtime's own .ort format", "; use the .onnx file it was made from"},
};

static FileKind sniff_text(const char *text, size_t length) {
    for (size_t i = 0; i < length; i++)
        if ((unsigned char)text[i] < ' ' && !isspace(text[i])) return FILE_BINARY;
    if (strncmp(text, "\xef\xbb\xbf", 3) == 0) text += 3;
    while (isspace((unsigned char)*text)) text++;
    if (*text == '<' && (strcasestr(text, "<html") || strncasecmp(text, "<!doctype", 9) == 0))
        return FILE_HTML;
    return *text == '{' ? FILE_JSON : FILE_TEXT;
}

FileKind sniff_bytes(const void *data, size_t length) {
    static const char zeros[SNIFFED_BYTES];
    if (length == 0) return FILE_EMPTY;
    char head[SNIFFED_BYTES + 1] = {0};
    if (length > SNIFFED_BYTES) length = SNIFFED_BYTES;
    memcpy(head, data, length);

    if (memcmp(head, zeros, length) == 0) return FILE_ZEROS;
    for (int i = 0; i < COUNT_OF(signatures); i++)
        if (signatures[i].offset + signatures[i].length <= length &&
            memcmp(head + signatures[i].offset, signatures[i].bytes, signatures[i].length) == 0)
            return signatures[i].kind;
    return detect_encoding(head, length) == ENCODING_UTF8 ? sniff_text(head, length) : FILE_TEXT;
}

Status sniff_file(DataFile *file, FileKind *kind) {
    char head[SNIFFED_BYTES];
    int64_t length = min_i64(file->size, SNIFFED_BYTES);
    TRY(data_file_read(file, 0, length, head));
    *kind = sniff_bytes(head, (size_t)length);
    return STATUS_OK;
}

Status refuse_file_kind(Ctx *cx, const char *path, FileKind kind, const char *wanted) {
    return REFUSE(cx, FILE_LOC(path), "is %s, not %s%s", kinds[kind].name, wanted,
                  kinds[kind].advice);
}
