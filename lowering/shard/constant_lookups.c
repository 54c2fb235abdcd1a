/* Along an axis where each device needs one range of each other's tile, as in most resizing, those
 * ranges move as halos do. Along any other, each device first packs the rows that it sends, in the
 * order of their receivers. Either way a pair of devices exchanges one message, and the lookup then
 * runs on what has arrived, at indices that were made local here.
 *
 * A layout lists ranges for one mesh dimension. Where several divide the axis, the packed rows pass
 * to a mesh of the same devices that has those as one dimension, which moves nothing. */
#include "lowering/shard/constant_lookups.h"

#include "lowering/shard/row_exchange.h"

typedef struct {
    Type type;
    Layout layout;
} Shape;

/* One lookup of a chain. */
typedef struct {
    Node *node;
    RowExchange rows;
    const PartRanges *ranges; /* NULL if the rows are packed. */
    Packing packing;
} Link;

typedef struct {
    Module *module;
    Site site;
    int microbatch;
    const char *name; /* Of the table. */
} Writer;

static Value *add(const Writer *w, const OpDef *op, Values in, Attrs attrs, const Shape *shape) {
    Value *v = add_value(w->module, w->site, op, in, attrs, &shape->type,
                         layout_keep(w->module, shape->layout));
    v->def->microbatch = w->microbatch;
    return v;
}

/* Left for partition to carry out. */
static Value *in_layout(const Writer *w, Value *v, Layout layout) {
    return add(w, &op_transfer, VALUES(v), NO_ATTRS, &(Shape){v->type, layout});
}

static Value *send(const Writer *w, Value *v, Layout to, const char *kind) {
    if (!v->name) v->name = w->name;
    Value *moved = add_transfer(w->module, w->site, v, layout_keep(w->module, to), kind);
    moved->def->microbatch = w->microbatch;
    if (w->site.fork) node_set_attr(w->module->arena, moved->def, INT_ATTR("sender", w->site.fork));
    return moved;
}

static Value *add_constant(const Writer *w, Tensor t, Layout layout) {
    const Tensor *kept = COPY_ARRAY(w->module->arena, Tensor, &t, 1);
    return add(w, &op_Constant, NO_VALUES, ATTRS(TENSOR_ATTR("value", kept)),
               &(Shape){t.type, layout});
}

static Value *add_on_tiles(const Writer *w, const OpDef *op, Values in, int axis,
                           const Shape *shape) {
    return add(w, op, in, ATTRS(INT_ATTR("axis", axis)), shape);
}

/* ---- The packed rows on one side of the transfer */

typedef struct {
    const Division *division;
    const PartRanges *ranges;
    int axis;
    int64_t length;
} PackedSide;

static PackedSide holders_of(const Link *link) {
    return (PackedSide){.division = &link->rows.table,
                        .ranges = link->packing.by_holder,
                        .axis = link->rows.table.axis,
                        .length = link->packing.length};
}

static PackedSide users_of(const Link *link) {
    const Division *table = &link->rows.table;
    return (PackedSide){.division = &link->rows.result,
                        .ranges = link->ranges ? link->ranges : link->packing.by_user,
                        .axis = table->axis,
                        .length =
                            link->ranges ? table->type.dims[table->axis] : link->packing.length};
}

static int first_dim(const Division *v) { return __builtin_ctz(v->dims); }

/* The first of the division's dimensions has all its parts, and the others have size 1. */
static const Mesh *merged_mesh(Module *m, const Division *v) {
    const Mesh *mesh = v->layout.mesh;
    const char *name = arena_printf(m->arena, OWN_MESH_PREFIX "merged%u.%s", v->dims, mesh->name);
    Mesh *merged = module_find_mesh(m, name);
    if (merged) return merged;
    MeshDim dims[MAX_MESH_DIMS];
    for (int d = 0; d < mesh->n_dims; d++) {
        dims[d] = mesh->dims[d];
        if (v->dims >> d & 1)
            dims[d] = (MeshDim){.name = dims[d].name, .size = d == first_dim(v) ? v->n_parts : 1};
    }
    int64_t *devices = NEW_ARRAY(&m->cx->scratch, int64_t, mesh->n_devices);
    for (int position = 0; position < mesh->n_devices; position++) {
        int part = 0, at = 0;
        for (int d = 0; d < mesh->n_dims; d++)
            if (v->dims >> d & 1)
                part = part * mesh->dims[d].size + mesh_coordinate(mesh, position, d);
        for (int d = 0; d < mesh->n_dims; d++)
            at = at * dims[d].size +
                 (d == first_dim(v) ? part : mesh_coordinate(mesh, position, d) % dims[d].size);
        devices[at] = mesh->devices[position];
    }
    Status status =
        mesh_new(m->arena, mesh->loc, name, dims, mesh->n_dims, devices, mesh->n_devices, &merged);
    if (status == STATUS_OK) status = module_add_mesh(m, merged);
    if (status != STATUS_OK) ctx_escape(m->cx, status);
    return merged;
}

static int64_t longest_part(const PackedSide *s) {
    int64_t longest = 0;
    for (int part = 0; part < s->ranges->n_parts; part++)
        longest = max_i64(longest, part_ranges_count(s->ranges, part));
    return longest;
}

/* As the transfer sees them. The other axes are those of `shape`. */
static Shape listed_shape(Module *m, const PackedSide *s, Shape shape) {
    const Division *v = s->division;
    shape.type.dims[s->axis] = s->length;
    for (int d = 0; v->dims >> d; d++)
        if (v->dims >> d & 1)
            shape.layout.splits[d] =
                d == first_dim(v) ? split_listed(s->axis, s->ranges) : (Split){SPLIT_WHOLE};
    if (v->n_dims > 1) shape.layout.mesh = merged_mesh(m, v);
    return shape;
}

/* With every part padded to the longest, which needs no lists. */
static Shape padded_shape(const PackedSide *s, Shape shape) {
    const Division *v = s->division;
    int64_t outer = 1, inner = shape.type.dims[s->axis] = v->n_parts * longest_part(s);
    shape.layout.mesh = v->layout.mesh;
    for (int d = 0; v->dims >> d; d++) {
        if (!(v->dims >> d & 1)) continue;
        inner /= v->layout.mesh->dims[d].size;
        shape.layout.splits[d] =
            (Split){.kind = SPLIT_AXIS, .axis = s->axis, .outer = outer, .inner = inner};
        outer *= v->layout.mesh->dims[d].size;
    }
    return shape;
}

/* As the lookups see them. */
static Shape local_shape(Module *m, const PackedSide *s, Shape shape) {
    return s->division->n_dims <= 1 ? listed_shape(m, s, shape) : padded_shape(s, shape);
}

static Shape shape_of(const Value *v) { return (Shape){v->type, *v->layout}; }

/* The padded parts, on the merged mesh. */
static Shape merged_shape(Module *m, const PackedSide *s, Shape shape) {
    shape = listed_shape(m, s, shape);
    shape.type.dims[s->axis] = s->division->n_parts * longest_part(s);
    shape.layout.splits[first_dim(s->division)] =
        (Split){.kind = SPLIT_AXIS, .axis = s->axis, .outer = 1, .inner = 1};
    return shape;
}

static Value *local_to_listed(const Writer *w, const PackedSide *s, Value *v) {
    if (s->division->n_dims <= 1) return v;
    Shape listed = listed_shape(w->module, s, shape_of(v));
    v = send(w, v, merged_shape(w->module, s, listed).layout, "lookup");
    return add(w, &op_retile, VALUES(v), NO_ATTRS, &listed);
}

static Value *listed_to_local(const Writer *w, const PackedSide *s, Value *v) {
    if (s->division->n_dims <= 1) return v;
    Shape merged = merged_shape(w->module, s, shape_of(v));
    v = add(w, &op_retile, VALUES(v), NO_ATTRS, &merged);
    return send(w, v, local_shape(w->module, s, merged).layout, "lookup");
}

/* ---- The constants */

/* Where each holder finds the rows that it packs. */
static Value *add_places(const Writer *w, const Link *link) {
    PackedSide side = holders_of(link);
    side.axis = 0;
    Shape list = {{.dtype = DTYPE_I64, .rank = 1}, {.mesh = side.division->layout.mesh}};
    list = local_shape(w->module, &side, list);
    Tensor places = {list.type, link->packing.places};
    if (side.division->n_dims > 1) {
        int64_t *padded = places.data = NEW_ARRAY(w->module->arena, int64_t, list.type.dims[0]);
        for (int64_t part = 0, longest = longest_part(&side); part < side.ranges->n_parts; part++) {
            Range own = part_ranges_hull(side.ranges, (int)part);
            memcpy(padded + part * longest, link->packing.places + own.begin,
                   (size_t)range_length(own) * sizeof *padded);
        }
    }
    return add_constant(w, places, list.layout);
}

static Layout layout_of_indices(const Division *result) {
    Layout layout = {.mesh = result->layout.mesh};
    for (int d = 0; result->dims >> d; d++) {
        if (!(result->dims >> d & 1)) continue;
        layout.splits[d] = result->layout.splits[d];
        layout.splits[d].axis -= result->axis;
    }
    return layout;
}

static Value *add_local_indices(const Writer *w, const Link *link) {
    return add_constant(w, local_indices(w->module->arena, &link->rows, link->ranges),
                        layout_of_indices(&link->rows.result));
}

/* ---- Planning */

/* The table's type, with its other axes split as the result's are. */
static Shape table_for_result(const RowExchange *x) {
    Shape shape = {x->table.type, x->result.layout};
    for (int d = 0; d < shape.layout.mesh->n_dims; d++) {
        Split *s = &shape.layout.splits[d];
        if (x->result.dims >> d & 1)
            *s = (Split){SPLIT_WHOLE};
        else if (s->kind == SPLIT_AXIS && s->axis >= x->result.axis)
            s->axis -= x->result.n_axes - 1;
    }
    return shape;
}

/* Whether a user that has a holder's number gets that holder's rows from itself alone. */
static bool own_rows_stay(const RowExchange *x) {
    const Layout *from = &x->table.layout, to = table_for_result(x).layout;
    if (from->mesh != to.mesh || (x->table.dims && x->table.dims != x->result.dims)) return false;
    for (int d = 0; d < to.mesh->n_dims; d++)
        if (from->splits[d].kind != SPLIT_WHOLE && !(x->table.dims >> d & 1) &&
            !split_equal(from->splits[d], to.splits[d]))
            return false;
    return true;
}

static void plan_link(Module *m, Link *link, bool alone) {
    const RowExchange *x = &link->rows;
    const Division *table = &x->table;
    bool fits = x->result.n_dims == 0
                    ? x->n_needs == table->type.dims[table->axis]
                    : x->result.n_dims == 1 &&
                          (contiguous_axes(&table->layout, &table->type) >> table->axis & 1);
    link->ranges = fits ? needed_ranges(m->arena, x, alone && own_rows_stay(x)) : NULL;
    if (!link->ranges) link->packing = pack_rows(m->arena, x);
}

static bool find_needs(Builder *b, Link *link) {
    link->rows.indices = build_peek(b, link->node->in[1]);
    return link->rows.indices && find_row_needs(b->cx, &link->rows);
}

/* As declared, except that a shrunken image is gathered in place of the larger one. */
static Layout layout_of_work(const Value *table, const Node *last) {
    const Value *result = last->out[0];
    Layout layout = result->layout->mesh == last->mesh ? *result->layout : (Layout){last->mesh};
    bool shrinks = node_is(last, &op_interpolate) &&
                   type_elements(&result->type) < type_elements(&table->type);
    for (int d = 0; shrinks && table->layout->mesh == last->mesh && d < last->mesh->n_dims; d++) {
        Split s = table->layout->splits[d];
        if (layout.splits[d].kind == SPLIT_WHOLE && s.kind == SPLIT_AXIS &&
            !layout_splits_axis(&layout, s.axis))
            layout.splits[d] = (Split){.kind = SPLIT_AXIS, .axis = s.axis, .outer = 1, .inner = 1};
    }
    return layout;
}

/* Gather's own rule serves where every device has the whole axis already. */
static bool needs_exchange(const Link *link) {
    const RowExchange *x = &link->rows;
    return x->table.dims || (x->result.dims && (node_is(link->node, &op_interpolate) ||
                                                x->table.layout.mesh != x->result.layout.mesh));
}

/* ---- Writing */

static Writer writer_before(Module *m, Node *n, const Node *lookup, const Value *table) {
    return (Writer){
        .module = m,
        .site = {.region = n->parent, .before = n, .origin = lookup->origin, .fork = n->fork},
        .microbatch = n->microbatch,
        .name = table->name ? table->name : node_label(m->arena, lookup)};
}

/* In the table's own region, so that a loop does not fetch what it only reads. */
static Value *fetch_rows(Module *m, Value *table, const Link *links, int n_links) {
    Node *first = links[0].node;
    Writer w = writer_before(m, ancestor_in(value_region(table), first), first, table);
    Value *v = in_layout(&w, table, links[0].rows.table.layout);
    Shape wanted = table_for_result(&links[n_links - 1].rows);
    const char *kind = "halo";
    for (const Link *link = links; link < links + n_links; link++) {
        PackedSide holders = holders_of(link), users = users_of(link);
        wanted = listed_shape(m, &users, wanted);
        if (link->ranges) continue;
        Shape packed = local_shape(m, &holders, shape_of(v));
        v = add_on_tiles(&w, &op_tile_gather, VALUES(v, add_places(&w, link)), holders.axis,
                         &packed);
        v = local_to_listed(&w, &holders, v);
        kind = "lookup";
    }
    if (table->layout->mesh != first->mesh)
        kind = table->layout->mesh == host_mesh(m) ? "input" : "stage";
    PackedSide users = users_of(&links[0]);
    return listed_to_local(&w, &users, send(&w, v, wanted.layout, kind));
}

/* The Cast by which the first lookup's own op widens its table, as Resize does an image of bytes.
 * The rows move before that. NULL if there is none. */
static const Node *widening_of(const Value *table, const Node *first) {
    const Node *cast = table->def;
    if (!node_is(cast, &op_Cast) || cast->origin != first->origin) return NULL;
    const Value *narrow = value_resolve(cast->in[0]);
    return same_tiles(narrow, table) && type_bytes(&narrow->type) < type_bytes(&table->type) ? cast
                                                                                             : NULL;
}

static Value *widen_rows(const Writer *w, const Node *cast, Value *rows, const Link *links,
                         int n_links) {
    Shape shape = shape_of(rows);
    for (int i = 0; i < n_links; i++) {
        PackedSide users = users_of(&links[i]);
        shape = padded_shape(&users, shape);
    }
    rows = add(w, &op_retile, VALUES(rows), NO_ATTRS, &shape);
    shape.type.dtype = cast->out[0]->type.dtype;
    return add(w, &op_Cast, VALUES(rows), node_attrs(cast), &shape);
}

static Value *look_up_locally(const Writer *w, const Link *link, Value *rows, bool is_last) {
    const Division *result = &link->rows.result;
    Shape shape = is_last ? (Shape){result->type, result->layout} : shape_of(rows);
    if (!is_last) shape.type.dims[result->axis] = result->type.dims[result->axis];
    for (int d = 0; result->dims >> d; d++)
        if (result->dims >> d & 1) shape.layout.splits[d] = result->layout.splits[d];
    Value *indices = add_local_indices(w, link);
    if (node_is(link->node, &op_Gather))
        return add_on_tiles(w, &op_tile_gather, VALUES(rows, indices), result->axis, &shape);
    Value *weights = in_layout(w, link->node->in[2], layout_of_indices(result));
    return add_on_tiles(w, &op_tile_interpolate, VALUES(rows, indices, weights), result->axis,
                        &shape);
}

Value *exchange_for_lookups(Builder *b, NodeVec chain) {
    Module *m = b->module;
    Node *last = chain.at[chain.n - 1];
    Value *table = value_resolve(chain.at[0]->in[0]), *result = last->out[0];
    if (layout_has_partial(result->layout)) return NULL;
    const Node *cast = widening_of(table, chain.at[0]);
    if (cast) table = value_resolve(cast->in[0]);
    Layout work = layout_of_work(table, last);
    Link *links = NEW_ARRAY(&m->cx->scratch, Link, chain.n);
    bool is_needed = false;
    for (int i = 0; i < chain.n; i++) {
        Node *n = links[i].node = chain.at[i];
        RowExchange *x = &links[i].rows;
        x->table = division_of(table->layout, &table->type, lookup_axis(n), 1);
        x->result = division_of(&work, &result->type, lookup_axis(n), lookup_rank(n));
        if (chain.n > 1 && (x->table.n_dims > 1 || x->result.n_dims > 1)) return NULL;
        is_needed |= needs_exchange(&links[i]);
    }
    for (int i = 0; i < chain.n; i++)
        if (!is_needed || !find_needs(b, &links[i])) return NULL;
    for (int i = 0; i < chain.n; i++) plan_link(m, &links[i], chain.n == 1);
    Value *v = fetch_rows(m, table, links, chain.n);
    Writer w = writer_before(m, last, last, table);
    if (cast) v = widen_rows(&w, cast, v, links, chain.n);
    for (int i = 0; i < chain.n; i++) v = look_up_locally(&w, &links[i], v, i == chain.n - 1);
    return in_layout(&w, v, *result->layout);
}

Value *exchange_for_scatter(Builder *b, Node *n) {
    Module *m = b->module;
    Value *updates = value_resolve(n->in[0]), *table = n->out[0];
    if (updates->layout->mesh != n->mesh || table->layout->mesh != n->mesh) return NULL;
    int axis = lookup_axis(n);
    Link link = {n,
                 {.table = division_of(table->layout, &table->type, axis, 1),
                  .result = division_of(updates->layout, &updates->type, axis, lookup_rank(n))}};
    if (!link.rows.table.dims || !find_needs(b, &link)) return NULL;
    link.packing = pack_rows(m->arena, &link.rows);
    PackedSide holders = holders_of(&link), users = users_of(&link);
    Writer w = writer_before(m, n, n, updates);
    Shape sums = local_shape(m, &users, table_for_result(&link.rows));
    Shape own = {table->type, link.rows.table.layout};
    Value *v = in_layout(&w, updates, link.rows.result.layout);
    v = add_on_tiles(&w, &op_tile_scatter_add, VALUES(v, add_local_indices(&w, &link)), axis,
                     &sums);
    v = send(&w, local_to_listed(&w, &users, v), listed_shape(m, &holders, own).layout, "lookup");
    v = listed_to_local(&w, &holders, v);
    return add_on_tiles(&w, &op_tile_scatter_add, VALUES(v, add_places(&w, &link)), axis, &own);
}
