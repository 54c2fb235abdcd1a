/* narrow-weights: a 16-bit or quantised constant stays as it is, where its user can read it.
 * narrow_blocks.c handles quantised ones.
 *
 * A product takes a 16-bit constant from before the Cast, and widens it inside the kernel. A Gather
 * or a slice is made before the Cast, so that only what it takes is widened. Views and joins on the
 * way are repeated in 16 bits. Widening is exact, so no value changes.
 *
 * It runs before placement, so that costs and layouts are those of the narrow weights. Gradients
 * are built from f32 products, so a program that has them waits for the second run, after
 * `partition`; and so does a Cast with a layout of its own. */
#include "lowering/fuse/narrow_blocks.h"
#include "lowering/graph.h"
#include "lowering/passes.h"
#include "ops/quant/block_product.h"

typedef struct {
    Module *module;
    const bool *constants; /* By value id. */
    Value **narrow;        /* By the id of an f32 constant: the same in 16 bits, if there is one. */
} Narrower;

static bool is_widening(const Narrower *w, const Node *n) {
    return node_is(n, &op_Cast) && dtype_is_half(n->in[0]->type.dtype) &&
           n->out[0]->type.dtype == DTYPE_F32 && w->constants[n->in[0]->id] &&
           (!n->out[0]->layout || w->module->form >= FORM_LOCAL);
}

/* How many of its first inputs an op only takes elements from; 0 for any other op. */
static int count_moved(const Node *n) {
    if (node_is(n, &op_Concat)) return n->n_in;
    bool moves = (n->op->flags & OP_VIEW) || node_is(n, &op_Gather);
    return moves && n->n_in && n->in[0]->type.dtype == n->out[0]->type.dtype;
}

/* The result of the same op on the narrow inputs; NULL unless they are all there, of one type. */
static Value *repeat_narrow(const Narrower *w, Node *n) {
    const int n_moved = count_moved(n);
    for (int i = 0; i < n_moved; i++) {
        const Value *narrow = w->narrow[n->in[i]->id];
        if (!narrow || narrow->type.dtype != w->narrow[n->in[0]->id]->type.dtype) return NULL;
    }
    if (n_moved == 0) return NULL;
    Node *copy = clone_node(&(Cloner){.module = w->module, .arena = &w->module->cx->scratch}, n);
    for (int i = 0; i < n_moved; i++) copy->in[i] = w->narrow[n->in[i]->id];
    copy->out[0]->type.dtype = copy->in[0]->type.dtype;
    copy->out[0]->name = NULL;
    node_insert(n->parent, n, copy);
    return copy->out[0];
}

/* In place, so that its result keeps its name, layout and users. */
static void turn_into_cast(Module *m, Node *n, Value *narrow) {
    n->op = &op_Cast;
    n->in[0] = narrow;
    n->n_in = 1;
    n->n_attrs = 0;
    node_set_attr(m->arena, n, INT_ATTR("to", DTYPE_F32));
}

/* At most one side is narrow, and the right one if it can be. */
static void narrow_product(const Narrower *w, Node *n) {
    if (dtype_is_half(n->in[0]->type.dtype) || dtype_is_half(n->in[1]->type.dtype)) return;
    int side = w->narrow[n->in[1]->id] || node_is(n, &op_conv) ? 1 : 0;
    if (w->narrow[n->in[side]->id]) n->in[side] = w->narrow[n->in[side]->id];
}

Status pass_narrow_weights(Lowering *l) {
    Module *m = l->module;
    l->unchanged = true;
    if (m->form < FORM_LOCAL) TRY(narrow_blocks(l));
    if (m->wrt.n && m->form < FORM_LOCAL) return STATUS_OK;
    Narrower w = {.module = m,
                  .constants = find_constants(m, ALL_CONSTANTS),
                  .narrow = NEW_ARRAY(&l->cx->scratch, Value *, m->n_values)};
    EACH_NESTED_NODE(n, main_body(m)) {
        if (node_has(n, OP_PRODUCT) && !is_block_product(n)) narrow_product(&w, n);
        Value *narrow = is_widening(&w, n) ? n->in[0] : repeat_narrow(&w, n);
        if (!narrow) continue;
        l->unchanged = false;
        if (is_constant_node(w.constants, n)) w.narrow[n->out[0]->id] = narrow;
        if (node_is(n, &op_Gather) || node_is(n, &op_slice)) turn_into_cast(m, n, narrow);
    }
    return STATUS_OK;
}
