/* One lowering for all the runs of a decoder whose carried caches are longer each time.
 *
 * Its attention is on pages, for one batch size and number of new tokens. Unlike a canonical
 * decoder it keeps its other inputs, outputs and state, its ops may mix the tokens of a run, and
 * its mask may hide padding. */
#pragma once

#include "kernels/paged/pages.h"
#include "lowering/pipeline.h"

typedef struct PagedCarry PagedCarry;

/* `l` has not begun, and its inputs have the state's present types; `growing` names those that
 * grew in the last run. Gives `l` a new module, lowered until STAGE_DISTRIBUTION, in which each
 * paged_attention says which two of them it `carries`. `out` is in `a`. Refuses, with the reason, a
 * program that does anything with them but causal attention. */
Status paged_carry_new(Arena *a, Lowering *l, StringVec growing, PagedCarry **out);

/* Row b of the batch has the pages b, b + batch, b + 2 batch and so on. */
static inline int64_t carried_page(int64_t batch, int64_t row, int64_t position) {
    return position / PAGE_TOKENS * batch + row;
}

typedef struct {
    NamedTensors inputs; /* Of the lowered program. */
    int64_t n_pages;     /* That are in use after the run. */
    int64_t n_full;      /* The first so many are full before it. */
    uint32_t *hidden;    /* By page, as in a TokenPlace. */
} CarriedRun;

/* Sets `out`, in `a`. False if the program would not be right for those inputs of the source. */
bool paged_carry_run(Arena *a, const PagedCarry *d, const NamedTensors *inputs, CarriedRun *out);
