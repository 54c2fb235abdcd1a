"""MatMul, Gemm, Conv and ConvTranspose, alone and with fused epilogues, under every split."""

import itertools

import numpy as np
import pytest

from harness import Graph, assert_close, assert_matches_reference, reference, refusal, run

SETTINGS = {
    "threads": {"threads": 2},
    "portable": {"env": {"MESHC_ISA": "portable"}},
    "tensor": {"n": 3, "split": "tensor"},
    "data": {"n": 3, "split": "data"},
}
under_every_setting = pytest.mark.parametrize("options", SETTINGS.values(), ids=SETTINGS)


def whole(rng, *shape, dtype=np.float32):
    """Small integers, whose sums are exact in any order."""
    return rng.integers(-3, 4, shape).astype(dtype)


def operand(g, array, constant):
    return g.weight(array) if constant else g.input(array)


MATMUL_SHAPES = [
    ((7,), (7,)),
    ((40,), (40, 19)),
    ((19, 40), (40,)),
    ((2, 3, 5, 33), (33,)),
    ((33,), (2, 3, 33, 5)),
    ((1, 70), (70, 1100)),
    ((3, 70), (70, 3)),
    ((2, 3, 13, 9), (9, 21)),
    ((2, 3, 13, 9), (2, 1, 9, 21)),
    ((2, 1, 13, 9), (3, 9, 21)),
    ((13, 9), (2, 3, 9, 21)),
    ((4, 1, 9), (4, 9, 1)),
    ((5, 1), (1, 17)),
    ((5, 0), (0, 17)),
    ((0, 4), (4, 17)),
    ((2, 0, 3, 4), (4, 5)),
    ((210, 600), (600, 150)),
]


def reversed_axes(g, array, constant):
    """The same value, with its strides in the opposite order."""
    return g.Transpose(operand(g, np.ascontiguousarray(array.T), constant))


@under_every_setting
def test_matmul_shapes_and_layouts(rng, options):
    g, expected = Graph(), {}
    for (left, right), constant in itertools.product(MATMUL_SHAPES, [False, True]):
        a, b = whole(rng, *left), whole(rng, *right)
        for make_a, make_b in itertools.product([operand, reversed_axes], repeat=2):
            expected[g.output(g.MatMul(make_a(g, a, False), make_b(g, b, constant)))] = a @ b
    assert_close(run(g.model(), g.feeds, **options), expected, rtol=0, atol=0)


def test_matmul_element_types(rng):
    g, expected = Graph(), {}
    for dtype in [np.float16, np.float64, np.int32, np.int64, np.uint32, np.uint64]:
        a, b = whole(rng, 2, 5, 30, dtype=dtype), whole(rng, 30, 7, dtype=dtype)
        expected[g.output(g.MatMul(g.input(a), reversed_axes(g, b, True)))] = a @ b
    large = np.full((2, 2), 2**31 - 1, np.int32)
    expected[g.output(g.MatMul(g.input(large), large))] = large @ large
    # In f16 this sum would stop growing at 2048.
    ones = np.ones(3000, np.float16)
    expected[g.output(g.MatMul(g.input(ones), ones))] = np.float16(3000)
    assert_close(run(g.model(), g.feeds), expected, rtol=0, atol=0)


@under_every_setting
def test_an_f64_row_times_a_wide_matrix(rng, options):
    g, expected = Graph(), []
    for batch, k, n in [((), 1, 256), ((), 8, 257), ((), 9, 1031), ((), 70, 3100), ((2,), 19, 800)]:
        shapes = [(*batch, 1, k), (*batch, k, n), (n,)]
        a, b, bias = (whole(rng, *shape, dtype=np.float64) for shape in shapes)
        g.output(g.Add(g.MatMul(g.input(a), g.input(b)), g.weight(bias)))
        expected.append(a @ b + bias)
    for got, wanted in zip(run(g.model(), g.feeds, **options).values(), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_a_long_sum_keeps_its_precision():
    """Added one after another in f32, these would be off by a percent."""
    g, x = Graph(), np.full((1, 1 << 20), 0.1, np.float32)
    ones = g.Expand(np.ones((1, 1), np.float32), np.array([x.size, 5]))
    y = g.output(g.MatMul(g.input(x), ones))
    assert_close(run(g.model(), g.feeds), {y: np.full((1, 5), x.sum(dtype=float), np.float32)})


@under_every_setting
def test_gemm(rng, options):
    g = Graph()
    biases = [None, (), (1,), (18,), (7, 1), (7, 18)]
    for trans_a, trans_b, bias in itertools.product([0, 1], [0, 1], biases):
        a = whole(rng, *((20, 7) if trans_a else (7, 20)))
        b = whole(rng, *((18, 20) if trans_b else (20, 18)))
        c = None if bias is None else whole(rng, *bias)
        alpha, beta = rng.choice([1, 0.5]), rng.choice([1, -2, 0.0])
        g.output(g.Gemm(g.input(a), b, c, transA=trans_a, transB=trans_b, alpha=alpha, beta=beta))
    assert_matches_reference(g.model(), g.feeds, **options)


def random_window(rng):
    rank = int(rng.integers(1, 4))
    kernel, dilations = rng.integers(1, 4, rank), rng.integers(1, 3, rank)
    attributes = {"strides": rng.integers(1, 4, rank).tolist()}
    if rng.random() < 0.3:
        attributes["auto_pad"] = str(rng.choice(["VALID", "SAME_UPPER", "SAME_LOWER"]))
    else:
        attributes["dilations"] = dilations.tolist()
        attributes["pads"] = rng.integers(0, 3, 2 * rank).tolist()
    return kernel, rng.integers(5, [0, 30, 12, 7][rank], rank), attributes


def random_channels(rng):
    """Groups, and the inputs and outputs of each."""
    kinds = [(1, 3, 20), (1, 17, 5), (1, 1, 1), (2, 3, 4), (19, 1, 1), (32, 1, 1), (4, 1, 2)]
    return kinds[rng.integers(len(kinds))]


@under_every_setting
def test_random_convolutions(rng, options):
    g = Graph()
    for _ in range(60):
        kernel, image, attributes = random_window(rng)
        groups, inputs, outputs = random_channels(rng)
        x = whole(rng, int(rng.integers(1, 4)), groups * inputs, *image)
        x = (operand if rng.random() < 0.7 else reversed_axes)(g, x, False)
        w = operand(g, whole(rng, groups * outputs, inputs, *kernel), rng.random() < 0.7)
        bias = whole(rng, groups * outputs) if rng.random() < 0.5 else None
        g.output(g.Conv(x, w, bias, group=groups, **attributes))
    assert_matches_reference(g.model(), g.feeds, **options)


@under_every_setting
def test_wide_three_by_three_convolutions(rng, options):
    """These take Winograd's path, which is exact on small integers too."""
    g = Graph()
    for _ in range(12):
        inputs, outputs = int(rng.choice([32, 36, 96])), int(rng.choice([32, 44, 132, 264]))
        image, pads = rng.integers(8, 19, 2), rng.integers(0, 3, 4)
        x = (operand if rng.random() < 0.5 else reversed_axes)(
            g, whole(rng, 2, inputs, *image), False
        )
        y = g.Conv(x, whole(rng, outputs, inputs, 3, 3), pads=pads.tolist())
        shape = (2, outputs, *(image + pads[:2] + pads[2:] - 2))
        g.output(random_tail(g, rng, y, shape, (outputs, 1, 1)))
    assert_matches_reference(g.model(), g.feeds, **options)


@pytest.mark.parametrize("options", [{"threads": 2}, {"n": 2, "split": "spatial"}], ids=str)
def test_long_signals(rng, options):
    """Only their ends are copied to be padded. The first convolution makes channels adjacent."""
    g, channels, length = Graph(), 32, 2500
    x = g.Conv(g.input(whole(rng, 1, 8, length)), whole(rng, channels, 8, 1))
    for _ in range(16):
        kernel, stride, dilation = (int(n) for n in rng.integers(1, [8, 4, 13]))
        pads, groups = rng.integers(0, 40, 2) * rng.integers(0, 2, 2), int(rng.choice([1, 2, 32]))
        w = whole(rng, channels, channels // groups, kernel)
        y = g.Conv(x, w, pads=pads.tolist(), strides=[stride], dilations=[dilation], group=groups)
        results = (length + pads.sum() - (kernel - 1) * dilation - 1) // stride + 1
        g.output(random_tail(g, rng, y, (1, channels, results), (channels, 1)))
    w, bias = whole(rng, channels, 5, 8), whole(rng, 5)
    g.output(g.ConvTranspose(x, w, bias, strides=[4], pads=[2, 2]))
    assert_matches_reference(g.model(), g.feeds, **options)


@under_every_setting
def test_random_transposed_convolutions(rng, options):
    g = Graph()
    for _ in range(40):
        kernel, image, attributes = random_window(rng)
        groups, inputs, outputs = random_channels(rng)
        if attributes.get("auto_pad", "").startswith("SAME"):
            kernel = np.maximum(kernel, attributes["strides"])  # Else ONNX Runtime cuts it short.
        else:
            attributes["output_padding"] = rng.integers(0, attributes["strides"]).tolist()
        x, w = whole(rng, 2, groups * inputs, *image), whole(rng, groups * inputs, outputs, *kernel)
        bias = whole(rng, groups * outputs) if rng.random() < 0.5 else None
        g.output(g.ConvTranspose(g.input(x), w, bias, group=groups, **attributes))
    x, w = whole(rng, 1, 2, 4, 5), whole(rng, 2, 3, 3, 3)
    for shape in [[9, 11], [8, 8], [10, 12]]:
        g.output(g.ConvTranspose(g.input(x), w, strides=[2, 2], output_shape=shape))
    assert_matches_reference(g.model(), g.feeds, **options)


def with_infinities(rng, x):
    for value in [np.inf, np.inf, -np.inf, np.nan]:
        x[tuple(rng.integers(x.shape))] = value
    return x


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_infinite_pixels_reach_only_their_windows(rng, dtype):
    g = Graph()
    for _ in range(4):
        x = g.input(with_infinities(rng, whole(rng, 2, 32, 9, 11)))
        w = g.Cast(whole(rng, 132, 32, 3, 3, dtype=dtype), to=1)
        g.output(g.Conv(x, w, whole(rng, 132), pads=rng.integers(0, 3, 4).tolist()))
    for _ in range(30):
        kernel, image, attributes = random_window(rng)
        attributes.pop("auto_pad", None)
        x = g.input(with_infinities(rng, whole(rng, 2, 4, *image)))
        g.output(
            g.ConvTranspose(x, g.Cast(whole(rng, 4, 9, *kernel, dtype=dtype), to=1), **attributes)
        )
    expected = reference(g.model(), g.feeds)
    assert sum(np.isinf(y).any() and np.isfinite(y).any() for y in expected.values()) > 30
    assert_close(run(g.model(), g.feeds), expected, rtol=0, atol=0)


def test_transposed_convolutions_with_long_strides_and_dilations(rng):
    g = Graph()
    for kernel, stride, dilation in itertools.product([1, 2, 5, 8], [1, 4, 6], [1, 2, 3, 4, 9]):
        full = 4 * stride + (kernel - 1) * dilation + 1
        attributes = {
            "pads": rng.integers(0, (full + 1) // 2, 2).tolist(),
            "output_padding": [int(rng.integers(stride))],
        }
        x, w = g.input(whole(rng, 2, 3, 5)), whole(rng, 3, 2, kernel)
        g.output(g.ConvTranspose(x, w, strides=[stride], dilations=[dilation], **attributes))
    assert_matches_reference(g.model(), g.feeds)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_convolutions_of_other_types(dtype):
    def graph(element):
        g, rng = Graph(), np.random.default_rng(1)
        x, w = g.input(whole(rng, 2, 4, 6, 5, dtype=element)), whole(rng, 4, 2, 3, 2, dtype=element)
        for op in ["Conv", "ConvTranspose"]:
            bias = whole(rng, 4, dtype=element)
            g.output(g.op(op, x, w, bias, group=2, strides=[2, 1], pads=[1, 0, 0, 1]))
        return g

    plain, typed = graph(np.float32), graph(dtype)
    expected = {k: v.astype(dtype) for k, v in reference(plain.model(), plain.feeds).items()}
    assert_close(run(typed.model(), typed.feeds), expected, rtol=0, atol=0)


def random_tail(g, rng, y, shape, channel_shape):
    """Any order of the ops that an epilogue can hold, so that some fuse and some must not."""
    steps = [
        lambda y: g.Add(y, whole(rng, *channel_shape)),
        lambda y: g.Add(g.input(whole(rng, *channel_shape)), y),
        lambda y: g.Mul(y, whole(rng, *channel_shape) / 4),
        lambda y: g.Mul(np.float32(0.25), y),
        lambda y: g.Add(g.Neg(g.input(whole(rng, *shape))), y),
        lambda y: g.Add(y, g.Neg(reversed_axes(g, whole(rng, *shape), False))),
        lambda y: g.Add(y, whole(rng, shape[-2], 1)),
        lambda y: g.Clip(y, np.float32(-2), np.float32(6)),
        lambda y: g.Clip(y, None, np.float32(1)),
        lambda y: g.Mul(y, g.Sigmoid(y)),
        g.Relu,
        g.Gelu,
        g.Tanh,
    ]
    chosen = rng.integers(len(steps), size=rng.integers(1, 6))
    for step in np.sort(chosen) if rng.random() < 0.7 else chosen:
        y = steps[step](y)
    return y


@under_every_setting
def test_random_epilogues(rng, options):
    g = Graph()
    for _ in range(40):
        rows, n = int(rng.choice([1, 7])), int(rng.choice([1, 3, 16, 37]))
        w = (operand if rng.random() < 0.5 else reversed_axes)(
            g, whole(rng, 20, n), rng.random() < 0.7
        )
        y = g.MatMul(g.input(whole(rng, 3 * rows, 20)), w)
        shape = (3, rows, n) if rng.random() < 0.7 else (3, n, rows)
        g.output(random_tail(g, rng, g.Reshape(y, np.array(shape)), shape, shape[-1:]))

        groups, inputs, outputs = random_channels(rng)
        x, channels = g.input(whole(rng, 3, groups * inputs, 5, 4)), groups * outputs
        y = g.Conv(x, whole(rng, channels, inputs, 3, 3), group=groups, pads=[1, 1, 1, 1])
        g.output(random_tail(g, rng, y, (3, channels, 5, 4), (channels, 1, 1)))
    assert_matches_reference(g.model(), g.feeds, **options)


@under_every_setting
def test_residual_block_with_batch_normalisation(rng, options):
    g = Graph()

    def layer(x, inputs, outputs, size, stride=1):
        w = rng.standard_normal((outputs, inputs, size, size), np.float32) / size / inputs**0.5
        bias, *statistics = rng.uniform(0.5, 1.5, (5, outputs)).astype(np.float32)
        y = g.Conv(x, w, bias, pads=[size // 2] * 4, strides=[stride] * 2)
        return g.BatchNormalization(y, *statistics)

    x = g.input(rng.standard_normal((3, 8, 15, 14), np.float32))
    y = g.Relu(layer(g.Relu(layer(x, 8, 70, 1)), 70, 66, 3))
    g.output(g.Relu(g.Add(layer(y, 66, 40, 3, stride=2), layer(x, 8, 40, 1, stride=2))))
    assert_matches_reference(g.model(), g.feeds, **options)


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "words"),
    [
        ("MatMul", [(2, 3), (4, 5)], {}, "inner sizes differ, 3 and 4"),
        ("MatMul", [(2, 2, 3), (5, 3, 4)], {}, "broadcast"),
        ("Gemm", [(2, 3), (3, 4), (3,)], {}, "does not broadcast to the product"),
        ("Conv", [(1, 4, 5, 5), (2, 3, 3, 3)], {}, "do not fit 4 channels"),
        ("Conv", [(1, 4, 5, 5), (2, 4, 3, 3), (3,)], {}, "2 output channels"),
        ("Conv", [(1, 4, 2, 2), (2, 4, 3, 3)], {}, "no window fits"),
        ("Conv", [(1, 4, 5, 5), (2, 4, 3, 3)], {"strides": [0, 1]}, "strides"),
        ("ConvTranspose", [(1, 4, 5), (3, 2, 3)], {}, "do not fit 4 channels"),
        ("ConvTranspose", [(1, 4, 2), (4, 2, 3)], {"pads": [2, 2]}, "from length 2 to 0"),
    ],
)
def test_refusals(rng, op, shapes, attributes, words):
    g = Graph()
    g.output(g.op(op, *[g.input(whole(rng, *s)) for s in shapes], name="culprit", **attributes))
    message = refusal(g.model(), g.feeds)
    assert "culprit" in message
    assert words in message


def test_empty_convolutions(rng):
    g, expected = Graph(), {}
    for batch, inputs, outputs in [(0, 3, 4), (2, 0, 4), (2, 3, 0)]:
        x, bias = g.input(whole(rng, batch, inputs, 5, 5)), whole(rng, outputs)
        result = np.broadcast_to(bias[:, None, None], (batch, outputs, 5, 5))
        for op, channels in [("Conv", (outputs, inputs)), ("ConvTranspose", (inputs, outputs))]:
            y = g.op(op, x, whole(rng, *channels, 3, 3), bias, pads=[1] * 4)
            expected[g.output(y)] = result
    assert_close(run(g.model(), g.feeds), expected)
