#include "tests/fuzz/fuzz.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static Status run(Ctx *cx, void *path) { return fuzz_file(cx, path); }

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char path[32];
    snprintf(path, sizeof path, "input-%d", (int)getpid());
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(data, 1, size, file) != size || fclose(file) != 0) abort();

    Ctx cx;
    ctx_init(&cx);
    if (ctx_guard(&cx, run, path) != STATUS_OK && !cx.message[0]) abort(); /* A silent refusal. */
    ctx_destroy(&cx);
    unlink(path);
    return 0;
}

Status fuzz_compile(Ctx *cx, const Module *source) {
    static const char *const splits[] = {"auto", "pipeline", "tensor", "data"};
    LowerOptions options = {.guess_dims = true};
    if (source->meshes.n == 0) {
        options.n_ranks = 3;
        TRY(strategy_parse(cx, splits[source->n_values % COUNT_OF(splits)], &options.split));
    }
    Compiled compiled;
    return compile(cx, source, &options, &compiled);
}
