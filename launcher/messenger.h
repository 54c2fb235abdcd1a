/* A rank's messages during a run. One thread makes all these calls, and none of them blocks but
 * messenger_agree. A lone rank needs no MPI. */
#pragma once

#include "launcher/memory.h"
#include "launcher/world.h"

typedef struct Messenger Messenger;

/* Collective. Makes the communicators. They are freed with `a`. */
Status messenger_open(Arena *a, const World *w, bool synchronous_sends, Messenger **out);

/* Makes the datatypes and requests of a program's messages. */
Status messenger_prepare(Messenger *m, const RankProgram *program, const Memory *memory);

/* Starts the messages of a STEP_SEND or STEP_RECV. */
void messenger_start(Messenger *m, const Step *step);

/* Whether they are done. */
bool messenger_test(Messenger *m, const Step *step);

/* Whether any are under way, and need calls to MPI to move on. */
bool messenger_is_busy(const Messenger *m);

/* Lets messages move on. Returns whether another rank has said that the run has failed. */
bool messenger_poll(Messenger *m);

/* Says so to all the others, at most once a run. */
void messenger_announce_failure(Messenger *m);

/* Whether MPI itself has failed; cx->message then says how. Nothing will complete after that. */
bool messenger_is_broken(const Messenger *m);

/* Collective; ends a run. Sets `culprit` to the rank whose failure is to be reported, or to -1.
 * Of the ranks that announced one, that is the one with the lowest `precedence`. */
void messenger_agree(Messenger *m, int precedence, int *culprit);
