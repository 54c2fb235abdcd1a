/* Products and lookups that read a block-quantised weight's parts (ops/quant/blocks.h).
 *
 * `quant_matmul` multiplies [..., K] by the transpose of a weight [N, K]. With `chosen`, [M, S],
 * the weight is [G, N, K], and each row of [M, K] is multiplied by S of its matrices. The fused
 * form adds a bias and a residual, and applies an activation, as in ops/math/product.h. With
 * `gates`, the residual is not added, and multiplies what the activation gives.
 *
 * `quant_gather` takes the indices in place of the rows, and gives those rows of the weight. */
#pragma once

#include "ops/quant/blocks.h"

enum {
    PRODUCT_PARTS = 1,
    PRODUCT_CHOSEN = PRODUCT_PARTS + N_PARTS,
    PRODUCT_BIAS,
    PRODUCT_RESIDUAL,
    N_PRODUCT_INPUTS
};

static inline bool is_block_product(const Node *n) {
    return NODE_IS_ANY(n, &op_quant_matmul, &op_fused_quant_matmul);
}

/* Whether it is a product that may round its rows to 8 bits. */
static inline bool rounds_activations(const Node *n) {
    return is_block_product(n) && same_text(node_string(n, "activations", ""), "int8");
}

/* For a product whose K is split between blocks' ends: adds to `codes`, the layout of its codes, so
 * that each device has just the blocks that cover its tile of `rows`, the layout of input 0. */
void cover_depth(Arena *a, const Node *n, const Layout *rows, Layout *codes);
