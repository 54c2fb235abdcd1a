#include "api/tiles.h"

#include "launcher/run/distributed.h"

/* A tile that is not given has no element type. */
Status tiles_gather(Arena *a, const World *w, TileSpecs specs, const NamedTensors *own,
                    const Type **types) {
    if (specs.n == 0) return STATUS_OK;
    Type *ours = NEW_ARRAY(a, Type, specs.n);
    for (int i = 0; i < specs.n; i++) {
        const NamedTensor *tile = named_tensor_find(own, specs.at[i].name);
        if (tile) ours[i] = tile->tensor.type;
    }
    Type *all = w->rank == 0 ? NEW_ARRAY(a, Type, (int64_t)specs.n * w->size) : NULL;
    *types = all;
    return world_gather(a->cx, w, ours, specs.n * (int)sizeof *ours, all);
}

/* Rank r's tile is tiles[r * stride]. Leaves the type zero if no rank gives one. */
static Status join_input(Arena *a, int n_ranks, const TileSpec *spec, const Type *tiles,
                         int64_t stride, DistTensor *t) {
    for (int rank = 1; rank < n_ranks; rank++)
        if (!tiles[rank * stride].dtype != !tiles->dtype)
            return REFUSE(a->cx, NO_LOC, "rank %d gives no tile of the input \"%s\"",
                          tiles->dtype ? rank : 0, spec->name);
    if (!tiles->dtype) return STATUS_OK;
    t->type = *tiles;
    TRY(tile_spec_layout(a, NO_LOC, spec, &t->type, NULL, n_ranks, &t->layout));
    /* An axis is as long as the tiles along its mesh dimension together. */
    const Mesh *mesh = t->layout.mesh;
    for (int d = mesh->n_dims - 1; d > 0; d--) {
        int axis = t->layout.splits[d].axis, step = 1;
        for (int inner = d + 1; inner < mesh->n_dims; inner++) step *= mesh->dims[inner].size;
        for (int rank = step; rank < step * mesh->dims[d].size; rank += step)
            t->type.dims[axis] =
                min_i64(t->type.dims[axis] + tiles[rank * stride].dims[axis], MAX_ELEMENTS + 1);
    }
    if (!type_is_static(&t->type))
        return REFUSE(a->cx, NO_LOC, "the input \"%s\" has more than 2^48 elements", spec->name);
    for (int rank = 0; rank < n_ranks; rank++) {
        Type expected = dist_tile(t, rank);
        if (same_type(&expected, &tiles[rank * stride])) continue;
        return REFUSE(a->cx, NO_LOC,
                      "the tiles of the input \"%s\" add up to %s, so rank %d's must be %s, but is "
                      "%s; of n in p parts, the first n mod p have one more",
                      spec->name, type_text(a, &t->type), rank, type_text(a, &expected),
                      type_text(a, &tiles[rank * stride]));
    }
    return STATUS_OK;
}

Status tiles_join(Arena *a, const World *w, TileSpecs specs, const Type *types,
                  const NamedTensors *own, NamedTensors *whole) {
    for (int i = 0; i < own->n; i++)
        if (!tile_spec_find(specs, own->at[i].name)) PUSH(a, whole, own->at[i]);
    for (int i = 0; i < specs.n; i++) {
        DistTensor t = {0};
        TRY(join_input(a, w->size, &specs.at[i], &types[i], specs.n, &t));
        if (t.type.dtype) PUSH(a, whole, (NamedTensor){specs.at[i].name, {t.type}});
    }
    return STATUS_OK;
}

Status tiles_allocate(Arena *a, const World *w, TileSpecs specs, const Session *session,
                      NamedTensors *outputs) {
    const TileArguments *all = session_tile_arguments(session);
    EACH_ITEM(const TileArgument, tile, all) {
        const TileSpec *spec = tile_spec_find(specs, tile->name);
        if (!spec || !tile->is_output) continue;
        DistTensor t;
        TRY(dist_like(a, session_compiled(session)->lowered, tile->value, &t));
        NamedTensor output = {spec->name};
        Type type = dist_tile(&t, w->rank);
        TRY(tensor_allocate(a, NO_LOC, &type, &output.tensor));
        PUSH(a, outputs, output);
    }
    return STATUS_OK;
}

void tiles_attach(TileSpecs specs, Session *session, const NamedTensors *own,
                  const NamedTensors *outputs) {
    const TileArguments *all = session_tile_arguments(session);
    EACH_ITEM(const TileArgument, tile, all) {
        if (!tile_spec_find(specs, tile->name)) continue; /* It is carried state. */
        session_set_tile(
            session, tile,
            named_tensor_find(tile->is_output ? outputs : own, tile->name)->tensor.data);
    }
}
