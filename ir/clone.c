#include "base/id_table.h"
#include "ir/ir.h"

void cloner_map(Cloner *c, const Value *from, Value *to) {
    *(Value **)id_table_entry(c->arena, &c->copies, from->id, sizeof(Value *)) = to;
}

Value *cloner_get(const Cloner *c, Value *v) {
    Value *const *copy = v ? id_table_find(&c->copies, v->id, sizeof(Value *)) : NULL;
    return copy && *copy ? *copy : v;
}

/* Uses may precede definitions, so copying takes two steps: first the nodes, with operands that
 * still point at the originals, then the operands. */
static void copy_region(Cloner *c, const Region *from, Region *to);

static Node *copy_node(Cloner *c, const Node *n) {
    Node *copy = node_new(c->module, n->op, n->origin, node_inputs(n), node_attrs(n), n->n_out);
    copy->opset = n->opset;
    copy->mesh = n->mesh;
    copy->fork = n->fork;
    copy->microbatch = n->microbatch;
    copy->order = n->order;
    for (int i = 0; i < n->n_out; i++) {
        copy->out[i]->type = n->out[i]->type;
        copy->out[i]->layout = n->out[i]->layout;
        copy->out[i]->name = n->out[i]->name;
        cloner_map(c, n->out[i], copy->out[i]);
    }
    for (int r = 0; r < n->n_regions; r++) copy_region(c, n->regions[r], copy->regions[r]);
    return copy;
}

static void copy_region(Cloner *c, const Region *from, Region *to) {
    for (int i = 0; i < from->args.n; i++) {
        const Value *arg = from->args.at[i];
        Value *copy = region_add_arg(c->module, to, &arg->type, arg->name);
        copy->layout = arg->layout;
        cloner_map(c, arg, copy);
    }
    EACH_NODE(n, from) node_insert(to, NULL, copy_node(c, n));
    for (int i = 0; i < from->results.n; i++)
        PUSH(c->module->arena, &to->results, from->results.at[i]);
}

static void redirect_region(const Cloner *c, Region *r, Node *first, int first_result);

static void redirect_node(const Cloner *c, Node *n) {
    for (int i = 0; i < n->n_in; i++) n->in[i] = cloner_get(c, n->in[i]);
    for (int r = 0; r < n->n_regions; r++)
        redirect_region(c, n->regions[r], n->regions[r]->first, 0);
}

static void redirect_region(const Cloner *c, Region *r, Node *first, int first_result) {
    for (Node *n = first; n; n = n->next) redirect_node(c, n);
    for (int i = first_result; i < r->results.n; i++)
        r->results.at[i] = cloner_get(c, r->results.at[i]);
}

Node *clone_node(Cloner *c, const Node *n) {
    Node *copy = copy_node(c, n);
    redirect_node(c, copy);
    return copy;
}

void clone_region(Cloner *c, const Region *from, Region *to) {
    const Node *last = to->last;
    int n_results = to->results.n;
    copy_region(c, from, to);
    redirect_region(c, to, last ? last->next : to->first, n_results);
}

Module *module_clone(Arena *a, const Module *m) {
    Module *copy = NEW(a, Module);
    *copy = (Module){a->cx, a, m->ops, m->path, m->form, m->opset, .language = m->language};
    for (int i = 0; i < m->meshes.n; i++) {
        Mesh *mesh = m->meshes.at[i];
        *map_slot_name(copy->arena, &copy->meshes_by_name, mesh->name) = mesh;
        PUSH(copy->arena, &copy->meshes, mesh);
    }
    for (int i = 0; i < m->assignment.n; i++)
        PUSH(copy->arena, &copy->assignment, m->assignment.at[i]);
    for (int i = 0; i < m->symbols.n; i++) module_symbol_dim(copy, m->symbols.at[i]);
    for (int i = 0; i < m->defaults.n; i++) PUSH(copy->arena, &copy->defaults, m->defaults.at[i]);
    for (int i = 0; i < m->wrt.n; i++) PUSH(copy->arena, &copy->wrt, m->wrt.at[i]);

    Cloner cloner = {.module = copy, .arena = arena_child(copy->arena)};
    for (int i = 0; i < m->funcs.n; i++) {
        const Func *f = m->funcs.at[i];
        Func *to = NEW(copy->arena, Func);
        *to = (Func){.name = f->name, .loc = f->loc};
        *map_slot_name(copy->arena, &copy->funcs_by_name, f->name) = to;
        PUSH(copy->arena, &copy->funcs, to);
        for (int r = 0; r < f->result_names.n; r++)
            PUSH(copy->arena, &to->result_names, f->result_names.at[r]);
        clone_region(&cloner, &f->body, &to->body);
    }
    arena_reset(cloner.arena);
    return copy;
}
