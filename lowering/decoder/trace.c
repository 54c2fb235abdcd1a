#include "lowering/decoder/trace.h"

#include "ops/compose.h"
#include "ops/evaluate.h"

/* ---- Ordinary ops */

/* Such an operand may count tokens. */
static bool takes_sizes(const Node *n, int input) {
    return input == 1 && NODE_IS_ANY(n, &op_Reshape, &op_Expand, &op_Tile);
}

static Value *build_sizes(Tracer *t, int input) {
    const Sizes sizes = sizes_of(t, NULL, input);
    int64_t typed[MAX_LISTED_ELEMENTS];
    for (int i = 0; i < sizes.n; i++) typed[i] = typed_length(t, sizes.at[i]);
    return build_ints(&t->builder, typed, sizes.n);
}

/* Exporters join the transpose that gives the present with that of the keys, so both start here. */
static Traced *start_cache(Tracer *t, CacheStart start, Value *rows) {
    Cache *cache = start.cache;
    if (!start.transpose) return cache_append(t, cache, rows->type.dtype, rows);
    const Ints perm = node_ints(start.transpose, "perm");
    Value *fresh = build(&t->builder, &op_Transpose, VALUES(rows), node_attrs(start.transpose));
    const Traced *whole = cache_append(t, cache, rows->type.dtype, fresh);
    int back[CACHE_RANK] = {0};
    for (int i = 0; i < CACHE_RANK; i++)
        back[axis_of(t, affine_constant(perm.at[i]), CACHE_RANK)] = i;
    return cache_transpose(t, whole, back);
}

void trace_bind(Tracer *t, const Value *source, Traced *traced) {
    if (t->starts && t->starts[source->id].cache && traced && traced->kind == TRACED_PLAIN)
        traced = start_cache(t, t->starts[source->id], traced->value);
    t->traced[source->id] = traced;
}

/* Builds the node on the values that the builder's scope has for its operands. */
static void build_alone(Tracer *t) {
    Node alone = *t->node;
    alone.next = NULL;
    build_inline(&t->builder, &(Region){.first = &alone, .last = &alone}, NO_VALUES, NULL);
}

static void trace_plain(Tracer *t) {
    const Node *n = t->node;
    Cloner *scope = t->builder.scope;
    ValueVec uses = {0};
    if (n->n_regions) node_dependencies(t->arena, n, &uses);
    for (int i = 0; i < uses.n; i++) {
        trace_require(t, t->traced[uses.at[i]->id] != NULL, FOLLOWS_LENGTH);
        cloner_map(scope, uses.at[i], value_of(t, t->traced[uses.at[i]->id]));
    }
    for (int i = 0; i < n->n_in; i++) {
        Traced *x = operand_at(t, i);
        bool sizes = x && x->kind == TRACED_FIELD && takes_sizes(n, i);
        if (x) cloner_map(scope, n->in[i], sizes ? build_sizes(t, i) : value_of(t, x));
    }
    build_alone(t);
    for (int i = 0; i < n->n_out; i++)
        trace_bind(t, n->out[i], traced_plain(t, cloner_get(scope, n->out[i])));
}

static Traced *trace_shape(Tracer *t) {
    const Extent e = extent_of(t, operand_at(t, 0));
    if (node_is(t->node, &op_Size))
        return traced_field(t, field_of(&t->lengths, DTYPE_I64, &(Extent){0},
                                        (Piece){.value = extent_product(&e, 0, e.rank)}));
    int64_t ends[] = {node_int(t->node, "start", 0), node_int(t->node, "end", e.rank)};
    for (int i = 0; i < COUNT_OF(ends); i++)
        ends[i] = ends[i] < 0 ? max_i64(0, ends[i] + e.rank) : min_i64(ends[i], e.rank);
    Piece dims[MAX_FIELD_RANK];
    for (int64_t i = ends[0]; i < ends[1]; i++) dims[i - ends[0]] = (Piece){.value = e.dims[i]};
    const Extent list = {.rank = 1, .dims = {affine_constant(max_i64(0, ends[1] - ends[0]))}};
    return traced_field(t, field_of_list(&t->lengths, DTYPE_I64, &list, dims));
}

/* Looking a row up in the first rows of a table is looking it up in the table. NULL for other
 * ops than that and those before it. */
static Traced *trace_prefix(Tracer *t) {
    const Node *n = t->node;
    Builder *b = &t->builder;
    Traced *x = COPY_ARRAY(t->arena, Traced, operand_at(t, 0), 1);
    if (x->kind != TRACED_PREFIX ||
        !NODE_IS_ANY(n, &op_Gather, &op_Cast, &op_Squeeze, &op_Unsqueeze))
        return NULL;
    Extent *e = COPY_ARRAY(t->arena, Extent, x->extent, 1);
    if (node_is(n, &op_Gather)) {
        const int axis = axis_of(t, affine_constant(node_int(n, "axis", 0)), e->rank);
        if (affine_is_constant(e->dims[axis])) return NULL;
        Traced *rows = operand_at(t, 1);
        Value *index = value_of(t, rows);
        if (t->present_past) {
            Value *length = build_cast(b, build_form(t, &(Extent){0}, e->dims[axis]), rows->dtype);
            index = build_where(b, build_with(b, &op_Less, index, 0),
                                build2(b, &op_Add, index, length), index);
        } else {
            const Field *zero = field_of(&t->lengths, rows->dtype, &(Extent){0}, (Piece){0});
            const Field *is_negative = apply_to_fields(t, &op_Less, rows->field, zero);
            trace_require(t, field_is(&t->lengths, is_negative, affine_constant(0)),
                          FOLLOWS_LENGTH);
        }
        return traced_plain(t, build_gather(b, x->value, index, axis));
    }
    reshaped_extent(t, x->extent, e);
    cloner_map(b->scope, n->in[0], x->value);
    if (node_input(n, 1)) cloner_map(b->scope, n->in[1], value_of(t, operand_at(t, 1)));
    build_alone(t);
    x->value = cloner_get(b->scope, n->out[0]);
    x->dtype = x->value->type.dtype;
    x->extent = e;
    return x;
}

/* ---- The walk */

static void trace_region(Tracer *t, const Region *r);

static bool is_branching(const Node *n) { return n->op->syntax == SYNTAX_IF || node_is(n, &op_If); }

static bool trace_taken_branch(Tracer *t) {
    const Node *n = t->node;
    if (!is_branching(n) || !field_behind(t, operand_at(t, 0))) return false;
    const Sizes condition = sizes_of(t, NULL, 0);
    trace_require(t, condition.n == 1, "its condition must be one bool");
    const Region *taken = n->regions[!condition.at[0].constant];
    trace_require(t, taken->results.n == n->n_out, "its branch yields too few or too many values");
    trace_region(t, taken);
    for (int i = 0; i < n->n_out; i++)
        trace_bind(t, n->out[i], t->traced[taken->results.at[i]->id]);
    return true;
}

static bool changes_nothing(const Node *n) {
    return n->n_in == 1 && NODE_IS_ANY(n, &op_Identity, &op_Concat, &op_Dropout);
}

static void trace_node(Tracer *t) {
    const Node *n = t->node;
    TracedKind kind = TRACED_PLAIN;
    for (int i = 0; i < n->n_in; i++)
        if (n->in[i] && operand_at(t, i)->kind > kind) kind = operand_at(t, i)->kind;
    if (trace_taken_branch(t)) return;
    Traced **out = NEW_ARRAY(t->arena, Traced *, n->n_out + 1);
    if (NODE_IS_ANY(n, &op_Shape, &op_Size))
        out[0] = trace_shape(t);
    else if (kind != TRACED_PLAIN && changes_nothing(n))
        out[0] = operand_at(t, 0);
    else if (kind >= TRACED_PAST && !trace_attention_op(t, out))
        out[0] = trace_on_cache(t);
    else if (kind == TRACED_PREFIX)
        out[0] = trace_prefix(t);
    else if (kind == TRACED_FIELD && n->n_out == 1)
        out[0] = trace_on_fields(t);
    if (!out[0] && (kind == TRACED_FIELD || kind == TRACED_TABLE) && n->n_out == 1)
        out[0] = trace_on_tables(t);
    if (!out[0]) trace_plain(t);
    for (int i = 0; out[0] && i < n->n_out; i++) trace_bind(t, n->out[i], out[i]);
}

static void trace_region(Tracer *t, const Region *r) {
    EACH_NODE(n, r) {
        t->node = n;
        t->builder.origin = t->folder.origin = n->origin;
        t->builder.mesh = n->mesh;
        if (node_is(n, &op_CastLike)) {
            Node *cast = COPY_ARRAY(t->arena, Node, n, 1);
            const Attr to = INT_ATTR("to", operand_at(t, 1)->dtype);
            cast->op = &op_Cast;
            cast->attrs = COPY_ARRAY(t->arena, Attr, &to, 1);
            cast->n_in = cast->n_attrs = 1;
            t->node = cast;
        }
        trace_node(t);
    }
    t->builder.mesh = NULL;
}

Tracer *tracer_new(Module *sorted, Affine batch, Affine added, Affine past, Region **source) {
    Arena *a = &sorted->cx->scratch;
    Func *entry = module_main(sorted);
    Tracer *t = NEW(a, Tracer);
    *t = (Tracer){.cx = sorted->cx,
                  .arena = a,
                  .traced = NEW_ARRAY(a, Traced *, sorted->n_values),
                  .lengths = {.arena = a},
                  .batch = batch,
                  .added = added,
                  .past = past,
                  .encoded.is_unknown = true,
                  .longest = INT64_MAX};
    *source = COPY_ARRAY(a, Region, &entry->body, 1);
    EACH_NODE(n, *source) n->parent = *source;
    for (int i = 0; i < entry->body.args.n; i++) entry->body.args.at[i]->region = *source;
    entry->body = (Region){0};
    const Cloner scope = {.module = sorted, .arena = a};
    t->folder = (Builder){.cx = t->cx,
                          .module = sorted,
                          .region = NEW(a, Region),
                          .origin = origin_new(sorted, entry->loc),
                          .evaluator = evaluator_new(sorted)};
    t->builder = t->folder;
    t->builder.region = &entry->body;
    t->builder.scope = COPY_ARRAY(a, Cloner, &scope, 1);
    assume_lengths(t, affine_plus(affine_variable(VAR_TOKENS), -1));
    if (affine_is(past, 0)) t->starts = NEW_ARRAY(a, CacheStart, sorted->n_values);
    return t;
}

Traced *trace_past(Tracer *t, CarryPair names, DType dtype, const Extent *extent) {
    CacheView *view = NEW(t->arena, CacheView);
    view->cache = COPY_ARRAY(t->arena, Cache, &(Cache){.names = names}, 1);
    PUSH(t->arena, &t->caches, view->cache);
    Traced x = {.kind = TRACED_PAST,
                .dtype = dtype,
                .extent = extent ? COPY_ARRAY(t->arena, Extent, extent, 1) : NULL,
                .view = view};
    return COPY_ARRAY(t->arena, Traced, &x, 1);
}

static Cache *cache_leaving_as(const Tracer *t, const char *output) {
    for (int i = 0; i < t->caches.n; i++)
        if (same_text(t->caches.at[i]->names.output, output)) return t->caches.at[i];
    return NULL;
}

static void mark_present(Tracer *t, const Value *v, Cache *cache) {
    while (v->def && node_is(v->def, &op_Identity)) v = v->def->in[0];
    if (v->def && node_is(v->def, &op_Transpose) && node_ints(v->def, "perm").n == CACHE_RANK) {
        t->starts[v->def->in[0]->id] = (CacheStart){.cache = cache, .transpose = v->def};
        return;
    }
    t->starts[v->id] = (CacheStart){.cache = cache};
    for (int r = 0; v->def && is_branching(v->def) && r < v->def->n_regions; r++) {
        const ValueVec results = v->def->regions[r]->results;
        if (v->index < results.n && results.at[v->index]->def &&
            results.at[v->index]->def->parent == v->def->regions[r])
            mark_present(t, results.at[v->index], cache);
    }
}

static bool is_whole_cache(Tracer *t, const Traced *x, Cache *cache) {
    if (!x || x->kind != TRACED_CACHE || x->view->cache != cache || x->view->scale != 1)
        return false;
    const Traced *whole = cache_append(t, cache, x->dtype, cache->fresh);
    bool same = extent_equal(x->extent, whole->extent) && x->view->n_parts == whole->view->n_parts;
    for (int i = 0; same && i < x->view->n_parts; i++)
        same = x->view->parts[i].role == whole->view->parts[i].role;
    return same && cache->is_attended;
}

ValueVec trace_main(Tracer *t, const Region *source) {
    Module *m = t->builder.module;
    StringVec *names = &module_main(m)->result_names;
    if (!affine_is(t->past, 0)) assume_lengths(t, affine_plus(t->past, -t->shortest_past));
    limit_length(t, MANY_TOKENS);
    for (int i = 0; t->starts && i < names->n; i++)
        if (cache_leaving_as(t, names->at[i]))
            mark_present(t, source->results.at[i], cache_leaving_as(t, names->at[i]));
    trace_region(t, source);
    ValueVec results = {0};
    for (int i = 0; i < source->results.n; i++) {
        Traced *x = t->traced[source->results.at[i]->id];
        Cache *cache = cache_leaving_as(t, names->at[i]);
        t->node = source->results.at[i]->def;
        trace_require(t, !cache || is_whole_cache(t, x, cache),
                      "gives state that grows, but is no cache of attention with its new rows");
        if (cache) continue;
        trace_require(t, x != NULL, FOLLOWS_LENGTH);
        names->at[results.n] = names->at[i];
        PUSH(m->arena, &results, value_of(t, x));
    }
    names->n = results.n;
    t->node = NULL;
    return results;
}
