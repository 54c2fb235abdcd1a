/* What the files that give steps their kernels share. */
#pragma once

#include "bind/steps.h"
#include "ops/call.h"

typedef struct Pieces Pieces;

typedef struct {
    Arena *arena;
    Arena *lists; /* Of calls' jobs. Emptied after each step. */
    const Target *target;
    RankProgram *program;
    const Operand **operands; /* By value id. A send's result holds what it sends. */
    const ModuleIndex *index;
    Map derived;        /* A recipe and its source to the Buffer that they gave. */
    Map variables;      /* By name. */
    Pieces **pieces;    /* By value id: in place of the operand, for a tile in pieces. */
    bool *needs_tile;   /* By value id; see may_stay_in_pieces. */
    int latest_control; /* The id of the latest branch, loop or region that has been bound. */
} KernelBinder;

Call call_for(const KernelBinder *b, const Node *n);
Ref ref_to(KernelBinder *b, const Operand *operand);

/* The device's tile of `v`. A value of a manual region is its own tile. */
Tile tile_of(const KernelBinder *b, const Value *v);

/* A new buffer for that tile. */
Operand *new_tile(KernelBinder *b, Call *c, const Value *v);

/* The work buffer that a dense tile fills, unless it is joined with others; or NULL. */
Buffer *filled_buffer(const Operand *tile);

/* Moves a call's jobs to the step, or to the setup if `at_load`. */
void take_jobs(KernelBinder *b, const Call *c, Step *step, bool at_load);

/* The steps from `first` on, which are child number `region` of their owner. */
Status bind_region(KernelBinder *b, Step *first, int region);

void bind_transfer_end(KernelBinder *b, Step *step);
void bind_own_part(KernelBinder *b, Step *wait);

void bind_control(KernelBinder *b, Step *step);
void bind_yield(KernelBinder *b, Step *yield, int region);
void bind_decide(KernelBinder *b, Step *step);

Status bind_manual(KernelBinder *b, Step *step);
void bind_device_op(KernelBinder *b, Step *step);
