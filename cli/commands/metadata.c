/* Prints a GGUF file's metadata as JSON. The Python package takes its vocabulary from that. */
#include <stdio.h>

#include "cli/options.h"
#include "formats/language/gguf_file.h"

static Status run(Ctx *cx, const Args *args) {
    DataFile *file = NULL;
    json_t *metadata = NULL;
    TRY(data_file_open(&cx->arena, args->operand, &file));
    TRY(gguf_read_whole_metadata(&cx->arena, file, &metadata));
    if (json_dumpf(metadata, stdout, JSON_COMPACT) == 0) return STATUS_OK;
    return FAIL(cx, STATUS_FAILED, FILE_LOC(args->operand), "cannot write out its metadata");
}

DEFINE_COMMAND(metadata, .operand = "FILE", .options = "");
