/* A sketch is the structure of some part of a graph, as a list of numbers or as their hash. So two
 * parts can be compared or merged. Sketches are
 * comparable between modules, but only within one process. */
#pragma once

#include "ir/ir.h"

/* The numbers that are yet to be hashed, after the hash of all before them. */
typedef struct {
    int n;
    uint64_t words[30];
} Hasher;

/* Start one as `Sketch s = {.arena = a}`, or with a zeroed `hash`. */
typedef struct {
    Arena *arena;
    Hasher *hash; /* If set, it takes the numbers, and `words` stays empty. */
    VEC(uint64_t) words;
} Sketch;

/* 128 bits, for all that a sketch with a `hash` has taken so far. */
void sketch_digest(const Sketch *s, uint64_t digest[2]);

void sketch_word(Sketch *s, uint64_t word);
void sketch_bytes(Sketch *s, const void *data, int64_t bytes);
void sketch_text(Sketch *s, const char *text);
void sketch_split(Sketch *s, Split split);
void sketch_type(Sketch *s, const Type *type);
void sketch_tensor(Sketch *s, const Tensor *tensor);

/* What a node does, without its operands, results and regions. */
void sketch_op(Sketch *s, const Node *n);
