/* A rank's memory: its weights, loaded once, and the space in which its runs work. */
#pragma once

#include "bind/program.h"

typedef struct {
    char **addresses; /* By buffer id. The inputs' are set for each run. */
    char *scratch;
    int64_t scratch_bytes; /* For each thread. */
} Memory;

/* Allocates it all, reads the rank's tiles, and runs the setup kernels. It is freed with `a`. */
Status memory_load(Arena *a, const RankProgram *program, int threads, Memory *out);

static inline char *memory_at(const Memory *m, Ref ref) {
    return ref.buffer ? m->addresses[ref.buffer->id] + ref.offset : NULL;
}

static inline void *memory_scratch(const Memory *m, int thread) {
    return m->scratch + thread * m->scratch_bytes;
}
