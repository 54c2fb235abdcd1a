/* How an op turns one device's tiles into kernel jobs.
 *
 * `prepare` runs once, before memory is planned, so it sees shapes and strides but no addresses.
 * Take sizes from the operands, which are tiles; c->node has the whole tensors' types. It is not
 * called when every result's tile is empty, but an input's may be. */
#pragma once

#include "ir/ir.h"
#include "kernels/job.h"
#include "kernels/paged/pages.h"
#include "mesh/view.h"
#include "ops/registry.h"

/* A buffer that is yet to get an address. */
typedef struct Storage {
    int64_t bytes;
    bool constant;     /* The same in every run, and so computed once, at load. */
    void *owner;       /* For whoever runs the jobs. */
    const char *share; /* Set by call_pages, as is the next. */
    PageKind page_kind;
} Storage;

typedef struct {
    View view;
    Storage *storage;
    int64_t origin[MAX_RANK]; /* The index of the tile's first element in the whole tensor. */
} Operand;

typedef struct {
    const Operand *const *at; /* An entry may be NULL; the kernel then gets NULL. */
    int n;
} Operands;

#define OPERANDS(...)                                                                              \
    ((Operands){(const Operand *const[]){__VA_ARGS__},                                             \
                COUNT_OF(((const Operand *const[]){__VA_ARGS__}))})
#define NO_OPERANDS ((Operands){0})

typedef struct {
    Job job;
    Operands operands; /* Those that are read, then those that are written. */
    int n_read;
    const char *recipe; /* Set by call_derive. */
} CallJob;

struct Call {
    Ctx *cx;
    Arena *arena; /* For jobs' parameters. */
    const Target *target;
    const Node *node;
    /* Dense unless OpDef.strided allows otherwise; NULL if omitted. Never written to. */
    const Operand **in;
    /* Dense and uninitialised. Before adding jobs, `prepare` may give a result the strides of
     * another order of its axes. */
    Operand **out;
    /* Optional: where result 0 is wanted, with any strides. An op that can write there makes its
     * result an alias of it, and saves a copy. */
    const Operand *destination;
    VEC(CallJob) jobs;
    Arena *list_arena; /* Optional: holds `jobs` and their operands, until they are taken. */
};

/* NULL if omitted or past the end. */
static inline const Operand *call_input(const Call *c, int i) {
    return i < c->node->n_in ? c->in[i] : NULL;
}

/* Adds a job, which starts when the one before it has ended. Its work->data holds `read`, then
 * `written`, each pointing at the view's first element. */
void call_job(Call *c, Job job, Operands read, Operands written);

/* Dense, uninitialised, 64-byte aligned memory that the op's jobs share. */
Operand *call_temporary(Call *c, const Type *type);

/* `bytes` of every page of that kind in the rank's pool, which last from run to run. A job gets a
 * PageShare (kernels/paged/pages.h). All programs of a session that give one name get the same
 * bytes. */
const Operand *call_pages(Call *c, PageKind kind, const char *name, int64_t bytes);

/* Another view of the same buffer. Its offset counts from the buffer's start, as base's does. */
Operand *call_view(Call *c, const Operand *base, const View *view);

/* Makes result `index` such a view, so that nothing is computed or copied. */
void call_alias(Call *c, int index, const Operand *base, const View *view);

/* A temporary of `type` that `job` (operands: source, result) fills from `source`. If the source
 * is constant so is the result: it is made once, at load, and shared by all nodes that ask for
 * the same `recipe` of the same view. So the recipe must name all else that the job depends on.
 * This is how weights are packed. */
const Operand *call_derive(Call *c, const char *recipe, Job job, const Operand *source,
                           const Type *type);

/* The same from several sources, of which all but the first may be NULL. */
const Operand *call_derive_from(Call *c, const char *recipe, Job job, Operands sources,
                                const Type *type);

/* The operand itself if it is dense, else a dense copy. */
const Operand *call_dense(Call *c, const Operand *operand);

/* Adds a job that copies between two views of one type. */
void call_copy(Call *c, const Operand *from, const Operand *to);

/* For those who run ops: calls the node's `prepare`, once `in` and `out` are set. */
Status call_prepare(Call *c);
