#include "bind/tile.h"

#include "bind/steps.h"
#include "ops/build.h"

enum {
    TRANSPOSED_RUN = 4096, /* Leaves a piece room for enough runs to fill the tile's cache lines. */
    FEW_RUNS = 16,
};

/* Orders the axes as the file does, with the fewest of them. */
static void follow_file(View views[2]) {
    for (int end = views[0].type.rank - 1; end > 0; end--)
        for (int axis = 0; axis < end; axis++) {
            if (views[0].strides[axis] >= views[0].strides[axis + 1]) continue;
            for (int i = 0; i < 2; i++) views[i] = view_move_axis(&views[i], axis, axis + 1);
        }
    views_coalesce(views, 2);
}

/* The axis along which a piece has its runs: that of the tile's neighbours, or else the longest. */
static int axis_of_runs(const View *tile, int n_outer) {
    int best = 0;
    for (int axis = 0; axis < n_outer; axis++) {
        if (tile->strides[axis] == 1 && tile->type.dims[axis] >= FEW_RUNS) return axis;
        if (tile->type.dims[axis] > tile->type.dims[best]) best = axis;
    }
    return best;
}

Status cut_into_pieces(View in_file, View in_tile, int64_t most, PieceTaker take, void *user) {
    View views[] = {in_file, in_tile};
    follow_file(views);
    View *file = &views[0], *tile = &views[1];
    const int last = file->type.rank - 1, n_outer = last + (file->strides[last] != 1);
    const int across = axis_of_runs(tile, n_outer);
    const int64_t length = n_outer > last ? 1 : file->type.dims[last];
    const int64_t count = n_outer ? file->type.dims[across] : 1;
    const int64_t n_planes = type_elements(&file->type) / length / count;
    const int64_t along = length > 1 ? tile->strides[last] : 1;
    const int64_t longest =
        min_i64(length, along == 1 || count == 1 ? most : min_i64(most, TRANSPOSED_RUN));
    file->type.dims[across] = tile->type.dims[across] = 1;
    for (int64_t plane = 0; plane < n_planes; plane++)
        for (int64_t run = 0; run < count; run += most / longest)
            for (int64_t at = 0; at < length; at += longest) {
                const Type shape = {
                    .dtype = tile->type.dtype,
                    .rank = 2,
                    .dims = {min_i64(count - run, most / longest), min_i64(length - at, longest)}};
                const Piece piece = {
                    .first = file->offset + view_offset_of(file, n_outer, plane) +
                             run * file->strides[across] + at,
                    .step = file->strides[across],
                    .in_tile = {.type = shape,
                                .strides = {tile->strides[across], along},
                                .offset = tile->offset + view_offset_of(tile, n_outer, plane) +
                                          run * tile->strides[across] + at * along}};
                TRY(take(user, &piece));
            }
    return STATUS_OK;
}

Extents piece_extents(const Piece *piece, DType dtype) {
    const int64_t size = dtype_size(dtype), *dims = piece->in_tile.type.dims;
    return (Extents){.offset = piece->first * size,
                     .bytes = dims[1] * size,
                     .count = dims[0],
                     .stride = piece->step * size};
}

/* ---- A constant's tile */

typedef struct {
    const Tensor *tensor;
    View whole, tile;
    char *to;
    Status status;
} TileReader;

/* The tile keeps the order of the whole, so each run goes straight to its place. */
static Status read_piece(void *reader, const Piece *piece) {
    const TileReader *r = reader;
    const Tensor *t = r->tensor;
    const int64_t size = dtype_size(r->whole.type.dtype),
                  to_stride = piece->in_tile.strides[0] * size;
    Extents runs = piece_extents(piece, r->whole.type.dtype);
    char *to = r->to + piece->in_tile.offset * size;
    runs.offset += t->file ? t->offset : 0;
    if (t->file) return data_file_read_extents(t->file, runs, to, to_stride);
    for (int64_t i = 0; i < runs.count; i++)
        TRY(tensor_read(t, runs.offset + i * runs.stride, runs.bytes, to + i * to_stride));
    return STATUS_OK;
}

static void read_box(void *reader, int peer, const Box *box) {
    (void)peer;
    TileReader *r = reader;
    if (r->status != STATUS_OK) return;
    r->status = cut_into_pieces(box_view(box, SIDE_SOURCE, &r->whole),
                                box_view(box, SIDE_TARGET, &r->tile), INT64_MAX, read_piece, r);
}

Status read_tile(const Buffer *buffer, void *to) {
    const Value *v = buffer->source;
    if (!v->layout) return tensor_read(value_stored(v), 0, buffer->bytes, to);
    const Mesh *mesh = v->layout->mesh;
    Tile tile = layout_tile(v->layout, &v->type, buffer->position);
    TileReader reader = {.tensor = value_stored(v),
                         .whole = view_dense(&v->type),
                         .tile = view_dense(&tile.type),
                         .to = to};
    Route from_whole = {.type = &v->type, .from = &(Layout){.mesh = mesh}, .to = v->layout};
    route_visit(&from_whole, SIDE_TARGET, mesh->devices[buffer->position], read_box, &reader);
    return reader.status;
}
