/* Starts this program again under mpirun, and sees the job through. */
#pragma once

#include "base/context.h"

/* In a rank's environment: it was left unbound so that it can choose its own cores. */
#define UNBOUND_MARK "MESHC_UNBOUND"
/* Likewise: the launcher and its daemons were started for this job alone. */
#define LAUNCHED_MARK "MESHC_LAUNCHED"
/* Likewise: the working directory, which the launcher has left for the rank to enter. */
#define FOLDER_MARK "MESHC_FOLDER"

typedef struct {
    int n_ranks;              /* 0: as many as mpirun sees fit. */
    int ranks_per_host;       /* 0: as mpirun sees fit. */
    const char *hostfile;     /* May be NULL. */
    const char *extra;        /* May be NULL. Words for mpirun, with a shell's quoting. */
    StringVec arguments;      /* For each rank, after the program's name. */
    const char *error_prefix; /* How a rank's error message starts. */
    void (*relay)(const char *text, size_t length); /* Takes the job's standard error. */
} Launch;

/* Returns the ranks' exit status. If one of them has said why, cx->message is empty, and mpirun's
 * own account is dropped. On SIGINT, SIGTERM, SIGHUP or SIGPIPE it ends the job, then raises the
 * signal. */
Status mpirun_launch(Ctx *cx, const Launch *launch);

/* Splits `extra` at blanks, minding quotes and backslashes. Nothing is expanded. */
Status mpirun_split_words(Arena *a, const char *text, StringVec *words);

/* Whether it is one of the rows of dashes between which mpirun sets its messages. */
bool mpirun_is_rule(const char *line);

/* The path of the program that is running. */
Status own_program(Arena *a, const char **out);
