#include "base/text.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>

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

/* Edit distance, ignoring case, with a swap of neighbours counted as one edit. */
static int edit_distance(const char *a, int n_a, const char *b, int n_b) {
    int rows[3][MAX_COMPARED + 1] = {{0}};
    for (int i = 0; i <= n_a; i++) {
        int *row = rows[i % 3];
        const int *above = rows[(i + 2) % 3], *two_above = rows[(i + 1) % 3];
        for (int j = 0; j <= n_b; j++) {
            if (i == 0 || j == 0) {
                row[j] = i + j;
                continue;
            }
            bool differs = tolower((unsigned char)a[i - 1]) != tolower((unsigned char)b[j - 1]);
            int64_t best = min_i64(above[j - 1] + differs, min_i64(above[j], row[j - 1]) + 1);
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = min_i64(best, two_above[j - 2] + 1);
            row[j] = (int)best;
        }
    }
    return rows[n_a % 3][n_b];
}

void nearest_offer(Nearest *n, const char *candidate) {
    int n_typed = (int)strnlen(n->typed, MAX_COMPARED);
    int n_candidate = (int)strnlen(candidate, MAX_COMPARED);
    int distance = edit_distance(n->typed, n_typed, candidate, n_candidate);
    bool close = distance <= max_i64(1, max_i64(n_typed, n_candidate) / 2);
    if (close && (!n->best || distance < n->distance)) {
        n->best = candidate;
        n->distance = distance;
    }
}

const char *nearest_hint(Arena *a, const Nearest *n) {
    return n->best ? arena_printf(a, "; did you mean \"%s\"?", n->best) : "";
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
