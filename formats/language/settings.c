#include "formats/language/settings.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/names.h"
#include "base/text.h"
#include "formats/sniff.h"
#include "formats/unicode.h"

enum { MAX_INDICES = 1024, SHOWN_BYTES = 60 };

Settings settings_of(Arena *a, const char *path, json_t *values, const char *prefix) {
    return (Settings){
        .arena = a, .path = path, .values = values, .prefix = prefix, .status = NEW(a, Status)};
}

json_t *setting(Settings *s, const char *key) {
    *map_slot_name(s->arena, &s->known, key) = s;
    json_t *value = json_object_get(s->values, key);
    return json_is_null(value) ? NULL : value;
}

bool setting_is_null(const Settings *s, const char *key) {
    return json_is_null(json_object_get(s->values, key));
}

void setting_refuse(Settings *s, const char *key, const char *format, ...) {
    if (*s->status != STATUS_OK) return;
    char cause[MESSAGE_BYTES / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    *s->status =
        REFUSE(s->arena->cx, FILE_LOC(s->path), "the setting \"%s%s\" %s", s->prefix, key, cause);
}

static const char *shown(Arena *a, const json_t *value) {
    if (!value) return "missing";
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(7));
    if (!text) return "not UTF-8";
    arena_defer(a, free, text);
    return strlen(text) > SHOWN_BYTES ? arena_printf(a, "%.*s...", SHOWN_BYTES, text) : text;
}

static void refuse_value(Settings *s, const char *key, const char *wanted) {
    setting_refuse(s, key, "is %s, but must be %s", shown(s->arena, setting(s, key)), wanted);
}

Status settings_read(Arena *a, const char *path, int64_t limit, Settings *out) {
    DataFile *file = NULL;
    TRY(data_file_open(a, path, &file));
    if (file->size > limit)
        return REFUSE(a->cx, FILE_LOC(path), "is larger than the limit of %s",
                      bytes_text(a, (double)limit));
    char *bytes = NEW_ARRAY(a, char, file->size + 1);
    TRY(data_file_read(file, 0, file->size, bytes));
    const FileKind kind = sniff_bytes(bytes, (size_t)file->size);
    if (kind != FILE_JSON && kind != FILE_TEXT)
        return refuse_file_kind(a->cx, path, kind, "a JSON document");
    const Text text = decode_source(a, path, bytes, (size_t)file->size);
    json_error_t error;
    json_t *json =
        json_keep(a, json_loadb(text_string(&text), text.length, JSON_REJECT_DUPLICATES, &error));
    if (!json)
        return REFUSE(a->cx, ((Loc){.file = path, .line = error.line, .column = error.column}),
                      "is not valid JSON: %s", error.text);
    if (!json_is_object(json)) return REFUSE(a->cx, FILE_LOC(path), "must hold a JSON object");
    *out = settings_of(a, path, json, "");
    return STATUS_OK;
}

Settings settings_inside(Settings *s, const char *key) {
    json_t *object = setting(s, key);
    if (object && !json_is_object(object)) refuse_value(s, key, "an object");
    return (Settings){.arena = s->arena,
                      .path = s->path,
                      .values = json_is_object(object) ? object : NULL,
                      .prefix = arena_printf(s->arena, "%s%s.", s->prefix, key),
                      .status = s->status};
}

/* The bounds lie within 2^53, so that a double holds them. */
static bool is_whole(const json_t *value, int64_t least, int64_t most) {
    double number = json_number_value(value);
    return json_is_number(value) && number == floor(number) && number >= (double)least &&
           number <= (double)most;
}

/* The element of a list whose elements are all equal; else the value itself. */
static const json_t *common_element(const json_t *value) {
    for (size_t i = 1; i < json_array_size(value); i++)
        if (!json_equal(json_array_get(value, i), json_array_get(value, 0))) return value;
    return json_array_size(value) ? json_array_get(value, 0) : value;
}

int64_t setting_int(Settings *s, const char *key, int64_t otherwise, int64_t least, int64_t most) {
    const json_t *value = common_element(setting(s, key));
    if (!value && otherwise != REQUIRED) return otherwise;
    if (is_whole(value, least, most)) return (int64_t)json_number_value(value);
    refuse_value(
        s, key, arena_printf(s->arena, "a whole number from %" PRId64 " to %" PRId64, least, most));
    return least;
}

/* All arithmetic is in f32. */
static bool is_positive(const json_t *value) {
    return json_number_value(value) >= FLT_MIN && json_number_value(value) <= FLT_MAX;
}

double setting_positive(Settings *s, const char *key, double otherwise) {
    const json_t *value = setting(s, key);
    if (is_positive(value)) return json_number_value(value);
    if (otherwise != REQUIRED && (!value || (otherwise == 0 && is_whole(value, 0, 0))))
        return otherwise;
    refuse_value(s, key, "a number above 0");
    return 1;
}

bool setting_flag(Settings *s, const char *key, bool otherwise) {
    const json_t *value = setting(s, key);
    if (value && !json_is_boolean(value)) refuse_value(s, key, "true or false");
    return value ? json_is_true(value) : otherwise;
}

const char *setting_text(Settings *s, const char *key, const char *otherwise) {
    const json_t *value = setting(s, key);
    if (json_is_string(value)) return json_string_value(value);
    if (value || !otherwise) refuse_value(s, key, "a string");
    return otherwise ? otherwise : "";
}

const double *setting_numbers(Settings *s, const char *key, int64_t count) {
    const json_t *list = setting(s, key);
    double *numbers = NEW_ARRAY(s->arena, double, count);
    bool fits = (int64_t)json_array_size(list) == count;
    for (int64_t i = 0; i < count; i++) {
        const json_t *value = json_array_get(list, (size_t)i);
        fits &= is_positive(value);
        numbers[i] = fits ? json_number_value(value) : 1;
    }
    if (!fits) refuse_value(s, key, arena_printf(s->arena, "%" PRId64 " numbers above 0", count));
    return numbers;
}

void setting_indices(Settings *s, const char *key, IntVec *ids) {
    const json_t *value = setting(s, key);
    size_t count = json_is_array(value) ? json_array_size(value) : value != NULL;
    for (size_t i = 0; i < count; i++) {
        const json_t *item = json_is_array(value) ? json_array_get(value, i) : value;
        if (count > MAX_INDICES || !is_whole(item, 0, INT32_MAX)) {
            refuse_value(s, key,
                         arena_printf(s->arena, "a whole number from 0, or at most %d of them",
                                      MAX_INDICES));
            return;
        }
        int id = (int)json_number_value(item), at = 0;
        while (at < ids->n && ids->at[at] != id) at++;
        if (at == ids->n) PUSH(s->arena, ids, id);
    }
}

void settings_require_off(Settings *s, const char *keys) {
    while (*keys) {
        size_t length = strcspn(keys, " ");
        const char *key = arena_strndup(s->arena, keys, length);
        const json_t *value = setting(s, key);
        if (value && !json_is_false(value) && !is_whole(value, 0, 0))
            setting_refuse(s, key, "is %s, which is not supported", shown(s->arena, value));
        keys += length + (keys[length] == ' ');
    }
}

Status settings_finish(Settings *s, const char *const *harmless) {
    for (void *at = json_object_iter(s->values); at; at = json_object_iter_next(s->values, at)) {
        const char *key = json_object_iter_key(at);
        bool known = map_get_name(&s->known, key) || setting_is_null(s, key);
        for (int i = 0; !known && harmless && harmless[i]; i++)
            known = glob_matches(harmless[i], key);
        if (!known)
            setting_refuse(s, key,
                           "is unknown, so the model might compute something else than it should; "
                           "remove the setting if it has no effect");
    }
    return *s->status;
}
