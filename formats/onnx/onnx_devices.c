/* ONNX's multi-device annotations, as meshes, layouts and transfers.
 *
 * A sharding spec lists one device, or one group of devices, per shard. That is a grid with a
 * dimension for each sharded axis and a last one for the copies within a group. Specs share a mesh
 * wherever an earlier one can express them, so that a Megatron-style layer stays on one mesh. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/compare.h"
#include "formats/onnx/onnx_importer.h"
#include "ops/registry.h"

enum { MAX_MESHES = 4096 };

typedef struct {
    Importer *im;
    const Onnx__Configuration *configuration;
    Map meshes;  /* From a set of devices, ascending, to a MeshVec. */
    bool *taken; /* By device: those of the spec that is being read. */
} Placer;

typedef VEC(const Mesh *) MeshVec;

typedef struct {
    const char *tensor;
    int n_dims;
    MeshDim dims[MAX_MESH_DIMS];
    Split splits[MAX_MESH_DIMS];
    VEC(int64_t) devices; /* By position. */
} Grid;

#define REFUSE_SPEC(p, node, grid, format, ...)                                                    \
    REFUSE_NODE((p)->im->cx, node, "the sharding spec of \"%s\" " format, (grid)->tensor,          \
                __VA_ARGS__)

static Status add_dim(const Placer *p, const Node *node, Grid *grid, int64_t size, Split split) {
    static const char *const names[MAX_MESH_DIMS] = {"x", "y", "z", "w", "d4", "d5", "d6", "d7"};
    if (size < 1 || size > MAX_DEVICES)
        return REFUSE_SPEC(p, node, grid, "has %" PRId64 " shards; it needs from 1 to %d", size,
                           MAX_DEVICES);
    if (size == 1) return STATUS_OK;
    if (grid->n_dims == MAX_MESH_DIMS)
        return REFUSE_SPEC(p, node, grid, "splits more than the limit of %d ways", MAX_MESH_DIMS);
    grid->dims[grid->n_dims] = (MeshDim){names[grid->n_dims], (int)size};
    grid->splits[grid->n_dims++] = split;
    return STATUS_OK;
}

/* Of the factors from `from` up to `to`; 0 if a size is missing or absurd. */
static int64_t factors_size(const Onnx__ShardedAxis *axis, size_t from, size_t to) {
    int64_t size = 1;
    for (size_t i = from; i < to; i++) {
        int64_t factor = axis->factors[i]->size;
        if (factor < 1 || factor > MAX_ELEMENTS / size) return 0;
        size *= factor;
    }
    return size;
}

static Status read_axis(const Placer *p, const Node *node, const Onnx__ShardedAxis *proto,
                        const Type *type, unsigned *seen, Grid *grid) {
    const bool ranked = type->rank != RANK_UNKNOWN;
    const int rank = ranked ? type->rank : MAX_RANK;
    if (proto->axis < -rank || proto->axis >= rank)
        return REFUSE_SPEC(p, node, grid, "has axis %" PRId64 ", which that tensor lacks",
                           proto->axis);
    /* Without a rank it stays negative until shapes are bound; see insert_transfer. */
    const int64_t axis = proto->axis < 0 && ranked ? proto->axis + rank : proto->axis;
    const unsigned bit = 1U << (axis + MAX_RANK);
    if (*seen & bit) return REFUSE_SPEC(p, node, grid, "has axis %" PRId64 " twice", axis);
    *seen |= bit;
    int64_t stated = proto->n_factors ? factors_size(proto, 0, proto->n_factors) : 0;
    if (stated && ranked && type->dims[axis] >= 0 && type->dims[axis] != stated)
        return REFUSE_SPEC(p, node, grid,
                           "gives axis %" PRId64 " the size %" PRId64 ", but the tensor is %s",
                           axis, stated, type_text(p->im->scratch, type));
    for (size_t i = 0; i < proto->n_factors; i++) {
        if (proto->factors[i]->num_shards == 1) continue;
        const Split split = {.kind = SPLIT_AXIS,
                             .axis = (int)axis,
                             .outer = factors_size(proto, 0, i),
                             .inner = factors_size(proto, i + 1, proto->n_factors)};
        if (!split.outer || !split.inner)
            return REFUSE_SPEC(p, node, grid,
                               "splits one of the factors of axis %" PRId64
                               ", so each of the others needs a dim_value",
                               axis);
        TRY(add_dim(p, node, grid, proto->factors[i]->num_shards, split));
    }
    return STATUS_OK;
}

/* Appends the devices of each entry. Gives the size that all entries have. */
static Status read_devices(const Placer *p, const Node *node, const Onnx__Sharding *spec,
                           Grid *grid, size_t *group_size) {
    Arena *a = p->im->scratch;
    const int n_devices = p->configuration->num_devices;
    Map groups = {0};
    for (size_t i = 0; i < spec->n_groups; i++) {
        void **slot = map_slot(a, &groups, &spec->groups[i]->key, sizeof(int64_t));
        if (*slot)
            return REFUSE_SPEC(p, node, grid, "defines group %" PRId64 " twice",
                               spec->groups[i]->key);
        *slot = spec->groups[i];
    }
    for (size_t i = 0; i < spec->n_devices; i++) {
        const Onnx__Group *group = map_get(&groups, &spec->devices[i], sizeof(int64_t));
        const int64_t *members = group ? group->devices : &spec->devices[i];
        const size_t n = group ? group->n_devices : 1;
        if (n == 0 || (i > 0 && n != *group_size && grid->n_dims > 0))
            return REFUSE_SPEC(p, node, grid, "%s",
                               "needs equally many devices, at least one, for each shard");
        *group_size = n;
        for (size_t j = 0; j < n; j++) {
            if (members[j] < 0 || members[j] >= n_devices)
                return REFUSE_SPEC(
                    p, node, grid,
                    "has device %" PRId64
                    ", which is neither a group's key nor one of the %d devices of \"%s\"",
                    members[j], n_devices, p->configuration->name);
            if (p->taken[members[j]])
                return REFUSE_SPEC(p, node, grid, "has device %" PRId64 " twice", members[j]);
            p->taken[members[j]] = true;
            PUSH(a, &grid->devices, members[j]);
        }
    }
    for (int i = 0; i < grid->devices.n; i++) p->taken[grid->devices.at[i]] = false;
    return STATUS_OK;
}

static Status read_grid(const Placer *p, const Node *node, const Onnx__Sharding *spec,
                        const Type *type, Grid *grid) {
    *grid = (Grid){.tensor = spec->tensor};
    unsigned seen = 0;
    for (size_t i = 0; i < spec->n_axes; i++)
        TRY(read_axis(p, node, spec->axes[i], type, &seen, grid));
    int64_t n_shards = 1;
    for (int d = 0; d < grid->n_dims; d++)
        n_shards = min_i64(n_shards * grid->dims[d].size, MAX_ELEMENTS >> 16);
    if (!spec->n_devices || (n_shards > 1 && n_shards != (int64_t)spec->n_devices))
        return REFUSE_SPEC(p, node, grid, "has %" PRId64 " shards, but lists %zu devices or groups",
                           n_shards, spec->n_devices);
    size_t copies = 0;
    TRY(read_devices(p, node, spec, grid, &copies));
    if (n_shards == 1) copies = (size_t)grid->devices.n;
    for (int64_t i = 0; i < n_shards; i++)
        qsort(grid->devices.at + (size_t)i * copies, copies, sizeof(int64_t), compare_i64);
    return add_dim(p, node, grid, (int64_t)copies, (Split){SPLIT_WHOLE});
}

/* Whether dimension `d` of the mesh orders the devices as dimension `g` of the grid does. */
static bool same_coordinates(const Mesh *mesh, int d, const Grid *grid, int g) {
    int stride = 1;
    for (int i = g + 1; i < grid->n_dims; i++) stride *= grid->dims[i].size;
    for (int i = 0; i < grid->devices.n; i++)
        if (mesh_coordinate(mesh, mesh_position(mesh, (int)grid->devices.at[i]), d) !=
            i / stride % grid->dims[g].size)
            return false;
    return true;
}

/* The mesh has the grid's devices, in any order. */
static bool express_on(const Mesh *mesh, const Grid *grid, Layout *layout) {
    *layout = (Layout){.mesh = mesh};
    for (int g = 0; g < grid->n_dims && grid->splits[g].kind == SPLIT_AXIS; g++) {
        int d = 0;
        while (d < mesh->n_dims && !same_coordinates(mesh, d, grid, g)) d++;
        if (d == mesh->n_dims) return false;
        layout->splits[d] = grid->splits[g];
    }
    return true;
}

static Status layout_of_grid(Placer *p, const Node *node, const Grid *grid, const Layout **out) {
    Module *m = p->im->module;
    Arena *a = p->im->scratch;
    const size_t n = (size_t)grid->devices.n;
    int64_t *set = COPY_ARRAY(a, int64_t, grid->devices.at, n);
    qsort(set, n, sizeof *set, compare_i64);
    void **slot = map_slot(a, &p->meshes, set, n * sizeof *set);
    MeshVec *candidates = *slot = *slot ? *slot : NEW(a, MeshVec);
    Layout *layout = NEW(m->arena, Layout);
    *out = layout;
    for (int i = 0; i < candidates->n; i++)
        if (node->mesh == candidates->at[i] && express_on(node->mesh, grid, layout))
            return STATUS_OK;
    for (int i = 0; i < candidates->n; i++)
        if (express_on(candidates->at[i], grid, layout)) return STATUS_OK;

    if (m->meshes.n == MAX_MESHES)
        return REFUSE_NODE(m->cx, node, "the annotations need more than the limit of %d meshes",
                           MAX_MESHES);
    Mesh *mesh = NULL;
    TRY(mesh_new(m->arena, node_loc(node), arena_printf(a, "onnx%d", m->meshes.n), grid->dims,
                 grid->n_dims, grid->devices.at, grid->devices.n, &mesh));
    PUSH(a, candidates, mesh);
    *layout = (Layout){.mesh = mesh};
    memcpy(layout->splits, grid->splits, sizeof grid->splits);
    return module_add_mesh(m, mesh);
}

static int dims_from_end(const Layout *layout) {
    int mask = 0;
    for (int d = 0; d < layout->mesh->n_dims; d++) mask |= (layout->splits[d].axis < 0) << d;
    return mask;
}

static Node *insert_transfer(Module *m, const Node *at, Node *before, Value *v, const Layout *to) {
    const int from_end = dims_from_end(to);
    const OpDef *op = from_end ? &op_reshard : &op_transfer;
    Node *transfer = node_new(m, op, at->origin, VALUES(v), NO_ATTRS, 1);
    transfer->mesh = to->mesh;
    node_insert(at->parent, before, transfer);
    if (!from_end) {
        transfer->out[0]->layout = to;
        return transfer;
    }
    Layout *counted = COPY_ARRAY(m->arena, Layout, to, 1);
    for (int d = 0; d < to->mesh->n_dims; d++)
        if (from_end >> d & 1) counted->splits[d].axis = -1 - to->splits[d].axis;
    node_set_attr(m->arena, transfer, LAYOUT_ATTR("to", counted));
    node_set_attr(m->arena, transfer, INT_ATTR("from_end", from_end));
    return transfer;
}

static void deliver_output(Module *m, Node *node, int index, const Layout *layout) {
    Value *delivered = node->out[index];
    if (layout->mesh == node->mesh && !dims_from_end(layout)) {
        delivered->layout = layout;
        return;
    }
    /* The value that the rest of the graph uses becomes the transfer's result. */
    Node *transfer = insert_transfer(m, node, node->next, delivered, layout);
    Value *computed = transfer->out[0];
    delivered->layout = computed->layout, delivered->def = transfer, delivered->index = 0;
    computed->layout = NULL, computed->def = node, computed->index = index;
    node->out[index] = transfer->in[0] = computed;
    transfer->out[0] = delivered;
}

static int find_name(char *const *names, int n, const char *name) {
    for (int i = 0; i < n && *name; i++)
        if (same_text(names[i], name)) return i;
    return -1;
}

typedef struct {
    Grid grid;
    int input, output; /* The first of the node's that has the tensor's name, or -1. */
} Spec;

/* A node runs where its most widely spread input is, and only without input specs where its
 * output is to be. */
static bool decides_before(const Spec *a, const Spec *b) {
    if ((a->input < 0) != (b->input < 0)) return a->input >= 0;
    if (a->grid.devices.n != b->grid.devices.n) return a->grid.devices.n > b->grid.devices.n;
    if (a->grid.n_dims != b->grid.n_dims) return a->grid.n_dims > b->grid.n_dims;
    return a->grid.splits[0].kind == SPLIT_AXIS && b->grid.splits[0].kind != SPLIT_AXIS;
}

static Status read_spec(const Placer *p, const Annotated *a, const Onnx__Sharding *proto,
                        Spec *spec) {
    const Node *node = a->node;
    /* A Constant of a coded type has gained an operand. */
    const int n_in = (int)min_i64(node->n_in, (int64_t)a->proto->n_inputs);
    spec->input = find_name(a->proto->inputs, n_in, proto->tensor);
    spec->output = find_name(a->proto->outputs, node->n_out, proto->tensor);
    const Value *v = spec->input >= 0    ? node->in[spec->input]
                     : spec->output >= 0 ? node->out[spec->output]
                                         : NULL;
    if (!v)
        return REFUSE_NODE(
            p->im->cx, node,
            "has a sharding spec for \"%s\", which is not among its inputs and outputs",
            proto->tensor);
    const Type *stated = map_get(&p->im->stated_types, &v->id, sizeof v->id);
    return read_grid(p, node, proto, stated ? stated : &v->type, &spec->grid);
}

static Status apply_specs(Placer *p, const Annotated *a, const Onnx__Placement *placement) {
    Module *m = p->im->module;
    Node *node = a->node;
    Spec *specs = NEW_ARRAY(p->im->scratch, Spec, placement->n_shardings), *deciding = specs;
    Map tensors = {0};
    for (size_t i = 0; i < placement->n_shardings; i++) {
        void **seen = map_slot_name(p->im->scratch, &tensors, placement->shardings[i]->tensor);
        if (*seen)
            return REFUSE_NODE(m->cx, node, "has two sharding specs for \"%s\"",
                               placement->shardings[i]->tensor);
        *seen = &specs[i];
        TRY(read_spec(p, a, placement->shardings[i], &specs[i]));
        if (decides_before(&specs[i], deciding)) deciding = &specs[i];
    }
    const Layout *layout = NULL;
    TRY(layout_of_grid(p, node, &deciding->grid, &layout));
    node->mesh = layout->mesh;
    for (const Spec *spec = specs; spec < specs + placement->n_shardings; spec++) {
        TRY(layout_of_grid(p, node, &spec->grid, &layout));
        if (spec->input < 0) {
            deliver_output(m, node, spec->output, layout);
            continue;
        }
        Value *given = node->in[spec->input];
        Value *resharded = insert_transfer(m, node, node, given, layout)->out[0];
        for (int i = spec->input; i < node->n_in; i++)
            if (node->in[i] == given) node->in[i] = resharded;
    }
    return STATUS_OK;
}

/* NULL if the node has none for the chosen configuration. */
static Status find_placement(const Placer *p, const Node *node, const Onnx__Node *proto,
                             const Onnx__Placement **out) {
    const Onnx__Model *model = p->im->model;
    *out = NULL;
    for (size_t i = 0; proto && i < proto->n_placements; i++) {
        const char *name = proto->placements[i]->configuration;
        bool known = false;
        for (size_t c = 0; c < model->n_configurations && !known; c++)
            known = same_text(model->configurations[c]->name, name);
        if (!known)
            return REFUSE_NODE(p->im->cx, node,
                               "names the device configuration \"%s\", which the model lacks",
                               name);
        if (!p->configuration || !same_text(p->configuration->name, name)) continue;
        if (*out) return REFUSE_NODE(p->im->cx, node, "is annotated twice for \"%s\"", name);
        *out = proto->placements[i];
    }
    return STATUS_OK;
}

typedef struct {
    int64_t stage; /* First, for compare_i64. */
    Node *node;
} Staged;

static int compare_staged(const void *a, const void *b) {
    int by_stage = compare_i64(a, b);
    return by_stage ? by_stage : ((const Staged *)a)->node->id - ((const Staged *)b)->node->id;
}

/* A stage is where its first node with a spec is. Other stages get one device each, in order. */
static Status place_stages(Placer *p, Staged *nodes, int n) {
    if (n == 0) return STATUS_OK;
    qsort(nodes, (size_t)n, sizeof *nodes, compare_staged);
    int64_t n_stages = 1, n_devices = p->configuration->num_devices;
    for (int i = 1; i < n; i++) n_stages += nodes[i].stage != nodes[i - 1].stage;
    for (int first = 0, end = 0, index = 0; first < n; first = end, index++) {
        const Mesh *mesh = NULL;
        for (; end < n && nodes[end].stage == nodes[first].stage; end++)
            if (!mesh) mesh = nodes[end].node->mesh;
        if (!mesh) {
            int64_t device = n_stages <= n_devices ? index : index * n_devices / n_stages;
            const Layout *layout = NULL;
            TRY(layout_of_grid(p, nodes[first].node, &(Grid){.devices = {&device, 1, 1}}, &layout));
            mesh = layout->mesh;
        }
        for (int i = first; i < end; i++)
            if (!nodes[i].node->mesh) nodes[i].node->mesh = mesh;
    }
    return STATUS_OK;
}

static Status choose_configuration(Placer *p, int n_ranks) {
    enum { MAX_CONFIGURATIONS = 256 };
    const Onnx__Model *model = p->im->model;
    Loc loc = FILE_LOC(p->im->module->path);
    if (model->n_configurations > MAX_CONFIGURATIONS)
        return REFUSE(p->im->cx, loc, "has more than the limit of %d device configurations",
                      MAX_CONFIGURATIONS);
    for (size_t i = 0; i < model->n_configurations; i++) {
        const Onnx__Configuration *c = model->configurations[i], *best = p->configuration;
        if (c->num_devices < 1 || c->num_devices > MAX_DEVICES)
            return REFUSE(p->im->cx, loc,
                          "the device configuration \"%s\" needs num_devices from 1 to %d", c->name,
                          MAX_DEVICES);
        bool better = !best || c->num_devices > best->num_devices;
        if (n_ranks == 0 ? !best : c->num_devices <= n_ranks && better) p->configuration = c;
    }
    if (model->n_configurations && !p->configuration)
        ctx_notice(p->im->cx,
                   "the model's device configurations need more ranks than %d, and are ignored",
                   n_ranks);
    if (model->n_configurations > 1 && p->configuration)
        ctx_notice(p->im->cx, "using the device configuration \"%s\"", p->configuration->name);
    return STATUS_OK;
}

Status onnx_apply_annotations(Importer *im, int n_ranks) {
    Placer p = {.im = im};
    if (im->annotated.n == 0) return STATUS_OK;
    TRY(choose_configuration(&p, n_ranks));
    p.taken = NEW_ARRAY(im->scratch, bool, MAX_DEVICES);
    VEC(Staged) staged = {0};
    for (int i = 0; i < im->annotated.n; i++) {
        const Annotated *a = &im->annotated.at[i];
        const Onnx__Placement *own = NULL, *call = NULL;
        TRY(find_placement(&p, a->node, a->proto, &own));
        TRY(find_placement(&p, a->node, a->call, &call));
        if (call && call->n_shardings)
            return REFUSE_NODE(im->cx, a->node,
                               "is in a function whose call has sharding specs, which is not "
                               "supported; annotate the function's own nodes, or inline it");
        if (own && own->n_shardings) TRY(apply_specs(&p, a, own));
        const Onnx__Placement *stage = own && own->has_pipeline_stage ? own : call;
        if (stage && stage->has_pipeline_stage)
            PUSH(im->scratch, &staged, (Staged){stage->pipeline_stage, a->node});
    }
    TRY(place_stages(&p, staged.at, staged.n));
    /* Idle devices count too, or a job of the size that the module needs would reject it. */
    for (int device = 0; im->module->meshes.n && device < p.configuration->num_devices; device++)
        PUSH(im->module->arena, &im->module->assignment, device);
    return STATUS_OK;
}
