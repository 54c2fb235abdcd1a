"""8-bit models: QDQ pairs, ONNX Runtime's quantised ops, and whole networks."""

import re
import sys

import numpy as np
import pytest

from harness import ROOT, Graph, assert_close, meshc, on_model, reference, refusal, run
from op_checks import SPLITS, between, check, describe, floats, pick

sys.path.append(str(ROOT / "tools"))
import eight_bit_models

MS = {"domain": "com.microsoft"}
SPATIAL = {"n": 3, "split": "spatial"}


def codes(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def weights(rng, dtype, *shape):
    """Without VNNI, ONNX Runtime's sums of two products saturate on larger signed weights."""
    return codes(rng, dtype, *shape) // dtype(1 + (dtype == np.int8))


def scales(rng, *shape):
    return np.asarray(rng.uniform(0.01, 0.05, shape), np.float32)


def lowered_ops(model, feeds):
    text = on_model("opt", model, feeds, "--pass=fork").stdout
    return re.findall(r"= (\w+)\(", text)


def check_steps(g, splits=SPLITS):
    """Bytes may be one step off, since ONNX Runtime rounds in another order, but few are. Every
    split gives the same bytes."""
    expected, results = (
        reference(g.model(), g.feeds),
        [run(g.model(), g.feeds, **o) for o in splits],
    )
    for name, wanted in expected.items():
        got = results[0][name]
        if wanted.dtype.kind == "f":
            for result in results:
                assert_close(result, {name: wanted}, atol=1e-5 * np.abs(wanted).max())
            continue
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), describe(g, name)
        steps = np.abs(got.astype(int) - wanted)
        assert steps.max() <= 1, describe(g, name)
        assert steps.sum() <= 1 + steps.size // 50, describe(g, name)
        assert len(np.unique(wanted)) > 2, describe(g, name)
        for result in results[1:]:
            assert_close(result, {name: got})


def plain_convolution(x, w, groups, stride, dilation, pads):
    x = np.pad(x, [(0, 0), (0, 0), pads[0::2], pads[1::2]])
    reach = [(side - 1) * dilation + 1 for side in w.shape[2:]]
    patches = np.lib.stride_tricks.sliding_window_view(x, reach, (2, 3))
    patches = patches[:, :, ::stride, ::stride, ::dilation, ::dilation]
    patches = patches.reshape(len(x), groups, -1, *patches.shape[2:])
    y = np.einsum("bgcyxij,gocij->bgoyx", patches, w.reshape(groups, -1, *w.shape[1:]))
    return y.reshape(len(x), len(w), *y.shape[3:]).astype(np.int32)


def test_convolutions_of_every_kind(rng):
    g, expected = Graph(10), {}
    kinds = [(1, 3, 70), (1, 8, 5), (1, 1, 3), (3, 4, 2), (37, 1, 1), (4, 1, 3), (2, 5, 17)]
    for groups, inputs, outputs in kinds * 3:
        left, right = pick(rng, np.uint8, np.int8), pick(rng, np.uint8, np.int8)
        x = codes(rng, left, pick(rng, 1, 3), groups * inputs, *between(rng, 7, 12, 2))
        w = codes(rng, right, groups * outputs, inputs, *between(rng, 1, 3, 2))
        x_zero, w_zero = codes(rng, left), codes(rng, right, *pick(rng, (), (len(w),)))
        stride, dilation = between(rng, 1, 2, 2)
        pads = between(rng, 0, pick(rng, 0, 3), 4)
        image = g.input(x)
        if rng.integers(2):  # As another convolution leaves it.
            image = g.Transpose(g.input(x.transpose(0, 2, 3, 1).copy()), perm=[0, 3, 1, 2])
        window = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": pads}
        y = g.ConvInteger(image, pick(rng, w, g.input(w)), x_zero, w_zero, group=groups, **window)
        centred = x.astype(int) - x_zero, w.astype(int) - w_zero.reshape(-1, 1, 1, 1)
        expected[g.output(y)] = plain_convolution(*centred, groups, stride, dilation, pads)
    others = [{"env": {"MESHC_ISA": isa}, "threads": 2} for isa in ("avx2", "avx512vnni")]
    check(g, expected, [*SPLITS, SPATIAL, *others])


def test_zero_points_of_each_matrix_and_odd_shapes(rng):
    g, expected = Graph(10), {}
    for m, k, n in (0, 4, 3), (3, 4, 0), (1, 1, 1), (2, 8, 2), (40, 8, 70):
        x, y = codes(rng, np.uint8, m, k), codes(rng, np.int8, k, n)
        for left in x, g.input(x), g.Transpose(g.input(x.T.copy())):
            expected[g.output(g.MatMulInteger(left, y, np.uint8(9)))] = (x.astype("i") - 9) @ y
    image, w = g.input(codes(rng, np.uint8, 2, 0, 5)), codes(rng, np.int8, 3, 0, 2)
    expected[g.output(g.ConvInteger(image, w))] = np.zeros((2, 3, 4), np.int32)
    y, y_zero = codes(rng, np.int8, 3, 10, 7), codes(rng, np.int8, 3, 1, 7)
    for shape, zeros in [((3, 4, 10), (3, 4, 1)), ((2, 1, 4, 10), ()), ((10,), ())]:
        x, x_zero = codes(rng, np.uint8, *shape), codes(rng, np.uint8, *zeros)
        name = g.output(g.MatMulInteger(g.input(x), g.input(y), x_zero, y_zero))
        expected[name] = ((x.astype(int) - x_zero) @ (y.astype(int) - y_zero)).astype(np.int32)
    check(g, expected)


def test_pairs_round_products_run_on_bytes(rng):
    g = Graph(21)

    def activation(dtype, *shape):
        return g.DequantizeLinear(
            g.input(codes(rng, dtype, *shape)), scales(rng), codes(rng, dtype)
        )

    def weight(dtype, axis, *shape):
        each = [scales(rng, shape[axis]), codes(rng, dtype, shape[axis])]
        return g.DequantizeLinear(codes(rng, dtype, *shape), *each, axis=axis)

    for dtype in np.uint8, np.int8:
        result = np.float32(1), dtype(100)
        bias = g.DequantizeLinear(rng.integers(-999, 999, 12, np.int32), scales(rng))
        x = activation(dtype, 3, 6, 9, 9)
        y = g.Conv(x, weight(np.int8, 0, 12, 6, 3, 3), bias, pads=[1] * 4)
        y = g.DequantizeLinear(g.QuantizeLinear(g.Relu(y), *result), *result)
        y = g.MaxPool(y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        g.output(g.QuantizeLinear(g.Flatten(y), *result), g.QuantizeLinear(y, *result))
        x = g.Flatten(activation(dtype, 6, 5, 8))
        g.output(g.QuantizeLinear(g.Gemm(x, weight(dtype, 0, 12, 40), bias, transB=1), *result))
        y = g.MatMul(activation(dtype, 3, 6, 40), weight(dtype, 1, 40, 21))
        g.output(g.Tanh(g.Add(g.Mul(y, np.float32(0.01)), g.input(floats(rng, 3, 6, 21)))))
        keys = g.Transpose(activation(np.int8, 3, 7, 16), perm=[0, 2, 1])
        g.output(g.MatMul(activation(dtype, 3, 5, 16), keys))
    ops = lowered_ops(g.model(), g.feeds)
    assert (ops.count("fused_integer_conv"), ops.count("fused_integer_matmul")) == (2, 6)

    # Scales along the summed axis, and sums that pass 32 bits, are left to floats.
    g.output(g.MatMul(activation(np.uint8, 6, 40), weight(np.int8, 0, 40, 21)))
    deep = g.DequantizeLinear(g.input(np.full((3, 1 << 17), 128, np.uint8)), np.float32(1))
    g.output(g.MatMul(deep, g.Transpose(deep)))
    check_steps(g, [*SPLITS, SPATIAL])


def test_quantised_embeddings(rng):
    g = Graph(17)
    for dtype, has_segments in (np.uint8, True), (np.int8, False):
        ids, segments = (rng.integers(0, n, (3, 5), np.int32) for n in (30, 2))
        shapes = (30, 24), (16, 24), (2, 24), (24,), (24,)
        parts = [
            [codes(rng, dtype, *shape), scales(rng), dtype(rng.integers(99))] for shape in shapes
        ]
        parts[2] = parts[2] if has_segments else [None] * 3
        tables, steps, zeros = zip(*parts, strict=True)
        given = g.input(ids), g.input(segments) if has_segments else None
        operands = *given, *tables, g.input(np.tri(3, 5, 1, np.int32)), *steps, *zeros
        g.output(*g.QEmbedLayerNormalization(*operands, results=2, epsilon=0.1, **MS))
    check_steps(g, SPLITS[:2])


def test_the_qlinear_family(rng):
    g = Graph(17)
    for dtype in np.uint8, np.int8:
        middle = dtype(131 if dtype == np.uint8 else 3)

        def tensor(*shape, dtype=dtype, middle=middle):
            return g.input(codes(rng, dtype, *shape)), scales(rng), middle - dtype(rng.integers(9))

        result = np.float32(0.0317), middle
        for op in "QLinearAdd", "QLinearMul":
            g.output(g.op(op, *tensor(6, 5, 40), *tensor(5, 1), *result, **MS))
            g.output(g.op(op, *tensor(6, 40), *tensor(40), np.float32(0.37), **MS))
        g.output(g.QLinearSigmoid(*tensor(6, 40), np.float32(1 / 200), dtype(1), **MS))
        g.output(g.QLinearLeakyRelu(*tensor(6, 40), *result, alpha=0.3, **MS))
        g.output(
            g.QLinearWhere(rng.random((6, 1)) < 0.5, *tensor(6, 40), *tensor(40), *result, **MS)
        )
        g.output(g.QLinearConcat(*result, *tensor(6, 3, 8), *tensor(6, 5, 8), axis=-2, **MS))
        for last in 0, 1:
            window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}
            window |= {"channels_last": last, "count_include_pad": last}
            g.output(g.QLinearAveragePool(*tensor(3, 6, 7, 8), *result, **window, **MS))
            g.output(
                g.QLinearGlobalAveragePool(*tensor(3, 6, 3, 8), *result, channels_last=last, **MS)
            )
        for opset in 11, 13:
            shares = np.float32(1 / 256), dtype(np.iinfo(dtype).min)
            g.output(g.QLinearSoftmax(*tensor(6, 5, 4), *shares, axis=1, opset=opset, **MS))
        each = scales(rng, 5), codes(rng, dtype, 5)
        q = g.output(g.QuantizeLinear(g.input(floats(rng, 6, 4, 5)), *each, axis=2, **MS))
        g.output(g.DequantizeLinear(q, *each, axis=2, **MS))
    check_steps(g)


def test_the_products_of_onnx_runtime(rng):
    g = Graph(17)
    for dtype, each in [(np.uint8, ()), (np.int8, (12,)), (np.uint8, (12,))]:
        w, step, zero = weights(rng, dtype, 24, 12), scales(rng, *each), weights(rng, dtype, *each)
        x, x_step, x_zero = codes(rng, np.uint8, 6, 24), scales(rng), codes(rng, np.uint8)
        bias, offsets = floats(rng, 12), rng.integers(-9999, 9999, (6, 12), np.int32)
        plain = g.input(x), x_step, x_zero, w, step, zero
        turned = g.input(x.T.copy()), x_step, x_zero, w.T.copy(), step, zero
        g.output(g.QGemm(*plain, **MS), g.QGemm(*plain, offsets, alpha=0.5, **MS))
        g.output(
            g.QGemm(*turned, offsets[0], np.float32(2), np.uint8(99), transA=1, transB=1, **MS)
        )
        g.output(g.MatMulIntegerToFloat(g.input(x), w, x_step, step, x_zero, zero, bias, **MS))
        g.output(g.DynamicQuantizeMatMul(g.input(floats(rng, 3, 2, 24)), w, step, zero, bias, **MS))
        g.output(g.DynamicQuantizeMatMul(g.input(floats(rng, 6, 24)), w, step, **MS))

        each = (72,) if each else ()
        inputs = [g.input(codes(rng, np.uint8, 3, 5, 24)), weights(rng, dtype, 24, 72)]
        inputs += [floats(rng, 72), x_step / 8, scales(rng, *each) / 8]
        inputs += [g.input(np.array([5, 2, 4], np.int32)), x_zero, weights(rng, dtype, *each)]
        g.output(g.QAttention(*inputs, num_heads=3, **MS))
        inputs[5], past = None, g.input(floats(rng, 2, 3, 3, 4, 8))
        g.output(*g.QAttention(*inputs, past, num_heads=3, unidirectional=1, results=2, **MS))
    check_steps(g)


BYTES, ONE, ZERO = np.zeros((2, 3), np.uint8), np.float32(1), np.uint8(0)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "words"),
    [
        ("QLinearAdd", [BYTES, ONE, ZERO, BYTES, ONE, ZERO], {}, "input 6"),
        ("QLinearSigmoid", [BYTES, ONE, ZERO, ONE, ZERO, ZERO], {}, "inputs"),
        ("QLinearSigmoid", [BYTES, ONE, ZERO, ONE], {"alpha": 1.0}, "alpha"),
        ("QLinearSigmoid", [BYTES, ONE, np.int8(0), ONE], {}, "one element type"),
        ("QLinearConcat", [ONE, ZERO, BYTES, ONE, ZERO, BYTES], {"axis": 0}, "three inputs"),
        ("QGemm", [BYTES, ONE, ZERO, BYTES, ONE, ZERO], {}, "inner sizes"),
        (
            "QAttention",
            [BYTES[None], BYTES.T, np.ones(2, "f"), ONE, ONE],
            {"num_heads": 1},
            "three",
        ),
    ],
)
def test_refusals(op, inputs, attributes, words):
    g = Graph(17)
    g.output(g.op(op, *inputs, name="culprit", **attributes, **MS))
    message = refusal(g.model())
    assert words in message
    assert "culprit" in message


def test_the_gradient_of_a_scale(rng):
    g = Graph(21)
    q, zeros = codes(rng, np.int8, 4, 5), codes(rng, np.int8, 5)
    steps = g.DequantizeLinear(g.input(q), g.input(scales(rng, 5), "scale"), zeros)
    g.output(g.ReduceSum(steps, keepdims=0))
    outputs = run(g.model(), g.feeds, grad="scale")
    (gradient,) = (array for array in outputs.values() if array.shape == (5,))
    np.testing.assert_array_equal(gradient, (q.astype(int) - zeros).sum(0))


def test_check_takes_no_measure_from_a_tie_that_gives_nan(tmp_path):
    g, step = Graph(21), (np.float32(1), np.int8(0))
    x = g.input(np.float32([-0.5, 4]))
    g.output(g.Sqrt(g.DequantizeLinear(g.QuantizeLinear(x, *step), *step)))
    np.save(tmp_path / "y.npy", np.float32([0, 1000]))
    result = on_model("check", g.model(), g.feeds, expect=tmp_path / "y.npy", status=4)
    assert "differs" in result.stdout


def test_check_does_not_average_one_wrong_element_away(tmp_path):
    g, step = Graph(21), (np.float32(1), np.int8(0))
    x = np.full(10000, 2.5, np.float32)
    g.output(g.DequantizeLinear(g.QuantizeLinear(g.input(x), *step), *step))
    for first, status in (3, 0), (100, 4):
        np.save(tmp_path / "y.npy", np.float32([first, *np.round(x[1:])]))
        on_model("check", g.model(), g.feeds, expect=tmp_path / "y.npy", status=status)


def test_check_tells_ties_from_faults(rng, tmp_path):
    g = Graph(21)
    x = np.float32(0.1) * rng.integers(-99, 99, (20, 30)).astype(np.float32)
    x[::2, 0] += np.float32(0.05)
    step, w = (np.float32(0.1), np.int8(0)), floats(rng, 30, 8)
    y = g.output(g.MatMul(g.DequantizeLinear(g.QuantizeLinear(g.input(x), *step), *step), w))

    def verdict(steps, status):
        np.savez(tmp_path / "y.npz", **{y: np.float32(0.1) * steps @ w})
        return on_model(
            "check", g.model(), g.feeds, expect=tmp_path / "y.npz", status=status
        ).stdout

    steps = x / np.float32(0.1)
    assert "matches but for ties" in verdict(np.floor(steps + np.float32(0.6)), 0)
    assert "differs" in verdict(np.round(steps) + (np.arange(30) < 5), 4)


@pytest.mark.full
def test_resnet_18(tmp_path):
    paths = eight_bit_models.resnets(tmp_path, width=16, side=96)
    feeds = eight_bit_models.images(3, 96, seed=2)
    np.savez(tmp_path / "images.npz", **feeds)
    exact = reference(paths["float"], feeds)["logits"]
    for form in eight_bit_models.FORMS:
        ops = lowered_ops(paths[form], feeds)
        assert (ops.count("fused_integer_conv"), ops.count("fused_integer_matmul")) == (20, 1)
        error = np.linalg.norm(run(paths[form], feeds)["logits"] - exact)
        assert error <= 1.2 * np.linalg.norm(reference(paths[form], feeds)["logits"] - exact)
        for n, split in (2, "spatial"), (3, "tensor"), (2, "pipeline"), (3, "data"):
            meshc("check", paths[form], n=n, split=split, inputs=tmp_path / "images.npz")
