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

/* Whether the launch names hosts itself, in its host file or among mpirun's arguments. */
bool host_list_is_given(Arena *a, const Launch *launch);

/* Whether one of mpirun's arguments is among the `names`, which have no dashes, and spaces between
 * them. */
bool host_list_has_argument(Arena *a, const Launch *launch, const char *names);

/* Makes the text the launch's host file, for as long as `a` and this process last. */
Status host_list_use(Arena *a, const char *text, Launch *launch);

/* Lets a host file that is a pipe be read more than once. */
Status host_list_keep_pipe(Arena *a, Launch *launch);
