/* How meshc talks to its user. Results go to standard output, and all else to standard error. */
#pragma once

#include <jansson.h>

#include "base/utf8.h"
#include "driver/model/compile.h"

#define ERROR_PREFIX "meshc: error: "

/* Prints the message, if there is one, with the line that it is about, and clears it. */
void report_error(Ctx *cx);

/* For Ctx.on_notice. */
void report_notice(void *user, const char *text);

/* For one thread that lowers a model several times, and would repeat each notice. */
void report_notice_once(void *user, const char *text);

/* Fails if standard output could not be written. */
Status flush_output(Ctx *cx);

/* Prints and frees a document. NULL, as Jansson gives without memory, is a failure. */
Status print_json(Ctx *cx, json_t *document);

/* "4 ranks, split pipeline=2,tensor=2, 8 micro-batches". */
const char *distribution_text(Arena *a, const Compiled *compiled);

/* With each ascending run as a range: "0-3, 7". */
const char *numbers_text(Arena *a, IntVec numbers);

/* A mesh's ranks, in the order of its devices: "0-3, 7". */
const char *ranks_text(Arena *a, const Module *m, const Mesh *mesh);
