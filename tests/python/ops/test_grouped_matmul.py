"""GroupedMatMul and rotate, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

from harness import Graph, assert_close, refusal, run

# Rows, choices a row, groups, k and n: thin and tall pieces, several of them, edges and nothing.
SHAPES = [(1, 2, 8, 70, 130), (9, 3, 4, 33, 5), (150, 2, 2, 600, 70), (20, 1, 3, 16, 1100)]
SHAPES += [(3, 2, 2, 0, 4), (3, 0, 2, 4, 4), (0, 2, 2, 4, 4), (2, 5, 1, 1, 1)]


@pytest.mark.parametrize("options", [{"threads": 2}, {"n": 3, "split": "tensor"}])
def test_chosen_products(rng, options):
    g, expected = Graph(29), {}
    for index, (rows, per_row, groups, k, n) in enumerate(SHAPES):
        chosen = rng.integers(-groups, groups, (rows, per_row))
        for dtype in np.float32, np.float64, np.float16, ml_dtypes.bfloat16:
            wide = np.float64 if dtype == np.float64 else np.float32
            x = rng.standard_normal((rows, k)).astype(wide)
            weights = (rng.standard_normal((groups, k, n)) / (k + 1) ** 0.5).astype(dtype)
            wanted = (x @ weights.astype(wide))[chosen, np.arange(rows)[:, None]]
            for turned, place in enumerate([g.weight, g.input][:: 1 if index % 2 else -1]):
                stored = place(np.ascontiguousarray(weights.swapaxes(1, 2) if turned else weights))
                stored = stored if dtype == wide else g.Cast(stored, to=1)
                y = g.GroupedMatMul(g.input(x), stored, g.input(chosen), transB=turned)
                expected[g.output(y)] = wanted
    assert_close(run(g.model(), g.feeds, **options), expected)


@pytest.mark.parametrize("group", [-3, 2])
def test_a_group_that_does_not_exist(group):
    g, ones = Graph(29), np.ones((2, 3, 3), np.float32)
    g.output(g.GroupedMatMul(g.input(ones[0]), ones, g.input([[0], [group], [1]])))
    assert f"the group {group} is out of range for 2" in refusal(g.model(), g.feeds, status=3)


def test_gradients(rng):
    """Both ops are linear in each operand, so a gradient's element is the loss at a unit tensor."""
    shapes = {"x": (3, 4), "w": (3, 4, 5), "cosines": (3, 2), "sines": (3, 2), "dy": (3, 2, 5)}
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    chosen = np.array([[0, 2], [2, 2], [0, 1]])
    arguments = ", ".join(f"%{name}: f32{list(shape)}" for name, shape in shapes.items())
    program = f"""opset 29
        func @main({arguments}, %chosen: i64[3,2]) {{
          %products = GroupedMatMul(%x, %w, %chosen)
          %halves = rotate(%products, %cosines, %sines)
          %neighbours = rotate(%products, %cosines, %sines) {{interleaved = 1}}
          %both = Add(%halves, %neighbours)
          %loss = Mul(%both, %dy)
          return %loss
        }}"""

    def loss(x, w, cosines, sines, dy):
        products, total = np.einsum("mk,mskn->msn", x, w[chosen]), 0
        for u, v in ([0, 1], [2, 3]), ([0, 2], [1, 3]):
            y = products.copy()
            turned = (y[..., u] + 1j * y[..., v]) * (cosines + 1j * sines)[:, None]
            y[..., u], y[..., v] = turned.real, turned.imag
            total += (y * dy).sum()
        return total

    expected = {}
    for name in ["x", "w", "cosines", "sines"]:
        units = np.eye(feeds[name].size).reshape(-1, *shapes[name])
        slopes = [loss(**feeds | {name: u}) - loss(**feeds | {name: 0 * u}) for u in units]
        expected[f"{name}.grad"] = np.float32(slopes).reshape(shapes[name])
    outputs = run(program, feeds | {"chosen": chosen}, grad="x,w,cosines,sines")
    assert_close(outputs, expected, atol=1e-4)
