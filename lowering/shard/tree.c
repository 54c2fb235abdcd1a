#include "lowering/shard/tree.h"

#include <stdlib.h>

typedef struct {
    int group, host, position;
} Member;

typedef VEC(Member) Members;

static int compare_members(const void *left, const void *right) {
    const Member *a = left, *b = right;
    if (a->group != b->group) return a->group - b->group;
    return a->host != b->host ? a->host - b->host : a->position - b->position;
}

static Members list_members(const Trees *trees, const Mesh *mesh, unsigned dims) {
    Members all = {0};
    for (int position = 0; position < mesh->n_devices; position++) {
        Member m = {.host = host_of(&trees->model, mesh->devices[position]), .position = position};
        for (int d = 0; d < mesh->n_dims; d++)
            if (!(dims >> d & 1))
                m.group = m.group * mesh->dims[d].size + mesh_coordinate(mesh, position, d);
        PUSH(&trees->module->cx->scratch, &all, m);
    }
    if (all.n) qsort(all.at, (size_t)all.n, sizeof *all.at, compare_members);
    return all;
}

/* How many members from `first` on share its group, and its host too if `by_host`. */
static int count_alike(Members list, int first, bool by_host) {
    int end = first;
    while (end < list.n && list.at[end].group == list.at[first].group &&
           (!by_host || list.at[end].host == list.at[first].host))
        end++;
    return end - first;
}

static int most_alike(Members list, bool by_host) {
    int most = 0;
    for (int first = 0, n; first < list.n; first += n) {
        n = count_alike(list, first, by_host);
        most = (int)max_i64(most, n);
    }
    return most;
}

/* Cuts the members that are alike into equal runs of at most `fan_out`, and keeps their heads. */
static void keep_heads(Members *list, bool by_host, int fan_out) {
    int n_kept = 0;
    for (int first = 0, n; first < list->n; first += n) {
        n = count_alike(*list, first, by_host);
        int n_runs = (int)ceil_div(n, fan_out);
        for (int run = 0; run < n_runs; run++)
            list->at[n_kept++] = list->at[first + part_start(n, n_runs, run)];
    }
    list->n = n_kept;
}

static void add_level(Tree *t, const Mesh *mesh, Members list) {
    Arena *scratch = &t->module->cx->scratch;
    TreeLevel level = {.widest = most_alike(list, false)};
    for (int i = 0; i < list.n; i++)
        PUSH(scratch, &level.devices, mesh->devices[list.at[i].position]);
    PUSH(scratch, &t->levels, level);
}

static bool spans_hosts(Members list) {
    for (int i = 1; i < list.n; i++)
        if (list.at[i].group == list.at[i - 1].group && list.at[i].host != list.at[i - 1].host)
            return true;
    return false;
}

Trees trees_for(Module *m, const LowerOptions *options) {
    return (Trees){.module = m, .model = cost_model(m, options)};
}

Tree *tree_of(Trees *trees, const Mesh *mesh, unsigned dims) {
    Arena *scratch = &trees->module->cx->scratch;
    const int key[] = {mesh->index, (int)dims};
    void **slot = map_slot(scratch, &trees->known, key, sizeof key);
    if (*slot) return *slot;
    Tree *t = *slot = NEW(scratch, Tree);
    t->module = trees->module;
    t->name = arena_printf(scratch, OWN_MESH_PREFIX "tree.%s.%u", mesh->name, dims);
    Members list = list_members(trees, mesh, dims);
    add_level(t, mesh, list);
    for (; spans_hosts(list) && most_alike(list, true) > 1; t->hosts++) {
        keep_heads(&list, true, TREE_FAN_OUT);
        add_level(t, mesh, list);
    }
    for (t->top = t->hosts; t->levels.at[t->top].widest > MAX_TREE_TOP; t->top++) {
        keep_heads(&list, false, TREE_FAN_OUT);
        add_level(t, mesh, list);
    }
    keep_heads(&list, false, MAX_TREE_TOP);
    add_level(t, mesh, list);
    return t;
}

const Mesh *tree_level(Tree *t, int level) {
    Module *m = t->module;
    TreeLevel *l = &t->levels.at[level];
    if (l->mesh) return l->mesh;
    const char *name = arena_printf(&m->cx->scratch, "%s.%d", t->name, level);
    Mesh *mesh = module_find_mesh(m, name);
    if (mesh) return l->mesh = mesh;
    int64_t *devices = NEW_ARRAY(&m->cx->scratch, int64_t, l->devices.n);
    for (int i = 0; i < l->devices.n; i++) devices[i] = l->devices.at[i];
    Status status = mesh_new(m->arena, FILE_LOC(m->path), name, &(MeshDim){"x", l->devices.n}, 1,
                             devices, l->devices.n, &mesh);
    if (status == STATUS_OK) status = module_add_mesh(m, mesh);
    if (status != STATUS_OK) ctx_escape(m->cx, status);
    return l->mesh = mesh;
}

/* Where the default costs of a tree and of sending each device its own part are about equal. */
bool is_small_for(int64_t tile_bytes, int n_devices) {
    enum { ALWAYS_SMALL = 16 << 10, BYTES_PER_DEVICE = 128 };
    return tile_bytes <= max_i64(ALWAYS_SMALL, (int64_t)BYTES_PER_DEVICE * n_devices);
}

void set_round(Module *m, Node *transfer, Round round, int number) {
    const Mesh *const meshes[] = {round.senders, round.receivers, round.heads};
    static const char *const names[] = {"senders", "receivers", "heads"};
    for (int i = 0; i < COUNT_OF(names); i++)
        if (meshes[i])
            node_set_attr(m->arena, transfer,
                          LAYOUT_ATTR(names[i], layout_keep(m, (Layout){.mesh = meshes[i]})));
    node_set_attr(m->arena, transfer, INT_ATTR("round", number));
}

static const Mesh *mesh_attr(const Node *n, const char *name) {
    const Attr *attr = node_attr(n, name);
    return attr ? attr->layout->mesh : NULL;
}

Round round_of(const Node *n) {
    return (Round){.senders = mesh_attr(n, "senders"),
                   .receivers = mesh_attr(n, "receivers"),
                   .heads = mesh_attr(n, "heads")};
}

Value *pass_down(Tree *t, int level, Site site, const Node *transfer, Value *v) {
    Module *m = t->module;
    for (int number = (int)node_int(transfer, "round", 0); level > 0; level--) {
        Value *passed = add_value(m, site, &op_transfer, VALUES(v),
                                  ATTRS(STRING_ATTR("key", node_string(transfer, "key", "")),
                                        STRING_ATTR("kind", node_string(transfer, "kind", "send"))),
                                  &v->type, v->layout);
        const Mesh *heads = tree_level(t, level);
        set_round(m, passed->def,
                  (Round){.senders = heads, .receivers = tree_level(t, level - 1), .heads = heads},
                  ++number);
        if (site.fork) node_set_attr(m->arena, passed->def, INT_ATTR("sender", site.fork));
        passed->name = v->name;
        v = passed;
    }
    return v;
}
