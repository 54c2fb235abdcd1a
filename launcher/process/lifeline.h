/* What passes between a job and the process that starts another if it is lost (survival.h).
 *
 * A variable tells the ranks which job they are. Rank 0 keeps a local socket open to that process.
 * If the socket closes before rank 0 has sent a status, the job has been lost. */
#pragma once

#include "base/context.h"

typedef struct {
    const char *socket; /* Its name. NULL in a job that is not watched in this way. */
    int number;         /* Of the job, from 1. */
    bool has_begun;     /* An earlier job has said WORK_BEGUN. */
    int n_all_ranks;    /* On all the hosts, lost ones included. */
    IntVec ranks;       /* For each rank, its number among those. */
} JobFacts;

/* One byte each. A byte below these is the Status on which the ranks have agreed to end. */
typedef enum {
    RANKS_HAVE_MET = 'm', /* From now on they notice a silent one themselves. */
    WORK_BEGUN = 'b',     /* The job has left something that the next one is to resume. */
    WORK_ADVANCED = 'a',  /* If it is lost now, it has not been in vain. */
} JobNews;

/* ---- For the watching process. Both give a NAME=VALUE for a launch. */

const char *lifeline_variable(Arena *a, const JobFacts *facts);

/* For a roll call, which then kills what the jobs up to that number have left on its hosts. */
const char *lifeline_ended_variable(Arena *a, const char *socket, int number);

/* ---- For ranks. These do nothing in a job that is not watched. */

JobFacts lifeline_facts(Arena *a);

/* On rank 0, before MPI starts. The next two need it. */
void lifeline_connect(Arena *a);
void lifeline_tell(JobNews news);
void lifeline_conclude(Status status);

/* For a rank of a roll call. */
void lifeline_kill_leftovers(Arena *a);
