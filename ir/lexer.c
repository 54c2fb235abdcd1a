#include "ir/lexer.h"

#include <ctype.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>

#include "base/utf8.h"

const char *const form_names[FORM_LOWERED + 1] = {
    [FORM_SOURCE] = "source", [FORM_FLAT] = "flat",         [FORM_SORTED] = "sorted",
    [FORM_TYPED] = "typed",   [FORM_PLACED] = "placed",     [FORM_SHARDED] = "sharded",
    [FORM_LOCAL] = "local",   [FORM_DECIDED] = "decided",   [FORM_SCHEDULED] = "scheduled",
    [FORM_SPLIT] = "split",   [FORM_MERGED] = "merged",     [FORM_MPI] = "mpi",
    [FORM_DEVICE] = "device", [FORM_PHYSICAL] = "physical", [FORM_LOWERED] = "lowered",
};

static char peek(const Lexer *l, int ahead) { return l->end - l->at > ahead ? l->at[ahead] : '\0'; }

static void skip_blanks(Lexer *l) {
    for (;;) {
        char c = peek(l, 0);
        if (c == '\n') {
            l->line++;
            l->column = 1;
            l->token_start = ++l->at;
        } else if (c == ' ' || c == '\t' || c == '\r') {
            l->at++;
        } else if (c == '/' && peek(l, 1) == '/') {
            while (l->at < l->end && *l->at != '\n') l->at++;
        } else {
            return;
        }
    }
}

/* The byte that the escape at `*from` stands for; moves to the escape's last character. */
static char unescape(Lexer *l, const char **from, const char *end) {
    const char *at = ++*from;
    if (*at == '"' || *at == '\\') return *at;
    if (*at == 'n') return '\n';
    if (*at == 't') return '\t';
    if (*at != 'x' || end - at < 3 || !isxdigit((unsigned char)at[1]) ||
        !isxdigit((unsigned char)at[2]))
        FAIL_AT(l, &l->token, "unknown escape in this string; use \\\", \\\\, \\n, \\t or \\xHH");
    *from += 2;
    return (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16);
}

static void scan_string(Lexer *l) {
    Token *t = &l->token;
    bool escapes = false;
    for (t->text = ++l->at; peek(l, 0) != '"'; l->at++) {
        if (peek(l, 0) == '\\') escapes = true, l->at++;
        if (l->at == l->end || *l->at == '\n') FAIL_AT(l, t, "this string has no closing quote");
    }
    const char *end = l->at++;
    t->length = (size_t)(end - t->text);
    if (escapes) {
        char *bytes = NEW_ARRAY(l->arena, char, t->length);
        t->length = 0;
        for (const char *from = t->text; from < end; from++)
            bytes[t->length++] = *from == '\\' ? unescape(l, &from, end) : *from;
        t->text = bytes;
    }
    if (memchr(t->text, 0, t->length)) FAIL_AT(l, t, "a string cannot hold a zero byte");
}

static void scan_word(Lexer *l) {
    while (l->at < l->end && is_word_char(*l->at)) l->at++;
    l->token.length = (size_t)(l->at - l->token.text);
}

static void scan_number(Lexer *l) {
    l->at++;
    scan_word(l);
    if ((l->at[-1] | 32) == 'e' && (peek(l, 0) == '-' || peek(l, 0) == '+')) {
        l->at++;
        scan_word(l);
    }
}

static void scan_serial(Lexer *l) {
    Token *t = &l->token;
    for (l->at++; is_digit(peek(l, 0)); l->at++) {
        if (t->serial >= INT_MAX / 10) FAIL_AT(l, t, "the number after # is too large");
        t->serial = t->serial * 10 + (*l->at - '0');
    }
    if (t->serial == 0) FAIL_AT(l, t, "a number from 1 must follow #");
}

static void scan_name(Lexer *l) {
    Token *t = &l->token;
    char sigil = *l->at++;
    t->text = l->at;
    if (peek(l, 0) == '"')
        scan_string(l);
    else if (is_word_char(peek(l, 0)))
        scan_word(l);
    else
        t->text = NULL;
    if (sigil == '%' && peek(l, 0) == '#') scan_serial(l);
    if (!t->text && !t->serial) FAIL_AT(l, t, "a name must follow %c", sigil);
}

static void scan(Lexer *l) {
    Token *t = &l->token;
    int last_line = t->line;
    skip_blanks(l);
    for (; l->token_start < l->at; l->token_start++) l->column += !utf8_continues(*l->token_start);
    *t = (Token){
        .text = l->at, .line = l->line, .column = l->column, .starts_line = l->line != last_line};
    if (l->at == l->end) return;
    char c = *l->at;
    if (c == '%' || c == '@') {
        t->kind = c == '%' ? TOKEN_VALUE : TOKEN_GLOBAL;
        scan_name(l);
    } else if (is_digit(c) || c == '-' || c == '+' || (c == '.' && is_digit(peek(l, 1)))) {
        t->kind = TOKEN_NUMBER;
        scan_number(l);
    } else if (is_word_char(c)) {
        t->kind = TOKEN_WORD;
        scan_word(l);
    } else if (c == '"') {
        t->kind = TOKEN_STRING;
        scan_string(l);
    } else if (c > ' ' && c < 0x7f) {
        t->kind = TOKEN_MARK;
        t->length = 1;
        l->at++;
    } else {
        FAIL_AT(l, t, "unexpected byte 0x%02x; outside quotes and comments a mesh program is ASCII",
                (unsigned char)c);
    }
}

void lexer_start(Lexer *l, Arena *a, const char *path, const char *text, size_t length) {
    *l =
        (Lexer){.arena = a, .path = path, .at = text, .end = text + length, .line = 1, .column = 1};
    if (length >= INT_MAX) FAIL_AT(l, &l->token, "is larger than the limit of 2 GiB");
    if (length >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0) l->at += 3; /* A byte order mark. */
    l->token_start = l->at;
    scan(l);
}

Token lexer_take(Lexer *l) {
    Token taken = l->token;
    scan(l);
    return taken;
}

void fail_expected(Lexer *l, const char *what) {
    const Token *t = &l->token;
    if (t->kind == TOKEN_END) FAIL_AT(l, t, "expected %s, but the text ends", what);
    FAIL_AT(l, t, "expected %s, but found `%.*s`", what, (int)min_i64(l->at - l->token_start, 60),
            l->token_start);
}

bool accept_mark(Lexer *l, char mark) {
    if (!at_mark(l, mark)) return false;
    scan(l);
    return true;
}

bool accept_word(Lexer *l, const char *word) {
    if (!at_word(l, word)) return false;
    scan(l);
    return true;
}

void expect_mark(Lexer *l, char mark) {
    if (!accept_mark(l, mark)) fail_expected(l, (char[]){'`', mark, '`', '\0'});
}

Token expect_token(Lexer *l, TokenKind kind, const char *what) {
    if (l->token.kind != kind) fail_expected(l, what);
    return lexer_take(l);
}

Token expect_name(Lexer *l, const char *what) {
    return expect_token(l, l->token.kind == TOKEN_STRING ? TOKEN_STRING : TOKEN_WORD, what);
}

bool token_magnitude(const Token *t, bool *negative, uint64_t *magnitude) {
    if (t->kind != TOKEN_NUMBER) return false;
    *negative = t->text[0] == '-';
    *magnitude = 0;
    size_t first = *negative || t->text[0] == '+';
    for (size_t i = first; i < t->length; i++)
        if (!is_digit(t->text[i]) || __builtin_mul_overflow(*magnitude, 10, magnitude) ||
            __builtin_add_overflow(*magnitude, t->text[i] - '0', magnitude))
            return false;
    return t->length > first;
}

int64_t expect_int(Lexer *l, const char *what, int64_t lowest, int64_t highest) {
    bool negative = false;
    uint64_t magnitude = 0;
    if (l->token.kind != TOKEN_NUMBER) fail_expected(l, what);
    bool fits = token_magnitude(&l->token, &negative, &magnitude) &&
                magnitude <= (uint64_t)INT64_MAX + negative;
    int64_t value = (int64_t)(negative ? 0 - magnitude : magnitude);
    if (!fits || value < lowest || value > highest)
        fail_expected(
            l, arena_printf(l->arena, "%s from %" PRId64 " to %" PRId64, what, lowest, highest));
    scan(l);
    return value;
}

bool list_continues(Lexer *l, int64_t n_read, char closing) {
    if (n_read > 0 && !at_mark(l, closing) && !accept_mark(l, ','))
        fail_expected(l, arena_printf(l->arena, "`,` or `%c`", closing));
    return !accept_mark(l, closing);
}
