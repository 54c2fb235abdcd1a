/* Block-quantised weights, as the ops that read them see them.
 *
 * A weight of shape [..., K] is up to three values, its parts. Each has the weight's leading axes,
 * and one more that runs along K. Only the codes are needed: in GGUF's formats they are the blocks'
 * bytes, and hold all. In ONNX's, an element is (code - zero point) * scale, and each `block`
 * elements of a row share the last two. A scale or zero point without axes serves all elements.
 *
 * `dequantise` gives the weight in f32. narrow-weights hands its parts and attributes to products
 * and lookups, which leaves it dead. */
#pragma once

#include "kernels/quant/quant.h"
#include "ops/compose.h"
#include "ops/factors.h"

enum { PART_CODES, PART_SCALES, PART_ZERO_POINTS, N_PARTS };

/* Splits cut K at multiples of this, where products with int8 also change their scale. */
enum { DEPTH_UNIT = 32 };

/* "format" is one of GGUF's, or the codes' element type. "depth" is K. With "packed", codes and
 * integer zero points share bytes, from the low bits up; else each has its own. "zero" stands for
 * missing zero points. "activations" is what the model asks of a product: "int8", or else f32. */
#define BLOCK_ATTRS "format:s! depth:i! block:i packed:i zero:i activations:s"

typedef struct {
    const QuantFormat *gguf; /* NULL for ONNX's formats, which the next three describe. */
    DType codes;
    bool packed;
    int zero;
    int64_t block, depth;
} BlockFormat;

/* Of a node that has passed check_parts. */
BlockFormat block_format(const Node *n);

/* For `infer`: the attributes, and the parts from input `first` on. Gives the weight's type. */
Status check_parts(Ctx *cx, const Node *n, int first, Type *weight);

/* Gives leading axis `axis` of the parts from input `first` on a factor. */
void factor_parts(const Node *n, Factors *f, int first, int axis, int factor);

/* Makes K a factor, of units of `*unit` elements, and gives it to the parts that can be cut so;
 * -1 if K cannot be split. Codes in larger blocks are left whole: see covering_bytes. */
int factor_depth(const Node *n, Factors *f, int first, FactorKind kind, int64_t *unit);

/* The bytes of a row of GGUF's blocks that hold these elements. */
Range covering_bytes(const QuantFormat *format, Range elements);

/* The elements `depth` of each row of the device's tiles, packed for the kernels. That is made once
 * if the parts are constant, and depends on nothing else, so products and lookups share it. */
Status call_packed_blocks(Call *c, int first, Range depth, QuantWeights *weights,
                          const Operand **out);

/* BLOCK_ATTRS. `activations` may be NULL. */
Attrs block_attrs(Arena *a, const BlockFormat *format, const char *activations);

/* A `dequantise`. */
Value *build_dequantised(Builder *b, const BlockFormat *format, Value *const parts[N_PARTS],
                         const char *activations);
