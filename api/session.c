/* Opening and closing a session, and keeping its ranks in step. */
#include "api/session.h"

#include <stdlib.h>

#include "api/agreement.h"
#include "api/modes.h"
#include "api/status.h"
#include "base/files/overwrite.h"
#include "base/source.h"
#include "driver/model/tiled.h"
#include "driver/option.h"
#include "driver/session/job_config.h"
#include "driver/session/warm_up.h"
#include "driver/tune/tune.h"
#include "driver/workers/wire.h"
#include "launcher/process/share.h"

/* Only rank 0 has the source's text to quote from. */
static void quote_source(meshc_session *s) {
    source_quote(&s->cx);
    if (!world_is_lost(&s->world)) world_share(&s->cx, &s->world, s->cx.message, MESSAGE_BYTES);
}

static meshc_status collectively(meshc_session *s, Status (*body)(Ctx *, void *), void *argument) {
    ThreadModes callers = modes_set_aside();
    Status status = world_guard(&s->cx, &s->world, body, argument);
    modes_restore(&callers);
    if (status != STATUS_OK) quote_source(s);
    arena_reset(&s->cx.scratch);
    return conclude(&s->cx, status, s->has_ended || world_is_lost(&s->world));
}

/* ---- Staying in step */

static void end_session(meshc_session *s) {
    if (s->has_ended) return;
    s->has_ended = true;
    s->has_results = false;
    if (s->running && !world_is_lost(&s->world)) arena_reset(s->running);
    world_close(&s->cx, &s->world);
}

Status vote_on_call(meshc_session *s, CallKind own, CallKind *first) {
    Ctx *cx = &s->cx;
    const int size = s->world.size;
    int vote = (int)own * size + s->world.rank;
    TRY(world_least(cx, &s->world, &vote));
    *first = (CallKind)(vote / size);
    if (*first > CALL_RESET) return STATUS_OK;
    if (*first == CALL_CLOSE) {
        end_session(s);
        return FAIL(cx, STATUS_FAILED, NO_LOC, "rank %d has closed the session", vote % size);
    }
    return world_agree(cx, &s->world,
                       own == *first ? STATUS_OK
                                     : USAGE(cx, "rank %d resets the session while rank %d runs it",
                                             vote % size, s->world.rank));
}

meshc_status call_together(meshc_session *s, Status (*body)(Ctx *, void *), void *argument) {
    if (!s) return fail_early(MESHC_USAGE, "the session is NULL");
    if (s->has_ended)
        return fail_early(MESHC_LOST, "the session has ended, since a rank closed it or MPI ended");
    s->cx.message[0] = '\0';
    meshc_status status = collectively(s, body, argument);
    /* MPI may still read the memory of a call whose messages never ended. */
    if (!world_is_lost(&s->world)) arena_reset(s->per_call);
    return status;
}

/* ---- Closing */

static void leave(void *session) {
    meshc_session *s = session;
    s->finalize_hook.call = NULL;
    if (!s->has_ended && repeat_run(s, NULL) == STATUS_DIFFERS)
        vote_on_call(s, CALL_CLOSE, &(CallKind){0});
    end_session(s);
}

void meshc_close(meshc_session *session) {
    if (!session) return;
    if (session->finalize_hook.call)
        finalize_hook_run(&session->finalize_hook);
    else
        leave(session);
    /* MPI may still write to the memory of a session whose messages never ended. */
    if (world_is_lost(&session->world)) return;
    ctx_destroy(&session->cx);
    free(session);
}

/* ---- Opening */

typedef struct {
    meshc_session *session;
    const char *path;
    int comm;
    const char *const *words;
    int rank;
    Share share;
    MeshConfig *found;
} Opening;

static Status read_settings(Ctx *cx, void *opening) {
    Opening *o = opening;
    if (!o->path && o->rank == 0) return USAGE(cx, "the model's path is NULL");
    return settings_parse(cx, o->words, &o->session->settings);
}

static Status read_model(Ctx *cx, void *opening) {
    const Opening *o = opening;
    meshc_session *s = o->session;
    if (s->world.rank != 0) return STATUS_OK;
    LowerOptions requested = s->settings.lowering;
    if (requested.n_ranks && requested.n_ranks != s->world.size)
        return USAGE(cx, "%d ranks are asked for, but the communicator has %d", requested.n_ranks,
                     s->world.size);
    requested.n_ranks = s->world.size;
    requested.resident.tiled = s->settings.tiles;
    const char *save_mesh = s->settings.save_mesh;
    if (save_mesh) TRY(overwrite_note_target(cx, save_mesh, "--save-mesh"));
    TRY(model_open(cx, arena_strdup(&cx->arena, o->path), s->settings.mesh, &requested, &s->model));
    TRY(job_configure(&cx->arena, o->found, &o->share, &s->model));
    return tiles_check_request(cx, &s->model);
}

/* Comes after all reading, when the target is known to be none of the files that were read. */
static Status save_config(Ctx *cx, void *session) {
    const meshc_session *s = session;
    if (s->world.rank != 0) return STATUS_OK;
    return job_save_config(&cx->arena, s->model.options->config, s->settings.save_mesh);
}

static Status join(Ctx *cx, Opening *o) {
    meshc_session *s = o->session;
    if (o->comm != MESHC_NO_MPI) TRY(guest_check(cx, o->comm, &o->rank));
    Status read = ctx_guard(cx, read_settings, o);
    if (o->comm == MESHC_NO_MPI) return read;
    TRY(world_open(&cx->arena, o->comm, &(WorldOptions){s->settings.peer_timeout}, &s->world));
    if (s->world.size > 1) {
        s->finalize_hook = (FinalizeHook){leave, s};
        finalize_hook_register(&s->finalize_hook);
    }
    TRY(world_agree(cx, &s->world, read));
    TRY(agree_on_model(cx, &s->world, o->path, &s->settings));
    if (s->world.size == 1 || s->world.watch) return STATUS_OK;
    if (s->settings.peer_timeout)
        return USAGE(cx, "--peer-timeout needs MPI to be started with MPI_THREAD_MULTIPLE");
    if (o->rank == 0)
        ctx_notice(cx, "MPI was started without MPI_THREAD_MULTIPLE, so a silent rank will go "
                       "unnoticed");
    return STATUS_OK;
}

static Status share_signature(Arena *a, const World *w, Signature *signature) {
    Text frame = {.arena = a};
    if (w->rank == 0) {
        signature->distribution = "";
        Pieces pieces = pack_signature(a, signature);
        for (int i = 0; i < pieces.n; i++)
            text_append(&frame, pieces.at[i].iov_base, pieces.at[i].iov_len);
    }
    const void *bytes = frame.data;
    TRY(world_broadcast(a, w, &bytes, &frame.length));
    const FrameHeader *header = bytes;
    if (w->rank != 0) *signature = unpack_signature(a, &(Frame){*header, (char *)(header + 1)});
    return STATUS_OK;
}

void publish_signature(meshc_session *s) {
    s->inputs = publish_ports(&s->cx.arena, &s->signature, &s->signature.inputs);
    s->outputs = publish_ports(&s->cx.arena, &s->signature, &s->signature.outputs);
}

static Status load_model(Ctx *cx, void *session) {
    meshc_session *s = session;
    return warm_up(cx, s->session, &s->model, &(NamedTensors){0}, false, &s->signature);
}

static Status open_session(Ctx *cx, void *opening) {
    Opening *o = opening;
    meshc_session *s = o->session;
    Arena *a = &cx->arena;
    const World *w = &s->world;
    cx->user = s->notices = notices_new(a);
    cx->on_notice = notices_add;
    TRY(join(cx, o));
    o->share = share_of_host(a, &s->world, s->settings.lowering.threads, false);
    TRY(job_find(a, w, &o->share, &o->found));
    TRY(world_together(cx, w, read_model, o));
    TRY(job_settle(a, &s->world, o->found, s->model.options, &o->share));

    ExecutorOptions options = {.threads = o->share.threads};
    if (s->settings.tuning) TRY(tune_share(cx, w, s->settings.tuning, &options.tuning));
    if (s->settings.save_mesh) TRY(world_together(cx, w, save_config, s));
    s->running = arena_child(a);
    s->session = session_new(s->running, w, &s->model, &options);
    s->per_call = arena_child(a);
    s->repeat.arena = arena_child(a);
    s->latest.arena = arena_child(a);
    s->spare.arena = arena_child(a);
    TRY(session_lead(s->session, &(Leader){load_model, .user = s}));
    TRY(share_signature(a, w, &s->signature));
    TRY(tiles_check_names(a, s->settings.tiles, &s->signature));
    publish_signature(s);
    return STATUS_OK;
}

meshc_status meshc_open(const char *path, int comm, const char *const *options,
                        meshc_session **session) {
    if (!session) return fail_early(MESHC_USAGE, "the place for the session is NULL");
    meshc_session *s = *session = calloc(1, sizeof *s);
    if (!s) return fail_early(MESHC_LOST, "out of memory");
    ctx_init(&s->cx);
    s->world.size = 1;
    meshc_status status = collectively(s, open_session, &(Opening){s, path, comm, options});
    keep_orphaned_notices(status == MESHC_OK ? NULL : s->notices);
    if (status == MESHC_OK) return status;
    meshc_close(s);
    *session = NULL;
    return status;
}

const meshc_port *meshc_input(const meshc_session *session, size_t index) {
    return session ? public_port_at(&session->inputs, index) : NULL;
}

const meshc_port *meshc_output(const meshc_session *session, size_t index) {
    return session ? public_port_at(&session->outputs, index) : NULL;
}

const char *meshc_notice(const meshc_session *session, size_t index) {
    return session ? notices_at(session->notices, index) : orphaned_notice(index);
}
