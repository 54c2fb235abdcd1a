#include "driver/file_inputs.h"

#include "driver/random_inputs.h"
#include "formats/tensors/tensor_convert.h"
#include "ir/by_name.h"

bool may_tile_files(const Model *m) {
    return rank_count(m->source, m->options) > 1 && !any_resident(m->options->resident);
}

/* ---- On rank 0 */

typedef struct {
    StoredTensor stored;
    DType dtype;
} Original;

/* For the compiler, should the input's values decide a shape: its bytes as the model gets them. */
static Status load_original(const DataFile *f, Extents runs, char *to, int64_t to_stride) {
    const Original *o = f->backing;
    const Loc loc = FILE_LOC(f->path);
    Arena *brief = arena_child(f->arena);
    Tensor stored, converted;
    TRY(stored_load(brief, &o->stored, &stored));
    converted = stored;
    if (o->dtype != stored.type.dtype) {
        Type type = stored.type;
        type.dtype = o->dtype;
        TRY(tensor_allocate(brief, loc, &type, &converted));
        TRY(tensor_convert_part(brief->cx, loc, o->stored.name, 0, &stored, &converted));
    }
    for (int64_t i = 0; i < runs.count; i++)
        memcpy(to + i * to_stride, (char *)converted.data + runs.offset + i * runs.stride,
               (size_t)runs.bytes);
    arena_reset(brief);
    return STATUS_OK;
}

NamedTensor file_inputs_add(Arena *a, FileInputs *list, LowerOptions *request,
                            const StoredTensor *stored, const Type *type) {
    DataFile *stand_in = data_file_refer(a, stored->source.path, type_bytes(type));
    stand_in->backing = COPY_ARRAY(a, Original, (&(Original){*stored, type->dtype}), 1);
    stand_in->fetch = load_original;
    stand_in->fetches = true;
    const NamedTensor input = {.name = stored->name, .tensor = {.type = *type, .file = stand_in}};
    PUSH(a, list, (FileInput){.stored = *stored});
    PUSH(a, &request->files.inputs, input);
    notice_if_rounded(a->cx, stored->name, stored->type.dtype, type->dtype);
    return input;
}

Status inputs_gather_tiled(Arena *a, Model *m, const InputSources *sources, NamedTensors *out,
                           FileInputs *files) {
    *out = (NamedTensors){0};
    *files = (FileInputs){0};
    if (!may_tile_files(m)) return inputs_gather(a, m, sources, out);
    Arena *open = arena_child(a);
    StoredTensors stored;
    TRY(inputs_open(open, m->source, sources, &stored));
    const Map args = arguments_by_name(open, m->source);
    LowerOptions request = *m->options;
    request.files = (FileTiling){.mode = TILING_ON};
    EACH_ITEM(const StoredTensor, s, &stored) {
        const Value *arg = map_get_name(&args, s->name);
        Type type = s->type;
        if (arg->type.dtype != DTYPE_UNKNOWN) type.dtype = arg->type.dtype;
        if (stored_file(s) && is_worth_tiles(&type))
            PUSH(a, out, file_inputs_add(a, files, &request, s, &type));
        else
            TRY(input_load(a, arg, s, out));
    }
    if (!files->n) arena_reset(open);
    TRY(model_set_request(a, m, request));
    return sources->random ? add_random_inputs(a, m, out) : STATUS_OK;
}

/* ---- On every rank */

typedef struct {
    Type type;
    int64_t offset;
    int first_in_file; /* The first input that is in the same file. */
    bool big_endian, fortran_order, tries_copies;
} Description;

static Description describe(const FileInputs *list, int index, bool read_once) {
    const StoredTensor *s = &list->at[index].stored;
    Description d = {.type = s->type,
                     .offset = s->offset,
                     .big_endian = s->big_endian,
                     .fortran_order = s->fortran_order};
    int64_t wanted = 0;
    for (int i = list->n - 1; i >= 0; i--) {
        if (stored_file(&list->at[i].stored) != stored_file(s)) continue;
        d.first_in_file = i;
        wanted += type_bytes(&list->at[i].stored.type);
    }
    d.tries_copies = read_once && wanted >= stored_file(s)->size / 2;
    return d;
}

static Status choose_route(Arena *a, const World *w, const FileInputs *list, Model *m) {
    LowerOptions request = *m->options;
    bool streams = false;
    double bytes = 0;
    for (int i = 0; i < list->n; i++) {
        streams |= list->at[i].source.n_readers < w->size;
        bytes += (double)type_bytes(&request.files.inputs.at[i].tensor.type);
    }
    const int64_t limit = rank_memory_limit(&request, 0);
    request.files.broadcasts = streams && (!limit || bytes <= (double)limit / 4);
    return request.files.broadcasts ? model_set_request(a, m, request) : STATUS_OK;
}

Status file_inputs_share(Arena *a, const World *w, FileInputs *list, bool read_once, Model *m) {
    StringVec names = {0};
    for (int i = 0; w->rank == 0 && i < list->n; i++) PUSH(a, &names, list->at[i].stored.name);
    TRY(world_share_texts(a, w, &names));
    for (int i = 0; i < names.n; i++) {
        Description d = w->rank == 0 ? describe(list, i, read_once) : (Description){0};
        TRY(world_share(a->cx, w, &d, sizeof d));
        if (!type_is_static(&d.type) || d.first_in_file < 0 || d.first_in_file > i)
            return world_refuse_damaged(a->cx, w, "description of an input");
        if (w->rank != 0) PUSH(a, list, (FileInput){0});
        FileInput *in = &list->at[i];
        in->source = list->at[d.first_in_file].source;
        if (d.first_in_file == i)
            TRY(shared_source_open(a, w, stored_file(&in->stored), d.tries_copies, &in->source));
        if (w->rank == 0) continue;
        in->stored = (StoredTensor){.name = names.at[i],
                                    .type = d.type,
                                    .source = bytes_of_file(in->source.file),
                                    .offset = d.offset,
                                    .big_endian = d.big_endian,
                                    .fortran_order = d.fortran_order};
    }
    return world_agree(a->cx, w, w->rank == 0 ? choose_route(a, w, list, m) : STATUS_OK);
}

Status file_inputs_read(const FileInputs *list, const World *w, const FileRun *run, RowRange rows) {
    EACH_ITEM(const FileTile, t, &run->tiles) {
        const FileInput *in = list->at, *end = in + list->n;
        while (in < end && !same_text(in->stored.name, t->name)) in++;
        if (in == end) return world_refuse_damaged(run->arena->cx, w, "name of an input");
        Window window = t->window;
        window.whole = in->stored.type;
        if (rows.given) window.origin[0] += rows.first, window.end_row = rows.end;
        TRY(tile_read(run->arena, w->rank, &t->tensor, &window, &in->stored));
    }
    return STATUS_OK;
}

static Extents extents_of_rows(const StoredTensor *s, RowRange rows) {
    const int64_t size = dtype_size(s->type.dtype), n = rows.end - rows.first;
    const int64_t columns = dims_product(s->type.dims, 1, s->type.rank);
    if (!stored_is_transposed(s))
        return (Extents){
            .offset = rows.first * columns * size, .bytes = n * columns * size, .count = 1};
    return (Extents){.offset = rows.first * size,
                     .bytes = n * size,
                     .count = columns,
                     .stride = s->type.dims[0] * size};
}

Status file_inputs_checksum(const FileInputs *list, RowRange rows, bool is_alone, Checksum *sum) {
    for (int i = 0; i < list->n; i++) {
        const StoredTensor *s = &list->at[i].stored;
        const Extents runs = extents_of_rows(s, rows);
        TRY(is_alone ? checksum_add_file(sum, i, runs, stored_file(s), s->offset)
                     : shared_source_checksum(&list->at[i].source, sum, i, runs, s->offset));
    }
    return STATUS_OK;
}
