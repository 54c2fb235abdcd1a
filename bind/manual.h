/* A manual region, bound. Nothing here depends on which device runs it, so the checker binds it
 * once for all of them. */
#pragma once

#include "bind/program.h"

/* An index that is known only at run time. */
typedef struct {
    Ref value;
    int axis;       /* Of the base. */
    int64_t limit;  /* The largest that is in range. */
    int64_t stride; /* In bytes. */
} Index;

/* A part of a buffer, tile or array of semaphores. */
typedef struct {
    const Value *base; /* NULL if there is no such operand. */
    Ref start;         /* Of the base, which is dense. */
    View view;         /* Starts at the part's first element, and has the base's last axes. */
    VEC(Index) indices;
} Place;

typedef enum {
    DEVICE_NUMBER, /* result = its coordinate along dims[0], or its id if that is negative. */
    DEVICE_LOAD,   /* Reads `from`; the step's kernel does that. */
    DEVICE_STORE,  /* Writes `to`, likewise. */
    DEVICE_DMA,    /* from -> to; adds the bytes to the target's `semaphore`, and to `sent`. */
    DEVICE_SIGNAL,
    DEVICE_WAIT,
    DEVICE_READ,
} DeviceOpKind;

struct DeviceOp {
    DeviceOpKind kind;
    int index; /* In its region. */
    Place from, to, semaphore, sent;
    Ref amount; /* Without a buffer, the amount is `fixed_amount`. */
    int64_t fixed_amount;
    /* None for the device itself; else coordinates along `dims`, or if dims[0] < 0 a logical id. */
    Ref target[MAX_MESH_DIMS];
    int n_targets, dims[MAX_MESH_DIMS];
    Ref result;
    Job copy; /* For a DMA that stays on the device. Operands: from, to. */
};

struct ManualRegion {
    const Node *node;
    const Mesh *mesh;
    int index;    /* Among the rank's regions. */
    int position; /* The rank's, in the mesh. */
    int *ranks;   /* By position. */
    bool communicates, needs_barrier;
    VEC(const DeviceOp *) ops;
    VEC(Place) semaphores; /* Each array, whole. */
};

/* An op's operands, as they are on one device at one time. */
typedef struct {
    int64_t from, to, semaphore, sent; /* Bytes from each place's start. */
    int64_t amount;
    int target; /* A position in the mesh. */
    int64_t number;
} DeviceOperands;

/* Reads them from `addresses`, by buffer id. If one is out of range, says so in `error`, which has
 * JOB_ERROR_BYTES, and returns false. */
bool device_operands(const ManualRegion *region, const DeviceOp *op, int position,
                     char *const *addresses, DeviceOperands *out, char *error);

/* Adds an index's bytes to `offset`, likewise. */
bool apply_index(const Index *index, int64_t value, int64_t *offset, char *error);

/* "%sems[3]", for the semaphore that many bytes into `base`. `text` has JOB_ERROR_BYTES / 2. */
void semaphore_name(const Value *base, int64_t offset, char *text);

/* Binds one region on its own. `first` of the result is its STEP_MANUAL. Plans no memory. */
Status bind_manual_alone(Arena *a, const Module *lowered, const Node *per_device,
                         RankProgram **out);

/* Hears of each DMA that the check plays, once, with the devices at its ends. */
typedef struct {
    void (*visit)(void *user, const Node *dma, int from, int to, int64_t bytes);
    void *user;
} DmaVisitor;

/* Buffers that need no clearing, by their number among those of the region. */
typedef VEC(int64_t) Overwritten;

typedef struct {
    const char *doubt; /* If the outcome depends on data, a sentence that says where; else NULL. */
    Overwritten overwritten; /* Empty in that case. */
} ManualFindings;

/* Refuses a wait that can never be met, a semaphore left non-zero, and a race. `dmas` is optional.
 */
Status check_manual(Ctx *cx, const Module *lowered, const Node *per_device, const DmaVisitor *dmas,
                    ManualFindings *out);
