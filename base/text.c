#include "base/text.h"

#include <ctype.h>
#include <fnmatch.h>
#include <limits.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>

static char *reserve(Text *t, size_t extra) {
    if (t->length + extra + 1 > t->capacity) {
        t->capacity = 2 * (t->length + extra) + 32;
        char *grown = arena_alloc(t->arena, t->capacity, 1);
        if (t->length) memcpy(grown, t->data, t->length);
        t->data = grown;
    }
    return t->data + t->length;
}

void text_append(Text *t, const char *bytes, size_t length) {
    char *end = reserve(t, length);
    if (length) memcpy(end, bytes, length);
    end[length] = '\0';
    t->length += length;
}

void text_put(Text *t, const char *string) { text_append(t, string, strlen(string)); }

void text_printf(Text *t, const char *format, ...) {
    char brief[128];
    va_list args;
    va_start(args, format);
    int length = vsnprintf(brief, sizeof brief, format, args);
    va_end(args);
    if (length < 0) return;
    if ((size_t)length < sizeof brief) {
        text_append(t, brief, (size_t)length);
        return;
    }
    char *end = reserve(t, (size_t)length);
    va_start(args, format);
    vsnprintf(end, (size_t)length + 1, format, args);
    va_end(args);
    t->length += (size_t)length;
}

bool glob_matches(const char *glob, const char *name) {
    return same_text(glob, name) || fnmatch(glob, name, 0) == 0;
}

enum { MAX_COMPARED = 128 };

/* A name that holds the typed one, as "input_ids" does "ids", is further
 * than two slips of the finger, and nearer than three. */
enum { PART_COST = 5, SHORTEST_PART = 3 };

/* In lower case, with each set of a glob as `?`. Returns the length. */
static int simplify(const char *name, bool is_glob, char to[MAX_COMPARED]) {
    int n = 0;
    for (; *name && n < MAX_COMPARED; name++) {
        const char *close = is_glob && *name == '[' ? strchr(name, ']') : NULL;
        to[n++] = (char)(close ? '?' : tolower((unsigned char)*name));
        if (close) name = close;
    }
    return n;
}

/* A swap of neighbours is one edit. In `a`, `*` and `?` match as in a glob. */
static int edit_distance(const char *a, int n_a, const char *b, int n_b) {
    int rows[3][MAX_COMPARED + 1] = {{0}};
    for (int j = 0; j <= n_b; j++) rows[0][j] = j;
    for (int i = 1; i <= n_a; i++) {
        int *row = rows[i % 3], gap = a[i - 1] != '*';
        const int *above = rows[(i + 2) % 3], *two_above = rows[(i + 1) % 3];
        row[0] = above[0] + gap;
        for (int j = 1; j <= n_b; j++) {
            bool differs = a[i - 1] != b[j - 1] && a[i - 1] != '?';
            int64_t best = min_i64(above[j - 1] + differs, min_i64(above[j], row[j - 1]) + gap);
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = min_i64(best, two_above[j - 2] + 1);
            row[j] = (int)best;
        }
    }
    return rows[n_a % 3][n_b];
}

void nearest_offer(Nearest *n, const char *candidate) {
    char typed[MAX_COMPARED], name[MAX_COMPARED];
    int n_typed = simplify(n->typed, true, typed), n_name = simplify(candidate, false, name);
    int n_stars = 0;
    for (int i = 0; i < n_typed; i++) n_stars += typed[i] == '*';
    int edits = edit_distance(typed, n_typed, name, n_name);
    int64_t allowed = n_stars ? (n_typed - n_stars) / 3 : max_i64(1, max_i64(n_typed, n_name) / 2);
    int cost = edits <= allowed ? ONE_SLIP * edits : INT_MAX;
    if (n_typed >= SHORTEST_PART && memmem(name, (size_t)n_name, typed, (size_t)n_typed))
        cost = (int)min_i64(cost, PART_COST);
    bool shorter = n->best && cost == PART_COST && strlen(candidate) < strlen(n->best);
    if (cost == INT_MAX || (n->best && cost >= n->cost + shorter)) return;
    n->best = candidate;
    n->cost = cost;
}

const char *nearest_hint(Arena *a, const Nearest *n) {
    return n->best ? arena_printf(a, "; did you mean \"%s\"?", n->best) : "";
}

bool glob_search_offer(Arena *a, GlobSearch *s, const char *name, bool exact_only) {
    bool matches = exact_only ? same_text(s->glob, name) : glob_matches(s->glob, name);
    s->matched |= matches;
    if (!s->matched && !(exact_only && glob_matches(s->glob, name))) PUSH(a, &s->missed, name);
    return matches;
}

GlobSearch *glob_searches(Arena *a, StringVec globs) {
    GlobSearch *searches = NEW_ARRAY(a, GlobSearch, globs.n);
    for (int i = 0; i < globs.n; i++) searches[i].glob = globs.at[i];
    return searches;
}

const char *glob_search_hint(Arena *a, const GlobSearch *s) {
    Nearest nearest = {.typed = s->glob};
    for (int i = 0; i < s->missed.n; i++) nearest_offer(&nearest, s->missed.at[i]);
    return nearest.best ? nearest_hint(a, &nearest) : "; `meshc explain --names` lists the names";
}

void format_bytes(char to[BYTES_TEXT_BYTES], double bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
    int unit = 0;
    for (; bytes >= 1024 && unit < COUNT_OF(units) - 1; unit++) bytes /= 1024;
    snprintf(to, BYTES_TEXT_BYTES, "%.*f %s", unit ? 1 : 0, bytes, units[unit]);
}

const char *bytes_text(Arena *a, double bytes) {
    char text[BYTES_TEXT_BYTES];
    format_bytes(text, bytes);
    return arena_strdup(a, text);
}

double parse_float(const char *text, char **end, bool single) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0); /* A constant: cannot fail. */
    double value = single ? strtof_l(text, end, plain) : strtod_l(text, end, plain);
    freelocale(plain);
    return value;
}
