#include "launcher/process/leftovers.h"

#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* A handler may read one at any time, so none is ever freed. They are used again. */
typedef struct Leftover {
    struct Leftover *next;
    atomic_bool is_used;
    char path[PATH_MAX];
} Leftover;

static _Atomic(Leftover *) all;

void leftovers_remove(void) {
    for (Leftover *l = all; l; l = l->next)
        if (l->is_used) unlink(l->path);
}

static void remove_and_end(int number) {
    leftovers_remove();
    raise(number);
}

static void handle_signals(void) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    const struct sigaction once = {.sa_handler = remove_and_end, .sa_flags = SA_RESETHAND};
    for (int i = 0; i < COUNT_OF(numbers); i++) {
        struct sigaction now;
        if (sigaction(numbers[i], NULL, &now) == 0 && now.sa_handler == SIG_DFL)
            sigaction(numbers[i], &once, NULL);
    }
}

static void release(void *leftover) { ((Leftover *)leftover)->is_used = false; }

void leftover_add(Arena *a, const char *path) {
    if (!all) handle_signals();
    Leftover *l = all;
    while (l && l->is_used) l = l->next;
    if (!l) {
        l = calloc(1, sizeof *l);
        if (!l) return; /* The file is then removed only in the usual ways. */
        l->next = all;
        all = l;
    }
    arena_defer(a, release, l);
    snprintf(l->path, sizeof l->path, "%s", path);
    l->is_used = true;
}
