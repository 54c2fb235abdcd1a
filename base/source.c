#include "base/source.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <wchar.h>

#include "base/text.h"
#include "base/utf8.h"

/* In columns of the terminal. A longer line is cut, and keeps some text before the caret. */
enum { TAB_WIDTH = 8, QUOTED_WIDTH = 100, WIDTH_BEFORE_CARET = 60 };

enum { QUOTE_BYTES = 2048 };

typedef struct Source {
    Ctx *cx;
    const char *path; /* As messages spell it. */
    const char *text, *end;
    struct Source *older;
} Source;

static void forget(void *source) {
    const Source *s = source;
    Source **link = &s->cx->sources;
    while (*link && *link != s) link = &(*link)->older;
    if (*link) *link = s->older;
}

void source_forget_all(Ctx *cx) { cx->sources = NULL; }

void source_remember(Arena *a, const char *path, const char *text, size_t length) {
    Source *s = NEW(a, Source);
    *s = (Source){.cx = a->cx,
                  .path = printable(a, path),
                  .text = text,
                  .end = text + length,
                  .older = a->cx->sources};
    a->cx->sources = s;
    arena_defer(a, forget, s);
}

typedef struct {
    const char *start, *end, *caret;
    long number;
} Line;

static Line line_from(const Source *s, const char *start, long number) {
    const char *end = memchr(start, '\n', (size_t)(s->end - start));
    return (Line){.start = start, .end = end ? end : s->end, .caret = start, .number = number};
}

/* Without a column, the caret is at the first word. On a blank line, as where a text ends too
 * early, it is after the last word before. */
static Line find_line(const Source *s, long number, long column) {
    Line found = {0};
    for (Line l = line_from(s, s->text, 1);; l = line_from(s, l.end + 1, l.number + 1)) {
        while (l.caret < l.end && (*l.caret == ' ' || *l.caret == '\t')) l.caret++;
        if (l.caret < l.end) found = l;
        if (l.number == number) break;
        if (l.end == s->end) return (Line){0};
    }
    if (found.number != number) {
        found.caret = found.end;
    } else if (column > 0) {
        for (found.caret = found.start; column > 1 && found.caret < found.end; column--) do
                found.caret++;
            while (found.caret < found.end && utf8_continues(*found.caret));
    }
    return found;
}

/* Takes the next character, which a terminal would draw from `column` on, and gives its width. */
static int take_glyph(const Line *l, const char **at, int64_t column, char to[TAB_WIDTH + 1]) {
    ShownCharacter c = show_character(*at, (size_t)(l->end - *at));
    bool is_tab = **at == '\t';
    *at += c.taken;
    if (is_tab) return sprintf(to, "%*s", (int)(TAB_WIDTH - column % TAB_WIDTH), "");
    memcpy(to, c.text, sizeof c.text);
    int width = c.code ? wcwidth((wchar_t)c.code) : (int)strlen(c.text);
    return width < 0 ? 1 : width;
}

static int64_t width_until(const Line *l, const char *end) {
    char glyph[TAB_WIDTH + 1];
    int64_t width = 0;
    for (const char *at = l->start; at < end;) width += take_glyph(l, &at, width, glyph);
    return width;
}

static void format_quote(const Line *l, char to[QUOTE_BYTES]) {
    int64_t caret = width_until(l, l->caret), column = 0;
    int64_t first = caret < QUOTED_WIDTH - TAB_WIDTH ? 0 : caret - WIDTH_BEFORE_CARET;
    char glyph[TAB_WIDTH + 1];
    const char *at = l->start;
    while (column < first) column += take_glyph(l, &at, column, glyph);
    int gutter = sprintf(to, "\n%5ld", l->number) - 1;
    int n = gutter + 1 + sprintf(to + gutter + 1, " | %s", first ? "..." : "");
    int indent = (int)(caret - column) + (first ? 3 : 0);
    /* Marks that combine take no width, so bytes are bounded too. */
    while (at < l->end && column < first + QUOTED_WIDTH && n < QUOTE_BYTES / 2) {
        column += take_glyph(l, &at, column, glyph);
        n += sprintf(to + n, "%s", glyph);
    }
    sprintf(to + n, "%s\n%*s | %*s^", at < l->end ? "..." : "", gutter, "", indent, "");
}

/* Whether `message` starts with `PATH:LINE: ` or `PATH:LINE:COLUMN: `. */
static bool read_place(const char *message, const char *path, long *line, long *column) {
    size_t length = strlen(path);
    if (strncmp(message, path, length) != 0 || message[length] != ':') return false;
    char *rest = NULL;
    *line = strtol(message + length + 1, &rest, 10);
    if (message[length + 1] == ' ' || *line < 1 || *rest != ':') return false;
    *column = rest[1] == ' ' ? 0 : strtol(rest + 1, NULL, 10);
    return true;
}

void source_quote(Ctx *cx) {
    const Source *s = cx->sources;
    long number = 0, column = 0;
    while (s && !read_place(cx->message, s->path, &number, &column)) s = s->older;
    Line line = s ? find_line(s, number, column) : (Line){0};
    if (!line.start) return;

    /* For wcwidth. Without that locale, every character counts as one column. */
    locale_t unicode = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0), old = uselocale(unicode);
    char quote[QUOTE_BYTES];
    format_quote(&line, quote);
    uselocale(old);
    if (unicode) freelocale(unicode);

    size_t used = strlen(cx->message), length = strlen(quote);
    if (used + length < MESSAGE_BYTES) memcpy(cx->message + used, quote, length + 1);
}
