#include "launcher/run/tile_io.h"

#include "bind/tile.h"
#include "formats/tensors/tensor_convert.h"
#include "kernels/copy.h"
#include "launcher/comm/remote_reader.h"
#include "mesh/half.h"
#include "mesh/route.h"

enum { PIECE_ELEMENTS = MAX_PIECE_BYTES / sizeof(int64_t) };

typedef struct Walk Walk;
struct Walk {
    Arena *arena, *brief; /* The second is reset after each piece. */
    const DistTensor *tensor;
    const Window *window;
    Side file_side;
    View file, tile;
    Status (*take)(Walk *w, const Piece *piece);
    const StoredTensor *from;
    PieceVisitor visit;
    void *user;
    void *buffers[2];
    Status status;
};

static Status take_piece(void *walk, const Piece *piece) {
    Walk *w = walk;
    TRY(w->take(w, piece));
    arena_reset(w->brief);
    return STATUS_OK;
}

static void take_box(Walk *w, const Box *box) {
    if (w->status != STATUS_OK) return;
    w->status = cut_into_pieces(box_view(box, w->file_side, &w->file),
                                box_view(box, (Side)!w->file_side, &w->tile), PIECE_ELEMENTS,
                                take_piece, w);
}

/* A box that reaches into the padding is taken a row at a time. */
static void visit_box(void *walk, int peer, const Box *box) {
    (void)peer;
    Walk *w = walk;
    const Runs *rows = &box->axes[0];
    const Side side = w->file_side;
    const int64_t end = w->window->end_row - w->window->origin[0];
    if (w->tensor->type.rank == 0 ||
        rows->start[side] + (rows->count - 1) * rows->step[side] + rows->length <= end) {
        take_box(w, box);
        return;
    }
    Box row = *box;
    for (int64_t i = 0; i < rows->count * rows->length; i++) {
        row.axes[0] = (Runs){.length = 1, .count = 1};
        int64_t *start = row.axes[0].start;
        for (int s = 0; s < 2; s++)
            start[s] = rows->start[s] + i / rows->length * rows->step[s] + i % rows->length;
        if (start[side] >= end && side == SIDE_TARGET) return;
        start[side] = min_i64(start[side], end - 1);
        take_box(w, &row);
    }
}

static Status walk(Arena *a, int rank, Walk *w, const Layout *whole, bool is_transposed) {
    const DistTensor *t = w->tensor;
    const Type *type = &w->window->whole, tile = dist_tile(t, rank);
    w->tile = view_dense(&tile);
    w->file = view_dense(type);
    for (int axis = 0; axis < type->rank; axis++) {
        if (is_transposed) w->file.strides[axis] = dims_product(type->dims, 0, axis);
        w->file.offset += w->window->origin[axis] * w->file.strides[axis];
    }
    w->arena = arena_child(a);
    w->brief = arena_child(w->arena);
    const bool reads = w->file_side == SIDE_SOURCE;
    const Route route = {
        .type = &t->type, .from = reads ? whole : &t->layout, .to = reads ? &t->layout : whole};
    route_visit(&route, (Side)!w->file_side, rank, visit_box, w);
    arena_reset(w->arena);
    return w->status;
}

/* Room for the piece's elements in a type, one after another. */
static Tensor buffer_for(Walk *w, int index, const Piece *piece, DType dtype) {
    if (!w->buffers[index]) {
        const int64_t most = min_i64(type_elements(&w->tile.type), PIECE_ELEMENTS);
        w->buffers[index] = arena_try_bulk(w->arena, (size_t)most * sizeof(int64_t));
    }
    Ctx *cx = w->arena->cx;
    if (!w->buffers[index]) ctx_escape(cx, FAIL(cx, STATUS_FAILED, NO_LOC, "out of memory"));
    Tensor t = {.type = piece->in_tile.type, .data = w->buffers[index]};
    t.type.dtype = dtype;
    return t;
}

static char *in_tile(const Walk *w, const Piece *piece) {
    return (char *)w->tensor->data + piece->in_tile.offset * dtype_size(w->tensor->type.dtype);
}

static void copy(Walk *w, const View *from_view, void *from, const View *to_view, void *to) {
    Job job = copy_job(w->brief, from_view, to_view);
    job_run(&job, (Work){.data = (void *[]){from, to}});
}

/* ---- Reading */

static int64_t row_major_index(const StoredTensor *s, int64_t in_file) {
    if (!stored_is_transposed(s)) return in_file;
    int64_t index = 0;
    for (int axis = 0; axis < s->type.rank; in_file /= s->type.dims[axis++])
        index = index * s->type.dims[axis] + in_file % s->type.dims[axis];
    return index;
}

/* After a refusal it goes through them again, to name the element by its place in the whole. */
static Status convert(const Walk *w, const Piece *piece, const Tensor *from, const Tensor *to) {
    const StoredTensor *s = w->from;
    const Loc loc = FILE_LOC(s->source.path);
    const Status status = tensor_convert_part(w->arena->cx, loc, s->name, 0, from, to);
    const int64_t length = from->type.dims[1];
    for (int64_t i = 0; status != STATUS_OK && i < type_elements(&from->type); i++) {
        const Tensor one = {.type.dtype = from->type.dtype,
                            .data = (char *)from->data + i * dtype_size(from->type.dtype)};
        const int64_t in_file = piece->first + i / length * piece->step + i % length;
        TRY(tensor_convert_part(w->arena->cx, loc, s->name, row_major_index(s, in_file), &one, to));
    }
    return status;
}

static Status read_piece(Walk *w, const Piece *piece) {
    const StoredTensor *s = w->from;
    const DType stored = s->type.dtype, wanted = w->tensor->type.dtype;
    Extents runs = piece_extents(piece, stored);
    runs.offset += s->offset;
    if (stored == wanted && stored != DTYPE_BOOL && !s->big_endian &&
        piece->in_tile.strides[1] == 1)
        return data_file_read_extents(stored_file(s), runs, in_tile(w, piece),
                                      piece->in_tile.strides[0] * dtype_size(wanted));
    const Tensor raw = buffer_for(w, 0, piece, stored);
    TRY(data_file_read_extents(stored_file(s), runs, raw.data, runs.bytes));
    stored_normalise(s, &raw);
    const Tensor ready = stored == wanted ? raw : buffer_for(w, 1, piece, wanted);
    if (stored != wanted) TRY(convert(w, piece, &raw, &ready));
    const View dense = view_dense(&ready.type);
    copy(w, &dense, ready.data, &piece->in_tile, in_tile(w, piece));
    return STATUS_OK;
}

Status tile_read(Arena *a, int rank, const DistTensor *t, const Window *window,
                 const StoredTensor *from) {
    Walk w = {
        .tensor = t, .window = window, .file_side = SIDE_SOURCE, .take = read_piece, .from = from};
    return walk(a, rank, &w, &(Layout){.mesh = t->layout.mesh}, stored_is_transposed(from));
}

/* ---- Writing */

static Status visit_piece(Walk *w, const Piece *piece) {
    Tensor elements = {.type = piece->in_tile.type, .data = in_tile(w, piece)};
    if (!view_is_dense(&piece->in_tile)) {
        elements = buffer_for(w, 0, piece, elements.type.dtype);
        const View dense = view_dense(&elements.type);
        copy(w, &piece->in_tile, in_tile(w, piece), &dense, elements.data);
    }
    if (elements.type.dtype != w->window->whole.dtype) {
        const uint16_t *halves = elements.data;
        elements = buffer_for(w, 1, piece, DTYPE_F32);
        float *floats = elements.data;
        for (int64_t i = 0, n = type_elements(&elements.type); i < n; i++)
            floats[i] = bf16_to_f32(halves[i]);
    }
    return w->visit(w->user, piece_extents(piece, elements.type.dtype), &elements);
}

Status tile_visit(Arena *a, int rank, const DistTensor *t, const Window *window, PieceVisitor visit,
                  void *user) {
    Walk w = {.tensor = t,
              .window = window,
              .file_side = SIDE_TARGET,
              .take = visit_piece,
              .visit = visit,
              .user = user};
    const DistTensor whole = dist_on_rank_0(&t->type, NULL);
    return walk(a, rank, &w, &whole.layout, false);
}

Status tile_write_piece(void *tile_writer, Extents where, const Tensor *elements) {
    const TileWriter *w = tile_writer;
    if (w->sum) checksum_add(w->sum, w->stream, where, elements->data);
    where.offset += w->start;
    return w->file ? shared_file_write(w->file, where, elements->data) : STATUS_OK;
}
