/* Readers of options' values. Each stores into a field of the type that it names, and on wrong
 * usage returns what it wanted instead; NULL means success. */
#pragma once

#include "base/context.h"

typedef const char *ValueReader(Ctx *cx, const char *text, void *field);

ValueReader read_flag;        /* bool; takes no text */
ValueReader read_text;        /* const char * */
ValueReader read_each_text;   /* StringVec: one more entry */
ValueReader read_list;        /* StringVec: entries between commas */
ValueReader read_count;       /* int, from 1 */
ValueReader read_ranks;       /* int */
ValueReader read_threads;     /* int */
ValueReader read_real;        /* double */
ValueReader read_tolerance;   /* double */
ValueReader read_positive;    /* double */
ValueReader read_seed;        /* int64_t, from 0 */
ValueReader read_size;        /* int64_t, in bytes */
ValueReader read_split;       /* Strategy */
ValueReader read_fork;        /* LowerOptions */
ValueReader read_quantize;    /* const char * */
ValueReader read_activations; /* const char * */
ValueReader read_dim;         /* LowerOptions */
ValueReader read_tiles;       /* TileSpecs: one more NAME=AxB... */
ValueReader read_rows;        /* RowRange */
ValueReader read_input;       /* StringVec: one more NAME=FILE */
