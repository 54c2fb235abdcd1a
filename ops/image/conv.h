/* Convolution, for the ops that are built on it, and for that of bytes. */
#pragma once

#include "ops/image/window.h"
#include "ops/math/product.h"

#define ONNX_CONV_ATTRS WINDOW_ATTRS "group:i kernel_shape:I"
#define CONV_ATTRS "dilations:I pads:I strides:I"

/* Those of a core convolution with such windows. */
Attrs conv_attrs(Arena *a, const Window *w);

/* Checks the shapes of a core convolution. The result has the element type of the image. */
Status conv_result(Ctx *cx, const Node *n, Type *out);

/* The windows over the call's tiles, and the image's as [batch, ..., channels] with its padding. */
Status conv_on_tiles(const Call *c, Window *window, Type *padded);

/* A product whose A is such a padded image, and whose batch is the groups. It has no B yet. */
Product product_of_windows(const Call *c, const Window *window, const Operand *image);

/* The weights [outputs, inputs, taps...] as [groups, taps..., inputs, outputs of a group]. */
const Operand *call_grouped_weights(Call *c, int64_t groups);
