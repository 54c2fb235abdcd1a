#include "lowering/state/paged.h"

#include "ir/by_name.h"
#include "lowering/graph.h"
#include "ops/build.h"

static bool has_op(const Module *m, const OpDef *op) {
    EACH_NESTED_NODE(n, main_body(m))
        if (node_is(n, op)) return true;
    return false;
}

bool is_canonical_decoder(const Module *source) { return has_op(source, &op_causal_attention); }
bool is_step_program(const Module *m) { return has_op(m, &op_paged_attention); }

static Status check_decoder(Arena *a, const Module *m) {
    const Region *body = main_body(m);
    const Loc loc = FILE_LOC(m->path);
    const Type ids = {.dtype = DTYPE_I64, .rank = 2, .dims = {1, 1}};
    if (m->form != FORM_SOURCE || !body->args.n || !body->results.n ||
        !type_fits(&ids, &body->args.at[0]->type) || body->args.at[0]->type.dims[1] > 0)
        return REFUSE(a->cx, loc,
                      "a decoder's first input is i64[batch,seq], and its first output the logits");
    for (int i = 1; i < body->args.n; i++)
        if (!named_tensor_find(&m->defaults, body->args.at[i]->name))
            return REFUSE(a->cx, loc,
                          "a decoder takes only token ids, but this has the input \"%s\"",
                          body->args.at[i]->name);
    for (int f = 0; f < m->funcs.n; f++)
        EACH_NESTED_NODE(n, &m->funcs.at[f]->body)
            if (NODE_IS_ANY(n, &op_positions, &op_causal_attention) && n->parent != body)
                return REFUSE_NODE(a->cx, n, "must stand directly in @main, to generate with it");
    return STATUS_OK;
}

static Value *add_op(Module *m, Site site, const OpDef *op, Values in, Attrs attrs) {
    Node *n = add_node(m, site, op, in, attrs, 1);
    n->opset = OPSET_NEWEST;
    return n->out[0];
}

/* The first column of the places, as i64[1,tokens]. */
static Value *add_positions(Module *m, Site site, Value *places) {
    static int64_t column[] = {offsetof(TokenPlace, position) / sizeof(int32_t)};
    static const Tensor index = {.type = {.dtype = DTYPE_I64, .rank = 1, .dims = {1}},
                                 .data = column};
    Value *first = add_op(m, site, &op_Constant, NO_VALUES, ATTRS(TENSOR_ATTR("value", &index)));
    Value *v = add_op(m, site, &op_Gather, VALUES(places, first), ATTRS(INT_ATTR("axis", 1)));
    v = add_op(m, site, &op_Transpose, VALUES(v), NO_ATTRS);
    return add_op(m, site, &op_Cast, VALUES(v), ATTRS(INT_ATTR("to", DTYPE_I64)));
}

Status make_step_program(Arena *a, const Module *decoder, Module **out) {
    TRY(check_decoder(a, decoder));
    Module *m = *out = module_clone(a, decoder);
    Func *entry = module_main(m);
    Region *body = &entry->body;
    Value *ids = body->args.at[0];
    ids->name = "input_ids";
    if (ids->type.rank != 2)
        ids->type = (Type){.dtype = DTYPE_I64, .rank = 2, .dims = {1, DIM_UNKNOWN}};
    const Type places_type = {
        .dtype = DTYPE_I32, .rank = 2, .dims = {ids->type.dims[1], PLACE_FIELDS}};
    const Type rows_type = {.dtype = DTYPE_I64, .rank = 1, .dims = {DIM_UNKNOWN}};
    Value *places = region_add_arg(m, body, &places_type, "places");
    Value *rows = region_add_arg(m, body, &rows_type, "rows");

    Site site = {.region = body, .before = body->first, .origin = origin_new(m, entry->loc)};
    Value *positions = add_positions(m, site, places);
    int layer = 0;
    EACH_NODE_SAFE(n, body) {
        if (node_is(n, &op_positions)) {
            value_replace(n->out[0], positions);
            node_unlink(n);
        }
        if (!node_is(n, &op_causal_attention)) continue;
        n->op = &op_paged_attention;
        node_insert_operand(m, n, n->n_in, places);
        node_set_attr(a, n, INT_ATTR("layer", layer++));
    }
    module_resolve(m);

    site.before = NULL;
    Value *logits =
        add_op(m, site, &op_Cast, VALUES(body->results.at[0]), ATTRS(INT_ATTR("to", DTYPE_F32)));
    body->results.at[0] = add_op(m, site, &op_wanted_rows, VALUES(logits, rows, places), NO_ATTRS);
    body->results.n = entry->result_names.n = 1;
    entry->result_names.at[0] = "logits";
    return STATUS_OK;
}
