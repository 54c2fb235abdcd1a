/* Keeps a command going through the loss of hosts, as one job after another.
 *
 * When a job is lost, the hosts are asked which of them are left (roster.h), and the next job
 * starts on those. Its ranks learn from lifeline.h which job they are. This process stays on the
 * host of rank 0, which therefore cannot be lost. It must have no other thread. */
#pragma once

#include <poll.h>

#include "launcher/process/mpirun.h"

typedef struct Survival Survival;

typedef struct {
    Launch launch; /* On all the hosts. */
    int min_ranks;
    double peer_timeout;
    /* As a service's: any job is followed by another, and lost hosts are asked again. */
    bool is_endless;
} SurvivalOptions;

/* For a command that ends: starts jobs until one has finished, or none can. Returns as
 * mpirun_launch does, but with the ranks' error as its own. */
Status survival_run(Ctx *cx, const SurvivalOptions *options);

/* ---- For a caller that has more to do in between */

/* Takes over SIGINT, SIGTERM and SIGHUP. Call survival_close after a failure too. */
Status survival_open(Arena *a, const SurvivalOptions *options, Survival **out);

/* Gives the job so long to end by itself, and then ends it. Raises the signal that came, if any. */
void survival_close(Survival *s, int patience_ms);

typedef enum {
    SURVIVAL_GOES_ON,
    SURVIVAL_JOB_ENDED, /* The next is on its way. */
    SURVIVAL_STUCK,     /* Too few ranks are left, or the jobs fail. It keeps trying. */
    SURVIVAL_FINISHED,  /* Never if it is endless. */
} SurvivalEvent;

/* Does what is due, after a short wait for that or for one of the caller's two descriptors. With an
 * event, the context's message has its cause. Fails on a signal, or if it cannot go on. */
Status survival_step(Survival *s, const struct pollfd callers[2], SurvivalEvent *event);

typedef struct {
    int job, n_ranks; /* The last that has started, counted from 1. */
    bool can_grow;    /* If it ended now, the next would have more ranks. */
    Status status;    /* For a command that gives up at SURVIVAL_STUCK. */
} SurvivalState;

SurvivalState survival_state(const Survival *s);

/* As WORK_ADVANCED from the ranks. */
void survival_advance(Survival *s);

/* The job, which the caller is ending, counts as failed. */
void survival_reject(Survival *s, const char *cause);
