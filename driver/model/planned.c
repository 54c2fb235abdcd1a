#include "driver/model/planned.h"

#include <math.h>

#include "driver/inputs.h"
#include "formats/mesh_config.h"

static Strategy strategy_of(const Meshc__PlanSplit *s) {
    return (Strategy){.pipeline = s->pipeline,
                      .tensor = s->tensor,
                      .data = s->data,
                      .spatial = s->pipeline ? s->spatial : 0};
}

static Meshc__PlanSplit *split_of(Arena *a, Strategy s) {
    Meshc__PlanSplit *split = NEW(a, Meshc__PlanSplit);
    meshc__plan_split__init(split);
    split->pipeline = s.pipeline;
    split->tensor = s.tensor;
    split->data = s.data;
    split->has_spatial = s.spatial != 1 && !strategy_is_auto(s);
    split->spatial = s.spatial;
    return split;
}

static bool factor_allows(int requested, int chosen) {
    return requested == STRATEGY_REST || requested == chosen;
}

/* Whether asking for `request` could have given `chosen`, on the same number of ranks. */
static bool split_allows(Strategy request, Strategy chosen) {
    return !strategy_is_auto(chosen) && factor_allows(request.pipeline, chosen.pipeline) &&
           factor_allows(request.tensor, chosen.tensor) &&
           factor_allows(request.data, chosen.data) &&
           factor_allows(request.spatial, chosen.spatial);
}

static Status adopt_split(Ctx *cx, const Model *m, LowerOptions *o) {
    Strategy requested = o->split;
    Strategy first_request = strategy_of(m->plan.description->requested_split);
    Strategy chosen = o->split = strategy_of(m->plan.description->chosen_split);
    if (strategy_is_auto(requested) || split_allows(requested, chosen) ||
        memcmp(&requested, &first_request, sizeof requested) == 0)
        return STATUS_OK;
    return REFUSE(cx, FILE_LOC(m->plan.file->path),
                  "was compiled with the split %s, which conflicts with --split %s; leave that "
                  "out, or compile the model again",
                  strategy_text(&cx->arena, chosen), strategy_text(&cx->arena, requested));
}

static Status adopt_mesh(Ctx *cx, Model *m, LowerOptions *o) {
    const PlanDescription *d = m->plan.description;
    const MeshConfig *requested = o->config;
    MeshConfig *own = NULL;
    if (d->has_mesh) {
        m->mesh_file = arena_strndup(&cx->arena, (const char *)d->mesh.data, d->mesh.len);
        m->mesh_file_bytes = d->mesh.len;
        const char *name = arena_printf(&cx->arena, "%s (its mesh file)", m->plan.file->path);
        TRY(mesh_config_parse(cx, name, m->mesh_file, m->mesh_file_bytes, &own));
    }
    o->config = own;
    /* Whatever their files' format and comments. */
    if (!requested || (own && same_text(mesh_config_text(&cx->arena, own),
                                        mesh_config_text(&cx->arena, requested))))
        return STATUS_OK;
    return REFUSE(cx, FILE_LOC(m->plan.file->path),
                  "was compiled with %s mesh configuration, which conflicts with --mesh %s; leave "
                  "that out, or compile the model again",
                  own ? "another" : "no", requested->path);
}

Strategy planned_split_request(const Model *m) {
    const PlanDescription *d = m->plan.description;
    const Strategy asked = strategy_of(d->requested_split);
    return strategy_is_auto(asked) ? asked : strategy_of(d->chosen_split);
}

int64_t planned_dim(const Model *m, const char *name) {
    const PlanDescription *d = m->plan.description;
    for (size_t i = 0; i < d->n_dims; i++)
        if (same_text(d->dims[i]->name, name)) return d->dims[i]->size;
    return -1;
}

static bool same_names(StringVec names, char *const *others, size_t n_others) {
    bool same = (size_t)names.n == n_others;
    for (int i = 0; same && i < names.n; i++) same = same_text(names.at[i], others[i]);
    return same;
}

static bool same_option(const char *a, const char *b) { return same_text(a ? a : "", b ? b : ""); }

static bool is_as_requested(const Model *m) {
    const PlanDescription *d = m->plan.description;
    const LowerOptions *o = m->options;
    if (!d || !same_text(d->producer, MESHC_VERSION)) return false;
    if (o->n_ranks != d->ranks) return false;
    for (int i = 0; i < o->dims.n; i++)
        if (o->dims.at[i].size != planned_dim(m, o->dims.at[i].name)) return false;
    return !m->is_edited && !any_resident(o->resident) && o->gradient_use == GRADIENTS_RETURNED &&
           same_names(o->outputs, d->outputs, d->n_outputs) &&
           same_names(o->grad, d->grad, d->n_grad) && same_option(o->loss, d->loss) &&
           same_option(o->quantize, d->quantize) && same_option(o->activations, d->activations) &&
           (o->microbatches == d->requested_microbatches ||
            o->microbatches == d->chosen_microbatches) &&
           o->no_auto_fork == d->no_auto_fork && o->memory_limit == d->memory_limit;
}

bool plan_is_usable(const Model *m) {
    return is_as_requested(m) && m->plan.description->has_lowered;
}

static Placement placement_of(const PlanDescription *d) {
    return (Placement){.split = strategy_of(d->chosen_split),
                       .microbatches = d->chosen_microbatches,
                       .cuts = {d->cuts, (int)d->n_cuts},
                       .shares = {d->shares, (int)d->n_shares}};
}

const Placement *planned_placement(Arena *a, const Model *m, Shapes shapes) {
    if (!is_as_requested(m) || m->plan.description->chosen_microbatches < 1) return NULL;
    const int64_t *sizes = symbol_sizes(a, m->source, shapes);
    for (int i = 0; i < m->source->symbols.n; i++)
        if (sizes[i] != planned_dim(m, m->source->symbols.at[i])) return NULL;
    const Placement placement = placement_of(m->plan.description);
    return COPY_ARRAY(a, Placement, &placement, 1);
}

static bool is_plausible(const PlanDescription *d) {
    Strategy s = strategy_of(d->chosen_split);
    /* With given meshes the split is kept as it was asked for, and only assigns roles. */
    const int factors[] = {s.pipeline, s.tensor, s.data, s.spatial};
    bool split_fits = fabs((double)s.pipeline * s.tensor * s.data * s.spatial) <= MAX_DEVICES;
    for (int i = 0; i < COUNT_OF(factors) && !strategy_is_auto(s); i++)
        split_fits &= factors[i] > 0 || factors[i] == STRATEGY_REST;
    split_fits &= !d->n_shares || d->n_shares == (size_t)d->ranks;
    for (size_t i = 0; i < d->n_shares; i++)
        split_fits &= d->shares[i] >= 1 && d->shares[i] <= MAX_SHARE;
    bool options_fit =
        (!d->quantize || same_text(d->quantize, "q8_0") || same_text(d->quantize, "q4_0")) &&
        (!d->activations || same_text(d->activations, "int8") || same_text(d->activations, "f32"));
    return d->ranks >= 1 && d->ranks <= MAX_DEVICES && split_fits && options_fit &&
           d->requested_microbatches >= 0 && d->memory_limit >= 0;
}

Status adopt_plan(Ctx *cx, Model *m, LowerOptions *o) {
    const PlanDescription *d = m->plan.description;
    Loc loc = FILE_LOC(m->plan.file->path);
    if (!is_plausible(d) || m->source->form != FORM_SOURCE)
        return REFUSE(cx, loc, "is damaged: its description is malformed; compile it again");
    if (o->n_ranks && o->n_ranks != d->ranks)
        return REFUSE(cx, loc,
                      "was compiled for %d rank%s, but was started on %d; start it on %d, or "
                      "compile the model again with -n %d",
                      d->ranks, plural(d->ranks), o->n_ranks, d->ranks, o->n_ranks);
    o->n_ranks = d->ranks;
    o->shares = (IntVec){d->shares, (int)d->n_shares};
    TRY(adopt_split(cx, m, o));
    TRY(adopt_mesh(cx, m, o));
    if (!o->microbatches) o->microbatches = d->requested_microbatches;
    if (!o->memory_limit) o->memory_limit = d->memory_limit;
    if (!o->fork_is_stated) o->no_auto_fork = d->no_auto_fork;
    if (!o->outputs.n)
        for (size_t i = 0; i < d->n_outputs; i++) PUSH(&cx->arena, &o->outputs, d->outputs[i]);
    if (!o->grad.n)
        for (size_t i = 0; i < d->n_grad; i++) PUSH(&cx->arena, &o->grad, d->grad[i]);
    if (!o->loss) o->loss = d->loss;
    if (!o->quantize) o->quantize = d->quantize;
    if (!o->activations) o->activations = d->activations;
    return STATUS_OK;
}

Status read_planned_lowering(Ctx *cx, const Model *m, Compiled *out) {
    const PlanDescription *d = m->plan.description;
    *out = (Compiled){.placement = placement_of(d), .predicted_ms = d->predicted_ms};
    TRY(plan_read_module(cx, &m->plan, d->lowered, &out->lowered));
    if (out->lowered->form == FORM_LOWERED && out->lowered->assignment.n == d->ranks)
        return STATUS_OK;
    return REFUSE(cx, FILE_LOC(m->plan.file->path),
                  "is damaged: its program is not lowered for its ranks; compile it again");
}

static void describe_dims(Arena *a, const Module *source, const Module *lowered,
                          PlanDescription *d) {
    Shapes bound = {0};
    const ValueVec *args = &module_main(lowered)->body.args;
    for (int i = 0; i < args->n; i++)
        PUSH(a, &bound.inputs, (NamedTensor){args->at[i]->name, {.type = args->at[i]->type}});
    const int64_t *sizes = symbol_sizes(a, source, bound);
    d->dims = NEW_ARRAY(a, Meshc__PlanDim *, source->symbols.n);
    for (int i = 0; i < source->symbols.n; i++) {
        if (sizes[i] < 0) continue;
        Meshc__PlanDim *dim = d->dims[d->n_dims++] = NEW(a, Meshc__PlanDim);
        meshc__plan_dim__init(dim);
        dim->name = (char *)source->symbols.at[i];
        dim->size = sizes[i];
    }
}

Status model_save_plan(Arena *a, const Model *m, const Compiled *compiled, const char *path) {
    const LowerOptions *o = m->options;
    PlanDescription d = MESHC__PLAN_FILE__INIT;
    d.producer = MESHC_VERSION;
    d.ranks = compiled->lowered->assignment.n;
    d.requested_split = split_of(a, o->split);
    d.chosen_split = split_of(a, compiled->placement.split);
    d.has_mesh = m->mesh_file != NULL;
    d.mesh = (ProtobufCBinaryData){m->mesh_file_bytes, (uint8_t *)m->mesh_file};
    d.requested_microbatches = o->microbatches;
    d.no_auto_fork = o->no_auto_fork;
    d.memory_limit = o->memory_limit;
    d.n_outputs = (size_t)o->outputs.n;
    d.outputs = (char **)o->outputs.at;
    d.n_grad = (size_t)o->grad.n;
    d.grad = (char **)o->grad.at;
    d.loss = (char *)o->loss;
    d.quantize = (char *)o->quantize;
    d.activations = (char *)o->activations;
    d.predicted_ms = compiled->predicted_ms;
    d.n_cuts = (size_t)compiled->placement.cuts.n;
    d.cuts = compiled->placement.cuts.at;
    d.n_shares = (size_t)compiled->placement.shares.n;
    d.shares = compiled->placement.shares.at;
    describe_dims(a, m->source, compiled->lowered, &d);
    const bool depends_on_values =
        compiled->shape_inputs.n || compiled->rest || compiled->assumes_unclamped;
    const bool is_settled = !depends_on_values && !any_resident(o->resident);
    /* Zero tells planned_placement that later runs choose for themselves. */
    d.chosen_microbatches = is_settled ? compiled->placement.microbatches : 0;
    /* Only `run` has files, and a plan serves every command. */
    const bool is_reusable = is_settled && !file_tile_nodes(a, compiled->lowered).n;
    return plan_write(a, path, d, m->source, is_reusable ? compiled->lowered : NULL);
}
