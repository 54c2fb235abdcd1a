/* The tokens of the text form, and the spellings that its reader and printer share. */
#pragma once

#include "ir/ir.h"

typedef enum {
    TOKEN_END,
    TOKEN_WORD,
    TOKEN_NUMBER,
    TOKEN_STRING,
    TOKEN_VALUE,  /* %name, %"name", %name#2 or %#2 */
    TOKEN_GLOBAL, /* @name or @"name" */
    TOKEN_MARK,   /* One character of punctuation. */
} TokenKind;

typedef struct {
    TokenKind kind;
    const char *text; /* Without sigil, quotes or escapes; not terminated. NULL for %#2. */
    size_t length;
    int serial; /* What follows `#`, which tells values of one name apart; else 0. */
    int line, column;
    bool starts_line;
} Token;

/* A fault in the text leaves through ctx_escape, so the reader's calls need no checks. */
typedef struct {
    Arena *arena;
    const char *path;
    const char *at, *end;
    const char *token_start;
    int line, column; /* Of `token_start`. */
    Token token;      /* The next one, not yet taken. */
} Lexer;

void lexer_start(Lexer *l, Arena *a, const char *path, const char *text, size_t length);
Token lexer_take(Lexer *l);

static inline Loc token_loc(const Lexer *l, const Token *t) {
    return (Loc){.file = l->path, .line = t->line, .column = t->column};
}

#define FAIL_AT(l, token, ...)                                                                     \
    ctx_escape((l)->arena->cx, REFUSE((l)->arena->cx, token_loc(l, token), __VA_ARGS__))

/* "expected `what`, but found" the next token. */
_Noreturn void fail_expected(Lexer *l, const char *what);

static inline bool token_is(const Token *t, const char *text) {
    return t->length == strlen(text) && memcmp(t->text, text, t->length) == 0;
}

static inline bool at_mark(const Lexer *l, char mark) {
    return l->token.kind == TOKEN_MARK && l->token.text[0] == mark;
}

static inline bool at_word(const Lexer *l, const char *word) {
    return l->token.kind == TOKEN_WORD && token_is(&l->token, word);
}

bool accept_mark(Lexer *l, char mark);
bool accept_word(Lexer *l, const char *word);
void expect_mark(Lexer *l, char mark);
Token expect_token(Lexer *l, TokenKind kind, const char *what);

/* A word, or a string for a name that is not one. */
Token expect_name(Lexer *l, const char *what);
int64_t expect_int(Lexer *l, const char *what, int64_t lowest, int64_t highest);

/* Drives a list, once its opening mark is taken: `for (int i = 0; list_continues(l, i, ']'); i++)`.
 * Takes the commas and the closing mark. */
bool list_continues(Lexer *l, int64_t n_read, char closing);

/* False unless the token is a decimal integer whose magnitude fits. */
bool token_magnitude(const Token *t, bool *negative, uint64_t *magnitude);

static inline bool is_digit(char c) { return c >= '0' && c <= '9'; }
static inline bool is_letter(char c) { return ((c | 32) >= 'a' && (c | 32) <= 'z') || c == '_'; }
static inline bool is_word_char(char c) { return is_letter(c) || is_digit(c) || c == '.'; }

extern const char *const form_names[FORM_LOWERED + 1];

/* What the literals of one module that repeat a single value may fill, together. */
#define MAX_SPLAT_BYTES (INT64_C(1) << 30)
