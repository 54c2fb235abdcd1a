/* Mesh configurations, text and binary. */
#include "formats/mesh_config.h"
#include "tests/fuzz/fuzz.h"

Status fuzz_file(Ctx *cx, const char *path) {
    MeshConfig *config = NULL;
    return mesh_config_load(cx, path, &config);
}
