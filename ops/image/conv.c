/* Convolution, as a matrix product whose left side is the image itself.
 *
 * Images are kept with their channels adjacent. Each output pixel is then a row of A, whose
 * elements the micro-kernel finds through tables of offsets, and the weights are B. A result has
 * that order of strides too, so nothing is rearranged between convolutions. One of few channels is
 * a stencil instead, which keeps rows adjacent.
 *
 * The core op `conv(x, w)` has no bias, and takes its number of groups from its inputs' shapes. */
#include "ops/image/conv.h"

#include "kernels/image/border.h"
#include "kernels/image/stencil.h"
#include "kernels/image/winograd.h"
#include "ops/factors.h"
#include "ops/grad/grad.h"
#include "ops/math/elementwise.h"
#include "ops/registry.h"

/* Without input channels the result is zeros, however they are grouped. */
static int64_t count_groups(const Type *x, const Type *w) {
    return w->dims[1] ? x->dims[1] / w->dims[1] : 1;
}

static Status read_window(Ctx *cx, const Node *n, Window *w) {
    return window_over(cx, n, spatial_dims(&n->in[0]->type), spatial_dims(&n->in[1]->type), w);
}

static Status padded_type(Ctx *cx, const Node *n, const Window *w, const Type *x, Type *out) {
    int64_t dims[MAX_RANK] = {x->dims[0]};
    for (int i = 0; i < w->rank; i++) dims[1 + i] = padded_length(&w->axes[i]);
    dims[1 + w->rank] = x->dims[1];
    return make_type(cx, n, x->dtype, (Ints){dims, x->rank}, out);
}

Status conv_result(Ctx *cx, const Node *n, Type *out) {
    const Type *x = &n->in[0]->type, *w = &n->in[1]->type;
    TRY(check_rank(cx, n, 0, 3, MAX_RANK - 1));
    TRY(check_rank(cx, n, 1, x->rank, x->rank));
    int64_t groups = count_groups(x, w);
    if (groups == 0 || groups * w->dims[1] != x->dims[1] || w->dims[0] % groups)
        return REFUSE_NODE(cx, n, "the weights %s do not fit %" PRId64 " channels",
                           type_text(&cx->scratch, w), x->dims[1]);
    Window window;
    Type padded;
    TRY(read_window(cx, n, &window));
    TRY(padded_type(cx, n, &window, x, &padded));
    return window_result(cx, n, &window, x->dtype, x->dims[0], w->dims[0], out);
}

static Status infer_conv(Ctx *cx, const Node *n, Type *out) {
    TRY(conv_result(cx, n, out));
    return check_epilogue(cx, n, out, 1);
}

static void factors_conv(const Node *n, Factors *f) {
    const Type *x = &n->in[0]->type, *w = &n->in[1]->type;
    int64_t groups = count_groups(x, w);
    factor_pair(n, f, 0, 0, 0);
    if (groups > 1) {
        int group = factor_new(f, groups, FACTOR_FREE);
        factor_input(f, 0, 1, group);
        factor_input(f, 1, 0, group);
        factor_result(f, 0, 1, group);
    }
    if (w->dims[0] != groups) {
        int outputs = factor_new(f, w->dims[0] / groups, FACTOR_FREE);
        factor_input(f, 1, 0, outputs);
        factor_result(f, 0, 1, outputs);
    }
    if (w->dims[1] != 1) {
        int inputs = factor_new(f, w->dims[1], FACTOR_SUM);
        factor_input(f, 0, 1, inputs);
        factor_input(f, 1, 1, inputs);
    }
}

static bool window_conv(const Node *n, int input, int axis, AxisWindow *out) {
    if (input == 0) return image_window(n, spatial_dims(&n->in[1]->type), axis, out);
    return input == GEMM_RESIDUAL && axis != 1;
}

static double flops_conv(const Node *n) {
    const Type *w = &n->in[1]->type;
    return 2 * (double)type_elements(&n->out[0]->type) * (double)dims_product(w->dims, 1, w->rank);
}

/* The image as [batch, ..., channels]; in any order of strides, unless `adjacent`. */
static const Operand *channels_last(Call *c, bool adjacent) {
    int last = c->in[0]->view.type.rank - 1;
    View view = view_move_axis(&c->in[0]->view, 1, last);
    const Operand *image = call_view(c, c->in[0], &view);
    return adjacent && view.strides[last] != 1 ? call_dense(c, image) : image;
}

/* Such an image with its padding in place and its channels adjacent. */
static const Operand *padded_image(Call *c, const Window *w, const Operand *given) {
    Type type = given->view.type;
    for (int i = 0; i < w->rank; i++) type.dims[1 + i] = padded_length(&w->axes[i]);
    if (same_shape(&given->view.type, &type))
        return given->view.strides[type.rank - 1] == 1 ? given : call_dense(c, given);
    const Operand *padded = call_temporary(c, &type);
    View inside = padded->view;
    inside.type = given->view.type;
    for (int i = 0; i < w->rank; i++) inside.offset += w->axes[i].before * inside.strides[1 + i];
    call_job(c, zero_border_job(c->arena, w, &type), NO_OPERANDS, OPERANDS(padded));
    if (type_elements(&inside.type)) call_copy(c, given, call_view(c, padded, &inside));
    return padded;
}

const Operand *call_grouped_weights(Call *c, int64_t groups) {
    const View *w = &c->in[1]->view;
    int rank = w->type.rank;
    View view = view_move_axis(w, 1, rank - 1);
    view.type.rank++;
    view.type.dims[0] = groups;
    view.type.dims[rank] = w->type.dims[0] / groups;
    view.strides[rank] = w->strides[0];
    view.strides[0] *= view.type.dims[rank];
    return call_view(c, c->in[1], &view);
}

Product product_of_windows(const Call *c, const Window *window, const Operand *image) {
    const Type *x = &c->in[0]->view.type, *w = &c->in[1]->view.type;
    const int last = x->rank - 1;
    Product p = {{.a_rows = view_axes(&image->view, 0, last),
                  .a_depth = view_axes(&image->view, 1, last + 1),
                  .c_row = w->dims[0]},
                 {image}};
    Gemm *g = &p.gemm;
    for (int i = 0; i < window->rank; i++) {
        const WindowAxis *a = &window->axes[i];
        g->a_rows.type.dims[1 + i] = a->out;
        g->a_rows.strides[1 + i] *= a->out > 1 ? a->stride : 0;
        g->a_depth.type.dims[i] = a->kernel;
        g->a_depth.strides[i] *= a->kernel > 1 ? a->dilation : 0;
    }
    g->a_depth.type.dims[window->rank] = w->dims[1];

    /* Groups of one channel are the columns of a single product. */
    int64_t groups = count_groups(x, w);
    g->depthwise =
        groups > 1 && groups == w->dims[0] && w->dims[1] == 1 && image->view.strides[last] == 1;
    if (g->depthwise) groups = 1;
    g->n = w->dims[0] / groups;
    g->batch = (Type){.dtype = DTYPE_F32, .rank = 1, .dims = {groups}};
    g->batch_strides[GEMM_A][0] = w->dims[1] * image->view.strides[last];
    g->batch_strides[GEMM_C][0] = g->n;
    return p;
}

/* Narrows a signal and its window to what the results from `first` to before `end` read. */
static const Operand *stretch_of(Call *c, const Operand *signal, Window *w, int64_t first,
                                 int64_t end) {
    WindowAxis *a = &w->axes[0];
    const int64_t from = window_start(a, first);
    const int64_t to = window_start(a, end - 1) + (a->kernel - 1) * a->dilation + 1;
    const Range read = range_overlap((Range){from, to}, (Range){0, a->in});
    a->in = range_length(read);
    a->out = end - first;
    a->before = a->in ? read.begin - from : 0;
    a->after = to - from - a->before - a->in;
    View view = signal->view;
    view.type.dims[1] = a->in;
    view.offset += a->in ? read.begin * view.strides[1] : 0;
    return call_view(c, signal, &view);
}

/* The results whose windows have no padding, if it pays to read those in place: of one long signal.
 * Otherwise there are none. */
static Range unpadded_results(const Window *w, const View *image) {
    enum { LEAST_BYTES = 128 << 10 };
    const WindowAxis *a = &w->axes[0];
    if (w->rank != 1 || image->type.dims[0] != 1 || image->strides[2] != 1 ||
        type_bytes(&image->type) < LEAST_BYTES)
        return (Range){0};
    const IndexRange inside =
        range_inside(-a->before, a->stride, a->out, a->in - (a->kernel - 1) * a->dilation);
    return (Range){inside.first, inside.first + inside.count};
}

static const Operand *rows_from(Call *c, const Operand *operand, int64_t offset) {
    if (!operand || !offset) return operand;
    View view = operand->view;
    view.offset += offset;
    return call_view(c, operand, &view);
}

static void convolve_directly(Call *c, const Window *window) {
    const Operand *image = channels_last(c, false);
    const Range inner = unpadded_results(window, &image->view);
    const bool in_stretches = range_length(inner) > 0;
    if (!in_stretches) image = padded_image(c, window, image);
    Product p = product_of_windows(c, window, image);
    product_use_packed(&p, call_packed(c, call_grouped_weights(c, p.gemm.batch.dims[0]), 1));
    product_add_epilogue(c, &p, 1);
    if (!in_stretches) product_call(c, &p, gemm_job(c->arena, c->target, &p.gemm, NULL));
    const int64_t ends[] = {0, inner.begin, inner.end, window->axes[0].out};
    for (int i = 0; in_stretches && i + 1 < COUNT_OF(ends); i++) {
        if (ends[i] == ends[i + 1]) continue;
        Window narrow = *window;
        const Operand *stretch = stretch_of(c, image, &narrow, ends[i], ends[i + 1]);
        Product part = p;
        part.operands[GEMM_A] = padded_image(c, &narrow, stretch);
        const Gemm own = product_of_windows(c, &narrow, part.operands[GEMM_A]).gemm;
        part.gemm.a_rows = own.a_rows;
        part.gemm.a_depth = own.a_depth;
        const int64_t offset = ends[i] * p.gemm.c_row;
        part.operands[GEMM_RESIDUAL] = rows_from(c, p.operands[GEMM_RESIDUAL], offset);
        call_job(c, gemm_job(c->arena, c->target, &part.gemm, NULL),
                 (Operands){part.operands, GEMM_C}, OPERANDS(rows_from(c, c->out[0], offset)));
    }
}

static void convolve_by_winograd(Call *c, const Window *window) {
    const Type *w = &c->in[1]->view.type;
    const Operand *image = channels_last(c, true);
    const Operand *weights = call_packed(c, call_grouped_weights(c, 1), 1);
    if (w->dtype == DTYPE_F32) {
        Type type;
        Job transform = winograd_weights_job(c->arena, w->dims[1], w->dims[0], &type);
        weights = call_derive(c, "winograd", transform, weights, &type);
    }
    Product p = {{.c_row = w->dims[0]}, {image, weights}};
    product_add_epilogue(c, &p, 1);
    product_call(c, &p,
                 winograd_job(c->arena, c->target, window, &image->view, w->dtype, w->dims[0],
                              p.gemm.activation));
}

/* Returns false, and adds nothing, unless that is the way to compute it. */
static bool convolve_as_stencil(Call *c, const Window *window) {
    Operand *out = c->out[0];
    Stencil s = {.window = *window,
                 .image = c->in[0]->view,
                 .result = out->view,
                 .inputs = c->in[1]->view.type.dims[1],
                 .activation = call_activation(c)};
    if (!stencil_suits(&s)) return false;
    if (c->destination && has_adjacent_columns(&c->destination->view))
        call_alias(c, 0, c->destination, &c->destination->view);
    s.result = out->view;
    const Operand *residual = call_input(c, GEMM_RESIDUAL);
    if (residual && !has_adjacent_columns(&residual->view)) residual = call_dense(c, residual);
    if (residual) s.residual = residual->view;
    Product p = {
        .operands = {c->in[0],
                     call_converted(c, c->in[1], s.image.type.dtype), [GEMM_RESIDUAL] = residual}};
    for (int i = GEMM_SCALE; i <= GEMM_BIAS; i++)
        p.operands[i] = call_per_channel(c, i, out->view.type.dims[1]);
    product_call(c, &p, stencil_job(c->arena, &s));
    return true;
}

Status conv_on_tiles(const Call *c, Window *window, Type *padded) {
    TRY(read_window(c->cx, c->node, window));
    window_on_tiles(c, c->in[1], window);
    return padded_type(c->cx, c->node, window, &c->in[0]->view.type, padded);
}

static Status prepare_conv(Call *c) {
    const Type *x = &c->in[0]->view.type, *w = &c->in[1]->view.type;
    Window window;
    Type padded;
    TRY(conv_on_tiles(c, &window, &padded));
    if (convolve_as_stencil(c, &window)) return STATUS_OK;
    operand_lay_out_last(c->out[0], 1);
    if (x->dtype == DTYPE_F32 && c->in[1]->storage->constant && count_groups(x, w) == 1 &&
        winograd_suits(&window, w->dims[1], w->dims[0]))
        convolve_by_winograd(c, &window);
    else
        convolve_directly(c, &window);
    return STATUS_OK;
}

DEFINE_OP(conv, .min_in = 2, .max_in = 2, .attrs = CONV_ATTRS, .infer = infer_conv,
          .factors = factors_conv, .window = window_conv, .flops = flops_conv, .grad = grad_conv,
          .prepare = prepare_conv, .strided = ALL_STRIDED, .flags = OP_PRODUCT);
DEFINE_OP(fused_conv, .min_in = 2, .max_in = 5, .attrs = CONV_ATTRS " " EPILOGUE_ATTRS,
          .flags = OP_LOWERED, .infer = infer_conv, .window = window_conv, .flops = flops_conv,
          .prepare = prepare_conv, .strided = ALL_STRIDED);
