/* fuse-sweeps: a counted loop that sweeps a stencil over a large grid does several sweeps in each
 * trip, as one op. So they share a pass over memory, and an exchange of a deeper halo. The sweeps
 * that are left over come before the loop, and so does all that is the same in every trip.
 *
 * It needs layouts, since the size of a tile decides how many sweeps are worth their overlap. */
#include "lowering/fuse/stencil.h"
#include "lowering/graph.h"
#include "lowering/passes.h"
#include "ops/control/counted.h"
#include "ops/shape.h"

enum {
    LEAST_TILE_BYTES = 1 << 20, /* A smaller tile stays in the cache as it is. */
    FEWEST_SWEEPS = 4,          /* Fewer do not pay for copying each block in and out. */
};

static const double LEAST_EFFICIENCY = 0.72;

/* The one value that a loop changes beside its counter, if it is a large grid; else NULL. */
static Value *find_grid(const Node *loop, Type *tile) {
    if (counted_trips(loop) < FEWEST_SWEEPS) return NULL;
    Region *body = loop->regions[0];
    Value *grid = NULL;
    int n_changed = 0;
    for (int i = 0; i < body->args.n; i++) {
        if (*yield_slot(body, i) == body->args.at[i]) continue;
        n_changed++;
        if (!dtype_is_int(body->args.at[i]->type.dtype)) grid = body->args.at[i];
    }
    if (!grid || n_changed != 2) return NULL;
    const Type *type = &grid->type;
    if ((type->dtype != DTYPE_F32 && type->dtype != DTYPE_F64) || !grid->layout ||
        layout_has_partial(grid->layout) ||
        contiguous_axes(grid->layout, type) != axes_range(0, type->rank).mask)
        return NULL;
    *tile = largest_tile(grid->layout, type);
    return type_bytes(tile) >= LEAST_TILE_BYTES ? grid : NULL;
}

/* By value id. NULL unless the body is plain ops on the grid's mesh. */
static bool *find_varying(const Module *m, const Value *grid) {
    const Region *body = grid->region;
    bool *varies = NEW_ARRAY(&m->cx->scratch, bool, m->n_values);
    for (int i = 0; i < body->args.n; i++) varies[body->args.at[i]->id] = true;
    EACH_NODE(n, body) {
        if (n->n_regions || node_has(n, OP_EFFECT) || (n->mesh && n->mesh != grid->layout->mesh))
            return NULL;
        for (int i = 0; i < n->n_in; i++)
            for (int k = 0; n->in[i] && k < n->n_out; k++)
                varies[n->out[k]->id] |= varies[n->in[i]->id];
    }
    return varies;
}

static int64_t count_sweeps(Sweeps s, const Type *tile, int64_t trips) {
    for (s.count = min_i64(trips, MAX_SWEEPS); s.count >= FEWEST_SWEEPS; s.count--)
        if (sweeps_efficiency(&s, tile) >= LEAST_EFFICIENCY) return s.count;
    return 0;
}

static Value *add_sweeps(Module *m, Site site, const FoundStencil *found, Value *from,
                         const Layout *layout, int64_t count) {
    const Sweeps *s = &found->sweeps;
    ValueVec in = {0};
    PUSH(&m->cx->scratch, &in, from);
    for (int i = 0; i < found->fields.n; i++) PUSH(&m->cx->scratch, &in, found->fields.at[i]);
    return add_value(
        m, site, &op_sweeps, VALUES_OF(in),
        ATTRS(INT_ATTR("count", count), INTS_ATTR("offsets", s->offsets, s->n_taps * s->grid.rank),
              FLOAT_ATTR("fill", s->fill), STRINGS_ATTR("steps", found->steps.at, found->steps.n),
              INT_ATTR("lean", found->n_lean), INT_ATTR("may_fuse", found->may_fuse)),
        &s->grid, layout);
}

static bool fuse_loop(Module *m, Node *loop) {
    Type tile;
    Value *grid = find_grid(loop, &tile);
    const bool *varies = grid ? find_varying(m, grid) : NULL;
    if (!varies) return false;
    Region *body = grid->region;
    EACH_NODE_SAFE(n, body) {
        if (varies[n->out[0]->id]) continue;
        node_unlink(n);
        n->fork = loop->fork;
        node_insert(loop->parent, loop, n);
    }
    FoundStencil found;
    if (!find_stencil(m, grid, varies, &found)) return true;
    const int64_t trips = counted_trips(loop), count = count_sweeps(found.sweeps, &tile, trips);
    if (count == 0 || !merge_trips(m, loop, trips % count, count)) return true;
    Value **first = &loop->in[1 + grid->index], **next = yield_slot(body, grid->index);
    Site site = {
        .region = loop->parent, .before = loop, .origin = (*next)->def->origin, .fork = loop->fork};
    if (trips % count) *first = add_sweeps(m, site, &found, *first, grid->layout, trips % count);
    site.region = body, site.before = NULL;
    const char *name = (*next)->name;
    *next = add_sweeps(m, site, &found, grid, grid->layout, count);
    (*next)->name = name;
    return true;
}

Status pass_fuse_sweeps(Lowering *l) {
    l->unchanged = true;
    EACH_NESTED_NODE(n, main_body(l->module))
        if (fuse_loop(l->module, n)) l->unchanged = false;
    return STATUS_OK;
}
