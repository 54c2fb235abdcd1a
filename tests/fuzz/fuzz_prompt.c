/* The token ids that `generate` starts from: many prompts, or one. */
#include "driver/generate/prompt.h"
#include "tests/fuzz/fuzz.h"

Status fuzz_file(Ctx *cx, const char *path) {
    if (prompts_read(&cx->arena, path, &DEFAULT_PROMPT, &(Prompts){0}) == STATUS_OK)
        return STATUS_OK;
    return token_ids_read(&cx->arena, path, &(TokenIds){0});
}
