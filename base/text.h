/* Building strings, and numbers as text. */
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

/* Whether `word` is one of the words that `list` holds, with spaces between them. */
bool has_word(const char *list, const char *word);

/* What follows the prefix, or NULL if the text does not start with it. */
static inline const char *after_prefix(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

/* "512 B", "1.5 MiB". */
const char *bytes_text(Arena *a, double bytes);

enum { BYTES_TEXT_BYTES = 32 };

/* The same, for where there is no arena. */
void format_bytes(char to[BYTES_TEXT_BYTES], double bytes);

/* strtod or strtof, whatever locale the embedding program has set. */
double parse_float(const char *text, char **end, bool single);
