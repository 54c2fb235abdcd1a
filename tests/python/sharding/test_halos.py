"""Ops with windows stay split along them: the results are right, and only halos move."""

import json
import math

import numpy as np
import pytest

from chains import Chains
from harness import SYNC_SENDS, assert_close, on_model, reference, run, sanitize_only
from meshes import Layout, Mesh, transfers
from windows import ALONG_A_LINE, add_random_chain, five_point, least_elements, rolled, sliced

MESHES = [(2,), (3,), (5,), (2, 2), (3, 2), (2, 2, 2)]


@pytest.mark.parametrize("seed", sanitize_only([0, 3, 8, 11], range(12)))
def test_random_chains_match_onnx_runtime(seed):
    """The numbers are whole, so every order of adding gives the same result."""
    rng, sizes = np.random.default_rng(seed), MESHES[seed % len(MESHES)]
    mesh = Mesh("m", sizes, tuple(rng.permutation(math.prod(sizes)).tolist()))
    mesh = mesh.unequal(seed) if seed >= len(MESHES) else mesh
    g = Chains()
    for i in range(20):
        add_random_chain(g, rng, mesh, large=i % 3 == 0)
    options = {"env": SYNC_SENDS} if seed % 2 else {"threads": 1 + seed // 6}
    assert_close(run(g.text(), g.feeds, **options), reference(g.model(), g.feeds), rtol=0, atol=0)


def within_mesh(g):
    return [t for t in transfers(g.text()) if t["kind"] not in ("input", "output")]


@pytest.mark.parametrize(
    "name", sanitize_only(["strided Conv", "Pad by wrap", "rolls"], ALONG_A_LINE)
)
def test_only_the_elements_that_are_read_move(name):
    op, length, devices = ALONG_A_LINE[name], 2052, [2, 3, 7, 64, 1024]
    for count, least in zip(devices, least_elements(op, length, devices), strict=True):
        layout = Layout(Mesh("m", (count,), tuple(range(count))), (None, None, (0, 1, 1)))
        g = Chains()
        g.output(g.laid(op(g, g.split(np.zeros((1, 1, length), np.float32), layout)), layout))
        # A tile that ends inside a stride computes all of that stride's phases.
        slack = count - 1 if name == "odd ConvTranspose" else 0
        assert least <= sum(t["bytes"] for t in within_mesh(g)) / 4 <= least + slack, count


@pytest.mark.parametrize("sizes", [(2, 2), (3, 5), (32, 32)], ids=str)
def test_a_stencil_is_one_exchange_with_its_neighbours(sizes):
    (rows, columns), side = sizes, 256
    mesh = Mesh("m", sizes, tuple(range(rows * columns)))
    layout = Layout(mesh, (None, None, (0, 1, 1), (1, 1, 1)))
    faces, corners = 2 * side * (rows + columns - 2), 4 * (rows - 1) * (columns - 1)
    box = np.ones((1, 1, 3, 3), np.float32)
    for op, elements in [
        (five_point, faces),
        (lambda g, x: g.Conv(x, box, pads=[1] * 4), faces + corners),
    ]:
        g = Chains()
        g.output(g.laid(op(g, g.split(np.zeros((1, 1, side, side), np.float32), layout)), layout))
        (exchange,) = within_mesh(g)
        assert (exchange["kind"], exchange["bytes"]) == ("halo", 4 * elements)


def test_a_few_rows_of_a_split_tensor_are_sent_alone():
    mesh = Mesh("m", (4,), (0, 1, 2, 3))
    g = Chains()
    x = g.split(np.arange(4000, dtype=np.float32).reshape(400, 10), Layout(mesh, ((0, 1, 1), None)))
    g.output(g.laid(sliced(g, x, 0, 98, 103), Layout(mesh, (None, None))))
    assert sum(t["bytes"] for t in within_mesh(g)) == 3 * 5 * 10 * 4
    assert_close(run(g.text(), g.feeds), reference(g.model(), g.feeds), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["slices", "Conv"])
def test_the_interior_is_computed_before_the_halos_are_awaited(rng, tmp_path, form):
    layout = Layout(Mesh("m", (2,), (0, 1)), (None, None, (0, 1, 1), None))
    g = Chains()
    x = g.split(rng.integers(-3, 4, (1, 1, 512, 512)).astype(np.float32), layout)
    box = np.ones((1, 1, 3, 3), np.float32)
    g.output(g.laid(five_point(g, x) if form == "slices" else g.Conv(x, box, pads=[1] * 4), layout))
    outputs = run(g.text(), g.feeds, trace=tmp_path / "trace.json", threads=1)
    assert_close(outputs, reference(g.model(), g.feeds), rtol=0, atol=0)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    for rank in 0, 1:
        own = [e for e in events if e["pid"] == rank and e["ph"] == "X"]
        (wait,) = [e["ts"] for e in own if e["cat"] == "recv" and e["name"].startswith("halo:")]
        kernels = [e["ts"] for e in own if e["name"].startswith(("Mul", "Conv"))]
        assert min(kernels) < wait < max(kernels)


def test_a_plan_keeps_its_halos(rng, tmp_path):
    layout = Layout(Mesh("m", (2, 2), (3, 1, 0, 2)), ((0, 1, 1), (1, 1, 1)))
    g = Chains()
    x = g.split(rng.integers(-3, 4, (9, 11)).astype(np.float32), layout)
    g.output(five_point(g, x), rolled(g, g.Abs(x), 0, 2))
    on_model("compile", g.text(), g.feeds, o=tmp_path / "model.plan")
    assert_close(run(tmp_path / "model.plan", g.feeds), reference(g.model(), g.feeds))
