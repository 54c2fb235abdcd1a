#include "driver/model/fewer_ranks.h"

#include "driver/model/planned.h"

Status model_check_min_ranks(Ctx *cx, const Model *m, int min_ranks) {
    const MeshConfig *config = m->options->config;
    LowerOptions named = {0};
    const int by_program = ranks_needed(m->source, &named);
    MeshConfig devices = config ? *config : (MeshConfig){0};
    devices.host_of_rank = (IntVec){0};
    devices.sites = (RankSites){0};
    named.config = &devices;
    const int needed = ranks_needed(m->source, &named);
    if (needed <= min_ranks) return STATUS_OK;
    return REFUSE(cx, FILE_LOC(needed == by_program ? m->source->path : devices.path),
                  "names the devices of %d ranks, so it cannot be split again over the %d of "
                  "--min-ranks; leave its meshes and its assignment out, or raise that to %d",
                  needed, min_ranks, needed);
}

static Strategy split_for(Strategy s, int n_ranks) {
    int *const factors[] = {&s.pipeline, &s.tensor, &s.data, &s.spatial};
    int n_kinds = 0;
    bool has_rest = false;
    for (int i = 0; i < COUNT_OF(factors); i++) {
        n_kinds += *factors[i] != 1;
        has_rest |= *factors[i] == STRATEGY_REST;
    }
    const int fixed = strategy_ranks(s);
    if (strategy_is_auto(s) || (has_rest ? n_ranks % fixed == 0 : n_ranks == fixed)) return s;
    for (int i = 0; i < COUNT_OF(factors); i++)
        if (*factors[i] != 1) *factors[i] = STRATEGY_REST;
    return n_kinds == 1 ? s : (Strategy){0};
}

Status model_keep_ranks(Arena *a, Model *m, IntVec ranks) {
    LowerOptions o = *m->options;
    o.n_ranks = ranks.n;
    if (o.config) o.config = config_of_ranks(a, o.config, ranks);
    if (!has_given_meshes(m->source, &o))
        o.split = split_for(m->plan.description ? planned_split_request(m) : o.split, ranks.n);
    return model_set_request(a, m, o);
}
