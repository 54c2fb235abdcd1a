/* The ops of ai.onnx.ml that prepare features, and its linear models. */
#include <math.h>

#include "ops/ml/scores.h"

/* A list with one entry, or one for each feature. */
static Status per_feature(Builder *b, const Node *n, const char *name, DType dtype, Value **out) {
    Numbers list;
    TRY(check_rank(b->cx, n, 0, 1, 2));
    TRY(read_numbers(b, n, name, &list));
    const Type *x = &n->in[0]->type;
    REQUIRE(b->cx, n, list.n == 1 || list.n == x->dims[x->rank - 1],
            "%s has %" PRId64 " entries, but the input has %" PRId64 " features", name, list.n,
            x->dims[x->rank - 1]);
    *out = build_numbers(b, &list, dtype);
    return STATUS_OK;
}

static Status expand_scaler(Builder *b, const Node *n, Value **out) {
    TRY(check_dtype(b->cx, n, 0, FLOAT_TYPES | INDEX_TYPES));
    Value *x = build_working_input(b, n, 0), *offset = NULL, *scale = NULL;
    TRY(per_feature(b, n, "offset", x->type.dtype, &offset));
    TRY(per_feature(b, n, "scale", x->type.dtype, &scale));
    out[0] = build_cast(b, build2(b, &op_Mul, build2(b, &op_Sub, x, offset), scale), DTYPE_F32);
    return STATUS_OK;
}

static Status expand_normalizer(Builder *b, const Node *n, Value **out) {
    enum { MAX, L1, L2 };
    int norm = MAX;
    Value *x = NULL;
    TRY(node_choice(b->cx, n, "norm", CHOICES("MAX", "L1", "L2"), &norm));
    TRY(feature_rows(b, n, DTYPE_F32, &x));
    Value *terms = norm == MAX ? x : norm == L1 ? build1(b, &op_Abs, x) : build2(b, &op_Mul, x, x);
    Value *size = build_reduce(b, norm == MAX ? "max" : "sum", terms, 1U << 1, true);
    if (norm == L2) size = build1(b, &op_Sqrt, size);
    size = build_overwrite(b, size, build_with(b, &op_Equal, size, 0), 1);
    out[0] = build_reshape(b, build2(b, &op_Div, x, size), DIMS_OF(&n->in[0]->type));
    return STATUS_OK;
}

static Status expand_imputer(Builder *b, const Node *n, Value **out) {
    TRY(check_dtype(b->cx, n, 0, FLOAT_TYPES | INDEX_TYPES));
    Value *x = n->in[0], *fill = NULL;
    const DType dtype = x->type.dtype;
    const bool is_int = dtype_is_int(dtype);
    TRY(per_feature(b, n, is_int ? "imputed_value_int64s" : "imputed_value_floats", dtype, &fill));
    const double replaced = node_float(n, "replaced_value_float", 0);
    Value *mark = is_int ? build_int_scalar(b, dtype, node_int(n, "replaced_value_int64", 0))
                         : build_like(b, x, replaced);
    Value *missing =
        !is_int && isnan(replaced) ? build1(b, &op_IsNaN, x) : build2(b, &op_Equal, x, mark);
    out[0] = build_where(b, missing, fill, x);
    return STATUS_OK;
}

static Status expand_binarizer(Builder *b, const Node *n, Value **out) {
    TRY(check_dtype(b->cx, n, 0, FLOAT_TYPES | INDEX_TYPES));
    Value *x = build_working_input(b, n, 0);
    Value *above = build_with(b, &op_Greater, x, node_float(n, "threshold", 0));
    out[0] = build_cast(b, above, n->in[0]->type.dtype);
    return STATUS_OK;
}

static Status expand_extractor(Builder *b, const Node *n, Value **out) {
    TRY(check_rank(b->cx, n, 0, 1, MAX_RANK));
    TRY(check_dtype(b->cx, n, 1, INDEX_TYPES));
    const int rank = n->in[0]->type.rank;
    Value *indices = build_reshape(b, n->in[1], INTS(type_elements(&n->in[1]->type)));
    out[0] = build_gather(b, n->in[0], indices, rank - 1);
    if (rank == 1) out[0] = build_unsqueeze(b, out[0], 0);
    return STATUS_OK;
}

/* There are no maps, so the scores stay a tensor. */
static Status expand_zip_map(Builder *b, const Node *n, Value **out) {
    Numbers labels;
    TRY(feature_rows(b, n, DTYPE_F32, &out[0]));
    return read_exactly(b, n, "classlabels_int64s", out[0]->type.dims[1], &labels);
}

static Status linear_scores(Builder *b, const Node *n, int64_t targets, Value **out) {
    Value *x = NULL;
    Numbers weights, bias;
    TRY(feature_rows(b, n, DTYPE_F32, &x));
    TRY(read_numbers(b, n, "coefficients", &weights));
    const int64_t features = x->type.dims[1];
    REQUIRE(b->cx, n, weights.n % targets == 0 && weights.n / targets == features,
            "has %" PRId64 " coefficients for %" PRId64 " scores, but the input has %" PRId64
            " features",
            weights.n, targets, features);
    Value *w = build_reshape(b, build_numbers(b, &weights, DTYPE_F32), INTS(targets, features));
    *out = build2(b, &op_MatMul, x, build_transpose(b, w, INTS(1, 0)));
    if (!node_attr(n, "intercepts")) return STATUS_OK;
    TRY(read_exactly(b, n, "intercepts", targets, &bias));
    *out = build2(b, &op_Add, *out, build_numbers(b, &bias, DTYPE_F32));
    return STATUS_OK;
}

static Status expand_linear_regressor(Builder *b, const Node *n, Value **out) {
    int64_t targets = 1;
    Post post = POST_NONE;
    Value *scores = NULL;
    TRY(node_bounded(b->cx, n, "targets", 1, 1, MAX_TABLE_ELEMENTS, &targets));
    TRY(read_post_transform(b->cx, n, &post));
    TRY(linear_scores(b, n, targets, &scores));
    out[0] = build_post_transform(b, scores, post);
    return STATUS_OK;
}

static Status expand_linear_classifier(Builder *b, const Node *n, Value **out) {
    Numbers labels, bias;
    Post post = POST_NONE;
    Value *scores = NULL;
    TRY(read_numbers(b, n, "classlabels_ints", &labels));
    TRY(read_numbers(b, n, "intercepts", &bias));
    TRY(read_post_transform(b->cx, n, &post));
    REQUIRE(b->cx, n, labels.n >= 2, "classlabels_ints must name at least 2 classes");
    const bool is_binary = labels.n == 2 && bias.n == 1;
    REQUIRE(b->cx, n, !is_binary || post != POST_PROBIT, "PROBIT needs a score for each class");
    TRY(linear_scores(b, n, is_binary ? 1 : labels.n, &scores));
    out[0] = is_binary ? build_binary_label(b, scores, 0, &labels)
                       : build_best_label(b, scores, &labels);
    if (n->n_out > 1)
        out[1] = is_binary ? build_both_classes(b, scores, 1, post)
                           : build_post_transform(b, scores, post);
    return STATUS_OK;
}

DEFINE_ML_OP(Scaler, .min_in = 1, .max_in = 1, .attrs = "offset:F! scale:F!",
             .expand = expand_scaler);
DEFINE_ML_OP(Normalizer, .min_in = 1, .max_in = 1, .attrs = "norm:s", .expand = expand_normalizer);
DEFINE_ML_OP(Imputer, .min_in = 1, .max_in = 1,
             .attrs = "imputed_value_floats:F imputed_value_int64s:I replaced_value_float:f "
                      "replaced_value_int64:i",
             .expand = expand_imputer);
DEFINE_ML_OP(Binarizer, .min_in = 1, .max_in = 1, .attrs = "threshold:f",
             .expand = expand_binarizer);
DEFINE_ML_OP(ArrayFeatureExtractor, .min_in = 2, .max_in = 2, .expand = expand_extractor);
DEFINE_ML_OP(ZipMap, .min_in = 1, .max_in = 1, .attrs = "classlabels_int64s:I!",
             .limits = "only as an output, which stays a tensor", .expand = expand_zip_map);
DEFINE_ML_OP(LinearRegressor, .min_in = 1, .max_in = 1,
             .attrs = "coefficients:F! intercepts:F post_transform:s targets:i",
             .expand = expand_linear_regressor);
DEFINE_ML_OP(
    LinearClassifier, .min_in = 1, .max_in = 1, .max_out = 2,
    .attrs = "classlabels_ints:I! coefficients:F! intercepts:F multi_class:i post_transform:s",
    .limits = "no string labels", .expand = expand_linear_classifier);
