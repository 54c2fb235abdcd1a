#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "cli/output/report.h"
#include "cli/start.h"

static const double DEFAULT_RATE = 1e-3;

static void print_names(Arena *a, const Parameter *p) {
    printf("  %s", printable(a, p->name));
    for (int i = 0; i < p->aliases.n; i++)
        printf("%s%s", i ? ", " : " (", printable(a, p->aliases.at[i]));
    if (p->aliases.n) putchar(')');
}

static void print_weights(Arena *a, const Compiled *compiled, Parameters all) {
    int64_t elements = 0;
    int count = 0;
    EACH_ITEM(const Parameter, p, &all) {
        if (p->why_left_out) continue;
        print_names(a, p);
        printf(": %s\n", type_text(a, &p->tensor.type));
        elements += type_elements(&p->tensor.type);
        count++;
    }
    printf("training %d weight%s of %" PRId64 " elements on %s\n", count, count == 1 ? "" : "s",
           elements, distribution_text(a, compiled));
    if (count < all.n)
        printf("leaving out %d; one that only looks constant is trained if --train names it "
               "exactly:\n",
               all.n - count);
    EACH_ITEM(const Parameter, p, &all) {
        if (!p->why_left_out) continue;
        print_names(a, p);
        printf(", %s: %s\n", type_text(a, &p->tensor.type), p->why_left_out);
    }
    fflush(stdout);
}

static double mean_of(double sum, const Score *score) { return sum / fmax(score->terms, 1); }

static void print_progress(const TrainOptions *o, const TrainingReport *p) {
    printf("epoch %" PRId64 "/%d  step %" PRId64 "/%" PRId64 "  loss %.6g  %.4g ms/step", p->epoch,
           o->epochs, p->step, p->steps, mean_of(p->score.loss, &p->score), p->step_ms);
    if (p->eval) printf("  eval loss %.6g", mean_of(p->eval->loss, p->eval));
    if (p->eval && o->objective.kind == LOSS_CROSS_ENTROPY)
        printf("  accuracy %.4f", mean_of(p->eval->right, p->eval));
    putchar('\n');
    fflush(stdout);
}

static Status adapt(Ctx *cx, Rank *r) {
    (void)cx;
    return trainer_adapt(r->user, &r->model, &r->inputs);
}

static Status train(Ctx *cx, Rank *r) {
    (void)cx;
    return trainer_run(r->user, &r->world, r->session, &r->options, r->share.memory_limit);
}

static Status read_options(Ctx *cx, const Args *args, TrainOptions *o) {
    *o = args->training;
    if (!o->data) return USAGE(cx, "missing --data FILE, the examples to train on");
    if (!args->plan) return USAGE(cx, "missing -o FILE, the ONNX model to write");
    if (args->resume && !o->checkpoint) return USAGE(cx, "--resume needs --checkpoint DIR");
    bool sgd = args->optimiser && same_text(args->optimiser, "sgd");
    if (args->optimiser && !sgd && !same_text(args->optimiser, "adamw"))
        return USAGE(cx, "--optimizer %s: expected sgd or adamw", args->optimiser);
    o->optimiser = sgd ? OPTIMISER_SGD : OPTIMISER_ADAMW;
    if (args->decay && same_text(args->decay, "linear"))
        o->decay = DECAY_LINEAR;
    else if (args->decay && same_text(args->decay, "cosine"))
        o->decay = DECAY_COSINE;
    else if (args->decay && !same_text(args->decay, "none"))
        return USAGE(cx, "--decay %s: expected none, linear or cosine", args->decay);
    if (o->rate == 0) o->rate = DEFAULT_RATE;
    if (!o->epochs) o->epochs = 1;
    o->batch_size = args->batch_size;
    o->seed = args->lowering.seed;
    o->resume = args->resume;
    o->output = args->plan;
    const char *loss = args->lowering.loss ? args->lowering.loss : "cross-entropy";
    return objective_parse(cx, loss, o->objective.labels, &o->objective);
}

static Status run(Ctx *cx, const Args *args) {
    static const TrainReporter reporter = {print_weights, print_progress};
    TrainOptions options;
    TRY(read_options(cx, args, &options));
    Trainer *trainer = trainer_new(&cx->arena, &options, &reporter);
    return start_job(cx, args,
                     (JobSteps){adapt, .on_every_rank = train, .loads = true, .user = trainer});
}

static void explain_loss(void) {
    puts("\nHere --loss is cross-entropy (the default) or mse, of the first output and the labels, "
         "or\n"
         "else the name of an output to minimise the mean of.");
}

DEFINE_COMMAND(
    train, .operand = "MODEL", .summary = "Fine-tune an ONNX model",
    .options = "-o --data --labels --loss --optimizer --lr --warmup --decay --clip-norm --then "
               "--batch-size --epochs --eval --seed --train "
               "--freeze --checkpoint --resume -n --threads --split --mesh --microbatches --fork "
               "--memory-limit --tuning --hostfile --ranks-per-host --mpirun-args --peer-timeout "
               "--save-mesh ",
    .more_help = explain_loss);
