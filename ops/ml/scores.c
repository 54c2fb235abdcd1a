#include "ops/ml/scores.h"

#include <math.h>

Status read_post_transform(Ctx *cx, const Node *n, Post *out) {
    int choice = 0;
    TRY(node_choice(cx, n, "post_transform",
                    CHOICES("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"), &choice));
    *out = (Post)choice;
    return STATUS_OK;
}

/* By Winitzki's approximation of the inverse error function, which ONNX Runtime uses too. */
static Value *build_probit(Builder *b, Value *p) {
    const double a = 0.147;
    Value *x = build_with(b, &op_Sub, build_with(b, &op_Mul, p, 2), 1);
    Value *log = build1(b, &op_Log1p, build1(b, &op_Neg, build2(b, &op_Mul, x, x)));
    Value *mid = build_with(b, &op_Add, build_with(b, &op_Mul, log, 0.5), 2 / (M_PI * a));
    Value *square =
        build2(b, &op_Sub, build2(b, &op_Mul, mid, mid), build_with(b, &op_Div, log, a));
    Value *half = build2(b, &op_Sub, build1(b, &op_Sqrt, square), mid);
    Value *size = build1(b, &op_Sqrt, build_with(b, &op_Mul, half, 2));
    return build2(b, &op_Mul, build1(b, &op_Sign, x), size);
}

Value *build_post_transform(Builder *b, Value *scores, Post post) {
    if (post == POST_PROBIT) return build_probit(b, scores);
    if (post == POST_NONE || scores->type.dims[1] == 1) return scores;
    if (post == POST_LOGISTIC) return build1(b, &op_Sigmoid, scores);
    if (post == POST_SOFTMAX_ZERO) {
        Value *is_zero = build_with(b, &op_LessOrEqual, build1(b, &op_Abs, scores), 1e-7);
        scores = build_overwrite(b, scores, is_zero, -INFINITY);
    }
    return build1(b, &op_Softmax, scores);
}

Status feature_rows(Builder *b, const Node *n, DType dtype, Value **out) {
    TRY(check_dtype(b->cx, n, 0, FLOAT_TYPES | INDEX_TYPES));
    TRY(check_rank(b->cx, n, 0, 1, 2));
    *out = build_cast(b, n->in[0], dtype);
    if ((*out)->type.rank == 1) *out = build_unsqueeze(b, *out, 0);
    return STATUS_OK;
}

Status read_numbers(Builder *b, const Node *n, const char *name, Numbers *out) {
    const Attr *plain = node_attr(n, name);
    const Attr *exact = node_attr(n, arena_printf(&b->cx->scratch, "%s_as_tensor", name));
    REQUIRE(b->cx, n, !exact || !plain || !plain->n, "has both %s and %s_as_tensor", name, name);
    const Attr *a = exact ? exact : plain;
    *out = (Numbers){.name = name, .values.type = {.dtype = DTYPE_F64, .rank = 1}};
    if (!a) return STATUS_OK;
    if (a->kind == ATTR_TENSOR) {
        TRY(tensor_load(&b->cx->scratch, a->tensor, &out->values));
    } else {
        bool is_int = a->kind == ATTR_INTS;
        out->values.type =
            (Type){.dtype = is_int ? DTYPE_I64 : DTYPE_F64, .rank = 1, .dims = {a->n}};
        out->values.data = is_int ? (void *)a->ints : (void *)a->floats;
    }
    out->n = type_elements(&out->values.type);
    return STATUS_OK;
}

Status read_exactly(Builder *b, const Node *n, const char *name, int64_t length, Numbers *out) {
    TRY(read_numbers(b, n, name, out));
    REQUIRE(b->cx, n, out->n == length, "%s has %" PRId64 " entries, but must have %" PRId64, name,
            out->n, length);
    return STATUS_OK;
}

Value *build_numbers(Builder *b, const Numbers *list, DType dtype) {
    Tensor *t = table_new(b, dtype, INTS(list->n));
    for (int64_t i = 0; i < list->n; i++) {
        if (dtype_is_int(dtype))
            element_set_int(dtype, t->data, i, integer_at(list, i));
        else
            table_set(t, i, number_at(list, i));
    }
    return build_tensor(b, t);
}

Value *build_best_label(Builder *b, Value *scores, const Numbers *labels) {
    Value *best =
        build(b, &op_ArgMax, VALUES(scores), ATTRS(INT_ATTR("axis", 1), INT_ATTR("keepdims", 0)));
    return build_gather(b, build_numbers(b, labels, DTYPE_I64), best, 0);
}

Value *build_binary_label(Builder *b, Value *score, double threshold, const Numbers *labels) {
    return build_where(b, build_with(b, &op_Greater, build_squeeze(b, score, 1), threshold),
                       build_int_scalar(b, DTYPE_I64, integer_at(labels, 1)),
                       build_int_scalar(b, DTYPE_I64, integer_at(labels, 0)));
}

Value *build_both_classes(Builder *b, Value *score, double total, Post post) {
    Value *first =
        build2(b, &op_Sub, build_like(b, score, post == POST_LOGISTIC ? 0 : total), score);
    Value *both = build_concat(b, VALUES(first, score), 1);
    return post == POST_LOGISTIC ? build1(b, &op_Sigmoid, both) : both;
}
