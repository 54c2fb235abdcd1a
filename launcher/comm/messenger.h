/* A run slot's messages during a run. One thread makes all these calls, and none of them blocks but
 * messenger_agree. A lone rank needs no MPI. */
#pragma once

#include "launcher/comm/world.h"
#include "launcher/run/memory.h"

typedef struct Messenger Messenger;

/* Collective. Makes the communicators. They are freed with `a`. */
Status messenger_open(Arena *a, const World *w, bool synchronous_sends, Messenger **out);

/* The datatypes and requests of one program's messages. */
typedef struct Messages Messages;

/* They are freed with `a`, which must be before the messenger is. */
Status messages_prepare(Arena *a, Messenger *m, const RankProgram *program, const Memory *memory,
                        Messages **out);

void messenger_begin_run(Messenger *m, Messages *messages);

/* What a rank says to a run that it has begun without knowing that the others want it too. */
typedef struct {
    bool declines;     /* It takes part as a rank that has failed does, and reads no input. */
    uint64_t checksum; /* Those of all ranks must add up to 0, modulo 2^64. */
} Vote;

/* Optional, right after the run has begun. */
void messenger_vote(Messenger *m, Vote vote);

/* Starts the messages of a STEP_SEND or STEP_RECV. A rank that knows of a failure sends empty ones,
 * except for decisions, and so their receivers know of it too. */
void messenger_start(Messenger *m, const Step *step);

/* Whether they are done. */
bool messenger_test(Messenger *m, const Step *step);

/* Whether any are under way, and need calls to MPI to move on. */
bool messenger_is_busy(const Messenger *m);

/* Whether this rank knows that the run has failed, or that some rank has declined it. */
bool messenger_knows_of_failure(const Messenger *m);

/* Lets messages move on, and returns the same. Ranks pass the news of a failure on to each other,
 * so one that waits must call this now and then. */
bool messenger_poll(Messenger *m);

/* Tells the others of this rank's own failure. */
void messenger_announce_failure(Messenger *m);

typedef enum { TRIP_GO, TRIP_STOP, TRIP_NOT_KNOWN_YET } TripAnswer;

/* Asked before each trip of a counted loop that communicates. Its ranks must all make the same
 * trips, and no condition tells them of a failure. So a rank that learns of one starts no trip
 * until all have said how many they have started, and then stops where the furthest did. */
TripAnswer messenger_start_trip(Messenger *m, int loop);

/* Whether MPI itself has failed, or the world is otherwise lost. Nothing will complete after that.
 */
bool messenger_is_broken(const Messenger *m);

/* This rank has taken its last step. */
void messenger_end_run(Messenger *m);

/* Whether all ranks have. */
bool messenger_run_has_ended(Messenger *m);

typedef struct {
    bool is_void; /* The votes were against it, so neither its results nor its failures count. */
    int culprit;  /* The rank whose failure is to be reported, or -1. */
} RunVerdict;

/* Collective, once the run has ended, but needs no message unless it has failed or been declined.
 * Of the ranks that announced a failure, the culprit is the one with the lowest `precedence`. */
RunVerdict messenger_agree(Messenger *m, int precedence);
