/* ONNX does not say what is a parameter: exporters also keep scales, masks, running statistics and
 * rotary frequencies as initializers. Their names and their uses tell them apart. */
#include "driver/train/trainable.h"

#include <math.h>
#include <xxhash.h>

#include "base/names.h"
#include "lowering/graph.h"
#include "ops/build.h"

enum { MAX_FOLLOWED = 12 }; /* Ops, from a tensor to one that shows what it is. */
static const double MASKING_MAGNITUDE = 1e4;

typedef struct {
    const Module *module;
    Arena *scratch;
    UserIndex users;
    StringVec globs[2]; /* To train, and to freeze. */
    GlobSearch *searches[2];
    Map savable; /* See storage_slot. */
} Chooser;

typedef struct {
    const Value *value;
    const Tensor *tensor;
    StringVec aliases;
} Candidate;

typedef VEC(Candidate) Candidates;

static bool is_initializer(const Node *n) {
    return node_loc(n).op && same_text(node_loc(n).op, "initializer");
}

static Candidates list_initializers(Arena *a, const Module *source) {
    Candidates all = {0};
    const Region *body = main_body(source);
    for (int i = 0; i < body->args.n; i++) {
        const NamedTensor *stored = named_tensor_find(&source->defaults, body->args.at[i]->name);
        if (stored) PUSH(a, &all, (Candidate){body->args.at[i], &stored->tensor});
    }
    EACH_NODE(n, body)
        if (is_initializer(n) && value_constant(n->out[0]))
            PUSH(a, &all,
                 (Candidate){.value = n->out[0],
                             .tensor = value_constant(n->out[0]),
                             .aliases = n->origin->aliases});
    return all;
}

static bool is_any(const char *name, const char *const *globs) {
    while (*globs && !glob_matches(*globs, name)) globs++;
    return *globs != NULL;
}

#define IS_ANY(name, ...) is_any(name, (const char *const[]){__VA_ARGS__, NULL})

static bool is_named_as_weight(const Candidate *c) {
    for (int i = -1; i < c->aliases.n; i++) {
        const char *name = i < 0 ? c->value->name : c->aliases.at[i], *dot = strrchr(name, '.');
        if (IS_ANY(dot ? dot + 1 : name, "*weight*", "*bias*")) return true;
    }
    return false;
}

/* Whether `v` is a setting of an op, or is turned into angles for a table of sines. */
static bool has_fixed_role(const Chooser *s, const Value *v, int depth, bool multiplied) {
    for (int u = s->users.first[v->id]; u < s->users.first[v->id + 1]; u++) {
        const Node *n = s->users.users[u];
        if (NODE_IS_ANY(n, &op_Sin, &op_Cos) && depth > 1) return true;
        if (!multiplied && n->in[0] != v &&
            NODE_IS_ANY(n, &op_Resize, &op_Upsample, &op_RotaryEmbedding, &op_QuantizeLinear,
                        &op_DequantizeLinear, &op_DynamicQuantizeLinear, &op_OneHot))
            return true;
        if (node_is(n, &op_BatchNormalization) && !multiplied && (n->in[3] == v || n->in[4] == v))
            return true;
        /* Frequencies multiply positions, which are whole numbers; weights multiply anything. */
        bool by_positions = !multiplied && NODE_IS_ANY(n, &op_MatMul, &op_Mul) &&
                            node_is(n->in[n->in[0] == v]->def, &op_Cast);
        bool moves = NODE_IS_ANY(n, &op_Identity, &op_Cast, &op_Expand, &op_Transpose, &op_Reshape,
                                 &op_Unsqueeze, &op_Concat);
        if ((moves || by_positions) && depth < MAX_FOLLOWED && u < s->users.first[v->id] + 2 &&
            has_fixed_role(s, n->out[0], depth + 1, multiplied || by_positions))
            return true;
    }
    return false;
}

/* An attention mask shows itself by the end of its first row. */
static bool looks_like_mask(const Tensor *t) {
    double element = 0;
    int size = dtype_size(t->type.dtype);
    int64_t last = t->type.rank ? t->type.dims[t->type.rank - 1] - 1 : 0;
    return tensor_read(t, last * size, size, &element) == STATUS_OK &&
           !(fabs(element_as_double(t->type.dtype, &element, 0)) < MASKING_MAGNITUDE);
}

/* A transposed weight is folded too, and may have lost all trace of its name. */
static bool is_multiplied_as_weight(const Chooser *s, const Value *v) {
    for (int u = s->users.first[v->id]; u < s->users.first[v->id + 1]; u++) {
        const Node *n = s->users.users[u];
        if (node_has(n, OP_PRODUCT) && n->in[0] != v) return true;
    }
    return false;
}

/* NULL for what looks like a weight. */
static const char *why_constant(const Chooser *s, const Candidate *c) {
    if (looks_like_mask(c->tensor)) return "looks constant: a mask";
    if (is_named_as_weight(c)) return NULL;
    if (!is_multiplied_as_weight(s, c->value)) {
        /* PyTorch's exporter names a folded constant val_7, or after its op, as in mul_2. */
        if (c->aliases.n || IS_ANY(c->value->name, "val_[0-9]*"))
            return "looks constant: folded by the exporter";
        if (IS_ANY(c->value->name, "*inv_freq*", "*running_*", "*_cached"))
            return "looks constant: named like a buffer";
    }
    if (type_elements(&c->tensor->type) == 1) return "looks constant: a single number";
    if (has_fixed_role(s, c->value, 0, false))
        return "looks constant: frequencies, statistics or the setting of an op";
    return NULL;
}

static bool matches(Chooser *s, int list, const Candidate *c, bool exact_only) {
    bool any = false;
    for (int g = 0; g < s->globs[list].n; g++)
        for (int i = -1; i < c->aliases.n; i++) {
            const char *name = i < 0 ? c->value->name : c->aliases.at[i];
            any |= glob_search_offer(s->scratch, &s->searches[list][g], name, exact_only);
        }
    return any;
}

static void warn_if_shared(const Chooser *s, const Value *v) {
    NodeVec users = {0};
    for (int u = s->users.first[v->id]; u < s->users.first[v->id + 1]; u++)
        if (!node_has(s->users.users[u], OP_READS_SHAPE) &&
            !node_is(s->users.users[u], &op_CastLike))
            PUSH(s->scratch, &users, s->users.users[u]);
    if (users.n < 2) return;
    ctx_notice(s->module->cx,
               "\"%s\" is shared by %d nodes, \"%s\" and \"%s\" among them, and is trained as one; "
               "if the exporter only merged equal tensors, --freeze it or export distinct ones",
               v->name, users.n, node_loc(users.at[0]).node, node_loc(users.at[1]).node);
}

static bool holds_floats(const Tensor *t) {
    return dtype_is_float(t->type.dtype) && type_elements(&t->type);
}

static void add_parameter(const Chooser *s, const Candidate *c, const char *why_left_out,
                          Parameters *out) {
    PUSH(s->module->arena, out,
         (Parameter){.name = c->value->name,
                     .aliases = c->aliases,
                     .tensor = *c->tensor,
                     .why_left_out = why_left_out});
}

/* The tensors that could be weights, but that the saved model has no initializer for. Single
 * numbers in Constant nodes are literals, of which a model has hundreds. */
static void add_untrainable(const Chooser *s, Parameters *out) {
    const Region *body = main_body(s->module);
    for (int f = 0; f < s->module->funcs.n; f++)
        EACH_NESTED_NODE(n, &s->module->funcs.at[f]->body) {
            const Tensor *t = n->n_out ? value_constant(n->out[0]) : NULL;
            if (!t || !holds_floats(t) || !n->out[0]->name) continue;
            Candidate c = {.value = n->out[0], .tensor = t, .aliases = n->origin->aliases};
            if (is_initializer(n) && n->parent != body)
                add_parameter(s, &c, "an initializer of a branch or loop", out);
            else if (!is_initializer(n) && type_elements(&t->type) > 1)
                add_parameter(s, &c, "a Constant node, not an initializer", out);
        }
}

/* Names change when graphs are joined, but where a tensor is stored does not. */
static void **storage_slot(Chooser *s, const Tensor *t) {
    const uint64_t key[] = {(uintptr_t)t->data, (uintptr_t)t->file, (uint64_t)t->offset};
    return map_slot(s->scratch, &s->savable, key, sizeof key);
}

static Status consider(Chooser *s, const Candidate *c, Parameters *out) {
    const Type *type = &c->tensor->type;
    if (!holds_floats(c->tensor)) return STATUS_OK;
    const char *why = why_constant(s, c);
    if (s->globs[0].n && matches(s, 0, c, why != NULL))
        why = NULL;
    else if (s->globs[0].n && !why)
        why = "not named by --train";
    if (matches(s, 1, c, false)) why = "named by --freeze";
    if (!*storage_slot(s, c->tensor)) why = "in a mesh program, which is not saved";
    add_parameter(s, c, why, out);
    if (why) return STATUS_OK;
    if (dtype_size(type->dtype) < 4)
        return REFUSE(s->module->cx, FILE_LOC(s->module->path),
                      "the weight \"%s\" is %s, in which small updates are lost; export the model "
                      "in float32, or --freeze it",
                      c->value->name, dtype_name(type->dtype));
    warn_if_shared(s, c->value);
    return STATUS_OK;
}

Status choose_trainable(const Module *source, NamedTensors savable, StringVec train,
                        StringVec freeze, Parameters *out) {
    Arena *scratch = &source->cx->scratch;
    Chooser s = {.module = source,
                 .scratch = scratch,
                 .users = index_users(source),
                 .globs = {train, freeze},
                 .searches = {glob_searches(scratch, train), glob_searches(scratch, freeze)}};
    for (int i = 0; i < savable.n; i++) *storage_slot(&s, &savable.at[i].tensor) = &savable.at[i];
    Candidates all = list_initializers(scratch, source);
    for (int i = 0; i < all.n; i++) TRY(consider(&s, &all.at[i], out));
    for (int list = 0; list < 2; list++)
        for (int g = 0; g < s.globs[list].n; g++)
            if (!s.searches[list][g].matched)
                return REFUSE(source->cx, FILE_LOC(source->path), "%s %s matches no weight%s",
                              list ? "--freeze" : "--train", s.globs[list].at[g],
                              glob_search_hint(scratch, &s.searches[list][g]));
    add_untrainable(&s, out);
    for (int i = 0; i < out->n; i++)
        if (!out->at[i].why_left_out) return STATUS_OK;
    if (out->n == 0) return REFUSE(source->cx, FILE_LOC(source->path), "has no weight to train");
    return REFUSE(source->cx, FILE_LOC(source->path),
                  "has no weight left to train; \"%s\", for one, is left out (%s)", out->at[0].name,
                  out->at[0].why_left_out);
}

Status hash_untrained(const Module *source, StringVec trained, uint64_t *out) {
    Ctx *cx = source->cx;
    Candidates all = list_initializers(&cx->scratch, source);
    Map is_trained = {0};
    for (int i = 0; i < trained.n; i++)
        *map_slot_name(&cx->scratch, &is_trained, trained.at[i]) = cx;
    Progress progress = {.work = "Reading the model", .unit = NULL, .done = 0, .total = -1};
    ctx_progress(cx, progress);
    *out = 0;
    for (int i = 0; i < all.n; i++) {
        const char *name = all.at[i].value->name;
        uint64_t hash = 0;
        if (map_get_name(&is_trained, name)) continue;
        TRY(tensor_hash(cx, all.at[i].tensor, &progress, &hash));
        *out += XXH3_64bits_withSeed(name, strlen(name), hash); /* In any order. */
    }
    ctx_finish(cx, progress);
    return STATUS_OK;
}
