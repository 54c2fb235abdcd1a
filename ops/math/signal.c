/* Fourier transforms, and the windows and filter banks that go with them. A complex tensor has a
 * last axis of 2: the real and the imaginary part. */
#include <math.h>

#include "kernels/fft.h"
#include "ops/compose.h"
#include "ops/factors.h"
#include "ops/registry.h"

/* ---- fft: the forward transform of [..., length, 2] */

static Status check_length(Ctx *cx, const Node *n, int64_t length) {
    REQUIRE(cx, n, length >= 1 && length <= MAX_FFT_LENGTH,
            "the transform's length is %" PRId64 ", but must be from 1 to %d", length,
            MAX_FFT_LENGTH);
    return STATUS_OK;
}

static Status infer_fft(Ctx *cx, const Node *n, Type *out) {
    *out = n->in[0]->type;
    TRY(check_dtype(cx, n, 0, FLOAT_TYPES));
    TRY(check_rank(cx, n, 0, 2, MAX_RANK));
    REQUIRE(cx, n, out->dims[out->rank - 1] == 2, "its input must have a last axis of 2");
    return check_length(cx, n, out->dims[out->rank - 2]);
}

static void factors_fft(const Node *n, Factors *f) {
    for (int axis = 0; axis < n->out[0]->type.rank - 2; axis++) factor_broadcast_axis(n, f, axis);
}

static Status prepare_fft(Call *c) {
    const Type *t = &c->in[0]->view.type;
    const Operand *in = call_converted(c, c->in[0], DTYPE_F64);
    const Operand *out = call_result_as(c, c->out[0], DTYPE_F64);
    Job job = fft_job(c->arena, dims_product(t->dims, 0, t->rank - 2), t->dims[t->rank - 2]);
    call_job(c, job, OPERANDS(in), OPERANDS(out));
    call_convert_result(c, out, c->out[0]);
    return STATUS_OK;
}

/* ---- Transforms */

static Status complex_input(Builder *b, const Node *n, Value *x, Value **out) {
    int last = x->type.rank - 1;
    REQUIRE(b->cx, n, x->type.dims[last] == 1 || x->type.dims[last] == 2,
            "input 0 is %s, but its last axis must be 1 (real) or 2 (complex)",
            type_text(&b->cx->scratch, &n->in[0]->type));
    *out = build_fit(b, x, last, 2, 0);
    return STATUS_OK;
}

static Value *build_conjugate(Builder *b, Value *x) {
    return build2(b, &op_Mul, x,
                  build_cast(b, build_ints(b, (int64_t[]){1, -1}, 2), x->type.dtype));
}

static Value *build_forward(Builder *b, Value *x, int64_t length, bool one_sided) {
    int axis = x->type.rank - 2;
    Value *y = build1(b, &op_fft, build_fit(b, x, axis, length, 0));
    return one_sided ? build_slice(b, y, axis, 0, length / 2 + 1) : y;
}

/* From one side, the spectrum is completed to that of a real signal. */
static Value *build_inverse(Builder *b, Value *x, int64_t length, bool one_sided) {
    int axis = x->type.rank - 2;
    if (one_sided) {
        x = build_fit(b, x, axis, length / 2 + 1, 0);
        Value *mirrored = build_flip(b, build_slice(b, x, axis, 1, (length - 1) / 2), axis);
        x = build_concat(b, VALUES(x, build_conjugate(b, mirrored)), axis);
    }
    Value *y = build_conjugate(b, build_forward(b, build_conjugate(b, x), length, false));
    return build_with(b, &op_Div, one_sided ? build_slice(b, y, axis + 1, 0, 1) : y,
                      (double)length);
}

static Status expand_dft(Builder *b, const Node *n, Value **out) {
    const Type *t = &n->in[0]->type;
    bool inverse = node_int(n, "inverse", 0), one_sided = node_int(n, "onesided", 0);
    int64_t given = n->opset < 20 ? 1 : -2;
    int axis;
    Value *x;
    TRY(check_dtype(b->cx, n, 0, FLOAT_TYPES));
    TRY(check_rank(b->cx, n, 0, 2, MAX_RANK));
    TRY(require_int(b, n, "axis", 2, &given));
    TRY(normalise_axis(b->cx, n, given, t->rank, &axis));
    REQUIRE(b->cx, n, axis < t->rank - 1,
            "the last axis holds the real and imaginary parts, and cannot be transformed");
    int64_t length = inverse && one_sided ? 2 * (t->dims[axis] - 1) : t->dims[axis];
    TRY(require_int(b, n, "dft_length", 1, &length));
    TRY(check_length(b->cx, n, length));
    TRY(complex_input(b, n, build_working_input(b, n, 0), &x));
    x = build_move_axis(b, x, axis, t->rank - 2);
    Value *y = (inverse ? build_inverse : build_forward)(b, x, length, one_sided);
    out[0] = build_cast(b, build_move_axis(b, y, t->rank - 2, axis), t->dtype);
    return STATUS_OK;
}

/* Of a real signal, the first bin and that of half the length are real. The sign of the rounding
 * noise in their imaginary parts would decide a phase, so it is not left to chance. PyTorch exports
 * `angle` in a form that gives its own +pi only if that part is above zero, and -pi for an exact
 * zero. ONNX Runtime has the exact zero if the length is a power of two, and otherwise noise that
 * is mostly positive. Models that are published for it rely on that. */
static Value *settle_real_bins(Builder *b, Value *spectrum, int64_t length) {
    const DType dtype = spectrum->type.dtype;
    Value *real = build_slice(b, spectrum, 3, 0, 1), *imaginary = build_slice(b, spectrum, 3, 1, 1);
    Value *bins = build_iota(b, DTYPE_I64, spectrum->type.dims[2], 0, 2);
    Value *turns =
        build2(b, &op_Mod, build2(b, &op_Add, bins, bins), build_int_scalar(b, DTYPE_I64, length));
    Value *is_real = build2(b, &op_Equal, turns, build_int_scalar(b, DTYPE_I64, 0));
    Value *settled = length & (length - 1)
                         ? build_with(b, &op_Mul, build1(b, &op_Abs, real), 0x1p-60)
                         : build_scalar(b, dtype, 0);
    imaginary = build_where(b, is_real, settled, imaginary);
    return build_concat(b, VALUES(real, imaginary), 3);
}

static Status expand_stft(Builder *b, const Node *n, Value **out) {
    enum { SIGNAL, STEP, WINDOW, LENGTH };
    Ctx *cx = b->cx;
    TRY(check_floats(cx, n, INTS(SIGNAL, WINDOW)));
    TRY(check_rank(cx, n, SIGNAL, 2, 3));
    Value *x = build_working_input(b, n, SIGNAL), *window = build_working_input(b, n, WINDOW);
    /* PyTorch leaves the last axis of a real signal out. */
    TRY(complex_input(b, n, x->type.rank == 2 ? build_unsqueeze(b, x, 2) : x, &x));
    int64_t total = x->type.dims[1], step = 0;
    int64_t length = window ? type_elements(&window->type) : total;
    TRY(require_int(b, n, "frame_step", STEP, &step));
    TRY(require_int(b, n, "frame_length", LENGTH, &length));
    TRY(check_length(cx, n, length));
    TRY(check_dims(cx, n, WINDOW, INTS(length)));
    REQUIRE(cx, n, step > 0 && length <= total,
            "cannot cut %" PRId64 " samples into frames of %" PRId64 " that lie %" PRId64 " apart",
            total, length, step);

    Value *frames = build_iota(b, DTYPE_I64, (total - length) / step + 1, 0, 2);
    Value *starts = build2(b, &op_Mul, frames, build_int_scalar(b, DTYPE_I64, step));
    x = build_gather(b, x, build2(b, &op_Add, starts, build_iota(b, DTYPE_I64, length, 1, 2)), 1);
    if (window) x = build2(b, &op_Mul, x, build_unsqueeze(b, window, 1));
    x = build_forward(b, x, length, node_int(n, "onesided", 1));
    const Type *signal = &n->in[SIGNAL]->type;
    if (signal->rank == 2 || signal->dims[2] == 1) x = settle_real_bins(b, x, length);
    out[0] = build_cast(b, x, signal->dtype);
    return STATUS_OK;
}

/* ---- Tables */

/* a0 - a1 cos(phase) + a2 cos(2 phase) */
static Status expand_cosine_window(Builder *b, const Node *n, double a0, double a1, double a2,
                                   Value **out) {
    int64_t size = 0;
    DType dtype;
    TRY(require_int(b, n, "size", 0, &size));
    TRY(node_dtype(b->cx, n, "output_datatype", DTYPE_F32, &dtype));
    REQUIRE(b->cx, n, size >= 0, "size is %" PRId64 ", which is negative", size);
    Tensor *window = table_new(b, dtype, INTS(size));
    int64_t period = max_i64(1, node_int(n, "periodic", 1) ? size : size - 1);
    for (int64_t i = 0; i < size; i++) {
        double phase = 2 * M_PI * (double)i / (double)period;
        table_set(window, i, a0 - a1 * cos(phase) + a2 * cos(2 * phase));
    }
    out[0] = build_tensor(b, window);
    return STATUS_OK;
}

static Status expand_hann(Builder *b, const Node *n, Value **out) {
    return expand_cosine_window(b, n, 0.5, 0.5, 0, out);
}

static Status expand_hamming(Builder *b, const Node *n, Value **out) {
    if (n->opset < 29) return expand_cosine_window(b, n, 25.0 / 46, 21.0 / 46, 0, out);
    return expand_cosine_window(b, n, node_float(n, "alpha", 0.54), node_float(n, "beta", 0.46), 0,
                                out);
}

static Status expand_blackman(Builder *b, const Node *n, Value **out) {
    return expand_cosine_window(b, n, 0.42, 0.5, 0.08, out);
}

/* Evenly spaced on the mel scale, which is logarithmic in 700 Hz plus the frequency. */
static double hertz_between(double low, double high, double fraction) {
    return fraction == 0 ? low : (700 + low) * pow((700 + high) / (700 + low), fraction) - 700;
}

/* A triangle in one column that rises from row edges[0] to edges[1], and falls until edges[2]. */
static void fill_triangle(Tensor *t, int64_t column, const int64_t *edges) {
    int64_t end = min_i64(max_i64(edges[2], edges[1] + 1), t->type.dims[0]);
    for (int64_t row = edges[0]; row < end; row++) {
        int64_t foot = row < edges[1] ? edges[0] : edges[2];
        double height = row == edges[1] ? 1 : (double)(row - foot) / (double)(edges[1] - foot);
        table_set(t, row * t->type.dims[1] + column, fabs(height));
    }
}

static Status expand_mel_weights(Builder *b, const Node *n, Value **out) {
    int64_t bins = 0, length = 0, rate = 0;
    double low = 0, high = 0;
    DType dtype;
    TRY(require_int(b, n, "num_mel_bins", 0, &bins));
    TRY(require_int(b, n, "dft_length", 1, &length));
    TRY(require_int(b, n, "sample_rate", 2, &rate));
    TRY(require_float(b, n, "lower_edge_hertz", 3, &low));
    TRY(require_float(b, n, "upper_edge_hertz", 4, &high));
    TRY(node_dtype(b->cx, n, "output_datatype", DTYPE_F32, &dtype));
    TRY(check_length(b->cx, n, length));
    REQUIRE(b->cx, n, bins >= 0 && rate > 0 && low >= 0 && low <= high && high <= (double)rate,
            "cannot lay %" PRId64 " bins from %g to %g Hz at a sample rate of %" PRId64, bins, low,
            high, rate);
    Tensor *weights = table_new(b, dtype, INTS(length / 2 + 1, bins));
    for (int64_t bin = 0; bin < bins; bin++) {
        int64_t edges[3];
        for (int i = 0; i < 3; i++) {
            double hertz = hertz_between(low, high, (double)(bin + i) / (double)(bins + 2));
            edges[i] = (int64_t)((double)(length + 1) * hertz / (double)rate);
        }
        fill_triangle(weights, bin, edges);
    }
    out[0] = build_tensor(b, weights);
    return STATUS_OK;
}

#define TAPER_ATTRS "output_datatype:i periodic:i"
#define LENGTH_LIMIT "Transforms of up to 2^22 points"

DEFINE_OP(fft, .min_in = 1, .max_in = 1, .infer = infer_fft, .factors = factors_fft,
          .prepare = prepare_fft);
DEFINE_OP(DFT, .since = 17, .min_in = 1, .max_in = 3, .attrs = "axis:i inverse:i onesided:i",
          .limits = LENGTH_LIMIT, .expand = expand_dft);
DEFINE_OP(STFT, .since = 17, .min_in = 2, .max_in = 4, .attrs = "onesided:i",
          .limits = LENGTH_LIMIT, .expand = expand_stft);
DEFINE_OP(HannWindow, .since = 17, .min_in = 1, .max_in = 1, .attrs = TAPER_ATTRS,
          .expand = expand_hann);
DEFINE_OP(HammingWindow, .since = 17, .min_in = 1, .max_in = 1,
          .attrs = "alpha:f beta:f " TAPER_ATTRS, .expand = expand_hamming);
DEFINE_OP(BlackmanWindow, .since = 17, .min_in = 1, .max_in = 1, .attrs = TAPER_ATTRS,
          .expand = expand_blackman);
DEFINE_OP(MelWeightMatrix, .since = 17, .min_in = 5, .max_in = 5, .attrs = "output_datatype:i",
          .expand = expand_mel_weights);
