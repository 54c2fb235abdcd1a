#include "driver/environment.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/names.h"
#include "base/text.h"
#include "driver/option.h"
#include "kernels/cpu.h"

static const struct {
    const char *name, *values;
} variables[] = {
    {"MESHC_ISA", "portable neon neondot avx2 avx512 avx512bw avx512vnni amx"},
    {"MESHC_SYNC_SENDS", "0 1"},
};

static Status check_variable(Ctx *cx, const char *entry) {
    const char *name = arena_strndup(&cx->arena, entry, strcspn(entry, "="));
    const char *value = getenv(name);
    if (!value || !*value) return STATUS_OK;
    Nearest nearest = {.typed = name};
    for (int i = 0; i < COUNT_OF(variables); i++) {
        nearest_offer(&nearest, variables[i].name);
        if (!same_text(name, variables[i].name)) continue;
        if (has_word(variables[i].values, value)) return STATUS_OK;
        return USAGE(cx, "%s: expected one of: %s", entry, variables[i].values);
    }
    if (nearest.best && nearest.cost <= ONE_SLIP)
        ctx_notice(cx, "the variable %s has no effect%s", name, nearest_hint(&cx->arena, &nearest));
    return STATUS_OK;
}

Status check_environment(Ctx *cx) {
    for (char **entry = environ; *entry; entry++)
        if (after_prefix(*entry, "MESHC_")) TRY(check_variable(cx, *entry));
    const char *wanted = getenv("MESHC_ISA"), *used = isa_name(cpu()->isa);
    if (wanted && *wanted && !same_text(wanted, used))
        ctx_notice(cx, "MESHC_ISA=%s: this processor lacks that; using %s", wanted, used);
    return STATUS_OK;
}
