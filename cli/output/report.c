#include "cli/output/report.h"

#include <errno.h>
#include <stdio.h>
#include <xxhash.h>

#include "base/source.h"

void report_error(Ctx *cx) {
    source_quote(cx);
    if (cx->message[0]) fprintf(stderr, ERROR_PREFIX "%s\n", cx->message);
    cx->message[0] = '\0';
}

void report_notice(void *user, const char *text) {
    (void)user;
    fprintf(stderr, "meshc: note: %s\n", text);
}

void report_notice_once(void *user, const char *text) {
    static uint64_t recent[64];
    static unsigned count;
    uint64_t hash = XXH3_64bits(text, strlen(text));
    for (int i = 0; i < COUNT_OF(recent); i++)
        if (recent[i] == hash) return;
    recent[count++ % COUNT_OF(recent)] = hash;
    report_notice(user, text);
}

Status flush_output(Ctx *cx) {
    if (fflush(stdout) == 0 && !ferror(stdout)) return STATUS_OK;
    return FAIL(cx, STATUS_FAILED, NO_LOC, "cannot write to standard output: %s", strerror(errno));
}

Status print_json(Ctx *cx, json_t *document) {
    if (!document) return FAIL(cx, STATUS_FAILED, NO_LOC, "out of memory");
    json_dumpf(document, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(9));
    json_decref(document);
    putchar('\n');
    return STATUS_OK;
}

const char *distribution_text(Arena *a, const Compiled *compiled) {
    int n_ranks = compiled->lowered->assignment.n;
    Text t = {.arena = a};
    text_printf(&t, "%d rank%s", n_ranks, plural(n_ranks));
    if (n_ranks > 1 && !strategy_is_auto(compiled->placement.split))
        text_printf(&t, ", split %s", strategy_text(a, compiled->placement.split));
    if (compiled->placement.microbatches > 1)
        text_printf(&t, ", %d micro-batches", compiled->placement.microbatches);
    return text_string(&t);
}

const char *numbers_text(Arena *a, IntVec numbers) {
    Text t = {.arena = a};
    for (int i = 0, end; i < numbers.n; i = end) {
        for (end = i + 1; end < numbers.n && numbers.at[end] == numbers.at[i] + end - i;) end++;
        text_printf(&t, "%s%d", i ? ", " : "", numbers.at[i]);
        if (end > i + 1) text_printf(&t, "-%d", numbers.at[end - 1]);
    }
    return text_string(&t);
}

const char *ranks_text(Arena *a, const Module *m, const Mesh *mesh) {
    IntVec ranks = {0};
    for (int i = 0; i < mesh->n_devices; i++) PUSH(a, &ranks, m->assignment.at[mesh->devices[i]]);
    return numbers_text(a, ranks);
}
