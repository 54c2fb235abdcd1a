#include "launcher/process/host_list.h"

#include <limits.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/files/data_file.h"
#include "base/files/descriptor.h"
#include "base/text.h"
#include "launcher/process/mpi_settings.h"

enum { MAX_HOST_FILE_BYTES = 1 << 20, MAX_SLOTS = 1 << 16 };

#define BLANKS " \t\r"
/* They would mean something to a host file, or to the shell through which a launcher logs in. */
#define NOT_IN_NAMES BLANKS "\n#=;&|<>()$`'\"\\"

static ListedHost *find_host(const HostList *list, const char *name) {
    for (int i = 0; i < list->n; i++)
        if (same_text(list->at[i].name, name)) return &list->at[i];
    return NULL;
}

/* A host that is named again has the slots of both mentions. */
static void add_host(Arena *a, HostList *list, ListedHost host) {
    ListedHost *known = find_host(list, host.name);
    if (known)
        known->slots = (int)min_i64(max_i64(known->slots, 1) + max_i64(host.slots, 1), MAX_SLOTS);
    else
        PUSH(a, list, host);
}

static Status read_slots(Ctx *cx, Loc loc, const char *text, ListedHost *host) {
    char *end;
    const long slots = strtol(text, &end, 10);
    if (*end || slots < 1 || slots > MAX_SLOTS)
        return REFUSE(cx, loc, "host %s must have from 1 to %d slots, but has \"%s\"", host->name,
                      MAX_SLOTS, text);
    host->slots = (int)slots;
    return STATUS_OK;
}

/* NAME or NAME:SLOTS. An IPv6 address has more colons. */
static Status read_name(Ctx *cx, Loc loc, char *word, ListedHost *out) {
    *out = (ListedHost){.name = word, .settings = ""};
    if (!*word || strchr("+^!-", *word) || strpbrk(word, NOT_IN_NAMES))
        return REFUSE(cx, loc, "\"%s\" is no host's name; name each host to use", word);
    char *colon = strchr(word, ':');
    if (!colon || colon != strrchr(word, ':')) return STATUS_OK;
    *colon = '\0';
    return same_text(colon + 1, "*") ? STATUS_OK : read_slots(cx, loc, colon + 1, out);
}

/* Drops the comment, and the blanks round each "=". */
static void tidy_line(char *line) {
    char *to = line;
    for (const char *at = line; *at && *at != '#'; at++) {
        const bool is_blank = strchr(BLANKS, *at);
        if (!is_blank || !((to > line && to[-1] == '=') || at[strspn(at, BLANKS)] == '='))
            *to++ = *at;
    }
    *to = '\0';
}

static Status read_line(Arena *a, Loc loc, char *line, HostList *list) {
    tidy_line(line);
    char *rest = NULL, *word = strtok_r(line, BLANKS, &rest);
    if (!word) return STATUS_OK;
    ListedHost host;
    TRY(read_name(a->cx, loc, word, &host));
    while ((word = strtok_r(NULL, BLANKS, &rest))) {
        const char *key = arena_strndup(a, word, strcspn(word, "=")), *value = strchr(word, '=');
        const bool is_most = has_word("max_slots max-slots slots_max slots-max", key);
        if (value && (has_word("slots count cpu", key) || (is_most && !host.slots)))
            TRY(read_slots(a->cx, loc, value + 1, &host));
        else if (!is_most)
            host.settings = arena_printf(a, "%s %s", host.settings, word);
    }
    if (!host.slots && !is_open_mpi) host.slots = 1;
    add_host(a, list, host);
    return STATUS_OK;
}

static Status read_file(Arena *a, const char *path, HostList *list) {
    char *lines;
    size_t length;
    TRY(read_whole_file(a, path, MAX_HOST_FILE_BYTES, &lines, &length));
    for (Loc loc = {.file = path, .line = 1}; lines; loc.line++)
        TRY(read_line(a, loc, strsep(&lines, "\n"), list));
    return STATUS_OK;
}

/* What the names leave open comes from the host file. */
static Status read_names(Arena *a, const char *names, const HostList *filed, HostList *list) {
    for (char *rest = arena_strdup(a, names); rest;) {
        char *word = strsep(&rest, ",");
        const bool states_slots = strchr(word, ':');
        ListedHost host;
        TRY(read_name(a->cx, NO_LOC, word, &host));
        const ListedHost *known = find_host(filed, host.name);
        if (known) host.settings = known->settings;
        if (!states_slots) host.slots = 1;
        add_host(a, list, host);
    }
    return STATUS_OK;
}

static const char *default_file(void) {
    static const char *const schedulers[] = {"SLURM_JOB_ID", "PBS_NODEFILE", "LSB_JOBID",
                                             "PE_HOSTFILE"};
    for (int i = 0; i < COUNT_OF(schedulers); i++)
        if (getenv(schedulers[i])) return NULL;
    const char *path = getenv(is_open_mpi ? "OMPI_MCA_orte_default_hostfile" : "HYDRA_HOST_FILE");
    if (!path && is_open_mpi) path = getenv("PRTE_MCA_prte_default_hostfile");
    return path && *path && !same_text(path, "none") ? path : NULL;
}

/* Of an argument such as -host or --host=a. Empty for a word without a dash. */
static const char *argument_name(Arena *a, const char *word) {
    const char *name = word + strspn(word, "-");
    return name == word ? "" : arena_strndup(a, name, strcspn(name, "="));
}

/* Moves `*i` past the value, if that is a word of its own. */
static const char *argument_value(StringVec words, int *i) {
    const char *joined = strchr(words.at[*i], '=');
    return joined ? joined + 1 : *i + 1 < words.n ? words.at[++*i] : "";
}

static void put_quoted(Text *t, const char *word) {
    text_put(t, *word ? " " : " ''");
    for (; *word; word++) {
        if (strchr(" \t\n\v\f\r'\"\\", *word)) text_put(t, "\\");
        text_append(t, word, 1);
    }
}

#define NAMING_ARGUMENTS "H host hosts hostlist"
#define FILE_ARGUMENTS "f hostfile machinefile default-hostfile"

bool host_list_has_argument(Arena *a, const Launch *launch, const char *names) {
    StringVec words = {0};
    if (!launch->extra || mpirun_split_words(a, launch->extra, &words) != STATUS_OK) return false;
    for (int i = 0; i < words.n; i++) {
        const char *name = argument_name(a, words.at[i]);
        if (*name && has_word(names, name)) return true;
    }
    return false;
}

bool host_list_is_given(Arena *a, const Launch *launch) {
    return launch->hostfile ||
           host_list_has_argument(a, launch, NAMING_ARGUMENTS " " FILE_ARGUMENTS);
}

Status host_list_read(Arena *a, const Launch *launch, HostList *out, Launch *rest) {
    StringVec words = {0}, names = {0};
    if (launch->extra) TRY(mpirun_split_words(a, launch->extra, &words));
    const char *path = launch->hostfile;
    Text others = {.arena = a};
    for (int i = 0; i < words.n; i++) {
        const char *name = argument_name(a, words.at[i]);
        if (*name && has_word(NAMING_ARGUMENTS, name))
            PUSH(a, &names, argument_value(words, &i));
        else if (*name && has_word(FILE_ARGUMENTS, name))
            path = argument_value(words, &i);
        else
            put_quoted(&others, words.at[i]);
    }
    *rest = *launch;
    rest->hostfile = NULL;
    rest->extra = others.data;

    HostList filed = {0};
    if (path || default_file()) TRY(read_file(a, path ? path : default_file(), &filed));
    if (path && !filed.n) return REFUSE(a->cx, FILE_LOC(path), "names no host");
    *out = names.n ? (HostList){0} : filed;
    for (int i = 0; i < names.n; i++) TRY(read_names(a, names.at[i], &filed, out));
    return STATUS_OK;
}

const char *host_list_mapping_argument(Arena *a, const Launch *launch) {
    static const char *const policies[] = {"node", "ppr", "seq", "rankfile", "span", "nolocal"};
    StringVec words = {0};
    if (!launch->extra || mpirun_split_words(a, launch->extra, &words) != STATUS_OK) return NULL;
    for (int i = 0; i < words.n; i++) {
        const char *word = words.at[i], *name = argument_name(a, word);
        if (!*name) continue;
        if (has_word("N npernode npersocket pernode bynode ppn rr rf rankfile nolocal", name))
            return word;
        const char *policy = has_word("map-by rank-by", name) ? argument_value(words, &i) : "";
        for (int k = 0; k < COUNT_OF(policies); k++)
            if (strcasestr(policy, policies[k])) return arena_printf(a, "--%s %s", name, policy);
    }
    return NULL;
}

const char *host_list_line(Arena *a, const ListedHost *host, int slots) {
    return arena_printf(a, "%s%s%d%s\n", host->name, is_open_mpi ? " slots=" : ":", slots,
                        host->settings);
}

static void close_file(void *file) { close_once(file); }

Status host_list_use(Arena *a, const char *text, Launch *launch) {
    int *file = NEW(a, int);
    *file = -1;
    arena_defer(a, close_file, file);
    *file = memfd_create("hosts", MFD_CLOEXEC);
    if (*file < 0 || !write_all(*file, text, strlen(text)))
        return FAIL(a->cx, STATUS_FAILED, NO_LOC, "cannot make a host file: %s", strerror(errno));
    launch->hostfile = arena_printf(a, "/proc/%d/fd/%d", (int)getpid(), *file);
    return STATUS_OK;
}

Status host_list_keep_pipe(Arena *a, Launch *launch) {
    struct stat info;
    if (!launch->hostfile || stat(launch->hostfile, &info) != 0 || !S_ISFIFO(info.st_mode))
        return STATUS_OK;
    char *text;
    size_t length;
    TRY(read_whole_file(a, launch->hostfile, MAX_HOST_FILE_BYTES, &text, &length));
    return host_list_use(a, text, launch);
}
