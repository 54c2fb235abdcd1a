#include "driver/model/tiled.h"

#include "driver/model/model_signature.h"

static bool tiles_divide(IntVec parts, int n_ranks) {
    for (int d = 0; d < parts.n; n_ranks /= parts.at[d++])
        if (n_ranks % parts.at[d]) return false;
    return true;
}

Status tiles_check_request(Ctx *cx, const Model *m) {
    const int n_ranks = rank_count(m->source, m->options);
    const CarryPairs state = m->options->resident.carried;
    const TileSpecs specs = m->options->resident.tiled;
    EACH_ITEM(const TileSpec, s, &specs) {
        if (!tiles_divide(s->parts, n_ranks))
            return FAIL(cx, STATUS_USAGE, NO_LOC,
                        "--tile %s: the number of tiles must divide that of the ranks, %d%s",
                        s->name, n_ranks,
                        rank_count_is_open(m->source, m->options)
                            ? "; give the number of ranks with -n"
                            : "");
        if (carried_input(state, s->name) || carried_output(state, s->name))
            return FAIL(cx, STATUS_USAGE, NO_LOC,
                        "--tile %s: it is carried, so it stays inside the session", s->name);
    }
    return STATUS_OK;
}

Status tiles_check_names(Arena *a, TileSpecs specs, const Signature *signature) {
    Ports all = {0};
    for (int i = 0; i < signature->inputs.n; i++) PUSH(a, &all, signature->inputs.at[i]);
    for (int i = 0; i < signature->outputs.n; i++) PUSH(a, &all, signature->outputs.at[i]);
    const Port *port;
    for (int i = 0; i < specs.n; i++)
        if (port_require(a, &all, "input or output", specs.at[i].name, &port))
            return REFUSE(a->cx, NO_LOC, "--tile: %s", a->cx->message);
    return STATUS_OK;
}

Status tiles_check_model(Ctx *cx, const Model *m, const Compiled *compiled) {
    const TileSpecs specs = m->options->resident.tiled;
    if (!specs.n) return STATUS_OK;
    Signature signature;
    TRY(model_signature(cx, m, compiled, &signature));
    for (int i = 0; !compiled && m->options->grad.n && i < specs.n; i++) {
        const char *dot = strrchr(specs.at[i].name, '.');
        if (dot && same_text(dot, ".grad"))
            PUSH(&cx->arena, &signature.outputs, (Port){.name = specs.at[i].name});
    }
    return tiles_check_names(&cx->arena, specs, &signature);
}
