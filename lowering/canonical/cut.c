#include "lowering/canonical/cut.h"

#include "ir/sketch.h"
#include "lowering/canonical/equal_lists.h"
#include "lowering/graph.h"
#include "lowering/passes.h"
#include "lowering/state/paged.h"

static void release(void *held) {
    Rest *rest = held;
    if (--rest->n_holders) return;
    Arena arena = rest->arena;
    arena_reset(&arena);
}

void rest_hold(Arena *holder, Rest *rest) {
    rest->n_holders++;
    arena_defer(holder, release, rest);
}

CutSummary summarise_cut(const Rest *rest) {
    const Region *body = main_body(rest->module);
    CutSummary s = {0};
    for (int i = 0; i < body->args.n; i++)
        if (rest->crossings.at[i].is_output)
            s.n_values++, s.bytes += type_bytes(&body->args.at[i]->type);
    EACH_NESTED_NODE(n, body) s.n_ops += !node_is(n, &op_Constant);
    return s;
}

bool may_be_cut(const Module *source, const LowerOptions *options) {
    return !options->grad.n && options->gradient_use == GRADIENTS_RETURNED &&
           !any_resident(options->resident) && !is_step_program(source);
}

/* ---- Giving the rest its own copy of all that its nodes point to, and hashing that */

typedef struct {
    Module *module;
    Sketch sketch;
    const char *file, *own_file; /* The latest. Most nodes name the same. */
} Detacher;

static const char *own_text(const Detacher *d, const char *text) {
    return text ? arena_strdup(d->module->arena, text) : NULL;
}

static Loc own_loc(Detacher *d, Loc loc) {
    if (loc.file != d->file) d->file = loc.file, d->own_file = own_text(d, loc.file);
    loc.file = d->own_file;
    loc.node = own_text(d, loc.node);
    loc.op = own_text(d, loc.op);
    return loc;
}

static Status own_mesh(Detacher *d, const Mesh *mesh) {
    Arena *a = d->module->arena;
    int64_t *devices = NEW_ARRAY(&a->cx->scratch, int64_t, mesh->n_devices);
    for (int i = 0; i < mesh->n_devices; i++) devices[i] = mesh->devices[i];
    Mesh *copy = NULL;
    TRY(mesh_new(a, own_loc(d, mesh->loc), mesh->name, mesh->dims, mesh->n_dims, devices,
                 mesh->n_devices, &copy));
    return module_add_mesh(d->module, copy);
}

static const Layout *own_layout(Detacher *d, const Layout *layout) {
    sketch_word(&d->sketch, layout ? (uint64_t)layout->mesh->index : UINT64_MAX);
    if (!layout) return NULL;
    for (int i = 0; i < layout->mesh->n_dims; i++) sketch_split(&d->sketch, layout->splits[i]);
    Layout *copy = COPY_ARRAY(d->module->arena, Layout, layout, 1);
    copy->mesh = module_find_mesh(d->module, layout->mesh->name);
    return copy;
}

static void own_attr(Detacher *d, Attr *attr) {
    Arena *a = d->module->arena;
    attr->name = own_text(d, attr->name);
    if (attr->kind == ATTR_STRING) attr->s = own_text(d, attr->s);
    if (attr->kind == ATTR_LAYOUT) attr->layout = own_layout(d, attr->layout);
    if (attr->kind == ATTR_STRINGS) {
        const char **strings = NEW_ARRAY(a, const char *, attr->n);
        for (int i = 0; i < attr->n; i++) strings[i] = own_text(d, attr->strings[i]);
        attr->strings = strings;
    }
    if (attr->kind == ATTR_TENSOR) {
        Tensor *t = COPY_ARRAY(a, Tensor, attr->tensor, 1);
        if (t->data) t->data = COPY_ARRAY(a, char, t->data, type_bytes(&t->type));
        attr->tensor = t;
    }
}

static void own_values(Detacher *d, Values values) {
    for (int i = 0; i < values.n; i++) {
        values.at[i]->name = own_text(d, values.at[i]->name);
        values.at[i]->layout = own_layout(d, values.at[i]->layout);
    }
}

/* Values are numbered in the order of the text, so equal programs give them equal ids. */
static void hash_values(Detacher *d, Values values, bool with_types) {
    sketch_word(&d->sketch, (uint64_t)values.n);
    for (int i = 0; i < values.n; i++) {
        const Value *v = values.at[i];
        sketch_word(&d->sketch, v ? (uint64_t)v->id : UINT64_MAX);
        if (with_types && v && v->type.rank != RANK_UNKNOWN) sketch_type(&d->sketch, &v->type);
    }
}

static void own_region(Detacher *d, Region *r) {
    own_values(d, VALUES_OF(r->args));
    hash_values(d, VALUES_OF(r->args), true);
    EACH_NODE(n, r) {
        const Loc loc = node_loc(n);
        const int facts[] = {loc.line, loc.column, n->fork, n->mesh ? n->mesh->index : -1};
        sketch_bytes(&d->sketch, facts, sizeof facts);
        sketch_text(&d->sketch, loc.node ? loc.node : "");
        sketch_op(&d->sketch, n);
        hash_values(d, node_inputs(n), false);
        hash_values(d, (Values){n->out, n->n_out}, true);
        n->origin = COPY_ARRAY(d->module->arena, Origin, &(Origin){.loc = own_loc(d, loc)}, 1);
        if (n->mesh) n->mesh = module_find_mesh(d->module, n->mesh->name);
        for (int i = 0; i < n->n_attrs; i++) own_attr(d, &n->attrs[i]);
        own_values(d, (Values){n->out, n->n_out});
        for (int k = 0; k < n->n_regions; k++) own_region(d, n->regions[k]);
    }
    hash_values(d, VALUES_OF(r->results), false);
}

static Status detach(Rest *rest, const Module *part, const Deferral *deferral) {
    Detacher d = {.module = rest->module, .sketch = {.hash = &(Hasher){0}}};
    for (int i = 0; i < part->meshes.n; i++) TRY(own_mesh(&d, part->meshes.at[i]));
    for (int i = 0; i < part->assignment.n; i++)
        PUSH(&rest->arena, &rest->module->assignment, part->assignment.at[i]);
    Func *entry = module_main(rest->module);
    const Func *whole = module_main(part);
    entry->loc = own_loc(&d, whole->loc);
    for (int i = 0; i < whole->result_names.n; i++)
        PUSH(&rest->arena, &entry->result_names, own_text(&d, whole->result_names.at[i]));
    own_region(&d, &entry->body);
    rest->module->path = own_text(&d, part->path);
    rest->loc = own_loc(&d, deferral->first->loc);
    rest->wanted = own_text(&d, deferral->first_wanted);
    sketch_digest(&d.sketch, rest->key);
    return STATUS_OK;
}

/* ---- Finding what crosses the cut */

typedef struct {
    Module *part;
    Rest *rest;
    Region *body; /* Of the rest. */
    Cloner cloner;
    const bool *constants;
    Map lists;        /* The rest's; see equal_lists.h. */
    ValueVec results; /* Of the part, */
    StringVec names;  /* and their names. */
} Cutter;

/* Gives the rest a value for `v`. Constants are copied, so that weights stay weights. */
static void bring_across(Cutter *c, Value *v) {
    if (!v || value_region(v) != main_body(c->part) || cloner_get(&c->cloner, v) != v) return;
    void **equal = slot_of_list(c->cloner.arena, &c->lists, v);
    if (equal && *equal) {
        cloner_map(&c->cloner, v, *equal);
        return;
    }
    if (c->constants[v->id] || value_is_wrapped(v)) {
        for (int i = 0; i < v->def->n_in; i++) bring_across(c, v->def->in[i]);
        node_insert(c->body, NULL, clone_node(&c->cloner, v->def));
        if (equal) *equal = cloner_get(&c->cloner, v);
        return;
    }
    Arena *a = &c->rest->arena;
    const char *stem = v->name ? v->name : "";
    const char *name = arena_printf(a, "%.*s@%d", (int)strcspn(stem, "@"), stem, c->body->args.n);
    cloner_map(&c->cloner, v, region_add_arg(c->rest->module, c->body, &v->type, name));
    PUSH(a, &c->rest->crossings,
         (Crossing){.name = v->def ? name : arena_strdup(a, v->name), .is_output = v->def != NULL});
    if (!v->def) return;
    PUSH(c->part->arena, &c->results, v);
    PUSH(c->part->arena, &c->names, arena_strdup(c->part->arena, name));
}

static Rest *rest_new(const Module *part) {
    Arena own = {.cx = part->cx};
    Rest *rest = NEW(&own, Rest);
    rest->arena = own;
    rest_hold(part->arena, rest);
    rest->module = NEW(&rest->arena, Module);
    *rest->module = (Module){.cx = part->cx,
                             .arena = &rest->arena,
                             .ops = part->ops,
                             .form = FORM_SORTED,
                             .opset = part->opset};
    return rest;
}

Status cut_graph(Lowering *l, Deferral *deferral) {
    Module *m = l->module;
    Arena *scratch = &l->cx->scratch;
    Func *entry = module_main(m), *next = NULL;
    Region *later = &deferral->later;
    if (!later->first) return STATUS_OK;
    later->results = entry->body.results;
    remove_dead_nodes(m, later);
    if (!later->first) return STATUS_OK;

    Rest *rest = rest_new(m);
    TRY(module_add_func(rest->module, "main", NO_LOC, &next));
    Cutter c = {.part = m,
                .rest = rest,
                .body = &next->body,
                .cloner = {.module = rest->module, .arena = scratch},
                .constants = find_constants(m, ALL_CONSTANTS)};
    ValueVec uses = {0};
    EACH_NODE(n, later) {
        node_dependencies(scratch, n, &uses);
        for (int i = 0; i < uses.n; i++) bring_across(&c, uses.at[i]);
        node_insert(c.body, NULL, clone_node(&c.cloner, n));
    }
    const int n_awaited = c.results.n;
    for (int i = 0; i < later->results.n; i++) {
        bring_across(&c, later->results.at[i]);
        PUSH(&rest->arena, &c.body->results, cloner_get(&c.cloner, later->results.at[i]));
    }
    if (n_awaited == 0)
        return REFUSE(l->cx, deferral->first->loc,
                      "%s decides a shape, but comes from a constant of more than %s",
                      deferral->first_wanted, bytes_text(scratch, MAX_EVALUATED_BYTES));
    TRY(detach(rest, m, deferral));
    entry->body.results = c.results;
    entry->result_names = c.names;
    l->rest = rest;
    return STATUS_OK;
}
