#include "driver/batches/batching.h"

#include <inttypes.h>

#include "driver/session/carry.h"
#include "lowering/canonical/cut.h"
#include "lowering/pipeline.h"
#include "lowering/shard/row_function.h"

/* What the model says of an input's axis 0. A later kind is the surer sign of rows. */
typedef enum { AXIS_NONE, AXIS_FILLED, AXIS_FREE, AXIS_NAMED_BATCH, AXIS_MISMATCHED } AxisKind;

typedef struct {
    const Value *arg;
    StoredTensor stored;
    AxisKind kind;
    int64_t declared; /* A size, a symbol or DIM_UNKNOWN. */
    bool cut;
    bool doubtful; /* Cut only because it has as many rows as the leading input. */
} Input;

typedef struct {
    Ctx *cx;
    const Model *model;
    VEC(Input) inputs;
    const Input *leader;
    NamedTensors state; /* The types that the carried inputs start with. */
    Batching *out;
} Chooser;

/* ---- Which inputs have rows */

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

/* ---- What the model makes of them */

static DType input_dtype(const Value *arg, const StoredTensor *input) {
    return arg->type.dtype != DTYPE_UNKNOWN ? arg->type.dtype : input->type.dtype;
}

/* The model with the shapes of one batch, or of all the rows. */
typedef struct {
    int64_t rows;
    NamedTensors outputs;
    RowFunction function; /* Empty if state is carried. */
    InputUse *uses;       /* By input. */
} Probe;

/* How a probe treats the inputs that are cut only because they have as many rows as the data. */
typedef enum { DOUBTFUL_CUT, DOUBTFUL_WHOLE, DOUBTFUL_AS_USED } Doubtful;

static InputUse use_of(const Input *in, Doubtful doubtful) {
    if (!in->doubtful || doubtful == DOUBTFUL_CUT) return in->cut ? INPUT_BY_ROW : INPUT_WHOLE;
    return doubtful == DOUBTFUL_WHOLE ? INPUT_WHOLE : INPUT_UNKNOWN;
}

/* The typed graph's arguments are the inputs that were given, in the same order as ours. */
static void follow_rows(const Chooser *c, Module *typed, Doubtful doubtful, Probe *p) {
    Arena *a = &c->cx->arena;
    const Func *entry = module_main(typed);
    for (int i = 0; i < entry->body.results.n; i++) {
        NamedTensor output = {entry->result_names.at[i], {entry->body.results.at[i]->type}};
        if (!carried_output(c->out->carried, output.name)) PUSH(a, &p->outputs, output);
    }
    p->uses = NEW_ARRAY(a, InputUse, c->inputs.n + 1); /* With the key of random ops. */
    for (int i = 0; i < c->inputs.n; i++) p->uses[i] = use_of(&c->inputs.at[i], doubtful);
    if (!c->out->carried.n) p->function = row_function(typed, p->rows, p->uses);
    arena_reset(&c->cx->scratch);
}

/* The inputs that are cut have only their types. */
static NamedTensors batch_inputs(const Chooser *c, int64_t rows, Doubtful doubtful,
                                 const NamedTensors *state) {
    Arena *a = &c->cx->arena;
    NamedTensors inputs = {0};
    for (const Input *in = c->inputs.at; in && in < c->inputs.at + c->inputs.n; in++) {
        if (!in->cut) continue;
        Type type = with_rows(in->stored.type, rows);
        if (use_of(in, doubtful) == INPUT_WHOLE) type = in->stored.type;
        type.dtype = input_dtype(in->arg, &in->stored);
        PUSH(a, &inputs, ((NamedTensor){in->stored.name, {type}}));
    }
    for (int i = 0; i < c->out->whole.n; i++) PUSH(a, &inputs, c->out->whole.at[i]);
    for (int i = 0; i < state->n; i++) PUSH(a, &inputs, state->at[i]);
    return inputs;
}

/* As the session will. */
static Status find_state(Chooser *c) {
    Arena *a = &c->cx->arena;
    Carry carry = carry_new(a, c->model);
    NamedTensors given = batch_inputs(c, c->out->size, DOUBTFUL_CUT, &c->out->starts);
    TRY(carry_prepare(&carry, c->model, NULL, &given));
    for (int i = 0; i < carry.inputs.n; i++)
        if (carried_input(carry.pairs, carry.inputs.at[i].name))
            PUSH(a, &c->state, carry.inputs.at[i]);
    return STATUS_OK;
}

/* Where data decides a shape, the outputs' types are those for rows of zeros. Every batch is
 * checked against them. */
static Status type_for_zeros(Lowering *l) {
    for (int i = 0; i < l->shapes.inputs.n; i++) {
        Tensor *t = &l->shapes.inputs.at[i].tensor;
        if (t->data) continue;
        const Type type = t->type;
        TRY(tensor_allocate(&l->cx->arena, NO_LOC, &type, t));
        memset(t->data, 0, (size_t)type_bytes(&type));
    }
    return lower_until(l, STAGE_RECOGNITION);
}

static bool any_is_cut(const Chooser *c, StringVec names) {
    for (const Input *in = c->inputs.at; in && in < c->inputs.at + c->inputs.n; in++)
        for (int i = 0; in->cut && i < names.n; i++)
            if (same_text(in->stored.name, names.at[i])) return true;
    return false;
}

/* Ops are not yet fused, since which of them are may depend on the number of rows. */
static Status probe_module(const Chooser *c, Module *copy, int64_t rows, Doubtful doubtful,
                           Probe *out) {
    *out = (Probe){rows};
    NamedTensors inputs = batch_inputs(c, rows, doubtful, &c->state);
    LowerOptions options = *c->model->options;
    options.resident = (Resident){0}; /* State is followed like any other input. */
    Lowering l =
        lowering_start(c->cx, copy, &options, model_shapes(&c->cx->arena, c->model, &inputs));
    TRY(lower_until(&l, STAGE_TYPING));
    Lowering uncut = lowering_copy(&c->cx->arena, &l);
    l.may_cut = may_be_cut(copy, c->model->options);
    TRY(lower_until(&l, STAGE_RECOGNITION));
    if (!l.rest) {
        follow_rows(c, copy, doubtful, out);
        return STATUS_OK;
    }
    TRY(type_for_zeros(&uncut));
    follow_rows(c, uncut.module, doubtful, out);
    if (!any_is_cut(c, uncut.shape_inputs)) return STATUS_OK;
    const Origin *waiting = origin_new(copy, l.rest->loc);
    out->function.dependence =
        (RowDependence){.cause = "the batch's data decides a shape",
                        .node = node_new(copy, &op_leading, waiting, NO_VALUES, NO_ATTRS, 0)};
    return STATUS_OK;
}

static Status probe(const Chooser *c, int64_t rows, Doubtful doubtful, Probe *out) {
    return probe_module(c, module_clone(&c->cx->arena, c->model->source), rows, doubtful, out);
}

/* Whether the ops take so many rows, whatever size the model or --dim gives the inputs' axis 0. */
static bool probe_unfixed(const Chooser *c, int64_t rows, Doubtful doubtful, Probe *out) {
    Module *copy = module_clone(&c->cx->arena, c->model->source);
    for (const Input *in = c->inputs.at; in && in < c->inputs.at + c->inputs.n; in++)
        if (in->cut && in->declared > 0)
            module_main(copy)->body.args.at[in->arg->index]->type.dims[0] = DIM_UNKNOWN;
    return probe_module(c, copy, rows, doubtful, out) == STATUS_OK;
}

static bool is_independent(const Probe *p) { return !p->function.dependence.cause; }

/* The first output that is not that of `full` with other rows; -1 if there is none. */
static int first_unlike(const Probe *full, const Probe *other) {
    for (int i = 0; i < full->outputs.n; i++) {
        Type expected = with_rows(full->outputs.at[i].tensor.type, other->rows);
        if (expected.rank == 0 || !same_type(&expected, &other->outputs.at[i].tensor.type))
            return i;
    }
    return -1;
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
        if (rows == all || probe(c, rows, DOUBTFUL_WHOLE, &p) != STATUS_OK) return STATUS_OK;
        /* One row may broadcast against a whole input, but then the outputs have too many. */
        if (first_unlike(&p, &p) >= 0) return STATUS_OK;
        if (probe(c, rows, DOUBTFUL_CUT, &cut) == STATUS_OK && first_unlike(&cut, &cut) < 0) {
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

/* The first output that has the rows of `other`, but another shape of row; -1 if there is none. */
static int first_with_unlike_rows(const Probe *full, const Probe *other) {
    for (int i = 0; i < full->outputs.n; i++) {
        Type expected = with_rows(full->outputs.at[i].tensor.type, other->rows);
        const Type *found = &other->outputs.at[i].tensor.type;
        if (found->rank == expected.rank && found->dims[0] == other->rows &&
            !same_type(found, &expected))
            return i;
    }
    return -1;
}

static Loc loc_of(const Chooser *c, RowDependence d) {
    return d.node ? node_loc(d.node) : FILE_LOC(c->model->source->path);
}

static Status refuse_output(const Chooser *c, RowDependence d, const char *name,
                            const char *finding) {
    return REFUSE(c->cx, loc_of(c, d),
                  "the output \"%s\" %s, so its batches cannot be joined along axis 0; choose "
                  "others with --output, or reshape it with --then",
                  name, finding);
}

static const char *shape_finding(const Chooser *c, const Probe *p, int output) {
    Arena *a = &c->cx->arena;
    return arena_printf(a, "is %s for %" PRId64 " row%s of \"%s\"",
                        type_text(a, &p->outputs.at[output].tensor.type), p->rows,
                        p->rows == 1 ? "" : "s", c->leader->stored.name);
}

static Status refuse_unlike(const Chooser *c, const Probe *full, const Probe *other, int output) {
    return refuse_output(c, (is_independent(full) ? other : full)->function.dependence,
                         full->outputs.at[output].name,
                         arena_printf(&c->cx->arena, "%s, and %s", shape_finding(c, full, output),
                                      shape_finding(c, other, output)));
}

static Status refuse_padding(const Chooser *c, Loc loc, const char *cause) {
    const Batching *b = c->out;
    int64_t last = b->rows % b->size;
    return REFUSE(c->cx, loc,
                  "%s, so the last %" PRId64 " cannot be padded to the %" PRId64
                  " that the model takes; pad the data "
                  "yourself, or leave them out with --rows %" PRId64 ":%" PRId64,
                  cause, last, b->size, b->first, b->first + b->rows - last);
}

static Status refuse_dependence(const Chooser *c, RowDependence d) {
    if (d.output) return refuse_output(c, d, d.output, d.cause);
    return REFUSE(c->cx, loc_of(c, d),
                  "the rows are not independent here: %s. So --batch-size and --rows could change "
                  "the answer; leave them out, or add --per-batch to run each batch by itself",
                  d.cause);
}

/* Compares a batch with one run of all the rows. If the model cannot take them all, there is no
 * such answer to keep, and `other`, which may be NULL, stands in. */
static RowDependence find_dependence(const Chooser *c, const Probe *full, const Probe *other) {
    const int64_t all = c->leader->stored.type.dims[0];
    if (!is_independent(full)) return full->function.dependence;
    Probe whole;
    if (all != full->rows && all > 0 && probe_unfixed(c, all, DOUBTFUL_CUT, &whole)) {
        /* The constants of a model that fixes its batch size need not suit another. */
        if (c->leader->arg->type.dims[0] < 0 || is_independent(&whole)) other = &whole;
    }
    return other ? row_functions_compare(&c->cx->arena, &full->function, &other->function)
                 : (RowDependence){0};
}

/* `other` has the rows of the last batch if that is short. It is NULL if the batch is padded. */
static Status check_rows(const Chooser *c, const BatchRequest *request, const Probe *full,
                         const Probe *other) {
    Arena *a = &c->cx->arena;
    Batching *b = c->out;
    const bool has_short = b->rows % b->size != 0, pads = has_short && b->padded;
    const bool is_whole_run = b->rows == c->leader->stored.type.dims[0] && batch_count(b) == 1;
    if (b->carried.n && pads)
        return refuse_padding(c, FILE_LOC(c->model->source->path), "all rows may change the state");
    if (b->carried.n || b->rows == 0) return STATUS_OK;
    const bool takes_as_given = request->per_batch || is_whole_run;
    if (takes_as_given && !pads && !full->function.dependence.output) return STATUS_OK;
    RowDependence d = find_dependence(c, full, other);
    if (d.cause && !d.output && request->per_batch)
        return pads ? refuse_padding(c, loc_of(c, d), "the rows are not independent here")
                    : STATUS_OK;
    if (d.cause) return refuse_dependence(c, d);
    /* If only the last batch would be computed in another way, it is filled up. */
    if (has_short && other)
        b->padded = row_functions_compare(a, &full->function, &other->function).cause != NULL;
    if (full->function.quantiser && !is_whole_run)
        ctx_notice(c->cx,
                   "%s: its range is that of each batch, so the results depend on --batch-size",
                   loc_text(a, node_loc(full->function.quantiser)));
    return STATUS_OK;
}

/* A second size tells an axis of rows from one that has their number by chance. */
static Status check_outputs(const Chooser *c, const BatchRequest *request) {
    Batching *b = c->out;
    const int64_t last = b->rows % b->size;
    Probe full, other;
    TRY(probe(c, b->size, DOUBTFUL_CUT, &full));
    b->outputs = full.outputs;
    int unlike = first_unlike(&full, &full);
    if (unlike >= 0)
        return refuse_output(c, full.function.dependence, full.outputs.at[unlike].name,
                             shape_finding(c, &full, unlike));

    bool takes_others = probe(c, last ? last : b->size + 1, DOUBTFUL_CUT, &other) == STATUS_OK;
    unlike = takes_others ? first_with_unlike_rows(&full, &other) : -1;
    if (unlike >= 0) return refuse_unlike(c, &full, &other, unlike);
    unlike = takes_others ? first_unlike(&full, &other) : -1;
    b->padded = !takes_others || unlike >= 0;
    /* Unless it is for a short batch of independent rows, which can be padded. */
    if (unlike >= 0 && (b->carried.n || !is_independent(&full)))
        return refuse_unlike(c, &full, &other, unlike);
    return check_rows(c, request, &full, b->padded ? NULL : &other);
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
    if (out->carried.n) TRY(find_state(&c));
    TRY(settle_doubts(&c, request));
    TRY(check_outputs(&c, request));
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
