#include "launcher/process/roster.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "base/text.h"
#include "launcher/process/host_list.h"
#include "launcher/process/lifeline.h"
#include "launcher/process/roll_call.h"
#include "launcher/process/subjob.h"

/* How long a host may take to answer after the others have: the peer timeout, within these bounds,
 * or the third if the rest are too few. The third also holds before the first job, since a first
 * login may be slow, and a data set would do without the host until the next loss. */
enum { LEAST_PATIENCE_MS = 2000, MOST_PATIENCE_MS = 4000, LONG_PATIENCE_MS = 10000 };

/* Between questions to a lost host. The pause grows with the time that it has been away. */
enum { SHORTEST_PAUSE_MS = 500, LONGEST_PAUSE_MS = 10000, ABSENCE_PER_PAUSE = 8 };

/* How long a lost host must answer until it is used again. An hour's work clears its record. */
enum { FIRST_PROBATION_MS = 1000, PROBATION_GROWTH = 4, LONGEST_PROBATION_MS = 3600000 };
enum { FORGIVEN_AFTER_MS = 3600000 };

typedef enum { HOST_IN_DOUBT, HOST_PRESENT, HOST_LOST } Presence;

typedef struct {
    ListedHost listed;
    int n_ranks;
    Presence presence;
    double since;         /* When it was last lost, or taken back. */
    bool is_used, is_new; /* By the last job; and not by the one before. */
    int n_losses, n_blames;

    Subjob question;
    double asked_at, due_at;
    bool is_awaited, has_answered; /* In that question. */
    bool is_overdue;               /* Lost, and without a word since the last doubt. */
    int n_misses;                  /* In a row. */
    Answer answer;                 /* The last one; zero before that. */
    double answered_at, answering_since;
    char complaint[200], reason[200]; /* The launcher's first line; why it counts as lost. */
} Host;

struct Roster {
    Arena *brief;
    RosterOptions options;
    Host *hosts;
    int n_hosts;
    bool is_dealt;
    int ended_job;
    Host *blamed;
    double now, last_answer_at;
};

#define EACH_HOST(h, r) for (Host *h = (r)->hosts; h < (r)->hosts + (r)->n_hosts; h++)

/* ---- Ranks */

/* A host that has never answered is taken to be like the first. */
static int room_of(const Roster *r, const Host *h) {
    const Launch *l = &r->options.launch;
    const Answer *answer = h->answer.cores ? &h->answer : &r->hosts[0].answer;
    if (l->ranks_per_host) return l->ranks_per_host;
    if (!l->n_ranks) return answer->default_ranks;
    return h->listed.slots ? h->listed.slots : answer->cores;
}

/* As mpirun would: the hosts fill up in their order, and share what is then left over. */
static void deal_ranks(Roster *r) {
    const int wanted = r->options.launch.n_ranks;
    int left = wanted ? wanted : INT_MAX;
    EACH_HOST(h, r) left -= h->n_ranks = (int)min_i64(room_of(r, h), left);
    for (int i = 0; wanted && i < left; i++) r->hosts[i % r->n_hosts].n_ranks++;
}

static double probation_ms(const Host *h) {
    return fmin(FIRST_PROBATION_MS * pow(PROBATION_GROWTH, h->n_losses - 1), LONGEST_PROBATION_MS);
}

static bool is_usable(const Host *h, bool needed) {
    if (h->presence != HOST_LOST) return h->presence == HOST_PRESENT;
    return h->answered_at - h->answering_since >= (needed ? 0 : probation_ms(h));
}

int roster_ranks(const Roster *r, bool needed) {
    int n = 0;
    EACH_HOST(h, r) n += is_usable(h, needed) ? h->n_ranks : 0;
    return is_usable(r->hosts, needed) ? n : 0;
}

int roster_all_ranks(const Roster *r) {
    int n = 0;
    EACH_HOST(h, r) n += h->n_ranks;
    return n;
}

static bool has_enough(const Roster *r) { return roster_ranks(r, true) >= r->options.min_ranks; }

bool roster_is_settled(const Roster *r) {
    const bool is_short = !has_enough(r);
    EACH_HOST(h, r) {
        if (h->presence == HOST_IN_DOUBT || (is_short && h->is_overdue)) return false;
    }
    return true;
}

bool roster_misses_used_host(const Roster *r) {
    EACH_HOST(h, r) {
        if (h->is_used && h->presence == HOST_LOST) return true;
    }
    return false;
}

Launch roster_take(Arena *a, Roster *r, bool needed, const char **hosts, IntVec *ranks) {
    Text lines = {.arena = a};
    *ranks = (IntVec){0};
    int first = 0;
    EACH_HOST(h, r) {
        const bool is_used = h->n_ranks && is_usable(h, needed);
        h->is_new = is_used && !h->is_used;
        h->is_used = is_used;
        if (is_used && h->presence == HOST_LOST) h->since = r->now;
        if (is_used) {
            h->presence = HOST_PRESENT;
            h->is_awaited = h->is_overdue = false;
            h->n_misses = 0;
            text_put(&lines, host_list_line(a, &h->listed, h->n_ranks));
            for (int i = 0; i < h->n_ranks; i++) PUSH(a, ranks, first + i);
        }
        first += h->n_ranks;
    }
    *hosts = lines.data;
    Launch launch = r->options.launch;
    launch.n_ranks = ranks->n;
    launch.ranks_per_host = 0;
    return launch;
}

const char *roster_missing_text(Arena *a, const Roster *r, bool needed) {
    Text t = {.arena = a};
    EACH_HOST(h, r) {
        if (h->presence == HOST_LOST && !is_usable(h, needed) && (h->n_ranks || h == r->hosts))
            text_printf(&t, "%shost %s (%s)", t.length ? ", " : "", h->listed.name, h->reason);
    }
    return text_string(&t);
}

/* ---- Losses */

static void forgive_if_due(const Roster *r, Host *h) {
    if (r->now - h->since < FORGIVEN_AFTER_MS) return;
    h->n_losses = h->n_blames = 0;
    h->since = r->now;
}

static void lose(const Roster *r, Host *h, const char *reason) {
    if (h->presence != HOST_LOST) {
        forgive_if_due(r, h);
        h->n_losses++;
        h->since = r->now;
    }
    h->presence = HOST_LOST;
    h->answering_since = INFINITY;
    snprintf(h->reason, sizeof h->reason, "%s", reason);
}

void roster_dismiss_newcomers(Roster *r) {
    EACH_HOST(h, r) {
        if (h->is_new) lose(r, h, "a job with it has failed");
    }
}

void roster_blame(Roster *r, int silent_rank, bool did_work) {
    if (did_work) r->blamed = NULL;
    int rank = silent_rank;
    EACH_HOST(h, r) {
        if (h->is_used && rank >= 0 && (rank -= h->n_ranks) < 0) r->blamed = h;
    }
    Host *h = r->blamed;
    if (!h || h == r->hosts || !h->is_used) return;
    forgive_if_due(r, h);
    if (++h->n_blames > 1) lose(r, h, "its ranks keep falling silent");
}

void roster_doubt(Roster *r, int ended_job) {
    r->ended_job = ended_job;
    EACH_HOST(h, r) {
        if (h->is_awaited) subjob_kill(&h->question);
        h->is_awaited = false;
        h->due_at = r->now;
        if (h->presence == HOST_LOST)
            h->is_overdue = true;
        else
            h->presence = HOST_IN_DOUBT;
    }
}

/* ---- Questions */

static void take_line(void *host, const char *line) {
    Host *h = host;
    if (roll_call_read(line, &h->answer))
        h->has_answered = true;
    else if (!h->complaint[0] && line[strspn(line, "- \n")])
        snprintf(h->complaint, sizeof h->complaint, "%.*s", (int)strcspn(line, "\r\n"), line);
}

static Status ask(Roster *r, Host *h) {
    Launch launch = roll_call_launch(&r->options.launch);
    launch.n_ranks = 1;
    launch.ranks_per_host = 0;
    if (!h->is_awaited) h->asked_at = r->now;
    h->is_awaited = true;
    h->has_answered = false;
    h->complaint[0] = '\0';
    return subjob_start(r->brief->cx, &h->question, &launch,
                        host_list_line(r->brief, &h->listed, r->is_dealt ? h->n_ranks : 1),
                        lifeline_ended_variable(r->brief, r->options.socket, r->ended_job));
}

/* The first host shows how long a launch takes just now, so the others' time starts after it. */
static double deadline_of(const Roster *r, const Host *h) {
    enum { MOST_EXTRA_SECONDS = 16 };
    const double timeout = r->options.peer_timeout * 1e3;
    const double patience = fmin(fmax(timeout, LEAST_PATIENCE_MS), MOST_PATIENCE_MS);
    if (h == r->hosts) return h->asked_at + timeout + LONG_PATIENCE_MS;
    if (h->presence == HOST_LOST)
        return h->asked_at + patience + 1e3 * (double)min_i64(h->n_misses, MOST_EXTRA_SECONDS);
    if (r->hosts[0].presence == HOST_IN_DOUBT) return INFINITY;
    const bool hurries = r->is_dealt && has_enough(r);
    return fmax(h->asked_at, r->last_answer_at) + (hurries ? patience : LONG_PATIENCE_MS);
}

/* `reason` is NULL for a good answer. */
static void close_question(Roster *r, Host *h, const char *reason) {
    if (reason) {
        lose(r, h, reason);
    } else if (h->presence == HOST_LOST) {
        h->answering_since = fmin(h->answering_since, r->now);
        h->answered_at = r->now;
    } else {
        h->presence = HOST_PRESENT;
        r->last_answer_at = r->now;
    }
    h->n_misses = reason ? h->n_misses + 1 : 0;
    h->is_awaited = h->is_overdue = false;
    h->due_at = r->now + fmin(fmax((r->now - h->since) / ABSENCE_PER_PAUSE, SHORTEST_PAUSE_MS),
                              LONGEST_PAUSE_MS);
}

/* An answer counts once its launch has ended: Open MPI's daemons on one host can remove their
 * common folder under one another. For that reason too, a host in doubt gets a second try. */
static Status follow_question(Roster *r, Host *h) {
    const bool has_ended = subjob_poll(&h->question);
    const bool is_late = !has_ended && r->now > deadline_of(r, h);
    if (is_late) subjob_kill(&h->question);
    if (!h->is_awaited || (!has_ended && !is_late)) return STATUS_OK;
    const char *error = after_prefix(h->complaint, r->options.launch.error_prefix);
    if (h->has_answered)
        close_question(r, h, h->answer.is_our_build ? NULL : "it runs another build of meshc");
    else if (is_late)
        close_question(r, h, "no answer");
    else if (h->presence == HOST_IN_DOUBT && h->n_misses++ == 0)
        return ask(r, h);
    else
        close_question(r, h, error ? error : h->complaint[0] ? h->complaint : "mpirun has failed");
    return STATUS_OK;
}

static Status fix_ranks(Roster *r) {
    Ctx *cx = r->brief->cx;
    r->is_dealt = true;
    while (r->n_hosts > 1 && !r->hosts[r->n_hosts - 1].n_ranks)
        subjob_stop(&r->hosts[--r->n_hosts].question);
    const Host *first = r->hosts;
    char own[HOST_NAME_MAX + 1] = "";
    gethostname(own, HOST_NAME_MAX);
    if (first->presence != HOST_PRESENT)
        return FAIL(cx, STATUS_FAILED, NO_LOC, "cannot start a rank on the first host, %s: %s",
                    first->listed.name, first->reason);
    if (!same_text(first->answer.host, own))
        return REFUSE(cx, NO_LOC,
                      "with --min-ranks, rank 0 must run where meshc was started, on %s, but the "
                      "first host is %s; name this one first",
                      own, first->listed.name);
    if (r->options.min_ranks <= roster_all_ranks(r)) return STATUS_OK;
    return FAIL(cx, STATUS_USAGE, NO_LOC, "--min-ranks %d is more than the %d rank%s of this job",
                r->options.min_ranks, roster_all_ranks(r), plural(roster_all_ranks(r)));
}

Status roster_step(Roster *r, double now) {
    r->now = now;
    arena_reset(r->brief);
    EACH_HOST(h, r) {
        if (!r->is_dealt) deal_ranks(r);
        TRY(follow_question(r, h));
        const bool is_wanted = h->presence == HOST_IN_DOUBT || h->is_overdue ||
                               (h->presence == HOST_LOST && r->options.keeps_asking);
        if (is_wanted && !h->question.pid && now >= h->due_at) TRY(ask(r, h));
    }
    if (r->is_dealt) return STATUS_OK;
    deal_ranks(r);
    return roster_is_settled(r) ? fix_ranks(r) : STATUS_OK;
}

int roster_waits(const Roster *r, struct pollfd *out) {
    int n = 0;
    EACH_HOST(h, r) {
        if (h->question.pid) out[n++] = (struct pollfd){.fd = h->question.output, .events = POLLIN};
    }
    return n;
}

/* ---- The start and the end */

/* Under a scheduler, or with no host named, only the launcher knows where the ranks go. */
static Status ask_launcher(Arena *a, RosterOptions *o, HostList *out) {
    Answers answers;
    TRY(roll_call_all(a, &o->launch, o->peer_timeout + LONG_PATIENCE_MS / 1e3, &answers));
    for (int rank = 0, i; rank < answers.n; rank++) {
        const char *name = answers.at[rank].host;
        for (i = 0; i < out->n && !same_text(out->at[i].name, name);) i++;
        if (i == out->n) PUSH(a, out, (ListedHost){.name = name, .settings = ""});
        out->at[i].slots++;
    }
    char own[HOST_NAME_MAX + 1] = "";
    gethostname(own, HOST_NAME_MAX);
    /* Which needs no name service. */
    if (out->n == 1 && same_text(out->at[0].name, own)) out->at[0].name = "localhost";
    o->launch.n_ranks = answers.n;
    o->launch.ranks_per_host = 0;
    return STATUS_OK;
}

/* Those that have answered are about to end by themselves. */
static void end_questions(void *roster) {
    const Roster *r = roster;
    EACH_HOST(h, r) {
        if (!h->has_answered) subjob_kill(&h->question);
    }
    EACH_HOST(h, r) subjob_stop(&h->question);
}

Status roster_open(Arena *a, const RosterOptions *options, Roster **out) {
    Roster *r = *out = NEW(a, Roster);
    *r = (Roster){.brief = arena_child(a), .options = *options};
    const Launch *l = &r->options.launch;
    const char *mapping = host_list_mapping_argument(a, l);
    if (mapping)
        return FAIL(a->cx, STATUS_USAGE, NO_LOC,
                    "with --min-ranks, meshc gives each host its ranks; leave %s out of "
                    "--mpirun-args, and use --ranks-per-host or the hosts' slots",
                    mapping);
    HostList list;
    TRY(host_list_read(a, &options->launch, &list, &r->options.launch));
    if (!list.n) TRY(ask_launcher(a, &r->options, &list));
    if (list.n > MAX_WATCHED_HOSTS)
        return REFUSE(a->cx, NO_LOC, "--min-ranks takes at most %d hosts, but there are %d",
                      MAX_WATCHED_HOSTS, list.n);
    if (l->ranks_per_host && l->n_ranks > (int64_t)l->ranks_per_host * list.n)
        return FAIL(a->cx, STATUS_USAGE, NO_LOC,
                    "%d ranks do not fit on %d host%s with --ranks-per-host %d", l->n_ranks, list.n,
                    plural(list.n), l->ranks_per_host);
    r->hosts = NEW_ARRAY(a, Host, list.n);
    r->n_hosts = list.n;
    EACH_HOST(h, r) {
        h->listed = list.at[h - r->hosts];
        h->question.on_line = take_line;
        h->question.user = h;
    }
    arena_defer(a, end_questions, r);
    return STATUS_OK;
}
