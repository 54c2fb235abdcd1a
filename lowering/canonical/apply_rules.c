/* apply-rules: adds the mesh configuration's meshes, and marks the ops and values that its rules
 * name. It runs before any op is rewritten, while the user's names still exist. What the program
 * itself states wins over a rule, and an earlier rule over a later one. */
#include "base/names.h"
#include "lowering/graph.h"
#include "lowering/names.h"
#include "lowering/passes.h"

static void add_aliases(Arena *a, const Node *n, StringVec *out) {
    for (int i = 0; i < n->origin->aliases.n; i++) PUSH(a, out, n->origin->aliases.at[i]);
}

void node_names(Arena *a, const Node *n, StringVec *out) {
    out->n = 0;
    if (n->origin->loc.node) PUSH(a, out, n->origin->loc.node);
    for (int i = 0; !n->origin->loc.node && i < n->n_out; i++)
        if (n->out[i]->name) PUSH(a, out, n->out[i]->name);
    add_aliases(a, n, out);
}

void value_names(Arena *a, const Value *v, StringVec *out) {
    out->n = 0;
    if (v->name) PUSH(a, out, v->name);
    if (node_is(v->def, &op_Constant)) add_aliases(a, v->def, out);
}

static bool matches_any(Arena *a, GlobSearch *s, StringVec names) {
    for (int i = 0; i < names.n; i++)
        if (glob_search_offer(a, s, names.at[i], false)) return true;
    return false;
}

/* One rule's way through the graph. */
typedef struct {
    GlobSearch search;
    StringVec names;
    bool applied;
} Match;

static Status check_match(const Lowering *l, Loc loc, const Match *match, const char *what) {
    const GlobSearch *s = &match->search;
    if (!s->matched)
        return REFUSE(l->cx, loc, "\"%s\" matches no %s%s", s->glob, what,
                      glob_search_hint(&l->cx->scratch, s));
    if (!match->applied)
        ctx_notice(l->cx,
                   "%s: the rule for \"%s\" has no effect, since the model or an earlier rule has "
                   "decided each %s that it matches",
                   loc_text(&l->cx->scratch, loc), s->glob, what);
    return STATUS_OK;
}

static Status apply_place(const Lowering *l, const PlaceRule *rule, const Mesh *mesh) {
    Match match = {.search = {rule->nodes}};
    EACH_NESTED_NODE(n, main_body(l->module)) {
        node_names(&l->cx->scratch, n, &match.names);
        if (!matches_any(&l->cx->scratch, &match.search, match.names) || n->mesh) continue;
        n->mesh = mesh;
        match.applied = true;
    }
    return check_match(l, rule->loc, &match, "node");
}

static bool rule_layout(const ShardRule *rule, const Mesh *mesh, Layout *out) {
    *out = (Layout){.mesh = mesh, .stated_rank = rule->specs.n};
    for (int axis = 0; axis < rule->specs.n; axis++) {
        if (!rule->specs.at[axis]) continue;
        int dim = mesh_find_dim(mesh, rule->specs.at[axis]);
        if (dim < 0 || out->splits[dim].kind != SPLIT_WHOLE) return false;
        out->splits[dim] = (Split){.kind = SPLIT_AXIS, .axis = axis, .outer = 1, .inner = 1};
    }
    return true;
}

static Status refuse_dimensions(const Module *m, const ShardRule *rule) {
    for (int axis = 0; axis < rule->specs.n; axis++) {
        Nearest nearest = {.typed = rule->specs.at[axis]};
        bool known = !nearest.typed;
        for (int i = 0; !known && i < m->meshes.n; i++) {
            const Mesh *mesh = m->meshes.at[i];
            known = mesh_find_dim(mesh, nearest.typed) >= 0;
            for (int d = 0; d < mesh->n_dims; d++) nearest_offer(&nearest, mesh->dims[d].name);
        }
        if (known) continue;
        nearest_offer(&nearest, "unsharded");
        return REFUSE(m->cx, rule->specs_loc, "no mesh has a dimension \"%s\"%s", nearest.typed,
                      nearest_hint(&m->cx->scratch, &nearest));
    }
    return REFUSE(m->cx, rule->specs_loc,
                  "no one mesh has all the dimensions that this rule names");
}

/* A rule names dimensions and no mesh. Until ops are placed, the first mesh that has them all
 * stands for whichever the value comes to be on. */
static Status shard_value(Module *m, const ShardRule *rule, Value *v) {
    Layout layout;
    bool found = v->def && v->def->mesh && rule_layout(rule, v->def->mesh, &layout);
    for (int i = 0; !found && i < m->meshes.n; i++)
        found = rule_layout(rule, m->meshes.at[i], &layout);
    if (!found) return refuse_dimensions(m, rule);
    const Attr *weight = node_is(v->def, &op_Constant) ? node_attr(v->def, "value") : NULL;
    int rank = weight ? weight->tensor->type.rank : v->type.rank;
    if (rank != RANK_UNKNOWN && rank != rule->specs.n)
        return REFUSE(m->cx, rule->specs_loc, "the rule lists %d axes, but \"%s\" has %d",
                      rule->specs.n, v->name, rank);
    v->layout = COPY_ARRAY(m->arena, Layout, &layout, 1);
    return STATUS_OK;
}

/* `unpacked`, by value id, has the weight that a vector of GGUF's blocks stands for. */
static Status shard_values(Module *m, const ShardRule *rule, Values values, Value *const *unpacked,
                           Match *match) {
    for (int i = 0; i < values.n; i++) {
        Value *v = unpacked[values.at[i]->id] ? unpacked[values.at[i]->id] : values.at[i];
        value_names(&m->cx->scratch, values.at[i], &match->names);
        if (!matches_any(&m->cx->scratch, &match->search, match->names) || v->layout) continue;
        TRY(shard_value(m, rule, v));
        match->applied = true;
    }
    return STATUS_OK;
}

static Status apply_shard(const Lowering *l, const ShardRule *rule) {
    Module *m = l->module;
    Match match = {.search = {rule->tensor}};
    Value **unpacked = NEW_ARRAY(&l->cx->scratch, Value *, m->n_values);
    EACH_NESTED_NODE(n, main_body(m))
        if (node_is(n, &op_DequantizePacked)) unpacked[n->in[0]->id] = n->out[0];
    TRY(shard_values(m, rule, VALUES_OF(main_body(m)->args), unpacked, &match));
    EACH_NESTED_NODE(n, main_body(m))
        TRY(shard_values(m, rule, (Values){n->out, n->n_out}, unpacked, &match));
    return check_match(l, rule->loc, &match, "tensor");
}

static void note_overridden_settings(const Lowering *l) {
    const LowerOptions *o = l->options;
    const Strategy s = o->split;
    if (has_given_meshes(l->module, o) && !strategy_is_auto(s) &&
        (s.pipeline != 1 || strategy_ranks(s) > 1))
        ctx_notice(
            l->cx,
            "the meshes are given, so --split %s decides neither their number nor their "
            "sizes; it only says whether their unused dimensions split data, tensors or positions",
            strategy_text(&l->cx->scratch, s));
    if (o->config) note_unlisted_ranks(l->cx, o->config, rank_count(l->module, o));
}

Status pass_apply_rules(Lowering *l) {
    Module *m = l->module;
    const MeshConfig *config = l->options->config;
    note_overridden_settings(l);
    l->unchanged = !config;
    if (!config) return STATUS_OK;
    int first = m->meshes.n;
    for (int i = 0; i < config->meshes.n; i++)
        TRY(module_add_mesh(m, COPY_ARRAY(m->arena, Mesh, config->meshes.at[i], 1)));
    if (config->assignment.n) m->assignment.n = 0;
    for (int i = 0; i < config->assignment.n; i++)
        PUSH(m->arena, &m->assignment, config->assignment.at[i]);
    for (int i = 0; i < config->place.n; i++)
        TRY(apply_place(l, &config->place.at[i], m->meshes.at[first + config->place.at[i].mesh]));
    for (int i = 0; i < config->shard.n; i++) TRY(apply_shard(l, &config->shard.at[i]));
    return STATUS_OK;
}
