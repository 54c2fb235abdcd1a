/* A tensor that stays in its file, in whatever order, and is read whole or some rows at a time. */
#pragma once

#include "ir/tensor.h"

/* A file, or an entry of a zip archive. */
typedef struct ByteSource {
    const char *path; /* For messages. */
    int64_t size;
    Status (*read)(const struct ByteSource *s, int64_t offset, int64_t bytes, void *to);
    void *state;
    bool compressed; /* Going back means reading again from the start. */
    /* Compares all the bytes with their checksum; NULL if there is none. Reading them in ascending
     * order up to the last one does so too. */
    Status (*verify)(const struct ByteSource *s);
} ByteSource;

ByteSource bytes_of_file(DataFile *file);

typedef struct {
    const char *name; /* Set by an archive. */
    Type type;
    ByteSource source;
    int64_t offset; /* Of the elements. */
    bool big_endian, fortran_order;
} StoredTensor;

typedef VEC(StoredTensor) StoredTensors;

/* NULL if there is none. */
const StoredTensor *stored_find(const StoredTensors *list, const char *name);

/* For one that is in memory, or refers to a file. */
StoredTensor stored_from(Arena *a, const char *path, const Tensor *t);

/* The file in which any of its elements can be read, at `offset` and on; NULL if there is none. */
DataFile *stored_file(const StoredTensor *s);

/* Gives elements that were read from it our byte order, and our bools. */
void stored_normalise(const StoredTensor *s, const Tensor *t);

/* Whether the elements lie in another order than a Tensor's. */
bool stored_is_transposed(const StoredTensor *s);

Status stored_load(Arena *a, const StoredTensor *s, Tensor *out);

/* Reads rows, the parts along axis 0, with bounded memory. Ascending order is the fastest. */
typedef struct {
    StoredTensor stored;
    int64_t row_bytes;
    /* In Fortran order a row is spread over the whole file, so several are read ahead. */
    Tensor window;
    int64_t window_first, window_rows;
} RowReader;

enum { MAX_WINDOW_BYTES = 64 << 20 };

/* For reads of at most `most_rows`. Refuses what could only be read whole, if that takes more than
 * MAX_WINDOW_BYTES. A checksum is compared now, unless the caller `reads_all` the rows, in which
 * case that may be left to the read of the last one. */
Status row_reader_start(Arena *a, const StoredTensor *s, int64_t most_rows, bool reads_all,
                        RowReader *out);

/* Fills `to`, which has the stored type but for its number of rows, from row `first` on. */
Status row_reader_read(RowReader *r, int64_t first, const Tensor *to);
