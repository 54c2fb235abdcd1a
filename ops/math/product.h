/* What MatMul and conv share: packed weights, and the epilogue of their fused forms.
 *
 * A fused op takes (a, b, scale, bias, residual), and computes
 * activation(clamp(product * scale + bias + residual)); each part is optional. The scale and the
 * bias have one element, or one per channel. The residual has the result's type.
 *
 * All is f64 or all is f32; but with f32, `b` may have 16 bits, which the kernel widens as it reads
 * them. */
#pragma once

#include "kernels/gemm/gemm.h"
#include "ops/call.h"

/* "low" and "high" bound the clamp. "activation" names a function of kernels/simd/loops.h. */
#define EPILOGUE_ATTRS "low:f high:f activation:s"

/* Whether `t`, broadcast against `result`, varies along `axis` alone. */
bool is_per_channel(const Type *t, const Type *result, int axis);

/* For `infer`, once the result's type is known. */
Status check_epilogue(Ctx *cx, const Node *n, const Type *result, int channel_axis);
Status check_activation(Ctx *cx, const Node *n, DType dtype);

/* The part of that which does not look at the element types of the inputs. */
Status check_epilogue_shapes(Ctx *cx, const Node *n, const Type *result, int channel_axis);

/* The operands of a product, and its description for the kernel. */
typedef struct {
    Gemm gemm;
    const Operand *operands[GEMM_OPERANDS];
} Product;

/* The packed form of `b`, a view as gemm_pack_job takes it, which is made once if `b` is constant.
 * It depends on nothing else, so products of any number of rows share it. */
const Operand *call_packed(Call *c, const Operand *b, int n_batch_axes);

/* Sets B to a result of call_packed, whose batch broadcasts to the product's. */
void product_use_packed(Product *p, const Operand *packed);

/* The node's scale or bias as `n_channels` adjacent numbers; NULL if it has none. */
const Operand *call_per_channel(Call *c, int input, int64_t n_channels);

Activation call_activation(const Call *c);

/* Adds the node's epilogue, if it has one. The caller has set all that concerns C, whose tile must
 * be dense once its `channel_axis` is moved last. */
void product_add_epilogue(Call *c, Product *p, int channel_axis);

/* Adds a job that takes the product's operands. */
void product_call(Call *c, const Product *p, Job job);
