/* What the ops of ai.onnx.ml share. Where ONNX is silent, they follow ONNX Runtime. */
#pragma once

#include "ops/compose.h"

/* In the order of TreeEnsemble's numbers. */
typedef enum { POST_NONE, POST_SOFTMAX, POST_LOGISTIC, POST_SOFTMAX_ZERO, POST_PROBIT } Post;

Status read_post_transform(Ctx *cx, const Node *n, Post *out);

/* Of scores[rows, targets]. A single target takes no transform but POST_PROBIT. */
Value *build_post_transform(Builder *b, Value *scores, Post post);

/* Input 0 as [rows, features] of `dtype`. A vector is one row. */
Status feature_rows(Builder *b, const Node *n, DType dtype, Value **out);

/* A list of numbers, from an attribute of any kind that holds one. */
typedef struct {
    const char *name;
    Tensor values;
    int64_t n; /* 0 if the attribute is absent. */
} Numbers;

/* Reads the attribute `name`, or NAME_as_tensor in its place. */
Status read_numbers(Builder *b, const Node *n, const char *name, Numbers *out);

/* The same for a list that must have that length. */
Status read_exactly(Builder *b, const Node *n, const char *name, int64_t length, Numbers *out);

static inline double number_at(const Numbers *list, int64_t i) {
    return tensor_double(&list->values, i);
}

static inline int64_t integer_at(const Numbers *list, int64_t i) {
    return tensor_int(&list->values, i);
}

/* A constant vector. */
Value *build_numbers(Builder *b, const Numbers *list, DType dtype);

/* i64[rows]: the label of each row's highest score, the first of equals. */
Value *build_best_label(Builder *b, Value *scores, const Numbers *labels);

/* i64[rows]: the second of two labels where score[rows, 1] is above `threshold`, else the first. */
Value *build_binary_label(Builder *b, Value *score, double threshold, const Numbers *labels);

/* [rows, 2]: `total` less the score, and the score. Only POST_LOGISTIC has an effect. */
Value *build_both_classes(Builder *b, Value *score, double total, Post post);
