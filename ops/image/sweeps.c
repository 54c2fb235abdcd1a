/* The core op sweeps(grid, fields...) {count, offsets, fill, steps, lean, may_fuse}, which
 * `fuse-sweeps` makes: `count` sweeps of a stencil, as kernels/image/sweeps.h describes them.
 *
 * The numbers in `steps` (ops/math/elementwise.h) count the fields, then the taps, then the steps.
 * `lean` is how many of the first steps make up the kernel's lean term. */
#include "kernels/image/sweeps.h"

#include "ops/factors.h"
#include "ops/math/elementwise.h"
#include "ops/registry.h"

static Sweeps sweeps_of(const Node *n) {
    const Type *grid = &n->in[0]->type;
    const Ints offsets = node_ints(n, "offsets");
    return (Sweeps){.grid = *grid,
                    .count = node_int(n, "count", 0),
                    .n_taps = offsets.n / grid->rank,
                    .offsets = offsets.at,
                    .fill = node_float(n, "fill", 0),
                    .n_fields = n->n_in - 1};
}

/* Of the first `n_steps` steps; -1 if one is ill-formed. */
static int add_steps(const Node *n, Formula *f, int n_steps) {
    Attr steps = *node_attr(n, "steps");
    steps.n = n_steps;
    int term = formula_apply_steps(f, &steps);
    for (int i = 0; i < f->terms.n; i++)
        if (dtype_is_int(f->terms.at[i].dtype)) return -1;
    return term >= 0 && f->terms.at[term].dtype == n->in[0]->type.dtype ? term : -1;
}

static bool read_formula(const Node *n, Formula *f, int *result, int *lean) {
    const int64_t n_steps = node_attr(n, "steps")->n, n_lean = node_int(n, "lean", 0);
    if (n_lean < 0 || n_lean > n_steps) return false;
    f->may_fuse = node_int(n, "may_fuse", 0);
    for (int i = 1; i < n->n_in; i++) formula_input(f, n->in[i]->type.dtype);
    for (int i = sweeps_of(n).n_taps; i > 0; i--) formula_input(f, n->in[0]->type.dtype);
    *lean = add_steps(n, f, (int)n_lean);
    *result = add_steps(n, f, (int)n_steps);
    return *result >= 0 && (*lean >= 0 || n_lean == 0);
}

static Status infer(Ctx *cx, const Node *n, Type *out) {
    TRY(check_dtype(cx, n, 0, DTYPE_BIT(DTYPE_F32) | DTYPE_BIT(DTYPE_F64)));
    TRY(check_rank(cx, n, 0, 1, MAX_RANK));
    *out = n->in[0]->type;
    const Sweeps s = sweeps_of(n);
    const Ints offsets = node_ints(n, "offsets");
    bool sound = s.count > 0 && s.count <= MAX_SWEEPS && offsets.n == s.n_taps * out->rank &&
                 s.n_taps + s.n_fields <= MAX_SWEEP_INPUTS;
    for (int i = 0; sound && i < offsets.n; i++)
        sound = offsets.at[i] >= -MAX_SWEEP_REACH && offsets.at[i] <= MAX_SWEEP_REACH;
    for (int i = 1; sound && i < n->n_in; i++) sound = is_sweep_field(&n->in[i]->type, out);
    int result = 0, lean = 0;
    if (!sound || !read_formula(n, &(Formula){.arena = &cx->scratch}, &result, &lean))
        return REFUSE_NODE(cx, n, "its count, offsets, fields and steps do not fit together");
    return STATUS_OK;
}

static bool window(const Node *n, int input, int axis, AxisWindow *out) {
    const Sweeps s = sweeps_of(n);
    const Type *type = &n->in[input]->type;
    if (type->rank != s.grid.rank || type->dims[axis] != s.grid.dims[axis]) return false;
    const Reach reach = sweeps_reach(&s, axis);
    out->offset = -s.count * reach.before;
    out->size = s.count * (reach.before + reach.after) + 1;
    return true;
}

static Patch patch_of(const Operand *operand) {
    Patch patch = {.view = operand->view};
    memcpy(patch.origin, operand->origin, sizeof patch.origin);
    return patch;
}

static Status prepare(Call *c) {
    const Node *n = c->node;
    if (c->destination) call_alias(c, 0, c->destination, &c->destination->view);
    Sweeps s = sweeps_of(n);
    Type *types = NEW_ARRAY(c->arena, Type, n->n_in);
    Patch *patches = NEW_ARRAY(c->arena, Patch, n->n_in + 1);
    for (int i = 0; i < n->n_in; i++) {
        types[i] = n->in[i]->type;
        patches[i] = patch_of(c->in[i]);
        for (int axis = 0; axis < types[i].rank; axis++)
            if (types[i].dims[axis] == 1) patches[i].view.strides[axis] = 0;
    }
    patches[n->n_in] = patch_of(c->destination ? c->destination : c->out[0]);
    s.fields = types + 1;
    Formula f = {.arena = c->arena};
    int result = 0, lean = 0;
    read_formula(n, &f, &result, &lean);
    call_job(c, sweeps_job(&s, &f, result, lean, patches), (Operands){c->in, n->n_in},
             OPERANDS(c->out[0]));
    return STATUS_OK;
}

DEFINE_OP(sweeps, .min_in = 1, .max_in = VARIADIC,
          .attrs = "count:i! offsets:I! fill:f steps:S! lean:i may_fuse:i", .flags = OP_LOWERED,
          .infer = infer, .window = window, .prepare = prepare, .strided = ALL_STRIDED);
