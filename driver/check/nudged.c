#include "driver/check/nudged.h"

#include <math.h>

#include "driver/check/diagnose.h"
#include "ops/quant/bytes.h"

/* Thousands of last places, and at most an eighth of a step. */
static const double NUDGE = 0x1p-11;
static const double MOST_OVER_NUDGED = 2, MOST_OVER_LARGEST = 4;

bool quantises_to_bytes(const Module *lowered) {
    for (int f = 0; f < lowered->funcs.n; f++)
        EACH_NESTED_NODE(n, &lowered->funcs.at[f]->body) {
            const Attr *steps = node_is(n, &op_elementwise) ? node_attr(n, "steps") : NULL;
            for (int i = 0; steps && i < steps->n; i++)
                if (strstr(steps->strings[i], op_to_bytes.name)) return true;
            if (node_is(n, &op_to_bytes) || (is_integer_product(n) && has_bytes(n->out[0])))
                return true;
        }
    return false;
}

/* The outputs that differ, by verdict. */
static Status run_nudged(Ctx *cx, const Check *c, double nudge, Tensor *out) {
    static const World lone = {.size = 1};
    Model alone;
    TRY(model_on_one_rank(cx, c->model, &alone));
    LowerOptions o = *alone.options;
    o.nudge = nudge;
    TRY(model_set_request(&cx->arena, &alone, o));
    Arena *work = arena_child(&cx->arena);
    NamedTensors outputs;
    TRY(session_run(session_new(work, &lone, &alone, c->options), c->inputs, &outputs));
    for (int i = 0; i < c->verdicts.n; i++) {
        const NamedTensor *found = named_tensor_find(&outputs, c->verdicts.at[i].name);
        if (found && c->verdicts.at[i].difference)
            TRY(copy_tensor(&cx->arena, &found->tensor, &out[i]));
    }
    arena_reset(work);
    return STATUS_OK;
}

Status judge_by_nudged_runs(Ctx *cx, Check *c, bool *all) {
    Tensor *up = NEW_ARRAY(&cx->arena, Tensor, c->verdicts.n);
    Tensor *down = NEW_ARRAY(&cx->arena, Tensor, c->verdicts.n);
    TRY(run_nudged(cx, c, -NUDGE, up));
    TRY(run_nudged(cx, c, NUDGE, down));
    *all = true;
    for (int i = 0; i < c->verdicts.n; i++) {
        const Verdict *v = &c->verdicts.at[i];
        if (!v->difference) continue;
        /* Runs that differ in a shape or a NaN give no measure. */
        const double spread = up[i].data && down[i].data ? rms_distance(&up[i], &down[i]) : 0;
        /* The mean would hide a few elements that are far off. */
        *all &= spread > 0 && isfinite(spread) && v->rms <= MOST_OVER_NUDGED * spread &&
                v->largest <=
                    MOST_OVER_LARGEST * compare_tensors(&up[i], &down[i], c->tolerance).largest;
    }
    for (int i = 0; *all && i < c->verdicts.n; i++)
        if (c->verdicts.at[i].difference)
            c->verdicts.at[i].rounding = "matches but for ties; the model's rounding to 8 bits";
    return STATUS_OK;
}
