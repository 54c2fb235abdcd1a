/* Rank 0 turns each request into commands, and every rank, rank 0 too, executes the commands in
 * order. What blocks, such as a load or agreeing on a failure, therefore comes at the same point in
 * the order of runs on every rank. */
#include "driver/session/session.h"

#include "base/random.h"
#include "driver/session/carry.h"
#include "driver/session/parts.h"
#include "driver/session/scheduler.h"
#include "launcher/comm/backoff.h"
#include "launcher/comm/command_queue.h"
#include "launcher/comm/remote_reader.h"

struct Session {
    Ctx *cx;
    const World *world;
    Arena *lasting;
    ProgramCache *programs;
    State *state; /* NULL unless something is carried. */
    Scheduler scheduler;
    Record record; /* This rank's, while `is_recording`. */
    bool is_recording;

    Leader leader;
    FileRuns *files;        /* NULL unless it has hooks for them. */
    CommandQueue *commands; /* NULL for a lone rank, and before the first session_lead. */
    RankCommand command, last_run;
    enum { NO_COMMAND, COMMAND_IS_NEW, COMMAND_REPEATS } command_state;
    bool is_in_collective; /* A jump that leaves this set has left the others waiting. */
    bool has_moved;        /* In this poll. */
    Backoff waiting;
    Reply reply;
    bool has_reply;

    /* On rank 0: */
    double loading_ms;
    Request request;
    bool has_request;   /* Some of its runs have no command yet. */
    bool has_compiled;  /* For that request. */
    bool avoids_pages;  /* For that request, whose carried decoder the ranks had no room for. */
    bool forgets_state; /* With the next command. */
    Carry carry;        /* Once a request has been prepared. */
    Parts parts;
    uint64_t n_runs; /* That have begun; a model that is cut counts once for all its parts. */
};

Session *session_new(Arena *a, const World *w, const Model *model, const ExecutorOptions *options) {
    Session *s = NEW(a, Session);
    *s = (Session){.cx = a->cx, .world = w, .lasting = a, .parts.arena = arena_child(a)};
    s->programs = program_cache_new(a, w, w->rank == 0 ? model : NULL, options);
    return s;
}

static bool is_running(const Session *s) { return s->scheduler.n_runs > 0; }

static void give_reply(Session *s, Reply reply) {
    s->reply = reply;
    s->has_reply = s->has_moved = true;
}

/* ---- On every rank: executing commands */

static const NamedTensors *command_inputs(const Session *s, const RankCommand *c) {
    return c->carries ? &s->carry.inputs : part_inputs(&s->parts, &s->request.inputs);
}

static Status prepare_run(Session *s, const RankCommand *c) {
    LoadedProgram *p = program_cache_use(s->programs, c->program, command_inputs(s, c));
    if (c->carries && !s->state) TRY(state_open(s->lasting, s->world, s->carry.pairs, &s->state));
    const StateRun run = {.restarts = c->restarts,
                          .relinks = c->relinks,
                          .starts = s->carry.starts,
                          .paged = p->carried_run};
    if (c->carries) TRY(state_arrange(s->state, p, run));
    return c->calls ? s->leader.on_call(s->cx, s->leader.user, c->call) : STATUS_OK;
}

static uint64_t next_random_key(Session *s) {
    const uint64_t seed = (uint64_t)program_cache_model(s->programs)->options->seed;
    if (!parts_have_begun(&s->parts)) s->n_runs++;
    return random_at(random_at(random_at(seed, 0), s->n_runs), (uint64_t)s->parts.n_done);
}

static void start_run(Session *s, int slot) {
    LoadedProgram *p = program_cache_latest(s->programs);
    if (s->world->rank == 0) loaded_set_random_key(p, slot, next_random_key(s));
    scheduler_start(&s->scheduler, p, slot, s->request.tag, s->is_recording ? &s->record : NULL);
}

static Status read_files(Session *s, const RankCommand *c) {
    const LoadedProgram *p = program_cache_latest(s->programs);
    const FileOrder order = {.batch = c->batch, .is_first = c->is_first, .is_last = c->is_last};
    return file_runs_begin(s->files, p->compiled.lowered, p->executor, c->slot, order);
}

static void execute_run(Session *s, RankCommand *c) {
    Status status = s->command_state == COMMAND_IS_NEW ? prepare_run(s, c) : STATUS_OK;
    if (status == STATUS_OK && s->files && c->runs) status = read_files(s, c);
    s->command_state = NO_COMMAND;
    s->last_run = *c;
    s->is_recording = status == STATUS_OK && c->records && c->runs == 1;
    if (s->is_recording) status = record_begin(s->lasting, s->world, &s->record);
    if (status != STATUS_OK || c->runs == 0) {
        s->has_request = false;
        parts_rewind(&s->parts);
        give_reply(s, (Reply){.tag = s->request.tag,
                              .status = status,
                              .is_internal_error = status == STATUS_FAILED});
        return;
    }
    start_run(s, c->slot);
    if (--c->runs) s->command_state = COMMAND_REPEATS;
}

/* A command may arrive before this rank has finished the runs that rank 0 had by then. */
static void execute_if_ready(Session *s) {
    RankCommand *c = &s->command;
    if (s->command_state == NO_COMMAND || c->kind == COMMAND_END) return;
    if (c->kind == COMMAND_RUN ? scheduler_slot_is_taken(&s->scheduler, c->slot) : is_running(s))
        return;
    s->has_moved = true;
    if (c->forgets_state && s->state) state_forget(s->state);
    if (c->kind == COMMAND_RUN) {
        execute_run(s, c);
        return;
    }
    /* Rank 0 takes part in these where it sends them, and deals with their failures. */
    s->command_state = NO_COMMAND;
    if (c->kind == COMMAND_LOAD) program_cache_load(s->programs, c->overlaps, &c->program);
    if (c->kind == COMMAND_GATHER_STATE) state_gather(s->state, s->lasting, &(NamedTensors){0});
}

/* Returns whether the run goes on with another part, or with this one again. */
static bool finish_part(Session *s, const Compiled *part, Reply *reply) {
    if (reply->status != STATUS_OK && part->assumes_unclamped) {
        s->parts.cuts_at_slices = true;
        s->parts.is_running = false;
        return true;
    }
    if (reply->status == STATUS_OK && part->rest) {
        reply->status = parts_advance(&s->parts, part->rest, &s->request.inputs, &reply->outputs);
        if (reply->status == STATUS_OK) return true;
        reply->is_internal_error = true;
    }
    parts_rewind(&s->parts);
    s->has_request = reply->status == STATUS_OK && --s->request.runs > 0;
    return false;
}

static void finish_run(Session *s, const ActiveRun *run) {
    LoadedProgram *p = run->program;
    Reply reply = {run->tag, executor_finish(p->executor, run->slot, p->results)};
    if (reply.status == STATUS_OK && s->is_recording)
        reply.status = record_end(s->lasting, s->world, &s->record, &reply.record);
    if (reply.status == STATUS_OK) {
        if (s->state) state_advance(s->state);
        reply.outputs = *loaded_outputs(p);
    } else {
        /* The failure ends what remains of this run's request, but not a later one. */
        if (s->command_state == COMMAND_REPEATS && s->command.slot == run->slot)
            s->command_state = NO_COMMAND;
        if (s->state) s->has_request = false;
    }
    if (s->files)
        reply.status = file_runs_end(s->files, p->compiled.lowered, p->executor, run->slot,
                                     reply.status, &reply.outputs);
    if (s->parts.is_running && !is_running(s) && finish_part(s, &p->compiled, &reply)) return;
    give_reply(s, reply);
}

/* ---- On rank 0: from requests to commands */

static Status send_command(Session *s, RankCommand *c) {
    if (s->forgets_state) state_forget(s->state);
    c->forgets_state = s->forgets_state;
    s->forgets_state = false;
    bool waits = !s->leader.overlaps || c->kind != COMMAND_RUN;
    return s->commands ? command_queue_send(s->commands, c, waits) : STATUS_OK;
}

/* Sets the command's program, or -1. */
static Status find_program(Ctx *cx, void *session) {
    (void)cx;
    Session *s = session;
    const Model *model = program_cache_model(s->programs);
    const NamedTensors *inputs = part_inputs(&s->parts, &s->request.inputs);
    program_cache_select_part(s->programs, &s->parts);
    program_cache_select_encoder(s->programs, s->request.encoder);
    RankCommand *c = &s->command;
    *c = (RankCommand){.kind = COMMAND_RUN, .carries = model->options->carry.n > 0};
    if (c->carries) {
        if (!s->carry.pairs.n) s->carry = carry_new(s->lasting, model);
        TRY(carry_prepare(&s->carry, model, s->forgets_state ? NULL : s->state, inputs));
        inputs = &s->carry.inputs;
        c->restarts = s->carry.restarts;
    }
    c->program = program_cache_find(s->programs, inputs, c->carries && !c->restarts);
    if (c->program >= 0) s->carry.n_misses = 0;
    return STATUS_OK;
}

/* If there is none, it compiles one, once no run is in flight. */
static Status choose_program(Ctx *cx, void *session) {
    Session *s = session;
    TRY(find_program(cx, s));
    if (s->command.program >= 0 || is_running(s)) return STATUS_OK;
    const NamedTensors *inputs = command_inputs(s, &s->command);
    s->has_compiled = true;
    bool pages = s->state && !s->avoids_pages && carry_wants_pages(&s->carry, s->state);
    TRY(program_cache_compile(s->programs, inputs, pages ? s->carry.growing : (StringVec){0}));
    if (s->carry.retry_at)
        program_cache_explain_slow_growth(s->programs, "the program changes from length to length");
    return STATUS_OK;
}

static Status find_or_load(Session *s, bool avoids_pages) {
    const double began = clock_ms();
    s->has_compiled = false;
    s->avoids_pages = avoids_pages;
    TRY(ctx_guard(s->cx, choose_program, s));
    if (!s->has_compiled) return STATUS_OK;
    RankCommand load = {COMMAND_LOAD, .overlaps = s->leader.overlaps && !s->command.carries};
    TRY(send_command(s, &load));
    const bool is_decoder = program_cache_made_decoder(s->programs);
    Status status = program_cache_load(s->programs, load.overlaps, &s->command.program);
    s->loading_ms += clock_ms() - began;
    if (!is_decoder || (status != STATUS_OK && status != STATUS_REFUSED)) return status;
    /* Only the load tells how many pages there are. */
    if (status == STATUS_OK &&
        program_cache_at(s->programs, s->command.program)->carried_run->n_pages <= session_pages(s))
        return STATUS_OK;
    program_cache_explain_slow_growth(
        s->programs, status == STATUS_OK ? "its cache outgrows the pool of pages" : s->cx->message);
    return find_or_load(s, true);
}

/* One command serves all of a request's runs, unless each takes the state of the one before, and
 * so may need another program. A model that is cut takes a command for each part of each run. */
static Status dispatch_request(Session *s) {
    if (!s->has_request || s->parts.is_running || (s->state && is_running(s))) return STATUS_OK;
    Request *r = &s->request;
    RankCommand *c = &s->command;
    Status status = find_or_load(s, false);
    if (status != STATUS_OK) {
        bool is_internal = s->has_compiled && program_cache_blames_host(s->programs);
        if (parts_have_begun(&s->parts)) status = STATUS_FAILED;
        s->has_request = false;
        parts_rewind(&s->parts);
        give_reply(s, (Reply){.tag = r->tag, .status = status, .is_internal_error = is_internal});
        return STATUS_OK;
    }
    if (c->program < 0) return STATUS_OK;
    c->slot = scheduler_free_slot(&s->scheduler, program_cache_at(s->programs, c->program));
    if (c->slot < 0) return STATUS_OK;
    const CarriedRun *paged = program_cache_at(s->programs, c->program)->carried_run;
    c->relinks = paged && state_needs_links(s->state, paged);
    const Compiled *part = &program_cache_at(s->programs, c->program)->compiled;
    s->parts.is_running = part->rest || part->assumes_unclamped || parts_have_begun(&s->parts);
    c->runs = c->carries || s->parts.is_running ? min_i64(r->runs, 1) : r->runs;
    c->records = r->records && c->runs == r->runs && !part->rest;
    c->may_repeat = !part->rest && !parts_have_begun(&s->parts) &&
                    (!c->carries || r->inputs.n == s->carry.others.n);
    c->speculates = part->assumes_unclamped;
    c->batch = r->batch, c->is_first = !is_running(s), c->is_last = !part->rest;
    c->calls = r->call != NULL;
    if (r->call) memcpy(c->call, r->call, r->call_bytes);
    r->call = NULL;
    if (!s->parts.is_running) r->runs -= c->runs;
    if (c->carries) r->inputs = s->carry.others;
    s->has_request = r->runs > 0;
    s->command_state = COMMAND_IS_NEW;
    return send_command(s, c);
}

/* ---- The one loop */

static bool is_sound(const Session *s, const RankCommand *c) {
    if (c->kind != COMMAND_RUN) return (unsigned)c->kind <= COMMAND_END;
    return program_cache_has(s->programs, c->program) && c->slot >= 0 &&
           c->slot < program_cache_at(s->programs, c->program)->n_slots;
}

static Status receive_command(Session *s) {
    const bool overlaps = s->leader.overlaps;
    if (!overlaps && is_running(s)) return STATUS_OK;
    bool arrived = false;
    TRY(command_queue_receive(s->commands, !overlaps, &s->command, &arrived));
    if (arrived && !is_sound(s, &s->command))
        return world_refuse_damaged(s->cx, s->world, "command");
    if (arrived) s->command_state = COMMAND_IS_NEW;
    s->has_moved |= arrived;
    return STATUS_OK;
}

static Status take_step(Session *s) {
    if (world_is_lost(s->world)) return world_loss(s->cx, s->world);
    if (s->files && s->world->rank == 0 && s->world->reader)
        TRY(remote_reader_serve(s->cx, s->world, &s->has_moved));
    if (s->command_state == NO_COMMAND)
        TRY(s->world->rank == 0 ? dispatch_request(s) : receive_command(s));
    execute_if_ready(s);
    ActiveRun ended;
    Advance advance = s->has_reply ? RUNS_WAIT : scheduler_advance(&s->scheduler, &ended);
    if (advance == OLDEST_RUN_ENDED) finish_run(s, &ended);
    s->has_moved |= advance != RUNS_WAIT;
    return world_is_lost(s->world) ? world_loss(s->cx, s->world) : STATUS_OK;
}

Status session_poll(Session *s, const Reply **reply) {
    s->has_reply = s->has_moved = false;
    s->is_in_collective = true;
    Status status = take_step(s);
    s->is_in_collective = false;
    *reply = s->has_reply && status == STATUS_OK ? &s->reply : NULL;
    s->waiting.idle = !is_running(s);
    if (s->has_moved)
        s->waiting = (Backoff){.shares_core = s->world->oversubscribed};
    else if (is_running(s) || s->world->rank != 0)
        backoff(&s->waiting);
    return status;
}

static Status follow(Session *s) {
    const Reply *reply;
    while (s->command_state == NO_COMMAND || s->command.kind != COMMAND_END || is_running(s))
        TRY(session_poll(s, &reply));
    s->command_state = NO_COMMAND;
    if (s->command.forgets_state && s->state) state_forget(s->state);
    return s->command.has_failed ? world_agree(s->cx, s->world, STATUS_OK) : STATUS_OK;
}

/* Lets the runs in flight end, without losing the context's message to theirs. */
static Status drain(Session *s) {
    s->has_request = s->parts.is_running = false;
    if (!is_running(s)) parts_rewind(&s->parts);
    if (session_is_idle(s)) return STATUS_OK;
    char message[MESSAGE_BYTES];
    memcpy(message, s->cx->message, MESSAGE_BYTES);
    for (const Reply *reply; !session_is_idle(s);) TRY(session_poll(s, &reply));
    memcpy(s->cx->message, message, MESSAGE_BYTES);
    parts_rewind(&s->parts);
    return STATUS_OK;
}

Status session_lead(Session *s, const Leader *leader) {
    const World *w = s->world;
    s->leader = *leader;
    s->files = leader->files ? file_runs_new(s->lasting, w, leader->files) : NULL;
    if (!s->commands && w->size > 1) TRY(command_queue_open(s->lasting, w, &s->commands));
    if (w->rank != 0) return follow(s);
    Status status = ctx_guard(s->cx, leader->body, leader->user);
    if (s->is_in_collective) {
        world_lose(w);
        s->command_state = NO_COMMAND; /* A lone rank can go on. */
    }
    if (world_is_lost(w)) return status == STATUS_OK ? world_loss(s->cx, w) : status;
    TRY(drain(s));
    TRY(send_command(s, &(RankCommand){COMMAND_END, .has_failed = status != STATUS_OK}));
    return status == STATUS_OK ? status : world_agree(s->cx, w, status);
}

/* ---- Requests */

bool session_has_room(const Session *s) {
    const Scheduler *runs = &s->scheduler;
    if (s->has_request || s->command_state != NO_COMMAND) return false;
    return !is_running(s) || scheduler_free_slot(runs, runs->runs[runs->n_runs - 1].program) >= 0;
}

bool session_is_idle(const Session *s) { return !is_running(s) && session_has_room(s); }

void session_submit(Session *s, Request request) {
    s->request = request;
    s->has_request = true;
}

Status session_wait(Session *s, const Reply **reply) {
    for (*reply = NULL; !*reply;) TRY(session_poll(s, reply));
    return (*reply)->status;
}

Status session_run(Session *s, const NamedTensors *inputs, NamedTensors *outputs) {
    const Reply *reply;
    session_submit(s, (Request){*inputs, .runs = 1});
    TRY(session_wait(s, &reply));
    *outputs = reply->outputs;
    return STATUS_OK;
}

Status session_load(Session *s, const NamedTensors *inputs) {
    const Reply *reply;
    session_submit(s, (Request){*inputs, .runs = 0});
    return session_wait(s, &reply);
}

void session_set_run_count(Session *s, uint64_t count) { s->n_runs = count; }

/* The state goes with the next command, since the last reply's outputs may lie in it. */
void session_forget_state(Session *s) { s->forgets_state = s->state != NULL; }

Status session_gather_state(Session *s, Arena *a, NamedTensors *out) {
    *out = (NamedTensors){0};
    if (!s->state) return STATUS_OK;
    TRY(send_command(s, &(RankCommand){COMMAND_GATHER_STATE}));
    s->is_in_collective = true;
    Status status = state_gather(s->state, a, out);
    s->is_in_collective = false;
    return status;
}

int64_t session_pages(const Session *s) { return program_cache_pages(s->programs); }

double session_loading_ms(const Session *s) { return s->loading_ms; }

const Compiled *session_compiled(const Session *s) {
    LoadedProgram *p = program_cache_latest(s->programs);
    return p ? &p->compiled : NULL;
}

Executor *session_executor(const Session *s) { return program_cache_latest(s->programs)->executor; }

const TileArguments *session_tile_arguments(const Session *s) {
    return &program_cache_latest(s->programs)->tiles;
}

void session_set_tile(Session *s, const TileArgument *tile, void *data) {
    program_cache_latest(s->programs)->arguments[tile->index].data = data;
}

/* ---- Repeating a run */

bool session_may_repeat(Session *s) {
    return s->last_run.may_repeat &&
           (!s->state || state_is_steady(s->state, program_cache_latest(s->programs)));
}

bool session_prepare_repeat(Session *s, const NamedTensors *inputs) {
    const RankCommand *c = &s->last_run;
    if (s->world->rank != 0) return true;
    s->request = (Request){.inputs = *inputs};
    if (ctx_guard(s->cx, find_program, s) != STATUS_OK) return false;
    if (s->command.program != c->program || s->command.restarts) return false;
    /* It is the most recently used program already, so the other ranks need not note this use. */
    program_cache_use(s->programs, c->program, command_inputs(s, c));
    return true;
}

Status session_repeat(Session *s, Vote vote, NamedTensors *outputs) {
    if (world_is_lost(s->world)) return world_loss(s->cx, s->world);
    const RankCommand *c = &s->last_run;
    LoadedProgram *p = program_cache_latest(s->programs);
    if (s->state) TRY(state_arrange(s->state, p, (StateRun){0}));
    const uint64_t n_runs = s->n_runs;
    executor_vote(p->executor, c->slot, vote);
    start_run(s, c->slot);
    const Reply *reply;
    Status status = session_wait(s, &reply);
    if (status == STATUS_OK) *outputs = reply->outputs;
    if (status != STATUS_OK && c->speculates && !world_is_lost(s->world)) status = STATUS_DIFFERS;
    if (status == STATUS_DIFFERS) s->n_runs = n_runs;
    return status;
}
