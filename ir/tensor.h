/* A whole tensor's data, in memory or by reference to a file. */
#pragma once

#include "base/files/data_file.h"
#include "mesh/type.h"

/* Dense, row-major, little-endian. At most one of `data` and `file` is set. */
typedef struct Tensor {
    Type type;
    void *data; /* Aligned for its element type. */
    DataFile *file;
    int64_t offset; /* In `file`, in bytes. */
} Tensor;

typedef struct {
    const char *name;
    Tensor tensor;
} NamedTensor;

typedef VEC(NamedTensor) NamedTensors;

/* NULL if there is none. */
NamedTensor *named_tensor_find(const NamedTensors *list, const char *name);

/* Gives `out` uninitialised memory for a static type, or refuses, naming `loc`. */
Status tensor_allocate(Arena *a, Loc loc, const Type *type, Tensor *out);

/* Copies bytes from wherever the tensor is. */
Status tensor_read(const Tensor *t, int64_t offset, int64_t bytes, void *to);

/* `out` is `t` in memory: shared if it was there already, else read into `a`. */
Status tensor_load(Arena *a, const Tensor *t, Tensor *out);

static inline int64_t tensor_int(const Tensor *t, int64_t index) {
    return element_as_int(t->type.dtype, t->data, index);
}

static inline double tensor_double(const Tensor *t, int64_t index) {
    return element_as_double(t->type.dtype, t->data, index);
}

/* Of its bytes, which count towards `progress`. Files keep such hashes, so it may not change. */
Status tensor_hash(Ctx *cx, const Tensor *t, Progress *progress, uint64_t *out);
