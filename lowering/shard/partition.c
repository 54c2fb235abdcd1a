/* partition: makes every op able to run on tiles.
 *
 * Each op's work is split as its operands suggest. An operand in another layout, or on another
 * mesh, gets a transfer; a floating constant is instead made anew in the layout that is needed.
 * Partial sums are gathered as terms and added in the order of the devices, so a plan gives the
 * same bits on every run. Each version of a value is made once, in the value's own region, so a
 * loop does not fetch what it only reads. */
#include "lowering/shard/partition.h"

#include "lowering/passes.h"
#include "lowering/shard/halo.h"
#include "lowering/shard/windows.h"
#include "ops/quant/block_product.h"

bool is_floating(const Partitioner *p, const Value *v) {
    return v->id < p->n_known && p->floating[v->id];
}

static ValueVec *versions_of(Partitioner *p, const Value *v) {
    void **slot = map_slot(p->scratch, &p->versions, &v->id, sizeof v->id);
    if (!*slot) *slot = NEW(p->scratch, ValueVec);
    return *slot;
}

Site site_for(const Partitioner *p, const Value *v) {
    Region *home = value_region(v);
    Node *user = p->user || home == p->region ? p->user : p->region->owner;
    Node *before = ancestor_in(home, user);
    const Node *company = before ? before : home->owner;
    return (Site){home, before, v->def ? v->def->origin : p->origin, company ? company->fork : 0};
}

Value *move_directly(Partitioner *p, Site site, Value *v, const Layout *to, const char *kind) {
    const Mesh *host = host_mesh(p->module);
    if (!kind)
        kind = v->layout->mesh == to->mesh ? "reshard"
               : v->layout->mesh == host   ? "input"
               : to->mesh == host          ? "output"
                                           : "stage";
    Value *moved = add_transfer(p->module, site, v, layout_keep(p->module, *to), kind);
    if (v->def && v->def->fork)
        node_set_attr(p->module->arena, moved->def, INT_ATTR("sender", v->def->fork));
    return moved;
}

Value *move_to(Partitioner *p, Site site, Value *v, const Layout *to, const char *kind) {
    return layout_equal(v->layout, to, &v->type) ? v : move_directly(p, site, v, to, kind);
}

/* The Constant that `v` is, or is a reshape of; else NULL. */
static const Node *reshaped_constant(const Value *v) {
    while (node_is(v->def, &op_reshape)) v = v->def->in[0];
    return value_constant(v) ? v->def : NULL;
}

/* Whether a device can read just any ranges of a floating constant: it is stored, or is cut or
 * joined from what is. */
static bool is_read_in_ranges(const Value *v) {
    bool all = NODE_IS_ANY(v->def, &op_slice, &op_Concat);
    for (int i = 0; all && i < v->def->n_in; i++) all = reshaped_constant(v->def->in[i]);
    return all || reshaped_constant(v);
}

/* Where factors cannot lead from `layout` to a part of each input, windows may. So rows that are
 * cut from a weight are read alone. */
static bool follows_windows(const Value *v, const Layout *by_factors, const Layout *layout) {
    if (!v->def->op->window || !is_read_in_ranges(v)) return false;
    return node_is(v->def, &op_slice) ? !layout_equal(by_factors, layout, &v->type)
                                      : layout_is_listed(layout);
}

/* Ranges do not pass through a reshape, so the stored tensor takes the shape of `v`. */
static Node *clone_constant(Partitioner *p, const Value *v, const Layout *layout) {
    const Node *stored = layout_is_listed(layout) ? reshaped_constant(v) : NULL;
    Node *copy =
        clone_node(&(Cloner){.module = p->module, .arena = p->scratch}, stored ? stored : v->def);
    if (!stored) return copy;
    Tensor *shaped = COPY_ARRAY(p->module->arena, Tensor, value_constant(stored->out[0]), 1);
    shaped->type = copy->out[0]->type = v->type;
    node_set_attr(p->module->arena, copy, TENSOR_ATTR("value", shaped));
    return copy;
}

static Value *copy_constant(Partitioner *p, Value *v, const Layout *layout) {
    Node *n = clone_constant(p, v, layout);
    Factors rule = {.arena = p->scratch};
    load_rule(&rule, n);
    Sharding sharding = choose_sharding(&rule, n, layout->mesh, layout, v->index);
    Needs needs = {.made = layout_of_port(&rule, &sharding, RESULT_PORT(0))};
    if (follows_windows(v, &needs.made, layout))
        needs = needs_for(p->module, v->def, v->def->in, layout);
    if (value_constant(n->out[0]) || (node_is(n, &op_iota) && !layout_is_listed(layout)))
        needs.made = *layout;
    for (int i = 0; i < n->n_in; i++) {
        Layout needed =
            needs.inputs ? needs.inputs[i] : layout_of_port(&rule, &sharding, INPUT_PORT(i));
        if (n->in[i]) n->in[i] = require(p, n->in[i], &needed);
    }
    for (int i = 0; i < n->n_out; i++)
        n->out[i]->layout = layout_keep(
            p->module, i ? layout_of_port(&rule, &sharding, RESULT_PORT(i)) : needs.made);
    Site site = site_for(p, v);
    n->mesh = layout->mesh;
    n->fork = site.fork;
    node_insert(site.region, site.before, n);
    return move_to(p, site, n->out[v->index], layout, NULL);
}

/* A version without partial sums to start from: one that is on the target's mesh already, best
 * of all whole, or else the value itself. */
Value *source_for(Partitioner *p, Value *v, const Layout *layout) {
    ValueVec *versions = versions_of(p, v);
    Value *source = layout_has_partial(v->layout) ? NULL : v;
    for (int i = 0; i < versions->n; i++) {
        Value *other = versions->at[i];
        if (layout_has_partial(other->layout)) continue;
        if (!source || (other->layout->mesh == layout->mesh &&
                        (source->layout->mesh != layout->mesh ||
                         layout_is_replicated(other->layout, &v->type))))
            source = other;
    }
    if (source) return source;
    source = add_up(p, site_for(p, v), v, layout);
    PUSH(p->scratch, versions, source);
    return source;
}

Value *require(Partitioner *p, Value *v, const Layout *layout) {
    if (v->layout && layout_equal(v->layout, layout, &v->type)) return v;
    ValueVec *versions = versions_of(p, v);
    for (int i = 0; i < versions->n; i++)
        if (layout_equal(versions->at[i]->layout, layout, &v->type)) return versions->at[i];
    Value *made = is_floating(p, v)
                      ? copy_constant(p, v, layout)
                      : move_to(p, site_for(p, v), source_for(p, v, layout), layout, NULL);
    PUSH(p->scratch, versions, made);
    return made;
}

static bool is_kept_as(const Layout *kept, const Layout *layout) {
    bool same = kept->mesh == layout->mesh && kept->star == layout->star && !kept->stated_rank;
    for (int d = 0; same && d < kept->mesh->n_dims; d++)
        same = split_equal(kept->splits[d], layout->splits[d]);
    return same;
}

/* Result `index` of `n` comes out as `made`; its users get it as it was declared. A declared
 * partial sum is only a hint. */
static void deliver(Partitioner *p, Node *n, int index, Layout made) {
    Value *declared = n->out[index];
    if (layout_equal(declared->layout, &made, &declared->type) ||
        layout_has_partial(declared->layout) || keeps_terms(p, declared, &made)) {
        if (!is_kept_as(declared->layout, &made)) declared->layout = layout_keep(p->module, made);
        return;
    }
    Layout wanted = *declared->layout;
    Value *own = value_new(p->module, index);
    *own = (Value){declared->type, layout_keep(p->module, made), declared->name, n, NULL, index,
                   own->id};
    n->out[index] = own;
    p->user = n->next;
    p->region = n->parent;
    Value *converted = require(p, own, &wanted);
    value_replace(declared, converted);
    ValueVec *versions = versions_of(p, converted);
    if (!layout_has_partial(&made)) PUSH(p->scratch, versions, own);
}

/* Whether a transfer makes whole, within one mesh, what was split. */
static bool gathers(const Node *transfer) {
    const Layout *from = transfer->in[0]->layout, *to = transfer->out[0]->layout;
    for (int d = 0; from->mesh == to->mesh && d < to->mesh->n_dims; d++)
        if (from->splits[d].kind == SPLIT_AXIS && to->splits[d].kind == SPLIT_WHOLE) return true;
    return false;
}

/* For `explain`: names `n` on each gather that made one of its operands whole. */
static void note_gathers(Partitioner *p, const Node *n) {
    enum { MOST_NAMED = 16 };
    Arena *a = p->module->arena;
    for (int i = 0; i < n->n_in; i++) {
        Node *def = n->in[i] ? n->in[i]->def : NULL;
        if (!node_is(def, &op_transfer) || !same_text(node_string(def, "kind", ""), "reshard") ||
            !gathers(def))
            continue;
        const Attr *before = node_attr(def, "gathered_for");
        StringVec names = {0};
        for (int k = 0; before && k < before->n; k++) PUSH(a, &names, before->strings[k]);
        if (names.n == MOST_NAMED) continue;
        PUSH(a, &names, node_label(a, n));
        node_set_attr(
            a, def,
            (Attr){
                .name = "gathered_for", .kind = ATTR_STRINGS, .n = names.n, .strings = names.at});
    }
}

static void partition_op(Partitioner *p, Node *n) {
    if (n->op->flags & OP_ON_TILES) return;
    Layout made;
    if (runs_on_terms(p, n, &made) || partition_windows(p, n, &made)) {
        note_gathers(p, n);
        deliver(p, n, 0, made);
        return;
    }
    p->rule.n = p->rule.uses.n = 0;
    if (n->mesh->n_devices > 1) load_rule(&p->rule, n);
    Sharding sharding = choose_sharding(&p->rule, n, n->mesh, NULL, 0);
    for (int i = 0; i < n->n_in; i++) {
        Layout needed = layout_of_port(&p->rule, &sharding, INPUT_PORT(i));
        if (is_block_product(n) && i == PRODUCT_PARTS && n->in[0] && n->in[i] &&
            is_floating(p, n->in[i]) && is_read_in_ranges(n->in[i]))
            cover_depth(p->module->arena, n, n->in[0]->layout, &needed);
        if (n->in[i]) n->in[i] = require(p, n->in[i], &needed);
    }
    note_gathers(p, n);
    for (int i = 0; i < n->n_out; i++)
        deliver(p, n, i,
                value_stored(n->out[i]) ? without_partial(*n->out[i]->layout)
                                        : layout_of_port(&p->rule, &sharding, RESULT_PORT(i)));
}

/* One that the program asks for. With a key it stays, so that it is listed under that key. */
static void partition_transfer(Partitioner *p, Node *n) {
    Value *source = n->in[0], *result = n->out[0];
    Layout target = without_partial(*result->layout);
    if (!node_attr(n, "key") || is_floating(p, source)) {
        value_replace(result, require(p, source, &target));
        return;
    }
    if (layout_has_partial(source->layout)) n->in[0] = source_for(p, source, &target);
    result->layout = layout_keep(p->module, target);
    n->mesh = target.mesh;
}

/* A condition stays where it is computed, until decompose-control hands it out. */
static Value *require_condition(Partitioner *p, const Node *control, Value *v) {
    Layout layout = v->layout ? without_partial(*v->layout) : (Layout){.mesh = control->mesh};
    return require(p, v, &layout);
}

static void partition_region(Partitioner *p, Region *r);

static void partition_control(Partitioner *p, Node *n) {
    bool is_loop = n->op->syntax == SYNTAX_WHILE;
    Layout *carried = NEW_ARRAY(p->scratch, Layout, n->n_out);
    n->in[0] = require_condition(p, n, n->in[0]);
    for (int i = 0; i < n->n_out; i++) {
        Value *holder = is_loop ? n->regions[0]->args.at[i] : n->out[i];
        carried[i] = without_partial(*holder->layout);
        holder->layout = layout_keep(p->module, carried[i]);
        if (is_loop) n->in[1 + i] = require(p, n->in[1 + i], &carried[i]);
    }
    for (int k = 0; k < n->n_regions; k++) {
        Region *r = n->regions[k];
        partition_region(p, r);
        p->origin = n->origin;
        if (is_loop) r->results.at[0] = require_condition(p, n, r->results.at[0]);
        for (int i = 0; i < n->n_out; i++)
            *yield_slot(r, i) = require(p, *yield_slot(r, i), &carried[i]);
    }
    for (int i = 0; i < n->n_out; i++) deliver(p, n, i, carried[i]);
}

/* Leaves the partitioner at the region's end. */
static void partition_region(Partitioner *p, Region *r) {
    EACH_NODE_SAFE(n, r) {
        if ((n->n_out && is_floating(p, n->out[0])) || is_left_to_users(p, n)) continue;
        for (int i = 0; i < n->n_in; i++) n->in[i] = value_resolve(n->in[i]);
        p->user = n;
        p->region = r;
        p->origin = n->origin;
        if (n->n_regions)
            partition_control(p, n);
        else if (node_is(n, &op_transfer))
            partition_transfer(p, n);
        else if (node_has(n, OP_SINK))
            n->in[0] = require(p, n->in[0], n->out[0]->layout);
        else
            partition_op(p, n);
    }
    for (int i = 0; i < r->results.n; i++) r->results.at[i] = value_resolve(r->results.at[i]);
    p->user = NULL;
    p->region = r;
}

Status pass_partition(Lowering *l) {
    Module *m = l->module;
    Func *entry = module_main(m);
    Arena *scratch = &l->cx->scratch;
    Partitioner p = {m, scratch, find_constants(m, FLOATING_CONSTANTS), m->n_values,
                     .rule = {.arena = scratch}};
    p.summed_further = find_summed_further(m);
    p.halos = halos_new(&p);
    p.trees = trees_for(m, l->options);
    partition_region(&p, &entry->body);
    p.origin = origin_new(m, entry->loc);
    for (int i = 0; i < entry->body.results.n; i++) {
        Value **result = &entry->body.results.at[i];
        if ((*result)->def) (*result)->name = entry->result_names.at[i];
        *result = require(&p, *result, &(Layout){.mesh = host_mesh(m)});
    }
    return STATUS_OK;
}
