/* What a job finds of its hosts becomes part of its mesh configuration. So the compiler reads only
 * its request, and the same configuration gives the same split on any machine.
 *
 * A job takes the first three steps in their order, once its ranks have their shares. */
#pragma once

#include "driver/model/model.h"
#include "launcher/process/share.h"

/* Collective. Gives rank 0 a configuration with each rank's host, domain, threads and memory. */
Status job_find(Arena *a, const World *w, const Share *share, MeshConfig **found);

/* On rank 0. Adds to the model's request what that leaves open, but keeps a plan's hosts as they
 * were compiled. Threads that the mesh file states replace those in `found`. */
Status job_configure(Arena *a, MeshConfig *found, const Share *share, Model *model);

/* Collective. Gives each rank its threads in rank 0's `found`, and the memory limit that rank 0's
 * request, if there is one, states for it. Sets anew whether the world is oversubscribed. */
Status job_settle(Arena *a, World *w, const MeshConfig *found, const LowerOptions *request,
                  Share *share);

/* Writes the configuration of a model that has been configured. */
Status job_save_config(Arena *a, const MeshConfig *config, const char *path);

/* In bytes; INT64_MAX for none. */
typedef struct {
    int64_t limit;
    int64_t ceiling; /* What a program that cannot keep to the limit may take. */
    bool is_stated;  /* By the user. The two are then equal. */
} RankMemory;

/* Collective. This rank's, under rank 0's request. */
Status job_deal_memory(Arena *a, const World *w, const LowerOptions *request, RankMemory *own);
