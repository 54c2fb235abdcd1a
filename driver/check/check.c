#include "driver/check/check.h"

#include <math.h>

#include "base/names.h"
#include "driver/check/nudged.h"
#include "driver/outputs.h"
#include "formats/sniff.h"
#include "formats/tensors/tensor_file.h"
#include "ops/quant/block_product.h"

typedef struct {
    Check *check;
    Session *checked;
    Model everything; /* The same model and split, with every value as an output. */
    Session *session; /* Of `everything`. */
    NamedTensors outputs, of_one_rank;
    bool may_be_ties; /* The model rounds to bytes, and no op has been found at fault. */
} Checking;

/* Of a program whose products round their activations: the same check with f32 ones. */
typedef struct {
    const Checking *rounded;
    Model model;
    Check check;
    Checking exact;
} Recheck;

static void judge(Arena *a, Check *c, const NamedTensor *actual, const Tensor *expected) {
    Difference d = compare_tensors(&actual->tensor, expected, c->tolerance);
    Verdict verdict = {
        .name = arena_strdup(a, actual->name), .type = actual->tensor.type, .largest = d.largest};
    if (differs(d)) {
        verdict.difference = difference_text(a, &actual->tensor, expected, d);
        verdict.rms = rms_distance(&actual->tensor, expected);
    }
    PUSH(a, &c->verdicts, verdict);
}

static Status read_expected(Arena *a, const char *path, const NamedTensors *outputs,
                            NamedTensors *out) {
    DataFile *file;
    FileKind kind;
    TRY(data_file_open(a, path, &file));
    TRY(sniff_file(file, &kind));
    if (kind == FILE_ZIP || kind == FILE_SAFETENSORS) return tensor_archive_read(a, path, out);
    Tensor tensor;
    TRY(tensor_file_read(a, path, &tensor));
    if (outputs->n != 1)
        return REFUSE(a->cx, FILE_LOC(path),
                      "holds one tensor, but there are %d outputs; give an .npz or .safetensors "
                      "file, or choose one with --output",
                      outputs->n);
    PUSH(a, out, (NamedTensor){outputs->at[0].name, tensor});
    return STATUS_OK;
}

/* By its own name, or by that of the file that `run` would write. */
static Status find_output(Arena *a, const char *path, const NamedTensors *outputs, const char *name,
                          const NamedTensor **out) {
    *out = named_tensor_find(outputs, name);
    Nearest nearest = {.typed = name};
    for (int i = 0; i < outputs->n && !*out; i++) {
        if (same_text(output_stem(a, outputs->at[i].name), name)) *out = &outputs->at[i];
        nearest_offer(&nearest, outputs->at[i].name);
    }
    if (*out) return STATUS_OK;
    return REFUSE(a->cx, FILE_LOC(path), "holds \"%s\", which is no output of the model%s", name,
                  nearest_hint(a, &nearest));
}

static Status compare_with_file(Ctx *cx, Check *c, const NamedTensors *outputs) {
    NamedTensors expected = {0};
    TRY(read_expected(&cx->arena, c->expect, outputs, &expected));
    if (expected.n == 0) return REFUSE(cx, FILE_LOC(c->expect), "holds no tensors");
    for (int i = 0; i < expected.n; i++) {
        const NamedTensor *actual;
        TRY(find_output(&cx->arena, c->expect, outputs, expected.at[i].name, &actual));
        judge(&cx->arena, c, actual, &expected.at[i].tensor);
    }
    if (expected.n < outputs->n)
        ctx_notice(cx, "%s holds only %d of the %d outputs", c->expect, expected.n, outputs->n);
    return STATUS_OK;
}

static Status compare_with_one_rank(Ctx *cx, Checking *k) {
    static const World lone = {.size = 1};
    Check *c = k->check;
    const NamedTensors *outputs = &k->outputs;
    if (c->world->size == 1)
        ctx_notice(cx, "this compares one rank with one rank; add -n N or --expect FILE");
    Model alone;
    TRY(model_on_one_rank(cx, c->model, &alone));
    Arena *work = arena_child(&cx->arena);
    Session *s = session_new(work, &lone, &alone, c->options);
    Status status = session_load(s, c->inputs);
    if (status != STATUS_OK)
        return FAIL(cx, status, NO_LOC,
                    "the model cannot be loaded on one rank for comparing, so give --expect FILE "
                    "(%.*s)",
                    (int)strcspn(cx->message, ";"), cx->message);
    NamedTensors all_expected;
    TRY(session_run(s, c->inputs, &all_expected));
    for (int i = 0; i < outputs->n; i++) {
        const NamedTensor *expected = named_tensor_find(&all_expected, outputs->at[i].name);
        if (!expected) continue;
        judge(&cx->arena, c, &outputs->at[i], &expected->tensor);
        if (!c->verdicts.at[c->verdicts.n - 1].difference) continue;
        NamedTensor kept = {.name = outputs->at[i].name};
        TRY(copy_tensor(&cx->arena, &expected->tensor, &kept.tensor));
        PUSH(&cx->arena, &k->of_one_rank, kept);
    }
    arena_reset(work);
    return STATUS_OK;
}

static bool rounds_to_int8(const Session *s) {
    const Module *m = session_compiled(s)->lowered;
    for (int f = 0; f < m->funcs.n; f++)
        EACH_NESTED_NODE(n, &m->funcs.at[f]->body)
            if (rounds_activations(n)) return true;
    return false;
}

static Status compare_outputs(Ctx *cx, void *checking) {
    Checking *k = checking;
    Check *c = k->check;
    NamedTensors outputs;
    TRY(session_run(k->checked, c->inputs, &outputs));
    for (int i = 0; i < outputs.n; i++) {
        NamedTensor kept = {.name = arena_strdup(&cx->arena, outputs.at[i].name),
                            .tensor = outputs.at[i].tensor};
        if (rounds_to_int8(k->checked)) TRY(copy_tensor(&cx->arena, &kept.tensor, &kept.tensor));
        PUSH(&cx->arena, &k->outputs, kept);
    }
    TRY(c->expect ? compare_with_file(cx, c, &k->outputs) : compare_with_one_rank(cx, k));
    for (int i = 0; i < c->verdicts.n; i++) {
        const Verdict *v = &c->verdicts.at[i];
        if (v->difference)
            return FAIL(cx, STATUS_DIFFERS, NO_LOC, "the output \"%s\" differs from %s: %s",
                        v->name, c->expect ? c->expect : "that of one rank", v->difference);
    }
    return STATUS_OK;
}

/* The request that gave the checked run, with the compiler's choices made. */
static LowerOptions same_placement(const Checking *k) {
    LowerOptions o = *k->check->model->options;
    o.split = session_compiled(k->checked)->placement.split;
    o.shares = session_compiled(k->checked)->placement.shares;
    o.microbatches = session_compiled(k->checked)->placement.microbatches;
    o.ignores_memory = true;
    return o;
}

static Status expose_every_value(Ctx *cx, void *checking) {
    Checking *k = checking;
    const Check *c = k->check;
    if (c->world->rank == 0) {
        k->everything = *c->model;
        LowerOptions o = same_placement(k);
        o.loss = NULL;
        o.outputs = o.grad = (StringVec){0};
        PUSH(&cx->arena, &o.outputs, "*");
        TRY(model_set_request(&cx->arena, &k->everything, o));
    }
    k->session = session_new(&cx->arena, c->world, &k->everything, c->options);
    return STATUS_OK;
}

static Status name_first_op(Ctx *cx, void *checking) {
    static const char *const causes[] = {
        [CAUSE_ROUNDING] = "This is rounding: a change in the last bits of the op's operands "
                           "moves its result about as much. Raise --rtol or --atol to accept it.",
        [CAUSE_INHERITED] = "This is rounding: the op is right, but magnifies small differences "
                            "in its operands. Raise --rtol or --atol to accept it.",
        [CAUSE_FAULT] = "Rounding does not explain this, so it is a sharding fault in meshc. "
                        "Please report it; another --split may avoid it.",
        [CAUSE_UNKNOWN] =
            "The cause lies inside or before this op, where values have no names of their own.",
    };
    Checking *k = checking;
    const Check *c = k->check;
    NamedTensors values;
    TRY(session_run(k->session, c->inputs, &values));
    Diagnosis d;
    TRY(diagnose(cx, c->model, c->options, c->inputs, &values, c->tolerance, &d));
    if (!d.value) return STATUS_OK;
    if (d.cause == CAUSE_FAULT) k->may_be_ties = false;
    return FAIL(cx, STATUS_DIFFERS, d.loc,
                "the first op that differs from one rank, in \"%s\": %s\n%s", d.value, d.difference,
                causes[d.cause]);
}

static Status trace_difference(Ctx *cx, Checking *k) {
    TRY(world_together(cx, k->check->world, expose_every_value, k));
    return session_lead(k->session, &(Leader){name_first_op, .user = k});
}

/* The context's message says how the outputs differ. */
static Status explain_difference(Ctx *cx, Checking *k) {
    const Check *c = k->check;
    if (c->expect) return STATUS_DIFFERS;
    char found[MESSAGE_BYTES];
    memcpy(found, cx->message, sizeof found);
    Status status = trace_difference(cx, k);
    if (status == STATUS_DIFFERS) return status;
    if (status == STATUS_OK && c->world->rank == 0 && c->model->options->grad.n)
        return FAIL(cx, STATUS_DIFFERS, NO_LOC, "%s\nThe forward pass agrees.", found);
    return FAIL(cx, STATUS_DIFFERS, NO_LOC, "%s\nNo op can be named: %s", found,
                status == STATUS_OK ? "with every value kept, and so no ops fused, the runs agree."
                                    : cx->message);
}

/* ---- Rounding to 8 bits
 *
 * A change in an activation's last bit can move it to the next of 255 steps, so two right runs
 * differ by far more than the tolerance. The same split with f32 activations must agree, though.
 * And the run must lie about as near to that one as a run on one rank does. */

static Status start_recheck(Ctx *cx, void *recheck) {
    Recheck *r = recheck;
    const Check *c = r->rounded->check;
    if (c->world->rank == 0) {
        LowerOptions o = same_placement(r->rounded);
        o.activations = "f32";
        r->model = *c->model;
        TRY(model_set_request(&cx->arena, &r->model, o));
    }
    r->check = *c;
    r->check.model = &r->model;
    r->check.verdicts = (Verdicts){0};
    r->exact = (Checking){.check = &r->check,
                          .checked = session_new(&cx->arena, c->world, &r->model, c->options)};
    return STATUS_OK;
}

static Status judge_rounding(Ctx *cx, void *recheck) {
    /* With many rows AMX rounds to bf16, whose error is a fraction of that of int8. */
    static const double MOST_OVER_ONE_RANK = 8, MOST_OF_SIZE = 0.25;
    const Recheck *r = recheck;
    const Verdicts verdicts = r->rounded->check->verdicts;
    for (int i = 0; i < verdicts.n; i++) {
        Verdict *v = &verdicts.at[i];
        if (!v->difference) continue;
        const Tensor *exact = &named_tensor_find(&r->exact.outputs, v->name)->tensor;
        const NamedTensor *alone = named_tensor_find(&r->rounded->of_one_rank, v->name);
        if (alone && isinf(rms_distance(&alone->tensor, exact))) alone = NULL;
        double error =
            rms_distance(&named_tensor_find(&r->rounded->outputs, v->name)->tensor, exact);
        double limit = alone ? MOST_OVER_ONE_RANK * rms_distance(&alone->tensor, exact)
                             : MOST_OF_SIZE * rms_distance(NULL, exact);
        if (isinf(error))
            return FAIL(cx, STATUS_DIFFERS, NO_LOC,
                        "the output \"%s\" differs: %s\nWith --activations f32 it agrees, but with "
                        "int8 it has another shape, or is not finite in the same places.",
                        v->name, v->difference);
        if (dtype_is_float(v->type.dtype) && error > limit)
            return FAIL(cx, STATUS_DIFFERS, NO_LOC,
                        "the output \"%s\" differs: %s\nWith --activations f32 it agrees, but with "
                        "int8 its root-mean-square error is %.3g, above the limit of %.3g. %s",
                        v->name, v->difference, error, limit,
                        alone ? "One rank errs far less, so it is a sharding fault in meshc. "
                                "Please report it."
                              : "These activations do not suit 8 bits.");
        v->rounding = "matches with f32 activations; rounding them to 8 bits";
    }
    return STATUS_OK;
}

/* Keeps the context's message unless ties explain the difference. */
static Status judge_ties(Ctx *cx, void *checking) {
    const Checking *k = checking;
    if (k->check->world->rank != 0) return STATUS_OK;
    char found[MESSAGE_BYTES];
    memcpy(found, cx->message, sizeof found);
    bool explained = false;
    if (k->may_be_ties && judge_by_nudged_runs(cx, k->check, &explained) == STATUS_OK && explained)
        return STATUS_OK;
    return FAIL(cx, STATUS_DIFFERS, NO_LOC, "%s", found);
}

Status check_outputs(Ctx *cx, Check *c, Session *s) {
    Checking k = {.check = c, .checked = s};
    Status status = session_lead(s, &(Leader){compare_outputs, .user = &k});
    if (status != STATUS_DIFFERS) return status;
    bool rounds = c->world->rank == 0 && rounds_to_int8(s);
    TRY(world_share(cx, c->world, &rounds, sizeof rounds));
    if (!rounds) {
        k.may_be_ties = c->world->rank == 0 && quantises_to_bytes(session_compiled(s)->lowered);
        status = explain_difference(cx, &k);
        return status == STATUS_DIFFERS ? world_together(cx, c->world, judge_ties, &k) : status;
    }
    Recheck *r = COPY_ARRAY(&cx->arena, Recheck, &(Recheck){.rounded = &k}, 1);
    TRY(world_together(cx, c->world, start_recheck, r));
    status = session_lead(r->exact.checked, &(Leader){compare_outputs, .user = &r->exact});
    if (status == STATUS_OK) return world_together(cx, c->world, judge_rounding, r);
    if (status != STATUS_DIFFERS) return status;
    status = explain_difference(cx, &r->exact);
    return FAIL(cx, status, NO_LOC, "with --activations f32 too, %s", cx->message);
}
