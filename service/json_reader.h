/* Reads JSON front to back, without building a tree. Jansson will not do for tensors: it has no
 * NaN, no integers above 2^63, and takes some 50 bytes for each number. */
#pragma once

#include "base/context.h"

enum { MAX_JSON_DEPTH = 64, MAX_JSON_STRING = 4096, MAX_JSON_NUMBER = 400 };

/* Start one as `{cx, text, text, text + length}`. */
typedef struct {
    Ctx *cx;
    const char *start, *at, *end;
    char token[MAX_JSON_STRING + 8]; /* The last key, string or word. */
} JsonReader;

/* The first character of the next token; 0 at the end. */
char json_peek(JsonReader *r);

/* Refuses the text, at the place that has been reached. */
Status json_refuse(JsonReader *r, const char *expected);

/* Calls `each` at every item of an array, which it must consume. */
Status json_array_each(JsonReader *r, Status (*each)(JsonReader *, void *), void *user);

/* The same for an object's values, with the key in `token`. */
Status json_object_each(JsonReader *r, Status (*each)(JsonReader *, void *), void *user);

Status json_read_string(JsonReader *r);

/* A number, true, false, null, NaN, Infinity or -Infinity, as it is spelled. */
Status json_read_word(JsonReader *r);

Status json_read_bool(JsonReader *r, bool *out);

/* A whole number from 0 on. */
Status json_read_size(JsonReader *r, int64_t *out);

Status json_skip(JsonReader *r);
