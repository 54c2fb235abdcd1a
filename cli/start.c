#include "cli/start.h"

#include <stdlib.h>

#include "base/files/out_file.h"
#include "base/source.h"
#include "cli/named_files.h"
#include "cli/output/report.h"
#include "cli/output/terminal.h"
#include "driver/file_inputs.h"
#include "driver/model/fewer_ranks.h"
#include "driver/model/pins.h"
#include "driver/model/tiled.h"
#include "driver/outputs.h"
#include "driver/session/job_config.h"
#include "driver/trace.h"
#include "driver/tune/tune.h"
#include "launcher/process/default_ranks.h"
#include "launcher/process/host_list.h"
#include "launcher/process/lifeline.h"
#include "launcher/process/mpirun.h"

/* Ranks whose threads are not stated get those of a job on this machine. */
static void assume_threads(Arena *a, const Module *source, LowerOptions *request) {
    if (request->threads) return;
    const int threads = default_threads(a, rank_count(source, request));
    const RankSites listed = request->config ? request->config->sites : (RankSites){0};
    bool states_some = false;
    for (int rank = 0; rank < listed.n; rank++) states_some |= listed.at[rank].threads > 0;
    if (!states_some) {
        request->threads = threads;
        return;
    }
    MeshConfig *c = COPY_ARRAY(a, MeshConfig, request->config, 1);
    c->sites.at = COPY_ARRAY(a, RankSite, listed.at, listed.n);
    c->sites.capacity = listed.n;
    for (int rank = 0; rank < listed.n; rank++)
        if (!listed.at[rank].threads) c->sites.at[rank].threads = threads;
    if (!c->unlisted.threads) c->unlisted.threads = threads;
    request->config = c;
}

Status start_alone(Ctx *cx, const Args *args, Model *model, NamedTensors *inputs) {
    TRY(model_open(cx, args->operand, args->mesh, &args->lowering, model));
    LowerOptions request = *model->options;
    assume_threads(&cx->arena, model->source, &request);
    request.host_memory = config_site(request.config, 0)->memory;
    request.guess_dims = true;
    TRY(model_set_request(&cx->arena, model, request));
    TRY(tiles_check_request(cx, model));
    return inputs_gather(&cx->arena, model, &args->inputs, inputs);
}

Status start_alone_tiled(Ctx *cx, const Args *args, Model *model, NamedTensors *inputs) {
    Args bare = *args;
    bare.inputs = (InputSources){0};
    FileInputs files;
    TRY(start_alone(cx, &bare, model, inputs));
    TRY(inputs_gather_tiled(&cx->arena, model, &args->inputs, inputs, &files));
    if (files.n || !may_tile_files(model)) return STATUS_OK;
    LowerOptions request = *model->options;
    request.files =
        (FileTiling){.mode = TILING_IF_NEEDED, .memory_limit = stated_memory_limit(&request, 0)};
    return model_set_request(&cx->arena, model, request);
}

Status write_trace_if_asked(Ctx *cx, const Rank *rank, const Record *record) {
    const char *path = rank->args->trace;
    if (!path) return STATUS_OK;
    return trace_write(&cx->arena, path, session_compiled(rank->session)->lowered, record);
}

typedef struct {
    Rank rank;
    JobSteps steps;
    const MeshConfig *config_to_save;
    FileLog *files; /* Of the model, for a service's pins; else NULL. */
    bool agreed;    /* No jump has taken this rank out of step with the others. */
} Start;

static Status check_targets(Arena *a, const Args *args) {
    if (args->output_dir) TRY(outputs_check_folder(a, args->output_dir));
    if (!args->trace) return STATUS_OK;
    if (args->output_dir) TRY(make_folders(a, args->output_dir)); /* The trace may go there. */
    return out_file_try(a, args->trace);
}

static Status open_model(Ctx *cx, Start *s, const LowerOptions *requested) {
    cx->file_log = s->files;
    Status status =
        model_open(cx, s->rank.args->operand, s->rank.args->mesh, requested, &s->rank.model);
    cx->file_log = NULL;
    return status;
}

static Status open_encoder(Ctx *cx, Start *s) {
    Rank *r = &s->rank;
    r->encoder = NEW(&cx->arena, EncoderModel);
    cx->file_log = s->files;
    Status status =
        model_open(cx, r->args->generator.encoder, NULL, &(LowerOptions){0}, &r->encoder->model);
    if (status == STATUS_OK)
        status =
            optimum_read_generation_config(r->args->operand, r->model.source, &r->encoder->config);
    cx->file_log = NULL;
    return status;
}

static Status share_tuning(Ctx *cx, Start *s) {
    Rank *r = &s->rank;
    cx->file_log = s->files;
    Status status = tune_share(cx, &r->world, r->args->tuning, &r->options.tuning);
    cx->file_log = NULL;
    return status;
}

/* The configuration is saved only now, when it is known to replace no file that was read. */
static Status finish_reading(Ctx *cx, void *start) {
    const Start *s = start;
    if (s->rank.world.rank != 0) return STATUS_OK;
    if (s->files) TRY(pins_check(&cx->arena, s->files, s->rank.model.source));
    if (!s->config_to_save) return STATUS_OK;
    return job_save_config(&cx->arena, s->config_to_save, s->rank.args->save_mesh);
}

/* With --min-ranks, the options and the model's files speak of all ranks, lost ones included. */
static Status fit_to_ranks_left(Ctx *cx, Rank *r, const JobFacts *job) {
    if (job->ranks.n != r->world.size)
        return REFUSE(cx, NO_LOC, "mpirun has started %d ranks in place of %d; check --mpirun-args",
                      r->world.size, job->ranks.n);
    TRY(model_check_min_ranks(cx, &r->model, r->args->min_ranks));
    if (job->ranks.n == job->n_all_ranks) return STATUS_OK;
    return model_keep_ranks(&cx->arena, &r->model, job->ranks);
}

static Status read_model_and_inputs(Ctx *cx, void *start) {
    Start *s = start;
    Rank *r = &s->rank;
    if (r->world.rank != 0) return STATUS_OK;
    const Args *args = r->args;
    const JobFacts job = lifeline_facts(&cx->arena);
    const int asked = args->lowering.n_ranks,
              n_ranks = job.socket ? job.n_all_ranks : r->world.size;
    if (asked && asked != n_ranks)
        return REFUSE(cx, NO_LOC, "-n asks for %d ranks, but the job has %d; leave -n out", asked,
                      n_ranks);
    if (r->world.size > 1) TRY(note_named_files(cx, args));
    if (s->steps.without_model) return STATUS_OK;
    TRY(check_targets(&cx->arena, args));
    LowerOptions requested = args->lowering;
    requested.n_ranks = n_ranks;
    if (!r->model.source) TRY(open_model(cx, s, &requested));
    if (job.socket) TRY(fit_to_ranks_left(cx, r, &job));
    TRY(job_configure(&cx->arena, r->found, &r->share, &r->model));
    if (args->save_mesh && job.number <= 1) s->config_to_save = r->model.options->config;
    if (args->generator.encoder) TRY(open_encoder(cx, s));
    TRY(inputs_gather(&cx->arena, r->encoder ? &r->encoder->model : &r->model, &args->inputs,
                      &r->inputs));
    return s->steps.adapt ? s->steps.adapt(cx, r) : STATUS_OK;
}

static Status lead(Ctx *cx, void *start) {
    Start *s = start;
    return s->steps.lead(cx, &s->rank);
}

static Status load(Ctx *cx, void *start) {
    (void)cx;
    const Rank *r = &((Start *)start)->rank;
    return session_load(r->session, &r->inputs);
}

static Status take_steps(Ctx *cx, Start *s) {
    Rank *r = &s->rank;
    StartOptions start = {r->args->lowering.threads, r->args->peer_timeout, report_error};
    if (launcher_task().rank == 0) lifeline_connect(&cx->arena);
    TRY(world_start(cx, &start, &r->world, &r->share));
    lifeline_tell(RANKS_HAVE_MET);
    if (r->world.rank != 0) cx->on_notice = NULL;
    const char *sync = getenv("MESHC_SYNC_SENDS");
    r->options.synchronous_sends = sync && same_text(sync, "1");
    TRY(job_find(&cx->arena, &r->world, &r->share, &r->found));
    TRY(world_together(cx, &r->world, read_model_and_inputs, s));
    TRY(job_settle(&cx->arena, &r->world, r->found, r->model.options, &r->share));
    world_take_share(&cx->arena, &r->world, &r->share);
    r->options.threads = r->share.threads;
    if (s->steps.without_model) return s->steps.on_every_rank(cx, r);
    if (r->args->tuning) TRY(share_tuning(cx, s));
    TRY(world_together(cx, &r->world, finish_reading, s));
    if (s->steps.prepare) TRY(s->steps.prepare(cx, r));
    r->session = session_new(&cx->arena, &r->world, &r->model, &r->options);
    Leader leader = {load, .user = s, .overlaps = s->steps.overlaps};
    if (s->steps.loads) TRY(session_lead(r->session, &leader));
    leader.body = lead;
    return s->steps.lead ? session_lead(r->session, &leader) : s->steps.on_every_rank(cx, r);
}

static Status take_part(Ctx *cx, void *start) {
    Start *s = start;
    Status status = take_steps(cx, s);
    s->agreed = !world_is_lost(&s->rank.world);
    return status;
}

static Status be_a_rank(Ctx *cx, Start *s) {
    Status status = ctx_guard(cx, take_part, s);
    if (status == STATUS_OK) status = flush_output(cx);
    world_name_rank(cx, &s->rank.world);
    if (s->agreed) lifeline_conclude(status);
    /* Before MPI ends: once any rank has exited with a failure, the launcher kills the rest. */
    if (status != STATUS_OK && (launcher_task().rank == 0 || !s->agreed)) report_error(cx);
    if (!s->agreed) world_abort(&s->rank.world, status);
    cx->message[0] = '\0';
    arena_reset(&cx->arena); /* Sessions end before MPI does. */
    world_stop(cx, &s->rank.world);
    return status;
}

static void flag_notice(void *flag, const char *text) {
    (void)text;
    *(bool *)flag = true;
}

/* What a command without -n says of its ranks. */
typedef struct {
    int n;
    bool is_open; /* Any multiple of n would do. */
    IntVec host_of_rank;
} Needed;

/* Rank 0 gives the notices, so a model that has any is dropped, and opened again there. */
static Status count_ranks(Ctx *cx, Start *s, Needed *out) {
    *out = (Needed){.n = 1, .is_open = true};
    if (s->steps.without_model) return STATUS_OK;
    Model *model = &s->rank.model;
    void (*listener)(void *, const char *) = cx->on_notice;
    void *user = cx->user;
    bool has_notices = false;
    cx->on_notice = flag_notice, cx->user = &has_notices;
    Status status = open_model(cx, s, &s->rank.args->lowering);
    cx->on_notice = listener, cx->user = user;
    TRY(status);
    const LowerOptions *request = model->options;
    *out = (Needed){.n = rank_count(model->source, request),
                    .is_open = rank_count_is_open(model->source, request)};
    if (request->config) out->host_of_rank = request->config->host_of_rank;
    if (has_notices) model->source = NULL;
    return STATUS_OK;
}

static double peer_timeout(const Args *args) {
    return args->peer_timeout > 0 ? args->peer_timeout : DEFAULT_PEER_TIMEOUT;
}

static Status survive(Ctx *cx, const Args *args, JobSteps steps, const Launch *launch) {
    const SurvivalOptions options = {
        .launch = *launch, .min_ranks = args->min_ranks, .peer_timeout = peer_timeout(args)};
    source_forget_all(cx); /* The ranks' errors quote them already. */
    return steps.survive ? steps.survive(cx, args, &options) : survival_run(cx, &options);
}

/* For a command without -n. */
static Status choose_ranks(Ctx *cx, Start *s, Launch *launch) {
    Arena *a = &cx->arena;
    const Args *args = s->rank.args;
    Needed needed;
    TRY(count_ranks(cx, s, &needed));
    launch->n_ranks = needed.n;
    if (!launch->ranks_per_host && !host_list_is_given(a, launch)) return STATUS_OK;
    TRY(host_list_keep_pipe(a, launch));
    if (!needed.is_open) return launch_on_stated_hosts(a, needed.host_of_rank, launch);
    Launch open = *launch;
    open.n_ranks = 0;
    /* With --min-ranks each host is asked by itself, since some may be down. */
    if (!args->min_ranks) TRY(launch_rank_per_domain(a, peer_timeout(args), &open));
    if (open.n_ranks ? open.n_ranks % needed.n == 0 : needed.n == 1 || args->min_ranks)
        *launch = open;
    return STATUS_OK;
}

Status start_job(Ctx *cx, const Args *args, JobSteps steps) {
    Start start = {
        {.args = args, .world.size = 1, .user = steps.user}, steps, .files = pins_log(&cx->arena)};
    if (launcher_task().size) return be_a_rank(cx, &start);
    Launch launch = {.n_ranks = args->lowering.n_ranks,
                     .ranks_per_host = args->ranks_per_host,
                     .hostfile = args->hostfile,
                     .extra = args->mpirun_args,
                     .arguments = args->words,
                     .error_prefix = ERROR_PREFIX,
                     .relay = terminal_relay};
    if (!launch.n_ranks) TRY(choose_ranks(cx, &start, &launch));
    if (launch.n_ranks == 1 && !args->hostfile && !args->mpirun_args && !args->min_ranks)
        return be_a_rank(cx, &start);
    terminal_expect_relay();
    return args->min_ranks ? survive(cx, args, steps, &launch) : mpirun_launch(cx, &launch);
}
