"""Loops over large grids do several sweeps in each trip, and give what NumPy's plain loop gives."""

import json
import math

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from harness import SYNC_SENDS, Graph, assert_close, assert_matches_reference, on_model, run
from meshes import Layout, Mesh, program, type_of

pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")


def constant(name, array):
    numbers = ", ".join(map(repr, np.ravel(array).tolist()))
    return f"%{name} = Constant() {{value = {type_of(np.asarray(array))} [{numbers}]}}"


def shifted(u, offsets, fill):
    reach = np.abs(offsets).max() + 1
    padded = np.pad(u, reach, constant_values=fill)
    return padded[tuple(map(slice, reach + offsets, reach + offsets + u.shape))]


class Loops:
    """A program of several loops. Each `body` turns %u into %v, as its `step` does an array."""

    def __init__(self, mesh):
        self.mesh, self.feeds, self.lines, self.expected = mesh, {}, [], {}

    def input(self, array):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = array
        return f"%{name}"

    def add(self, grid, trips, body, step):
        name, dims = f"y{len(self.expected)}", range(len(self.mesh.sizes))
        splits = [None] * (grid.ndim - len(dims)) + [(d, 1, 1) for d in dims]
        self.lines += [
            constant(f"{name}.first", np.int64(3)),
            constant(f"{name}.end", np.int64(3 + trips)),
            f"%{name}.grid = Identity({self.input(grid)}) : {Layout(self.mesh, tuple(splits))}",
            f"%{name} = for(%{name}.first, %{name}.end, %{name}.grid)",
            f"(%i: i64[], %u: {type_of(grid)}) {{",
            *body,
            "yield %v }",
        ]
        for _ in range(trips):
            grid = step(grid)
        self.expected[name] = grid

    def text(self):
        return program([self.mesh], self.feeds, self.lines, self.expected)

    def count_fused(self):
        lowered = on_model("opt", self.text(), None, "--pass=fuse-sweeps").stdout
        return sum("sweeps(" in loop.partition("yield")[0] for loop in lowered.split("while (")[1:])


def taps_by_slices(grid, taps, fill):
    """Lines that make %t0, %t1 and so on."""
    before, after = np.maximum(-taps.min(0), 0), np.maximum(taps.max(0), 0)
    lines = [constant("pads", np.r_[before, after]), constant("fill", grid.dtype.type(fill))]
    lines.append("%p = Pad(%u, %pads, %fill)")
    for k, tap in enumerate(taps):
        lines += [constant(f"a{k}", before + tap), constant(f"b{k}", before + tap + grid.shape)]
        lines.append(f"%t{k} = Slice(%p, %a{k}, %b{k})")
    return lines


def add_random_stencil(loops, rng, shape, dtype):
    """Three taps, a source term of any broadcast shape, and a mask of fixed elements."""
    grid, fill = rng.standard_normal(shape).astype(dtype), rng.choice([0, 1.5])
    taps = rng.integers(-1, 2, (3, len(shape))) * [*[0] * (len(shape) - 2), 1, 2][-len(shape) :]
    source = rng.standard_normal([n if rng.random() < 0.7 else 1 for n in shape]).astype(dtype)
    fixed, half = rng.random(shape[len(shape) > 1 :]) < 0.01, dtype(0.5)
    body = [
        *taps_by_slices(grid, taps, fill),
        constant("half", half),
        f"%f = Mul({loops.input(source)}, %half)",
        "%s = Add(%t0, %t1) %m = Mul(%s, %half) %d = Min(%m, %t2) %g = Sub(%d, %f)",
        f"%v = Where({loops.input(fixed)}, %u, %g)",
    ]

    def step(u):
        t = [shifted(u, tap, fill) for tap in taps]
        return np.where(fixed, u, np.minimum((t[0] + t[1]) * half, t[2]) - source * half)

    loops.add(grid, int(rng.integers(4, 20)), body, step)


MESHES = {"one": (1,), "three": (3,), "square": (2, 2), "unequal": (3,)}
SHARES = {"unequal": ((200, 1, 900),)}


@pytest.mark.parametrize("name", MESHES)
def test_random_stencils_keep_every_bit(rng, name):
    sizes = MESHES[name]
    n = math.prod(sizes)
    loops = Loops(Mesh("m", sizes, tuple(range(n)), SHARES.get(name, ())))
    rows, columns = (1, *sizes)[-2:]
    add_random_stencil(loops, rng, (401 * rows, 333 * columns + 1), np.float64)
    if len(sizes) == 1:
        add_random_stencil(loops, rng, (270001 * n,), np.float32)
    if n == 1:
        add_random_stencil(loops, rng, (3, 290, 311), np.float32)
    assert loops.count_fused() == len(loops.expected)
    options = {"env": SYNC_SENDS} if n > 1 else {"threads": 2}
    assert_close(run(loops.text(), loops.feeds, **options), loops.expected, rtol=0, atol=0)


def add_convolution(loops, grid, weights, trips):
    def step(u):
        taps = np.ndindex(3, 3)
        return sum(weights[y, x] * shifted(u[0, 0], np.array([y, x]) - 1, 0) for y, x in taps)

    body = [constant("w", weights[None, None]), "%v = Conv(%u, %w) {pads = [1, 1, 1, 1]}"]
    loops.add(grid[None, None], trips, body, lambda u: step(u)[None, None])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_weight_of_zero_still_spreads_what_is_not_finite(rng, dtype):
    """The numbers are whole, or powers of two, so nothing is rounded."""
    loops = Loops(Mesh("m", (1,), (0,)))
    grid = rng.integers(0, 3, (520, 520)).astype(dtype)
    grid[[0, 130, 300], [519, 260, 5]] = np.inf, np.nan, -np.inf
    grid[400:440, 400:440] = 0
    grid[420, 420] = 2.0 ** (np.finfo(dtype).maxexp - 6)  # It overflows in the fourth sweep.
    add_convolution(loops, grid, np.array([[0, 1, 0], [1, 0, 2], [0, 1, 0]], dtype), 7)
    assert loops.count_fused() == 1
    assert 4 * 200 > np.isnan(loops.expected["y0"]).sum() > 200
    assert_close(run(loops.text(), loops.feeds), loops.expected, rtol=0, atol=0)


def test_other_loops_stay_as_they_are(rng):
    loops = Loops(Mesh("m", (1,), (0,)))
    grid = rng.standard_normal(1 << 17)
    ends = [constant("one", [1]), constant("last", [-1]), constant("pads", [1, 1])]
    inner = [*ends, "%s = Slice(%u, %one, %last) %p = Pad(%s, %pads) %v = Add(%p, %u)"]
    loops.add(grid, 5, inner, lambda u: np.pad(u[1:-1], 1) + u)
    counts = ["%c = Cast(%i) {to = 11} %v = Max(%u, %c)"]
    loops.add(grid, 5, counts, lambda u: np.maximum(u, 7))
    two_fills = [*taps_by_slices(grid, np.array([[-1]]), 2), constant("start", [1])]
    two_fills += [constant("end", [len(grid) + 1]), constant("after", [0, 1])]
    two_fills += ["%q = Pad(%u, %after) %r = Slice(%q, %start, %end) %v = Add(%t0, %r)"]
    loops.add(grid, 5, two_fills, lambda u: np.r_[2, u[:-1]] + np.r_[u[1:], 0])
    assert loops.count_fused() == 0
    assert_close(run(loops.text(), loops.feeds), loops.expected, rtol=0, atol=0)


def test_a_nested_loop_that_counts_down_on_uneven_and_empty_tiles(rng):
    """Three planes lie on four ranks. The sign of each zero is kept, the padding's too."""
    mesh, shape = Mesh("m", (4,), (0, 1, 2, 3)), (3, 300, 450)
    grid, scale = rng.choice([0.0, -0.0], shape), rng.choice([1.0, -1.0], shape[1:])
    grid[1, 7, 7], grid[2, 299, 0] = np.nan, np.inf
    taps, row = np.array([[0, 1, 0], [0, 0, -1]]), rng.choice([2.0, -1.0], shape[2])
    numbers = {"zero": 0, "two": 2, "three": 3, "top": 20}
    lines = [
        *(constant(name, np.int64(n)) for name, n in numbers.items()),
        "%go = Less(%zero, %two) %first = Identity(%grid) : <x, _, _>",
        "%y, %total = for(%zero, %two, %first, %zero)",
        f"(%k: i64[], %outer: {type_of(grid)}, %sum: i64[]) {{",
        "%left, %inner = while (%go) (%i = %top, %u = %outer) {",
        *taps_by_slices(grid, taps, -0.0),
        constant("row", row),
        "%s = Add(%t0, %t1) %m = Mul(%s, %scale) %v = Mul(%m, %row)",
        "%next = Sub(%i, %three) %more = GreaterOrEqual(%next, %zero)",
        "yield %more, %next, %v }",
        "%added = Add(%sum, %left) yield %inner, %added }",
    ]
    feeds = {"grid": grid, "scale": scale}
    text = program([mesh], feeds, lines, ["y", "total"])
    assert "sweeps(" in on_model("opt", text, None, "--pass=fuse-sweeps").stdout
    for _ in range(2 * 7):
        grid = (shifted(grid, taps[0], -0.0) + shifted(grid, taps[1], -0.0)) * scale * row
    got = run(text, feeds)
    assert_close(got, {"y": grid, "total": np.int64(-2)}, rtol=0, atol=0)
    assert np.array_equal(np.signbit(got["y"][grid == 0]), np.signbit(grid[grid == 0]))


def test_deep_halos_take_fewer_messages_and_hardly_more_bytes():
    side, trips = 2048, 100
    loops = Loops(Mesh("m", (2, 2), (0, 1, 2, 3)))
    grid = np.zeros((side, side), np.float32)
    cross = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])
    body = [*taps_by_slices(grid, cross, 0), "%v = Sum(%t0, %t1, %t2, %t3)"]
    loops.add(grid, trips, body, lambda u: u)
    report = json.loads(on_model("explain", loops.text(), None, "--json").stdout)
    halos = [t for t in report["transfers"] if t["kind"] == "halo"]
    least = trips * 4 * side * grid.itemsize
    assert least <= sum(t["bytes"] * t.get("trips", 1) for t in halos) <= 1.01 * least
    assert sum(t["messages"] * t.get("trips", 1) for t in halos) <= trips * 8 / 5
    [in_loop] = [t for t in halos if t["per_trip"]]
    assert in_loop["trips"] == trips // in_loop["sweeps"]


def test_an_onnx_loop_under_the_spatial_split(rng):
    g = Graph()
    grid = g.input(rng.integers(-4, 4, (1, 1, 1100, 500)).astype(np.float32))
    weights = np.float32([[[[0, 1, 0], [-1, 0, 1], [0, -1, 1]]]]) / 4
    types = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "u": TensorProto.FLOAT}
    body = helper.make_graph(
        [
            helper.make_node("Identity", ["go"], ["on"]),
            helper.make_node("Conv", ["u", "w"], ["v"], pads=[1] * 4),
        ],
        "body",
        [helper.make_tensor_value_info(n, t, None if n == "u" else []) for n, t in types.items()],
        [helper.make_empty_tensor_value_info(name) for name in ("on", "v")],
        [numpy_helper.from_array(weights, "w")],
    )
    g.output(g.Loop(np.array(20), np.array(True), grid, body=body))
    options = {"n": 2, "split": "spatial"}
    assert "sweeps each" in on_model("explain", g.model(), g.feeds, **options).stdout
    assert_matches_reference(g.model(), g.feeds, **options)
