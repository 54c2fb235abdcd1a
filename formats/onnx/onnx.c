/* Turns ONNX graphs into regions, node for node, and inlines the model's own functions.
 *
 * Nodes may come in any order, so a graph is read in two steps: one declares every value, and the
 * next connects the operands and reads the subgraphs. */
#include "formats/onnx/onnx.h"

#include "formats/onnx/onnx_scope.h"
#include "formats/protobuf/wire.h"
#include "formats/sniff.h"
#include "ir/verify.h"
#include "ops/registry.h"

/* Before this IR version every initializer had to be listed as an input. */
enum { IR_VERSION_WITH_DEFAULTS = 4 };

/* A node that is declared, but not yet connected. */
typedef struct {
    Node *node;
    Origin *origin;
    const Onnx__Node *proto;
    const Scope *scope;
    bool has_scope_name;
} Pending;

typedef struct {
    Importer *im;
    Region *region;
    VEC(Pending) pending;
} GraphReader;

/* Declaring */

static Status declare_nodes(GraphReader *g, Scope *scope, Onnx__Node *const *nodes, size_t n);

static int without_trailing_blanks(char *const *names, size_t n) {
    while (n > 0 && !*names[n - 1]) n--;
    return (int)n;
}

/* ONNX forbids the two together, but exporters write both, and runtimes then follow auto_pad. */
static void note_overridden_pads(Importer *im, const Node *n) {
    const Attr *mode = node_attr(n, "auto_pad"), *pads = node_attr(n, "pads");
    if (!mode || mode->kind != ATTR_STRING || !*mode->s || same_text(mode->s, "NOTSET")) return;
    for (int i = 0; pads && pads->kind == ATTR_INTS && i < pads->n && !im->noted_pads; i++) {
        if (pads->ints[i] == 0) continue;
        ctx_notice(im->cx, "%s: pads has no effect beside auto_pad, here or in any later node",
                   loc_text(im->scratch, node_loc(n)));
        im->noted_pads = true;
    }
}

/* Turns a Constant that holds the bytes of a tensor of a coded type into that tensor. */
static void unpack_constant(Module *m, Node *n, const Onnx__Tensor *proto) {
    Node *bytes = node_new(m, &op_Constant, n->origin, NO_VALUES, node_attrs(n), 1);
    if (n->n_out && n->out[0]->name)
        bytes->out[0]->name = arena_printf(m->arena, "%s.bytes", n->out[0]->name);
    node_insert(n->parent, n, bytes);
    n->op = &op_unpack_codes;
    n->n_attrs = 0;
    node_insert_operand(m, n, 0, bytes->out[0]);
    node_set_attr(m->arena, n, INT_ATTR("to", proto->data_type));
    node_set_attr(m->arena, n, INTS_ATTR("shape", proto->dims, (int)proto->n_dims));
}

static Status declare_op(GraphReader *g, Scope *scope, Loc loc, const OpDef *op,
                         const Onnx__Node *proto) {
    Importer *im = g->im;
    Module *m = im->module;
    Attrs attrs;
    TRY(onnx_read_attributes(im, scope, loc, op, proto, &attrs));
    /* Where results are variadic, as Split's are, an unnamed one still counts. */
    int n_out = op->max_out == VARIADIC ? (int)proto->n_outputs
                                        : without_trailing_blanks(proto->outputs, proto->n_outputs);
    Values unconnected = {NEW_ARRAY(im->scratch, Value *, proto->n_inputs), (int)proto->n_inputs};
    Origin *origin = NEW(m->arena, Origin);
    origin->loc = loc;
    Node *node = node_new(m, op, origin, unconnected, attrs, n_out);
    node->opset = scope->opset;
    note_overridden_pads(im, node);
    node_insert(g->region, NULL, node);
    for (int i = 0; i < n_out; i++) {
        if (!*proto->outputs[i]) continue;
        node->out[i]->name = scope_keep_name(im, scope, proto->outputs[i]);
        TRY(scope_bind_name(im, scope, loc, proto->outputs[i], (Binding){.value = node->out[i]}));
    }
    bool has_scope_name = onnx_alias_scope(m, origin, proto);
    PUSH(im->scratch, &g->pending, (Pending){node, origin, proto, scope, has_scope_name});
    if (proto->n_placements || scope->annotated_call)
        PUSH(im->scratch, &im->annotated, (Annotated){node, proto, scope->annotated_call});
    return STATUS_OK;
}

static Status enter_call(Importer *im, const Scope *caller, Loc loc, const Onnx__Function *f,
                         const Onnx__Node *proto, Scope *callee) {
    TRY(scope_check_depth(im, caller, loc));
    if (proto->n_inputs > f->n_inputs || proto->n_outputs > f->n_outputs)
        return REFUSE(im->cx, loc, "has more inputs or outputs than its function's %zu and %zu",
                      f->n_inputs, f->n_outputs);
    *callee = (Scope){.call = callee,
                      .prefix = arena_printf(im->scratch, "%s/", loc.node),
                      .annotated_call = proto->n_placements ? proto : caller->annotated_call,
                      .opset = onnx_opset(f->opsets, f->n_opsets, im->module->opset),
                      .depth = caller->depth + 1};
    TRY(scope_spend_on_names(im, callee, f->inputs, f->n_inputs));
    for (size_t i = 0; i < f->n_inputs; i++) {
        const char *argument = i < proto->n_inputs ? proto->inputs[i] : "";
        TRY(scope_bind_name(im, callee, loc, f->inputs[i],
                            (Binding){.caller = caller, .argument = argument}));
    }
    for (size_t i = 0; i < f->n_defaults + proto->n_attributes; i++) {
        bool given = i >= f->n_defaults;
        const Onnx__Attribute *written =
            given ? proto->attributes[i - f->n_defaults] : f->defaults[i];
        const Onnx__Attribute *a = given ? onnx_resolve_attribute(caller, written) : written;
        TRY(scope_spend_on_names(im, callee, &written->name, 1));
        if (a) *map_slot_name(im->scratch, &callee->attributes, written->name) = (void *)a;
    }
    return STATUS_OK;
}

/* A function that returns an argument as it is still needs a value for the call's output. */
static Status declare_copy(GraphReader *g, Scope *scope, Loc loc, const char *from, char *to) {
    Onnx__Node *copy = NEW(g->im->scratch, Onnx__Node);
    onnx__node__init(copy);
    copy->op_type = "Identity";
    copy->inputs = NEW_ARRAY(g->im->scratch, char *, 2);
    copy->outputs = copy->inputs + 1;
    copy->inputs[copy->n_inputs++] = arena_strdup(g->im->scratch, from);
    copy->outputs[copy->n_outputs++] = to;
    return declare_op(g, scope, loc, onnx_find_op(g->im, copy), copy);
}

static Status declare_call(GraphReader *g, Scope *scope, Loc loc, const Onnx__Node *proto) {
    Importer *im = g->im;
    const Onnx__Function *f = onnx_find_function(im, proto);
    Scope *callee = NEW(im->scratch, Scope);
    TRY(enter_call(im, scope, loc, f, proto, callee));
    TRY(declare_nodes(g, callee, f->nodes, f->n_nodes));
    for (size_t i = 0; i < proto->n_outputs; i++) {
        if (!*proto->outputs[i]) continue;
        const Binding *result = map_get_name(&callee->bindings, f->outputs[i]);
        if (!result)
            return REFUSE(im->cx, loc, "its function never computes \"%s\"", f->outputs[i]);
        if (result->value) {
            result->value->name = scope_keep_name(im, scope, proto->outputs[i]);
            TRY(scope_bind_name(im, scope, loc, proto->outputs[i], *result));
        } else {
            TRY(declare_copy(g, scope, loc, result->argument, proto->outputs[i]));
        }
    }
    return STATUS_OK;
}

static Status declare_nodes(GraphReader *g, Scope *scope, Onnx__Node *const *nodes, size_t n) {
    Importer *im = g->im;
    for (size_t i = 0; i < n; i++) {
        const Onnx__Node *proto = nodes[i];
        TRY(scope_spend(im, scope, NODE_BYTES + OPERAND_BYTES * proto->n_metadata));
        TRY(scope_spend_on_names(im, scope, (char *[]){proto->name, proto->op_type}, 2));
        TRY(scope_spend_on_names(im, scope, proto->inputs, proto->n_inputs));
        TRY(scope_spend_on_names(im, scope, proto->outputs, proto->n_outputs));
        const OpDef *op = onnx_find_op(im, proto);
        const char *name =
            *proto->name ? proto->name : arena_printf(im->scratch, "%s_%zu", proto->op_type, i);
        Loc loc = {.file = im->module->path,
                   .node = scope_keep_name(im, scope, name),
                   .op = op ? op->name : arena_strdup(im->module->arena, proto->op_type)};
        TRY(op ? declare_op(g, scope, loc, op, proto) : declare_call(g, scope, loc, proto));
    }
    return STATUS_OK;
}

/* Only the main graph's dimensions are symbols: a subgraph's names need not mean the same. */
static Status read_type(const Importer *im, const Onnx__ValueInfo *info, bool symbolic, Type *out) {
    const Onnx__TensorType *tensor = info->type ? info->type->tensor : NULL;
    *out = UNKNOWN_TYPE;
    if (tensor && dtype_is_valid(tensor->data_type)) out->dtype = (DType)tensor->data_type;
    if (!tensor || !tensor->shape) return STATUS_OK;
    if (tensor->shape->n_dims > MAX_RANK)
        return REFUSE(im->cx, FILE_LOC(im->module->path), "\"%s\" has %zu axes; the limit is %d",
                      info->name, tensor->shape->n_dims, MAX_RANK);
    out->rank = (int)tensor->shape->n_dims;
    for (int i = 0; i < out->rank; i++) {
        const Onnx__Dim *dim = tensor->shape->dims[i];
        bool named = symbolic && *dim->symbol && !same_text(dim->symbol, "?");
        out->dims[i] = dim->has_size && dim->size >= 0 ? dim->size
                       : named                         ? module_symbol_dim(im->module, dim->symbol)
                                                       : DIM_UNKNOWN;
    }
    return STATUS_OK;
}

static Status declare_inputs(GraphReader *g, Scope *scope, const Onnx__Graph *graph) {
    Importer *im = g->im;
    Map constants = {0};
    if (im->model->ir_version < IR_VERSION_WITH_DEFAULTS)
        for (size_t i = 0; i < graph->n_initializers; i++)
            *map_slot_name(im->scratch, &constants, graph->initializers[i]->name) = g;
    for (size_t i = 0; i < graph->n_inputs; i++) {
        const Onnx__ValueInfo *info = graph->inputs[i];
        if (map_get_name(&constants, info->name)) continue;
        if (!*info->name && !g->region->owner)
            return REFUSE(im->cx, FILE_LOC(im->module->path), "input %zu has no name", i);
        Type type;
        TRY(scope_spend_on_names(im, scope, &info->name, 1));
        TRY(read_type(im, info, !g->region->owner, &type));
        Value *arg =
            region_add_arg(im->module, g->region, &type, scope_keep_name(im, scope, info->name));
        if (*info->name)
            TRY(scope_bind_name(im, scope, FILE_LOC(im->module->path), info->name,
                                (Binding){.value = arg}));
    }
    return STATUS_OK;
}

static void note_type(Importer *im, const Value *v, const Type *type) {
    *map_slot(im->scratch, &im->stated_types, &v->id, sizeof v->id) =
        COPY_ARRAY(im->scratch, Type, type, 1);
}

static Status declare_initializer(GraphReader *g, Scope *scope, const Onnx__Tensor *proto) {
    Importer *im = g->im;
    Module *m = im->module;
    Tensor *tensor = NULL;
    TRY(scope_spend_on_names(im, scope, &proto->name, 1));
    TRY(onnx_read_tensor(im, scope, FILE_LOC(m->path), proto, &tensor));
    const char *name = scope_keep_name(im, scope, proto->name);
    Binding *input = map_get_name(&scope->bindings, proto->name);
    if (input && input->weight)
        return REFUSE(im->cx, FILE_LOC(m->path), "has two initializers named \"%s\"", name);

    if (!g->region->owner) PUSH(m->arena, &im->initializers, (NamedTensor){name, *tensor});
    Origin *origin = NEW(m->arena, Origin);
    origin->loc = (Loc){.file = m->path, .node = name, .op = "initializer"};
    onnx_alias_sources(m, origin, proto->metadata, proto->n_metadata);
    if (input && dtype_is_coded(proto->data_type))
        return REFUSE(im->cx, FILE_LOC(m->path),
                      "the input \"%s\" is %s, which only a weight can be", name,
                      dtype_name((DType)proto->data_type));
    if (input) {
        input->weight = origin;
        if (!g->region->owner) PUSH(m->arena, &m->defaults, (NamedTensor){name, *tensor});
        return STATUS_OK;
    }
    Node *node =
        node_new(m, &op_Constant, origin, NO_VALUES, ATTRS(TENSOR_ATTR("value", tensor)), 1);
    node->out[0]->name = name;
    node_insert(g->region, NULL, node);
    if (dtype_is_coded(proto->data_type))
        unpack_constant(m, node, proto);
    else
        note_type(im, node->out[0], &tensor->type);
    return scope_bind_name(im, scope, origin->loc, proto->name,
                           (Binding){.value = node->out[0], .weight = origin});
}

static Status declare_initializers(GraphReader *g, Scope *scope, const Onnx__Graph *graph) {
    for (size_t i = 0; i < graph->n_initializers; i++)
        TRY(declare_initializer(g, scope, graph->initializers[i]));
    for (size_t i = 0; i < graph->n_values; i++) {
        const Onnx__ValueInfo *info = graph->values[i];
        const Binding *b = map_get_name(&scope->bindings, info->name);
        TRY(scope_spend_on_names(g->im, scope, &info->name, 1));
        if (b && b->weight && !b->weight->aliases.n)
            onnx_alias_sources(g->im->module, b->weight, info->metadata, info->n_metadata);
    }
    return STATUS_OK;
}

/* Connecting */

static Status read_graph(Importer *im, Scope *scope, const Onnx__Graph *graph, Region *region);

static Status read_subgraphs(Importer *im, const Pending *p) {
    const Node *node = p->node;
    unsigned filled = 0;
    for (size_t i = 0; i < p->proto->n_attributes; i++) {
        const Onnx__Attribute *a = p->proto->attributes[i];
        int r = onnx_region_index(node->op, a);
        if (r < 0) continue;
        if (filled >> r & 1) return REFUSE_NODE(im->cx, node, "has two graphs \"%s\"", a->name);
        filled |= 1U << r;
        TRY(scope_check_depth(im, p->scope, node_loc(node)));
        Scope inner = {.outer = p->scope,
                       .call = p->scope->call,
                       .prefix = p->scope->prefix,
                       .opset = p->scope->opset,
                       .depth = p->scope->depth + 1};
        TRY(read_graph(im, &inner, a->graph, node->regions[r]));
    }
    if (filled + 1 == 1U << node->n_regions) return STATUS_OK;
    return REFUSE_NODE(im->cx, node, "lacks a graph for its body or for one of its branches");
}

static Status connect_node(Importer *im, const Pending *p) {
    Node *node = p->node;
    for (int i = 0; i < node->n_in; i++) {
        Binding b;
        TRY(scope_look_up(im, p->scope, node_loc(node), p->proto->inputs[i], &b));
        node->in[i] = b.value;
        if (b.weight) onnx_alias_use(im->module, p->origin, p->has_scope_name, b.weight);
    }
    while (node->n_in > node->op->min_in && !node->in[node->n_in - 1]) node->n_in--;
    for (size_t i = 0; i < p->proto->n_attributes; i++) {
        const Onnx__Attribute *a = onnx_resolve_attribute(p->scope, p->proto->attributes[i]);
        if (!a || !a->tensor || !dtype_is_coded(a->tensor->data_type)) continue;
        if (!node_is(node, &op_Constant))
            return REFUSE_NODE(im->cx, node,
                               "has an attribute of type %s, which only a Constant can have",
                               dtype_name((DType)a->tensor->data_type));
        unpack_constant(im->module, node, a->tensor);
    }
    return read_subgraphs(im, p);
}

static Status note_types(Importer *im, const Scope *scope, Onnx__ValueInfo *const *infos,
                         size_t n) {
    for (size_t i = 0; i < n && im->model->n_configurations; i++) {
        const Binding *b = map_get_name(&scope->bindings, infos[i]->name);
        Type type;
        if (!b) continue;
        TRY(read_type(im, infos[i], false, &type));
        if (type.rank != RANK_UNKNOWN) note_type(im, b->value, &type);
    }
    return STATUS_OK;
}

static Status read_graph(Importer *im, Scope *scope, const Onnx__Graph *graph, Region *region) {
    GraphReader g = {.im = im, .region = region};
    TRY(declare_inputs(&g, scope, graph));
    TRY(declare_initializers(&g, scope, graph));
    TRY(declare_nodes(&g, scope, graph->nodes, graph->n_nodes));
    for (int i = 0; i < g.pending.n; i++) TRY(connect_node(im, &g.pending.at[i]));
    TRY(note_types(im, scope, graph->values, graph->n_values));
    TRY(note_types(im, scope, graph->outputs, graph->n_outputs));

    Loc loc = region->owner ? node_loc(region->owner) : FILE_LOC(im->module->path);
    for (size_t i = 0; i < graph->n_outputs; i++) {
        Binding b;
        TRY(scope_spend_on_names(im, scope, &graph->outputs[i]->name, 1));
        TRY(scope_look_up(im, scope, loc, graph->outputs[i]->name, &b));
        if (!b.value) return REFUSE(im->cx, loc, "output %zu of the graph has no name", i);
        PUSH(im->module->arena, &region->results, b.value);
    }
    return STATUS_OK;
}

static Status read_model(Importer *im) {
    const char *path = im->module->path, *what = "an ONNX model";
    FileKind kind = FILE_BINARY;
    TRY(data_file_open(im->module->arena, path, &im->file));
    TRY(sniff_file(im->file, &kind));
    ProtobufCMessage *message = NULL;
    const WireSource source = {.path = path, .what = what, .file = im->file};
    Status status = wire_read(im->scratch, &source, &onnx__model__descriptor, &message);
    im->model = (const Onnx__Model *)message;
    if (status == STATUS_OK && im->model->graph) return STATUS_OK;
    /* Protobuf has no signature and may look like anything, so its looks only explain a failure. */
    if (kind != FILE_BINARY) return refuse_file_kind(im->cx, path, kind, what);
    TRY(status);
    return REFUSE(im->cx, FILE_LOC(path), "holds no graph, so it is truncated or is not %s", what);
}

/* A symbol that no input has becomes an unknown size, so that nothing need bind it. */
static Status keep_stated_type(const Importer *im, const Onnx__ValueInfo *info) {
    Module *m = im->module;
    NamedTensor stated = {arena_strdup(m->arena, info->name)};
    Type *type = &stated.tensor.type;
    TRY(read_type(im, info, false, type));
    for (int d = 0; d < type->rank; d++) {
        const char *symbol = info->type->tensor->shape->dims[d]->symbol;
        if (type->dims[d] < 0 && map_get_name(&m->symbols_by_name, symbol))
            type->dims[d] = module_symbol_dim(m, symbol);
    }
    PUSH(m->arena, &m->stated_outputs, stated);
    return STATUS_OK;
}

Status onnx_import(Ctx *cx, const char *path, int n_ranks, Module **out, OnnxFiles *files) {
    Module *m = module_new(cx, all_ops(), path);
    Importer im = {.cx = cx,
                   .module = m,
                   .scratch = arena_child(&cx->scratch),
                   .folder = {.arena = m->arena, .model = m->path}};
    TRY(read_model(&im));
    TRY(onnx_check_support(&im));

    const Onnx__Graph *graph = im.model->graph;
    if (!graph->n_outputs) return REFUSE(cx, FILE_LOC(m->path), "the graph has no outputs");
    Func *func = NULL;
    TRY(module_add_func(m, "main", FILE_LOC(m->path), &func));
    Scope scope = {.prefix = "", .opset = m->opset};
    TRY(read_graph(&im, &scope, graph, &func->body));
    for (size_t i = 0; i < graph->n_outputs; i++) {
        PUSH(m->arena, &func->result_names, arena_strdup(m->arena, graph->outputs[i]->name));
        TRY(keep_stated_type(&im, graph->outputs[i]));
    }
    TRY(onnx_apply_annotations(&im, n_ranks));
    arena_reset(im.scratch);
    *out = m;
    if (files)
        *files = (OnnxFiles){.model = im.file, .data = im.folder, .initializers = im.initializers};
    return verify_module(m);
}
