/* The ops through which each rank takes and leaves its own tile of a value, in memory of the
 * caller's. The binder makes that memory their result. A file's tile lies in the run's own. */
#include "ops/call.h"
#include "ops/registry.h"

static Status infer_input(Ctx *cx, const Node *n, Type *out) {
    return type_is_static(out) ? STATUS_OK : REFUSE_NODE(cx, n, "needs a static type");
}

static Status prepare_input(Call *c) {
    (void)c;
    return STATUS_OK;
}

static Status infer_output(Ctx *cx, const Node *n, Type *out) {
    (void)cx;
    *out = n->in[0]->type;
    return STATUS_OK;
}

static Status prepare_output(Call *c) {
    call_copy(c, c->in[0], c->out[0]);
    return STATUS_OK;
}

/* See TileArgument in lowering/state/resident.h, and is_file_tile in file_tiles.h beside it. */
#define TILE_ARGUMENT .attrs = "name:s! argument:i! whole:I origin:I"

DEFINE_OP(tile_input, TILE_ARGUMENT, .flags = OP_LOWERED | OP_EFFECT | OP_ON_TILES,
          .infer = infer_input, .prepare = prepare_input);
DEFINE_OP(tile_output, .min_in = 1, .max_in = 1, TILE_ARGUMENT,
          .flags = OP_SINK | OP_LOWERED | OP_EFFECT, .infer = infer_output,
          .prepare = prepare_output, .strided = ALL_STRIDED);
