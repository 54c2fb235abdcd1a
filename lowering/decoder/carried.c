#include "lowering/decoder/carried.h"

#include "ir/by_name.h"
#include "lowering/decoder/trace.h"
#include "lowering/passes.h"
#include "ops/evaluate.h"

#define PLACES_INPUT "meshc.places"
#define PAST_INPUT "meshc.past"

/* Nothing follows from a name: every run checks that an input is what it was taken for. */
typedef enum {
    ROLE_PLAIN,
    ROLE_CACHE,
    ROLE_MASK,      /* Ones, or with padding ones and zeros, for the past and the new tokens. */
    ROLE_POSITIONS, /* The positions of the new tokens. */
    ROLE_SWITCH,    /* One bool, such as a merged decoder's, which keeps its value. */
} Role;

typedef struct {
    const char *name;
    Role role;
    Type type;         /* At the traced run. */
    const void *fixed; /* Its elements, if it is a switch or they have decided a shape. */
} Input;

struct PagedCarry {
    VEC(Input) inputs;
    int64_t batch, added;
    int64_t past, shortest_past, longest_past;
    bool is_padded;
    int64_t window; /* The narrowest. */
};

/* ---- Tracing */

typedef struct {
    Arena *arena;
    Lowering *lowering;
    StringVec growing;
    PagedCarry *decoder;
    Value *places;
    int n_layers;
} Rewrite;

static Value *make_attention(Tracer *t, Value *q, Value *k, Value *v, Value *bias, Attrs attrs,
                             const Cache *keys, const Cache *values) {
    Builder *b = &t->builder;
    Rewrite *r = t->user;
    PagedCarry *d = r->decoder;
    Type result = q->type;
    result.dims[CACHE_SIZE] = v->type.dims[CACHE_SIZE];
    d->added = t->added.constant;
    const Type places = {
        .dtype = DTYPE_I32, .rank = 2, .dims = {d->batch * d->added, PLACE_FIELDS}};
    if (!r->places) r->places = region_add_arg(b->module, b->region, &places, PLACES_INPUT);
    Value *in[] = {q, k, v, r->places, bias};
    for (int i = 0; in[i] != r->places; i++)
        in[i] = build_reshape(b, in[i], INTS(1, -1, in[i]->type.dims[2], in[i]->type.dims[3]));
    const char *const names[] = {keys->names.input, values->names.input};
    Attr *all = NEW_ARRAY(t->arena, Attr, attrs.n + 2);
    memcpy(all, attrs.at, (size_t)attrs.n * sizeof *all);
    all[attrs.n] = INT_ATTR("layer", r->n_layers++);
    all[attrs.n + 1] = STRINGS_ATTR("carries", names, COUNT_OF(names));
    Value *y = build(b, &op_paged_attention, (Values){in, COUNT_OF(in) - !bias},
                     (Attrs){all, attrs.n + 2});
    const int64_t window = node_int(y->def, "window", 0);
    if (window) d->window = min_i64(d->window, window);
    return build_reshape(b, y, DIMS_OF(&result));
}

static bool is_among(StringVec names, const char *name) {
    for (int i = 0; i < names.n; i++)
        if (same_text(names.at[i], name)) return true;
    return false;
}

static Role role_of(const Rewrite *r, const NamedTensor *input) {
    const Type *type = &input->tensor.type;
    if (is_among(r->growing, input->name)) return ROLE_CACHE;
    if (!input->tensor.data) return ROLE_PLAIN;
    if (same_text(input->name, MASK_INPUT) && type->rank == 2 && type->dims[1] > r->decoder->past)
        return ROLE_MASK;
    if (same_text(input->name, CACHE_POSITIONS_INPUT) && type->rank == 1 &&
        (DTYPE_BIT(type->dtype) & INDEX_TYPES))
        return ROLE_POSITIONS;
    return type->dtype == DTYPE_BOOL && type_elements(type) == 1 ? ROLE_SWITCH : ROLE_PLAIN;
}

static bool has_zeros(const Tensor *mask) {
    for (int64_t i = 0; i < type_elements(&mask->type); i++)
        if (tensor_double(mask, i) == 0) return true;
    return false;
}

static Traced *trace_input(Tracer *t, const Value *arg, const NamedTensor *given) {
    const Rewrite *r = t->user;
    const Type *type = &given->tensor.type;
    Input input = {.name = arg->name, .role = role_of(r, given), .type = *type};
    PUSH(r->arena, &r->decoder->inputs, input);
    trace_require(t, type_fits(type, &arg->type), "has an input of another type than it declares");
    if (input.role == ROLE_SWITCH)
        return traced_plain(t, build_full(&t->builder, DTYPE_BOOL, DIMS_OF(type),
                                          tensor_double(&given->tensor, 0)));
    if (input.role == ROLE_PLAIN) {
        Value *own = region_add_arg(t->builder.module, t->builder.region, type, arg->name);
        own->layout = arg->layout;
        if (given->tensor.data) evaluator_offer_input(t->builder.evaluator, own, &given->tensor);
        return traced_plain(t, own);
    }
    Extent e = {.rank = type->rank};
    for (int axis = 0; axis < e.rank; axis++) e.dims[axis] = affine_constant(type->dims[axis]);
    if (input.role == ROLE_CACHE) {
        e.dims[CACHE_LENGTH] = t->past;
        const CarryPair *pair = carried_input(r->lowering->options->resident.carried, arg->name);
        return trace_past(t, *pair, type->dtype, &e);
    }
    if (input.role == ROLE_POSITIONS) {
        const Piece position = {.value = affine_add(t->past, 1, extent_index(&e, 0))};
        return traced_field(t, field_of(&t->lengths, type->dtype, &e, position));
    }
    e.dims[1] = affine_plus(t->past, type->dims[1] - t->present_past);
    t->is_padded = has_zeros(&given->tensor);
    return traced_field(t, t->is_padded
                               ? padding_field(t, type->dtype, &e)
                               : field_of(&t->lengths, type->dtype, &e, piece_of_one(type->dtype)));
}

static Status measure_caches(Ctx *cx, const Rewrite *r) {
    PagedCarry *d = r->decoder;
    for (int i = 0; i < r->growing.n; i++) {
        const char *name = r->growing.at[i];
        const Type *type = &named_tensor_find(&r->lowering->shapes.inputs, name)->tensor.type;
        if (i == 0) d->batch = type->dims[CACHE_BATCH], d->past = type->dims[CACHE_LENGTH];
        if (type->rank != CACHE_RANK || !type_elements(type) ||
            type->dims[CACHE_BATCH] != d->batch || type->dims[CACHE_LENGTH] != d->past)
            return REFUSE(cx, FILE_LOC(r->lowering->module->path),
                          "\"%s\" grows, but is no cache [batch, heads, length, size] in step with "
                          "all other state that grows",
                          name);
    }
    return STATUS_OK;
}

static void fix_inputs(const Rewrite *r, StringVec shape_inputs) {
    for (int i = 0; i < r->decoder->inputs.n; i++) {
        Input *input = &r->decoder->inputs.at[i];
        if (input->role != ROLE_SWITCH && !is_among(shape_inputs, input->name)) continue;
        const Tensor *given = &named_tensor_find(&r->lowering->shapes.inputs, input->name)->tensor;
        input->fixed = COPY_ARRAY(r->arena, char, given->data, type_bytes(&given->type));
    }
}

static void trace_run(Rewrite *r) {
    Lowering *l = r->lowering;
    Module *m = l->module;
    PagedCarry *d = r->decoder;
    Region *source;
    Tracer *t = tracer_new(m, affine_constant(d->batch), (Affine){.is_unknown = true},
                           affine_variable(VAR_PAST), &source);
    t->present_past = d->past;
    t->shortest_past = 1;
    t->make_attention = make_attention;
    t->user = r;
    t->past_length = region_add_arg(m, main_body(m), &(Type){.dtype = DTYPE_I64}, PAST_INPUT);
    for (int i = 0; i < source->args.n; i++) {
        const Value *arg = source->args.at[i];
        const NamedTensor *given = named_tensor_find(&l->shapes.inputs, arg->name);
        const NamedTensor *fallback = named_tensor_find(&m->defaults, arg->name);
        trace_require(t, given || fallback, "has an input that is not given");
        trace_bind(t, arg,
                   given ? trace_input(t, arg, given)
                         : traced_plain(t, build_tensor(&t->builder, &fallback->tensor)));
    }
    const ValueVec results = trace_main(t, source);
    main_body(m)->results = results;
    fix_inputs(r, evaluator_inputs_used(t->builder.evaluator));
    d->shortest_past = t->shortest_past;
    d->longest_past = t->longest;
    d->is_padded = t->is_padded;
}

static Status rewrite(Ctx *cx, void *argument) {
    Rewrite *r = argument;
    Lowering *l = r->lowering;
    if (l->options->grad.n)
        return REFUSE(cx, FILE_LOC(l->module->path), "attention on pages has no gradient");
    TRY(measure_caches(cx, r));
    *l = lowering_copy(&cx->arena, l);
    TRY(lower_to(l, FORM_SORTED));
    TRY(pass_dce(l));
    trace_run(r);
    l->module->defaults.n = 0;
    l->shapes = (Shapes){0};
    TRY(pass_dce(l));
    TRY(lower_until(l, STAGE_DISTRIBUTION));
    EACH_NODE(n, main_body(l->module)) r->n_layers -= node_is(n, &op_paged_attention);
    if (!r->n_layers) return STATUS_OK;
    return REFUSE(cx, FILE_LOC(l->module->path),
                  "nothing needs the attention to one of its caches");
}

Status paged_carry_new(Arena *a, Lowering *l, StringVec growing, PagedCarry **out) {
    Rewrite r = {.arena = a, .lowering = l, .growing = growing, .decoder = NEW(a, PagedCarry)};
    r.decoder->window = INT64_MAX;
    Status status = ctx_guard(l->cx, rewrite, &r);
    arena_reset(&l->cx->scratch);
    *out = status == STATUS_OK ? r.decoder : NULL;
    return status;
}

/* ---- A run */

/* A token that sees no key gets whatever the model makes of that, so pages do not serve. */
static bool read_mask(const PagedCarry *d, const Tensor *mask, int64_t past, CarriedRun *out) {
    const int64_t total = past + d->added;
    if (mask->type.dims[1] != total || (d->is_padded && mask->type.dims[0] != d->batch))
        return false;
    for (int64_t row = 0; row < mask->type.dims[0]; row++)
        for (int64_t position = 0, last_seen = -1; position < total; position++) {
            const double element = tensor_double(mask, row * total + position);
            if (element == 1) {
                last_seen = position;
                continue;
            }
            const bool is_blind = last_seen < 0 || position - last_seen >= d->window;
            if (element != 0 || !d->is_padded || (position >= past && is_blind)) return false;
            out->hidden[carried_page(d->batch, row, position)] |= 1U << position % PAGE_TOKENS;
        }
    return true;
}

static bool read_input(Arena *a, const PagedCarry *d, const Input *input, const Tensor *given,
                       int64_t past, CarriedRun *out) {
    Type expected = input->type;
    if (input->role == ROLE_CACHE) expected.dims[CACHE_LENGTH] = past;
    if (input->role == ROLE_MASK) expected.dims[1] += past - d->past;
    if (!same_type(&given->type, &expected) || (input->role > ROLE_CACHE && !given->data))
        return false;
    if (input->role == ROLE_MASK) return read_mask(d, given, past, out);
    if (input->fixed &&
        (!given->data || memcmp(given->data, input->fixed, (size_t)type_bytes(&expected)) != 0))
        return false;
    for (int64_t i = 0; input->role == ROLE_POSITIONS && i < expected.dims[0]; i++)
        if (tensor_int(given, i) != past + i) return false;
    if (input->role == ROLE_PLAIN) PUSH(a, &out->inputs, (NamedTensor){input->name, *given});
    return true;
}

static Tensor make_places(Arena *a, const PagedCarry *d, int64_t past, const uint32_t *hidden) {
    TokenPlace *places = NEW_ARRAY(a, TokenPlace, d->batch * d->added), *next = places;
    for (int64_t row = 0; row < d->batch; row++)
        for (int64_t position = past; position < past + d->added; position++) {
            const int64_t page = carried_page(d->batch, row, position);
            *next++ =
                (TokenPlace){.position = (int32_t)position,
                             .page = (int32_t)page,
                             .previous = page < d->batch ? NO_PAGE : (int32_t)(page - d->batch),
                             .hidden = hidden[page]};
        }
    return (Tensor){.type = {.dtype = DTYPE_I32, .rank = 2, .dims = {next - places, PLACE_FIELDS}},
                    .data = places};
}

static int64_t past_of(const PagedCarry *d, const NamedTensors *inputs) {
    const Input *cache = d->inputs.at;
    while (cache->role != ROLE_CACHE) cache++;
    const NamedTensor *given = named_tensor_find(inputs, cache->name);
    return given && given->tensor.type.rank == CACHE_RANK ? given->tensor.type.dims[CACHE_LENGTH]
                                                          : 0;
}

bool paged_carry_run(Arena *a, const PagedCarry *d, const NamedTensors *inputs, CarriedRun *out) {
    const int64_t past = past_of(d, inputs);
    if (inputs->n != d->inputs.n || past < d->shortest_past || past > d->longest_past) return false;
    *out = (CarriedRun){.n_pages = ceil_div(past + d->added, PAGE_TOKENS) * d->batch,
                        .n_full = past / PAGE_TOKENS * d->batch};
    if (out->n_pages > INT32_MAX) return false;
    out->hidden = NEW_ARRAY(a, uint32_t, out->n_pages);
    for (int i = 0, next = 0; i < d->inputs.n; i++) {
        const NamedTensor *given = tensor_find_next(inputs, d->inputs.at[i].name, &next);
        if (!given || !read_input(a, d, &d->inputs.at[i], &given->tensor, past, out)) return false;
    }
    const Tensor length = {.type = {.dtype = DTYPE_I64}, .data = COPY_ARRAY(a, int64_t, &past, 1)};
    PUSH(a, &out->inputs, (NamedTensor){PAST_INPUT, length});
    PUSH(a, &out->inputs, (NamedTensor){PLACES_INPUT, make_places(a, d, past, out->hidden)});
    return true;
}
