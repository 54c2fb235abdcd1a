/* What the parts of the text printer share: print.c has the structure of a program, and
 * print_literal.c its names, types, layouts and attributes. */
#pragma once

#include "ir/lexer.h"
#include "ir/text.h"

typedef struct {
    const Module *module;
    const PrintOptions *options;
    Text *out;
    Arena *scratch;
    const Mesh *cluster; /* That of the innermost enclosing cluster. */
    int depth;
    int64_t splat_bytes;

    int *serials;    /* By value id: which of the values of its name it is, from 1; 0 until seen. */
    Map name_counts; /* Within the current function. */
    int n_unnamed;
    Map origins;
} Printer;

void print_int(Text *out, int64_t value);
void print_string(Text *out, const char *string);

/* A word if it can be one, else a string. After a sigil, a word may start with a digit. */
void print_name(Text *out, const char *sigil, const char *name);

void print_type(Printer *p, const Type *type);
void print_layout(Text *out, const Layout *layout, int rank, bool name_mesh);
void print_tensor(Printer *p, const Tensor *t);
void print_attr(Printer *p, const Attr *a);
