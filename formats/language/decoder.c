/* Nodes are named after their weights, so messages and globs use the names that the files have. */
#include "formats/language/decoder.h"

#include <math.h>

#include "ir/verify.h"
#include "ops/registry.h"
#include "ops/shape.h"

enum { MAX_ROTARIES = 2 };

typedef struct {
    const Rotary *rotary;
    Value *cosines, *sines;
} Angles;

typedef struct {
    const Decoder *d;
    const Weights *weights;
    Module *module;
    Region *body;
    Status status;     /* The first failure. After it, values may be NULL. */
    const char *layer; /* What the names in the present layer start with. */
    const char *scope; /* The name that new nodes get. */
    Value *positions;  /* f32[batch,seq,1] */
    Angles angles[MAX_ROTARIES];
} Emitter;

static bool has(const Emitter *e, unsigned switches) { return e->d->switches & switches; }

static const char *joined(const Emitter *e, const char *first, const char *second) {
    return arena_printf(e->module->arena, "%s%s", first, second);
}

static const char *part_name(const Emitter *e, Part part) {
    return joined(e, part > PART_LAYER ? e->layer : "", e->d->names.of[part]);
}

/* ---- Nodes */

static Node *add_node(Emitter *e, const OpDef *op, Values in, Attrs attrs, int n_out) {
    Loc loc = {.file = e->module->path, .node = e->scope, .op = op->name};
    Node *n = node_new(e->module, op, origin_new(e->module, loc), in, attrs, n_out);
    node_insert(e->body, NULL, n);
    return n;
}

static Value *emit(Emitter *e, const OpDef *op, Values in, Attrs attrs) {
    return add_node(e, op, in, attrs, 1)->out[0];
}

static Value *emit2(Emitter *e, const OpDef *op, Value *x, Value *y) {
    return emit(e, op, VALUES(x, y), NO_ATTRS);
}

static Value *emit_ints(Emitter *e, Ints list) {
    return emit(e, &op_Constant, NO_VALUES, ATTRS(INTS_ATTR("value_ints", list.at, list.n)));
}

static Value *emit_with(Emitter *e, const OpDef *op, Value *x, double number) {
    return emit2(e, op, x,
                 emit(e, &op_Constant, NO_VALUES, ATTRS(FLOAT_ATTR("value_float", number))));
}

/* A 0 keeps the length that the axis has. */
static Value *emit_reshape(Emitter *e, Value *x, Ints dims) {
    return emit2(e, &op_Reshape, x, emit_ints(e, dims));
}

static Value *emit_as_f32(Emitter *e, Value *x) {
    return emit(e, &op_Cast, VALUES(x), ATTRS(INT_ATTR("to", DTYPE_F32)));
}

static Value *named(Value *v, const char *name) {
    v->name = name;
    return v;
}

/* ---- Weights */

static Status check_weight(const Emitter *e, const char *name, const Weight *w, Ints dims) {
    Ctx *cx = e->module->cx;
    if (!w) return REFUSE(cx, FILE_LOC(e->d->path), "lacks the tensor \"%s\"", name);
    Loc loc = FILE_LOC(w->stored.file->path);
    if (w->shape.rank != dims.n ||
        memcmp(w->shape.dims, dims.at, (size_t)dims.n * sizeof *dims.at) != 0)
        return REFUSE(cx, loc, "the tensor \"%s\" has the shape %s, but the settings imply %s",
                      name, ints_text(&cx->scratch, DIMS_OF(&w->shape)),
                      ints_text(&cx->scratch, dims));
    if (!w->format && !dtype_is_float(w->stored.type.dtype))
        return REFUSE(cx, loc, "the tensor \"%s\" is %s, but must hold floats", name,
                      dtype_name(w->stored.type.dtype));
    return STATUS_OK;
}

/* In f32. If it is `stackable`, it gets a first axis of length 1. */
static Value *emit_tensor(Emitter *e, const char *name, Ints dims, bool stackable) {
    Weight *w = weights_find(e->weights, name);
    if (e->status == STATUS_OK) e->status = check_weight(e, name, w, dims);
    if (e->status != STATUS_OK) return NULL;
    w->is_used = true;
    Type shape = {.dtype = w->stored.type.dtype, .rank = dims.n + stackable, .dims = {1}};
    memcpy(shape.dims + stackable, dims.at, (size_t)dims.n * sizeof *dims.at);
    Tensor *stored = COPY_ARRAY(e->module->arena, Tensor, &w->stored, 1);
    if (!w->format) stored->type = shape;

    const char *scope = e->scope;
    e->scope = name;
    Value *v = named(emit(e, &op_Constant, NO_VALUES, ATTRS(TENSOR_ATTR("value", stored))), name);
    v->def->origin =
        origin_new(e->module, (Loc){.file = e->module->path, .node = name, .op = "initializer"});
    if (w->format)
        v = emit(e, &op_DequantizePacked, VALUES(v),
                 ATTRS(STRING_ATTR("format", joined(e, "gguf:", w->format->name)),
                       INTS_ATTR("shape", shape.dims, shape.rank),
                       INT_ATTR("output_dtype", DTYPE_F32), STRING_ATTR("activations", "int8")));
    else if (shape.dtype != DTYPE_F32)
        v = emit_as_f32(e, v);
    e->scope = scope;
    return v;
}

/* Also names the nodes that follow. */
static Value *emit_weight(Emitter *e, Part part, Ints dims) {
    e->scope = part_name(e, part);
    return emit_tensor(e, joined(e, e->scope, ".weight"), dims, false);
}

static Value *emit_rows(Emitter *e, Value *matrix, int64_t first, int64_t count) {
    Value *start = emit_ints(e, INTS(first)), *end = emit_ints(e, INTS(first + count));
    return emit(e, &op_Slice, VALUES(matrix, start, end), NO_ATTRS);
}

/* [experts, rows, columns], from one tensor or from one for each expert. */
static Value *emit_experts(Emitter *e, Part all, Part each, int64_t rows, int64_t columns) {
    const int64_t count = e->d->experts;
    if (weights_find(e->weights, joined(e, part_name(e, all), ".weight")))
        return emit_weight(e, all, INTS(count, rows, columns));
    const char *pattern = part_name(e, each), *mark = strchr(pattern, '#');
    Value **parts = NEW_ARRAY(e->weights->arena, Value *, count);
    for (int i = 0; i < count && e->status == STATUS_OK; i++) {
        const char *name = arena_printf(e->module->arena, "%.*s%d%s.weight", (int)(mark - pattern),
                                        pattern, i, mark + 1);
        parts[i] = emit_tensor(e, name, INTS(rows, columns), true);
    }
    e->scope = part_name(e, all);
    return emit(e, &op_Concat, (Values){parts, (int)count}, ATTRS(INT_ATTR("axis", 0)));
}

/* ---- Layers */

/* `matrix` is [out, in]. */
static Value *emit_product(Emitter *e, Value *x, Value *matrix) {
    return emit2(e, &op_MatMul, x, emit(e, &op_Transpose, VALUES(matrix), NO_ATTRS));
}

static Value *emit_linear(Emitter *e, Part part, Value *x, int64_t in, int64_t out) {
    Value *y = emit_product(e, x, emit_weight(e, part, INTS(out, in)));
    if (e->d->has_bias[part])
        y = emit2(e, &op_Add, y, emit_tensor(e, joined(e, e->scope, ".bias"), INTS(out), false));
    return named(y, e->scope);
}

/* Products of one input with the parts from `first` on, whose matrices may be rows of `fused`. */
static void emit_projections(Emitter *e, Part first, Part fused, Value *x, Ints widths,
                             Value **out) {
    int64_t total = 0, row = 0;
    for (int i = 0; i < widths.n; i++) total += widths.at[i];
    Value *all = has(e, FAMILY_FUSED) ? emit_weight(e, fused, INTS(total, e->d->width)) : NULL;
    for (int i = 0; i < widths.n; row += widths.at[i++])
        out[i] = has(e, FAMILY_FUSED)
                     ? emit_product(e, x, emit_rows(e, all, row, widths.at[i]))
                     : emit_linear(e, (Part)(first + i), x, e->d->width, widths.at[i]);
}

static Value *emit_norm(Emitter *e, Part part, Value *x, int64_t width) {
    Value *scale = emit_weight(e, part, INTS(width));
    if (has(e, FAMILY_NORMS_ADD_ONE)) scale = emit_with(e, &op_Add, scale, 1);
    return named(emit(e, &op_RMSNormalization, VALUES(x, scale),
                      ATTRS(FLOAT_ATTR("epsilon", e->d->epsilon))),
                 e->scope);
}

/* They are computed for the tokens at hand, once for all layers, so no table spans the context. */
static const Angles *angles_for(Emitter *e, const Rotary *rotary) {
    Angles *a = &e->angles[e->angles[0].rotary && e->angles[0].rotary != rotary];
    if (a->rotary == rotary) return a;
    e->scope = "rotary";
    Value *frequencies =
        emit(e, &op_Constant, NO_VALUES,
             ATTRS(FLOATS_ATTR("value_floats", rotary->frequencies, (int)rotary->pairs)));
    Value *radians = emit2(e, &op_Mul, e->positions, frequencies);
    a->rotary = rotary;
    a->cosines = emit(e, &op_Cos, VALUES(radians), NO_ATTRS);
    a->sines = emit(e, &op_Sin, VALUES(radians), NO_ATTRS);
    if (rotary->gain == 1) return a;
    a->cosines = emit_with(e, &op_Mul, a->cosines, rotary->gain);
    a->sines = emit_with(e, &op_Mul, a->sines, rotary->gain);
    return a;
}

static Value *emit_attention(Emitter *e, const DecoderLayer *layer, Value *x) {
    const Decoder *d = e->d;
    const Angles *angles = angles_for(e, layer->rotary);
    const int64_t inner = d->heads * d->head_size, shared = d->kv_heads * d->head_size;
    Value *qkv[3];
    emit_projections(e, PART_QUERY, PART_QKV, x, INTS(inner, shared, shared), qkv);
    const char *name = joined(e, e->layer, "attention");
    for (int i = 0; i < 3; i++) {
        e->scope = name;
        qkv[i] = emit_reshape(e, qkv[i], INTS(0, 0, i ? d->kv_heads : d->heads, d->head_size));
        if (i == 2) break;
        if (has(e, FAMILY_HEAD_NORMS))
            qkv[i] = emit_norm(e, i ? PART_KEY_NORM : PART_QUERY_NORM, qkv[i], d->head_size);
        qkv[i] = emit(e, &op_rotate, VALUES(qkv[i], angles->cosines, angles->sines),
                      ATTRS(INT_ATTR("interleaved", has(e, FAMILY_ADJACENT_PAIRS))));
    }
    Node *n = add_node(e, &op_causal_attention, (Values){qkv, 3},
                       ATTRS(FLOAT_ATTR("scale", d->score_scale), INT_ATTR("cache", DTYPE_F16)), 1);
    if (layer->window) node_set_attr(e->module->arena, n, INT_ATTR("window", layer->window));
    Value *y = named(emit_reshape(e, n->out[0], INTS(0, 0, inner)), name);
    return emit_linear(e, PART_ATTENTION_OUTPUT, y, inner, d->width);
}

static Value *emit_gated(Emitter *e, Value *gate, Value *up) {
    if (!has(e, FAMILY_GELU)) return emit2(e, &op_SwiGLU, gate, up);
    return emit(e, &op_GeGLU, VALUES(gate, up), ATTRS(STRING_ATTR("approximate", "tanh")));
}

static Value *emit_feed_forward(Emitter *e, Value *x) {
    const Decoder *d = e->d;
    Value *halves[2];
    emit_projections(e, PART_GATE, PART_GATE_UP, x, INTS(d->ffn_width, d->ffn_width), halves);
    return emit_linear(e, PART_DOWN, emit_gated(e, halves[0], halves[1]), d->ffn_width, d->width);
}

static Value *emit_grouped(Emitter *e, Value *x, Value *matrices, Value *chosen) {
    return emit(e, &op_GroupedMatMul, VALUES(x, matrices, chosen), ATTRS(INT_ATTR("transB", 1)));
}

/* Each row's experts, and their shares. Shares that add up to 1 need only the chosen scores. */
static Value *emit_routing(Emitter *e, Value *rows, Value **shares) {
    const Decoder *d = e->d;
    Value *scores = emit_linear(e, PART_ROUTER, rows, d->width, d->experts);
    if (!has(e, FAMILY_RENORMALISES)) scores = emit(e, &op_Softmax, VALUES(scores), NO_ATTRS);
    Node *top =
        add_node(e, &op_TopK, VALUES(scores, emit_ints(e, INTS(d->chosen_experts))), NO_ATTRS, 2);
    *shares = top->out[0];
    if (has(e, FAMILY_RENORMALISES)) *shares = emit(e, &op_Softmax, VALUES(*shares), NO_ATTRS);
    return named(top->out[1], joined(e, e->layer, "experts"));
}

static Value *emit_mixture(Emitter *e, Value *x) {
    const Decoder *d = e->d;
    const int64_t width = d->width, inner = d->expert_width;
    Value *rows = emit_reshape(e, x, INTS(-1, width)), *shares = NULL;
    Value *chosen = emit_routing(e, rows, &shares);
    Value *gate = emit_grouped(
        e, rows, emit_experts(e, PART_EXPERTS_GATE, PART_EXPERT_GATE, inner, width), chosen);
    Value *up = emit_grouped(
        e, rows, emit_experts(e, PART_EXPERTS_UP, PART_EXPERT_UP, inner, width), chosen);
    shares = emit_reshape(e, shares, INTS(0, 0, 1));
    Value *y = emit2(e, &op_Mul, emit_gated(e, gate, up), shares);

    /* Here each choice has an input of its own, and so is a row. */
    Value *down = emit_experts(e, PART_EXPERTS_DOWN, PART_EXPERT_DOWN, width, inner);
    chosen = emit_reshape(e, chosen, INTS(-1, 1));
    y = emit_grouped(e, emit_reshape(e, y, INTS(-1, inner)), down, chosen);
    y = emit_reshape(e, y, INTS(-1, d->chosen_experts, width));
    y = emit(e, &op_ReduceSum, VALUES(y, emit_ints(e, INTS(1))), ATTRS(INT_ATTR("keepdims", 0)));
    return emit2(e, &op_Reshape, y, emit(e, &op_Shape, VALUES(x), NO_ATTRS));
}

static Value *emit_residual(Emitter *e, Part norm, Value *x, Value *y) {
    return emit2(e, &op_Add, x, has(e, FAMILY_POST_NORMS) ? emit_norm(e, norm, y, e->d->width) : y);
}

static Value *emit_layer(Emitter *e, int index, Value *x) {
    const Decoder *d = e->d;
    const DecoderLayer *layer = &d->layers[index];
    const char *name = arena_printf(e->module->arena, "%s.%d", d->names.of[PART_LAYER], index);
    e->layer = joined(e, name, ".");
    Value *y = emit_attention(e, layer, emit_norm(e, PART_ATTENTION_NORM, x, d->width));
    x = emit_residual(e, PART_POST_ATTENTION_NORM, x, y);
    y = emit_norm(e, PART_FFN_NORM, x, d->width);
    y = layer->has_experts ? emit_mixture(e, y) : emit_feed_forward(e, y);
    return named(emit_residual(e, PART_POST_FFN_NORM, x, y), name);
}

static Value *emit_logits(Emitter *e, Value *ids) {
    const Decoder *d = e->d;
    e->scope = "positions";
    Value *positions = emit_as_f32(e, emit(e, &op_positions, VALUES(ids), NO_ATTRS));
    e->positions = emit_reshape(e, positions, INTS(0, 0, 1));

    Value *table = emit_weight(e, PART_EMBEDDING, INTS(d->vocabulary, d->width));
    Value *x = emit2(e, &op_Gather, table, ids);
    if (has(e, FAMILY_SCALED_EMBEDDING)) x = emit_with(e, &op_Mul, x, sqrt((double)d->width));
    named(x, e->scope);
    for (int i = 0; i < d->n_layers && e->status == STATUS_OK; i++) x = emit_layer(e, i, x);
    x = emit_norm(e, PART_FINAL_NORM, x, d->width);

    e->scope = part_name(e, PART_OUTPUT);
    x = has(e, FAMILY_TIED) ? emit_product(e, x, table)
                            : emit_linear(e, PART_OUTPUT, x, d->width, d->vocabulary);
    if (d->logit_cap == 0) return x;
    x = emit(e, &op_Tanh, VALUES(emit_with(e, &op_Div, x, d->logit_cap)), NO_ATTRS);
    return emit_with(e, &op_Mul, x, d->logit_cap);
}

/* ---- The module */

static Status check_description(Ctx *cx, const Decoder *d) {
    Loc loc = FILE_LOC(d->path);
    if (d->heads % d->kv_heads)
        return REFUSE(cx, loc,
                      "its %" PRId64 " heads cannot share %" PRId64 " key-value heads equally",
                      d->heads, d->kv_heads);
    for (int i = 0; i < d->n_layers; i++) {
        const Rotary *r = d->layers[i].rotary;
        bool is_finite = isfinite((float)r->gain);
        for (int64_t k = 0; k < r->pairs; k++) is_finite &= isfinite((float)r->frequencies[k]);
        if (!is_finite) return REFUSE(cx, loc, "its rotary settings give no finite angles");
        if (r->pairs < 1 || 2 * r->pairs > d->head_size)
            return REFUSE(cx, loc, "cannot rotate %" PRId64 " of a head's %" PRId64 " elements",
                          2 * r->pairs, d->head_size);
    }
    return STATUS_OK;
}

static Status check_all_used(Ctx *cx, const Weights *weights) {
    for (int i = 0; i < weights->all.n; i++) {
        const Weight *w = weights->all.at[i];
        if (!w->is_used)
            return REFUSE(cx, FILE_LOC(w->stored.file->path),
                          "has the tensor \"%s\", for which the model's family and settings have "
                          "no use",
                          w->name);
    }
    return STATUS_OK;
}

Status decoder_build(Ctx *cx, const Decoder *d, const Weights *weights, Module **out) {
    TRY(check_description(cx, d));
    Module *m = module_new(cx, all_ops(), d->path);
    m->opset = OPSET_NEWEST;
    m->language.context_length = d->language.context_length;
    for (int i = 0; i < d->language.end_tokens.n; i++)
        if (d->language.end_tokens.at[i] < d->vocabulary)
            PUSH(m->arena, &m->language.end_tokens, d->language.end_tokens.at[i]);

    Func *func = NULL;
    TRY(module_add_func(m, "main", FILE_LOC(m->path), &func));
    const int64_t batch = module_symbol_dim(m, "batch"), seq = module_symbol_dim(m, "seq");
    const Type ids = {.dtype = DTYPE_I64, .rank = 2, .dims = {batch, seq}};
    const Type logits = {.dtype = DTYPE_F32, .rank = 3, .dims = {batch, seq, d->vocabulary}};
    Emitter e = {.d = d, .weights = weights, .module = m, .body = &func->body};
    Value *result = emit_logits(&e, region_add_arg(m, e.body, &ids, "input_ids"));
    TRY(e.status);
    TRY(check_all_used(cx, weights));
    PUSH(m->arena, &func->body.results, named(result, "logits"));
    PUSH(m->arena, &func->result_names, "logits");
    PUSH(m->arena, &m->stated_outputs, (NamedTensor){"logits", {logits}});
    *out = m;
    return verify_module(m);
}
