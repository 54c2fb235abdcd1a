#include "lowering/state/paged.h"

#include "ir/by_name.h"
#include "lowering/graph.h"
#include "ops/build.h"

bool is_canonical_decoder(const Module *source) {
    EACH_NESTED_NODE(n, main_body(source))
        if (node_is(n, &op_causal_attention)) return true;
    return false;
}

bool is_step_program(const Module *m) {
    EACH_NESTED_NODE(n, main_body(m))
        if (node_has(n, OP_PAGED)) return true;
    return false;
}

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
    Value *encoded = NULL;
    int layer = 0;
    EACH_NODE_SAFE(n, body) {
        if (node_is(n, &op_positions)) {
            value_replace(n->out[0], positions);
            node_unlink(n);
        }
        if (node_is(n, &op_cross_attention)) {
            if (!encoded) encoded = region_add_arg(m, body, &places_type, ENCODED_INPUT);
            node_insert_operand(m, n, 1, encoded);
        }
        if (!node_is(n, &op_causal_attention)) continue;
        n->op = &op_paged_attention;
        node_insert_operand(m, n, 3, places);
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

static Value *add_write(Module *m, const Node *reader, Value *const *keys, Value *places) {
    const Layout *layout = reader->out[0]->layout;
    int64_t *splits = NEW_ARRAY(m->arena, int64_t, 2 * MAX_MESH_DIMS);
    int n = 0;
    for (int d = 0; d < layout->mesh->n_dims; d++) {
        const Split s = layout->splits[d].kind == SPLIT_AXIS ? layout->splits[d] : (Split){0};
        splits[n++] = s.outer, splits[n++] = s.inner;
    }
    const int64_t layer = node_int(reader, "layer", 0);
    const Site end = {.region = main_body(m), .origin = origin_new(m, FILE_LOC(m->path))};
    return add_op(m, end, &op_write_pages, VALUES(keys[2 * layer], keys[2 * layer + 1], places),
                  ATTRS(INT_ATTR("layer", layer), INT_ATTR("cache", node_int(reader, "cache", 0)),
                        STRING_ATTR("mesh", arena_strdup(m->arena, layout->mesh->name)),
                        INTS_ATTR("splits", splits, n)));
}

Module *make_encoder_program(Arena *a, const Module *keys, const Module *lowered_step) {
    Module *m = module_clone(a, keys);
    Func *entry = module_main(m);
    const ValueVec given = entry->body.results;
    const Type type = {.dtype = DTYPE_I32, .rank = 2, .dims = {DIM_UNKNOWN, PLACE_FIELDS}};
    Value *places = region_add_arg(m, &entry->body, &type, ENCODER_PLACES_INPUT);
    entry->body.results = (ValueVec){0};
    for (int f = 0; f < lowered_step->funcs.n; f++)
        EACH_NODE(n, &lowered_step->funcs.at[f]->body)
            if (node_is(n, &op_cross_attention))
                PUSH(a, &entry->body.results, add_write(m, n, given.at, places));
    entry->result_names.n = entry->body.results.n;
    return m;
}
