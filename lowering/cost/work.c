#include "lowering/cost/work.h"

#include <math.h>
#include <string.h>

#include "kernels/image/winograd.h"
#include "ops/factors.h"
#include "ops/math/elementwise.h"
#include "ops/nn/decoder.h"
#include "ops/quant/block_product.h"
#include "ops/quant/bytes.h"

/* In steps for each element. */
enum {
    TRANSCENDENTAL_STEPS = 14,
    CONVERSION_STEPS = 3, /* Between a float and a byte, with a scale and a zero point. */
    RESCALING_STEPS = 8,  /* Of an integer product's sums. */
    INTEGER_STEPS = 20,   /* Arithmetic on wider integers goes through 64 bits. */
    TRANSPOSING_STEPS = 12,
    WINOGRAD_STEPS = 14, /* For each element of the image, and of the result. */
};

/* Its 16 products are small, and so slower than one large one. */
static const double WINOGRAD_SPEED = 0.8;

/* A convolution with no more outputs in a group fills none of a matrix kernel's vectors. */
enum { FEW_OUTPUTS = 4 };

enum { MATRIX_UNIT_DEPTH = 64 };

static double function_steps(const char *text) {
    char name[32] = "";
    memcpy(name, text, (size_t)min_i64((int64_t)strcspn(text, " "), sizeof name - 1));
    if (!*name) return 0;
    if (has_word("to_bytes from_bytes Div Sqrt Reciprocal", name)) return CONVERSION_STEPS;
    const char *slow = "Exp Expm1 Log Log1p Pow Erf Tanh Sigmoid Softplus Gelu GeluTanh Swish "
                       "Sin Cos Tan Sinh Cosh Asin Acos Atan Asinh Acosh Atanh";
    return has_word(slow, name) ? TRANSCENDENTAL_STEPS : 1;
}

/* Of the formula or the activation that an op applies to each element. */
static double element_steps(const Node *n) {
    const Attr *steps = node_attr(n, "steps");
    const char *function = elementwise_function(n);
    if (!steps || !NODE_IS_ANY(n, &op_elementwise, &op_sweeps))
        return function_steps(function ? function : node_string(n, "activation", ""));
    const int64_t lean = node_int(n, "lean", 0); /* Of sweeps: the rest is seldom needed. */
    double sum = 0;
    for (int i = 0; i < (lean ? lean : steps->n); i++) sum += function_steps(steps->strings[i]);
    return sum * (double)node_int(n, "count", 1);
}

/* Lowers `share` to the part of the tensor that the tile is. */
static Type tile_of(const Value *v, int device, double *share) {
    const double whole = (double)type_elements(&v->type);
    if (!v->layout || v->layout->mesh->n_devices == 1 || whole == 0) return v->type;
    const Mesh *mesh = v->layout->mesh;
    const int position = device < 0 ? -1 : mesh_position(mesh, device);
    const Tile tile = layout_tile(v->layout, &v->type, position < 0 ? mesh->fullest : position);
    *share = fmin(*share, (double)type_elements(&tile.type) / whole);
    return tile.type;
}

/* A node's first operands and its result, on the device. */
typedef struct {
    Type in[3], out;
} Tiles;

static double elements(const Type *t) { return (double)type_elements(t); }

static bool is_elementwise(const Node *n) {
    return node_has(n, OP_ELEMENTWISE) || node_is(n, &op_elementwise);
}

static bool takes_winograd(const bool *constants, const Node *n, const Tiles *t) {
    const Type *w = &t->in[1];
    if (t->out.rank != 4 || t->in[0].dtype != DTYPE_F32 || !constants[n->in[1]->id] ||
        t->in[0].dims[1] != w->dims[1])
        return false;
    Window window = {.rank = 2};
    for (int i = 0; i < window.rank; i++) {
        AxisWindow a;
        node_window(n, 0, 2 + i, &a);
        window.axes[i] = (WindowAxis){.out = t->out.dims[2 + i],
                                      .kernel = a.size,
                                      .stride = a.stride,
                                      .dilation = a.dilation};
    }
    return winograd_suits(&window, w->dims[1], w->dims[0]);
}

/* Matrix kernels want an image's channels adjacent, and leave them so. A transfer other than
 * a halo's has the tensor's own order. So each term of a sum is transposed, to be sent and kept. */
static double transposed_elements(const Node *n, const Tiles *t) {
    enum { MOST_OPS_BETWEEN = 4 };
    const Node *source = n->in[0]->def;
    for (int i = 0; i < MOST_OPS_BETWEEN && is_elementwise(source); i++)
        source = source->in[0]->def;
    const bool gives_terms = n->out[0]->layout && layout_has_partial(n->out[0]->layout);
    const bool has_arrived =
        node_is(source, &op_transfer) && !layout_is_listed(source->out[0]->layout);
    return (has_arrived || node_is(source, &op_reduce)) * elements(&t->in[0]) +
           2 * gives_terms * elements(&t->out);
}

/* Winograd's method takes 16 products for a square of 2x2 pixels, and has 16 weights for 9. */
static void adjust_conv(const bool *constants, const Node *n, const Tiles *t, OpWork *w) {
    w->rows = elements(&t->out) / (double)t->out.dims[1];
    const int64_t groups = n->in[0]->type.dims[1] / max_i64(n->in[1]->type.dims[1], 1);
    if (n->in[1]->type.dims[0] <= FEW_OUTPUTS * groups) {
        w->steps += w->flops / 2;
        w->flops = 0;
        return;
    }
    w->steps += TRANSPOSING_STEPS * transposed_elements(n, t);
    if (takes_winograd(constants, n, t)) {
        const int64_t *out = t->out.dims;
        const double squares = (double)(ceil_div(out[2], 2) * ceil_div(out[3], 2));
        w->flops *= 16 * squares / (9 * (double)(out[2] * out[3])) / WINOGRAD_SPEED;
        w->steps += WINOGRAD_STEPS * (elements(&t->in[0]) + elements(&t->out));
        if (t->in[1].dtype == DTYPE_F32) w->weight_bytes *= 16.0 / 9;
    } else if (elements(&t->in[1]) > 0) {
        const Type *weights = &t->in[1];
        const int64_t line = weights->dims[1] * weights->dims[weights->rank - 1];
        w->reread_bytes =
            w->rows * elements(weights) / (double)weights->dims[0] * dtype_size(t->in[0].dtype);
        w->fill = (double)line / (double)round_up(line, MATRIX_UNIT_DEPTH);
    }
}

/* The first tokens of a step are taken to be of different sequences, and the rest of a prompt. */
static void adjust_attention(const Node *n, const Tiles *t, OpWork *w) {
    enum { USUAL_SEQUENCES = 16 };
    const Type *q = &t->in[0];
    const int64_t columns = q->dims[q->rank - 1] + t->out.dims[t->out.rank - 1];
    w->steps += TRANSCENDENTAL_STEPS * w->flops / 2 / (double)columns; /* For each score. */
    if (!node_has(n, OP_PAGED)) return;
    const double cached = node_is(n, &op_cross_attention)
                              ? elements(q) + elements(&t->out)
                              : elements(&t->in[1]) + elements(&t->in[2]);
    const double sequences = fmin(1, USUAL_SEQUENCES / (double)q->dims[1]);
    const DType cache = (DType)node_int(n, "cache", DTYPE_F16);
    w->weight_bytes += USUAL_CONTEXT * sequences * cached * dtype_size(cache);
}

/* Of a product's weights, the most that it reads: of experts, only those that are chosen. */
static double share_chosen(const Node *n) {
    const Value *chosen = node_is(n, &op_GroupedMatMul) ? n->in[2]
                          : is_block_product(n)         ? node_input(n, PRODUCT_CHOSEN)
                                                        : NULL;
    if (!chosen) return 1;
    return fmin(1, elements(&chosen->type) / (double)n->in[1]->type.dims[0]);
}

static double count_taps(const Node *n) {
    double taps = 1;
    AxisWindow a;
    for (int axis = 0; n->op->window && !node_is(n, &op_sweeps) && axis < n->out[0]->type.rank;
         axis++)
        if (node_window(n, 0, axis, &a)) taps *= (double)a.size;
    return taps;
}

OpWork op_work(const bool *constants, const Node *n, int device) {
    OpWork w = {.fill = 1};
    Tiles t = {0};
    double share = 1, written = 0;
    for (int i = n->n_out - 1; i >= 0; i--) {
        t.out = tile_of(n->out[i], device, &share);
        written += (double)type_bytes(&t.out);
    }
    if (type_elements(&t.out) == 0) return w;
    for (int i = 0; i < n->n_in; i++) {
        if (!n->in[i]) continue;
        const Type tile = tile_of(n->in[i], device, &share);
        *(constants[n->in[i]->id] ? &w.weight_bytes : &w.bytes) += (double)type_bytes(&tile);
        if (i < COUNT_OF(t.in)) t.in[i] = tile;
    }
    w.bytes += written;
    w.steps = elements(&t.out) * (element_steps(n) + RESCALING_STEPS * is_integer_product(n) +
                                  TRANSCENDENTAL_STEPS * node_is(n, &op_softmax));
    if ((is_elementwise(n) || node_is(n, &op_reduce)) && dtype_is_int(t.in[0].dtype) &&
        dtype_size(t.in[0].dtype) > 1)
        w.steps += INTEGER_STEPS * elements(&t.in[0]);
    if (!n->op->flops) { /* Such an op reads no more of a table than it writes. */
        w.bytes += fmin(w.weight_bytes, written);
        w.weight_bytes = 0;
        w.reread_bytes = written * (count_taps(n) - 1);
        w.steps += elements(&t.out) * (count_taps(n) - 1);
        return w;
    }
    w.flops = n->op->flops(n) * share;
    w.weight_bytes *= share_chosen(n);
    /* It runs on the interior of its tile, and again beside the halos. */
    if (n->op->window && n->in[0]->layout && layout_is_listed(n->in[0]->layout))
        w.weight_bytes *= 2;
    w.rows = t.out.rank ? (double)dims_product(t.out.dims, 0, t.out.rank - 1) : 1;
    if (NODE_IS_ANY(n, &op_conv, &op_fused_conv, &op_integer_conv, &op_fused_integer_conv))
        adjust_conv(constants, n, &t, &w);
    if (NODE_IS_ANY(n, &op_attention, &op_block_attention, &op_paged_attention,
                    &op_cross_attention))
        adjust_attention(n, &t, &w);
    return w;
}
