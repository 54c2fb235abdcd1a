#include "launcher/process/roll_call.h"

#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/build.h"
#include "base/text.h"
#include "launcher/process/host.h"
#include "launcher/process/share.h"
#include "launcher/process/subjob.h"
#include "launcher/process/task.h"
#include "launcher/process/topology.h"

#define ANSWER_MARK "meshc answers: "

enum { TICK_MS = 50 };

Launch roll_call_launch(const Launch *launch) {
    static const char *words[] = {"answer"};
    Launch call = *launch;
    call.arguments = (StringVec){.at = words, .n = COUNT_OF(words), .capacity = COUNT_OF(words)};
    return call;
}

const char *roll_call_answer(Arena *a) {
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, HOST_NAME_MAX);
    const cpu_set_t allowed = host_affinity(getppid()); /* The launcher may have bound the rank. */
    return arena_printf(a, ANSWER_MARK "%d %d %d %s %s\n", launcher_task().rank,
                        topology_load(a, &allowed).cores.n, default_ranks_of_host(a), host,
                        this_build);
}

/* The mark need not start its line, since mpirun can be told to put a tag before each. */
bool roll_call_read(const char *line, Answer *out) {
    char *at = strstr(line, ANSWER_MARK);
    if (!at) return false;
    *out = (Answer){.rank = (int)strtol(at + strlen(ANSWER_MARK), &at, 10)};
    out->cores = (int)max_i64(strtol(at, &at, 10), 1);
    out->default_ranks = (int)max_i64(strtol(at, &at, 10), 1);
    at += *at == ' ';
    const size_t length = strcspn(at, " \n");
    if (length >= sizeof out->host) return false;
    memcpy(out->host, at, length);
    out->is_our_build = at[length] && after_prefix(at + length + 1, this_build);
    return true;
}

typedef struct {
    Arena *arena;
    const Launch *launch;
    Answers answers;
    const char *error;
    Subjob job;
} Call;

static void take_line(void *call, const char *line) {
    Call *c = call;
    Answer answer;
    const char *error = after_prefix(line, c->launch->error_prefix);
    if (roll_call_read(line, &answer))
        PUSH(c->arena, &c->answers, answer);
    else if (error)
        c->error = arena_strndup(c->arena, error, strcspn(error, "\n"));
    else
        c->launch->relay(line, strlen(line));
}

static int compare_ranks(const void *a, const void *b) {
    return ((const Answer *)a)->rank - ((const Answer *)b)->rank;
}

Status roll_call_all(Arena *a, const Launch *launch, double seconds, Answers *out) {
    Call *c = NEW(a, Call);
    *c = (Call){.arena = a, .launch = launch, .job = {.on_line = take_line, .user = c}};
    const Launch call = roll_call_launch(launch);
    TRY(subjob_start(a->cx, &c->job, &call, NULL, NULL));
    for (int ticks = 0; !subjob_poll(&c->job);) {
        ticks += poll(&(struct pollfd){c->job.output, POLLIN}, 1, TICK_MS) == 0;
        if (ticks * TICK_MS > seconds * 1e3) subjob_kill(&c->job);
    }
    if (c->job.is_killed)
        return FAIL(a->cx, STATUS_FAILED, NO_LOC,
                    "not all hosts have answered within %g s; check them and their network",
                    seconds);
    if (c->job.code || !c->answers.n)
        return FAIL(a->cx, c->job.code == STATUS_REFUSED ? STATUS_REFUSED : STATUS_FAILED, NO_LOC,
                    "%s", c->error ? c->error : "mpirun has ended, and no host has answered");
    qsort(c->answers.at, (size_t)c->answers.n, sizeof(Answer), compare_ranks);
    *out = c->answers;
    return STATUS_OK;
}
