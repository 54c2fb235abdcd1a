/* A session of meshc.h, as opening it and running it both know it. */
#pragma once

#include "api/repeat.h"
#include "api/results.h"
#include "api/settings.h"
#include "api/tiles.h"
#include "base/notices.h"
#include "launcher/comm/guest.h"

struct meshc_session {
    Ctx cx;
    World world;
    FinalizeHook finalize_hook; /* Has a call if MPI_Finalize must end the session. */
    Notices *notices;
    Settings settings;
    Model model; /* On rank 0. */
    Signature signature;
    PublicPorts inputs, outputs;

    struct WorkerPool
        *pool; /* If the ranks are other processes. All that follows is then unused. */

    Arena *running; /* All that must end before the world does. */
    Session *session;
    bool has_ended; /* Nothing collective can follow. */
    Repeat repeat;

    Arena *per_call;
    Results latest, spare; /* A run fills the spare ones, since it may read the latest. */
    bool has_results;      /* The latest run has succeeded. */
};

static inline void swap_results(meshc_session *s) {
    const Results older = s->latest;
    s->latest = s->spare;
    s->spare = older;
}

/* Sets `inputs` and `outputs`. */
void publish_signature(meshc_session *s);

/* The collective calls on an open session. Where ranks differ, the first in this order prevails. */
typedef enum {
    CALL_CLOSE,
    CALL_RESET,
    CALL_RUN_REFUSED,     /* The rank cannot take its inputs. */
    CALL_RUN_WITH_COPIES, /* It gives values that another rank gives too. */
    CALL_RUN,
} CallKind;

/* Collective. Ranks in different calls would wait for each other for ever, so each call begins with
 * repeat_run, and unless that has settled it, with this vote. Fails unless all ranks run, or all
 * reset. */
Status vote_on_call(meshc_session *s, CallKind own, CallKind *first);

/* Runs `body`, which is collective and must begin so. */
meshc_status call_together(meshc_session *s, Status (*body)(Ctx *, void *), void *argument);
