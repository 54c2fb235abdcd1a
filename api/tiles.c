#include "api/tiles.h"

#include "driver/inputs.h"
#include "driver/option.h"

/* ---- Opening */

Status tiling_request(Arena *a, HeldVec requests, Model *model) {
    const int n_ranks = model->options.n_ranks;
    HeldVec state = {0};
    TRY(held_from_rules(a, model->source, model->options.carry, &state));
    for (int i = 0; i < requests.n; i++) {
        const char *name = requests.at[i].input;
        const IntVec parts = requests.at[i].parts;
        int64_t n_tiles = 1;
        for (int d = 0; d < parts.n; d++)
            n_tiles = min_i64(n_tiles * parts.at[d], MAX_ELEMENTS / MAX_DEVICES);
        if (n_ranks % n_tiles)
            return USAGE(a->cx, "--tile %s: the number of tiles must divide that of the ranks, %d",
                         name, n_ranks);
        if (held_input(state, name) || held_output(state, name))
            return USAGE(a->cx, "--tile %s: it is carried, so it stays inside the session", name);
        if (model_input(model->source, name))
            PUSH(a, &model->options.held, (Held){name, NULL, parts});
        PUSH(a, &model->options.held, (Held){NULL, name, parts});
    }
    return STATUS_OK;
}

static Status check_names(Ctx *cx, void *tiling) {
    const Tiling *t = tiling;
    const Ports *both[] = {&t->signature->inputs, &t->signature->outputs};
    Ports all = {0};
    for (int k = 0; k < COUNT_OF(both); k++)
        for (int i = 0; i < both[k]->n; i++) PUSH(&cx->scratch, &all, both[k]->at[i]);
    const Port *port;
    for (int i = 0; i < t->requests.n; i++)
        if (port_require(&cx->scratch, &all, "input or output", t->requests.at[i].input, &port))
            return REFUSE(cx, NO_LOC, "--tile: %s", cx->message);
    return STATUS_OK;
}

Status tiling_open(Arena *a, const World *w, const Signature *signature, HeldVec requests,
                   Tiling *out) {
    *out = (Tiling){w, signature, requests};
    TRY(world_together(a->cx, w, check_names, out));
    const Ports *inputs = &signature->inputs;
    bool *tiled = NEW_ARRAY(a, bool, inputs->n + 1); /* The last says whether anything is. */
    for (int i = 0; i < inputs->n; i++) tiled[i] = held_input(requests, inputs->at[i].name);
    tiled[inputs->n] = requests.n > 0;
    TRY(world_share(a->cx, w, tiled, (size_t)(inputs->n + 1) * sizeof *tiled));
    for (int i = 0; i < inputs->n; i++)
        if (tiled[i]) PUSH(a, &out->inputs, inputs->at[i].name);
    out->any = tiled[inputs->n];
    return STATUS_OK;
}

bool tiling_has_input(const Tiling *t, const char *name) {
    for (int i = 0; i < t->inputs.n; i++)
        if (same_text(t->inputs.at[i], name)) return true;
    return false;
}

/* ---- From tiles to the whole */

/* A tile that is not given has no element type. */
Status tiling_gather(Arena *a, const Tiling *t, const NamedTensors *own, const Type **types) {
    const int n = t->inputs.n;
    if (n == 0) return STATUS_OK;
    Type *ours = NEW_ARRAY(a, Type, n);
    for (int i = 0; i < n; i++) {
        const NamedTensor *tile = named_tensor_find(own, t->inputs.at[i]);
        if (tile) ours[i] = tile->tensor.type;
    }
    Type *all = t->world->rank == 0 ? NEW_ARRAY(a, Type, (int64_t)n * t->world->size) : NULL;
    *types = all;
    return world_gather(a->cx, t->world, ours, n * (int)sizeof *ours, all);
}

/* One input's tiles. */
typedef struct {
    const char *name;
    IntVec parts;
    const Type *first;
    int stride, n_ranks;
} Tiles;

static const Type *tile_on(const Tiles *t, int rank) { return t->first + (size_t)rank * t->stride; }

/* How many ranks lie between neighbours along the axis. */
static int rank_step(const Tiles *t, int axis) {
    int step = 1;
    for (int d = axis + 1; d < t->parts.n; d++) step *= t->parts.at[d];
    return step;
}

static Type expected_tile(const Tiles *t, Type whole, int rank) {
    for (int d = 0; d < t->parts.n && d < whole.rank; d++) {
        int n = t->parts.at[d], part = rank / rank_step(t, d) % n;
        whole.dims[d] = part_start(whole.dims[d], n, part + 1) - part_start(whole.dims[d], n, part);
    }
    return whole;
}

static Status join_tiles(Arena *a, const Tiles *t, Type *whole) {
    *whole = *t->first;
    for (int rank = 1; rank < t->n_ranks; rank++)
        if (!tile_on(t, rank)->dtype != !whole->dtype)
            return REFUSE(a->cx, NO_LOC, "rank %d gives no tile of the input \"%s\"",
                          whole->dtype ? rank : 0, t->name);
    if (!whole->dtype) return STATUS_OK;
    for (int d = 0; d < t->parts.n; d++) {
        if (t->parts.at[d] > 1 && d >= whole->rank)
            return REFUSE(a->cx, NO_LOC, "the input \"%s\" has no axis %d to cut", t->name, d);
        for (int part = 1; part < t->parts.at[d]; part++) {
            int64_t size = tile_on(t, part * rank_step(t, d))->dims[d];
            whole->dims[d] = min_i64(whole->dims[d] + size, MAX_ELEMENTS + 1);
        }
    }
    if (!type_is_static(whole))
        return REFUSE(a->cx, NO_LOC, "the input \"%s\" has more than 2^48 elements", t->name);
    for (int rank = 0; rank < t->n_ranks; rank++) {
        Type expected = expected_tile(t, *whole, rank);
        if (same_type(&expected, tile_on(t, rank))) continue;
        return REFUSE(a->cx, NO_LOC,
                      "the tiles of the input \"%s\" add up to %s, so rank %d's must be %s, but is "
                      "%s; of n in p parts, the first n mod p have one more",
                      t->name, type_text(a, whole), rank, type_text(a, &expected),
                      type_text(a, tile_on(t, rank)));
    }
    return STATUS_OK;
}

Status tiling_join(Arena *a, const Tiling *t, const Type *types, const NamedTensors *own,
                   NamedTensors *whole) {
    for (int i = 0; i < own->n; i++)
        if (!tiling_has_input(t, own->at[i].name)) PUSH(a, whole, own->at[i]);
    for (int i = 0; i < t->inputs.n; i++) {
        NamedTensor input = {t->inputs.at[i]};
        IntVec parts = held_input(t->requests, input.name)->parts;
        TRY(join_tiles(a, &(Tiles){input.name, parts, &types[i], t->inputs.n, t->world->size},
                       &input.tensor.type));
        if (input.tensor.type.dtype) PUSH(a, whole, input);
    }
    return STATUS_OK;
}

/* ---- Running */

/* The session's other ports are those of carried state. */
Status tiling_place(Arena *a, const Tiling *t, Session *session, const NamedTensors *own,
                    NamedTensors *outputs) {
    const TilePorts *ports = session_ports(session);
    for (int i = 0; i < ports->n; i++) {
        const TilePort *port = &ports->at[i];
        if (!port->is_output && tiling_has_input(t, port->name))
            session_set_tile(session, port, named_tensor_find(own, port->name)->tensor.data);
        const Port *listed = port_find(&t->signature->outputs, port->name);
        if (!port->is_output || !listed) continue;
        Tile tile;
        rank_tile(session_compiled(session)->lowered, port->value->layout, &port->value->type,
                  t->world->rank, &tile);
        NamedTensor output = {listed->name};
        TRY(tensor_allocate(a, NO_LOC, &tile.type, &output.tensor));
        session_set_tile(session, port, output.tensor.data);
        PUSH(a, outputs, output);
    }
    return STATUS_OK;
}
