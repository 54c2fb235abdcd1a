/* The state that a session carries from run to run: one distributed tensor for each CarryPair. A
 * cache lies in pages instead while the runs are those of a carried decoder.
 * Every rank makes the same calls in the same order. */
#pragma once

#include "driver/session/program_cache.h"

typedef struct State State;

/* Collective. Rank 0 gives the pairs. The state ends with `a`. */
Status state_open(Arena *a, const World *w, CarryPairs pairs, State **out);

/* Of the pair with that index; NULL before a run has given it. */
const Type *state_type(const State *s, int index);

/* The length that some axis grew to in the last run; 0 if none did. */
int64_t state_grown_to(const State *s);

bool state_has_grown(const State *s, int index);

/* On rank 0, before a run of a carried decoder: whether the ranks' pages lack any of its chains or
 * hidden slots. */
bool state_needs_links(const State *s, const CarriedRun *run);

/* How one tensor enters a run. */
typedef struct {
    enum { START_AS_KEPT, START_AS_ZEROS, START_AS_GIVEN } kind;
    bool must_change; /* No value was given, so the run has to add to it or replace it. */
    Type type;        /* Zero if the model's initializer stands in for it. */
    const void *data; /* If given, on rank 0. */
} StateStart;

typedef struct {
    bool restarts, relinks;
    /* On rank 0: */
    const StateStart *starts; /* One for each pair, if it restarts. */
    const CarriedRun *paged;  /* If the program is a carried decoder. */
} StateRun;

/* Collective. Lays the state out for a run of the program, and points its arguments at it. A tensor
 * is copied only if the program wants it to lie otherwise than it does. */
Status state_arrange(State *s, LoadedProgram *program, StateRun run);

/* Whether that would need no message and no memory, for a run that restarts nothing. All ranks get
 * the same answer. */
bool state_is_steady(State *s, const LoadedProgram *program);

/* Call this once that run has succeeded. Until then, the state is what it was before the run. */
void state_advance(State *s);

void state_forget(State *s);

/* Collective. Rank 0 gets the whole tensors, in `a`, under the names of the outputs. */
Status state_gather(State *s, Arena *a, NamedTensors *out);
