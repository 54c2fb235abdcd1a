#include "lowering/shard/row_function.h"

#include <inttypes.h>
#include <xxhash.h>

#include "ir/sketch.h"
#include "lowering/graph.h"
#include "lowering/shard/sharding.h"
#include "ops/shape.h"
#include "ops/tensor/random.h"

static const Split ROWS_FIRST = {.kind = SPLIT_AXIS, .axis = 0, .outer = 1, .inner = 1};
static const Split ALL = {SPLIT_WHOLE};

enum { PASSED_ON = -1 }; /* As an operand: an `if` or `while` hands the value on as it is. */

/* A larger constant expression is known by its ops, and not by its value. */
enum { MAX_COMPARED_ELEMENTS = 256 };

/* One row of an output needs all of a value, or its one row under a split. */
typedef struct {
    Value *value; /* NULL for an omitted operand. */
    Split split;
    int parent; /* The need that this one serves; for an output, -1 minus its index. */
    const Node *user;
    int operand;
} Need;

typedef struct {
    Module *module;
    Arena *scratch;
    int64_t rows;
    InputUse *uses;
    const bool *constants;
    Builder builder; /* Of single rows of constants, in a region of their own. */
    Factors rule;
    VEC(Need) needs;
    IntVec queue;    /* The needs that become steps. */
    Map places;      /* By value and split: its place in the queue. */
    Map single_rows; /* By constant and split: a SingleRow. */
    Map hashes;      /* By constant. */
    ValueVec ranges; /* What dynamic quantisations find. */
    RowFunction out;
} Walk;

typedef struct {
    int64_t words[4];
} PartKey;

static PartKey part_key(const Value *v, Split s) {
    return (PartKey){{v->id, s.axis, s.outer, s.inner}};
}

static bool has_rows(Split s) { return s.kind == SPLIT_AXIS; }

static Type one_row_type(const Value *v, Split s) {
    Type type = v->type;
    if (has_rows(s)) type.dims[s.axis] = s.outer * s.inner;
    return type;
}

/* Gives the parts of the operands that a part of the result needs; NULL if the op has no rule for
 * that part. */
static Split *operand_splits(Walk *w, const Value *result, Split s) {
    const Node *n = result->def;
    Split *splits = NEW_ARRAY(w->scratch, Split, n->n_in + 1);
    if (!has_rows(s)) return splits;
    load_rule(&w->rule, n);
    FactorSplit work = split_of_work(&w->rule, n, RESULT_PORT(result->index), s);
    if (work.factor < 0) return NULL;
    for (int i = 0; i < n->n_in; i++) splits[i] = split_of_port(&w->rule, INPUT_PORT(i), work);
    return splits;
}

/* A slice of an axis with rows starts at a multiple of their number. */
static Attrs one_row_attrs(const Walk *w, const Node *n, Split s) {
    if (!node_is(n, &op_slice) || !has_rows(s)) return node_attrs(n);
    Ints starts = node_ints(n, "starts");
    int64_t *shrunk = COPY_ARRAY(w->scratch, int64_t, starts.at, starts.n);
    shrunk[s.axis] /= w->rows;
    Attr *attrs = COPY_ARRAY(w->scratch, Attr, n->attrs, n->n_attrs);
    attrs[node_attr(n, "starts") - n->attrs].ints = shrunk;
    return (Attrs){attrs, n->n_attrs};
}

/* Whether a view leaves the elements of one row as they are. The builder drops some such views, and
 * which ones depends on the number of rows, so none of them is a step. */
static bool keeps_elements(const Value *result, Split s, Split operand) {
    const Node *n = result->def;
    if (!node_is(n, &op_reshape) && !node_is(n, &op_expand) && !node_is(n, &op_slice)) return false;
    Ints steps = node_ints(n, "steps");
    for (int i = 0; i < steps.n; i++)
        if (steps.at[i] < 0) return false;
    Type from = one_row_type(n->in[0], operand), to = one_row_type(result, s);
    return type_elements(&from) == type_elements(&to);
}

static uint64_t hash_of(const Sketch *s) {
    return XXH3_64bits(s->words.at, (size_t)s->words.n * sizeof *s->words.at);
}

static void sketch_result(const Walk *w, Sketch *sketch, const Value *v, Split s) {
    Attrs attrs = one_row_attrs(w, v->def, s);
    Node shrunk = *v->def;
    shrunk.attrs = (Attr *)attrs.at;
    sketch_op(sketch, &shrunk);
    Type type = one_row_type(v, s);
    sketch_type(sketch, &type);
    sketch_word(sketch, (uint64_t)v->index);
}

/* ---- Constants. Recursion is bounded by MAX_CONSTANT_DEPTH. */

typedef struct {
    Value *row;         /* NULL if the rows differ, or are too large to compare. */
    const Node *source; /* Then the op that they come from. */
} SingleRow;

static Value *evaluate_single_row(Walk *w, Value *v, Split s) {
    const Tensor *all = build_peek(&w->builder, v);
    if (!all) return NULL;
    const Type *type = &v->type;
    const int64_t runs = dims_product(type->dims, 0, s.axis) * s.outer;
    const int64_t bytes =
        dtype_size(type->dtype) * s.inner * dims_product(type->dims, s.axis + 1, type->rank);
    Tensor row = {one_row_type(v, s), NEW_ARRAY(w->scratch, int64_t, runs * bytes / 8 + 1)};
    for (int64_t run = 0; bytes && run < runs; run++) {
        const char *first = (const char *)all->data + run * w->rows * bytes;
        if (memcmp(first, first + bytes, (size_t)((w->rows - 1) * bytes)) != 0) return NULL;
        memcpy((char *)row.data + run * bytes, first, (size_t)bytes);
    }
    return build_tensor(&w->builder, &row);
}

static SingleRow single_row(Walk *w, Value *v, Split s);

/* The same op on single rows, which needs no evaluation however many rows there are. */
static SingleRow build_single_row(Walk *w, const Value *v, Split s) {
    const Node *n = v->def;
    const Split *splits = n->n_out == 1 ? operand_splits(w, v, s) : NULL;
    if (!splits) return (SingleRow){NULL, n};
    Value **operands = NEW_ARRAY(w->scratch, Value *, n->n_in + 1);
    for (int i = 0; i < n->n_in; i++) {
        SingleRow operand = single_row(w, n->in[i], splits[i]);
        if (n->in[i] && !operand.row) return operand;
        operands[i] = operand.row;
    }
    Type type = one_row_type(v, s);
    w->builder.origin = n->origin;
    return (SingleRow){build_typed(&w->builder, n->op, (Values){operands, n->n_in},
                                   one_row_attrs(w, n, s), &type)};
}

static SingleRow single_row(Walk *w, Value *v, Split s) {
    if (!v || !has_rows(s)) return (SingleRow){v};
    PartKey key = part_key(v, s);
    const SingleRow *known = map_get(&w->single_rows, &key, sizeof key);
    if (known) return *known;
    SingleRow found = build_single_row(w, v, s);
    w->builder.origin = v->def->origin;
    if (!found.row) found.row = evaluate_single_row(w, v, s);
    *map_slot(w->scratch, &w->single_rows, &key, sizeof key) =
        COPY_ARRAY(w->scratch, SingleRow, &found, 1);
    return found;
}

/* Of the elements in their order; the user adds the type. */
static uint64_t hash_constant(Walk *w, Value *v) {
    while (keeps_elements(v, ALL, ALL)) v = v->def->in[0];
    const uint64_t *known = map_get(&w->hashes, &v->id, sizeof v->id);
    if (known) return *known;
    const Tensor *t = type_elements(&v->type) <= MAX_COMPARED_ELEMENTS ? build_peek(&w->builder, v)
                                                                       : value_constant(v);
    const bool by_value = t && t->data;
    Sketch sketch = {.arena = w->scratch};
    if (by_value)
        sketch_word(&sketch, XXH3_64bits(t->data, (size_t)type_bytes(&t->type)));
    else
        sketch_result(w, &sketch, v, ALL);
    for (int i = 0; !by_value && i < v->def->n_in; i++) {
        Value *operand = v->def->in[i];
        sketch_word(&sketch, operand ? hash_constant(w, operand) : 0);
        if (operand) sketch_type(&sketch, &operand->type);
    }
    uint64_t hash = hash_of(&sketch);
    *map_slot(w->scratch, &w->hashes, &v->id, sizeof v->id) =
        COPY_ARRAY(w->scratch, uint64_t, &hash, 1);
    return hash;
}

/* ---- Dependences */

static void depend(Walk *w, RowDependence dependence) {
    if (!w->out.dependence.cause) w->out.dependence = dependence;
}

static void depend_on_other_rows(Walk *w, const Node *n) {
    depend(w,
           (RowDependence){"a row of its result may depend on other rows, or on its position", n});
}

static void depend_on_position(Walk *w, const Node *user, const char *operand) {
    depend(w,
           (RowDependence){arena_printf(w->module->arena,
                                        "what a row gets of %s depends on its position", operand),
                           user});
}

static void misplace_output(Walk *w, int index) {
    const Func *entry = module_main(w->module);
    depend(w, (RowDependence){.cause = "does not have the input's rows first",
                              .node = entry->body.results.at[index]->def,
                              .output = entry->result_names.at[index]});
}

/* More is needed of an input than one row. Its rows are followed back along the way by which that
 * need came, up to the op that does not keep them apart. */
static void blame_mixer(Walk *w, Need need) {
    for (Split s = ROWS_FIRST; need.parent >= 0; need = w->needs.at[need.parent]) {
        if (need.operand == PASSED_ON) continue;
        const Need *parent = &w->needs.at[need.parent];
        load_rule(&w->rule, need.user);
        FactorSplit work = split_of_work(&w->rule, need.user, INPUT_PORT(need.operand), s);
        s = split_of_port(&w->rule, RESULT_PORT(parent->value->index), work);
        if (!has_rows(s) || (has_rows(parent->split) && !has_rows(need.split))) {
            depend_on_other_rows(w, need.user);
            return;
        }
    }
    misplace_output(w, -1 - need.parent);
}

/* ---- The walk */

static int add_need(Walk *w, Need need) {
    PUSH(w->scratch, &w->needs, need);
    return w->needs.n - 1;
}

static uint64_t name_constant(Walk *w, Need need) {
    SingleRow found = single_row(w, need.value, need.split);
    if (found.row) return hash_constant(w, found.row);
    Arena *a = w->module->arena;
    depend_on_position(w, need.user ? need.user : found.source,
                       arena_printf(a, "the value from %s", node_label(a, found.source)));
    return 0;
}

/* A number that stands for what is needed, whatever the number of rows: the hash of a constant, or
 * else the place of its step, which is queued if it is new. */
static uint64_t name_need(Walk *w, Need need) {
    while (!w->constants[need.value->id] && need.value->def &&
           (need.value->def->op->flags & OP_VIEW)) {
        const Node *view = need.value->def;
        const Split *splits = operand_splits(w, need.value, need.split);
        if (!splits || !keeps_elements(need.value, need.split, splits[0])) break;
        need = (Need){
            .value = view->in[0], .split = splits[0], .parent = add_need(w, need), .user = view};
    }
    if (w->constants[need.value->id]) return name_constant(w, need);
    PartKey key = part_key(need.value, need.split);
    void **place = map_slot(w->scratch, &w->places, &key, sizeof key);
    if (!*place) {
        *place = COPY_ARRAY(w->scratch, int, &w->queue.n, 1);
        int index = add_need(w, need);
        PUSH(w->scratch, &w->queue, index);
    }
    return (uint64_t) * (const int *)*place;
}

static void sketch_need(Walk *w, Sketch *sketch, Need need) {
    sketch_word(sketch, need.value ? name_need(w, need) : UINT64_MAX);
    Type type = need.value ? one_row_type(need.value, need.split) : (Type){0};
    sketch_type(sketch, &type);
}

static void visit_input(Walk *w, Sketch *sketch, Need need) {
    sketch_word(sketch, (uint64_t)need.value->index);
    if (w->rows == 1) return;
    InputUse *use = &w->uses[need.value->index];
    Split s = need.split;
    if (*use == INPUT_UNKNOWN) *use = has_rows(s) ? INPUT_BY_ROW : INPUT_WHOLE;
    if (*use == INPUT_BY_ROW && !(has_rows(s) && s.axis == 0 && s.outer == 1 && s.inner == 1))
        blame_mixer(w, need);
    else if (*use == INPUT_WHOLE && has_rows(s) && need.parent < 0)
        misplace_output(w, -1 - need.parent);
    else if (*use == INPUT_WHOLE && has_rows(s))
        depend_on_position(w, need.user,
                           arena_printf(w->module->arena, "the input \"%s\"", need.value->name));
}

/* For a result of an `if` or `while`, or a value that a `while` carries. All rows take one way. */
static void visit_control(Walk *w, Sketch *sketch, int index, const Node *n) {
    const Need own = w->needs.at[index];
    Need condition = {.split = ALL, .parent = index, .user = n};
    Need passed = {.split = own.split, .parent = index, .user = n, .operand = PASSED_ON};
    sketch_word(sketch, (uintptr_t)n->op);
    sketch_word(sketch, own.value->def != NULL);
    for (int i = 0; i < n_conditions(n); i++) {
        condition.value = n->in[i];
        sketch_need(w, sketch, condition);
    }
    passed.value = node_input(n, n_conditions(n) + own.value->index);
    sketch_need(w, sketch, passed);
    for (int r = 0; r < n->n_regions; r++) {
        for (int i = 0; i < n->regions[r]->results.n - n->n_out; i++) {
            condition.value = n->regions[r]->results.at[i];
            sketch_need(w, sketch, condition);
        }
        passed.value = *yield_slot(n->regions[r], own.value->index);
        sketch_need(w, sketch, passed);
    }
}

static bool finds_quantisation_range(const Node *n) {
    const char *written = n->origin->loc.op;
    return node_is(n, &op_reduce) && written &&
           (same_text(written, op_DynamicQuantizeLinear.name) ||
            same_text(written, op_ms_DynamicQuantizeMatMul.name));
}

static void visit_op(Walk *w, Sketch *sketch, int index) {
    const Need own = w->needs.at[index];
    const Node *n = own.value->def;
    const Split *splits = operand_splits(w, own.value, own.split);
    if (!splits || n->n_regions) {
        depend_on_other_rows(w, n);
        return;
    }
    sketch_result(w, sketch, own.value, own.split);
    if (finds_quantisation_range(n)) {
        w->out.quantiser = n;
        PUSH(w->scratch, &w->ranges, own.value);
        return;
    }
    for (int i = 0; i < n->n_in; i++)
        sketch_need(
            w, sketch,
            (Need){
                .value = n->in[i], .split = splits[i], .parent = index, .user = n, .operand = i});
}

static void visit(Walk *w, int index) {
    const Value *v = w->needs.at[index].value;
    const Node *n = v->def ? v->def : v->region->owner;
    Sketch sketch = {.arena = w->scratch};
    if (!n && is_random_key(v))
        depend(w, (RowDependence){.cause = "it draws new random numbers for each batch",
                                  .node = w->needs.at[index].user});
    else if (!n)
        visit_input(w, &sketch, w->needs.at[index]);
    else if (n->op->syntax == SYNTAX_IF || n->op->syntax == SYNTAX_WHILE)
        visit_control(w, &sketch, index, n);
    else
        visit_op(w, &sketch, index);
    PUSH(w->module->arena, &w->out.steps,
         ((RowStep){hash_of(&sketch), n ? n : w->needs.at[index].user}));
}

/* The walk stops at a range. What that is taken from is compared only if it is needed elsewhere, as
 * it is where the quantised values are used. */
static void require_quantised_values(Walk *w) {
    bool *needed = NEW_ARRAY(w->scratch, bool, w->module->n_values);
    for (int i = 0; i < w->needs.n; i++) needed[w->needs.at[i].value->id] = true;
    for (int i = 0; i < w->ranges.n; i++) {
        const Node *reduction = w->ranges.at[i]->def;
        if (!needed[reduction->in[0]->id]) depend_on_other_rows(w, reduction);
    }
}

RowFunction row_function(Module *m, int64_t rows, InputUse *uses) {
    Arena *scratch = &m->cx->scratch;
    Walk w = {.module = m,
              .scratch = scratch,
              .rows = rows,
              .uses = uses,
              .constants = find_constants(m, ALL_CONSTANTS),
              .builder = {.cx = m->cx, .module = m, .region = NEW(scratch, Region)},
              .rule = {.arena = scratch},
              .out = {.rows = rows}};
    const ValueVec results = main_body(m)->results;
    int misshapen = -1;
    for (int i = 0; i < results.n; i++) {
        Value *v = results.at[i];
        bool fits = v->type.rank > 0 && v->type.dims[0] == rows;
        if (!fits && misshapen < 0) misshapen = i;
        Sketch sketch = {.arena = scratch};
        sketch_need(
            &w, &sketch,
            (Need){.value = v, .split = fits && rows > 1 ? ROWS_FIRST : ALL, .parent = -1 - i});
        PUSH(m->arena, &w.out.steps, ((RowStep){hash_of(&sketch), v->def}));
    }
    for (int i = 0; i < w.queue.n && !w.out.dependence.cause; i++) visit(&w, w.queue.at[i]);
    require_quantised_values(&w);
    if (misshapen >= 0) misplace_output(&w, misshapen);
    return w.out;
}

RowDependence row_functions_compare(Arena *a, const RowFunction *f, const RowFunction *g) {
    if (f->dependence.cause) return f->dependence;
    if (g->dependence.cause) return g->dependence;
    /* A step names those that it needs, so where the counts differ, so does a common step. */
    for (int i = 0; i < f->steps.n && i < g->steps.n; i++)
        if (f->steps.at[i].hash != g->steps.at[i].hash)
            return (RowDependence){
                arena_printf(
                    a,
                    "what it computes for a row changes with the number of rows, as from %" PRId64
                    " to %" PRId64,
                    f->rows, g->rows),
                f->steps.at[i].node ? f->steps.at[i].node : g->steps.at[i].node};
    return (RowDependence){0};
}
