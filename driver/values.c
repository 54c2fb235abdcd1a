#include "driver/values.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "base/size.h"
#include "driver/inputs.h"
#include "mesh/config.h"

enum { MAX_COUNT = 100000000 };

const char *read_flag(Ctx *cx, const char *text, void *field) {
    (void)cx, (void)text;
    *(bool *)field = true;
    return NULL;
}

const char *read_text(Ctx *cx, const char *text, void *field) {
    (void)cx;
    *(const char **)field = text;
    return NULL;
}

const char *read_each_text(Ctx *cx, const char *text, void *field) {
    PUSH(&cx->arena, (StringVec *)field, text);
    return NULL;
}

const char *read_list(Ctx *cx, const char *text, void *field) {
    char *rest = arena_strdup(&cx->arena, text);
    for (const char *entry; (entry = strsep(&rest, ","));) {
        if (!*entry) return "expected names with commas between them";
        PUSH(&cx->arena, (StringVec *)field, entry);
    }
    return NULL;
}

static bool parse_whole(const char *text, int64_t least, int64_t most, int64_t *out) {
    char *end;
    errno = 0;
    *out = strtoll(text, &end, 10);
    return isdigit((unsigned char)*text) && !*end && !errno && *out >= least && *out <= most;
}

static const char *read_up_to(Ctx *cx, const char *text, int most, int *out) {
    int64_t number;
    if (!parse_whole(text, 1, most, &number))
        return arena_printf(&cx->arena, "expected a whole number from 1 to %d", most);
    *out = (int)number;
    return NULL;
}

const char *read_count(Ctx *cx, const char *text, void *field) {
    return read_up_to(cx, text, MAX_COUNT, field);
}

const char *read_ranks(Ctx *cx, const char *text, void *field) {
    return read_up_to(cx, text, MAX_DEVICES, field);
}

const char *read_threads(Ctx *cx, const char *text, void *field) {
    return read_up_to(cx, text, MAX_THREADS, field);
}

const char *read_real(Ctx *cx, const char *text, void *field) {
    (void)cx;
    char *end;
    double number = *(double *)field = strtod(text, &end);
    return !*end && isfinite(number) ? NULL : "expected a number such as 0.5 or -1";
}

const char *read_tolerance(Ctx *cx, const char *text, void *field) {
    bool valid = !read_real(cx, text, field) && *(double *)field >= 0;
    return valid ? NULL : "expected a number such as 0 or 1e-4";
}

const char *read_positive(Ctx *cx, const char *text, void *field) {
    bool valid = !read_tolerance(cx, text, field) && *(double *)field > 0;
    return valid ? NULL : "expected a positive number such as 1e-3";
}

const char *read_seed(Ctx *cx, const char *text, void *field) {
    (void)cx;
    return parse_whole(text, 0, INT64_MAX, field) ? NULL : "expected a whole number from 0 on";
}

const char *read_size(Ctx *cx, const char *text, void *field) {
    (void)cx;
    return parse_size(text, field) ? NULL : "expected a size such as 512M or 4G";
}

const char *read_split(Ctx *cx, const char *text, void *field) {
    return strategy_parse(cx, text, field) == STATUS_OK ? NULL : cx->message;
}

const char *read_fork(Ctx *cx, const char *text, void *field) {
    (void)cx;
    LowerOptions *options = field;
    options->no_auto_fork = same_text(text, "off");
    options->fork_is_stated = true;
    return same_text(text, "off") || same_text(text, "auto") ? NULL : "expected auto or off";
}

const char *read_quantize(Ctx *cx, const char *text, void *field) {
    bool known = same_text(text, "q8_0") || same_text(text, "q4_0");
    return known ? read_text(cx, text, field) : "expected q8_0 or q4_0";
}

const char *read_activations(Ctx *cx, const char *text, void *field) {
    bool known = same_text(text, "int8") || same_text(text, "f32");
    return known ? read_text(cx, text, field) : "expected int8 or f32";
}

const char *read_dim(Ctx *cx, const char *text, void *field) {
    LowerOptions *options = field;
    const char *sign = strrchr(text, '=');
    DimBinding dim;
    if (!sign || sign == text || !parse_whole(sign + 1, 0, MAX_ELEMENTS, &dim.size))
        return "expected a name and a size, such as batch=8";
    dim.name = arena_strndup(&cx->arena, text, (size_t)(sign - text));
    for (int i = 0; i < options->dims.n; i++)
        if (same_text(options->dims.at[i].name, dim.name))
            return options->dims.at[i].size == dim.size ? NULL : "it was given another size before";
    PUSH(&cx->arena, &options->dims, dim);
    return NULL;
}

const char *read_tiles(Ctx *cx, const char *text, void *field) {
    TileSpecs *tiles = field;
    char *name = arena_strdup(&cx->arena, text), *rest = strrchr(name, '=');
    const char *wanted = "expected a name and the number of parts of each axis, such as u=2x3";
    if (!rest || rest == name) return wanted;
    *rest++ = '\0';
    if (tile_spec_find(*tiles, name)) return "it was given tiles before";
    TileSpec tile = {.name = name, .from_end = after_prefix(rest, "...x") != NULL};
    if (tile.from_end) rest += strlen("...x");
    for (int parts = 0; rest && tile.parts.n < MAX_RANK;) {
        if (read_ranks(cx, strsep(&rest, "x"), &parts)) return wanted;
        PUSH(&cx->arena, &tile.parts, parts);
    }
    PUSH(&cx->arena, tiles, tile);
    return rest ? "no tensor has that many axes" : NULL;
}

const char *read_rows(Ctx *cx, const char *text, void *field) {
    RowRange *rows = field;
    *rows = (RowRange){.given = true, .end = INT64_MAX};
    char *end = arena_strdup(&cx->arena, text);
    const char *first = strsep(&end, ":");
    if (!end || (*first && !parse_whole(first, 0, INT64_MAX, &rows->first)) ||
        (*end && !parse_whole(end, 0, INT64_MAX, &rows->end)))
        return "expected the first row and the one after the last, such as 0:1000 or 1000:";
    return rows->first <= rows->end ? NULL : "it ends before it starts";
}

const char *read_input(Ctx *cx, const char *text, void *field) {
    const char *sign = strchr(text, '=');
    if (!sign || !sign[1]) return "expected NAME=FILE; for a file of named tensors, use --inputs";
    return read_each_text(cx, text, field);
}
