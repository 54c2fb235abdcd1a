/* Building strings, matching globs, and suggesting names. */
#pragma once

#include <string.h>

#include "base/arena.h"

/* Start one as `Text t = {.arena = a}`. */
typedef struct {
    Arena *arena;
    char *data;
    size_t length, capacity;
} Text;

void text_append(Text *t, const char *bytes, size_t length);
void text_put(Text *t, const char *string);
void text_printf(Text *t, const char *format, ...) __attribute__((format(printf, 2, 3)));

static inline const char *text_string(const Text *t) { return t->data ? t->data : ""; }
static inline const char *plural(int64_t count) { return count == 1 ? "" : "s"; }
static inline bool same_text(const char *a, const char *b) { return strcmp(a, b) == 0; }

/* What follows the prefix, or NULL if the text does not start with it. */
static inline const char *after_prefix(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

/* `*` matches anything, `?` one character, `[a-c]` one of a set. A name also matches itself,
 * whatever characters it holds. */
bool glob_matches(const char *glob, const char *name);

/* Finds the offered name that is closest to a mistyped name or glob:
 * `Nearest n = {.typed = name}`. */
typedef struct {
    const char *typed;
    const char *best; /* NULL while nothing is close enough. */
    int cost;
} Nearest;

/* The cost of a character that is missing, wrong, too many, or swapped with the next. */
enum { ONE_SLIP = 2 };

void nearest_offer(Nearest *n, const char *candidate);

/* `; did you mean "x"?`, or nothing. */
const char *nearest_hint(Arena *a, const Nearest *n);

/* A glob that the user gave, and how it fared against the names of a model. */
typedef struct {
    const char *glob;
    bool matched;
    StringVec missed;
} GlobSearch;

GlobSearch *glob_searches(Arena *a, StringVec globs);

/* Whether the glob matches the name; with `exact_only`, whether it is that name. */
bool glob_search_offer(Arena *a, GlobSearch *s, const char *name, bool exact_only);

/* For one that matched nothing: "; " and the nearest name, or how to list them. */
const char *glob_search_hint(Arena *a, const GlobSearch *s);

/* "512 B", "1.5 MiB". */
const char *bytes_text(Arena *a, double bytes);

enum { BYTES_TEXT_BYTES = 32 };

/* The same, for where there is no arena. */
void format_bytes(char to[BYTES_TEXT_BYTES], double bytes);

/* strtod or strtof, whatever locale the embedding program has set. */
double parse_float(const char *text, char **end, bool single);
