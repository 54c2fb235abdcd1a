#include "launcher/process/lifeline.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/local_socket.h"
#include "base/text.h"
#include "launcher/process/process.h"

/* SOCKET,NUMBER,HAS_BEGUN,N_ALL_RANKS, and then FIRST,COUNT for each run of ranks. */
#define JOB_VARIABLE "MESHC_WATCHED_JOB"
/* SOCKET,NUMBER. */
#define ENDED_VARIABLE "MESHC_ENDED_JOBS"

enum { MOST_RANKS = 1 << 20 };
enum { STARTERS = 2 }; /* Of a rank: the launcher's daemon, and the shell that runs that. */

const char *lifeline_variable(Arena *a, const JobFacts *f) {
    Text t = {.arena = a};
    text_printf(&t, JOB_VARIABLE "=%s,%d,%d,%d", f->socket, f->number, f->has_begun,
                f->n_all_ranks);
    for (int i = 0, n; i < f->ranks.n; i += n) {
        for (n = 1; i + n < f->ranks.n && f->ranks.at[i + n] == f->ranks.at[i] + n;) n++;
        text_printf(&t, ",%d,%d", f->ranks.at[i], n);
    }
    return t.data;
}

const char *lifeline_ended_variable(Arena *a, const char *socket, int number) {
    return arena_printf(a, ENDED_VARIABLE "=%s,%d", socket, number);
}

static int next_number(char **rest) {
    return *rest ? (int)max_i64(min_i64(strtol(strsep(rest, ","), NULL, 10), INT32_MAX), 0) : 0;
}

static JobFacts read_facts(Arena *a, const char *value) {
    if (!value) return (JobFacts){0};
    char *rest = arena_strdup(a, value);
    JobFacts f = {.socket = strsep(&rest, ",")};
    f.number = next_number(&rest);
    f.has_begun = next_number(&rest);
    f.n_all_ranks = (int)min_i64(next_number(&rest), MOST_RANKS);
    while (rest)
        for (int rank = next_number(&rest), n = next_number(&rest); n-- && rank < f.n_all_ranks;)
            PUSH(a, &f.ranks, rank++);
    return f;
}

JobFacts lifeline_facts(Arena *a) { return read_facts(a, getenv(JOB_VARIABLE)); }

/* It stays open until the process ends. */
static int lifeline = -1;

void lifeline_connect(Arena *a) {
    const char *name = lifeline_facts(a).socket;
    if (name) lifeline = local_connect(name);
}

static void send_byte(char byte) {
    if (lifeline >= 0) send(lifeline, &byte, 1, MSG_NOSIGNAL);
}

void lifeline_tell(JobNews news) {
    static JobNews last;
    if (news != last) send_byte((char)(last = news));
}

void lifeline_conclude(Status status) { send_byte((char)status); }

static bool belongs_to_ended_job(Arena *a, const char *process, const JobFacts *ended) {
    FILE *file = fopen(arena_printf(a, "/proc/%s/environ", process), "re");
    if (!file) return false;
    const char *start = arena_printf(a, JOB_VARIABLE "=%s,", ended->socket), *number = NULL;
    char *entry = NULL;
    size_t room = 0;
    while (!number && getdelim(&entry, &room, '\0', file) > 0) number = after_prefix(entry, start);
    const bool belongs = number && strtol(number, NULL, 10) <= ended->number;
    free(entry);
    fclose(file);
    return belongs;
}

/* Containers that are hosts of their own may still see each other's processes. */
static bool is_on_this_host(Arena *a, const char *process) {
    struct stat ours, its;
    return stat("/proc/self/ns/net", &ours) != 0 ||
           (stat(arena_printf(a, "/proc/%s/ns/net", process), &its) == 0 &&
            its.st_ino == ours.st_ino);
}

/* A stopped rank would keep its memory for good. Its starters are woken, and end by themselves.
 * Other programs are spared: ssh's shared connection, say, inherits the variable and may serve
 * other jobs. */
void lifeline_kill_leftovers(Arena *a) {
    const JobFacts ended = read_facts(a, getenv(ENDED_VARIABLE));
    const Process own = process_look_at(getpid());
    DIR *all = ended.number ? opendir("/proc") : NULL;
    for (const struct dirent *entry; all && (entry = readdir(all));) {
        const pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid <= 0 || !same_text(process_look_at(pid).name, own.name) ||
            !belongs_to_ended_job(a, entry->d_name, &ended) || !is_on_this_host(a, entry->d_name))
            continue;
        pid_t starter = process_look_at(pid).parent;
        kill(pid, SIGKILL);
        for (int i = 0; i < STARTERS && starter > 1; i++) {
            const pid_t next = process_look_at(starter).parent;
            kill(starter, SIGCONT);
            starter = next;
        }
    }
    if (all) closedir(all);
}
