/* Appends sampling (kernels/sampling.h) to a program, and makes the inputs that steer it. */
#pragma once

#include "driver/generate/sequences.h"

/* The sizes in a program that depend on what sequences ask for. They only grow, in a few large
 * steps, so that lowering comes to an end. Zero is enough for greedy tokens. */
typedef struct {
    int candidates, alternatives, adjustments_per_row;
} SamplingRoom;

void sampling_room_grow(SamplingRoom *room, const Prompt *p);

/* Replaces result `index` of @main, which is logits, by the Choice for each of its rows. */
void append_sampling(Module *source, int index);

/* Asks for the token at that position, from those before it. */
typedef struct {
    const Sequence *sequence;
    int position;
} Question;

typedef VEC(Question) Questions;

/* Adds the inputs, in `a`, for `n_rows` rows, of which the first answer the questions. */
void add_sampling_inputs(Arena *a, SamplingRoom *room, Questions questions, int n_rows,
                         NamedTensors *inputs);

const Choice *choice_at(const NamedTensors *outputs, int row);

/* Of a lowered program that has sampling. */
int64_t vocabulary_size(const Module *lowered);
