/* What the files of the program cache share. Others see only program_cache.h. */
#pragma once

#include "driver/model/serialise.h"
#include "driver/session/job_config.h"
#include "driver/session/program_cache.h"

/* A loop may be cut any number of times. Its later parts make room for each other, so that they do
 * not drive out the programs that hold the model's weights. */
enum { MAX_LASTING_PARTS = FEW_CACHED_PROGRAMS / 2 };

typedef struct {
    Ctx own;    /* So that a lowering can be freed by itself. */
    Arena kept; /* Holds what is still needed when `own` is freed after the passes. */
    bool is_loaded;
    int64_t last_used;
    int64_t step_bytes, constant_bytes; /* On this rank. The latter leaves out the weights. */
    const Rest *part;                   /* What it was lowered from; NULL for the model itself. */
    bool is_fleeting, cuts_at_slices, encodes;
    uint64_t files_key;        /* Of the inputs. */
    NamedTensors shape_values; /* Copies of the inputs that decided shapes. */
    /* If it is a carried decoder, with its next run: */
    PagedCarry *decoder;
    Arena *step;
    CarriedRun run;
    SerialisedModule serialised;
    LoadedProgram loaded;
} Entry;

struct ProgramCache {
    Arena *arena;
    const World *world;
    ExecutorOptions options;
    Model model;
    Module *lean_source; /* For the lowerings after the first. */
    /* For each part of the model, the split of its first lowering and its first stages. The last
     * stands for all the parts from there on. */
    Placement kept[MAX_LASTING_PARTS + 1];
    bool has_loaded[MAX_LASTING_PARTS + 1];
    Model encoder; /* Zero until one is selected. */
    bool encodes;
    Rest *part;
    int64_t n_parts_before;
    bool cuts_at_slices;
    struct {
        bool has_pages; /* Whether the model has a use for a pool of them. */
        /* Of the load under way: */
        bool is_fleeting;
        bool brings_weights; /* It is the first of its part. */
    } memory;                /* Known to every rank from the first load on. */
    RankMemory own_memory;   /* Likewise. */
    bool knows_own_memory;
    int n_pages;
    Workspace *workspace;
    int64_t clock;
    Entry *latest;
    bool told_of_growth, checked_tuning;
    /* One is always spare, so that a new lowering takes its weights over before an old one ends. */
    Entry *entries[MAX_CACHED_PROGRAMS + 1];
    /* Of their arguments' types, so that a search need not visit them all. */
    uint64_t keys[MAX_CACHED_PROGRAMS + 1];
    int n_entries, n_loaded;
    int64_t step_bytes, constant_bytes; /* Of those that are loaded. */

    /* Of the load under way: */
    Entry *fresh;
    const NamedTensors *inputs;
    StringVec growing;
    bool overlaps, blames_host;
};

/* ---- program_cache.c */

void cache_drop(ProgramCache *cache, Entry *entry);

/* Also sets the entry's `run`. */
bool entry_decoder_suits(const ProgramCache *cache, Entry *entry, const NamedTensors *inputs);

/* Runs `body` in the fresh entry's context, as if that were the caller's. The model's files and the
 * run slots report to the caller's context directly, so the ranks must agree on failures outside.
 */
Status cache_inside_fresh(ProgramCache *cache, Status (*body)(Ctx *, void *), bool collective);

/* Counts the fresh entry among the loaded, and makes another the fresh one. Returns its index. */
int cache_admit_fresh(ProgramCache *cache);

/* ---- cache_room.c */

/* This rank's memory limit; or its ceiling, for a program that needs more. */
int64_t cache_limit_for(const ProgramCache *cache, const RankProgram *program);

/* That of the fresh entry, less room for the steps of a few programs like it. */
int64_t cache_limit_beside_programs(const ProgramCache *cache);

int64_t entry_step_bytes(const Entry *entry);

/* Collective. Drops programs until the fresh one fits, and sets its number of slots: 0 if it does
 * not fit even alone. */
Status cache_make_room(Ctx *cx, ProgramCache *cache);
