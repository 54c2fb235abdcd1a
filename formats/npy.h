/* NumPy's .npy format, versions 1 to 3:
 *
 *   "\x93NUMPY", major, minor, the header's length (2 bytes in version 1, else 4; little-endian),
 *   the header {'descr': '<f4', 'fortran_order': False, 'shape': (3, 5), }, the elements. */
#pragma once

#include "ir/tensor.h"

/* Bytes that are read once, from first to last: a file, or an entry of a zip archive. */
typedef struct NpyStream {
    const char *path; /* For messages. */
    int64_t size, at;
    Status (*read)(struct NpyStream *s, int64_t bytes, void *to); /* From `at`. */
    void *source;
} NpyStream;

/* Reads the array into memory, row-major and little-endian. */
Status npy_read(Arena *a, NpyStream *s, Tensor *out);
Status npy_read_file(Arena *a, DataFile *file, Tensor *out);

/* Gives a reference to the file where its elements already lie as a Tensor's do. */
Status npy_refer(Arena *a, DataFile *file, Tensor *out);
