/* The IR's text form, `.meshir`. Printing and reading back gives the same module. */
#pragma once

#include "ir/ir.h"

typedef struct {
    /* Gives a file-backed tensor, whose type is set, its `file` and `offset`. On entry the
     * offset is the stated one, or -1. */
    Status (*open)(void *user, Loc loc, const char *path, Tensor *tensor);
    void *user;
} TensorOpener;

/* Reads and verifies UTF-8 text. Without an opener, file-backed tensors are refused. */
Status ir_read(Ctx *cx, const OpList *ops, const char *path, const char *text, size_t length,
               const TensorOpener *opener, Module **out);

typedef struct {
    bool origins; /* Print where each node came from, so that messages survive a round trip. */
    /* Optional. Returns true and sets both to print a tensor as a reference to that place. By
     * default a tensor is printed where it is. */
    bool (*relocate)(void *user, const Tensor *tensor, const char **path, int64_t *offset);
    void *user;
} PrintOptions;

void ir_print(const Module *m, const PrintOptions *options, Text *out);

/* "<x, _>", or with `name_mesh` "<@a: x, _>". */
const char *layout_text(Arena *a, const Layout *layout, int rank, bool name_mesh);
