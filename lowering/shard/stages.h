/* Cuts a run of ops into pipeline stages. */
#pragma once

#include "lowering/pipeline.h"

typedef VEC(const Mesh *) MeshVec;

/* Gives consecutive parts of `nodes`, which are sorted, to `meshes` in turn. A part's cost is in
 * proportion to its mesh's capacity, and it ends where little data crosses. `constants` is by value
 * id. Keeps to the options' cuts, if they are for as many stages, and sets the lowering's. */
void cut_into_stages(Lowering *l, const bool *constants, NodeVec nodes, MeshVec meshes);
