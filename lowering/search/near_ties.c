#include "lowering/search/near_ties.h"

#include "lowering/cost/shares.h"
#include "lowering/search/memory_fit.h"

static const double NEAR_TIE_RATIO = 1.05;

static void move_to_front(Candidates list, int i) {
    const Candidate chosen = list.at[i];
    memmove(list.at + 1, list.at, (size_t)i * sizeof chosen);
    list.at[0] = chosen;
}

/* Unequal ranks are never quite in step, so each exchange costs them more than is predicted. Those
 * that share a batch have none. */
static void prefer_batch(Candidates list, double most_ms) {
    int best = 0;
    for (int i = 1; i < list.n && list.at[i].predicted_ms <= most_ms; i++)
        if (list.at[i].split.data > list.at[best].split.data) best = i;
    move_to_front(list, best);
}

static Status prefer_less_memory(const Lowering *typed, MemoryMeter *meter, Candidates list,
                                 double most_ms) {
    enum { MAX_RIVALS = 2, LEAST_SAVED_BYTES = 16 << 20 };
    const double most_share = 0.75;
    Candidate *fastest = &list.at[0];
    /* A split that is left open, on a configured mesh, is that of the batch. */
    if (list.n < 2 || strategy_is_auto(fastest->split) ||
        stored_bytes(typed->module) < LEAST_SAVED_BYTES)
        return STATUS_OK;
    int best = 0;
    for (int i = 1; i < min_i64(list.n, 1 + MAX_RIVALS); i++) {
        Candidate *c = &list.at[i];
        /* Ranks that share a batch never wait for each other, which predictions undervalue. */
        if (c->predicted_ms > most_ms || c->split.data < fastest->split.data) continue;
        if (!fastest->peak_bytes) TRY(measure_memory(typed, meter, fastest));
        TRY(measure_memory(typed, meter, c));
        if ((double)c->peak_bytes <= most_share * (double)list.at[best].peak_bytes &&
            list.at[best].peak_bytes - c->peak_bytes >= LEAST_SAVED_BYTES)
            best = i;
    }
    move_to_front(list, best);
    return STATUS_OK;
}

Status settle_near_ties(const Lowering *typed, MemoryMeter *meter, Candidates list) {
    const double most_ms = NEAR_TIE_RATIO * list.at[0].predicted_ms;
    if (shares_differ(list.at[0].shares)) prefer_batch(list, most_ms);
    return prefer_less_memory(typed, meter, list, most_ms);
}
