#include "lowering/cost/links.h"

#include <math.h>

/* Messages overlap in flight, so each after the first adds only a part of the latency. */
static const double MESSAGE_GAP_SHARE = 0.25;

/* A byte that crosses the network costs a rank as much as so many that it gets within its host. */
static const double NETWORK_COPIES = 2;

/* On a large mesh: after so many boxes of a host, its other devices are taken to be alike. */
enum { ENOUGH_BOXES = 256 };

/* The first three come in pairs, by Side. */
typedef enum { RANK_NEAR = 0, RANK_FAR = 2, HOST_LINK = 4, HOST_MEMORY = 6, N_KINDS } LinkKind;

/* Sums by link, which can be cleared in the time that filling them took. */
typedef struct {
    double *seconds;
    IntVec used;
} Tally;

struct Links {
    Arena *arena;
    const CostModel *model;
    int *first_on_host;   /* By device. A host's links are those of this device. */
    double *memory_speed; /* By that device: bytes a second of all the host's ranks. */
    Tally route, carried;
    double *free_at; /* By link. */
    Map counted;     /* By mesh: a list of Counted. */
    Map lists;       /* By the bytes of its ranges: the first PartRanges that had them. */
    Map routes;      /* By RouteKey. */
};

Links *links_new(Arena *a, const CostModel *model) {
    const int n = model->assignment.n;
    Links *l = NEW(a, Links);
    *l = (Links){.arena = a,
                 .model = model,
                 .first_on_host = NEW_ARRAY(a, int, n),
                 .memory_speed = NEW_ARRAY(a, double, n),
                 .route.seconds = NEW_ARRAY(a, double, N_KINDS *n),
                 .carried.seconds = NEW_ARRAY(a, double, N_KINDS *n),
                 .free_at = NEW_ARRAY(a, double, N_KINDS *n)};
    Map firsts = {0};
    for (int device = 0; device < n; device++) {
        int host = host_of(model, device);
        void **first = map_slot(a, &firsts, &host, sizeof host);
        if (!*first) *first = COPY_ARRAY(a, int, &device, 1);
        l->first_on_host[device] = *(const int *)*first;
        l->memory_speed[l->first_on_host[device]] += device_bandwidth(model, device) * 1e9;
    }
    return l;
}

static void tally_add(Arena *a, Tally *t, int link, double seconds) {
    if (!(seconds > 0)) return;
    if (t->seconds[link] == 0) PUSH(a, &t->used, link);
    t->seconds[link] += seconds;
}

static LinkLoads tally_take(Arena *a, Tally *t, double times) {
    LinkLoads loads = {NEW_ARRAY(a, LinkLoad, t->used.n), t->used.n, t->used.n};
    for (int i = 0; i < t->used.n; i++) {
        loads.at[i] = (LinkLoad){t->used.at[i], times * t->seconds[t->used.at[i]]};
        t->seconds[t->used.at[i]] = 0;
    }
    t->used.n = 0;
    return loads;
}

/* The devices of a mesh that lie on one host. */
typedef VEC(IntVec) Counted;

/* Of a device that has neighbours on every side, and so gets most halos. */
static int middle_position(const Mesh *mesh) {
    int position = 0;
    for (int d = 0; d < mesh->n_dims; d++)
        position = position * mesh->dims[d].size + mesh->dims[d].size / 2;
    return position;
}

static int slowest_link_position(const CostModel *model, const Mesh *mesh) {
    int slowest = 0;
    double least = INFINITY;
    for (int position = 0; position < mesh->n_devices; position++) {
        double gbps = device_costs(model, mesh->devices[position]).network_gbps;
        if (gbps < least) slowest = position, least = gbps;
    }
    return slowest;
}

static void count_device(Links *l, Counted *hosts, int device, bool may_add_host) {
    int at = 0;
    while (at < hosts->n && l->first_on_host[hosts->at[at].at[0]] != l->first_on_host[device]) at++;
    if (at == hosts->n && !may_add_host) return;
    if (at == hosts->n) PUSH(l->arena, hosts, (IntVec){0});
    PUSH(l->arena, &hosts->at[at], device);
}

/* Those that are likely to be busiest come first, with their hosts. */
static const Counted *counted_devices(Links *l, const Mesh *mesh) {
    void **slot = map_slot(l->arena, &l->counted, &mesh, sizeof(const Mesh *));
    if (*slot) return *slot;
    Counted *hosts = *slot = NEW(l->arena, Counted);
    const int likely[] = {mesh->fullest, middle_position(mesh), 0, mesh->n_devices - 1,
                          slowest_link_position(l->model, mesh)};
    bool *listed = NEW_ARRAY(l->arena, bool, mesh->n_devices);
    for (int i = -COUNT_OF(likely); i < mesh->n_devices; i++) {
        int position = i < 0 ? likely[i + COUNT_OF(likely)] : i;
        if (!listed[position])
            count_device(l, hosts, mesh->devices[position],
                         i < 0 || mesh->n_devices <= MAX_DEVICES_ALL_COUNTED);
        listed[position] = true;
    }
    return hosts;
}

/* What one device sends, or receives. */
typedef struct {
    const Links *links;
    int device, element_bytes;
    double own_bytes, near_bytes, far_bytes;
    int near_messages, far_messages;
} Traffic;

static void add_box(void *user, int peer, const Box *box) {
    Traffic *t = user;
    double bytes = (double)box->elements * t->element_bytes;
    if (peer == t->device)
        t->own_bytes += bytes;
    else if (t->links->first_on_host[peer] == t->links->first_on_host[t->device])
        t->near_bytes += bytes, t->near_messages++;
    else
        t->far_bytes += bytes, t->far_messages++;
}

typedef struct {
    Links *links;
    const Route *route;
    double after_links; /* The longest latency, and copy of a device's own part. */
    double busy[2];     /* By Side: of the busiest rank. */
} Pricing;

static void load(Pricing *p, int device, int kind, double seconds) {
    tally_add(p->links->arena, &p->links->route, N_KINDS * device + kind, seconds);
}

static void load_rank(Pricing *p, Side side, const Traffic *t) {
    const CostModel *model = p->links->model;
    const Costs c = device_costs(model, t->device);
    const double near_latency = t->near_messages ? c.host_latency_us * 1e-6 : 0;
    const double far_latency = t->far_messages ? c.network_latency_us * 1e-6 : 0;
    const double far_gaps = far_latency * MESSAGE_GAP_SHARE * t->far_messages;
    const double near =
        near_latency * MESSAGE_GAP_SHARE * t->near_messages + t->near_bytes / (c.host_gbps * 1e9);
    load(p, t->device, RANK_NEAR + side, near);
    load(p, t->device, RANK_FAR + side, far_gaps + t->far_bytes / (c.network_gbps * 1e9));
    /* One's own part stays where it lies if it is the whole tile, or gets halos. */
    bool in_place = !(t->near_messages + t->far_messages) || layout_is_listed(p->route->to);
    double copy = in_place ? 0 : 2 * t->own_bytes / (c.cache_gbps * 1e9);
    p->after_links =
        fmax(p->after_links, fmax(near_latency, far_latency) * (1 - MESSAGE_GAP_SHARE) + copy);
    p->busy[side] =
        fmax(p->busy[side], near + copy + NETWORK_COPIES * t->far_bytes / (c.host_gbps * 1e9));
}

static void load_host(Pricing *p, Side side, IntVec devices, bool counts_all) {
    enum { FEWEST_DEVICES = 3, MOST_DEVICES = 128 };
    const Links *l = p->links;
    double near_bytes = 0, far_bytes = 0;
    int n = 0;
    for (int boxes = 0; n < min_i64(devices.n, MOST_DEVICES); n++) {
        if (!counts_all && n >= FEWEST_DEVICES && boxes >= ENOUGH_BOXES) break;
        Traffic t = {.links = l,
                     .device = devices.at[n],
                     .element_bytes = dtype_size(p->route->type->dtype)};
        route_visit(p->route, side, t.device, add_box, &t);
        load_rank(p, side, &t);
        near_bytes += t.near_bytes, far_bytes += t.far_bytes;
        boxes += 1 + t.near_messages + t.far_messages;
    }
    const int first = l->first_on_host[devices.at[0]];
    const double scale = (double)devices.n / n, gbps = device_costs(l->model, first).network_gbps;
    load(p, first, HOST_LINK + side, scale * far_bytes / (gbps * 1e9));
    if (side == SIDE_TARGET)
        load(p, first, HOST_MEMORY, scale * near_bytes / l->memory_speed[first]);
}

/* A key names listed ranges by their address, and each layer of a model makes its own. */
static void merge_equal_lists(Links *l, Layout *key) {
    for (int d = 0; d < key->mesh->n_dims; d++) {
        const PartRanges *own = key->splits[d].parts;
        if (key->splits[d].kind != SPLIT_LISTED || !own->first[own->n_parts]) continue;
        const size_t bytes = (size_t)own->first[own->n_parts] * sizeof *own->ranges;
        void **first = map_slot(l->arena, &l->lists, own->ranges, bytes);
        if (!*first) *first = COPY_ARRAY(l->arena, PartRanges, own, 1);
        if (part_ranges_equal(own, *first)) key->splits[d].parts = *first;
    }
}

const RouteCost *route_cost(Links *l, const Route *route) {
    RouteKey key;
    route_key(route, &key);
    merge_equal_lists(l, &key.from);
    merge_equal_lists(l, &key.to);
    void **known = map_slot(l->arena, &l->routes, &key, sizeof key);
    if (*known) return *known;
    RouteCost *cost = *known = NEW(l->arena, RouteCost);
    Pricing p = {.links = l, .route = route};
    for (Side side = SIDE_SOURCE; side <= SIDE_TARGET; side++) {
        const Mesh *mesh = (side == SIDE_SOURCE ? route->from : route->to)->mesh;
        const Counted *hosts = counted_devices(l, mesh);
        for (int i = 0; i < hosts->n; i++)
            load_host(&p, side, hosts->at[i], mesh->n_devices <= MAX_DEVICES_ALL_COUNTED);
    }
    cost->loads = tally_take(l->arena, &l->route, 1);
    for (int i = 0; i < cost->loads.n; i++)
        cost->seconds = fmax(cost->seconds, cost->loads.at[i].seconds);
    cost->seconds += p.after_links;
    cost->busy_seconds = fmin(cost->seconds, fmax(p.busy[SIDE_SOURCE], p.busy[SIDE_TARGET]));
    return cost;
}

double links_take(Links *l, LinkLoads loads, double now) {
    double longest = 0, last = 0;
    for (int i = 0; i < loads.n; i++) {
        const LinkLoad *load = &loads.at[i];
        double done = fmax(l->free_at[load->link] - now, 0) + load->seconds;
        l->free_at[load->link] = now + done;
        tally_add(l->arena, &l->carried, load->link, load->seconds);
        longest = fmax(longest, load->seconds);
        last = fmax(last, done);
    }
    return last - longest;
}

LinkLoads links_release(Links *l, double times) {
    for (int i = 0; i < l->carried.used.n; i++) l->free_at[l->carried.used.at[i]] = 0;
    return tally_take(l->arena, &l->carried, times);
}
