#include "ops/math/product.h"

#include <math.h>

#include "kernels/simd/loops.h"
#include "ops/shape.h"

bool is_per_channel(const Type *t, const Type *result, int axis) {
    if (!broadcasts_to(t, result)) return false;
    for (int i = 0; i < t->rank; i++)
        if (t->dims[i] != 1 && i + result->rank - t->rank != axis) return false;
    return true;
}

static Loop activation_loop(const char *name, DType dtype) {
    const Function *f = function_find(name);
    return f && f->arity == 1 && !f->predicate ? function_loop(f, dtype) : NULL;
}

Status check_activation(Ctx *cx, const Node *n, DType dtype) {
    const char *activation = node_string(n, "activation", NULL);
    if (activation && !activation_loop(activation, dtype))
        return REFUSE_NODE(cx, n, "\"%s\" is not an activation", activation);
    return STATUS_OK;
}

Status check_epilogue(Ctx *cx, const Node *n, const Type *result, int channel_axis) {
    const unsigned halves = DTYPE_BIT(DTYPE_F16) | DTYPE_BIT(DTYPE_BF16);
    const bool f64 = n->in[0]->type.dtype == DTYPE_F64;
    for (int i = 0; i < n->n_in; i++)
        TRY(check_dtype(cx, n, i,
                        f64 ? DTYPE_BIT(DTYPE_F64)
                            : DTYPE_BIT(DTYPE_F32) | (i == GEMM_B ? halves : 0)));
    return check_epilogue_shapes(cx, n, result, channel_axis);
}

Status check_epilogue_shapes(Ctx *cx, const Node *n, const Type *result, int channel_axis) {
    for (int i = GEMM_SCALE; i <= GEMM_RESIDUAL; i++) {
        const Value *v = node_input(n, i);
        if (!v) continue;
        bool fits = i == GEMM_RESIDUAL ? same_type(&v->type, result)
                                       : is_per_channel(&v->type, result, channel_axis);
        if (!fits)
            return REFUSE_NODE(cx, n, "input %d is %s, which does not suit a result of %s", i + 1,
                               type_text(&cx->scratch, &v->type), type_text(&cx->scratch, result));
    }
    return check_activation(cx, n, result->dtype);
}

const Operand *call_packed(Call *c, const Operand *b, int n_batch_axes) {
    Type type;
    Job job = gemm_pack_job(c->arena, &b->view, n_batch_axes, &type);
    int nr = gemm_kernel_for(gemm_format_of(type.dtype))->nr;
    const char *recipe = arena_printf(c->arena, "panels %d %d", nr, n_batch_axes);
    return call_derive(c, recipe, job, b, &type);
}

void product_use_packed(Product *p, const Operand *packed) {
    View batch = view_axes(&packed->view, 0, packed->view.type.rank - 1);
    batch = view_broadcast(&batch, &p->gemm.batch);
    memcpy(p->gemm.batch_strides[GEMM_B], batch.strides, sizeof batch.strides);
    p->operands[GEMM_B] = packed;
    p->gemm.b_packed = true;
    p->gemm.b_format = gemm_format_of(batch.type.dtype);
}

const Operand *call_per_channel(Call *c, int input, int64_t n_channels) {
    const Operand *operand = call_input(c, input);
    if (!operand) return NULL;
    View view = {{operand->view.type.dtype, 1, {n_channels}}, .offset = operand->view.offset};
    for (int i = 0; i < operand->view.type.rank; i++)
        if (operand->view.type.dims[i] != 1) view.strides[0] = operand->view.strides[i];
    return call_dense(c, call_view(c, operand, &view));
}

Activation call_activation(const Call *c) {
    const Node *n = c->node;
    const char *name = node_string(n, "activation", NULL);
    DType dtype = n->out[0]->type.dtype == DTYPE_F64 ? DTYPE_F64 : DTYPE_F32;
    return (Activation){.clamp = node_attr(n, "low") || node_attr(n, "high"),
                        .low = node_float(n, "low", -INFINITY),
                        .high = node_float(n, "high", INFINITY),
                        .function = name ? activation_loop(name, dtype) : NULL};
}

void product_add_epilogue(Call *c, Product *p, int channel_axis) {
    Gemm *g = &p->gemm;
    /* A convolution's groups lie side by side in the rows of its result. */
    for (int i = GEMM_SCALE; i <= GEMM_BIAS; i++) {
        p->operands[i] = call_per_channel(c, i, g->c_row);
        for (int axis = 0; axis < g->batch.rank; axis++)
            g->batch_strides[i][axis] = g->batch_strides[GEMM_C][axis] % g->c_row;
    }
    const Operand *residual = call_input(c, GEMM_RESIDUAL);
    if (residual) {
        View view = view_move_axis(&residual->view, channel_axis, residual->view.type.rank - 1);
        p->operands[GEMM_RESIDUAL] = call_dense(c, call_view(c, residual, &view));
        memcpy(g->batch_strides[GEMM_RESIDUAL], g->batch_strides[GEMM_C], sizeof view.strides);
        g->residual_row = g->c_row;
    }
    g->activation = call_activation(c);
}

void product_call(Call *c, const Product *p, Job job) {
    call_job(c, job, (Operands){p->operands, GEMM_C}, OPERANDS(c->out[0]));
}
