/* Matching the names that a user typed, and suggesting the right one for a wrong one. */
#pragma once

#include "base/arena.h"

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
