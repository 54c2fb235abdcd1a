/* What MatMul shares with the product of bytes. */
#pragma once

#include "ops/math/product.h"

/* Checks the shapes of inputs 0 and 1. The result has the element type of the first. */
Status matmul_shape(Ctx *cx, const Node *n, Type *out);

/* A fused product's declared result is any reshape of the product. If it has operands by channel,
 * the last axis must stay. */
Status check_reshaped_product(Ctx *cx, const Node *n, const Type *product, bool per_channel,
                              const Type *declared);

/* Of two operands with two axes or more, into a dense result, without an epilogue. */
Product product_of_matrices(const Operand *a, const Operand *b);

/* Its B with each distinct matrix once, for packing. Only so many axes tell them apart. */
const Operand *call_distinct_matrices(Call *c, const Product *p, int *n_batch_axes);
