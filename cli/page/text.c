/* Names and numbers, as the page spells them. */
#include <math.h>

#include "base/utf8.h"
#include "cli/page/page.h"

const char *html_name(Arena *a, const char *name, int most) {
    const char *shown = printable(a, name);
    int length = 0, index = -1, head = most / 3;
    for (const char *c = shown; *c; c++) length += !utf8_continues(*c);
    Text t = {.arena = a};
    for (const char *c = shown; *c; c++) {
        index += !utf8_continues(*c);
        if (length > most && index >= head && index <= head + length - most) {
            if (index == head && !utf8_continues(*c)) text_put(&t, "…");
        } else if (strchr("<>&\"'", *c)) {
            text_printf(&t, "&#%d;", *c);
        } else {
            text_append(&t, c, 1);
        }
    }
    return text_string(&t);
}

const char *duration_text(Arena *a, double ms) {
    if (ms >= 999.5e3) return arena_printf(a, "%.0f s", ms / 1e3);
    if (ms >= 999.5) return arena_printf(a, "%.3g s", ms / 1e3);
    return ms >= 0.9995 ? arena_printf(a, "%.3g ms", ms) : arena_printf(a, "%.3g µs", ms * 1e3);
}

double round_step(double least) {
    double power = pow(10, floor(log10(least))), ratio = least / power;
    return power * (ratio <= 1 ? 1 : ratio <= 2 ? 2 : ratio <= 5 ? 5 : 10);
}
