/* One line about each output, gathered from its rows as they come. */
#pragma once

#include "ir/tensor.h"

/* Start one as `Summary s = {arena}`. */
typedef struct {
    Arena *arena;
    VEC(struct OutputSummary *) outputs;
} Summary;

/* Each call after the first brings further rows of the same outputs. */
void summary_add(Summary *s, const NamedTensors *outputs);

void summary_print(const Summary *s);
