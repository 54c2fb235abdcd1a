/* GGUF files, up to their decoder's types. */
#include "formats/language/language.h"
#include "lowering/pipeline.h"
#include "tests/fuzz/fuzz.h"

Status fuzz_file(Ctx *cx, const char *path) {
    DataFile *file = NULL;
    Module *m = NULL;
    TRY(data_file_open(&cx->arena, path, &file));
    TRY(gguf_import(cx, file, file->size % 2 ? 0 : 100, &m));
    const LowerOptions options = {.guess_dims = true};
    Lowering l = lowering_start(cx, m, &options, (Shapes){0});
    return lower_until(&l, STAGE_DISTRIBUTION);
}
