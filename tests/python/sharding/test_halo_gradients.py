"""The backward pass of ops with windows stays split along them too."""

import math
from collections import Counter

import numpy as np
import pytest

from chains import Chains
from harness import SYNC_SENDS, assert_close, reference, run, sanitize_only
from meshes import Layout, Mesh, transfers
from windows import ALONG_A_LINE, add_random_chain, least_elements


class Differentiable(Chains):
    """Weights are inputs, and all results are summed with whole weights into one loss."""

    def __init__(self, rng):
        super().__init__()
        self.rng, self.terms = rng, []

    def Conv(self, x, w, *rest, **attributes):
        return self.op("Conv", x, self.input(w), *rest, **attributes)

    def ConvTranspose(self, x, w, **attributes):
        return self.op("ConvTranspose", x, self.input(w), **attributes)

    def Floor(self, x):
        return self.Neg(x)

    def output(self, y):
        weights = self.rng.integers(-2, 3, self.shape(y)).astype(np.float32)
        self.terms.append(self.ReduceSum(self.Mul(y, self.input(weights)), keepdims=0))

    def finish(self):
        super().output(self.Sum(*self.terms))
        return ",".join(self.feeds)


@pytest.mark.parametrize(
    "sizes", sanitize_only([(4,), (3, 2)], [(2,), (4,), (5,), (3, 2)]), ids=str
)
def test_random_chains_have_the_gradients_of_one_rank(sizes):
    rng = np.random.default_rng(sizes)
    mesh = Mesh("m", sizes, tuple(rng.permutation(math.prod(sizes)).tolist()))
    mesh = mesh.unequal(0) if sizes == (4,) else mesh
    g = Differentiable(rng)
    for i in range(12):
        add_random_chain(g, rng, mesh, large=i == 0)
    names = g.finish()
    expected = run(g.model(), g.feeds, grad=names)
    outputs = run(g.text(), g.feeds, grad=names, env=SYNC_SENDS)
    for name, wanted in expected.items():  # Averages are not whole numbers.
        assert_close(outputs, {name: wanted}, rtol=0, atol=1e-5 * np.abs(wanted).max())


LINEAR = [name for name in ALONG_A_LINE if name != "MaxPool"]


def test_split_gradients_are_the_transposes_of_onnx_runtimes_results(rng):
    g, length, expected = Chains(), 333, {}
    layout = Layout(Mesh("m", (3,), (2, 0, 1)), (None, None, (0, 1, 1)))
    terms = []
    for name in [name for name in LINEAR if name != "Slice of a half"]:
        basis = Chains()
        y = basis.output(
            ALONG_A_LINE[name](basis, basis.input(np.eye(length, dtype=np.float32)[:, None]))
        )
        matrix = reference(basis.model(), basis.feeds)[y][:, 0]
        weights = rng.integers(-3, 4, matrix.shape[1]).astype(np.float32)
        x = g.input(np.zeros((1, 1, length), np.float32))
        y = ALONG_A_LINE[name](g, g.laid(g.Neg(x), layout))
        terms.append(g.ReduceSum(g.Mul(y, weights), keepdims=0))
        expected[f"{x}.grad"] = -(matrix @ weights)[None, None]
    g.output(g.Sum(*terms))
    assert_close(run(g.text(), g.feeds, grad=",".join(g.feeds)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("sizes", [(1, 1), (3, 2)], ids=str)
def test_the_gradient_of_resize_is_the_transpose_of_onnx_runtimes_result(rng, sizes):
    g, shape, expected, terms = Chains(), (1, 1, 11, 9), {}, []
    mesh = Mesh("m", sizes, tuple(range(math.prod(sizes))))
    layout = Layout(mesh, (None, None, (0, 1, 1), (1, 1, 1)))
    filters = [{"mode": "nearest"}, {"mode": "linear"}, {"mode": "cubic"}]
    for settings in [*filters, {"mode": "linear", "antialias": 1}]:
        for to in (22, 18), (4, 13):
            basis = Chains()
            units = basis.input(np.eye(99, dtype=np.float32).reshape(99, *shape[1:]))
            y = basis.output(basis.Resize(units, None, None, np.array([99, 1, *to]), **settings))
            matrix = reference(basis.model(), basis.feeds)[y].reshape(99, -1)
            weights = rng.standard_normal(to, np.float32)
            x = g.input(np.zeros(shape, np.float32))
            y = g.Resize(g.laid(g.Neg(x), layout), None, None, np.array([1, 1, *to]), **settings)
            terms.append(g.ReduceSum(g.Mul(y, weights), keepdims=0))
            expected[f"{x}.grad"] = -(matrix @ weights.ravel()).reshape(shape)
    g.output(g.Sum(*terms))
    assert_close(run(g.text(), g.feeds, grad=",".join(g.feeds)), expected)


def test_the_backward_pass_of_resize_moves_only_edges():
    def moved(length):
        layout = Layout(Mesh("m", (4,), (0, 1, 2, 3)), (None, None, (0, 1, 1), None))
        g = Chains()
        x = g.split(np.zeros((1, 1, length, 8), np.float32), layout)
        y = g.Resize(x, None, np.array([1, 1, 2, 2], np.float32), mode="linear")
        g.output(g.ReduceSum(g.Mul(y, y), keepdims=0))
        listed = transfers(g.text(), grad="x0")
        return sum(t["bytes"] for t in listed if t["kind"] not in ("input", "output"))

    assert 0 < moved(64) == moved(4096)


# Elements for each device beyond the forward pass's halos and their mirror image. Tiles end inside
# strides, a maximum is found again, and every device gets the gradient of an edge.
FURTHER = {
    "Conv that skips": 13,
    "ConvTranspose": 3,
    "odd ConvTranspose": 5,
    "MaxPool": 2,
    "Pad by edge": 5,
    "Pad and Conv": 2,
}


@pytest.mark.parametrize("name", ALONG_A_LINE)
def test_the_backward_pass_moves_only_halos_and_sums(name, rng):
    op, length, devices = ALONG_A_LINE[name], 1031, [2, 7]
    for count, forward in zip(devices, least_elements(op, length, devices), strict=True):
        layout = Layout(Mesh("m", (count,), tuple(range(count))), (None, None, (0, 1, 1)))
        g = Differentiable(rng)
        g.output(g.laid(op(g, g.split(np.zeros((1, 1, length), np.float32), layout)), layout))
        names, moved = g.finish(), Counter()
        for transfer in transfers(g.text(), grad=names):
            moved[transfer["kind"]] += transfer["bytes"] / 4
        assert moved["halo"] + moved["reshard"] <= 2 * forward + FURTHER.get(name, 0) * count
        summed = 1 + sum(w.size for w in list(g.feeds.values())[1:-1])
        assert moved["reduce"] <= summed * count * (count - 1)
        assert moved["input"] <= sum(x.size for x in g.feeds.values()) + 2 * summed * count
