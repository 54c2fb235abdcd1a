/* Layouts and routes against an oracle that deals out the elements one at a time. */
#include <time.h>

#include "base/text.h"
#include "mesh/route.h"
#include "tests/unit/unit.h"

enum { N_DEVICES = 16, MOST_ELEMENTS = 400 };

static const char *const dim_names[] = {"x", "y", "z"};

static Mesh *grid(Arena *a, int n_dims, const int *sizes, const int64_t *devices, int first) {
    MeshDim dims[3];
    int n = 1;
    for (int d = 0; d < n_dims; d++) dims[d] = (MeshDim){dim_names[d], sizes[d]}, n *= sizes[d];
    int64_t *ids = NEW_ARRAY(a, int64_t, n);
    for (int i = 0; i < n; i++) ids[i] = devices ? devices[i] : first + i;
    Mesh *mesh = NULL;
    assert_ok(a->cx, mesh_new(a, NO_LOC, "m", dims, n_dims, ids, n, &mesh));
    return mesh;
}

/* Half stay equal. Of the others, some are so uneven that a device gets nothing. */
static MeshDim with_random_shares(Arena *a, uint64_t *seed, MeshDim dim) {
    static const int largest[] = {2, 4, 12, MAX_SHARE};
    if (random_below(seed, 2)) return dim;
    int *shares = NEW_ARRAY(a, int, dim.size);
    const int most = largest[random_below(seed, COUNT_OF(largest))];
    for (int i = 0; i < dim.size; i++) shares[i] = 1 + (int)random_below(seed, most);
    dim.shares = shares;
    return dim;
}

/* Gives each unit in turn to the part that would finish it first. */
static void deal_one_by_one(const MeshDim *dim, int64_t units, int64_t counts[N_DEVICES]) {
    for (int i = 0; i < dim->size; i++) counts[i] = units == dim->size;
    for (int64_t unit = 0; units != dim->size && unit < units; unit++) {
        int best = 0;
        for (int i = 1; i < dim->size; i++)
            if ((counts[i] + 1) * dim_share(dim, best) < (counts[best] + 1) * dim_share(dim, i))
                best = i;
        counts[best]++;
    }
}

static Mesh *random_mesh(Arena *a, uint64_t *seed, const Mesh *shaped_like) {
    int sizes[3], n_dims = shaped_like ? shaped_like->n_dims : (int)random_below(seed, 4);
    for (int d = 0, room = N_DEVICES; d < n_dims; room /= sizes[d++])
        sizes[d] =
            shaped_like ? shaped_like->dims[d].size : 1 + (int)random_below(seed, min_i64(room, 5));
    int64_t devices[N_DEVICES] = {0};
    for (int i = 0; i < N_DEVICES; i++) {
        int64_t other = random_below(seed, i + 1);
        devices[i] = devices[other];
        devices[other] = i;
    }
    const Mesh *equal = grid(a, n_dims, sizes, devices, 0);
    MeshDim dims[3];
    for (int d = 0; d < n_dims; d++) dims[d] = with_random_shares(a, seed, equal->dims[d]);
    Mesh *mesh = NULL;
    assert_ok(a->cx, mesh_new(a, NO_LOC, "m", dims, n_dims, devices, equal->n_devices, &mesh));
    return mesh;
}

static Type random_type(uint64_t *seed) {
    static const int sizes[] = {1, 2, 3, 4, 5, 6, 7, 8, 12, 18, 24, 30, 36, 60, 72, 120};
    bool tall = random_below(seed, 8) == 0; /* So that a box's view has few axes to spare. */
    Type type = {DTYPE_I32,
                 tall ? MAX_RANK - (int)random_below(seed, 2) : (int)random_below(seed, 4)};
    for (int axis = 0, room = MOST_ELEMENTS; axis < type.rank; axis++) {
        int size = sizes[random_below(seed, COUNT_OF(sizes))];
        if (size > room) size = 1 + (int)random_below(seed, min_i64(room, 4));
        room /= size;
        type.dims[axis] = random_below(seed, 100) ? size : 0;
    }
    return type;
}

static int64_t random_divisor(uint64_t *seed, int64_t n) {
    int64_t divisor = 1 + random_below(seed, 1 + random_below(seed, max_i64(n, 1)));
    while (n % divisor) divisor--;
    return divisor;
}

static Layout random_layout(Ctx *cx, uint64_t *seed, const Mesh *mesh, const Type *type) {
    Layout l = {.mesh = mesh};
    for (int d = 0; d < mesh->n_dims && type->rank; d++) {
        if (random_below(seed, 4) == 0) continue;
        for (int attempt = 0; attempt < 8; attempt++) {
            Split s = {SPLIT_AXIS, (int)random_below(seed, min_i64(type->rank, 3)), 1, 1};
            if (random_below(seed, 2)) s.outer = random_divisor(seed, type->dims[s.axis]);
            if (random_below(seed, 2)) s.inner = random_divisor(seed, type->dims[s.axis] / s.outer);
            l.splits[d] = s;
            if (layout_check(cx, NO_LOC, &l, type) == STATUS_OK) break;
            l.splits[d] = (Split){SPLIT_WHOLE};
        }
    }
    return l;
}

static bool holds(const Layout *l, const Type *type, int position, int64_t element) {
    for (int d = l->mesh->n_dims - 1; d >= 0; position /= l->mesh->dims[d--].size) {
        const Split *s = &l->splits[d];
        if (s->kind != SPLIT_AXIS) continue;
        int64_t size = type->dims[s->axis], units = size / s->outer / s->inner;
        int64_t index = element / dims_product(type->dims, s->axis + 1, type->rank) % size;
        int n = l->mesh->dims[d].size, owner = -1;
        int64_t counts[N_DEVICES];
        if (l->mesh->dims[d].shares) deal_one_by_one(&l->mesh->dims[d], units, counts);
        for (int64_t unit = index / s->inner % units; unit >= 0;) {
            owner++;
            unit -= l->mesh->dims[d].shares ? counts[owner] : units / n + (owner < units % n);
        }
        if (owner != position % n) return false;
    }
    return true;
}

typedef struct {
    int peer;
    Box box;
} Piece;

/* One device on one side: the whole tensor's number for each element of its tile, and its boxes. */
typedef struct {
    Arena *arena;
    IntVec elements;
    View view;
    VEC(Piece) pieces;
} Holder;

static void record(void *user, int peer, const Box *box) {
    Holder *h = user;
    PUSH(h->arena, &h->pieces, ((Piece){peer, *box}));
}

static Holder holder(Arena *a, const Route *r, Side side, int device) {
    const Layout *l = side == SIDE_SOURCE ? r->from : r->to;
    Holder h = {a};
    route_visit(r, side, device, record, &h);
    int position = mesh_position(l->mesh, device);
    if (position < 0) {
        assert_int_equal(h.pieces.n, 0);
        return h;
    }
    for (int e = 0; e < type_elements(r->type); e++)
        if (holds(l, r->type, position, e)) PUSH(a, &h.elements, e);
    Tile tile = layout_tile(l, r->type, position);
    assert_int_equal(type_elements(&tile.type), h.elements.n);
    const Type largest = largest_tile(l, r->type);
    for (int axis = 0; axis < r->type->rank; axis++)
        assert_true(tile.type.dims[axis] <= largest.dims[axis]);
    int64_t first = 0;
    for (int axis = 0; axis < r->type->rank; axis++)
        first = first * r->type->dims[axis] + tile.origin[axis];
    if (h.elements.n) assert_int_equal(first, h.elements.at[0]);
    h.view = view_dense(&tile.type);
    return h;
}

static int64_t place_in_tile(const Holder *h, const View *view, int64_t i) {
    int64_t place = view->offset + view_offset_of(view, view->type.rank, i);
    assert_in_range(place, 0, h->elements.n - 1);
    return place;
}

static void check_target(Arena *a, const Route *r, Holder *sources, int device) {
    Holder target = holder(a, r, SIDE_TARGET, device);
    int arrivals[MOST_ELEMENTS] = {0}, cursors[N_DEVICES] = {0};
    int own = mesh_position(r->from->mesh, device);
    for (int p = 0; p < target.pieces.n; p++) {
        const Piece *received = &target.pieces.at[p];
        Holder *source = &sources[received->peer];
        int *next = &cursors[received->peer];
        while (*next < source->pieces.n && source->pieces.at[*next].peer != device) ++*next;
        assert_true(*next < source->pieces.n);
        Piece *sent = &source->pieces.at[*next];
        sent->peer = -1;
        View from = box_view(&sent->box, SIDE_SOURCE, &source->view);
        View to = box_view(&received->box, SIDE_TARGET, &target.view);
        assert_true(from.type.rank <= MAX_RANK && same_type(&from.type, &to.type));
        assert_true(sent->box.elements > 0 && sent->box.elements == type_elements(&to.type));
        for (int64_t i = 0; i < sent->box.elements; i++) {
            int64_t place = place_in_tile(&target, &to, i);
            int element = target.elements.at[place];
            assert_int_equal(source->elements.at[place_in_tile(source, &from, i)], element);
            if (own >= 0 && holds(r->from, r->type, own, element))
                assert_int_equal(received->peer, device);
            arrivals[place]++;
        }
    }
    for (int i = 0; i < target.elements.n; i++) assert_int_equal(arrivals[i], 1);
}

static void random_routes_deliver_each_element_once(void **state) {
    Ctx *cx = *state;
    Arena *a = &cx->scratch;
    uint64_t seed = 1;
    for (int round = 0; round < 30000; round++, arena_reset(a)) {
        Type type = random_type(&seed);
        const Mesh *first = random_mesh(a, &seed, NULL);
        int64_t kinship = random_below(&seed, 4);
        const Mesh *second = kinship ? random_mesh(a, &seed, kinship == 1 ? first : NULL) : first;
        Layout from = random_layout(cx, &seed, first, &type);
        Layout to = random_layout(cx, &seed, second, &type);
        Route route = {&type, &from, &to};
        Holder sources[N_DEVICES];
        for (int d = 0; d < N_DEVICES; d++) sources[d] = holder(a, &route, SIDE_SOURCE, d);
        for (int d = 0; d < N_DEVICES; d++) check_target(a, &route, sources, d);
        for (int d = 0; d < N_DEVICES; d++)
            for (int p = 0; p < sources[d].pieces.n; p++)
                assert_int_equal(sources[d].pieces.at[p].peer, -1);
    }
}

static void equal_layouts_have_equal_tiles(void **state) {
    Ctx *cx = *state;
    uint64_t seed = 2;
    int n_equal = 0;
    for (int round = 0; round < 5000; round++, arena_reset(&cx->scratch)) {
        Type type = random_type(&seed);
        if (type_elements(&type) == 0) continue;
        const Mesh *mesh = random_mesh(&cx->scratch, &seed, NULL);
        Layout a = random_layout(cx, &seed, mesh, &type), b = random_layout(cx, &seed, mesh, &type);
        if (!layout_equal(&a, &b, &type)) continue;
        n_equal += !layout_is_replicated(&a, &type);
        for (int p = 0; p < mesh->n_devices; p++)
            for (int64_t e = 0; e < type_elements(&type); e++)
                assert_int_equal(holds(&a, &type, p, e), holds(&b, &type, p, e));
    }
    assert_true(n_equal > 100);
}

static void heads_are_dealt_out_whole(void **state) {
    Ctx *cx = *state;
    Layout l = {grid(&cx->arena, 1, (int[]){5}, NULL, 0), {{SPLIT_AXIS, 0, 3, 64}}};
    const Type qkv = {DTYPE_F32, 1, {2304}};
    const int columns[] = {192, 192, 128, 128, 128};
    for (int p = 0; p < 5; p++)
        assert_int_equal(layout_tile(&l, &qkv, p).type.dims[0], 3 * columns[p]);
}

typedef struct {
    int64_t boxes, elements;
    int last_peer;
} Tally;

static void count(void *user, int peer, const Box *box) {
    Tally *t = user;
    assert_true(box->elements * 4 <= MAX_BOX_BYTES);
    *t = (Tally){t->boxes + 1, t->elements + box->elements, peer};
}

static Tally tally(const Route *r, Side side, int device) {
    Tally t = {0};
    route_visit(r, side, device, count, &t);
    return t;
}

static void replicas_share_the_sending(void **state) {
    Arena *a = &((Ctx *)*state)->arena;
    const Type type = {DTYPE_F32, 1, {24}};
    Layout from = {grid(a, 1, (int[]){3}, NULL, 0)};
    Layout to = {grid(a, 2, (int[]){2, 3}, NULL, 3), {[1] = {SPLIT_AXIS, 0, 1, 1}}};
    for (int d = 0; d < 3; d++)
        assert_int_equal(tally(&(Route){&type, &from, &to}, SIDE_SOURCE, d).elements, 16);
    Layout twin = {grid(a, 1, (int[]){3}, (int64_t[]){5, 3, 4}, 0)};
    for (int d = 0; d < 3; d++)
        assert_int_equal(tally(&(Route){&type, &from, &twin}, SIDE_SOURCE, d).last_peer,
                         twin.mesh->devices[d]);
}

/* The pieces of one tile, which follow each other in it without a gap. */
static void follow_on(void *user, int peer, const Box *box) {
    Holder *h = user;
    View piece = box_view(box, SIDE_TARGET, &h->view);
    assert_true(peer == 0 && view_is_dense(&piece) && box->elements * 4 <= MAX_BOX_BYTES);
    assert_int_equal(piece.offset, h->pieces.n ? h->pieces.at[0].box.elements : 0);
    if (!h->pieces.n) PUSH(h->arena, &h->pieces, (Piece){0});
    h->pieces.at[0].box.elements += box->elements;
}

static void large_boxes_come_in_pieces(void **state) {
    Arena *a = &((Ctx *)*state)->arena;
    const Type types[] = {{DTYPE_F32, 1, {3000000002}},
                          {DTYPE_F32, 2, {6, 900000001}},
                          {DTYPE_F32, 3, {6, 40000, 30001}}};
    for (int i = 0; i < 2 * COUNT_OF(types); i++) {
        const Type *type = &types[i / 2];
        Layout from = {grid(a, 1, (int[]){1}, NULL, 0)};
        Layout to = {grid(a, 1, (int[]){2}, NULL, 1), {{SPLIT_AXIS, 0, 1 + i % 2, 1}}};
        Tile tile = layout_tile(&to, type, 0);
        Holder h = {a, .view = view_dense(&tile.type)};
        route_visit(&(Route){type, &from, &to}, SIDE_TARGET, 1, follow_on, &h);
        assert_int_equal(h.pieces.at[0].box.elements, type_elements(&tile.type));
    }
}

/* Of both sides of every device, each of which must have `boxes`. */
static double seconds_for(const Route *r, int boxes) {
    clock_t start = clock();
    for (int d = 0; d < r->from->mesh->n_devices; d++)
        for (Side side = SIDE_SOURCE; side <= SIDE_TARGET; side++)
            assert_int_equal(tally(r, side, d).boxes, boxes);
    return (double)(clock() - start) / CLOCKS_PER_SEC;
}

static void cost_follows_the_number_of_peers(void **state) {
    Arena *a = &((Ctx *)*state)->arena;
    const Type type = {DTYPE_F32, 2, {2048, 2048}};
    const Mesh *line = grid(a, 1, (int[]){1024}, NULL, 0);
    const Mesh *groups = grid(a, 2, (int[]){128, 8}, NULL, 0);
    const Layout rows = {line, {{SPLIT_AXIS, 0, 1, 1}}}, columns = {line, {{SPLIT_AXIS, 1, 1, 1}}};
    const Layout in_group = {groups, {[1] = {SPLIT_AXIS, 1, 1, 1}}}, whole = {groups};
    const Layout striped = {line, {{SPLIT_AXIS, 0, 2, 1}}};
    double all_pairs = seconds_for(&(Route){&type, &rows, &columns}, 1024);
    print_message("1,024 x 1,024 pairs from both sides: %.2f s\n", all_pairs);
    assert_true(seconds_for(&(Route){&type, &in_group, &whole}, 8) < all_pairs / 10);
    assert_true(seconds_for(&(Route){&type, &striped, &striped}, 1) < all_pairs / 10);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        CONTEXT_TEST(random_routes_deliver_each_element_once),
        CONTEXT_TEST(equal_layouts_have_equal_tiles),
        CONTEXT_TEST(heads_are_dealt_out_whole),
        CONTEXT_TEST(replicas_share_the_sending),
        CONTEXT_TEST(large_boxes_come_in_pieces),
        CONTEXT_TEST(cost_follows_the_number_of_peers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
