/* `manual`, which becomes `per_device`, and the counted loop `for`. */
#include "ops/control/manual.h"

#include "ops/half.h"
#include "ops/registry.h"
#include "ops/shape.h"

static Status mesh_of_region(Ctx *cx, const Node *n, const Mesh **out) {
    *out = n->mesh;
    const ValueVec args = n->regions[0]->args;
    for (int i = 0; i < args.n + n->n_out; i++) {
        const Layout *layout = (i < args.n ? args.at[i] : n->out[i - args.n])->layout;
        if (!layout) continue;
        if (*out && layout->mesh != *out)
            return REFUSE_NODE(cx, n, "runs on @%s, but has a layout on @%s", (*out)->name,
                               layout->mesh->name);
        *out = layout->mesh;
    }
    return *out ? STATUS_OK : REFUSE_NODE(cx, n, "has no mesh; put it in a cluster");
}

/* All devices run one body, so their tiles must have one shape, whatever their shares. False if
 * the tensor does not divide so. */
static bool make_even(Arena *a, const Type *type, const Layout **layout) {
    Layout even = **layout;
    bool divides = true;
    for (int d = 0; d < even.mesh->n_dims; d++) {
        Split *s = &even.splits[d];
        const MeshDim *dim = &even.mesh->dims[d];
        if (s->kind != SPLIT_AXIS || type->dims[s->axis] == 0) continue;
        divides &= split_units(s, type) % dim->size == 0;
        if (divides && dim->shares) s->inner *= split_units(s, type) / dim->size;
    }
    if (mesh_has_shares(even.mesh)) *layout = COPY_ARRAY(a, Layout, &even, 1);
    return divides;
}

static Status even_tile(Module *m, const Node *n, int operand, const Layout **layout, Type *out) {
    Ctx *cx = m->cx;
    const Type *whole = &n->in[operand]->type, *declared = &n->regions[0]->args.at[operand]->type;
    TRY(layout_check(cx, node_loc(n), *layout, whole));
    const bool divides = make_even(m->arena, whole, layout);
    *out = layout_tile(*layout, whole, 0).type;
    Type last = layout_tile(*layout, whole, (*layout)->mesh->n_devices - 1).type;
    if (!divides || !same_shape(out, &last))
        return REFUSE_NODE(cx, n, "operand %d, %s, does not divide evenly over its mesh; pad it",
                           operand + 1, type_text(&cx->scratch, whole));
    if (!type_fits(out, declared))
        return REFUSE_NODE(cx, n, "the tile of operand %d is %s, but is declared as %s",
                           operand + 1, type_text(&cx->scratch, out),
                           type_text(&cx->scratch, declared));
    return STATUS_OK;
}

static Status whole_of_tile(Ctx *cx, const Node *n, const Layout *layout, Type *type) {
    for (int d = 0; d < layout->mesh->n_dims; d++) {
        Split s = layout->splits[d];
        if (s.kind != SPLIT_AXIS) continue;
        if (s.axis >= type->rank || !type_is_static(type))
            return REFUSE_NODE(cx, n, "a result's layout does not fit its tile, %s",
                               type_text(&cx->scratch, type));
        if (type->dims[s.axis] > MAX_ELEMENTS / layout->mesh->dims[d].size)
            return REFUSE_NODE(cx, n, "a result has more than the limit of 2^48 elements");
        type->dims[s.axis] *= layout->mesh->dims[d].size;
    }
    return STATUS_OK;
}

static Status check_order(Ctx *cx, const Region *body, bool *seen) {
    EACH_NESTED_NODE(n, body) {
        for (int i = 0; i < n->n_in; i++) {
            const Node *def = n->in[i] ? n->in[i]->def : NULL;
            if (def && !seen[def->id] && region_contains(body, def->parent))
                return REFUSE_NODE(cx, n,
                                   "uses %%%s above its definition; in a manual region ops run in "
                                   "the order written",
                                   n->in[i]->name ? n->in[i]->name : "?");
        }
        seen[n->id] = true;
    }
    return STATUS_OK;
}

/* Makes one use fit for the body: a constant from outside is copied in, and a reference is only
 * for the ops that take one. */
static Status settle_use(Builder *outer, Region *body, Loc loc, bool takes_references,
                         Value **use) {
    Value *v = *use;
    if (v && !region_contains(body, value_region(v))) {
        const Tensor *t = value_constant(v) ? value_constant(v) : build_peek(outer, v);
        if (!t)
            return REFUSE(outer->cx, loc,
                          "uses %%%s from outside its manual region; pass it as an operand",
                          v->name ? v->name : "?");
        *use = build_tensor(&(Builder){.cx = outer->cx,
                                       .module = outer->module,
                                       .region = body,
                                       .before = body->first,
                                       .origin = outer->origin},
                            t);
    }
    bool is_reference =
        v && (node_is(v->def, &op_at) || node_is(v->def, &op_buffer) || is_semaphore(v));
    if (is_reference && !takes_references)
        return REFUSE(outer->cx, loc, "%%%s is a reference, not a value; read it with %s",
                      v->name ? v->name : "?",
                      is_semaphore(reference_base(v)) ? "sem_read" : "load");
    return STATUS_OK;
}

static Status settle_node(Builder *outer, Region *body, Node *n) {
    if (node_is(n, &op_transfer) || node_is(n, &op_per_device) ||
        (n->mesh && n->mesh != outer->mesh))
        return REFUSE_NODE(
            outer->cx, n,
            "a manual region holds no send, recv, layout, other mesh or other manual region; "
            "move data with dma_start");
    n->fork = 0;
    for (int i = 0; i < n->n_out; i++)
        if (n->out[i]->layout)
            return REFUSE_NODE(outer->cx, n,
                               "a value in a manual region is one tile, and has no layout");
    for (int i = 0; i < n->n_in; i++) {
        bool takes_reference = i < 32 && (n->op->references >> i & 1);
        TRY(settle_use(outer, body, node_loc(n), takes_reference, &n->in[i]));
    }
    for (int r = 0; r < n->n_regions; r++)
        for (int i = 0; i < n->regions[r]->results.n; i++)
            TRY(settle_use(outer, body, node_loc(n), false, &n->regions[r]->results.at[i]));
    return STATUS_OK;
}

static Status build_body(Builder *b, const Node *n, Region *body) {
    Builder inner = *b;
    inner.region = body;
    inner.before = NULL;
    Value **yielded = NEW_ARRAY(&b->cx->scratch, Value *, n->n_out + 1);
    build_inline(&inner, n->regions[0], VALUES_OF(body->args), yielded);
    EACH_NESTED_NODE(op, body) TRY(settle_node(b, body, op));
    for (int i = 0; i < n->n_out; i++) {
        TRY(settle_use(b, body, node_loc(n), node_is(yielded[i]->def, &op_buffer), &yielded[i]));
        PUSH(b->module->arena, &body->results, yielded[i]);
    }
    return STATUS_OK;
}

static Status expand_manual(Builder *b, const Node *n, Value **out) {
    Module *m = b->module;
    Ctx *cx = b->cx;
    const Region *source = n->regions[0];
    if (source->args.n != n->n_in || source->results.n != n->n_out)
        return REFUSE_NODE(
            cx, n, "needs one argument for each operand, and one yielded value for each result");
    TRY(mesh_of_region(cx, n, &b->mesh));
    TRY(check_order(cx, source, NEW_ARRAY(&cx->scratch, bool, m->n_nodes)));
    const Layout *replicated = COPY_ARRAY(m->arena, Layout, &(Layout){b->mesh}, 1);
    Func *f = NULL;
    TRY(module_add_func(m, arena_printf(m->arena, MANUAL_FUNC_PREFIX "%d", m->funcs.n), node_loc(n),
                        &f));
    Value **operands = NEW_ARRAY(&cx->scratch, Value *, n->n_in);
    for (int i = 0; i < n->n_in; i++) {
        const Value *arg = source->args.at[i];
        const Layout *layout = arg->layout ? arg->layout : replicated;
        Type tile;
        TRY(even_tile(m, n, i, &layout, &tile));
        operands[i] = build_transfer(b, build_rounded(b, n->in[i], n->in[i]->type.dtype), layout);
        region_add_arg(m, &f->body, &tile, arg->name);
    }
    TRY(build_body(b, n, &f->body));
    Type *types = NEW_ARRAY(&cx->scratch, Type, n->n_out);
    for (int i = 0; i < n->n_out; i++) {
        types[i] = f->body.results.at[i]->type;
        if (n->out[i]->layout) TRY(whole_of_tile(cx, n, n->out[i]->layout, &types[i]));
    }
    build_many(b, &op_per_device, (Values){operands, n->n_in}, ATTRS(STRING_ATTR("body", f->name)),
               types, n->n_out, out);
    for (int i = 0; i < n->n_out; i++) {
        out[i]->layout = n->out[i]->layout ? n->out[i]->layout : replicated;
        TRY(layout_check(cx, node_loc(n), out[i]->layout, &types[i]));
        const bool divides = make_even(m->arena, &types[i], &out[i]->layout);
        Type tile = layout_tile(out[i]->layout, &types[i], 0).type;
        if (!divides || !same_shape(&tile, &f->body.results.at[i]->type))
            return REFUSE_NODE(cx, n, "the layout of result %d does not give each device its tile",
                               i + 1);
    }
    return STATUS_OK;
}

static Status infer_declared(Ctx *cx, const Node *n, Type *out) {
    (void)cx, (void)n, (void)out;
    return STATUS_OK;
}

static Status expand_for(Builder *b, const Node *n, Value **out) {
    const Region *source = n->regions[0];
    int n_carried = n->n_out;
    if (n->n_in != n_carried + 2 || source->args.n != n_carried + 1 ||
        source->results.n != n_carried)
        return REFUSE_NODE(b->cx, n,
                           "is written `%%r = for(%%from, %%to, %%first) (%%i, %%v) { ... yield "
                           "%%next }`, with as many of each carried value");
    for (int i = 0; i < 2; i++) {
        TRY(check_dtype(b->cx, n, i, DTYPE_BIT(DTYPE_I64)));
        TRY(check_rank(b->cx, n, i, 0, 0));
    }
    Value **values = COPY_ARRAY(&b->cx->scratch, Value *, n->in + 1, n_carried + 1);
    values[0] = n->in[0];
    Builder body =
        build_while(b, build2(b, &op_Less, n->in[0], n->in[1]), (Values){values, n_carried + 1});
    for (int i = 0; i <= n_carried; i++) body.region->args.at[i]->name = source->args.at[i]->name;
    build_inline(&body, source, (Values){body.carried, n_carried + 1}, values + 1);
    values[0] =
        build2(&body, &op_Add, body.region->args.at[0], build_int_scalar(&body, DTYPE_I64, 1));
    Value **results = NEW_ARRAY(&b->cx->scratch, Value *, n_carried + 1);
    build_while_end(&body, build2(&body, &op_Less, values[0], n->in[1]),
                    (Values){values, n_carried + 1}, results);
    for (int i = 0; i < n_carried; i++) out[i] = results[i + 1];
    return STATUS_OK;
}

#define ANY_VALUES .max_in = VARIADIC, .max_out = VARIADIC, .resultless = true

DEFINE_OP(manual, ANY_VALUES, .n_regions = 1, .expand = expand_manual);
DEFINE_OP(for, .min_in = 2, ANY_VALUES, .n_regions = 1, .expand = expand_for);
DEFINE_OP(per_device, ANY_VALUES,
          .attrs = "body:s! has_communication:i has_custom_barrier:i overwritten:I",
          .flags = OP_TAKES_DEVICE_ID | OP_EFFECT | OP_LOWERED | OP_ON_TILES,
          .infer = infer_declared);
