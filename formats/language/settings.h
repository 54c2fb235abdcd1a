/* A model's settings: config.json, an object inside it, or a GGUF file's metadata.
 *
 * Each setting that is looked up counts as known, and settings_finish refuses the others. A wrong
 * setting gives a harmless value, and the first such failure is kept for the end. Null is absent,
 * except where a function says otherwise. */
#pragma once

#include "base/context.h"
#include "base/map.h"
#include "formats/json.h"

typedef struct {
    Arena *arena;
    const char *path;
    json_t *values;     /* May be NULL. */
    const char *prefix; /* What messages put before a key. */
    Map known;
    Status *status; /* Shared with the objects inside. */
} Settings;

#define REQUIRED (-1) /* In place of a default. */

Settings settings_of(Arena *a, const char *path, json_t *values, const char *prefix);
Settings settings_inside(Settings *s, const char *key);

enum { MAX_CONFIG_BYTES = 1 << 20 };

/* Of a file that holds a JSON object, in at most `limit` bytes. */
Status settings_read(Arena *a, const char *path, int64_t limit, Settings *out);

/* NULL if it is absent. */
json_t *setting(Settings *s, const char *key);
bool setting_is_null(const Settings *s, const char *key);

/* Records `PATH: the setting "KEY" ...`, unless something has failed before. */
void setting_refuse(Settings *s, const char *key, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* A whole number from `least` to `most`. GGUF may repeat it for each layer. */
int64_t setting_int(Settings *s, const char *key, int64_t otherwise, int64_t least, int64_t most);

/* A number above zero, unless it is `otherwise`. */
double setting_positive(Settings *s, const char *key, double otherwise);
bool setting_flag(Settings *s, const char *key, bool otherwise);
const char *setting_text(Settings *s, const char *key, const char *otherwise);

/* Exactly `count` numbers above zero. */
const double *setting_numbers(Settings *s, const char *key, int64_t count);

/* Appends one index, such as a token's, or a list of them; but none that `ids` has already. */
void setting_indices(Settings *s, const char *key, IntVec *ids);

/* The keys, with spaces between them, are switches for what meshc lacks: each must be 0 or false.
 */
void settings_require_off(Settings *s, const char *keys);

/* Refuses a setting that was never looked up, unless it matches one of the globs in `harmless`,
 * which ends with NULL. Returns the first failure. */
Status settings_finish(Settings *s, const char *const *harmless);
