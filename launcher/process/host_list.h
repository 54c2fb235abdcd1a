/* The hosts that the user has named for a launch, as Open MPI and MPICH spell them. */
#pragma once

#include "launcher/process/mpirun.h"

typedef struct {
    const char *name;     /* By which the launcher reaches it. */
    const char *settings; /* The rest of its line in a host file, such as " port=2222". */
    int slots;            /* 0: one for each core. */
} ListedHost;

typedef VEC(ListedHost) HostList;

/* Reads the hosts among mpirun's arguments, else the host file, else the launcher's default one.
 * The list is empty if there is none of these, or if a scheduler has the say. `rest` gets the
 * launch without what names hosts. */
Status host_list_read(Arena *a, const Launch *launch, HostList *out, Launch *rest);

/* The first of mpirun's arguments that says which rank goes to which host; NULL if none does. */
const char *host_list_mapping_argument(Arena *a, const Launch *launch);

/* The host's line in a host file, with so many slots. */
const char *host_list_line(Arena *a, const ListedHost *host, int slots);
