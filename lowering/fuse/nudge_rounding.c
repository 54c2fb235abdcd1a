/* nudge-rounding: divides what each to_bytes of computed values rounds by 1 + the request's
 * `nudge`. Only `meshc check` asks for that, to see how far the outputs move when values near a tie
 * round the other way. */
#include "lowering/graph.h"
#include "lowering/passes.h"
#include "ops/quant/bytes.h"

Status pass_nudge_rounding(Lowering *l) {
    Module *m = l->module;
    l->unchanged = l->options->nudge == 0;
    if (l->unchanged) return STATUS_OK;
    const bool *constants = find_constants(m, ALL_CONSTANTS);
    EACH_NESTED_NODE(n, main_body(m)) {
        if (!node_is(n, &op_to_bytes) || is_constant_node(constants, n)) continue;
        Builder b = builder_before(m, n);
        n->in[1] = build_with(&b, &op_Mul, n->in[1], 1 + l->options->nudge);
    }
    return STATUS_OK;
}
