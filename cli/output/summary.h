/* One line about each output, gathered from its rows as they come. */
#pragma once

#include "driver/statistics.h"

/* Start one as `Summary s = {arena}`. */
typedef struct {
    Arena *arena;
    VEC(struct OutputSummary *) outputs;
} Summary;

/* Each call after the first brings further rows of the same outputs. Without `statistics`, one
 * for each, they must have data. */
void summary_add(Summary *s, const NamedTensors *outputs, const Statistics *statistics);

void summary_print(const Summary *s);
