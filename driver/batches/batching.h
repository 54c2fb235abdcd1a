/* How a data set is cut into batches: decided from shapes alone, before anything runs. */
#pragma once

#include "driver/file_inputs.h"

typedef struct {
    InputSources inputs;
    RowRange rows;
    int64_t batch_size; /* 0 asks for one batch, or for what a fixed axis takes. */
    bool per_batch;     /* Each batch runs by itself, even if that changes the answer. */
} BatchRequest;

typedef struct {
    StoredTensor stored;
    DType dtype;        /* In which the model gets it. */
    DataFile *stand_in; /* If the ranks read their own tiles of it. */
} CutInput;

typedef struct {
    VEC(CutInput) cut;    /* The inputs whose axis 0 counts the rows, in the model's order. */
    NamedTensors whole;   /* The others, which every batch gets. In memory. */
    int64_t first, rows;  /* Those that are taken. */
    int64_t size;         /* Of a full batch. */
    bool padded;          /* A short batch is filled up with its last row. */
    NamedTensors outputs; /* The types of a full batch's. Axis 0 counts their rows. */
    CarryPairs carried;   /* From each batch to the next. None of the above has them. */
    NamedTensors starts;  /* The carried inputs that were given, for the first batch. */
    bool is_tiled;        /* The ranks read and write their own tiles of what is large. */
    FileInputs files;     /* The inputs that they read. */
} Batching;

/* Refuses a model whose outputs have no rows, and one whose answer the batches or their padding
 * could change unasked. The files stay open in `cx`. */
Status batching_choose(Ctx *cx, const Model *m, const BatchRequest *request, Batching *out);

/* Whether a batch of any input or output is large enough for tiles. */
bool batching_is_large(const Batching *b);

/* Sets `is_tiled`, and gives the model a request to match. */
Status batching_use_tiles(Arena *a, Batching *b, Model *m);

static inline int64_t batch_count(const Batching *b) { return ceil_div(b->rows, b->size); }

/* Padding is not counted. */
static inline int64_t rows_before_batch(const Batching *b, int64_t index) {
    return min_i64(index * b->size, b->rows);
}

static inline int64_t rows_of_batch(const Batching *b, int64_t index) {
    return rows_before_batch(b, index + 1) - rows_before_batch(b, index);
}

/* Counted as in the files. */
static inline RowRange batch_range(const Batching *b, int64_t index) {
    return (RowRange){.given = true,
                      .first = b->first + rows_before_batch(b, index),
                      .end = b->first + rows_before_batch(b, index + 1)};
}

/* "rows 64 to 95", counted as in the files. */
const char *batch_rows_text(Arena *a, const Batching *b, int64_t index);

static inline Type with_rows(Type type, int64_t rows) {
    type.dims[0] = rows;
    return type;
}

/* The type in which the model gets so many rows of an input. */
static inline Type batch_input_type(const CutInput *input, int64_t rows) {
    Type type = with_rows(input->stored.type, rows);
    type.dtype = input->dtype;
    return type;
}
