#include "base/context.h"

#include <stdio.h>
#include <string.h>

#include "base/utf8.h"

void ctx_init(Ctx *cx) {
    *cx = (Ctx){.arena = {.cx = cx}, .scratch = {.cx = cx}, .allocations_left = -1};
}

void ctx_destroy(Ctx *cx) {
    arena_reset(&cx->scratch);
    arena_reset(&cx->arena);
}

Status ctx_guard(Ctx *cx, Status (*body)(Ctx *, void *), void *argument) {
    jmp_buf here, *outer = cx->guard;
    cx->guard = &here;
    if (setjmp(here) == 0) cx->escaped = body(cx, argument);
    cx->guard = outer;
    return cx->escaped;
}

void ctx_escape(Ctx *cx, Status status) {
    cx->escaped = status;
    longjmp(*cx->guard, 1);
}

bool ctx_may_allocate(Ctx *cx) {
    if (cx->allocations_left == 0) return false;
    if (cx->allocations_left > 0) cx->allocations_left--;
    return true;
}

/* Allocates nothing, since it also reports a lack of memory. Fills at most half of `to`. */
static size_t format_loc(char to[MESSAGE_BYTES], Loc loc) {
    int n = 0;
    to[0] = '\0';
    if (loc.file) n += sprintf(to + n, "%.2000s", loc.file);
    if (loc.line) n += sprintf(to + n, "%s%d", loc.file ? ":" : "line ", loc.line);
    if (loc.line && loc.column) n += sprintf(to + n, ":%d", loc.column);
    if (loc.node) n += sprintf(to + n, "%snode \"%.1000s\"", n ? ": " : "", loc.node);
    if (loc.op) n += sprintf(to + n, loc.node ? " (%.200s)" : n ? ": %.200s" : "%.200s", loc.op);
    return (size_t)n;
}

static void escape_controls(char to[MESSAGE_BYTES], const char *from) {
    size_t n = 0;
    for (const char *end = from + strlen(from); from < end;) {
        ShownCharacter c = show_character(from, (size_t)(end - from));
        if (n + sizeof c.text > MESSAGE_BYTES) break;
        n = (size_t)(stpcpy(to + n, *from == '\n' ? "\n" : c.text) - to);
        from += c.taken;
    }
    to[n] = '\0';
}

Status ctx_fail(Ctx *cx, Status status, Loc loc, const char *format, ...) {
    char text[MESSAGE_BYTES];
    size_t n = format_loc(text, loc);
    if (n) n += (size_t)sprintf(text + n, ": ");
    va_list args;
    va_start(args, format);
    vsnprintf(text + n, sizeof text - n, format, args);
    va_end(args);
    escape_controls(cx->message, text);
    return status;
}

void ctx_notice(Ctx *cx, const char *format, ...) {
    if (!cx->on_notice) return;
    char text[MESSAGE_BYTES], clean[MESSAGE_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    escape_controls(clean, text);
    cx->on_notice(cx->user, clean);
}

const char *loc_text(Arena *a, Loc loc) {
    char text[MESSAGE_BYTES];
    return arena_strndup(a, text, format_loc(text, loc));
}
