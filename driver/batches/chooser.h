/* What the files behind batching_choose share. Others see only batching.h. */
#pragma once

#include "driver/batches/batching.h"
#include "lowering/shard/row_function.h"

/* What the model says of an input's axis 0. A later kind is the surer sign of rows. */
typedef enum { AXIS_NONE, AXIS_FILLED, AXIS_FREE, AXIS_NAMED_BATCH, AXIS_MISMATCHED } AxisKind;

typedef struct {
    const Value *arg;
    StoredTensor stored;
    AxisKind kind;
    int64_t declared; /* A size, a symbol or DIM_UNKNOWN. */
    bool cut;
    bool doubtful; /* Cut only because it has as many rows as the leading input. */
} Input;

typedef struct {
    Ctx *cx;
    const Model *model;
    VEC(Input) inputs;
    const Input *leader;
    NamedTensors state; /* The types that the carried inputs start with. */
    Batching *out;
} Chooser;

static inline DType input_dtype(const Value *arg, const StoredTensor *input) {
    return arg->type.dtype != DTYPE_UNKNOWN ? arg->type.dtype : input->type.dtype;
}

/* ---- batching_probe.c */

/* The model with the shapes of one batch, or of all the rows. */
typedef struct {
    int64_t rows;
    NamedTensors outputs;
    RowFunction function; /* Empty if state is carried. */
    InputUse *uses;       /* By input. */
} Probe;

/* How a probe treats the inputs that are cut only because they have as many rows as the data. */
typedef enum { DOUBTFUL_CUT, DOUBTFUL_WHOLE, DOUBTFUL_AS_USED } Doubtful;

/* Sets `c->state`, as the session will. */
Status probe_state(Chooser *c);

Status probe_rows(const Chooser *c, int64_t rows, Doubtful doubtful, Probe *out);

/* Whether the ops take so many rows, whatever size the model or --dim gives the inputs' axis 0. */
bool probe_unfixed(const Chooser *c, int64_t rows, Doubtful doubtful, Probe *out);

/* The first output that is not that of `full` with other rows; -1 if there is none. */
int first_unlike_output(const Probe *full, const Probe *other);

static inline bool is_independent(const Probe *p) { return !p->function.dependence.cause; }

/* ---- batching_check.c */

/* Sets the batching's `outputs` and `padded`, or refuses the model. */
Status check_batch_outputs(const Chooser *c, const BatchRequest *request);
