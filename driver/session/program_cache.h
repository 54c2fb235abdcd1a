/* The programs that a session keeps loaded: a lowering for each set of shapes that it has met
 * lately. Every rank loads and uses them in the same order, so an index means the same on all. */
#pragma once

#include "driver/model/model.h"
#include "driver/session/parts.h"
#include "launcher/run/executor.h"
#include "lowering/decoder/carried.h"

/* The one that has gone unused for longest is dropped when there are too many, when more than a few
 * take too many bytes on some rank, or to keep to the memory limit. A program's bytes are those of
 * its steps, and of the constants that depend on its shapes. */
enum { FEW_CACHED_PROGRAMS = 32, MAX_CACHED_PROGRAMS = 1024, MAX_CACHED_BYTES = 256 << 20 };

typedef struct {
    Compiled compiled; /* On other ranks than 0, only `lowered` is set. */
    Executor *executor;
    int n_slots;
    TileArguments tiles;
    NodeVec paged; /* Its attentions on pages. */
    /* On rank 0, if it is a carried decoder: the run that it was last found or compiled for. */
    const CarriedRun *carried_run;
    Tensor *arguments; /* Those of the lowered @main, then the tiles of resident outputs. */
    Tensor *results;   /* On rank 0, in the order of the lowered @main. */
    NamedTensors outputs;
    Tensor *random_key; /* On rank 0: that argument, if it has one. */
    uint64_t keys[MAX_RUN_SLOTS];
} LoadedProgram;

/* The pool leaves room for the constants of further programs, and on a host for other processes. */
#define POOL_SHARE_OF_LIMIT 0.98
#define POOL_SHARE_OF_HOST 0.5

typedef struct ProgramCache ProgramCache;

/* Not collective. Copies the model, which is NULL except on rank 0. It ends with `a`. */
ProgramCache *program_cache_new(Arena *a, const World *w, const Model *model,
                                const ExecutorOptions *options);

/* On rank 0: the calls that follow are about the part that is to run next. */
void program_cache_select_part(ProgramCache *cache, const Parts *parts);

/* After that: or else about this program, unless it is NULL. See Request. */
void program_cache_select_encoder(ProgramCache *cache, const Module *encoder);

/* On rank 0: the index of a program that suits the inputs, or -1. If the run `continues` all
 * state, that is rather a carried decoder. */
int program_cache_find(const ProgramCache *cache, const NamedTensors *inputs, bool continues);

/* On rank 0: lowers for the inputs. The first lowering fixes the split and the stages. If any state
 * is `growing`, it is a carried decoder, or else a notice says why not. */
Status program_cache_compile(ProgramCache *cache, const NamedTensors *inputs, StringVec growing);

/* On rank 0: whether that has just made a carried decoder. */
bool program_cache_made_decoder(const ProgramCache *cache);

/* Gives that notice, unless it has been given. */
void program_cache_explain_slow_growth(ProgramCache *cache, const char *reason);

/* On rank 0. */
const Model *program_cache_model(const ProgramCache *cache);

/* Collective, with no run under way. Loads what rank 0 has just compiled. Others are dropped if
 * the memory limit leaves no room for it. If it `overlaps`, it gets several run slots. */
Status program_cache_load(ProgramCache *cache, bool overlaps, int *index);

/* That every rank's pool has; 0 until a step program is loaded. */
int program_cache_pages(const ProgramCache *cache);

/* After compiling or loading has failed: whether for a host's memory or a file, not the inputs. */
bool program_cache_blames_host(const ProgramCache *cache);

/* Whether an index that another rank has sent is that of a loaded program. */
bool program_cache_has(const ProgramCache *cache, int index);

const LoadedProgram *program_cache_at(const ProgramCache *cache, int index);

/* Notes the use. On rank 0 it also sets the arguments, to the inputs that it was last found or
 * compiled for. */
LoadedProgram *program_cache_use(ProgramCache *cache, int index, const NamedTensors *inputs);

/* The one that was last used; NULL if it is gone. */
LoadedProgram *program_cache_latest(const ProgramCache *cache);

/* On rank 0, before each run. */
void loaded_set_random_key(LoadedProgram *l, int slot, uint64_t key);

/* On rank 0, after a run has set the results. */
const NamedTensors *loaded_outputs(LoadedProgram *l);
