/* pin-pages: moves each `write_pages` to the mesh and the split that it names, which are those of
 * the attention that reads its pages in another program.
 *
 * It follows the choice of layouts, which a stated one would take out of the compiler's hands. */
#include "lowering/graph.h"
#include "lowering/passes.h"
#include "ops/nn/decoder.h"
#include "ops/shape.h"

Status pass_pin_pages(Lowering *l) {
    Module *m = l->module;
    EACH_NODE(n, main_body(m)) {
        if (!node_is(n, &op_write_pages) || !node_attr(n, "mesh")) continue;
        const Ints splits = node_ints(n, "splits");
        Layout layout = {.mesh = module_find_mesh(m, node_string(n, "mesh", ""))};
        if (!layout.mesh || splits.n != 2 * layout.mesh->n_dims)
            return REFUSE_NODE(l->cx, n, "the program has no such mesh");
        for (int d = 0, next = 0; d < layout.mesh->n_dims; d++, next += 2)
            if (splits.at[next])
                layout.splits[d] = (Split){.kind = SPLIT_AXIS,
                                           .axis = PAGED_HEADS_AXIS,
                                           .outer = splits.at[next],
                                           .inner = splits.at[next + 1]};
        TRY(layout_check(l->cx, node_loc(n), &layout, &n->out[0]->type));
        n->mesh = layout.mesh;
        n->out[0]->layout = layout_keep(m, layout);
        const Site site = {.region = n->parent, .before = n, .origin = n->origin};
        for (int i = 0; i < 2; i++)
            n->in[i] = add_value(m, site, &op_transfer, VALUES(n->in[i]), NO_ATTRS, &n->in[i]->type,
                                 n->out[0]->layout);
    }
    return STATUS_OK;
}
