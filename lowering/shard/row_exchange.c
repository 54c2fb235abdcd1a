#include "lowering/shard/row_exchange.h"

#include <stdlib.h>

Division division_of(const Layout *layout, const Type *type, int axis, int n_axes) {
    Division v = {.layout = {.mesh = layout->mesh},
                  .type = *type,
                  .axis = axis,
                  .n_axes = n_axes,
                  .n_parts = 1};
    for (int d = 0; d < layout->mesh->n_dims; d++) {
        Split s = layout->splits[d];
        if (s.kind != SPLIT_AXIS || layout->mesh->dims[d].size == 1) continue;
        v.layout.splits[d] = s;
        if (s.axis < axis || s.axis >= axis + n_axes) continue;
        v.dims |= 1U << d;
        v.n_dims++;
        v.n_parts *= layout->mesh->dims[d].size;
    }
    return v;
}

static int64_t period_of(const Division *v, int dim) {
    const Split *s = &v->layout.splits[dim];
    return v->type.dims[s->axis] / s->outer;
}

/* The part along one mesh dimension that holds an index of the axis that it splits. */
static int coordinate_of(const Division *v, int dim, int64_t index) {
    int64_t period = period_of(v, dim), inner = v->layout.splits[dim].inner;
    return part_with_unit(&v->layout.mesh->dims[dim], period / inner, index % period / inner);
}

/* `place` counts through the divided axes. */
static int part_of(const Division *v, int64_t place) {
    int part = 0;
    for (int d = 0; v->dims >> d; d++) {
        if (!(v->dims >> d & 1)) continue;
        int axis = v->layout.splits[d].axis;
        int64_t index = place / dims_product(v->type.dims, axis + 1, v->axis + v->n_axes);
        part = part * v->layout.mesh->dims[d].size + coordinate_of(v, d, index);
    }
    return part;
}

/* Takes the mesh dimensions from the outermost factor of the axis to the innermost. */
static int64_t place_in_tile(const Division *v, int64_t row) {
    int64_t place = row;
    for (unsigned left = v->dims; left;) {
        int dim = __builtin_ctz(left);
        for (int d = 0; left >> d; d++)
            if ((left >> d & 1) && period_of(v, d) > period_of(v, dim)) dim = d;
        left &= ~(1U << dim);
        int64_t period = period_of(v, dim), inner = v->layout.splits[dim].inner;
        const Range units =
            dealt_units(&v->layout.mesh->dims[dim], period / inner, coordinate_of(v, dim, row));
        place = (place / period * range_length(units) - units.begin) * inner + place % period;
    }
    return place;
}

static int compare_needs(const void *left, const void *right) {
    const RowNeed *a = left, *b = right;
    if (a->user != b->user) return a->user - b->user;
    if (a->holder != b->holder) return a->holder - b->holder;
    return (a->row > b->row) - (a->row < b->row);
}

static RowNeed need_at(const RowExchange *x, int64_t element) {
    const Type *shape = &x->indices->type;
    int64_t row = tensor_int(x->indices, element);
    if (row < 0) row += x->table.type.dims[x->table.axis];
    int64_t place = element / dims_product(shape->dims, x->result.n_axes, shape->rank);
    return (RowNeed){
        .user = part_of(&x->result, place), .holder = part_of(&x->table, row), .row = row};
}

bool find_row_needs(Ctx *cx, RowExchange *x) {
    int64_t count = type_elements(&x->indices->type), length = x->table.type.dims[x->table.axis];
    x->needs = NEW_ARRAY(&cx->scratch, RowNeed, count);
    for (int64_t i = 0; i < count; i++) {
        int64_t index = tensor_int(x->indices, i);
        if (index < -length || index >= length) return false;
        x->needs[i] = need_at(x, i);
    }
    qsort(x->needs, (size_t)count, sizeof *x->needs, compare_needs);
    x->n_needs = 0;
    for (int64_t i = 0; i < count; i++)
        if (i == 0 || compare_needs(&x->needs[x->n_needs - 1], &x->needs[i]))
            x->needs[x->n_needs++] = x->needs[i];
    return true;
}

/* Past the needs that have the user and the holder of need `first`. */
static int64_t end_of_pair(const RowExchange *x, int64_t first) {
    const RowNeed *pair = &x->needs[first];
    int64_t end = first;
    while (end < x->n_needs && x->needs[end].user == pair->user &&
           x->needs[end].holder == pair->holder)
        end++;
    return end;
}

const PartRanges *needed_ranges(Arena *a, const RowExchange *x, bool own_is_free) {
    Arena *scratch = &a->cx->scratch;
    RangeVec *lists = NEW_ARRAY(scratch, RangeVec, x->result.n_parts);
    for (int64_t first = 0, end; first < x->n_needs; first = end) {
        const RowNeed *need = &x->needs[first];
        end = end_of_pair(x, first);
        Range hull = {need->row, x->needs[end - 1].row + 1};
        bool is_free = own_is_free && (!x->table.dims || need->holder == need->user);
        if (!is_free && range_length(hull) != end - first) return NULL;
        PUSH(scratch, &lists[need->user], hull);
    }
    return part_ranges_new(a, lists, x->result.n_parts);
}

Packing pack_rows(Arena *a, const RowExchange *x) {
    Arena *scratch = &a->cx->scratch;
    int n_holders = x->table.n_parts;
    int64_t *next = NEW_ARRAY(scratch, int64_t, n_holders + 1);
    RangeVec *held = NEW_ARRAY(scratch, RangeVec, n_holders);
    RangeVec *used = NEW_ARRAY(scratch, RangeVec, x->result.n_parts);
    for (int64_t i = 0; i < x->n_needs; i++) next[x->needs[i].holder + 1]++;
    for (int holder = 0; holder < n_holders; holder++) {
        next[holder + 1] += next[holder];
        PUSH(scratch, &held[holder], (Range){next[holder], next[holder + 1]});
    }
    int64_t *places = NEW_ARRAY(a, int64_t, x->n_needs);
    for (int64_t first = 0, end; first < x->n_needs; first = end) {
        end = end_of_pair(x, first);
        int64_t *at = &next[x->needs[first].holder];
        PUSH(scratch, &used[x->needs[first].user], (Range){*at, *at + end - first});
        for (int64_t i = first; i < end; i++)
            places[(*at)++] = place_in_tile(&x->table, x->needs[i].row);
    }
    return (Packing){.length = x->n_needs,
                     .by_holder = part_ranges_new(a, held, n_holders),
                     .by_user = part_ranges_new(a, used, x->result.n_parts),
                     .places = places};
}

Tensor local_indices(Arena *a, const RowExchange *x, const PartRanges *ranges) {
    Tensor local = {x->indices->type};
    local.type.dtype = DTYPE_I64;
    int64_t count = type_elements(&local.type);
    int64_t *places = local.data = NEW_ARRAY(a, int64_t, count);
    int64_t *first = NEW_ARRAY(&a->cx->scratch, int64_t, x->result.n_parts);
    for (int64_t i = x->n_needs - 1; i >= 0; i--) first[x->needs[i].user] = i;
    for (int64_t i = 0; i < count; i++) {
        RowNeed need = need_at(x, i);
        if (ranges) {
            places[i] = part_ranges_position(ranges, need.user, need.row);
            continue;
        }
        const RowNeed *found =
            bsearch(&need, x->needs, (size_t)x->n_needs, sizeof need, compare_needs);
        places[i] = found - x->needs - first[need.user];
    }
    return local;
}
