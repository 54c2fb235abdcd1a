"""Quantisation, integer products and bit packing. Integers must match exactly."""

import numpy as np
import pytest

from harness import Graph
from op_checks import assert_refused, between, by_evaluator, check, check_alone, floats, pick


def codes(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def scales(rng, *shape):
    return np.asarray(rng.uniform(0.01, 0.05, shape), np.float32)


@pytest.mark.parametrize("opset", [10, 13, 21])
def test_to_and_from_floats(rng, opset):
    g = Graph(opset)
    x = g.input(3 * floats(rng, 4, 7, 5))
    ties = g.input(np.arange(-300, 300, dtype=np.float32) / 2)
    grains = [((), {}), ((7,), {}), ((5,), {"axis": -1}), ((4, 3, 5), {"block_size": 3})]
    for dtype in [np.uint8, np.int8] + [np.uint16, np.int16] * (opset >= 21):
        g.output(g.QuantizeLinear(ties, np.float32(1), dtype(3)))
        for shape, attributes in grains[: {10: 1, 13: 3, 21: 4}[opset]]:
            parameters = [scales(rng, *shape), codes(rng, dtype, *shape)][: between(rng, 1, 2)]
            q = g.output(g.QuantizeLinear(x, *parameters, **attributes))
            g.output(g.DequantizeLinear(q, *parameters, **attributes))
    g.output(g.DequantizeLinear(g.input(codes(rng, np.int32, 4, 3)), scales(rng)))
    (check if opset == 21 else check_alone)(g)


def test_dynamic_quantisation_sees_all_rows(rng):
    g = Graph(11)
    x = floats(rng, 5, 40)
    for data in [x, np.abs(x), -np.abs(x), 0 * x]:
        q, scale, zero = g.DynamicQuantizeLinear(g.input(data), results=3)
        g.output(q, scale, zero, g.MatMulInteger(q, codes(rng, np.uint8, 40, 9), zero, np.uint8(7)))
    check(g)


def test_integer_products_are_exact_at_any_depth(rng):
    g, expected = Graph(10), {}

    def product(x, y, x_zero=None, y_zero=None):
        wide = [
            v.astype(np.int64) - (0 if zero is None else zero)
            for v, zero in [(x, x_zero), (y, y_zero)]
        ]
        if x_zero is not None and x_zero.ndim == 2:
            x_zero = x_zero[:, 0]
        name = g.output(g.MatMulInteger(g.input(x), y, x_zero, y_zero))
        expected[name] = (wide[0] @ wide[1]).astype(np.int32)

    for depth in [0, 1, 258, 259, 515, 3000, 70000]:
        # Odd terms of the largest size: the first sums that f32 could not hold.
        product(np.full((4, depth), 255, np.uint8), np.full((depth, 3), 255, np.uint8))
        lowest = np.full((depth, 3), -128, np.int8)
        product(np.full((4, depth), 255, np.uint8), lowest, None, np.int8(127))
    for left, right in [(np.uint8, np.int8), (np.int8, np.int8), (np.int8, np.uint8)]:
        x, y = codes(rng, left, 4, 600), codes(rng, right, 600, 7)
        product(x, y, codes(rng, left, 4, 1), codes(rng, right, 7))
        product(x[0], y)
        product(x, y[:, 0], codes(rng, left))
        product(
            codes(rng, left, 4, 1, 2, 9), codes(rng, right, 3, 9, 5), codes(rng, left, 4, 1, 2, 1)
        )
    check(g, expected)


def test_integer_convolutions_are_exact_at_any_depth(rng):
    g = Graph(10)
    for channels, groups, side, size in [
        (32, 1, 3, 32),
        (128, 1, 3, 16),
        (70, 2, 3, 5),
        (2, 1, 23, 24),
    ]:
        x = codes(rng, np.uint8, 3, channels * groups, size, size) | 0xE0
        w = codes(rng, np.uint8, 64, channels, side, side) | 0xE0
        g.output(g.ConvInteger(g.input(x), w, None, np.uint8(128), group=groups))
    check(g)


def test_quantised_convolutions_and_products(rng):
    g = Graph(21)
    for rank in [1, 2, 2, 3] * 3:
        groups = pick(rng, 1, 2, 4)
        x = g.input(codes(rng, np.uint8, 4, 4, *between(rng, 5, 7, rank)))
        w = codes(rng, np.uint8, 8, 4 // groups, *between(rng, 1, 3, rank))
        window = {"group": groups, "strides": between(rng, 1, 2, rank)}
        window |= {"dilations": between(rng, 1, 2, rank), "pads": between(rng, 0, 2, 2 * rank)}
        x_zero, w_zero, y_zero = codes(rng, np.uint8, 3)
        g.output(g.ConvInteger(x, w, x_zero, w_zero, **window))
        factors = [x, scales(rng), x_zero, w, scales(rng, *pick(rng, (), (8,))), w_zero]
        bias = rng.integers(-9999, 9999, 8, np.int32)
        g.output(g.QLinearConv(*factors, np.float32(0.5), y_zero, bias, **window))

        columns = pick(rng, (), (6,))
        left = [g.input(codes(rng, np.uint8, *[4] * rank, 20)), scales(rng), x_zero]
        right = [codes(rng, np.uint8, 20, 6), scales(rng, *columns), codes(rng, np.uint8, *columns)]
        g.output(g.QLinearMatMul(*left, *right, np.float32(0.5), y_zero))
    check(g)


def test_packing(rng):
    g = Graph(29)
    for radix, size in [(2, 1), (8, 1), (32, 1), (256, 1), (3, 5), (5, 3), (3, 39), (255, 7)]:
        for word in [2, 12]:
            shape, axis = between(rng, 1, 45, 2), between(rng, -2, 1)
            attributes = {"radix": radix, "group_size": size, "axis": axis}
            if size == 1:
                attributes = {"bits": radix.bit_length() - 1, "axis": axis}
            x = g.input(rng.integers(0, radix, shape).astype(np.uint8))
            packed = g.output(g.Pack(x, output_type=word, **attributes))
            g.output(g.Unpack(packed, np.int64(shape[axis]), **attributes))
    check_alone(g, by_evaluator(g))


BYTES = np.zeros((2, 3), np.uint8)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "words"),
    [
        ("QuantizeLinear", [(2, 3), (2,)], {}, "must be f32[3]"),
        ("QuantizeLinear", [(2, 3), ()], {"output_dtype": 27}, "not a supported element type"),
        ("DequantizeLinear", [BYTES, (2, 3)], {"block_size": 2}, "must be f32[2,2]"),
        ("MatMulInteger", [BYTES, BYTES], {}, "inner sizes"),
        ("MatMulInteger", [BYTES, BYTES.T, BYTES], {}, "scale or zero point"),
        ("ConvInteger", [BYTES[None], BYTES[None]], {"group": 2}, "2 channels in 2 groups"),
        ("Pack", [BYTES], {"radix": 256, "group_size": 8}, "below 2^63"),
        ("Unpack", [BYTES, np.int64(9)], {"bits": 4}, "9 codes do not take 3 words"),
    ],
)
def test_refusals(op, inputs, attributes, words):
    assert_refused(op, inputs, attributes, words)
