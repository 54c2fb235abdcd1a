/* The IR's binary form, which is far quicker to write and read than its text. Only the build that
 * wrote it can read it, so it is never stored.
 *
 * It is a row of numbers, 7 bits to a byte, in the order in which binary_write.c visits a module.
 * What nodes share (texts, ops, origins, meshes, layouts) is written where it is first mentioned.
 */
#pragma once

#include "ir/ir.h"

/* Starts a mention of a shared thing. Those of one kind are numbered as they first appear. */
enum { MENTION_NONE, MENTION_NEW, MENTION_FIRST_KNOWN };

typedef enum {
    SHARED_TEXT,
    SHARED_OP,
    SHARED_ORIGIN,
    SHARED_MESH,
    SHARED_LAYOUT,
    SHARED_VALUE,
    N_SHARED_KINDS
} SharedKind;

/* Gives the number of the place that holds a tensor; or -1, to have its data written out. */
typedef int PlaceFinder(void *user, const Tensor *tensor);

void ir_write_binary(const Module *m, PlaceFinder *find_place, void *user, Text *out);

/* Gives a tensor, whose type and offset are set, its `file` or `data`. False if it cannot. */
typedef bool PlaceOpener(void *user, int place, Tensor *tensor);

/* Checks each length and number, but does not verify the module. That lives in `cx`, and refers to
 * `bytes`. Returns NULL if they are damaged. */
Module *ir_read_binary(Ctx *cx, const OpList *ops, const void *bytes, size_t length,
                       PlaceOpener *open_place, void *user);
