#include "lowering/decoder/decoder.h"

#include <xxhash.h>

#include "ir/sketch.h"
#include "lowering/decoder/trace.h"
#include "lowering/passes.h"
#include "ops/half.h"

#define LOGITS_OUTPUT "logits"

typedef struct {
    Arena *arena;
    const Module *source;
    CarryPairs cache;
    const NamedTensors *given;
    /* The export takes one token at a time, so many tokens are traced as many rows of a batch. */
    bool by_rows;
    bool is_first_run; /* Of a merged decoder, which has a branch for that. */
    Module *out;
} Rewrite;

static const LowerOptions NO_OPTIONS;

static const Value *find_input(const Module *m, const char *name) {
    const ValueVec args = main_body(m)->args;
    for (int i = 0; i < args.n; i++)
        if (same_text(args.at[i]->name, name)) return args.at[i];
    return NULL;
}

Status keep_logits(Module *m, CarryPairs cache, int *index) {
    Func *entry = module_main(m);
    StringVec *names = &entry->result_names;
    int logits = -1, n_kept = 0;
    for (int i = 0; i < names->n; i++)
        if (!carried_output(cache, names->at[i]) &&
            (logits < 0 || same_text(names->at[i], LOGITS_OUTPUT)))
            logits = i;
    if (logits < 0) return REFUSE(m->cx, FILE_LOC(m->path), "has no output for the logits");
    for (int i = 0; i < names->n; i++) {
        if (i != logits && !carried_output(cache, names->at[i])) continue;
        if (i == logits) *index = n_kept;
        entry->body.results.at[n_kept] = entry->body.results.at[i];
        names->at[n_kept++] = names->at[i];
    }
    names->n = entry->body.results.n = n_kept;
    return STATUS_OK;
}

static DType made_dtype(const Tracer *t, const Value *arg, int rank, DTypeSet allowed) {
    const DType dtype = arg->type.dtype ? arg->type.dtype : DTYPE_I64;
    trace_require(t,
                  (arg->type.rank == rank || arg->type.rank == RANK_UNKNOWN) &&
                      (DTYPE_BIT(dtype) & allowed),
                  "has ids, positions or a mask of an unusual type");
    return dtype;
}

static Traced *trace_positions(Tracer *t, const Value *arg, const Extent *e) {
    const Piece position = {.value = affine_add(t->past, 1, extent_index(e, e->rank - 1))};
    return traced_field(
        t, field_of(&t->lengths, made_dtype(t, arg, e->rank, INDEX_TYPES), e, position));
}

static Traced *trace_cache(Tracer *t, const Value *arg, CarryPair names) {
    const Type *type = &arg->type;
    trace_require(t, type->rank == CACHE_RANK && type->dims[CACHE_LENGTH] < 0,
                  "carries state that is no cache [batch, heads, length, size]");
    const Extent e = {.rank = CACHE_RANK,
                      .dims = {t->batch, affine_constant(type->dims[CACHE_HEADS]), t->past,
                               affine_constant(type->dims[CACHE_SIZE])}};
    const bool is_declared = type->dims[CACHE_HEADS] > 0 && type->dims[CACHE_SIZE] > 0;
    return trace_past(t, names, type->dtype, is_declared ? &e : NULL);
}

static Traced *trace_argument(Tracer *t, const Rewrite *r, const Value *arg, Value *ids) {
    Builder *b = &t->builder;
    Extent e = {.rank = 2, .dims = {t->batch, t->added}};
    const CarryPair *pair = carried_input(r->cache, arg->name);
    if (pair) return trace_cache(t, arg, *pair);
    if (same_text(arg->name, IDS_INPUT))
        return traced_plain(t, build_cast(b, ids, made_dtype(t, arg, 2, INDEX_TYPES)));
    if (same_text(arg->name, POSITIONS_INPUT)) return trace_positions(t, arg, &e);
    if (same_text(arg->name, CACHE_POSITIONS_INPUT))
        return trace_positions(t, arg, &(Extent){.rank = 1, .dims = {t->added}});
    if (same_text(arg->name, MASK_INPUT)) {
        const DType dtype = made_dtype(t, arg, 2, ALL_TYPES);
        const Piece one =
            dtype_is_float(dtype) ? (Piece){.number = 1} : (Piece){.value = affine_constant(1)};
        e.dims[1] = affine_add(t->past, 1, t->added);
        return traced_field(t, field_of(&t->lengths, dtype, &e, one));
    }
    if (same_text(arg->name, BRANCH_INPUT))
        return traced_plain(
            t, build_full(b, made_dtype(t, arg, 1, ALL_TYPES), INTS(1), !r->is_first_run));
    const NamedTensor *fixed = named_tensor_find(r->given, arg->name);
    if (!fixed) fixed = named_tensor_find(&r->source->defaults, arg->name);
    trace_require(t, fixed && type_fits(&fixed->tensor.type, &arg->type),
                  "has an input that is not given");
    return traced_plain(t, build_tensor(b, &fixed->tensor));
}

/* These ops are added as they are, since the builder would expand them. */
static Value *add_whole(Tracer *t, const OpDef *op, Values in, Attrs attrs, const Type *type) {
    const Site end = {.region = t->builder.region, .origin = t->builder.origin};
    return add_value(t->builder.module, end, op, in, attrs, type, NULL);
}

static Value *make_attention(Tracer *t, Value *q, Value *k, Value *v, Attrs attrs,
                             const Cache *keys, const Cache *values) {
    (void)keys, (void)values;
    Type result = q->type;
    result.dims[CACHE_SIZE] = v->type.dims[CACHE_SIZE];
    return add_whole(t, &op_causal_attention, VALUES(q, k, v), attrs, &result);
}

static void trace_decoder(const Rewrite *r, Module *m) {
    const Affine one = affine_constant(1), many = affine_variable(VAR_TOKENS);
    Region *source;
    Tracer *t =
        tracer_new(m, r->by_rows ? many : one, r->by_rows ? one : many,
                   r->is_first_run ? affine_constant(0) : affine_variable(VAR_PAST), &source);
    const Type typed = {.dtype = DTYPE_I64,
                        .rank = 2,
                        .dims = {typed_length(t, t->batch), typed_length(t, t->added)}};
    Value *ids = region_add_arg(m, main_body(m), &typed, NULL);
    t->shortest_past = find_input(r->source, BRANCH_INPUT) && !r->is_first_run;
    t->make_attention = make_attention;
    t->positions = add_whole(t, &op_positions, VALUES(ids), NO_ATTRS, &typed);
    for (int i = 0; i < source->args.n; i++)
        trace_bind(t, source->args.at[i], trace_argument(t, r, source->args.at[i], ids));
    Value *logits = build_widened(&t->builder, trace_main(t, source).at[0]);
    PUSH(m->arena, &main_body(m)->results, logits);
    module_main(m)->result_names.at[0] = LOGITS_OUTPUT;
    m->symbols = (StringVec){0};
    m->symbols_by_name = (Map){0};
    m->defaults.n = 0;
    free_token_count(t);
    m->form = FORM_SOURCE;
    const int64_t stated = m->language.context_length;
    if (t->longest < MANY_TOKENS && (!stated || t->longest < stated))
        m->language.context_length = t->longest;
}

static Status rewrite(Ctx *cx, void *argument) {
    Rewrite *r = argument;
    Lowering l = lowering_start(cx, module_clone(r->arena, r->source), &NO_OPTIONS, (Shapes){0});
    TRY(lower_to(&l, FORM_SORTED));
    TRY(keep_logits(l.module, r->cache, &(int){0}));
    TRY(pass_dce(&l));
    trace_decoder(r, l.module);
    r->out = l.module;
    return pass_dce(&l);
}

static const Tensor *tensor_in_file(const Node *n) {
    const Tensor *t = n->n_out ? value_constant(n->out[0]) : NULL;
    return t && t->file ? t : NULL;
}

static void **slot_of_tensor(Arena *a, Map *places, const Tensor *t) {
    const int64_t key[] = {(int64_t)(intptr_t)t->file, t->offset};
    return map_slot(a, places, key, sizeof key);
}

/* Of how the logits are computed, whatever the order of the ops. Weights that the other graph has
 * too are known by their place, and others by their contents. */
static Status hash_logits(Arena *a, const Module *m, const Module *other, XXH128_hash_t *out) {
    Map shared = {0};
    EACH_NODE(n, main_body(other))
        if (tensor_in_file(n)) *slot_of_tensor(a, &shared, tensor_in_file(n)) = n;
    XXH128_hash_t *hashes = NEW_ARRAY(a, XXH128_hash_t, m->n_values);
    Sketch s = {.arena = a};
    EACH_NODE(n, main_body(m)) {
        const Tensor *stored = tensor_in_file(n);
        s.words.n = 0;
        if (stored && !*slot_of_tensor(a, &shared, stored)) {
            uint64_t contents = 0;
            Progress progress = {.work = "Comparing weights", .total = type_bytes(&stored->type)};
            TRY(tensor_hash(a->cx, stored, &progress, &contents));
            sketch_word(&s, contents);
        } else {
            sketch_op(&s, n);
        }
        for (int i = 0; i < n->n_in; i++)
            sketch_bytes(&s, n->in[i] ? &hashes[n->in[i]->id] : NULL,
                         n->in[i] ? sizeof *hashes : 0);
        for (int k = 0; k < n->n_out; k++) {
            const Type *type = &n->out[k]->type;
            sketch_word(&s, type->dtype);
            sketch_bytes(&s, type->dims, max_i64(type->rank, 0) * (int64_t)sizeof *type->dims);
            hashes[n->out[k]->id] =
                XXH3_128bits(s.words.at, (size_t)s.words.n * sizeof *s.words.at);
        }
    }
    *out = hashes[main_body(m)->results.at[0]->id];
    return STATUS_OK;
}

static Status check_first_run(Arena *a, Rewrite r) {
    Module *later = r.out;
    r.arena = a;
    r.is_first_run = true;
    TRY(ctx_guard(a->cx, rewrite, &r));
    XXH128_hash_t hashes[2];
    TRY(hash_logits(a, r.out, later, &hashes[0]));
    TRY(hash_logits(a, later, r.out, &hashes[1]));
    if (XXH128_isEqual(hashes[0], hashes[1])) return STATUS_OK;
    return REFUSE(a->cx, FILE_LOC(later->path), "its two branches compute differently");
}

/* An op that takes its shape from its type, and has no other form, is refused here. */
static Status check_typing(Arena *a, const Module *decoder) {
    const NamedTensor ids = {.name = IDS_INPUT,
                             .tensor.type = {.dtype = DTYPE_I64, .rank = 2, .dims = {2, 3}}};
    Shapes shapes = {0};
    PUSH(a, &shapes.inputs, ids);
    Lowering l = lowering_start(a->cx, module_clone(a, decoder), &NO_OPTIONS, shapes);
    return lower_to(&l, FORM_TYPED);
}

static Status rewrite_and_check(Rewrite *r) {
    Arena *temporary = arena_child(r->arena);
    Status status = ctx_guard(r->arena->cx, rewrite, r);
    if (status == STATUS_OK && find_input(r->source, BRANCH_INPUT))
        status = check_first_run(temporary, *r);
    if (status == STATUS_OK) status = check_typing(temporary, r->out);
    arena_reset(&r->arena->cx->scratch);
    arena_reset(temporary);
    return status;
}

Status make_canonical_decoder(Arena *a, const Module *source, CarryPairs cache,
                              const NamedTensors *given, Module **out) {
    const Value *ids = find_input(source, IDS_INPUT);
    *out = NULL;
    if (!ids || !cache.n || source->meshes.n)
        return REFUSE(
            a->cx, FILE_LOC(source->path),
            "only a decoder with ids and a cache, and no meshes of its own, is rewritten");
    Rewrite r = {.arena = a, .source = source, .cache = cache, .given = given};
    Status status = rewrite_and_check(&r);
    r.by_rows = ids->type.rank == 2 && ids->type.dims[1] == 1;
    if (status == STATUS_REFUSED && r.by_rows) status = rewrite_and_check(&r);
    if (status == STATUS_OK) *out = r.out;
    return status;
}
