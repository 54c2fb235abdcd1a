/* What one rank runs: linked steps, with every tile, peer, kernel and buffer resolved. */
#pragma once

#include "bind/bind.h"
#include "kernels/paged/pages.h"
#include "mesh/view.h"

typedef enum {
    BUFFER_WORK,     /* At `offset` in the rank's working memory, which buffers share over time. */
    BUFFER_INPUT,    /* The caller's input number `input`. */
    BUFFER_CONSTANT, /* Made at load. If `stored`, kept in the rank's store. */
    BUFFER_PAGES,    /* The PageShare that is named `share`, with `bytes` of each page. */
} BufferKind;

typedef struct Buffer {
    BufferKind kind;
    int id;
    int64_t bytes, offset;
    /* For work buffers that are concatenated in place: the buffer of the whole, in which this
     * points to itself. Until memory is planned, `offset` counts from its start. */
    const struct Buffer *whole;
    /* Of a work buffer that stands for another, so that nothing is copied between them. Once memory
     * is planned it has that one's id. */
    struct Buffer *same;
    bool swapped; /* A loop swaps its address with another's. */
    int input;
    const char *share;
    int64_t page_offset;
    /* A constant is the tile of `source` at `position`, or else is written by a setup kernel. */
    const Value *source;
    int position;
    bool stored; /* Runs use it. Otherwise it is freed after setup kernel `last_use`. */
    int last_use;
    int written_by; /* While binding: the id of the latest step that writes to it. */
} Buffer;

/* A place in a buffer. `buffer` is NULL for an omitted operand. */
typedef struct {
    Buffer *buffer;
    int64_t offset; /* In bytes. */
} Ref;

/* A hash that stands for some contents; see identity.h. */
typedef struct {
    uint64_t low, high;
} Key;

typedef struct {
    Job job;
    const Node *node;
    Ref *operands;
    int n_operands, n_read; /* Those that it reads come first. */
    Key key;                /* Of a setup kernel's job. */
    bool only_moves;        /* It copies all of one buffer to all of another. */
} Kernel;

typedef VEC(Kernel) KernelVec;

typedef struct {
    int peer; /* An MPI rank. */
    int64_t bytes;
    Ref start;
    const View *view; /* How the elements lie from `start` on. Its last stride is 1. */
} Message;

/* Two work buffers of one size that swap their addresses, and so their contents. */
typedef struct {
    Buffer *buffers[2];
} Swap;

/* A step first waits for `awaits`, then runs its kernels, and then does what its kind says. */
typedef enum {
    STEP_COMPUTE,
    STEP_SEND,   /* Starts its messages. */
    STEP_RECV,   /* Likewise. */
    STEP_WAIT,   /* Until the messages of `request` are done. */
    STEP_DECIDE, /* Copies `condition` to `decision`, or writes false if the run has failed. */
    STEP_IF,     /* Goes to children[0] if `condition` holds, else to children[1]. */
    STEP_WHILE,  /* Goes to children[0] if `condition` holds. */
    /* Ends a child of `owner`, and makes its `swaps`. In a loop whose `condition` held it goes
       back to children[0]. */
    STEP_YIELD,
    STEP_PARALLEL, /* Runs its children as strands, and waits for them all. */
    STEP_MANUAL,   /* Enters `region`, and goes to children[0]. */
    STEP_DEVICE,   /* Runs `device_op`. */
    STEP_LEAVE,    /* Ends the child of the STEP_MANUAL `owner`, once all devices are done. */
} StepKind;

typedef struct {
    int64_t trips;
    int loop;          /* Its number among the module's counted loops. */
    bool communicates; /* This rank's part of its body does. */
} LoopCount;

typedef struct ManualRegion ManualRegion;
typedef struct DeviceOp DeviceOp;

typedef struct Step Step;
typedef VEC(Step *) StepVec;

struct Step {
    StepKind kind;
    int id;
    Step *next; /* NULL ends the strand. */
    const Node *node;
    NodeVec parts; /* Of an `if` or `while`: one node for each of the rank's meshes in it. */
    StepVec children;
    Step *owner;

    StepVec awaits; /* Steps of other strands of the same STEP_PARALLEL. */
    bool awaited;
    const Step *section; /* The STEP_PARALLEL that it stands directly in, if any. */
    int strand;          /* Its strand there. In a STEP_PARALLEL, the id of its first strand. */

    KernelVec kernels;
    VEC(Swap) swaps;
    int first_inner_buffer; /* Of an `if` or `while`: those with lower ids are made outside it. */
    Ref condition, decision;
    int decided_at; /* The order of the `decide` that `condition` comes from. */
    /* Of a loop with a constant count, and of its yield: `condition` is then not read. */
    const LoopCount *count;

    int transfer, tag;
    int scope; /* Names the branch or loop body around it, alike on all ranks; 0 outside any. */
    VEC(Message) messages;
    bool has_own_part; /* The device is also at the transfer's other end. */
    Step *request;
    Step *own_send; /* Of the wait for a receive that has its own part. */

    ManualRegion *region; /* That it enters or stands in; see manual.h. */
    const DeviceOp *device_op;
    VEC(Ref) refs; /* What it uses besides its kernels' operands. */
};

typedef struct {
    Type type;
    Ref at; /* Dense. */
} Output;

/* The rank's tile of a weight that may change between runs. Both places are dense. */
typedef struct {
    const char *name;
    Ref value, gradient; /* The gradient, if the program keeps one, is valid after a run. */
} Variable;

/* The rank's tile of an input or output that is in a file (lowering/state/file_tiles.h). An input's
 * is filled before a run, and an output's is valid after it. */
typedef struct {
    const Node *node;
    Ref at; /* Dense. */
} FileBuffer;

struct RankProgram {
    int rank, device;
    Step *first;
    StepVec steps;       /* By id. */
    int n_counted_loops; /* Of all ranks. */
    int n_strands;       /* The first is the rank's own. */

    VEC(Buffer *) buffers; /* By id. */
    KernelVec setup;       /* Run once, at load. */
    VEC(Output) outputs;   /* On rank 0. */
    VEC(Variable *) variables;
    VEC(FileBuffer) file_buffers;
    VEC(const ManualRegion *) regions;
    int max_operands;
    int last_paged_order; /* Of the last op that uses the pool of pages. */

    /* In bytes: */
    int64_t work_bytes, stored_bytes;
    int64_t scratch_bytes; /* For each thread. */
    int64_t weight_bytes;  /* The rank's tiles of the constants, as they are read. */
    int64_t page_bytes;    /* Of one page of the pool: the most of the next. */
    int64_t page_kind_bytes[N_PAGE_KINDS];
    int64_t working_bytes; /* What a run needs beside the constants: work, scratch and inputs. */
    int64_t peak_bytes;    /* All that it holds at once, in loading or running. */
};

/* Reads a constant buffer's tile from its source. */
Status read_tile(const Buffer *buffer, void *to);
