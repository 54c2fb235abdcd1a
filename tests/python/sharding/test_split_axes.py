"""Reductions, rankings, normalisations and scans along split axes: results, and what they send."""

import math

import numpy as np
import pytest

from chains import Chains
from harness import assert_close, on_model, reference, run, sanitize_only
from meshes import DTYPES
from split_axes import (
    WrittenLayout,
    exchanged,
    mesh_of,
    random_splits,
    tiled_input,
    with_specials,
)

SYNC_SENDS = {"MESHC_SYNC_SENDS": "1"}
F32 = np.float32
MESHES = [(2,), (7,), (2, 3), (2, 2, 2), ([1, 30], [5, 1, 8])]
REDUCTIONS = ["Max", "Min", "Sum", "Mean", "L1", "L2", "SumSquare", "LogSumExp"]


def flag(rng):
    return int(rng.integers(2))


class RowChains:
    """Many short chains of ops in one graph. Elements are small integers, so there are many ties.
    Only exact ops come before one whose result could jump with the last bit of its operand."""

    def __init__(self, rng, mesh, opset=23):
        self.rng, self.mesh, self.g = rng, mesh, Chains(opset)

    def start(self, dtype, specials=False):
        rng = self.rng
        self.shape = [int(n) for n in rng.choice([1, 2, 3, 4, 6], rng.integers(1, 5))]
        self.axis, self.dtype = int(rng.integers(len(self.shape))), dtype
        self.shape[self.axis] = int(rng.choice([1, 2, 3, 5, 8, 12, 24, 31]))
        x = rng.integers(-3, 4, self.shape).astype(dtype)
        self.x = self.g.input(with_specials(rng, x) if specials else x)
        self.split()

    def split(self):
        layout = random_splits(self.rng, self.mesh, self.shape, self.axis)
        self.x = self.g.laid(self.g.Identity(self.x), layout)

    def then(self, step):
        self.x = self.g.output(step())
        if self.rng.random() < 0.3:
            self.split()

    def weights(self, *shape):
        values = self.rng.standard_normal(shape).astype(self.dtype)
        return self.g.input(values) if flag(self.rng) else values

    def scan(self, op="CumSum"):
        directions = {"exclusive": flag(self.rng), "reverse": flag(self.rng)}
        return self.g.op(op, self.x, np.int64(self.axis), **directions)

    def top_k(self):
        k = self.shape[self.axis] = int(self.rng.integers(1, self.shape[self.axis] + 1))
        values, indices = self.g.TopK(
            self.x, [k], results=2, axis=self.axis, largest=flag(self.rng)
        )
        self.g.output(indices)
        return values

    def hardmax(self):
        return self.g.Hardmax(self.x, axis=self.axis)

    def softmax(self):
        return self.g.op(self.rng.choice(["Softmax", "LogSoftmax"]), self.x, axis=self.axis)

    def norm(self):
        rng, g, shape = self.rng, self.g, self.shape
        kind, row = (
            rng.integers(4 if len(shape) > 2 and self.dtype == F32 else 2),
            shape[self.axis :],
        )
        if kind == 0:
            affine = [self.weights(*row) for _ in range(1 + flag(rng))]
            return g.LayerNormalization(self.x, *affine, axis=self.axis, epsilon=0.01)
        if kind == 1:
            return g.RMSNormalization(self.x, self.weights(*row), axis=self.axis, epsilon=0.01)
        affine = self.weights(shape[1]), self.weights(shape[1])
        if kind == 2:
            return g.InstanceNormalization(self.x, *affine, epsilon=0.01)
        groups = int(rng.choice([n for n in (1, 2, 3) if shape[1] % n == 0]))
        return g.GroupNormalization(self.x, *affine, num_groups=groups, epsilon=0.01)

    def find(self):
        choices = {"keepdims": flag(self.rng), "select_last_index": flag(self.rng)}
        op = self.rng.choice(["ArgMax", "ArgMin"])
        self.g.output(self.g.op(op, self.x, axis=self.axis, **choices))

    def reduce(self, kinds=REDUCTIONS):
        op = "Reduce" + self.rng.choice(kinds)
        self.g.output(self.g.op(op, self.x, [self.axis], keepdims=flag(self.rng)))

    def add_floats(self, dtype, specials=False):
        rng, g = self.rng, self.g
        self.start(dtype, specials)
        for step in rng.choice([self.scan, self.top_k, self.hardmax], rng.integers(3)):
            self.then(step)
        self.find()
        g.output(g.LpNormalization(self.x, axis=self.axis, p=1 + flag(rng)))
        if specials:  # ONNX Runtime gives NaN for a constant row.
            g.output(g.MeanVarianceNormalization(self.x, axes=[self.axis]))
        for step in rng.choice([self.softmax, self.norm], rng.integers(1, 3)):
            self.then(step)
        self.reduce()

    def add_exact(self, dtype):
        self.start(dtype, specials=True)
        self.find()
        self.reduce(["Max", "Min"])
        self.g.output(self.scan("CumProd"), self.scan())
        self.then(self.top_k)
        self.find()

    def run(self, **options):
        return run(self.g.text(), self.g.feeds, **options)


@pytest.mark.parametrize("sizes", sanitize_only([(7,), (2, 3)], MESHES), ids=str)
def test_random_chains_match_the_runtime(rng, sizes):
    chains = RowChains(rng, mesh_of(*sizes))
    for _ in range(24):
        chains.add_floats(F32)
    assert_close(chains.run(), reference(chains.g.model(), chains.g.feeds), atol=1e-4)


@pytest.mark.parametrize("sizes", sanitize_only([MESHES[0], MESHES[-1]], MESHES), ids=str)
def test_every_type_with_nan_and_extremes_matches_one_rank(rng, sizes):
    """ONNX Runtime lacks most types, and has no one rule for NaN."""
    chains = RowChains(rng, mesh_of(*sizes), opset=26)
    for name, dtype in DTYPES.items():
        for _ in range(2 * (name != "bool")):
            chains.add_exact(dtype)
    for dtype in [F32, F32, np.float64] * 5:
        chains.add_floats(dtype, specials=True)
    alone = run(chains.g.model(), chains.g.feeds)
    assert_close(chains.run(env=SYNC_SENDS), alone, atol=1e-4)


@pytest.mark.parametrize("sizes", [(3,), (2, 2), ([1, 9, 4],)], ids=str)
def test_gradients_match_one_rank(rng, sizes):
    chains = RowChains(rng, mesh_of(*sizes))
    g, losses = chains.g, []
    for _ in range(16):
        chains.start(F32)
        g.feeds[g.inputs[-1].name] += rng.random(chains.shape, F32)
        steps = [chains.top_k] * flag(rng)
        for step in [*steps, *rng.choice([chains.softmax, chains.norm, chains.scan], 2)]:
            chains.then(step)
        weighted = g.Mul(chains.x, rng.standard_normal(chains.shape).astype(F32))
        losses.append(g.ReduceSum(weighted, keepdims=0))
    g.outputs.clear()
    g.output(g.Sum(*losses))
    wrt = ",".join(g.feeds)
    assert_close(chains.run(grad=wrt), run(g.model(), g.feeds, grad=wrt), rtol=1e-3, atol=1e-4)


def test_a_row_that_is_all_masked_has_no_gradient():
    g = Chains()
    x = np.array([[-np.inf] * 5, [0, 1, -np.inf, 2, 3]], F32)
    p = g.Softmax(tiled_input(g, x, WrittenLayout(mesh_of(3), "<_, x>")))
    g.output(g.ReduceSum(g.Mul(g.Where(g.IsNaN(p), F32(0), p), np.arange(5, dtype=F32))))
    weights = np.exp(x[1]) / np.exp(x[1]).sum()
    expected = np.array([np.zeros(5), weights * (np.arange(5) - weights @ np.arange(5))], F32)
    assert_close(run(g.text(), g.feeds, grad="x0"), {"x0.grad": expected})


# ---- Traffic

ROWS, K = 3, 5


def spelt_out_norm(g, x):
    centred = g.Sub(x, g.ReduceMean(x, [2]))
    variance = g.ReduceMean(g.Mul(centred, centred), [2])
    return g.Div(centred, g.Sqrt(g.Add(variance, F32(1e-5))))


def ones(g, x):
    return g.Expand(F32(1), g.Shape(x, start=2))


@pytest.mark.parametrize("layout", ["x", "x(2,1)", "x(1,12)*y(2,1)", "y(1,12)*x(2,1)"])
def test_a_running_product_survives_tiles_whose_own_product_does_not(layout):
    g, expected = Chains(opset=26), {}
    for dtype, big in (F32, 2.0**100), (np.float64, 2.0**900):
        x = np.ones((4, 24), dtype)
        x[0, :] = -big
        x[0, 0] = 0
        x[1] = np.resize([1 / big, big, -big, 1 / big], 24)
        x[2] = np.resize([big, -1 / big, 1 / big, big], 24)
        x[3, [0, 5, 6, 7, 20]] = 0, big, big, big, np.inf
        x = np.vstack([x, np.roll(x[1:3], 2, axis=1)])
        for reverse in 0, 1:
            step = 1 - 2 * reverse
            tiles = tiled_input(g, x[:, ::step], WrittenLayout(mesh_of(3, 2), f"<_, {layout}>"))
            with np.errstate(invalid="ignore"):
                wanted = x.cumprod(axis=1)[:, ::step]
            expected[g.output(g.CumProd(tiles, np.int64(1), reverse=reverse))] = wanted
    assert_close(run(g.text(), g.feeds), expected, rtol=1e-11, atol=0)


# Each op on f32[1, ROWS, length], and the bytes per row that an MPI program would give to its
# MPI_Allreduce or MPI_Exscan calls.
OPS = {
    "LogSumExp": (lambda g, x: g.ReduceLogSumExp(x, [2]), 8),
    "ArgMax": (lambda g, x: g.ArgMax(x, axis=2), 12),
    "TopK": (lambda g, x: g.TopK(x, [K], results=2)[0], 12 * K),
    "Softmax": (lambda g, x: g.Softmax(x), 8),
    "LogSoftmax": (lambda g, x: g.LogSoftmax(x), 8),
    "Hardmax": (lambda g, x: g.Hardmax(x), 12),
    "LayerNorm": (lambda g, x: g.LayerNormalization(x, ones(g, x), ones(g, x)), 8),
    "recognised": (spelt_out_norm, 8),
    "RMSNorm": (lambda g, x: g.RMSNormalization(x, ones(g, x)), 4),
    "InstanceNorm": (lambda g, x: g.InstanceNormalization(x, *np.ones((2, ROWS), F32)), 8),
    "GroupNorm": (
        lambda g, x: g.GroupNormalization(x, *np.ones((2, ROWS), F32), num_groups=1),
        8 / ROWS,
    ),
    "LpNorm": (lambda g, x: g.LpNormalization(x), 4),
    "MeanVarianceNorm": (lambda g, x: g.MeanVarianceNormalization(x, axes=[2]), 8),
    "CumSum": (lambda g, x: g.CumSum(x, np.int64(2), exclusive=1, reverse=1), 4),
    "CumProd": (lambda g, x: g.CumProd(x, np.int64(2)), 4 + 8 + 1),  # Also a log and a sign.
}


def traffic(build, mesh, length, layout="x", **options):
    """The result's layout is left to be inferred."""
    g = Chains(opset=26)
    x = np.broadcast_to(F32(0), (1, ROWS, length))
    g.output(g.Neg(build(g, tiled_input(g, x, WrittenLayout(mesh, f"<_, _, {layout}>")))))
    return exchanged(g, **options)


def doubling(devices, row_bytes):
    """Recursive doubling: each device sends its rows once in each of log2 p steps."""
    return devices * math.ceil(math.log2(devices)) * ROWS * row_bytes


@pytest.mark.parametrize("name", OPS)
def test_bytes_are_those_of_recursive_doubling_at_any_length(name):
    build, row_bytes = OPS[name]
    for devices in [2, 64]:
        short, long = (traffic(build, mesh_of(devices), n) for n in [devices * K + 1, 1 << 24])
        assert 0 < short == long <= 1.5 * doubling(devices, row_bytes)


@pytest.mark.unsanitized
def test_bytes_on_1024_devices():
    names = ["ArgMax", "TopK", "Softmax", "LayerNorm", "CumSum"]

    def build(g, x):
        g.output(*(OPS[name][0](g, x) for name in names[1:]))
        return OPS[names[0]][0](g, x)

    most = doubling(1024, sum(OPS[name][1] for name in names))
    assert 0 < traffic(build, mesh_of(1024), (1 << 26) + 1) <= 1.5 * most


@pytest.mark.parametrize("devices", [2, 7, 100])
def test_a_scan_sends_the_messages_of_doubling(devices):
    distances = [1 << step for step in range(math.ceil(math.log2(devices)))]
    messages = traffic(OPS["CumSum"][0], mesh_of(devices), 1000, what="messages")
    assert messages == sum(devices - distance for distance in distances)


@pytest.mark.parametrize("name", ["ArgMax", "TopK", "Softmax", "LayerNorm"])
def test_two_exchanges_take_at_most_4_log_p_messages_a_device(name):
    assert traffic(OPS[name][0], mesh_of(127), 1000, what="messages") <= 127 * 4 * math.log2(127)


@pytest.mark.parametrize("name", ["ArgMax", "TopK", "Softmax", "LayerNorm", "CumSum"])
def test_two_mesh_dimensions_on_the_axis(name):
    short, long = (
        traffic(OPS[name][0], mesh_of(3, 4), 3 * n, f"x(1,{n})*y(3,1)") for n in [99, 1 << 20]
    )
    assert 0 < short == long


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "LayerNorm", "RMSNorm", "CumSum"])
def test_gradients_send_no_more_for_a_longer_axis(name):
    short, long = (traffic(OPS[name][0], mesh_of(4), n, grad="x0") for n in [9, 1 << 20])
    assert 0 < short == long


def test_tiles_that_end_inside_a_group_move_only_to_its_boundary(rng):
    """Three devices have 8 channels each, and the four groups go to them as 12, 6 and 6."""
    g = Chains(opset=26)
    x = rng.standard_normal((1, 24, 50)).astype(F32)
    x = tiled_input(g, x, WrittenLayout(mesh_of(3), "<_, x, _>"))
    g.output(g.Neg(g.GroupNormalization(x, *rng.random((2, 24), F32), num_groups=4)))
    assert exchanged(g) == (4 + 2) * 50 * 4
    assert_close(run(g.text(), g.feeds), reference(g.model(), g.feeds))


def test_a_whole_axis_keeps_the_fused_kernel():
    for layout, fused in [("<x, _>", True), ("<_, x>", False)]:
        g = Chains()
        g.output(
            g.Softmax(tiled_input(g, np.zeros((8, 8), F32), WrittenLayout(mesh_of(2), layout)))
        )
        assert ("= softmax(" in on_model("opt", g.text(), **{"pass": "all"}).stdout) == fused
