/* make-resident: lets the options' resident inputs and outputs bypass rank 0.
 *
 * The users of such an input get a `tile_input` instead, and the argument stays only to record its
 * type. Such an output becomes a `tile_output`, and is no longer a result of @main. State leaves in
 * the layout in which it came, so that nothing moves between runs. */
#include "lowering/graph.h"
#include "lowering/passes.h"
#include "lowering/shard/sharding.h"

typedef struct {
    Module *module;
    Resident resident;
    Site start;
    UserIndex users;
    Factors rule;
    Map inputs; /* Name to the result of its tile_input. */
} Rewriter;

/* Replaces `*layout` if the caller tiles the value of that name. */
static Status apply_tile_spec(const Rewriter *r, const char *name, const Type *type,
                              Layout *layout) {
    Module *m = r->module;
    const TileSpec *spec = tile_spec_find(r->resident.tiled, name);
    if (!spec) return STATUS_OK;
    TRY(tile_spec_layout(m->arena, FILE_LOC(m->path), spec, type, m->assignment.at, m->assignment.n,
                         layout));
    const Mesh *same = module_find_mesh(m, layout->mesh->name);
    if (!same) return module_add_mesh(m, (Mesh *)layout->mesh);
    layout->mesh = same;
    return STATUS_OK;
}

static Layout own_layout(const Rewriter *r, const Value *v) {
    return v->layout ? without_partial(*v->layout) : (Layout){.mesh = r->module->meshes.at[0]};
}

static const Node *first_user(const Rewriter *r, const Value *v) {
    int first = r->users.first[v->id];
    return first < r->users.first[v->id + 1] ? r->users.users[first] : NULL;
}

static Layout as_first_used(Rewriter *r, const Value *v) {
    const Node *n = first_user(r, v);
    if (!n || !n->mesh) return own_layout(r, v);
    int operand = 0;
    while (n->in[operand] != v) operand++;
    load_rule(&r->rule, n);
    Sharding sharding = choose_sharding(&r->rule, n, n->mesh, NULL, 0);
    return layout_of_port(&r->rule, &sharding, INPUT_PORT(operand));
}

static Status make_tile_input(Rewriter *r, Value **arg) {
    Module *m = r->module;
    Value *old = *arg;
    Layout layout = as_first_used(r, old);
    TRY(apply_tile_spec(r, old->name, &old->type, &layout));
    Value *tile = add_value(m, r->start, &op_tile_input, NO_VALUES,
                            ATTRS(STRING_ATTR("name", old->name), INT_ATTR("argument", old->index)),
                            &old->type, layout_keep(m, layout));
    *arg = value_new(m, old->index);
    **arg = (Value){.type = old->type,
                    .layout = old->layout,
                    .name = old->name,
                    .def = NULL,
                    .region = old->region,
                    .index = old->index,
                    .id = (*arg)->id};
    value_replace(old, tile);
    *map_slot_name(&m->cx->scratch, &r->inputs, old->name) = tile;
    return STATUS_OK;
}

static Status make_tile_output(Rewriter *r, const char *name, Value *v, int argument) {
    Module *m = r->module;
    const CarryPair *pair = carried_output(r->resident.carried, name);
    const Value *before = pair ? map_get_name(&r->inputs, pair->input) : NULL;
    Layout layout = pair && !before ? as_first_used(r, v) : own_layout(r, value_resolve(v));
    v = value_resolve(v);
    if (v == before) return STATUS_OK;
    if (before && layout_check(m->cx, NO_LOC, before->layout, &v->type) == STATUS_OK)
        layout = *before->layout;
    TRY(apply_tile_spec(r, name, &v->type, &layout));
    Site end = {.region = main_body(m),
                .before = NULL,
                .origin = v->def ? v->def->origin : r->start.origin};
    add_value(m, end, &op_tile_output, VALUES(v),
              ATTRS(STRING_ATTR("name", name), INT_ATTR("argument", argument)), &v->type,
              layout_keep(m, layout))
        ->name = name;
    return STATUS_OK;
}

Status pass_make_resident(Lowering *l) {
    const Resident all = l->options->resident;
    l->unchanged = !any_resident(all);
    if (l->unchanged) return STATUS_OK;
    Module *m = l->module;
    Func *entry = module_main(m);
    Region *body = &entry->body;
    Rewriter r = {
        .module = m,
        .resident = all,
        .start = {.region = body, .before = body->first, .origin = origin_new(m, entry->loc)},
        .users = index_users(m),
        .rule = {.arena = &l->cx->scratch}};
    const int *uses = module_count_uses(m);
    for (int i = 0; i < body->args.n; i++)
        if (is_resident_input(all, body->args.at[i]->name) && uses[body->args.at[i]->id])
            TRY(make_tile_input(&r, &body->args.at[i]));
    int n_left = 0;
    for (int i = 0; i < body->results.n; i++) {
        const char *name = entry->result_names.at[i];
        if (carried_output(all.carried, name) || tile_spec_find(all.tiled, name)) {
            TRY(make_tile_output(&r, name, body->results.at[i], body->args.n + i - n_left));
            continue;
        }
        body->results.at[n_left] = body->results.at[i];
        entry->result_names.at[n_left++] = entry->result_names.at[i];
    }
    body->results.n = entry->result_names.n = n_left;
    return STATUS_OK;
}
