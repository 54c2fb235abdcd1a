/* Hugging Face folders. The input is their files, with a NUL after each but the last. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "formats/language/language.h"
#include "tests/fuzz/fuzz.h"

static const char *const names[] = {"folder/config.json", "folder/generation_config.json",
                                    "folder/model.safetensors.index.json", "folder/shard"};

Status fuzz_file(Ctx *cx, const char *path) {
    char *data = NULL;
    size_t left = 0;
    TRY(read_whole_file(&cx->arena, path, INT32_MAX, &data, &left));
    const int64_t context = left % 2 ? 0 : 100;
    mkdir("folder", S_IRWXU);
    for (int i = 0; i < COUNT_OF(names); i++) {
        const size_t length = i + 1 < COUNT_OF(names) ? strnlen(data, left) : left;
        FILE *file = fopen(names[i], "wb");
        if (!file || fwrite(data, 1, length, file) != length || fclose(file) != 0) abort();
        const size_t taken = length + (length < left);
        data += taken;
        left -= taken;
    }
    Module *m = NULL;
    return hf_folder_import(cx, "folder", context, &m);
}
