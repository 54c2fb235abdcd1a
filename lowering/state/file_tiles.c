/* tile-files: lets large inputs and outputs bypass rank 0 on their way from and to files.
 *
 * Needs a partitioned graph, so the layouts are those that its ops want. A transfer of such an
 * input from the host becomes a `tile_input`, and one of such an output to the host a
 * `tile_output`. So do the transfers of the blocks that the host would cut or join for
 * micro-batches. What the host itself computes with, or computes, stays whole on rank 0. */
#include "lowering/state/file_tiles.h"

#include "base/random.h"
#include "lowering/graph.h"
#include "lowering/passes.h"
#include "mesh/view.h"

static double large_bytes(ValueVec values) {
    double bytes = 0;
    for (int i = 0; i < values.n; i++)
        if (is_worth_tiles(&values.at[i]->type)) bytes += (double)type_bytes(&values.at[i]->type);
    return bytes;
}

bool wants_file_tiles(const Module *m, const FileTiling *tiling) {
    const Region *body = main_body(m);
    if (tiling->mode == TILING_ON) return tiling->inputs.n || large_bytes(body->results) > 0;
    return tiling->mode == TILING_IF_NEEDED && tiling->memory_limit &&
           large_bytes(body->args) + large_bytes(body->results) > (double)tiling->memory_limit / 4;
}

uint64_t file_inputs_key(const NamedTensors *inputs) {
    uint64_t key = 0;
    for (int i = 0; i < inputs->n; i++)
        if (inputs->at[i].tensor.file)
            key = random_at(key ^ (uintptr_t)inputs->at[i].tensor.file, (uint64_t)i);
    return key;
}

bool is_file_tile(const Node *n) {
    return NODE_IS_ANY(n, &op_tile_input, &op_tile_output) && node_attr(n, "whole");
}

NodeVec file_tile_nodes(Arena *a, const Module *lowered) {
    NodeVec all = {0};
    for (int f = 0; f < lowered->funcs.n; f++)
        EACH_NODE(n, &lowered->funcs.at[f]->body)
            if (is_file_tile(n)) PUSH(a, &all, n);
    return all;
}

/* ---- The pass */

/* A value, and where its elements lie in an input or output. */
typedef struct {
    Value *value;
    int64_t origin[MAX_RANK];
} Block;

typedef VEC(Block) Blocks;

static bool is_on_host(const Module *m, const Value *v) {
    return v->layout && v->layout->mesh == host_mesh(m);
}

static bool is_plain_transfer(const Node *n) {
    return node_is(n, &op_transfer) && !node_attr(n, "round");
}

/* False unless the view shows a block of the whole, with the same axes. */
static bool find_origin(const View *view, const Type *whole, int64_t origin[MAX_RANK]) {
    const View dense = view_dense(whole);
    bool is_block = view->type.rank == whole->rank;
    for (int axis = 0; is_block && axis < whole->rank; axis++) {
        const int64_t size = view->type.dims[axis];
        origin[axis] = view->offset / dense.strides[axis] % whole->dims[axis];
        is_block = origin[axis] + size <= whole->dims[axis] &&
                   (size == 1 || view->strides[axis] == dense.strides[axis]);
    }
    return is_block;
}

static Value *add_tile(Module *m, Site site, Value *in, const char *name, int argument,
                       const Type *whole, Block block) {
    Value *tile =
        add_value(m, site, in ? &op_tile_output : &op_tile_input, in ? VALUES(in) : NO_VALUES,
                  ATTRS(STRING_ATTR("name", name), INT_ATTR("argument", argument),
                        INTS_ATTR("whole", whole->dims, whole->rank),
                        INTS_ATTR("origin", block.origin, whole->rank)),
                  &block.value->type, block.value->layout);
    tile->name = name;
    return tile;
}

/* The input that the host's reshapes and slices make `v` of, and its view of that; or NULL. */
static const Value *viewed_input(const Module *m, const Value *v, int depth, View *out) {
    const Node *n = v->def;
    *out = view_dense(&v->type);
    if (!n) return v->region == main_body(m) ? v : NULL;
    if (depth == 0 || !is_on_host(m, v) || !NODE_IS_ANY(n, &op_reshape, &op_slice)) return NULL;
    View before;
    const Value *input = viewed_input(m, n->in[0], depth - 1, &before);
    if (!input) return NULL;
    if (node_is(n, &op_reshape)) return view_reshape(&before, &v->type, out) ? input : NULL;
    out->offset = before.offset;
    for (int axis = 0; axis < v->type.rank; axis++) {
        out->offset += node_attr(n, "starts")->ints[axis] * before.strides[axis];
        out->strides[axis] = node_attr(n, "steps")->ints[axis] * before.strides[axis];
    }
    return input;
}

/* The name of the input that the argument is, if that is read from its file; else NULL. */
static const char *file_input_name(const Lowering *l, const Value *arg) {
    const FileTiling *tiling = &l->options->files;
    if (tiling->mode == TILING_IF_NEEDED) return is_worth_tiles(&arg->type) ? arg->name : NULL;
    const NamedTensor *given =
        tiling->inputs.n ? named_tensor_find(&l->shapes.inputs, arg->name) : NULL;
    for (int i = 0; given && given->tensor.file && i < tiling->inputs.n; i++)
        if (tiling->inputs.at[i].tensor.file == given->tensor.file)
            return tiling->inputs.at[i].name;
    return NULL;
}

static bool has_copies(const Value *v) {
    int64_t held = 0;
    for (int position = 0; position < v->layout->mesh->n_devices; position++) {
        const Tile tile = layout_tile(v->layout, &v->type, position);
        held += type_elements(&tile.type);
    }
    return held >= 2 * type_elements(&v->type);
}

static void tile_transfers_of_inputs(Lowering *l, const char *const *names) {
    enum { MOST_VIEWS = 8 };
    Module *m = l->module;
    EACH_NODE_SAFE(n, main_body(m)) {
        if (!is_plain_transfer(n) || !same_text(node_string(n, "kind", ""), "input")) continue;
        View view;
        const Value *input = viewed_input(m, n->in[0], MOST_VIEWS, &view);
        Block block = {.value = n->out[0]};
        if (!input || !names[input->index] || type_elements(&view.type) == 0 ||
            !find_origin(&view, &input->type, block.origin))
            continue;
        if (l->options->files.broadcasts && has_copies(n->out[0])) continue;
        const Site site = {.region = n->parent, .before = n, .origin = n->origin, .fork = n->fork};
        Value *tile =
            add_tile(m, site, NULL, names[input->index], input->index, &input->type, block);
        tile->def->microbatch = n->microbatch;
        value_replace(n->out[0], tile);
        node_unlink(n);
    }
    module_resolve(m);
}

/* Rank 0 reads all of an input that the host still uses. The argument stays to record its type. */
static void tile_rest_of_input(Module *m, Value **arg, const char *name) {
    Value *old = *arg;
    Region *body = main_body(m);
    const Site start = {
        .region = body, .before = body->first, .origin = origin_new(m, module_main(m)->loc)};
    Value *tile = add_tile(m, start, NULL, name, old->index, &old->type, (Block){.value = old});
    *arg = value_new(m, old->index);
    const int id = (*arg)->id;
    **arg = *old;
    (*arg)->id = id;
    value_replace(old, tile);
}

/* Lists the values on other meshes that the host's reshapes and joins make `v` of, which is `view`
 * of the output. False if that is not all that `v` is. */
static bool find_blocks(const Module *m, Value *v, const View *view, const Type *whole, int depth,
                        Blocks *out) {
    const Node *n = v->def;
    if (!n || depth == 0) return false;
    View part = *view;
    if (is_plain_transfer(n)) {
        Block block = {.value = n->in[0]};
        if (!find_origin(view, whole, block.origin)) return false;
        PUSH(&m->cx->scratch, out, block);
        return true;
    }
    if (node_is(n, &op_reshape))
        return view_reshape(view, &n->in[0]->type, &part) &&
               find_blocks(m, n->in[0], &part, whole, depth - 1, out);
    if (!node_is(n, &op_Concat)) return false;
    const int64_t axis = (node_int(n, "axis", 0) + v->type.rank) % v->type.rank;
    for (int i = 0; i < n->n_in; i++) {
        part.type = n->in[i]->type;
        if (!find_blocks(m, n->in[i], &part, whole, depth - 1, out)) return false;
        part.offset += part.type.dims[axis] * part.strides[axis];
    }
    return true;
}

static bool tile_output(Module *m, Value *v, const char *name, int index) {
    enum { MOST_STEPS = 8 };
    const View all = view_dense(&v->type);
    Blocks blocks = {0};
    if (!is_worth_tiles(&v->type) || !find_blocks(m, v, &all, &v->type, MOST_STEPS, &blocks))
        return false;
    for (int i = 0; i < blocks.n; i++) {
        Value *part = blocks.at[i].value;
        const Site end = {.region = main_body(m), .origin = (part->def ? part : v)->def->origin};
        add_tile(m, end, part, name, index, &v->type, blocks.at[i]);
    }
    return true;
}

Status pass_tile_files(Lowering *l) {
    Module *m = l->module;
    Func *entry = module_main(m);
    Region *body = &entry->body;
    l->unchanged = !wants_file_tiles(m, &l->options->files);
    if (l->unchanged) return STATUS_OK;
    int n_left = 0;
    for (int i = 0; i < body->results.n; i++) {
        /* What a cut leaves for the next part is no output. */
        if (!l->rest && tile_output(m, body->results.at[i], entry->result_names.at[i], i)) continue;
        body->results.at[n_left] = body->results.at[i];
        entry->result_names.at[n_left++] = entry->result_names.at[i];
    }
    body->results.n = entry->result_names.n = n_left;
    const char **names = NEW_ARRAY(&l->cx->scratch, const char *, body->args.n);
    for (int i = 0; i < body->args.n; i++) names[i] = file_input_name(l, body->args.at[i]);
    tile_transfers_of_inputs(l, names);
    TRY(pass_dce(l));
    const int *uses = module_count_uses(m);
    for (int i = 0; i < body->args.n; i++)
        if (names[i] && uses[body->args.at[i]->id])
            tile_rest_of_input(m, &body->args.at[i], names[i]);
    return STATUS_OK;
}
