#include "mesh/layout.h"

#include <inttypes.h>

const char *const combiner_names[N_COMBINERS] = {"sum", "prod", "max", "min"};

static Status check_split(Ctx *cx, Loc loc, const char *dim, const Split *s, const Type *type) {
    if (s->axis < 0 || s->axis >= type->rank)
        return REFUSE(cx, loc, "mesh dimension \"%s\" splits axis %d, which %s does not have", dim,
                      s->axis, type_text(&cx->scratch, type));
    int64_t size = type->dims[s->axis];
    if (s->outer < 1 || s->inner < 1 || size % s->outer != 0 || size / s->outer % s->inner != 0)
        return REFUSE(cx, loc,
                      "mesh dimension \"%s\" splits axis %d of %s between factors of %" PRId64
                      " and %" PRId64 ", which do not divide it",
                      dim, s->axis, type_text(&cx->scratch, type), s->outer, s->inner);
    return STATUS_OK;
}

static Status check_listed(Ctx *cx, Loc loc, const Layout *l, int dim, const Type *type) {
    const Split *s = &l->splits[dim];
    const PartRanges *parts = s->parts;
    bool fits = parts->n_parts == l->mesh->dims[dim].size && s->outer == 1 && s->inner == 1;
    for (int i = 0; fits && i < parts->first[parts->n_parts]; i++)
        fits = range_contains((Range){0, type->dims[s->axis]}, parts->ranges[i]);
    for (int d = 0; d < l->mesh->n_dims; d++)
        fits &= d == dim || !split_has_axis(l->splits[d]) || l->splits[d].axis != s->axis ||
                l->mesh->dims[d].size == 1;
    if (fits) return STATUS_OK;
    return REFUSE(cx, loc, "the ranges of mesh dimension \"%s\" do not fit axis %d of %s",
                  l->mesh->dims[dim].name, s->axis, type_text(&cx->scratch, type));
}

/* Whether all of the factor that `b` splits lies within one unit of `a`. */
static bool splits_within(const Split *a, const Split *b, const Type *type) {
    return a->inner % (type->dims[b->axis] / b->outer) == 0;
}

Status layout_check(Ctx *cx, Loc loc, const Layout *l, const Type *type) {
    if (l->stated_rank && l->stated_rank != type->rank)
        return REFUSE(cx, loc,
                      "the layout lists %d %s, but %s has %d; give a mesh dimension or _ for each",
                      l->stated_rank, l->stated_rank == 1 ? "axis" : "axes",
                      type_text(&cx->scratch, type), type->rank);
    const MeshDim *dims = l->mesh->dims;
    for (int d = 0; d < l->mesh->n_dims; d++) {
        const Split *s = &l->splits[d];
        if (!split_has_axis(*s)) continue;
        TRY(check_split(cx, loc, dims[d].name, s, type));
        if (s->kind == SPLIT_LISTED) TRY(check_listed(cx, loc, l, d, type));
        for (int e = 0; e < d && type->dims[s->axis] > 0; e++) {
            const Split *other = &l->splits[e];
            if (other->kind != SPLIT_AXIS || other->axis != s->axis) continue;
            if (dims[d].size == 1 || dims[e].size == 1) continue;
            if (!splits_within(s, other, type) && !splits_within(other, s, type))
                return REFUSE(cx, loc,
                              "mesh dimensions \"%s\" and \"%s\" split the same factor of axis %d "
                              "of %s; give each a factor of its own, as in %s(1,B)*%s(A,1) for an "
                              "axis of A x B elements",
                              dims[e].name, dims[d].name, s->axis, type_text(&cx->scratch, type),
                              dims[e].name, dims[d].name);
        }
    }
    return STATUS_OK;
}

Split split_normalise(Split s, const Type *type, const MeshDim *dim) {
    if (s.kind == SPLIT_LISTED) return s;
    if (dim->size == 1) return (Split){SPLIT_WHOLE};
    if (s.kind != SPLIT_AXIS) return (Split){.kind = s.kind, .combiner = s.combiner};
    if (type->dims[s.axis] == 0) return (Split){SPLIT_WHOLE};
    int64_t units = split_units(&s, type);
    s.inner *= units / coarsest_units(dim, units);
    return s;
}

bool split_equal(Split a, Split b) {
    return a.kind == b.kind && a.axis == b.axis && a.outer == b.outer && a.inner == b.inner &&
           a.combiner == b.combiner &&
           (a.kind != SPLIT_LISTED || part_ranges_equal(a.parts, b.parts));
}

bool layout_equal(const Layout *a, const Layout *b, const Type *type) {
    if (a->mesh != b->mesh || a->star != b->star) return false;
    for (int d = 0; d < a->mesh->n_dims; d++) {
        Split s = split_normalise(a->splits[d], type, &a->mesh->dims[d]);
        Split t = split_normalise(b->splits[d], type, &a->mesh->dims[d]);
        if (!split_equal(s, t)) return false;
    }
    return true;
}

bool layout_is_replicated(const Layout *l, const Type *type) {
    return layout_equal(l, &(Layout){.mesh = l->mesh}, type);
}

bool layout_has_partial(const Layout *l) {
    for (int d = 0; d < l->mesh->n_dims; d++)
        if (l->splits[d].kind == SPLIT_PARTIAL && l->mesh->dims[d].size > 1) return true;
    return false;
}

bool layout_is_listed(const Layout *l) {
    for (int d = 0; d < l->mesh->n_dims; d++)
        if (l->splits[d].kind == SPLIT_LISTED) return true;
    return false;
}

static bool cuts_axis(const Layout *l, int dim) {
    return l->splits[dim].kind == SPLIT_LISTED ||
           (l->splits[dim].kind == SPLIT_AXIS && l->mesh->dims[dim].size > 1);
}

bool layout_splits_axis(const Layout *l, int axis) {
    for (int d = 0; d < l->mesh->n_dims; d++)
        if (cuts_axis(l, d) && l->splits[d].axis == axis) return true;
    return false;
}

unsigned contiguous_axes(const Layout *l, const Type *type) {
    unsigned cut = 0, scattered = 0;
    for (int d = 0; l && d < l->mesh->n_dims; d++) {
        if (!cuts_axis(l, d)) continue;
        unsigned bit = 1U << l->splits[d].axis;
        if (l->splits[d].outer > 1 || (cut & bit)) scattered |= bit;
        cut |= bit;
    }
    return ((1U << type->rank) - 1) & ~scattered;
}

const PartRanges *split_ranges(Arena *a, const Layout *l, const Type *type, int dim) {
    const Split *s = &l->splits[dim];
    if (s->kind == SPLIT_LISTED) return s->parts;
    if (s->kind != SPLIT_AXIS || !(contiguous_axes(l, type) >> s->axis & 1)) return NULL;
    int n_parts = l->mesh->dims[dim].size;
    Range *ranges = NEW_ARRAY(a, Range, n_parts);
    RangeVec *lists = NEW_ARRAY(a, RangeVec, n_parts);
    for (int part = 0; part < n_parts; part++) {
        const Range units = dealt_units(&l->mesh->dims[dim], split_units(s, type), part);
        ranges[part] = (Range){units.begin * s->inner, units.end * s->inner};
        lists[part] = (RangeVec){&ranges[part], 1};
    }
    return part_ranges_new(a, lists, n_parts);
}

Tile layout_tile(const Layout *l, const Type *type, int position) {
    Tile tile = {.type = *type};
    for (int d = l->mesh->n_dims - 1; d >= 0; d--) {
        const Split *s = &l->splits[d];
        int n_parts = l->mesh->dims[d].size, part = position % n_parts;
        position /= n_parts;
        if (s->kind == SPLIT_LISTED) {
            tile.type.dims[s->axis] = part_ranges_count(s->parts, part);
            tile.origin[s->axis] = part_ranges_hull(s->parts, part).begin;
        }
        if (s->kind != SPLIT_AXIS || n_parts == 1 || type->dims[s->axis] == 0) continue;
        const int64_t units = split_units(s, type);
        const Range own = dealt_units(&l->mesh->dims[d], units, part);
        int64_t *size = &tile.type.dims[s->axis];
        *size = *size / units * range_length(own);
        tile.origin[s->axis] += own.begin * s->inner;
    }
    return tile;
}
