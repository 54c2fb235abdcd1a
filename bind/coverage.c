#include "bind/coverage.h"

#include "base/map.h"
#include "ops/control/manual.h"

/* In extents that are looked at, and that are made: a fraction of a second, and some megabytes. */
enum { MAX_EFFORT = 1 << 24, EFFORT_OF_NEW_EXTENT = 64 };

typedef struct {
    int64_t low[MAX_RANK], high[MAX_RANK];
} Extent;

typedef VEC(Extent) ExtentVec;

typedef struct {
    bool shows_first_contents;
    ExtentVec *unwritten; /* By position. Disjoint, and none is empty. */
} BufferCoverage;

struct Coverage {
    Arena *arena;
    const Mesh *mesh;
    Map buffers; /* By the id of the value. */
    int64_t effort;
};

Coverage *coverage_new(Arena *a, const Mesh *mesh) {
    return COPY_ARRAY(a, Coverage, &((Coverage){.arena = a, .mesh = mesh}), 1);
}

static Extent extent_of(const Type *whole, const Type *part, int64_t offset) {
    Extent extent = {0};
    int64_t start = offset / dtype_size(whole->dtype);
    for (int axis = whole->rank - 1, own = part->rank - 1; axis >= 0; axis--, own--) {
        extent.low[axis] = start % whole->dims[axis];
        extent.high[axis] = extent.low[axis] + (own >= 0 ? part->dims[own] : 1);
        start /= whole->dims[axis];
    }
    return extent;
}

static BufferCoverage *coverage_of(Coverage *c, const Value *buffer) {
    void **slot = map_slot(c->arena, &c->buffers, &buffer->id, sizeof buffer->id);
    if (*slot) return *slot;
    BufferCoverage *b = *slot = NEW(c->arena, BufferCoverage);
    c->effort += (int64_t)EFFORT_OF_NEW_EXTENT * c->mesh->n_devices;
    b->shows_first_contents = c->effort > MAX_EFFORT || !type_elements(&buffer->type);
    if (b->shows_first_contents) return b;
    b->unwritten = NEW_ARRAY(c->arena, ExtentVec, c->mesh->n_devices);
    for (int i = 0; i < c->mesh->n_devices; i++)
        PUSH(c->arena, &b->unwritten[i], extent_of(&buffer->type, &buffer->type, 0));
    return b;
}

static bool extents_overlap(const Extent *a, const Extent *b, int rank) {
    for (int axis = 0; axis < rank; axis++)
        if (a->low[axis] >= b->high[axis] || b->low[axis] >= a->high[axis]) return false;
    return true;
}

/* Adds what `hole` leaves of an extent that it overlaps: up to two slabs for each axis. */
static void add_remains(Coverage *c, ExtentVec *list, Extent rest, const Extent *hole, int rank) {
    for (int axis = 0; axis < rank; axis++) {
        Extent before = rest, after = rest;
        before.high[axis] = rest.low[axis] = max_i64(rest.low[axis], hole->low[axis]);
        after.low[axis] = rest.high[axis] = min_i64(rest.high[axis], hole->high[axis]);
        if (before.low[axis] < before.high[axis]) PUSH(c->arena, list, before);
        if (after.low[axis] < after.high[axis]) PUSH(c->arena, list, after);
    }
}

void coverage_access(Coverage *c, int position, const Place *place, int64_t offset, bool writes) {
    if (!place->base || !node_is(place->base->def, &op_buffer) || !type_elements(&place->view.type))
        return;
    BufferCoverage *b = coverage_of(c, place->base);
    b->shows_first_contents |= c->effort > MAX_EFFORT;
    if (b->shows_first_contents) return;
    const int rank = place->base->type.rank;
    const Extent touched = extent_of(&place->base->type, &place->view.type, offset);
    ExtentVec *list = &b->unwritten[position];
    const int n_before = list->n;
    for (int i = n_before - 1; i >= 0; i--) {
        const Extent extent = list->at[i];
        if (!extents_overlap(&extent, &touched, rank)) continue;
        b->shows_first_contents |= !writes;
        list->at[i] = list->at[--list->n];
        add_remains(c, list, extent, &touched, rank);
    }
    c->effort += n_before + EFFORT_OF_NEW_EXTENT * max_i64(list->n - n_before, 0);
}

static void read_all_of(Coverage *c, const Value *v) {
    const Value *base = v ? reference_base(v) : NULL;
    if (!base || !node_is(base->def, &op_buffer)) return;
    BufferCoverage *b = coverage_of(c, base);
    for (int i = 0; !b->shows_first_contents && i < c->mesh->n_devices; i++)
        b->shows_first_contents = b->unwritten[i].n > 0;
}

Overwritten coverage_overwritten(Arena *a, Coverage *c, const Region *body) {
    for (int i = 0; i < body->results.n; i++) read_all_of(c, body->results.at[i]);
    Overwritten list = {0};
    int64_t number = 0;
    EACH_NESTED_NODE(n, body) {
        if (!node_is(n, &op_buffer)) continue;
        if (!coverage_of(c, n->out[0])->shows_first_contents) PUSH(a, &list, number);
        number++;
    }
    return list;
}
