#include "driver/check/check.h"

#include <stdio.h>

#include "cli/output/report.h"
#include "cli/start.h"

static void print_verdicts(Arena *a, const Check *c, const Compiled *compiled) {
    printf("%s, against %s:\n", distribution_text(a, compiled),
           c->expect ? printable(a, c->expect) : "one rank");
    for (int i = 0; i < c->verdicts.n; i++) {
        const Verdict *v = &c->verdicts.at[i];
        printf("  %s: %s ", printable(a, v->name), type_text(a, &v->type));
        if (v->rounding)
            printf("%s makes it differ by up to %.3g\n", v->rounding, v->largest);
        else if (v->difference)
            printf("differs: %s\n", v->difference);
        else
            printf("matches; largest difference %.3g\n", v->largest);
    }
    fflush(stdout);
}

static Status run_and_compare(Ctx *cx, Rank *r) {
    Check c = {.world = &r->world,
               .options = &r->options,
               .model = &r->model,
               .inputs = &r->inputs,
               .expect = r->args->expect,
               .tolerance = r->args->tolerance};
    Status status = check_outputs(cx, &c, r->session);
    if (r->world.rank == 0 && (status == STATUS_OK || status == STATUS_DIFFERS))
        print_verdicts(&cx->arena, &c, session_compiled(r->session));
    return status;
}

static Status run(Ctx *cx, const Args *args) {
    return start_job(cx, args, (JobSteps){.on_every_rank = run_and_compare, .loads = true});
}

DEFINE_COMMAND(check, .operand = "MODEL",
               .summary = "Compare a distributed run with one rank, and name what differs",
               .options = JOB_OPTIONS "--expect --rtol --atol ");
