/* What Open MPI would go by, from its variables and its parameter files together. A variable that
 * meshc sets would override those files, so meshc looks here first. With another MPI all is empty.
 *
 * These calls fork, so they must come before MPI and any thread have started. */
#pragma once

#include "base/context.h"

extern const bool is_open_mpi; /* Whether meshc was built with that MPI. */
/* Wherever that stands in the list of hosts. Other launchers keep to the list's order. */
extern const bool mpirun_fills_own_host_first;

/* A string is empty if nothing sets it. */
typedef struct {
    const char *env_list, *env_list_delimiter; /* The variables that ranks get. */
    const char *pml, *mtl, *btl;               /* Selections of components: "a,b" or "^a,b". */
    bool chooses_binding, forbids_oversubscribing;
} MpiSettings;

MpiSettings mpi_settings(Arena *a);

bool selection_allows(const char *selection, const char *component);

/* Whether it lists the components to use, rather than those to leave out. */
static inline bool selection_is_list(const char *selection) {
    return *selection && *selection != '^';
}

/* Whether Open MPI has UCX, and that was built without threads. Takes a fraction of a second. */
bool ucx_lacks_threads(Arena *a);
