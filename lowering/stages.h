/* Cuts a run of ops into pipeline stages. */
#pragma once

#include "lowering/pipeline.h"

typedef VEC(const Mesh *) MeshVec;

/* Gives consecutive parts of `nodes`, which are sorted, to `meshes` in turn. A part's cost is in
 * proportion to its mesh's size, and it ends where little data crosses. `constants` is by value
 * id. */
void cut_into_stages(const Lowering *l, const bool *constants, NodeVec nodes, MeshVec meshes);
