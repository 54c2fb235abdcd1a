"""What opset 29 adds to older ops, against NumPy and Python's integers."""

import itertools

import numpy as np

from harness import Graph
from op_checks import check, floats


def test_gemm_of_any_rank():
    rng, g, expected = np.random.default_rng(0), Graph(29), {}
    for shape, turn_a, turn_b in itertools.product([(4,), (2, 5, 4), (3, 1, 2, 4)], (0, 1), (0, 1)):
        a, b, c = floats(rng, *shape), floats(rng, 4, 6), floats(rng, 6)
        given = g.input(a.swapaxes(-1, -2).copy() if turn_a and a.ndim > 1 else a)
        y = g.Gemm(
            given, b.T if turn_b else b, c, alpha=0.5, beta=2.0, transA=turn_a, transB=turn_b
        )
        expected[g.output(y)] = 0.5 * (a @ b) + 2 * c
    check(g, expected)


def test_scatters_by_mean():
    rng, g, expected = np.random.default_rng(0), Graph(29), {}
    rows = np.int32([0, -1, 0, 3, 0, 2])
    for dtype in np.float32, np.int8, np.int64, np.uint64:
        if dtype is np.float32:
            both = rng.uniform(-3e38, 3e38, (10, 3)).astype(dtype)
        else:
            both = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (10, 3), dtype)
        x, updates = both[:4], both[4:]
        sums, counts = x.astype(object), np.ones(x.shape, object)
        np.add.at(sums, rows, updates.astype(object))
        np.add.at(counts, rows, 1)
        mean = (sums / counts if dtype is np.float32 else sums // counts).astype(dtype)
        x, updates = g.input(x), g.input(updates)
        by_row = g.ScatterND(x, g.input(rows[:, None]), updates, reduction="mean")
        places = g.input(np.tile(rows[:, None], 3))
        by_element = g.ScatterElements(x, places, updates, axis=-2, reduction="mean")
        expected[g.output(by_row)] = expected[g.output(by_element)] = mean
    check(g, expected)
