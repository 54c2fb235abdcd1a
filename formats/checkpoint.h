/* A training checkpoint: a safetensors file, so that other tools can look inside.
 *
 * Its tensors are "value/NAME", and for AdamW "m/NAME" and "v/NAME", all whole, so that it suits
 * any number of ranks. Its metadata, all strings, are "meshc.checkpoint" (the format's version),
 * "step", the settings that a resumed run must share, optionally "untrained-hash", and "checksum":
 * XXH3 (64 bits, in hex) of the step and then the tensors' bytes, each hashed with the hash before
 * it as its seed.
 *
 * The version rises only when an older reader would misread a file. Every reader takes all the
 * versions before its own; tests/data holds a sample of each. */
#pragma once

#include "formats/setting.h"
#include "ir/tensor.h"

typedef struct {
    uint64_t untrained; /* A hash of the model's other weights, which must be the same too. */
    int64_t step;       /* How many have been taken. */
    Settings settings;
    NamedTensors tensors; /* Names and types, of f32 or f64. */
    /* Fetches a tensor for writing, or takes one that was read. */
    Status (*exchange)(void *user, int index, void *data);
    void *user;
} Checkpoint;

/* Whole or not at all. Both of these hold one tensor in memory at a time. */
Status checkpoint_write(Arena *a, const char *path, const Checkpoint *c);

/* Sets the step. Refuses a file that has other settings or tensors than `c`. */
Status checkpoint_read(Arena *a, const char *path, Checkpoint *c);
