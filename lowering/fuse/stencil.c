#include "lowering/fuse/stencil.h"

#include <math.h>

#include "lowering/graph.h"
#include "ops/math/elementwise.h"

enum { MAX_STEPS = 256, MAX_DEPTH = 64 };

/* A field, a tap or a step, by its number among those. */
typedef struct {
    enum { TERM_FIELD, TERM_TAP, TERM_STEP } kind;
    int number;
} TermRef;

typedef struct {
    const char *function;
    int n_args;
    TermRef args[MAX_ARITY];
} StepRef;

/* Index i of a value shows the grid's index i + offset if that is among `shown`, else the fill. */
typedef struct {
    int64_t offsets[MAX_RANK];
    Range shown[MAX_RANK];
} Shift;

typedef struct {
    Builder before; /* The loop. */
    Arena *arena;
    const Value *grid;
    const bool *varies;
    FoundStencil *found;
    VEC(int64_t) offsets;
    VEC(StepRef) steps;
    Map known, weights; /* A value to its TermRef; a convolution and a tap to the weight. */
    Map raised;         /* A field of fewer axes to its with_grid_rank. */
    bool has_fill, failed;

    bool is_lean;                  /* Taps with a weight of zero are left out. */
    bool drops_taps, has_centre;   /* Some were; the tap at no offset is read. */
    bool has_more_than_arithmetic; /* Which might turn an infinity into a number. */
} Finder;

static TermRef fail(Finder *f) {
    f->failed = true;
    return (TermRef){0};
}

static bool fills_with(Finder *f, double fill) {
    double *own = &f->found->sweeps.fill;
    if (!f->has_fill) *own = fill;
    f->has_fill = true;
    return *own == fill && signbit(*own) == signbit(fill);
}

static bool is_border(Finder *f, Value *v) {
    while (node_is(v->def, &op_expand)) v = v->def->in[0];
    const Tensor *t = value_constant(v);
    bool uniform = t && t->data;
    for (int64_t i = 0; uniform && i < type_elements(&t->type); i++)
        uniform = fills_with(f, tensor_double(t, i));
    return uniform;
}

/* The operand of a slice or a padding that comes from the grid; NULL if `n` is neither. */
static Value *shifted_operand(Finder *f, const Node *n, int64_t *starts) {
    if (node_is(n, &op_slice)) {
        for (int i = 0; i < n->out[0]->type.rank; i++) {
            if (node_ints(n, "steps").at[i] != 1) return NULL;
            starts[i] = node_ints(n, "starts").at[i];
        }
        return n->in[0];
    }
    Value *inside = NULL;
    const int64_t axis = node_is(n, &op_Concat) ? node_int(n, "axis", 0) : -1;
    for (int i = 0; axis >= 0 && i < n->n_in; i++) {
        if (!inside && f->varies[n->in[i]->id])
            inside = n->in[i];
        else if (!is_border(f, n->in[i]))
            return NULL;
        if (!inside) starts[axis] -= n->in[i]->type.dims[axis];
    }
    return inside;
}

static bool find_shift(Finder *f, const Value *v, int depth, Shift *s) {
    int64_t starts[MAX_RANK] = {0};
    if (v == f->grid) {
        *s = (Shift){0};
        for (int i = 0; i < v->type.rank; i++) s->shown[i].end = v->type.dims[i];
        return true;
    }
    const Value *operand = depth < MAX_DEPTH ? shifted_operand(f, v->def, starts) : NULL;
    if (!operand || !find_shift(f, operand, depth + 1, s)) return false;
    for (int i = 0; i < v->type.rank; i++) {
        s->offsets[i] += starts[i];
        s->shown[i] =
            range_overlap(s->shown[i], (Range){s->offsets[i], s->offsets[i] + v->type.dims[i]});
    }
    return true;
}

static bool is_centre(const Finder *f, const Shift *s) {
    for (int i = 0; i < f->grid->type.rank; i++)
        if (s->offsets[i]) return false;
    return true;
}

static TermRef add_tap(Finder *f, const Shift *s) {
    const Type *grid = &f->grid->type;
    for (int i = 0; i < grid->rank; i++) {
        Range read = {s->offsets[i], s->offsets[i] + grid->dims[i]};
        if (s->offsets[i] < -MAX_SWEEP_REACH || s->offsets[i] > MAX_SWEEP_REACH ||
            !range_contains(s->shown[i], range_overlap(read, (Range){0, grid->dims[i]})))
            return fail(f);
    }
    f->has_centre |= is_centre(f, s);
    int tap = 0;
    for (; tap * grid->rank < f->offsets.n; tap++)
        if (!memcmp(&f->offsets.at[(ptrdiff_t)tap * grid->rank], s->offsets,
                    (size_t)grid->rank * sizeof(int64_t)))
            return (TermRef){TERM_TAP, tap};
    for (int i = 0; i < grid->rank; i++) PUSH(f->arena, &f->offsets, s->offsets[i]);
    return (TermRef){TERM_TAP, tap};
}

/* With axes of size 1 in front, up to the grid's rank. */
static Value *with_grid_rank(Finder *f, Value *v) {
    const int added = f->grid->type.rank - v->type.rank;
    if (added <= 0 || type_elements(&v->type) == 1) return v;
    void **slot = map_slot(f->arena, &f->raised, &v->id, sizeof v->id);
    if (*slot) return *slot;
    Type type = {.dtype = v->type.dtype, .rank = f->grid->type.rank};
    for (int i = 0; i < type.rank; i++) type.dims[i] = i < added ? 1 : v->type.dims[i - added];
    if (!v->layout) return *slot = build_reshape(&f->before, v, (Ints){type.dims, type.rank});
    Layout layout = *v->layout;
    layout.stated_rank = 0;
    for (int i = 0; i < MAX_MESH_DIMS; i++)
        if (split_has_axis(layout.splits[i])) layout.splits[i].axis += added;
    Node *loop = f->grid->region->owner;
    const Site site = {
        .region = loop->parent, .before = loop, .origin = loop->origin, .fork = loop->fork};
    Module *m = f->before.module;
    return *slot =
               add_value(m, site, &op_reshape, VALUES(v), NO_ATTRS, &type, layout_keep(m, layout));
}

static TermRef add_field(Finder *f, Value *v) {
    ValueVec *fields = &f->found->fields;
    v = with_grid_rank(f, v);
    if (!is_sweep_field(&v->type, &f->grid->type)) return fail(f);
    int field = 0;
    while (field < fields->n && fields->at[field] != v) field++;
    if (field == fields->n) PUSH(f->arena, fields, v);
    return (TermRef){TERM_FIELD, field};
}

static TermRef add_step(Finder *f, StepRef step) {
    PUSH(f->arena, &f->steps, step);
    return f->steps.n > MAX_STEPS ? fail(f) : (TermRef){TERM_STEP, f->steps.n - 1};
}

static TermRef add_pair(Finder *f, const char *function, TermRef x, TermRef y) {
    return add_step(f, (StepRef){.function = function, .n_args = 2, .args = {x, y}});
}

static Value *weight_of(Finder *f, const Node *conv, int64_t tap) {
    const int64_t key[] = {conv->id, tap};
    void **slot = map_slot(f->arena, &f->weights, key, sizeof key);
    if (!*slot)
        *slot = build_select(&f->before, build_reshape(&f->before, conv->in[1], INTS(-1)), 0, tap);
    return *slot;
}

static bool is_zero(Value *weight) {
    const Tensor *t = value_constant(weight);
    return t && t->data && tensor_double(t, 0) == 0;
}

static Shift shift_of_tap(const Node *conv, Shift s, int64_t tap) {
    const Type *w = &conv->in[1]->type;
    const Ints dilations = node_ints(conv, "dilations"), pads = node_ints(conv, "pads");
    for (int i = w->rank - 3; i >= 0; tap /= w->dims[2 + i--])
        s.offsets[2 + i] +=
            tap % w->dims[2 + i] * (dilations.n ? dilations.at[i] : 1) - (pads.n ? pads.at[i] : 0);
    return s;
}

static TermRef add_convolution(Finder *f, const Node *n) {
    const Type *w = &n->in[1]->type;
    const Ints strides = node_ints(n, "strides"), pads = node_ints(n, "pads");
    Shift image;
    bool suits = value_constant(n->in[1]) && w->dtype == f->grid->type.dtype && w->dims[0] == 1 &&
                 w->dims[1] == 1 && type_elements(w) <= MAX_SWEEP_INPUTS / 2 &&
                 find_shift(f, n->in[0], 0, &image);
    for (int i = 0; i < strides.n; i++) suits &= strides.at[i] == 1;
    for (int i = 0; i < pads.n; i++) suits &= pads.at[i] == 0 || fills_with(f, 0);
    if (!suits) return fail(f);
    f->found->may_fuse = true;
    TermRef sum = {0};
    for (int64_t tap = 0; tap < type_elements(w); tap++) {
        const Shift s = shift_of_tap(n, image, tap);
        Value *weight = weight_of(f, n, tap);
        if (f->is_lean && is_zero(weight) && !is_centre(f, &s)) {
            f->drops_taps = true;
            continue;
        }
        const TermRef element = add_tap(f, &s);
        const TermRef product = add_pair(f, "Mul", element, add_field(f, weight));
        sum = sum.kind == TERM_STEP ? add_pair(f, "Add", sum, product) : product;
    }
    f->has_more_than_arithmetic |= sum.kind != TERM_STEP;
    return sum;
}

static TermRef term_of(Finder *f, Value *v, int depth);

static TermRef add_elementwise(Finder *f, const Node *n, int depth) {
    StepRef step = {.function = elementwise_function(n), .n_args = n->n_in};
    f->has_more_than_arithmetic |= !NODE_IS_ANY(n, &op_Add, &op_Sub, &op_Mul);
    for (int i = 0; i < n->n_in; i++) step.args[i] = term_of(f, n->in[i], depth + 1);
    return add_step(f, step);
}

static TermRef new_term(Finder *f, Value *v, int depth) {
    if (dtype_is_int(v->type.dtype)) return fail(f);
    if (!f->varies[v->id]) return add_field(f, v);
    if (!same_shape(&v->type, &f->grid->type)) return fail(f);
    if (node_is(v->def, &op_conv)) return add_convolution(f, v->def);
    if (v->def && elementwise_function(v->def)) return add_elementwise(f, v->def, depth);
    Shift s;
    return find_shift(f, v, 0, &s) ? add_tap(f, &s) : fail(f);
}

static TermRef term_of(Finder *f, Value *v, int depth) {
    if (f->failed || depth > MAX_DEPTH) return fail(f);
    const TermRef *known = *map_slot(f->arena, &f->known, &v->id, sizeof v->id);
    if (known) return *known;
    const TermRef term = new_term(f, v, depth);
    *map_slot(f->arena, &f->known, &v->id, sizeof v->id) = COPY_ARRAY(f->arena, TermRef, &term, 1);
    return term;
}

static void write_out(const Finder *f) {
    FoundStencil *found = f->found;
    Sweeps *s = &found->sweeps;
    s->n_taps = f->offsets.n / s->grid.rank;
    s->offsets = f->offsets.at;
    s->n_fields = found->fields.n;
    Type *types = NEW_ARRAY(f->arena, Type, s->n_fields);
    for (int i = 0; i < s->n_fields; i++) types[i] = found->fields.at[i]->type;
    s->fields = types;
    const int firsts[] = {0, s->n_fields, s->n_fields + s->n_taps};
    for (int i = 0; i < f->steps.n; i++) {
        const StepRef *step = &f->steps.at[i];
        Text text = {.arena = f->before.module->arena};
        text_put(&text, step->function);
        for (int k = 0; k < step->n_args; k++)
            text_printf(&text, " %d", firsts[step->args[k].kind] + step->args[k].number);
        PUSH(f->arena, &found->steps, text_string(&text));
    }
}

bool find_stencil(Module *m, Value *grid, const bool *varies, FoundStencil *out) {
    Value *next = *yield_slot(grid->region, grid->index);
    *out = (FoundStencil){.sweeps.grid = grid->type};
    Finder f = {.before = builder_before(m, grid->region->owner),
                .arena = &m->cx->scratch,
                .grid = grid,
                .varies = varies,
                .found = out,
                .is_lean = true};
    f.before.mesh = NULL;
    term_of(&f, next, 0);
    if (f.drops_taps && f.has_centre && !f.has_more_than_arithmetic) out->n_lean = f.steps.n;
    f.steps.n = out->n_lean;
    f.known = (Map){0};
    f.is_lean = false;
    if (term_of(&f, next, 0).kind != TERM_STEP || f.failed) return false;
    write_out(&f);
    return out->sweeps.n_taps + out->sweeps.n_fields <= MAX_SWEEP_INPUTS;
}
