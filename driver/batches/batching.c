#include "driver/batches/batching.h"

#include <inttypes.h>

#include "driver/batches/chooser.h"
#include "driver/session/carry.h"

/* By symbol: whether it names a later axis than 0 of an input that is not carried. */
static const bool *find_later_axes(const Chooser *c) {
    const Module *source = c->model->source;
    const ValueVec *args = &module_main(source)->body.args;
    bool *later = NEW_ARRAY(&c->cx->arena, bool, source->symbols.n);
    for (int i = 0; i < args->n; i++)
        for (int d = 1; d < args->at[i]->type.rank; d++) {
            int symbol = symbol_of_dim(args->at[i]->type.dims[d]);
            if (symbol >= 0 && !carried_input(c->out->carried, args->at[i]->name))
                later[symbol] = true;
        }
    return later;
}

static Input classify(const Chooser *c, const Value *arg, StoredTensor stored, const int64_t *bound,
                      const bool *later) {
    const Module *source = c->model->source;
    Input in = {.arg = arg,
                .stored = stored,
                .declared = arg->type.rank > 0 ? arg->type.dims[0] : DIM_UNKNOWN};
    int symbol = symbol_of_dim(in.declared);
    if (symbol >= 0 && bound[symbol] >= 0) in.declared = bound[symbol];
    if (stored.type.rank == 0 || arg->type.rank == 0 || in.declared == 0 ||
        (symbol >= 0 && in.declared < 0 && later[symbol]))
        return in;
    if (in.declared > 0)
        in.kind = in.declared == stored.type.dims[0] ? AXIS_FILLED : AXIS_MISMATCHED;
    else if (symbol >= 0 && strcasestr(source->symbols.at[symbol], "batch"))
        in.kind = AXIS_NAMED_BATCH;
    else
        in.kind = AXIS_FREE;
    return in;
}

static Status open_inputs(Chooser *c, const InputSources *sources) {
    Arena *a = &c->cx->arena;
    const Module *source = c->model->source;
    StoredTensors stored;
    TRY(inputs_open(a, source, sources, &stored));
    const int64_t *bound = symbol_sizes(a, source, (Shapes){.dims = c->model->options->dims});
    const ValueVec *args = &module_main(source)->body.args;
    const bool *later = find_later_axes(c);
    NamedTensors given = {0};
    for (int i = 0, next = 0; i < args->n; i++) {
        const char *name = args->at[i]->name;
        bool is_given = next < stored.n && same_text(stored.at[next].name, name);
        const StoredTensor *input = is_given ? &stored.at[next++] : NULL;
        bool carried = carried_input(c->out->carried, name) != NULL;
        if (input && carried) TRY(input_load(a, args->at[i], input, &c->out->starts));
        if (input && !carried) PUSH(a, &c->inputs, classify(c, args->at[i], *input, bound, later));
        if (input || carried) PUSH(a, &given, (NamedTensor){name});
    }
    return inputs_require_all(a, source, &given);
}

static Status find_leader(Chooser *c, int64_t batch_size) {
    for (int i = 0; i < c->inputs.n; i++) {
        const Input *in = &c->inputs.at[i];
        bool better = in->kind > (c->leader ? c->leader->kind : AXIS_NONE);
        bool fits = c->leader && c->leader->kind == AXIS_FILLED &&
                    c->leader->declared != batch_size && in->declared == batch_size &&
                    in->kind == AXIS_FILLED;
        if (better || fits) c->leader = in;
    }
    if (c->leader) return STATUS_OK;
    return REFUSE(c->cx, FILE_LOC(c->model->source->path),
                  "no input has rows to cut into batches; they must lie along axis 0, and no "
                  "other axis may depend on their number");
}

static Status mark_cut_inputs(Chooser *c) {
    const Input *leader = c->leader;
    const int64_t rows = leader->stored.type.dims[0];
    for (Input *in = c->inputs.at; in && in < c->inputs.at + c->inputs.n; in++) {
        if (in->kind == AXIS_NONE || (in->kind == AXIS_FILLED && leader->kind != AXIS_FILLED))
            continue;
        bool tied = in == leader || in->kind == AXIS_MISMATCHED ||
                    (in->declared == leader->declared && in->declared != DIM_UNKNOWN);
        in->cut = in->stored.type.dims[0] == rows;
        in->doubtful = in->cut && !tied;
        if (tied && !in->cut)
            return REFUSE(c->cx, FILE_LOC(in->stored.source.path),
                          "\"%s\" has %" PRId64 " rows, but \"%s\" has %" PRId64, in->stored.name,
                          in->stored.type.dims[0], leader->stored.name, rows);
    }
    return STATUS_OK;
}

static Status load_whole(const Chooser *c, const Input *in) {
    if (in->kind == AXIS_FREE || in->kind == AXIS_NAMED_BATCH)
        ctx_notice(c->cx, "cutting \"%s\" into batches, and giving each all of \"%s\"",
                   c->leader->stored.name, in->stored.name);
    return input_load(&c->cx->arena, in->arg, &in->stored, &c->out->whole);
}

static Status choose_rows(const Chooser *c, RowRange range, int64_t batch_size) {
    Batching *b = c->out;
    const int64_t all = c->leader->stored.type.dims[0], fixed = c->leader->declared;
    b->first = range.given ? min_i64(range.first, all) : 0;
    b->rows = (range.given ? min_i64(range.end, all) : all) - b->first;
    if (range.given && range.first >= all && range.first < range.end)
        ctx_notice(c->cx, "--rows starts at %" PRId64 ", but there are only %" PRId64 " rows",
                   range.first, all);
    if (b->carried.n && b->rows == 0)
        return REFUSE(c->cx, FILE_LOC(c->leader->stored.source.path),
                      "no rows are taken from it, so --carry would end with no state");
    if (fixed > 0 && batch_size && batch_size != fixed)
        return REFUSE(c->cx, FILE_LOC(c->model->source->path),
                      "axis 0 of the input \"%s\" is fixed at %" PRId64
                      "; use --batch-size %" PRId64,
                      c->leader->stored.name, fixed, fixed);
    /* A model may squeeze an axis of one row away, so the rows are found in a batch of two. */
    int64_t most = b->carried.n ? b->rows : max_i64(batch_size ? all : b->rows, 2);
    b->size = fixed > 0 ? fixed : batch_size ? min_i64(batch_size, most) : most;
    return STATUS_OK;
}

static Status refuse_doubt(const Chooser *c, const Input *in) {
    const int symbol = symbol_of_dim(in->arg->type.dims[0]);
    const char *name = symbol >= 0 ? c->model->source->symbols.at[symbol] : "NAME";
    return REFUSE(c->cx, FILE_LOC(c->model->source->path),
                  "cannot tell whether to cut the input \"%s\" into batches with \"%s\"; if so, "
                  "give their axes 0 one name in the model, and if not, fix its own there or "
                  "with --dim %s=%" PRId64,
                  in->stored.name, c->leader->stored.name, name, in->stored.type.dims[0]);
}

/* A table may have as many rows as the data by chance. Independent rows show how each input is
 * used. Otherwise only the shapes can tell, and if they allow both ways, nothing does. */
static Status settle_doubts(const Chooser *c, const BatchRequest *request) {
    const Input *first = c->inputs.at, *end = first + c->inputs.n;
    while (first < end && !first->doubtful) first++;
    const int64_t all = c->leader->stored.type.dims[0];
    if (first == end) return STATUS_OK;
    Probe p, cut;
    if (c->out->carried.n || all < 2 || !probe_unfixed(c, all, DOUBTFUL_AS_USED, &p) ||
        !is_independent(&p)) {
        const int64_t rows = c->out->size;
        if (rows == all || probe_rows(c, rows, DOUBTFUL_WHOLE, &p) != STATUS_OK) return STATUS_OK;
        /* One row may broadcast against a whole input, but then the outputs have too many. */
        if (first_unlike_output(&p, &p) >= 0) return STATUS_OK;
        if (probe_rows(c, rows, DOUBTFUL_CUT, &cut) == STATUS_OK &&
            first_unlike_output(&cut, &cut) < 0) {
            if (request->per_batch || c->out->carried.n) return refuse_doubt(c, first);
            if (!is_independent(&p)) return STATUS_OK;
        }
    }
    for (int i = 0; i < c->inputs.n; i++) {
        Input *in = &c->inputs.at[i];
        if (in->doubtful && p.uses[i] == INPUT_WHOLE) {
            in->cut = false;
            TRY(load_whole(c, in));
        }
        in->doubtful = false;
    }
    return STATUS_OK;
}

Status batching_choose(Ctx *cx, const Model *m, const BatchRequest *request, Batching *out) {
    *out = (Batching){0};
    if (m->options->grad.n)
        return REFUSE(
            cx, FILE_LOC(m->source->path),
            "was compiled with --grad, which is for one batch; leave out --batch-size and --rows");
    if (m->source->form != FORM_SOURCE)
        return REFUSE(cx, FILE_LOC(m->source->path),
                      "is partly lowered; give the program that it came from");
    Chooser c = {.cx = cx, .model = m, .out = out};
    out->carried = m->options->resident.carried;
    TRY(open_inputs(&c, &request->inputs));
    TRY(find_leader(&c, request->batch_size));
    TRY(mark_cut_inputs(&c));
    TRY(choose_rows(&c, request->rows, request->batch_size));
    for (int i = 0; i < c.inputs.n; i++)
        if (!c.inputs.at[i].cut) TRY(load_whole(&c, &c.inputs.at[i]));
    if (out->carried.n) TRY(probe_state(&c));
    TRY(settle_doubts(&c, request));
    TRY(check_batch_outputs(&c, request));
    for (const Input *in = c.inputs.at; in && in < c.inputs.at + c.inputs.n; in++)
        if (in->cut)
            PUSH(&cx->arena, &out->cut,
                 ((CutInput){in->stored, input_dtype(in->arg, &in->stored)}));
    cx->message[0] = '\0'; /* Of a probe that was allowed to fail. */
    return STATUS_OK;
}

/* In Fortran order a few rows are many short runs, which rank 0 does better to read ahead. */
static bool suits_tiles(const Batching *b, const CutInput *input) {
    enum { LEAST_RUN_BYTES = 1024 };
    const StoredTensor *s = &input->stored;
    const Type type = batch_input_type(input, b->size);
    const bool is_scattered = stored_is_transposed(s) && type_bytes(&type) < MAX_WINDOW_BYTES &&
                              b->size * dtype_size(s->type.dtype) < LEAST_RUN_BYTES;
    return stored_file(s) && is_worth_tiles(&type) && !is_scattered;
}

bool batching_is_large(const Batching *b) {
    bool any = false;
    for (int i = 0; i < b->cut.n; i++) any |= suits_tiles(b, &b->cut.at[i]);
    for (int i = 0; i < b->outputs.n; i++) any |= is_worth_tiles(&b->outputs.at[i].tensor.type);
    return any && b->rows > 0 && !b->carried.n;
}

Status batching_use_tiles(Arena *a, Batching *b, Model *m) {
    LowerOptions request = *m->options;
    request.files = (FileTiling){.mode = TILING_ON};
    b->is_tiled = true;
    for (CutInput *input = b->cut.at; input && input < b->cut.at + b->cut.n; input++) {
        if (!suits_tiles(b, input)) continue;
        const Type type = batch_input_type(input, b->size);
        input->stand_in =
            file_inputs_add(a, &b->files, &request, &input->stored, &type).tensor.file;
        input->stand_in->size = 0; /* It stands for any batch, so it has no bytes to give. */
    }
    return model_set_request(a, m, request);
}

const char *batch_rows_text(Arena *a, const Batching *b, int64_t index) {
    int64_t first = b->first + rows_before_batch(b, index), rows = rows_of_batch(b, index);
    return rows == 1 ? arena_printf(a, "row %" PRId64, first)
                     : arena_printf(a, "rows %" PRId64 " to %" PRId64, first, first + rows - 1);
}
