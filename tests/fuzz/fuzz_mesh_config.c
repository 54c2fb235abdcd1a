/* Mesh configurations, text and binary. */
#include "base/files/data_file.h"
#include "formats/mesh_config.h"
#include "tests/fuzz/fuzz.h"

Status fuzz_file(Ctx *cx, const char *path) {
    MeshConfig *config = NULL;
    char *data = NULL;
    size_t length = 0;
    TRY(read_whole_file(&cx->arena, path, MAX_MESH_CONFIG_BYTES, &data, &length));
    return mesh_config_parse(cx, path, data, length, &config);
}
