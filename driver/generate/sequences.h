/* The sequences that wait or run, and what becomes of each as its tokens are chosen. */
#pragma once

#include "driver/generate/page_table.h"
#include "driver/generate/prompt.h"
#include "driver/session/session.h"
#include "kernels/sampling.h"

typedef enum { NOT_FINISHED, FINISHED_BY_END_TOKEN, FINISHED_BY_LENGTH } Finish;

/* A sequence's new token, or its failure. Either a failure or a finish is its last. */
typedef struct {
    void *tag;
    Status status;        /* After a failure, the context has the message. */
    const Choice *choice; /* NULL after a failure. */
    Finish finish;
    int n_generated;   /* With this token. */
    int n_cached;      /* The prompt's tokens that did not have to be computed. */
    double prompt_ms;  /* From its arrival to its first token, without any loading. */
    double loading_ms; /* All that lowering and loading have taken so far. */
} TokenEvent;

/* A failure ends all generating. */
typedef struct {
    Status (*on_token)(Ctx *cx, const TokenEvent *event, void *user);
    void *user;
} TokenListener;

// clang-format off
#define EACH_COUNTER(X) \
    X(pages) X(pages_in_use) X(pages_cached) X(running) X(waiting) \
    X(steps) X(computed_tokens) X(cached_tokens) X(generated_tokens) \
    X(drafted_tokens) X(accepted_tokens) X(preemptions) X(loading_ms) X(is_warm)
// clang-format on

typedef struct {
#define DECLARE_COUNTER(name) int64_t name;
    EACH_COUNTER(DECLARE_COUNTER)
#undef DECLARE_COUNTER
} GeneratorCounters;

enum { MAX_GUESSES = 7 };

/* What an encoder is to run on for one sequence. */
typedef struct {
    NamedTensors inputs;
    int length;  /* Of its output; 0 if the model has no encoder. */
    Tensor mask; /* Of those rows; it has no data if the decoder sees them all. */
} Encoding;

typedef struct Sequence {
    Arena *arena;
    void *tag;
    Prompt prompt;
    IntVec tokens; /* The prompt's, then the new ones. */
    uint64_t key;  /* Of its random numbers. */
    double arrival_ms, prompt_ms;
    int n_cached;

    Encoding encoding;
    PageChain encoded;
    bool awaits_encoder; /* It runs, but nothing is written to that chain yet. */

    PageChain chain;
    int n_computed; /* Its first tokens, which the ranks have seen or are about to. */
    int n_drafted;  /* The same for a draft model. */
    int steps_in_flight;
    bool is_over;

    /* What a draft expects after `tokens`, and how many such it is asked for. */
    int guesses[MAX_GUESSES];
    int n_guesses, guesses_wanted;
} Sequence;

typedef VEC(Sequence *) SequenceVec;

typedef struct {
    Arena *arena;
    const Session *session, *draft_session; /* Whose loading a prompt's time leaves out. */
    TokenListener listener;
    LanguageModel language;

    PageTable *pages;             /* NULL for a model whose cache is carried. */
    SequenceVec running, waiting; /* Each in the order of arrival. */
    SequenceVec unused;
    GeneratorCounters counters; /* Only the totals. */
} Sequences;

static inline int sequence_token(const Sequence *s, int position) {
    return position < s->tokens.n ? s->tokens.at[position] : s->guesses[position - s->tokens.n];
}

static inline int tokens_left(const Sequence *s) {
    return (int)s->prompt.max_tokens - (s->tokens.n - s->prompt.ids.n);
}

double sequences_loading_ms(const Sequences *all);

/* It waits. The prompt is copied. */
Sequence *sequence_add(Sequences *all, const Prompt *p, void *tag);

/* Gives up its pages. */
void sequence_release(Sequences *all, Sequence *s);

/* Lets the first one that waits run. */
Sequence *sequence_admit(Sequences *all);

/* The last one that runs gives up its pages, and is the first to wait. It has no step in flight. */
void sequence_preempt(Sequences *all);

/* These tell the listener, and may end the sequence. */
Status sequence_append(Sequences *all, Sequence *s, const Choice *choice);
Status sequence_fail(Sequences *all, Sequence *s, Status status);

/* Frees its pages. The rest lasts until no step refers to it. */
void sequence_end(Sequences *all, Sequence *s);

/* For each step that refers to it, once that has been dealt with. */
void sequence_leave_step(Sequences *all, Sequence *s);
