/* Asks hosts through the launcher whether they can take part in a job, and what they have. The
 * ranks of such a launch run the hidden command "answer", which needs no MPI. */
#pragma once

#include "launcher/process/mpirun.h"

typedef struct {
    int rank, cores;
    int default_ranks; /* That its host takes. */
    char host[72];     /* The host's own name, which need not be the one that the launcher uses. */
    bool is_our_build;
} Answer;

typedef VEC(Answer) Answers;

/* The same launch, with ranks that only answer. */
Launch roll_call_launch(const Launch *launch);

/* For each of those ranks: its line on standard error. */
const char *roll_call_answer(Arena *a);

/* False for any other line. */
bool roll_call_read(const char *line, Answer *out);

/* Makes that launch, and gives the answers in the order of the ranks. Fails if the launcher does,
 * or takes longer than `seconds`. The caller must have no other thread. */
Status roll_call_all(Arena *a, const Launch *launch, double seconds, Answers *out);
