/* Reads and writes a mesh configuration (proto/mesh.proto), in protobuf's text or binary form. */
#pragma once

#include "mesh/config.h"

enum { MAX_MESH_CONFIG_BYTES = 16 << 20 };

#define UNSHARDED "unsharded" /* The sharding spec of an axis that stays whole. */

/* Takes a file's contents, which a plan keeps; `path` is only for messages. The result lives in
 * cx->arena. Call under a ctx_guard. */
Status mesh_config_parse(Ctx *cx, const char *path, const void *data, size_t length,
                         MeshConfig **out);

/* In the text form, which reads back with the same meaning. A rank's memory as a job found it is
 * written as its limit. */
const char *mesh_config_text(Arena *a, const MeshConfig *c);
