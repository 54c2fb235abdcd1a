#include "lowering/options.h"

#include <stdlib.h>

#include "base/names.h"

enum { N_FACTORS = 4 };

static const char *const factor_names[N_FACTORS] = {"pipeline", "tensor", "data", "spatial"};

static Status parse_factor(Ctx *cx, char *item, int factors[N_FACTORS]) {
    char *count = strchr(item, '=');
    if (count) *count++ = '\0';
    Nearest nearest = {.typed = item};
    for (int i = 0; i < COUNT_OF(factor_names); i++) {
        nearest_offer(&nearest, factor_names[i]);
        if (!same_text(item, factor_names[i])) continue;
        if (factors[i]) return FAIL(cx, STATUS_USAGE, NO_LOC, "it names %s twice", item);
        char *end = NULL;
        long ways = count ? strtol(count, &end, 10) : STRATEGY_REST;
        if (count && (*end || ways < 1 || ways > MAX_DEVICES))
            return FAIL(cx, STATUS_USAGE, NO_LOC, "give %s a number from 1 to %d", item,
                        MAX_DEVICES);
        factors[i] = (int)ways;
        return STATUS_OK;
    }
    nearest_offer(&nearest, "auto");
    return FAIL(cx, STATUS_USAGE, NO_LOC,
                "there is no split \"%s\"; give auto, pipeline, tensor, data, spatial, or a "
                "product such as pipeline=2,tensor=3%s",
                item, nearest_hint(&cx->scratch, &nearest));
}

Status strategy_parse(Ctx *cx, const char *text, Strategy *out) {
    *out = (Strategy){0};
    if (same_text(text, "auto")) return STATUS_OK;
    int factors[N_FACTORS] = {0}, n_open = 0;
    int64_t product = 1;
    for (char *rest = arena_strdup(&cx->scratch, text); rest;)
        TRY(parse_factor(cx, strsep(&rest, ","), factors));
    for (int i = 0; i < COUNT_OF(factors); i++) {
        if (!factors[i]) factors[i] = 1;
        n_open += factors[i] == STRATEGY_REST;
        product = min_i64(product * abs(factors[i]), INT32_MAX);
    }
    if (n_open > 1)
        return FAIL(cx, STATUS_USAGE, NO_LOC,
                    "only one factor may lack a number, as in pipeline=2,tensor");
    if (product > MAX_DEVICES)
        return FAIL(cx, STATUS_USAGE, NO_LOC, "it needs more than the limit of %d ranks",
                    MAX_DEVICES);
    *out = (Strategy){
        .pipeline = factors[0], .tensor = factors[1], .data = factors[2], .spatial = factors[3]};
    return STATUS_OK;
}

const char *strategy_text(Arena *a, Strategy s) {
    if (strategy_is_auto(s)) return "auto";
    const int factors[] = {s.pipeline, s.tensor, s.data, s.spatial};
    Text text = {.arena = a};
    for (int i = 0; i < COUNT_OF(factors); i++) {
        if (factors[i] == 1) continue;
        text_printf(&text, "%s%s", text.length ? "," : "", factor_names[i]);
        if (factors[i] != STRATEGY_REST) text_printf(&text, "=%d", factors[i]);
    }
    return text.length ? text.data : "pipeline=1";
}

int strategy_ranks(Strategy s) {
    return strategy_is_auto(s) ? 1 : abs(s.pipeline * s.tensor * s.data * s.spatial);
}

bool has_given_meshes(const Module *source, const LowerOptions *options) {
    return source->meshes.n || (options->config && options->config->meshes.n);
}

static int highest_rank(IntVec assignment, Mesh *const *meshes, int n_meshes) {
    int64_t highest = 0;
    for (int i = 0; i < assignment.n; i++) highest = max_i64(highest, assignment.at[i]);
    for (int i = 0; i < n_meshes; i++) highest = max_i64(highest, meshes[i]->highest);
    return (int)highest;
}

int ranks_needed(const Module *source, const LowerOptions *options) {
    const MeshConfig *config = options->config;
    int64_t highest = highest_rank(source->assignment, source->meshes.at, source->meshes.n);
    if (config)
        highest =
            max_i64(highest, highest_rank(config->assignment, config->meshes.at, config->meshes.n));
    if (has_given_meshes(source, options)) return (int)highest + 1;
    return (int)max_i64(highest + 1, strategy_ranks(options->split));
}

bool rank_count_is_open(const Module *source, const LowerOptions *options) {
    const Strategy s = options->split;
    const bool is_full = s.pipeline > 0 && s.tensor > 0 && s.data > 0 && s.spatial > 0;
    return !options->n_ranks && !is_full && !has_given_meshes(source, options) &&
           !source->assignment.n && !(options->config && options->config->assignment.n);
}

void note_unlisted_ranks(Ctx *cx, const MeshConfig *config, int n_ranks) {
    if (config->sites.n && config->sites.n < n_ranks)
        ctx_notice(cx, "%s: no host lists the ranks from %d on; assuming the first host",
                   config->path, config->sites.n);
}

int rank_threads(const LowerOptions *o, int rank) {
    return o->threads ? o->threads : (int)max_i64(config_site(o->config, rank)->threads, 1);
}

int64_t stated_memory_limit(const LowerOptions *o, int rank) {
    if (o->ignores_memory) return 0;
    const int64_t own = config_site(o->config, rank)->memory_limit;
    return own && o->memory_limit ? min_i64(own, o->memory_limit) : max_i64(own, o->memory_limit);
}

int64_t rank_memory_limit(const LowerOptions *o, int rank) {
    const int64_t stated = stated_memory_limit(o, rank);
    if (stated || o->ignores_memory) return stated;
    const int64_t found = config_site(o->config, rank)->memory;
    return found && !o->overcommits ? found : max_i64(found, o->host_memory);
}

bool states_memory_limit(const LowerOptions *o) {
    bool states = stated_memory_limit(o, 0);
    for (int rank = 1; o->config && rank < o->config->sites.n; rank++)
        states |= stated_memory_limit(o, rank) > 0;
    return states;
}
