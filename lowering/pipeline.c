#include "lowering/pipeline.h"

#include "base/clock.h"
#include "base/names.h"
#include "ir/verify.h"
#include "lowering/passes.h"

/* clang-format off */
const Pass pipeline[] = {
    {"flatten",             pass_flatten,             FORM_SOURCE,    FORM_FLAT,      "inline calls; turn clusters and forks into marks on ops"},
    {"select-outputs",      pass_select_outputs,      FORM_FLAT,      FORM_FLAT,      "return the values that --output names"},
    {"apply-rules",         pass_apply_rules,         FORM_FLAT,      FORM_FLAT,      "apply the mesh configuration's place and shard rules"},
    {"select-gradients",    pass_select_gradients,    FORM_FLAT,      FORM_FLAT,      "find the loss, and the inputs and weights that --grad names",
     .begins = STAGE_TYPING},
    {"pair",                pass_pair,                FORM_FLAT,      FORM_SORTED,    "pair sends with recvs into transfers; sort; refuse cycles"},
    {"bind-shapes",         pass_bind_shapes,         FORM_SORTED,    FORM_TYPED,     "bind dimensions, rewrite into core ops, fold shape arithmetic"},
    {"analyse-communication", pass_analyse_communication, FORM_TYPED, FORM_TYPED,     "find which manual regions communicate, or have their own barrier"},
    {"unroll",              pass_unroll,              FORM_TYPED,     FORM_TYPED,     "write out the counted loops that gradients or sliced panels need"},
    {"dce",                 pass_dce,                 FORM_TYPED,     FORM_TYPED,     "remove ops whose results are not used"},
    {"recognise",           pass_recognise,           FORM_TYPED,     FORM_TYPED,     "find attention, normalisations, GELU and SiLU among plain ops",
     .begins = STAGE_RECOGNITION},
    {"dce",                 pass_dce,                 FORM_TYPED,     FORM_TYPED,     "remove ops whose results are not used"},
    {"wanted-rows",         pass_wanted_rows,         FORM_TYPED,     FORM_TYPED,     "run the end of a step program on the wanted tokens alone",
     .then = {pass_dce}},
    {"nudge-rounding",      pass_nudge_rounding,      FORM_TYPED,     FORM_TYPED,     "for `meshc check`: make values near a tie between two bytes round one way"},
    {"narrow-weights",      pass_narrow_weights,      FORM_TYPED,     FORM_TYPED,     "let products and lookups read 16-bit and quantised weights as they are stored",
     .then = {pass_dce}},
    {"make-meshes",         pass_make_meshes,         FORM_TYPED,     FORM_TYPED,     "make the meshes of --split, and give every rank a device",
     .begins = STAGE_DISTRIBUTION},
    {"place",               pass_place,               FORM_TYPED,     FORM_PLACED,    "cut the graph into stages, and give every op a mesh",
     .then = {pass_dce}},
    {"propagate",           pass_propagate,           FORM_PLACED,    FORM_SHARDED,   "give every value a layout"},
    {"microbatch",          pass_microbatch,          FORM_SHARDED,   FORM_SHARDED,   "repeat the graph for each group of independent rows",
     .then = {pass_dce}},
    {"autodiff",            pass_autodiff,            FORM_SHARDED,   FORM_SHARDED,   "add pullback closures, and apply them to get the gradients"},
    {"specialise-closures", pass_specialise_closures, FORM_SHARDED,   FORM_SHARDED,   "make pullbacks take captured values in place of closures"},
    {"inline-closures",     pass_inline_closures,     FORM_SHARDED,   FORM_SHARDED,   "inline pullbacks, and lay out and order their ops",
     .then = {pass_dce, pass_order_microbatches, pass_propagate}},
    {"fuse-sweeps",         pass_fuse_sweeps,         FORM_SHARDED,   FORM_SHARDED,   "let several trips of a stencil's loop share a pass and an exchange",
     .then = {pass_dce}},
    {"pin-pages",           pass_pin_pages,           FORM_SHARDED,   FORM_SHARDED,   "write an encoder's keys and values where the decoder reads them"},
    {"make-resident",       pass_make_resident,       FORM_SHARDED,   FORM_SHARDED,   "keep carried and tiled inputs and outputs on their ranks"},
    {"exchange-lookups",    pass_exchange_lookups,    FORM_SHARDED,   FORM_SHARDED,   "choose what moves for a lookup along a split axis"},
    {"distribute",          pass_distribute,          FORM_SHARDED,   FORM_SHARDED,   "turn ops along split axes into local ops and small exchanges"},
    {"partition",           pass_partition,           FORM_SHARDED,   FORM_LOCAL,     "insert transfers and reductions; clone constants where they are used",
     .then = {pass_dce}},
    {"tile-files",          pass_tile_files,          FORM_LOCAL,     FORM_LOCAL,     "let the ranks read and write their own tiles of large inputs and outputs"},
    {"narrow-weights",      pass_narrow_weights,      FORM_LOCAL,     FORM_LOCAL,     "let products and lookups read 16-bit weights as they are stored",
     .then = {pass_dce}},
    {"tie-tables",          pass_tie_tables,          FORM_LOCAL,     FORM_LOCAL,     "look rows up in the packed form of a table that a product also uses"},
    {"fuse-epilogues",      pass_fuse_epilogues,      FORM_LOCAL,     FORM_LOCAL,     "give matrix products the bias, residual and activation that follow"},
    {"fuse-elementwise",    pass_fuse_elementwise,    FORM_LOCAL,     FORM_LOCAL,     "join connected elementwise ops into one"},
    {"fork",                pass_fork,                FORM_LOCAL,     FORM_LOCAL,     "fork independent branches of ops too small to split"},
    {"decompose-control",   pass_decompose_control,   FORM_LOCAL,     FORM_DECIDED,   "send each condition to the meshes that follow it"},
    {"dce",                 pass_dce,                 FORM_DECIDED,   FORM_DECIDED,   "remove ops whose results are not used"},
    {"relay",               pass_relay,               FORM_DECIDED,   FORM_DECIDED,   "hand tiles that many devices need down a tree of them"},
    {"schedule",            pass_schedule,            FORM_DECIDED,   FORM_SCHEDULED, "choose the one order that all ranks follow",
     .begins = STAGE_SCHEDULING},
    {"split-transfers",     pass_split_transfers,     FORM_SCHEDULED, FORM_SPLIT,     "turn transfers into early receives, sends and late waits"},
    {"merge-clusters",      pass_merge_clusters,      FORM_SPLIT,     FORM_MERGED,    "gather each mesh's ops into one cluster"},
    {"lower-to-mpi",        pass_lower_to_mpi,        FORM_MERGED,    FORM_MPI,       "turn the ends of transfers into tagged MPI calls"},
    {"propagate-device-id", pass_propagate_device_id, FORM_MPI,       FORM_DEVICE,    "hand the device id to every cluster and MPI call"},
    {"logical-to-physical", pass_logical_to_physical, FORM_DEVICE,    FORM_PHYSICAL,  "hand the table of ranks to every MPI call"},
    {"outline",             pass_outline,             FORM_PHYSICAL,  FORM_LOWERED,   "turn each cluster into a function of the device id"},
};
/* clang-format on */

const int pipeline_length = COUNT_OF(pipeline);

Lowering lowering_start(Ctx *cx, Module *module, const LowerOptions *options, Shapes shapes) {
    return (Lowering){.cx = cx,
                      .module = module,
                      .options = options,
                      .shapes = shapes,
                      .placement = {options->split, options->microbatches}};
}

Lowering lowering_copy(Arena *a, const Lowering *l) {
    Lowering copy = *l;
    copy.module = module_clone(a, l->module);
    return copy;
}

static void renumber_region(Module *m, const Region *r) {
    for (int i = 0; i < r->args.n; i++) r->args.at[i]->id = m->n_values++;
    EACH_NODE(n, r) {
        n->id = m->n_nodes++;
        for (int i = 0; i < n->n_out; i++) n->out[i]->id = m->n_values++;
        for (int i = 0; i < n->n_regions; i++) renumber_region(m, n->regions[i]);
    }
}

static void renumber(Module *m) {
    m->n_values = m->n_nodes = 0;
    for (int f = 0; f < m->funcs.n; f++) renumber_region(m, &m->funcs.at[f]->body);
}

static Status run_row(Ctx *cx, void *lowering) {
    Lowering *l = lowering;
    const Pass *pass = &pipeline[l->next_pass++];
    double start = clock_ms();
    /* Typing has dropped most of what it made, and the passes keep tables by id. */
    if (pass->begins == STAGE_RECOGNITION || pass->begins == STAGE_DISTRIBUTION)
        renumber(l->module);
    l->unchanged = false;
    TRY(pass->run(l));
    Status (*last)(Lowering *) = l->unchanged ? NULL : pass->run;
    for (int i = 0; last && i < COUNT_OF(pass->then) && pass->then[i]; i++) {
        last = pass->then[i];
        TRY(last(l));
    }
    if (last && last != pass_dce) module_resolve(l->module);
    if (l->module->form < pass->leaves) l->module->form = pass->leaves;
    double milliseconds = clock_ms() - start;
    if (l->verify_each || pass->leaves == FORM_LOWERED) TRY(verify_module(l->module));
    arena_reset(&cx->scratch);
    if (l->after_pass) l->after_pass(l->user, pass->name, l->module, milliseconds);
    return STATUS_OK;
}

/* Runs the rows before `end` that are still to run, until the module has the form `goal`. */
static Status run_rows(Lowering *l, int end, Form goal) {
    while (l->next_pass < end && l->module->form < goal) {
        if (pipeline[l->next_pass].needs < l->module->form)
            l->next_pass++;
        else
            TRY(ctx_guard(l->cx, run_row, l));
    }
    return STATUS_OK;
}

Status lower_to(Lowering *l, Form goal) { return run_rows(l, pipeline_length, goal); }

Status lower_until(Lowering *l, Stage stage) {
    int row = 0;
    while (pipeline[row].begins != stage) row++;
    return run_rows(l, row, FORM_LOWERED);
}

static Status check_name(Ctx *cx, const char *name) {
    Nearest nearest = {.typed = name};
    for (int row = 0; row < pipeline_length; row++) {
        if (same_text(pipeline[row].name, name)) return STATUS_OK;
        nearest_offer(&nearest, pipeline[row].name);
    }
    return FAIL(cx, STATUS_USAGE, NO_LOC, "there is no pass \"%s\"%s", name,
                nearest_hint(&cx->scratch, &nearest));
}

Status lower_pass(Lowering *l, const char *name) {
    TRY(check_name(l->cx, name));
    int row = l->next_pass;
    for (; row < pipeline_length; row++)
        if (same_text(pipeline[row].name, name) && pipeline[row].needs >= l->module->form) break;
    if (row == pipeline_length)
        return FAIL(l->cx, STATUS_USAGE, NO_LOC,
                    "the program is past the pass \"%s\"; passes run in the order that "
                    "`meshc opt --help` lists",
                    name);
    return run_rows(l, row + 1, FORM_LOWERED);
}
