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
    bool has_encoder;
    Value *states;    /* That one's output. */
    ValueVec encoded; /* The keys and values that are made of it. */
    Module *out, *keys;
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
    if (r->has_encoder && after_prefix(arg->name, PAST_PREFIX)) return NULL;
    if (r->has_encoder && same_text(arg->name, STATES_INPUT)) return traced_plain(t, r->states);
    if (r->has_encoder && same_text(arg->name, STATES_MASK_INPUT)) {
        e.dims[1] = t->encoded;
        return traced_field(t, padding_field(t, made_dtype(t, arg, 2, ALL_TYPES), &e));
    }
    if (same_text(arg->name, IDS_INPUT))
        return traced_plain(t, build_cast(b, ids, made_dtype(t, arg, 2, INDEX_TYPES)));
    if (same_text(arg->name, POSITIONS_INPUT)) return trace_positions(t, arg, &e);
    if (same_text(arg->name, CACHE_POSITIONS_INPUT))
        return trace_positions(t, arg, &(Extent){.rank = 1, .dims = {t->added}});
    if (same_text(arg->name, MASK_INPUT)) {
        const DType dtype = made_dtype(t, arg, 2, ALL_TYPES);
        e.dims[1] = affine_add(t->past, 1, t->added);
        return traced_field(t, field_of(&t->lengths, dtype, &e, piece_of_one(dtype)));
    }
    if (same_text(arg->name, BRANCH_INPUT))
        return traced_plain(
            t, build_full(b, made_dtype(t, arg, 1, ALL_TYPES), INTS(1), !r->is_first_run));
    const NamedTensor *fixed = named_tensor_find(r->given, arg->name);
    if (!fixed) fixed = named_tensor_find(&r->source->defaults, arg->name);
    if (!fixed || !type_fits(&fixed->tensor.type, &arg->type))
        trace_refuse(t,
                     arena_printf(t->arena, "has an input that is not given: \"%s\"", arg->name));
    return traced_plain(t, build_tensor(b, &fixed->tensor));
}

/* These ops are added as they are, since the builder would expand them. */
static Value *add_whole(Tracer *t, const OpDef *op, Values in, Attrs attrs, const Type *type) {
    const Site end = {.region = t->builder.region, .origin = t->builder.origin};
    return add_value(t->builder.module, end, op, in, attrs, type, NULL);
}

static Value *make_attention(Tracer *t, Value *q, Value *k, Value *v, Value *bias, Attrs attrs,
                             const Cache *keys, const Cache *values) {
    (void)values;
    Rewrite *r = t->user;
    Type result = q->type;
    result.dims[CACHE_SIZE] = v->type.dims[CACHE_SIZE];
    if (!keys->is_encoded)
        return add_whole(t, &op_causal_attention, bias ? VALUES(q, k, v, bias) : VALUES(q, k, v),
                         attrs, &result);
    trace_require(t, q->type.dims[2] == k->type.dims[2],
                  "its queries share heads of the encoder's keys");
    const Node stated = {.attrs = (Attr *)attrs.at, .n_attrs = attrs.n};
    Value *y = add_whole(t, &op_cross_attention, VALUES(q),
                         ATTRS(*node_attr(&stated, "scale"), *node_attr(&stated, "softcap"),
                               *node_attr(&stated, "cache"), INT_ATTR("layer", r->encoded.n / 2),
                               INT_ATTR("width", v->type.dims[CACHE_SIZE])),
                         &result);
    PUSH(t->arena, &r->encoded, k);
    PUSH(t->arena, &r->encoded, v);
    return y;
}

/* ---- An encoder's side */

static void add_encoder(Tracer *t, Rewrite *r) {
    Type type = find_input(r->source, STATES_INPUT)->type;
    trace_require(t, type.rank == 3 && type.dims[2] > 0 && type.dims[1] != 0,
                  "its \"" STATES_INPUT "\" must be [batch, length, size], with a stated size");
    t->encoded = type.dims[1] > 0 ? affine_constant(type.dims[1]) : affine_variable(VAR_ENCODED);
    t->masks_encoded = find_input(r->source, STATES_MASK_INPUT);
    assume_lengths(t, affine_plus(t->encoded, -1));
    assume_lengths(t, affine_plus(affine_negated(t->encoded), MANY_ENCODED));
    type.dims[0] = 1, type.dims[1] = typed_length(t, t->encoded);
    r->states = region_add_arg(t->builder.module, t->builder.region, &type, STATES_INPUT);
    for (int i = 0; i < r->cache.n; i++) trace_past(t, r->cache.at[i], DTYPE_F32, NULL);
}

/* Leaves a module with one of its two arguments, and refuses if it needs the other, or its length.
 */
static void keep_side(Tracer *t, Module *m, int side, int64_t other_length) {
    Region *body = main_body(m);
    Lowering l = lowering_start(t->cx, m, &NO_OPTIONS, (Shapes){0});
    trace_must(t, pass_dce(&l));
    EACH_NESTED_NODE(n, body) {
        bool is_apart = true;
        for (int i = 0; i < n->n_in; i++) is_apart &= n->in[i] != body->args.at[!side];
        for (int i = 0; i < n->n_out; i++)
            for (int axis = 0; axis < n->out[i]->type.rank; axis++)
                is_apart &=
                    !n->out[i]->type.dims[axis] || n->out[i]->type.dims[axis] % other_length;
        t->node = n;
        trace_require(t, is_apart,
                      "joins the tokens and the encoder's output, but not by attention");
    }
    body->args.at[0] = body->args.at[side];
    body->args.at[0]->index = 0;
    body->args.n = 1;
}

static Module *split_off_keys(Tracer *t, const Rewrite *r, Module *m) {
    Region *body = main_body(m);
    trace_require(t, r->encoded.n > 0, "has no attention to \"" STATES_INPUT "\"");
    const ValueVec logits = body->results;
    body->results = r->encoded;
    Module *keys = module_clone(r->arena, m);
    body->results = logits;
    StringVec *names = &module_main(keys)->result_names;
    for (names->n = 0; names->n < r->encoded.n;) {
        const char *name = arena_printf(r->arena, "meshc.encoded.%d", names->n);
        PUSH(r->arena, names, name);
    }
    keep_side(t, keys, 1, MANY_TOKENS);
    if (!affine_is_constant(t->encoded)) free_encoded_length(t, keys);
    keep_side(t, m, 0, MANY_ENCODED);
    Lowering l = lowering_start(t->cx, keys, &NO_OPTIONS, (Shapes){0});
    trace_must(t, pass_dce(&l));
    keys->form = FORM_SOURCE;
    return keys;
}

/* ---- The decoder */

static void trace_decoder(Rewrite *r, Module *m) {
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
    t->user = r;
    if (r->has_encoder) add_encoder(t, r);
    t->positions = add_whole(t, &op_positions, VALUES(ids), NO_ATTRS, &typed);
    for (int i = 0; i < source->args.n; i++)
        trace_bind(t, source->args.at[i], trace_argument(t, r, source->args.at[i], ids));
    Value *logits = build_widened(&t->builder, trace_main(t, source).at[0]);
    PUSH(m->arena, &main_body(m)->results, logits);
    module_main(m)->result_names.at[0] = LOGITS_OUTPUT;
    m->symbols = (StringVec){0};
    m->symbols_by_name = (Map){0};
    m->defaults.n = 0;
    if (r->has_encoder) r->keys = split_off_keys(t, r, m);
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
    if (status == STATUS_OK && find_input(r->source, BRANCH_INPUT) && !r->is_first_run)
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

Status make_decoder_of_encoder(Arena *a, const Module *source, Module **out, Module **keys) {
    const Loc loc = FILE_LOC(source->path);
    const Func *entry = module_main(source);
    Rewrite r = {.arena = a,
                 .source = source,
                 .given = &(NamedTensors){0},
                 .is_first_run = true,
                 .has_encoder = true};
    for (int i = 0; i < entry->body.args.n; i++)
        if (after_prefix(entry->body.args.at[i]->name, PAST_PREFIX) &&
            strstr(entry->body.args.at[i]->name, "encoder") && !find_input(source, BRANCH_INPUT))
            return REFUSE(a->cx, loc,
                          "needs a past, so it cannot start from an encoder's output; give the "
                          "export's decoder_model_merged.onnx or decoder_model.onnx");
    if (!find_input(source, IDS_INPUT) || !find_input(source, STATES_INPUT) || source->meshes.n)
        return REFUSE(a->cx, loc,
                      "an encoder's decoder must take \"" IDS_INPUT "\" and \"" STATES_INPUT
                      "\", and have no meshes of its own");
    for (int i = 0; i < entry->result_names.n; i++)
        if (after_prefix(entry->result_names.at[i], PRESENT_PREFIX))
            PUSH(a, &r.cache, (CarryPair){.input = "", .output = entry->result_names.at[i]});
    if (!r.cache.n)
        return REFUSE(a->cx, loc,
                      "gives no \"" PRESENT_PREFIX "\" keys and values; export it for a task that "
                      "ends in -with-past");
    TRY(rewrite_and_check(&r));
    *out = r.out, *keys = r.keys;
    return STATUS_OK;
}
