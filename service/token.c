#include "service/token.h"

#include <ctype.h>

#include "base/files/data_file.h"
#include "base/text.h"

enum { MAX_TOKEN_BYTES = 4096 };

Status token_read(Arena *a, const char *path, const char **out) {
    char *text = NULL;
    size_t length = 0;
    TRY(read_whole_file(a, path, MAX_TOKEN_BYTES, &text, &length));
    while (length && isspace((unsigned char)text[length - 1])) length--;
    while (length && isspace((unsigned char)*text)) text++, length--;
    bool printable = length > 0;
    for (size_t i = 0; i < length; i++) printable &= text[i] > ' ' && text[i] < 0x7f;
    if (!printable)
        return REFUSE(a->cx, FILE_LOC(path),
                      "must hold a token: one word of printable ASCII, such as "
                      "`openssl rand -hex 32` gives");
    *out = arena_strndup(a, text, length);
    return STATUS_OK;
}

bool token_is_presented(const char *token, const char *header) {
    static const char scheme[] = "Bearer ";
    if (!header || strncasecmp(header, scheme, strlen(scheme)) != 0) return false;
    const char *given = header + strlen(scheme);
    given += strspn(given, " ");
    size_t length = strlen(token), given_length = strlen(given);
    volatile size_t difference = length ^ given_length;
    for (size_t i = 0; i < given_length; i++)
        difference |= (unsigned char)(given[i] ^ token[i % length]);
    return difference == 0;
}
