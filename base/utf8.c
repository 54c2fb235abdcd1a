#include "base/utf8.h"

#include <stdio.h>

#include "base/text.h"

size_t utf8_encode(uint32_t code, char *to) {
    static const unsigned char leads[] = {0, 0xc0, 0xe0, 0xf0};
    size_t more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    for (size_t i = more; i > 0; i--, code >>= 6) to[i] = (char)(0x80 | (code & 0x3f));
    to[0] = (char)(leads[more] | code);
    return more + 1;
}

size_t utf8_decode(const char *text, size_t left, uint32_t *code) {
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    uint8_t lead = (uint8_t)text[0];
    *code = lead;
    if (lead < 0x80) return lead != 0;
    size_t length = lead >= 0xf8 ? 0 : lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : lead >= 0xc0 ? 2 : 0;
    if (length == 0 || length > left) return 0;
    *code &= 0x7fU >> length;
    for (size_t i = 1; i < length; i++) {
        if (!utf8_continues(text[i])) return 0;
        *code = *code << 6 | ((uint8_t)text[i] & 0x3fU);
    }
    return *code >= smallest[length] && *code <= 0x10ffff && *code >> 11 != 0x1b ? length : 0;
}

/* Controls beyond ASCII, marks of no width, separators of lines, and changes of direction. */
static bool is_hidden(uint32_t code) {
    static const uint32_t ranges[][2] = {{0x80, 0x9f},     {0x200b, 0x200b}, {0x200e, 0x200f},
                                         {0x2028, 0x202e}, {0x2060, 0x2069}, {0xfeff, 0xfeff}};
    for (int i = 0; i < COUNT_OF(ranges); i++)
        if (code >= ranges[i][0] && code <= ranges[i][1]) return true;
    return false;
}

ShownCharacter show_character(const char *text, size_t left) {
    ShownCharacter c = {.taken = 1};
    uint32_t code = 0;
    size_t length = utf8_decode(text, left, &code);
    if (length) c.taken = length;
    if (!length || code < ' ' || code == 0x7f) {
        snprintf(c.text, sizeof c.text, "\\x%02x", (uint8_t)text[0]);
    } else if (is_hidden(code)) {
        snprintf(c.text, sizeof c.text, "\\u%04x", (uint16_t)code);
    } else {
        memcpy(c.text, text, length);
        c.code = code;
    }
    return c;
}

const char *printable(Arena *a, const char *name) {
    Text t = {.arena = a};
    for (const char *end = name + strlen(name); name < end;) {
        ShownCharacter c = show_character(name, (size_t)(end - name));
        text_put(&t, c.text);
        name += c.taken;
    }
    return text_string(&t);
}
