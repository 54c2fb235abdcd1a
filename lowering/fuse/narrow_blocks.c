/* A product or a lookup of a constant `dequantise` reads its parts instead. Views and joins on the
 * way are repeated on the parts, if they leave each row whole. With --quantize, the float weights
 * of products first get parts of their own. A weight that any other op reads is widened at load,
 * and a notice says so. */
#include "lowering/fuse/narrow_blocks.h"

#include "lowering/graph.h"
#include "ops/quant/block_product.h"
#include "ops/quant/codes.h"

typedef struct {
    Value *parts[N_PARTS];
    BlockFormat format;
    const char *activations;
    int axis;      /* Of the float value: the one that its blocks lie along. */
    bool in_model; /* It has no other form. */
} Weight;

typedef struct {
    Lowering *lowering;
    Module *module;
    Arena *scratch;
    int n_known; /* Values with a higher id are new. The tables are by value id. */
    const bool *constants;
    const Weight **weights;
    int *to_quantise;  /* 1 + the axis. */
    Value **unrounded; /* Of a 16-bit lookup in a table that --quantize stores: the same in f32. */
    const Node *first_widening;
    int n_widenings;
} Narrower;

static const Weight *weight_of(const Narrower *w, const Value *v) {
    return v && v->id < w->n_known ? w->weights[v->id] : NULL;
}

static bool is_widening(const Node *n) {
    return node_is(n, &op_Cast) && dtype_is_half(n->in[0]->type.dtype) &&
           n->out[0]->type.dtype == DTYPE_F32;
}

/* The axis of the parts that stands for another axis of the value than the weight's own. */
static int part_axis(const Weight *weight, int axis) { return axis - (axis > weight->axis); }

/* ---- Views and joins, which return false if they would cut or mix rows */

static bool repeat_transpose(Builder *b, const Node *n, Weight *weight) {
    const Ints perm = node_ints(n, "perm");
    int64_t order[MAX_RANK];
    int count = 0, axis = 0;
    for (int i = 0; i < perm.n; i++)
        if (perm.at[i] == weight->axis)
            axis = i;
        else
            order[count++] = part_axis(weight, (int)perm.at[i]);
    order[count] = count;
    for (int i = 0; i < N_PARTS; i++)
        if (weight->parts[i] && weight->parts[i]->type.rank)
            weight->parts[i] = build_transpose(b, weight->parts[i], (Ints){order, perm.n});
    weight->axis = axis;
    return true;
}

static bool repeat_slice(Builder *b, const Node *n, Weight *weight) {
    const Ints starts = node_ints(n, "starts"), steps = node_ints(n, "steps");
    const Type *out = &n->out[0]->type;
    if (out->dims[weight->axis] != weight->format.depth || steps.at[weight->axis] != 1)
        return false;
    for (int axis = 0; axis < out->rank; axis++)
        for (int i = 0; i < N_PARTS && axis != weight->axis; i++)
            if (weight->parts[i] && weight->parts[i]->type.rank)
                weight->parts[i] =
                    build_slice_step(b, weight->parts[i], part_axis(weight, axis), starts.at[axis],
                                     out->dims[axis], steps.at[axis]);
    return true;
}

static bool repeat_reshape(Builder *b, const Node *n, Weight *weight) {
    const Type *in = &n->in[0]->type, *out = &n->out[0]->type;
    const int64_t before = dims_product(in->dims, 0, weight->axis);
    int axis = 0;
    while (axis < out->rank &&
           (dims_product(out->dims, 0, axis) != before || out->dims[axis] != weight->format.depth))
        axis++;
    if (axis == out->rank) return false;
    weight->axis = axis;
    int64_t dims[MAX_RANK];
    for (int i = 0; i < out->rank; i++)
        if (i != axis) dims[part_axis(weight, i)] = out->dims[i];
    for (int i = 0; i < N_PARTS; i++) {
        if (!weight->parts[i] || !weight->parts[i]->type.rank) continue;
        dims[out->rank - 1] = weight->parts[i]->type.dims[in->rank - 1];
        weight->parts[i] = build_reshape(b, weight->parts[i], (Ints){dims, out->rank});
    }
    return true;
}

static bool can_join(const Weight *x, const Weight *y) {
    const BlockFormat *f = &x->format, *g = y ? &y->format : NULL;
    bool same = g && x->axis == y->axis && f->gguf == g->gguf && f->codes == g->codes &&
                f->packed == g->packed && f->zero == g->zero && f->block == g->block &&
                same_text(x->activations, y->activations);
    for (int i = 0; same && i < N_PARTS; i++) {
        const Value *p = x->parts[i], *q = y->parts[i];
        same = p && q ? p->type.rank && q->type.rank && p->type.dtype == q->type.dtype : p == q;
    }
    return same;
}

static bool repeat_concat(const Narrower *w, Builder *b, const Node *n, Weight *weight) {
    const int axis = (int)node_int(n, "axis", 0);
    for (int k = 0; k < n->n_in; k++)
        if (axis == weight->axis || !can_join(weight, weight_of(w, n->in[k]))) return false;
    Value **pieces = NEW_ARRAY(w->scratch, Value *, n->n_in);
    for (int i = 0; i < N_PARTS && weight->parts[i]; i++) {
        for (int k = 0; k < n->n_in; k++) pieces[k] = weight_of(w, n->in[k])->parts[i];
        weight->parts[i] = build_concat(b, (Values){pieces, n->n_in}, part_axis(weight, axis));
    }
    return true;
}

static bool repeat(const Narrower *w, Builder *b, const Node *n, Weight *weight) {
    if (node_is(n, &op_Transpose)) return repeat_transpose(b, n, weight);
    if (node_is(n, &op_slice)) return repeat_slice(b, n, weight);
    if (node_is(n, &op_reshape)) return repeat_reshape(b, n, weight);
    if (node_is(n, &op_Concat)) return repeat_concat(w, b, n, weight);
    return is_widening(n);
}

/* ---- Products and lookups */

/* An 8-bit weight that no integer product has taken, since the other operand is a float. It is one
 * block along any axis that its scale and zero point are the same along. */
static bool weight_in_bytes(const Narrower *w, Builder *b, const Value *v, int axis, Weight *out) {
    const Node *n = v->def;
    if (!node_is(n, &op_from_bytes) || v->id >= w->n_known || !w->constants[v->id] || v->layout ||
        !same_shape(&n->in[0]->type, &v->type) || type_elements(&v->type) == 0)
        return false;
    Type rows = v->type;
    rows.dims[axis] = 1;
    if (!broadcasts_to(&n->in[1]->type, &rows) || !broadcasts_to(&n->in[2]->type, &rows))
        return false;
    const int64_t depth = v->type.dims[axis];
    *out = (Weight){.format = {.codes = n->in[0]->type.dtype, .block = depth, .depth = depth},
                    .activations = "f32",
                    .axis = axis};
    for (int i = 0; i < N_PARTS; i++) {
        Value *part = build_code_bytes(b, n->in[i]);
        if (i != PART_CODES) part = build_expand(b, part, DIMS_OF(&rows));
        out->parts[i] = build_move_axis(b, part, axis, rows.rank - 1);
    }
    return true;
}

/* The weight that `v` is, with its blocks along `axis`; false if there is none. Under a single
 * scale they can lie along any. */
static bool weight_along(const Narrower *w, Builder *b, const Value *v, int axis, Weight *out) {
    const Weight *weight = weight_of(w, v);
    if (!weight) return weight_in_bytes(w, b, v, axis, out);
    *out = *weight;
    if (weight->axis == axis) return true;
    for (int i = PART_SCALES; i < N_PARTS; i++)
        if (weight->parts[i] ? weight->parts[i]->type.rank : i == PART_SCALES) return false;
    const int last = v->type.rank - 1;
    Value *codes = build_move_axis(b, weight->parts[PART_CODES], last, weight->axis);
    out->parts[PART_CODES] = build_move_axis(b, codes, axis, last);
    out->format.block = out->format.depth = v->type.dims[axis];
    out->axis = axis;
    return true;
}

static Value *build_reader(const Narrower *w, Builder *b, const OpDef *op, Value *x,
                           const Weight *weight, Value *chosen) {
    const char *asked = w->lowering->options->activations;
    Value *in[] = {x, weight->parts[0], weight->parts[1], weight->parts[2], chosen};
    Values given = {in, COUNT_OF(in)};
    while (!in[given.n - 1]) given.n--;
    const char *activations = op == &op_quant_gather ? NULL : asked ? asked : weight->activations;
    return build(b, op, given, block_attrs(w->scratch, &weight->format, activations));
}

static Value *build_swapped(Builder *b, Value *x) {
    return x->type.rank < 2 ? x : build_move_axis(b, x, x->type.rank - 1, x->type.rank - 2);
}

static Value *build_product(const Narrower *w, Builder *b, const Node *n) {
    Weight weight;
    Value *left = n->in[0], *right = n->in[1], *chosen = node_input(n, 2);
    const int rank = chosen ? 3 : 2;
    if (right->type.rank == rank && weight_along(w, b, right, rank - 2, &weight))
        return build_reader(w, b, &op_quant_matmul, left, &weight, chosen);
    if (chosen || left->type.rank != 2 || !weight_along(w, b, left, 1, &weight)) return NULL;
    return build_swapped(
        b, build_reader(w, b, &op_quant_matmul, build_swapped(b, right), &weight, NULL));
}

/* The rows of a matrix come from its packed form. Of any other weight, the parts are looked up. */
static Value *build_lookup(const Narrower *w, Builder *b, const Node *n) {
    const Value *table = n->in[0];
    const int axis = (int)node_int(n, "axis", 0), added = n->in[1]->type.rank - 1;
    Weight weight;
    if (table->type.rank == 2 && axis == 0 && weight_along(w, b, table, 1, &weight))
        return build_reader(w, b, &op_quant_gather, n->in[1], &weight, NULL);
    if (!weight_of(w, table)) return NULL;
    weight = *weight_of(w, table);
    if (axis == weight.axis || !weight.in_model) return NULL;
    for (int i = 0; i < N_PARTS; i++)
        if (weight.parts[i] && weight.parts[i]->type.rank)
            weight.parts[i] = build_gather(b, weight.parts[i], n->in[1], part_axis(&weight, axis));
    Value *rows = build_dequantised(b, &weight.format, weight.parts, NULL);
    return build_move_axis(b, rows, rows->type.rank - 1,
                           weight.axis + (axis < weight.axis ? added : 0));
}

static bool is_float_product(const Node *n) {
    return NODE_IS_ANY(n, &op_MatMul, &op_GroupedMatMul) && n->out[0]->type.dtype == DTYPE_F32;
}

/* What stands for the result of `n` and reads no widened weight; NULL if nothing does. */
static Value *build_replacement(const Narrower *w, Builder *b, const Node *n) {
    if (is_float_product(n)) return build_product(w, b, n);
    if (is_widening(n) && n->in[0]->id < w->n_known) return w->unrounded[n->in[0]->id];
    if (!node_is(n, &op_Gather)) return NULL;
    Value *rows = build_lookup(w, b, n);
    if (!rows || rows->type.dtype == n->out[0]->type.dtype) return rows;
    w->unrounded[n->out[0]->id] = rows;
    return build_cast(b, rows, n->out[0]->type.dtype);
}

/* ---- --quantize */

/* Marks the value that a product's weight is a transpose or a widening of, so that a table which is
 * tied to it shares its blocks. */
static void mark_for_quantising(Narrower *w, const Node *product) {
    const Value *v = product->in[1];
    int axis = v->type.rank - 2;
    if (!w->constants[v->id] || v->type.rank != (node_input(product, 2) ? 3 : 2)) return;
    for (; node_is(v->def, &op_Transpose) || is_widening(v->def); v = v->def->in[0])
        if (node_is(v->def, &op_Transpose)) axis = (int)node_ints(v->def, "perm").at[axis];
    if (!node_is(v->def, &op_from_bytes)) w->to_quantise[v->id] = 1 + axis;
}

static bool quantise(const Narrower *w, Node *n, Value *v, Weight *out) {
    const QuantFormat *format = quant_format_named(w->lowering->options->quantize);
    const int axis = w->to_quantise[v->id] - 1;
    if (v->type.dims[axis] % format->elements) return false;
    Builder b = builder_before(w->module, n);
    b.before = n->next;
    Value *rows = build_move_axis(&b, v, axis, v->type.rank - 1);
    *out =
        (Weight){.parts = {build(&b, &op_quantise, VALUES(rows),
                                 ATTRS(STRING_ATTR("format", format->name)))},
                 .format = {.gguf = format, .block = format->elements, .depth = v->type.dims[axis]},
                 .activations = "int8",
                 .axis = axis};
    return true;
}

/* ---- The pass */

static Weight weight_in_model(const Node *dequantise) {
    Weight weight = {.format = block_format(dequantise),
                     .activations = node_string(dequantise, "activations", "f32"),
                     .axis = dequantise->out[0]->type.rank - 1,
                     .in_model = true};
    for (int i = 0; i < dequantise->n_in; i++) weight.parts[i] = dequantise->in[i];
    return weight;
}

/* The split of the codes for one along the weight's rows. Whole, unless it can fall between blocks;
 * a product then cuts the rows as its other operand is cut. */
static Split split_between_blocks(const Weight *weight, Split s) {
    const Type *codes = &weight->parts[PART_CODES]->type;
    const int64_t depth = weight->format.depth, length = codes->dims[codes->rank - 1];
    const int64_t unit = max_i64(weight->format.block, DEPTH_UNIT);
    const int64_t inner = s.inner % unit ? unit : s.inner;
    if (s.outer != 1 || (weight->format.gguf && unit > DEPTH_UNIT) || depth == 0 || depth % inner ||
        length % (depth / inner))
        return (Split){.kind = SPLIT_WHOLE};
    return (Split){
        .kind = SPLIT_AXIS, .axis = codes->rank - 1, .outer = 1, .inner = length / (depth / inner)};
}

/* A layout that the program states for the weight passes to its codes. */
static void take_layout(Builder *b, const Value *v, Weight *weight) {
    Layout layout = {.mesh = v->layout->mesh};
    Value *codes = weight->parts[PART_CODES];
    for (int d = 0; d < layout.mesh->n_dims; d++) {
        Split s = v->layout->splits[d];
        if (s.kind != SPLIT_AXIS) continue;
        layout.splits[d] = s;
        layout.splits[d].axis = part_axis(weight, s.axis);
        if (s.axis == weight->axis) layout.splits[d] = split_between_blocks(weight, s);
        if (layout.splits[d].kind == SPLIT_WHOLE) return;
    }
    const Site site = {
        .region = b->region, .before = b->before, .origin = b->origin, .fork = b->fork};
    Value *placed = add_value(b->module, site, &op_reshape, VALUES(codes), NO_ATTRS, &codes->type,
                              layout_keep(b->module, layout));
    placed->def->mesh = b->mesh;
    weight->parts[PART_CODES] = placed;
}

static void note_widening(Narrower *w, const Node *n) {
    if (w->n_widenings++ == 0) w->first_widening = n;
}

static bool follow_weight(Narrower *w, Node *n, Weight *weight) {
    Builder b = builder_before(w->module, n);
    if (node_is(n, &op_dequantise))
        *weight = weight_in_model(n);
    else if (n->n_in && weight_of(w, n->in[0]))
        *weight = *weight_of(w, n->in[0]);
    else
        return false;
    if (!node_is(n, &op_dequantise) && !repeat(w, &b, n, weight)) return false;
    if (n->out[0]->layout) take_layout(&b, n->out[0], weight);
    return true;
}

static void visit(Narrower *w, Node *n) {
    Value *result = n->n_out == 1 && n->out[0]->id < w->n_known ? n->out[0] : NULL;
    const bool constant = result && w->constants[result->id];
    Weight weight;
    if (constant && (follow_weight(w, n, &weight) ||
                     (w->to_quantise[result->id] && quantise(w, n, result, &weight)))) {
        w->weights[result->id] = COPY_ARRAY(w->scratch, Weight, &weight, 1);
        w->lowering->unchanged = false;
        return;
    }
    Builder b = builder_before(w->module, n);
    Value *replacement = result ? build_replacement(w, &b, n) : NULL;
    if (replacement) {
        if (result->layout) replacement->layout = result->layout;
        value_replace(result, replacement);
        w->lowering->unchanged = false;
        return;
    }
    bool widens = constant && node_is(n, &op_dequantise);
    for (int i = 0; i < n->n_in; i++)
        widens |= weight_of(w, n->in[i]) && weight_of(w, n->in[i])->in_model;
    if (widens) note_widening(w, n);
}

static void note_unquantised(const Narrower *w, const NodeVec *products) {
    const Node *first = NULL;
    int count = 0;
    for (int i = products->n - 1; i >= 0; i--)
        if (!products->at[i]->out[0]->forward) first = products->at[i], count++;
    const char *format = w->lowering->options->quantize;
    if (products->n == 0)
        ctx_notice(w->module->cx, "--quantize %s has no effect: no product has constant weights",
                   format);
    else if (count)
        ctx_notice(w->module->cx,
                   "--quantize %s leaves the weights of %d product%s as they are, first at %s: it "
                   "takes matrices whose inner size is a multiple of %d",
                   format, count, plural(count), node_label(w->scratch, first), DEPTH_UNIT);
}

/* Gradients are built from f32 products. */
static Status leave_for_gradients(const Narrower *w) {
    if (w->lowering->options->quantize)
        return FAIL(w->module->cx, STATUS_USAGE, NO_LOC, "--quantize cannot go with gradients");
    EACH_NESTED_NODE(n, main_body(w->module)) {
        if (!node_is(n, &op_dequantise) || !w->constants[n->out[0]->id]) continue;
        ctx_notice(w->module->cx,
                   "quantised weights are widened to f32, since gradients need that");
        break;
    }
    return STATUS_OK;
}

Status narrow_blocks(Lowering *l) {
    Module *m = l->module;
    Arena *scratch = &l->cx->scratch;
    Narrower w = {.lowering = l,
                  .module = m,
                  .scratch = scratch,
                  .n_known = m->n_values,
                  .constants = find_constants(m, ALL_CONSTANTS),
                  .weights = NEW_ARRAY(scratch, const Weight *, m->n_values),
                  .to_quantise = NEW_ARRAY(scratch, int, m->n_values),
                  .unrounded = NEW_ARRAY(scratch, Value *, m->n_values)};
    if (m->wrt.n || l->options->grad.n) return leave_for_gradients(&w);
    NodeVec nodes = {0}, products = {0};
    EACH_NESTED_NODE(n, main_body(m)) {
        PUSH(scratch, &nodes, n);
        if (!l->options->quantize || !is_float_product(n) || w.constants[n->out[0]->id] ||
            !w.constants[n->in[1]->id])
            continue;
        PUSH(scratch, &products, n);
        mark_for_quantising(&w, n);
    }
    for (int i = 0; i < nodes.n; i++) visit(&w, nodes.at[i]);
    module_resolve(m);
    if (l->options->quantize) note_unquantised(&w, &products);
    if (w.n_widenings)
        ctx_notice(l->cx,
                   "quantised weights are widened to f32 for %d op%s, first for %s: only products "
                   "and lookups of whole rows read them as they are",
                   w.n_widenings, plural(w.n_widenings), node_label(scratch, w.first_widening));
    return STATUS_OK;
}
