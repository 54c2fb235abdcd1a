/* Whether requests may run as one batch, and how they are joined and parted. */
#pragma once

#include "driver/model/model.h"

enum { MAX_MERGED_ROWS = 32 };

typedef struct Merger Merger;

/* Borrows the model. */
Merger *merger_new(Arena *a, const Model *model);

/* The length of axis 0, if all the inputs have one; else 0. */
int64_t request_rows(const NamedTensors *inputs);

/* Whether two requests with rows differ in nothing but their number and their values. */
bool requests_are_alike(const NamedTensors *x, const NamedTensors *y);

/* The most rows that a batch with this request should have; 0 if its rows are not independent. */
int64_t merger_most_rows(Merger *m, const NamedTensors *inputs);

/* Whether a batch of so many rows gives each row of the request the answer that it has alone. */
bool merger_keeps_answer(Merger *m, const NamedTensors *inputs, int64_t rows);

/* Copies requests that are alike into one. False if memory runs out. */
bool merge_requests(Arena *a, const NamedTensors *requests, int n, NamedTensors *out);

/* Refers to some rows of each tensor. */
NamedTensors take_rows(Arena *a, const NamedTensors *tensors, int64_t first, int64_t rows);
