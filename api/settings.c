#include "api/settings.h"

#include "driver/environment.h"
#include "driver/option.h"

#define FIELD(member) offsetof(Settings, member)

static const Option options[] = {
    OPTION("--tile", "NAME=AxB", read_tiles, tiles, NULL),
#include "driver/session/session_options.def"
};

Status settings_parse(Ctx *cx, const char *const *words, Settings *out) {
    Arena *a = &cx->arena;
    Options known = {0};
    Text advice = {.arena = a};
    for (int i = 0; i < COUNT_OF(options); i++) {
        PUSH(a, &known, &options[i]);
        text_printf(&advice, "%s%s", i ? ", " : "a session takes ", options[i].name);
    }
    StringVec copies = {0};
    for (; words && *words; words++) PUSH(a, &copies, arena_strdup(a, *words));
    PUSH(a, &copies, NULL);
    *out = (Settings){0};
    for (const char *const *rest = copies.at; *rest;)
        TRY(option_parse(cx, known, advice.data, &rest, out, &out->words));
    return check_environment(cx);
}
