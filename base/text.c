#include "base/text.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>

static char *reserve(Text *t, size_t extra) {
    if (t->length + extra + 1 > t->capacity) {
        t->capacity = 2 * (t->length + extra) + 32;
        char *grown = arena_alloc(t->arena, t->capacity, 1);
        if (t->length) memcpy(grown, t->data, t->length);
        t->data = grown;
    }
    return t->data + t->length;
}

void text_append(Text *t, const char *bytes, size_t length) {
    char *end = reserve(t, length);
    if (length) memcpy(end, bytes, length);
    end[length] = '\0';
    t->length += length;
}

void text_put(Text *t, const char *string) { text_append(t, string, strlen(string)); }

void text_printf(Text *t, const char *format, ...) {
    char brief[128];
    va_list args;
    va_start(args, format);
    int length = vsnprintf(brief, sizeof brief, format, args);
    va_end(args);
    if (length < 0) return;
    if ((size_t)length < sizeof brief) {
        text_append(t, brief, (size_t)length);
        return;
    }
    char *end = reserve(t, (size_t)length);
    va_start(args, format);
    vsnprintf(end, (size_t)length + 1, format, args);
    va_end(args);
    t->length += (size_t)length;
}

void format_bytes(char to[BYTES_TEXT_BYTES], double bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
    int unit = 0;
    for (; bytes >= 1024 && unit < COUNT_OF(units) - 1; unit++) bytes /= 1024;
    snprintf(to, BYTES_TEXT_BYTES, "%.*f %s", unit ? 1 : 0, bytes, units[unit]);
}

const char *bytes_text(Arena *a, double bytes) {
    char text[BYTES_TEXT_BYTES];
    format_bytes(text, bytes);
    return arena_strdup(a, text);
}

double parse_float(const char *text, char **end, bool single) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0); /* A constant: cannot fail. */
    double value = single ? strtof_l(text, end, plain) : strtod_l(text, end, plain);
    freelocale(plain);
    return value;
}

bool has_word(const char *list, const char *word) {
    const size_t length = strlen(word);
    if (!length || strchr(word, ' ')) return false;
    for (const char *at = list; (at = strstr(at, word)); at++)
        if ((at == list || at[-1] == ' ') && (!at[length] || at[length] == ' ')) return true;
    return false;
}
