/* Reads just one device's tile of a constant, run by run. */
#include "bind/steps.h"
#include "ops/build.h"

typedef struct {
    const Tensor *tensor;
    View whole, tile;
    char *to;
    Status status;
} TileReader;

static void read_box(void *user, int peer, const Box *box) {
    (void)peer;
    TileReader *r = user;
    View views[] = {box_view(box, SIDE_SOURCE, &r->whole), box_view(box, SIDE_TARGET, &r->tile)};
    views_coalesce(views, 2);
    int size = dtype_size(r->whole.type.dtype), last = views[0].type.rank - 1;
    bool in_runs = views[0].strides[last] == 1 && views[1].strides[last] == 1;
    int n_outer = in_runs ? last : last + 1;
    int64_t run = in_runs ? views[0].type.dims[last] : 1;
    for (int64_t i = 0; r->status == STATUS_OK && i < box->elements / run; i++) {
        int64_t from = views[0].offset + view_offset_of(&views[0], n_outer, i);
        int64_t to = views[1].offset + view_offset_of(&views[1], n_outer, i);
        r->status = tensor_read(r->tensor, from * size, run * size, r->to + to * size);
    }
}

Status read_tile(const Buffer *buffer, void *to) {
    const Value *v = buffer->source;
    if (!v->layout) return tensor_read(value_stored(v), 0, buffer->bytes, to);
    const Mesh *mesh = v->layout->mesh;
    Tile tile = layout_tile(v->layout, &v->type, buffer->position);
    TileReader reader = {value_stored(v), view_dense(&v->type), view_dense(&tile.type), to};
    Route from_whole = {&v->type, &(Layout){.mesh = mesh}, v->layout};
    route_visit(&from_whole, SIDE_TARGET, mesh->devices[buffer->position], read_box, &reader);
    return reader.status;
}
