/* relay: lets the devices that need the same tile pass it on to each other.
 *
 * Where one device would send the same elements to many, or to several on another host, the
 * transfer reaches only the heads of a tree, and further rounds hand their tiles down. Halos go
 * straight to their users, since they are a small part of a tile. */
#include "lowering/passes.h"
#include "lowering/shard/tree.h"

/* A tile is handed on whole, which does not pay if less than this part of it is from afar. */
enum { LEAST_REMOTE_PART = 8 };

static bool is_whole(const Layout *l, const Type *type, int dim) {
    return split_normalise(l->splits[dim], type, &l->mesh->dims[dim]).kind == SPLIT_WHOLE;
}

static unsigned replicated_dims(const Layout *l, const Type *type) {
    unsigned dims = 0;
    for (int d = 0; d < l->mesh->n_dims; d++)
        if (l->mesh->dims[d].size > 1 && is_whole(l, type, d)) dims |= 1U << d;
    return dims;
}

static int count_along(const Mesh *mesh, unsigned dims) {
    int n = 1;
    for (int d = 0; d < mesh->n_dims; d++)
        if (dims >> d & 1) n *= mesh->dims[d].size;
    return n;
}

static int64_t largest_tile_bytes(const Layout *l, const Type *type) {
    const Type fullest = largest_tile(l, type);
    int64_t largest = type_bytes(&fullest);
    for (int position = 0; layout_is_listed(l) && position < l->mesh->n_devices; position++) {
        Tile tile = layout_tile(l, type, position);
        largest = max_i64(largest, type_bytes(&tile.type));
    }
    return largest;
}

/* The dimensions of the target along which one sender serves too many; 0 if there are none. */
static unsigned crowded_dims(const Route *r) {
    unsigned dims = replicated_dims(r->to, r->type), sources = replicated_dims(r->from, r->type);
    int copies = count_along(r->to->mesh, dims) / count_along(r->from->mesh, sources);
    if (mesh_same_grid(r->from->mesh, r->to->mesh)) {
        dims &= ~sources;
        copies = count_along(r->to->mesh, dims);
    }
    if (copies <= MAX_TREE_TOP) return 0;
    /* A large tile from many senders already arrives as fast as its receiver can take it. */
    int64_t tile = largest_tile_bytes(r->to, r->type);
    int64_t n_senders = ceil_div(tile, max_i64(largest_tile_bytes(r->from, r->type), 1));
    return is_small_for(tile, copies) || copies > MAX_TREE_TOP * n_senders ? dims : 0;
}

typedef struct {
    const CostModel *model;
    int host;
    int64_t elements, remote;
} Arrivals;

static void count_arrival(void *user, int peer, const Box *box) {
    Arrivals *a = user;
    a->elements += box->elements;
    if (host_of(a->model, peer) != a->host) a->remote += box->elements;
}

/* Whether a device would fetch from another host a tile that one before it on its own also gets. */
static bool crosses_twice(const Trees *trees, const Tree *t, const Route *r) {
    IntVec all = t->levels.at[0].devices, first = t->levels.at[t->hosts].devices;
    for (int i = 0, k = 0; t->hosts && i < all.n; i++) {
        if (k < first.n && all.at[i] == first.at[k]) {
            k++;
            continue;
        }
        Arrivals a = {.model = &trees->model, .host = host_of(&trees->model, all.at[i])};
        route_visit(r, SIDE_TARGET, all.at[i], count_arrival, &a);
        if (a.remote && a.remote * LEAST_REMOTE_PART >= a.elements) return true;
    }
    return false;
}

static void relay(Trees *trees, Node *n) {
    Module *m = trees->module;
    Value *result = n->out[0];
    Route route = {.type = &result->type, .from = n->in[0]->layout, .to = result->layout};
    unsigned replicated = replicated_dims(route.to, route.type);
    if (!replicated || layout_is_listed(route.to) || type_elements(route.type) == 0) return;
    unsigned crowded = crowded_dims(&route);
    Tree *t = trees->model.host_of_rank.n ? tree_of(trees, n->mesh, replicated) : NULL;
    if (!t || !crosses_twice(trees, t, &route))
        t = crowded ? tree_of(trees, n->mesh, crowded) : NULL;
    if (!t) return;

    int level = crowded ? t->top : t->hosts;
    Site site = {.region = n->parent, .before = n, .origin = n->origin, .fork = n->fork};
    Value *first =
        add_value(m, site, &op_transfer, node_inputs(n), node_attrs(n), route.type, route.to);
    first->name = result->name;
    set_round(m, first->def, (Round){.receivers = tree_level(t, level)}, 0);
    value_replace(result, pass_down(t, level, site, first->def, first));
    node_unlink(n);
}

static void relay_region(Trees *trees, const Region *r) {
    EACH_NODE_SAFE(n, r) {
        for (int k = 0; k < n->n_regions; k++) relay_region(trees, n->regions[k]);
        if (node_is(n, &op_transfer) && !node_attr(n, "round")) relay(trees, n);
    }
}

Status pass_relay(Lowering *l) {
    Trees trees = trees_for(l->module, l->options);
    relay_region(&trees, main_body(l->module));
    return STATUS_OK;
}
