/* A training checkpoint: a safetensors file, so that other tools can look inside.
 *
 * Its tensors are "value/NAME", and for AdamW "m/NAME" and "v/NAME", all whole, so that it suits
 * any number of ranks. Its metadata, all strings, are "meshc.checkpoint" (the format's version),
 * "step", the settings that a resumed run must share, optionally "untrained-hash", and "checksum":
 * the checksum_hash (base/files/checksum.h), in hex, of all bytes after the header, with the step
 * as its seed. In version 1 it was XXH3 of the step and then of each tensor's bytes, with the hash
 * before as the seed, which ranks cannot work out from their tiles.
 *
 * The version rises only when an older reader would misread a file. Every reader takes all the
 * versions before its own; tests/data holds a sample of each. */
#pragma once

#include "base/files/checksum.h"
#include "base/text.h"
#include "formats/setting.h"
#include "ir/tensor.h"

typedef struct {
    uint64_t untrained; /* A hash of the model's other weights, which must be the same too. */
    int64_t step;       /* How many have been taken. */
    Settings settings;
    NamedTensors tensors; /* Names and types, of f32 or f64. */
} Checkpoint;

/* All that comes before the tensors, which follow in their order with no gaps. `sum` is theirs, and
 * has no bearing on the length. */
Status checkpoint_header(Arena *a, const Checkpoint *c, Checksum sum, Text *out);

typedef struct {
    DataFile *file;
    int64_t start;    /* The end of the header. */
    int64_t *offsets; /* In the file, by tensor. */
    bool is_verified; /* Else the tensors must first pass checkpoint_verify. */
    const char *checksum;
} CheckpointFile;

/* Sets the step. Refuses a file that has other settings or tensors than `c`. */
Status checkpoint_open(Arena *a, const char *path, Checkpoint *c, CheckpointFile *out);

/* `sum` is that of the file's bytes from `start` on. */
Status checkpoint_verify(Arena *a, const Checkpoint *c, const CheckpointFile *f, Checksum sum);
