/* How commands start: with the model at hand, alone or as one rank of a job. */
#pragma once

#include "cli/options.h"
#include "driver/session/session.h"
#include "launcher/process/startup.h"
#include "launcher/process/survival.h"

/* For a command that runs nothing. Gives the model and whatever inputs were named; dimensions
 * that stay unbound get a size, with a notice. */
Status start_alone(Ctx *cx, const Args *args, Model *model, NamedTensors *inputs);

/* The same, but large inputs stay in their files, and the model is then lowered as for `run`. So it
 * is if rank 0 would give much of its stated memory limit to whole inputs and outputs. */
Status start_alone_tiled(Ctx *cx, const Args *args, Model *model, NamedTensors *inputs);

typedef struct {
    const Args *args;
    World world;
    Share share;
    ExecutorOptions options;
    MeshConfig *found;     /* On rank 0: where the ranks run, and on how many threads. */
    Model model;           /* On rank 0. */
    EncoderModel *encoder; /* On rank 0, if the arguments name one. The inputs are then its own. */
    NamedTensors inputs;   /* On rank 0. */
    Session *session;
    void *user; /* Of the JobSteps. */
} Rank;

typedef struct {
    /* Optional, on rank 0 before the session is made. It may change the model and its inputs. */
    Status (*adapt)(Ctx *, Rank *);
    /* Optional, and collective: after that, and still before the session. */
    Status (*prepare)(Ctx *, Rank *);
    /* One of these two. `lead` is for rank 0, while the others follow; see Leader for `overlaps`.
     * `on_every_rank` leads sessions itself, and the ranks must leave it with one status. */
    Status (*lead)(Ctx *, Rank *), (*on_every_rank)(Ctx *, Rank *);
    /* With --min-ranks, in place of survival_run: in the process that starts the jobs. */
    Status (*survive)(Ctx *, const Args *, const SurvivalOptions *);
    bool loads; /* The model is first loaded for the inputs, so none may be missing. */
    bool overlaps;
    bool without_model; /* There is then no session either, and only `on_every_rank`. */
    void *user;
} JobSteps;

/* Takes the steps, starting mpirun if that takes more ranks than there are. */
Status start_job(Ctx *cx, const Args *args, JobSteps steps);

/* On rank 0. Writes the record to the file that --trace names, if it names one. */
Status write_trace_if_asked(Ctx *cx, const Rank *rank, const Record *record);
