/* Source tiles are disjoint or equal, so a route is a matter of three questions: which tiles of
 * the other side can overlap mine, which replica of a source tile serves which target, and what
 * two tiles have in common. The last depends on the two tiles alone, so both ends agree on it. */
#include "mesh/route.h"

#include <string.h>

#include "mesh/round.h"

/* One mesh dimension's split of an axis. Of every `period` indices, the chosen part keeps those
 * from `low` to before `high`; with `listed`, only those of its ranges. */
typedef struct {
    int dim, axis;
    int64_t units, inner, period;
    int64_t low, high;
    const PartRanges *listed;
    int part;
} Cut;

/* One side of a route, with one of its tiles chosen. */
typedef struct {
    const Mesh *mesh;
    Cut cuts[MAX_MESH_DIMS]; /* By axis; within one, outermost first. */
    int n_cuts;
    int first_cut[MAX_RANK + 1];
    bool is_cut[MAX_MESH_DIMS];
    int coordinates[MAX_MESH_DIMS];
    int n_replicas; /* Devices that hold each tile. */
} End;

typedef struct {
    const Type *type;
    End ends[2]; /* By Side. */
    Side side;
    int device, peer;
    bool aligned; /* The meshes have one shape. */
    bool star;
    Box box;
    BoxVisitor visit;
    void *user;
} Walk;

/* Most cuts have a single period, and division is slow. */
static int64_t wrap(int64_t index, int64_t period) {
    return index < period ? index : index % period;
}

static bool comes_before(const Cut *a, const Cut *b) {
    return a->axis != b->axis ? a->axis < b->axis : a->period > b->period;
}

/* `e` starts as zeros. */
static void end_init(End *e, const Layout *l, const Type *type) {
    e->mesh = l->mesh;
    e->n_replicas = l->mesh->n_devices;
    for (int d = 0; d < l->mesh->n_dims; d++) {
        if (!split_has_axis(l->splits[d])) continue;
        int n_parts = l->mesh->dims[d].size;
        Split s = split_normalise(l->splits[d], type, &l->mesh->dims[d]);
        if (!split_has_axis(s)) continue;
        int64_t period = type->dims[s.axis] / s.outer;
        Cut cut = {.dim = d,
                   .axis = s.axis,
                   .units = period / s.inner,
                   .inner = s.inner,
                   .period = period,
                   .listed = s.parts};
        int at = e->n_cuts++;
        for (; at > 0 && comes_before(&cut, &e->cuts[at - 1]); at--) e->cuts[at] = e->cuts[at - 1];
        e->cuts[at] = cut;
        e->is_cut[d] = true;
        e->n_replicas /= n_parts;
        for (int axis = s.axis + 1; axis <= type->rank; axis++) e->first_cut[axis]++;
    }
}

/* False if the part is empty. */
static bool choose_part(End *e, Cut *c, int part) {
    e->coordinates[c->dim] = c->part = part;
    const Range units = c->listed ? part_ranges_hull(c->listed, part)
                                  : dealt_units(&e->mesh->dims[c->dim], c->units, part);
    c->low = units.begin * c->inner, c->high = units.end * c->inner;
    return c->low < c->high;
}

/* False if the device is outside the mesh, or its tile is empty. */
static bool choose_device(End *e, int device) {
    int position = mesh_position(e->mesh, device);
    if (position < 0) return false;
    for (int d = e->mesh->n_dims - 1; d >= 0; position /= e->mesh->dims[d--].size)
        e->coordinates[d] = position % e->mesh->dims[d].size;
    for (int k = 0; k < e->n_cuts; k++)
        if (!choose_part(e, &e->cuts[k], e->coordinates[e->cuts[k].dim])) return false;
    return true;
}

static int chosen_device(const End *e) {
    int position = 0;
    for (int d = 0; d < e->mesh->n_dims; d++)
        position = position * e->mesh->dims[d].size + e->coordinates[d];
    return e->mesh->devices[position];
}

static bool holds_chosen_tile(const End *e, int device) {
    int position = mesh_position(e->mesh, device);
    for (int k = 0; k < e->n_cuts && position >= 0; k++) {
        int dim = e->cuts[k].dim;
        if (mesh_coordinate(e->mesh, position, dim) != e->coordinates[dim]) return false;
    }
    return position >= 0;
}

/* The chosen device's row-major number among the tiles (`cut`), or among a tile's replicas. */
static int chosen_number(const End *e, bool cut) {
    int number = 0;
    for (int d = 0; d < e->mesh->n_dims; d++)
        if (e->is_cut[d] == cut) number = number * e->mesh->dims[d].size + e->coordinates[d];
    return number;
}

static void choose_replica(End *e, int number) {
    for (int d = e->mesh->n_dims - 1; d >= 0; d--) {
        if (e->is_cut[d]) continue;
        e->coordinates[d] = number % e->mesh->dims[d].size;
        number /= e->mesh->dims[d].size;
    }
}

/* The first indices from `index` on that the cut keeps. They may lie past the axis's end. */
static Range next_kept(const Cut *c, int64_t index) {
    if (c->listed) {
        int at = part_ranges_find(c->listed, c->part, index);
        if (at < 0) return (Range){max_i64(index, c->period), INT64_MAX};
        return (Range){max_i64(index, c->listed->ranges[at].begin), c->listed->ranges[at].end};
    }
    int64_t within = wrap(index, c->period), start = index - within;
    if (within >= c->high) start += c->period;
    return (Range){max_i64(index, start + c->low), start + c->high};
}

/* Where an index that the chosen tile holds lies in it. */
static int64_t index_in_tile(const End *e, int axis, int64_t index) {
    for (int k = e->first_cut[axis]; k < e->first_cut[axis + 1]; k++) {
        const Cut *c = &e->cuts[k];
        if (c->listed) return part_ranges_position(c->listed, c->part, index);
        if (index >= c->period) index -= index / c->period * (c->period - c->high + c->low);
        index -= c->low;
    }
    return index;
}

/* Finds the next stretch of an axis that both tiles hold, from *index on, and moves past it. */
static bool next_stretch(const Walk *w, int axis, int64_t *index, Runs *out) {
    int64_t size = w->type->dims[axis], start = -1, end = size;
    while (start != *index) {
        start = *index, end = size;
        if (start >= size) return false;
        for (const End *e = w->ends; e < w->ends + 2; e++)
            for (int k = e->first_cut[axis]; k < e->first_cut[axis + 1]; k++) {
                Range kept = next_kept(&e->cuts[k], *index);
                *index = kept.begin;
                end = min_i64(end, kept.end);
            }
    }
    *index = end;
    *out = (Runs){end - start, 1};
    for (int side = 0; side < 2; side++)
        out->start[side] = index_in_tile(&w->ends[side], axis, start);
    return true;
}

/* Like next_stretch, but joins stretches that are neighbours in both tiles. */
static bool next_run(const Walk *w, int axis, int64_t *index, Runs *out) {
    if (!next_stretch(w, axis, index, out)) return false;
    Runs more;
    for (int64_t ahead = *index; next_stretch(w, axis, &ahead, &more); *index = ahead) {
        if (more.start[0] != out->start[0] + out->length ||
            more.start[1] != out->start[1] + out->length)
            return true;
        out->length += more.length;
    }
    *index = w->type->dims[axis]; /* Nothing follows, so the next call need not look. */
    return true;
}

/* Adds a run to a series if it has the same length and continues the steps. */
static bool extend_runs(Runs *series, const Runs *run) {
    if (run->length != series->length) return false;
    for (int side = 0; side < 2; side++) {
        int64_t distance = run->start[side] - series->start[side];
        if (series->count == 1) series->step[side] = distance;
        if (distance != series->count * series->step[side]) return false;
    }
    series->count++;
    return true;
}

/* Visits w->box, in pieces if it is too large. Axes before `axis` hold one index each. */
static void visit_pieces(Walk *w, int axis, int64_t elements) {
    int64_t size = dtype_size(w->type->dtype);
    if (elements * size <= MAX_BOX_BYTES) {
        w->box.elements = elements;
        w->visit(w->user, w->peer, &w->box);
        return;
    }
    Runs *piece = &w->box.axes[axis];
    const Runs whole = *piece;
    bool by_runs = whole.count > 1;
    int64_t total = by_runs ? whole.count : whole.length, each = elements / total;
    int64_t most = max_i64(MAX_BOX_BYTES / size / each, 1);
    for (int64_t done = 0; done < total; done += most) {
        int64_t taken = min_i64(most, total - done);
        *(by_runs ? &piece->count : &piece->length) = taken;
        for (int side = 0; side < 2; side++)
            piece->start[side] = whole.start[side] + done * (by_runs ? whole.step[side] : 1);
        visit_pieces(w, axis + !by_runs, taken * each);
    }
    *piece = whole;
}

static bool cuts_axis(const End *e, int axis) {
    return e->first_cut[axis] < e->first_cut[axis + 1];
}

/* Visits what the two chosen tiles share. `spare_axes` is how many more series of runs fit in a
 * box's view. */
static void visit_shared(Walk *w, int axis, int spare_axes, int64_t elements) {
    if (axis == w->type->rank) {
        visit_pieces(w, 0, elements);
        return;
    }
    Runs run, *series = &w->box.axes[axis];
    if (!cuts_axis(&w->ends[SIDE_SOURCE], axis) && !cuts_axis(&w->ends[SIDE_TARGET], axis)) {
        *series = (Runs){w->type->dims[axis], 1};
        visit_shared(w, axis + 1, spare_axes, elements * series->length);
        return;
    }
    int64_t index = 0;
    for (bool more = next_run(w, axis, &index, &run); more;) {
        *series = run;
        do more = next_run(w, axis, &index, &run);
        while (more && spare_axes > 0 && extend_runs(series, &run));
        visit_shared(w, axis + 1, spare_axes - (series->count > 1),
                     elements * series->count * series->length);
    }
}

/* Whether the chosen tiles differ in two of the dimensions whose ranges the target lists. */
static bool is_corner(const Walk *w) {
    const End *source = &w->ends[SIDE_SOURCE], *target = &w->ends[SIDE_TARGET];
    int n_differing = 0;
    for (const Cut *c = target->cuts; c < target->cuts + target->n_cuts; c++)
        n_differing +=
            c->listed && source->is_cut[c->dim] && source->coordinates[c->dim] != c->part;
    return n_differing > 1;
}

static void visit_peer(Walk *w, int peer) {
    if (w->star && is_corner(w)) return;
    w->peer = peer;
    visit_shared(w, 0, MAX_RANK - w->type->rank, 1);
}

/* Between meshes of different shapes, the targets take a tile's replicas in turn. */
static int first_turn(const End *target) {
    return chosen_number(target, true) * target->n_replicas;
}

static void receive_tile(Walk *w) {
    End *source = &w->ends[SIDE_SOURCE];
    const End *target = &w->ends[SIDE_TARGET];
    if (holds_chosen_tile(source, w->device)) {
        visit_peer(w, w->device);
        return;
    }
    if (w->aligned) {
        for (int d = 0; d < source->mesh->n_dims; d++)
            if (!source->is_cut[d]) source->coordinates[d] = target->coordinates[d];
    } else {
        int turn = first_turn(target) + chosen_number(target, false);
        choose_replica(source, turn % source->n_replicas);
    }
    visit_peer(w, chosen_device(source));
}

static void send_to_chosen(Walk *w) {
    int peer = chosen_device(&w->ends[SIDE_TARGET]);
    if (!holds_chosen_tile(&w->ends[SIDE_SOURCE], peer)) visit_peer(w, peer);
}

/* To the replicas of the chosen tile that share our coordinate wherever the source is whole. */
static void send_aligned(Walk *w, int dim) {
    const End *source = &w->ends[SIDE_SOURCE];
    End *target = &w->ends[SIDE_TARGET];
    while (dim < target->mesh->n_dims && target->is_cut[dim]) dim++;
    if (dim == target->mesh->n_dims) {
        send_to_chosen(w);
        return;
    }
    int first = source->is_cut[dim] ? 0 : source->coordinates[dim];
    int count = source->is_cut[dim] ? target->mesh->dims[dim].size : 1;
    for (int i = 0; i < count; i++) {
        target->coordinates[dim] = first + i;
        send_aligned(w, dim + 1);
    }
}

/* Inverts receive_tile's choice of replica, so that only the targets that we serve are visited. */
static void send_tile(Walk *w) {
    if (w->aligned) {
        send_aligned(w, 0);
        return;
    }
    End *target = &w->ends[SIDE_TARGET];
    int n = w->ends[SIDE_SOURCE].n_replicas, mine = chosen_number(&w->ends[SIDE_SOURCE], false);
    for (int i = (mine + n - first_turn(target) % n) % n; i < target->n_replicas; i += n) {
        choose_replica(target, i);
        send_to_chosen(w);
    }
}

/* The first index from `index` on, within one period of `theirs`, that our tile may hold in
 * some period; at least that period if there is none. */
static int64_t next_candidate(const End *ours, const Cut *theirs, int64_t index) {
    int64_t period = theirs->period;
    for (int k = ours->first_cut[theirs->axis]; k < ours->first_cut[theirs->axis + 1]; k++) {
        const Cut *c = &ours->cuts[k];
        if ((c->listed || c->period != period) && period % c->period == 0) {
            index = next_kept(c, index).begin;
        } else if (c->period % period == 0 && c->low / period == (c->high - 1) / period) {
            int64_t low = wrap(c->low, period);
            index = index < low + c->high - c->low ? max_i64(index, low) : period;
        }
    }
    return index;
}

/* A range of the axis that holds all of the chosen tile's indices. */
static Range hull_along(const Walk *w, const End *e, int axis) {
    const Cut *outermost = &e->cuts[e->first_cut[axis]];
    bool bounds =
        e->first_cut[axis] < e->first_cut[axis + 1] && outermost->period == w->type->dims[axis];
    return bounds ? (Range){outermost->low, outermost->high} : (Range){0, w->type->dims[axis]};
}

/* Chooses, cut by cut, each tile of the other side that may overlap ours. */
static void visit_tiles(Walk *w, int k) {
    const End *ours = &w->ends[w->side];
    End *theirs = &w->ends[!w->side];
    if (k == theirs->n_cuts) {
        (w->side == SIDE_SOURCE ? send_tile : receive_tile)(w);
        return;
    }
    Cut *c = &theirs->cuts[k];
    if (w->side == SIDE_SOURCE && w->aligned && !ours->is_cut[c->dim]) {
        if (choose_part(theirs, c, ours->coordinates[c->dim])) visit_tiles(w, k + 1);
        return;
    }
    if (c->listed) {
        Range hull = hull_along(w, ours, c->axis);
        for (int cursor = 0, part; (part = part_ranges_next(c->listed, hull, &cursor)) >= 0;) {
            choose_part(theirs, c, part);
            visit_tiles(w, k + 1);
        }
        return;
    }
    for (int64_t i = next_candidate(ours, c, 0); i < c->period;
         i = next_candidate(ours, c, c->high)) {
        choose_part(theirs, c, part_with_unit(&theirs->mesh->dims[c->dim], c->units, i / c->inner));
        visit_tiles(w, k + 1);
    }
}

static void walk_init(Walk *w, const Route *r) {
    w->aligned = mesh_same_grid(r->from->mesh, r->to->mesh);
    w->star = r->to->star && r->from->mesh == r->to->mesh;
    end_init(&w->ends[SIDE_SOURCE], r->from, r->type);
    end_init(&w->ends[SIDE_TARGET], r->to, r->type);
}

void route_visit_pair(const Route *r, int source, int target, BoxVisitor visit, void *user) {
    if (type_elements(r->type) == 0) return;
    Walk w = {.type = r->type, .side = SIDE_TARGET, .device = target, .visit = visit, .user = user};
    walk_init(&w, r);
    if (choose_device(&w.ends[SIDE_SOURCE], source) && choose_device(&w.ends[SIDE_TARGET], target))
        receive_tile(&w);
}

void route_visit(const Route *r, Side side, int device, BoxVisitor visit, void *user) {
    if (type_elements(r->type) == 0) return;
    if (r->round.receivers) {
        round_visit(r, side, device, visit, user);
        return;
    }
    Walk w = {.type = r->type, .side = side, .device = device, .visit = visit, .user = user};
    walk_init(&w, r);
    if (!choose_device(&w.ends[side], device)) return;
    visit_tiles(&w, 0);
    if (side == SIDE_SOURCE && choose_device(&w.ends[SIDE_TARGET], device)) visit_peer(&w, device);
}

/* Field by field, since a copy of the struct would bring its padding along. */
static void copy_to_key(Layout *key, const Layout *l) {
    key->mesh = l->mesh;
    key->star = l->star;
    for (int d = 0; d < l->mesh->n_dims; d++) {
        const Split *s = &l->splits[d];
        Split *copy = &key->splits[d];
        copy->kind = s->kind;
        copy->axis = s->axis;
        copy->outer = s->outer;
        copy->inner = s->inner;
        copy->parts = s->parts;
    }
}

void route_key(const Route *r, RouteKey *key) {
    memset(key, 0, sizeof *key);
    key->type.dtype = r->type->dtype;
    key->type.rank = r->type->rank;
    memcpy(key->type.dims, r->type->dims, (size_t)r->type->rank * sizeof *r->type->dims);
    copy_to_key(&key->from, r->from);
    copy_to_key(&key->to, r->to);
    key->round = r->round;
}

View box_view(const Box *box, Side side, const View *tile) {
    View view = {.type = {tile->type.dtype}, .offset = tile->offset};
    for (int axis = 0; axis < tile->type.rank; axis++) {
        const Runs *runs = &box->axes[axis];
        view.offset += runs->start[side] * tile->strides[axis];
        if (runs->count > 1) {
            view.type.dims[view.type.rank] = runs->count;
            view.strides[view.type.rank++] = runs->step[side] * tile->strides[axis];
        }
        view.type.dims[view.type.rank] = runs->length;
        view.strides[view.type.rank++] = tile->strides[axis];
    }
    return view;
}
