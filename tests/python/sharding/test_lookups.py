"""Gather and Resize along split axes: the results are right, and only what is read moves."""

import math

import numpy as np
import pytest

from chains import Chains, literal
from harness import SYNC_SENDS, assert_close, reference, refusal, run
from meshes import Layout, Mesh, program, random_layout, transfers

MESHES = [
    Mesh("line", (4,), (2, 0, 3, 1)),
    Mesh("grid", (2, 2), (0, 1, 2, 3)),
    Mesh("three", (3, 1), (3, 1, 2)),
    Mesh("unequal_line", (4,), (1, 0, 3, 2), ((1, 9, 1, 4),)),
    Mesh("unequal_grid", (2, 2), (0, 2, 1, 3), ((1, 2), (12, 1))),
]
MAPPINGS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]


def plain(mesh, *dims):
    return Layout(mesh, tuple(None if dim is None else (dim, 1, 1) for dim in dims))


def line(n):
    return Mesh("m", (n,), tuple(range(n)))


def moved(text, **options):
    """The transfers between the inputs' arrival and the outputs' departure."""
    return [t for t in transfers(text, **options) if t["kind"] not in ("input", "output")]


def total(listed, what="bytes"):
    return sum(transfer[what] for transfer in listed)


def random_indices(rng, length):
    """Too many and too mixed to be a slice."""
    shape = (int(rng.integers(6, 12)), *rng.integers(1, 5, rng.integers(2)).tolist())
    indices = rng.integers(-length, length, shape)
    if rng.random() < 0.3:
        indices = np.sort(indices % length, axis=0)
    return indices.astype(rng.choice([np.int32, np.int64]))


def random_gather(g, rng, constant=True):
    """Returns the least bytes and messages: each element once, and one message for each pair."""
    shape = tuple(rng.integers(3, 13, rng.integers(1, 4)).tolist())
    axis = int(rng.integers(len(shape)))
    indices = random_indices(rng, shape[axis])
    table = rng.integers(-99, 99, shape).astype(rng.choice([np.float32, np.int32, np.float64]))
    sources = np.take(np.arange(table.size).reshape(shape), indices, axis)
    mesh = rng.choice(MESHES)
    source, target = random_layout(rng, mesh, shape), random_layout(rng, mesh, sources.shape)
    if not source.axes[axis] or mesh.sizes[source.axes[axis][0]] == 1:
        return random_gather(g, rng, constant)
    given = indices if constant else g.input(indices)
    g.output(g.laid(g.Gather(g.split(table, source), given, axis=axis), target))
    held = {device: source.held(shape, device).ravel() for device in mesh.devices}
    n_bytes = n_messages = 0
    for device in mesh.devices:
        read = np.unique(sources[target.held(sources.shape, device)])
        missing = read[~held[device][read]]
        n_bytes += missing.size * table.itemsize
        n_messages += len({mask.tobytes() for mask in held.values() if mask[missing].any()})
    plain_splits = all(not s or s[1] == 1 for s in (*source.axes, *target.axes))
    return n_bytes, n_messages if plain_splits else None


def random_resize(g, rng):
    mode = rng.choice(["nearest", "nearest", "linear", "cubic"])
    shape = (1, 2, *rng.integers(3, 14, 2).tolist())
    sizes = np.array([1, 2, *rng.integers(2, 22, 2)])
    whole = mode == "nearest" and rng.random() < 0.5
    x = (rng.standard_normal(shape) * 9).astype(np.int32 if whole else np.float32)
    settings = {"mode": str(mode), "coordinate_transformation_mode": str(rng.choice(MAPPINGS))}
    if mode != "nearest" and rng.random() < 0.3:
        settings["antialias"] = 1
    mesh = rng.choice(MESHES)
    y = g.Resize(g.split(x, random_layout(rng, mesh, shape)), None, None, sizes, **settings)
    if rng.random() < 0.6:
        g.laid(y, random_layout(rng, rng.choice([mesh, mesh, *MESHES]), tuple(sizes.tolist())))
    g.output(y)


@pytest.mark.parametrize(("seed", "env"), [(0, None), (1, SYNC_SENDS)])
def test_random_lookups_under_random_layouts(seed, env):
    rng, g = np.random.default_rng(seed), Chains()
    for _ in range(30):
        random_gather(g, rng)
        random_gather(g, rng, constant=False)
        random_resize(g, rng)
    for mesh in MESHES:
        x = g.split(rng.standard_normal((5, 7), np.float32), random_layout(rng, mesh, (5, 7)))
        for mode in ("edge", "wrap"):
            g.output(g.Pad(x, np.array([9, 0, 11, 12]), mode=mode))
        roi = np.array([-0.4, 0.2, 1.3, 1.6], np.float32)
        crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
        g.output(g.Resize(x, roi, None, np.array([11, 9]), mode="linear", **crop))
        g.output(g.GatherND(x, rng.integers(0, 5, (9, 2))))
    assert_close(run(g.text(), g.feeds, env=env), reference(g.model(), g.feeds), atol=1e-4)


def test_an_image_of_bytes_is_resized_to_the_nearest_integers(rng):
    """ONNX Runtime rounds integers otherwise, so it resizes floats here."""
    g, floats = Chains(), Chains()
    for _ in range(20):
        x, sizes = rng.integers(-99, 99, (1, 1, 7, 9)), np.array([1, 1, *rng.integers(2, 15, 2)])
        layout = random_layout(rng, rng.choice(MESHES), x.shape)
        for graph, dtype in (g, np.int8), (floats, np.float32):
            tiles = graph.split(x.astype(dtype), layout)
            graph.output(graph.Resize(tiles, None, None, sizes, mode="linear"))
    outputs = run(g.text(), g.feeds)
    for name, exact in reference(floats.model(), floats.feeds).items():
        assert np.abs(outputs[name] - exact).max() <= 0.501


def test_constant_indices_move_each_element_once():
    rng = np.random.default_rng(2)
    for _ in range(40):
        g = Chains()
        n_bytes, n_messages = random_gather(g, rng)
        listed = moved(g.text())
        assert total(listed) == n_bytes, g.text()
        assert n_messages in (None, total(listed, "messages")), g.text()


def warp(rng):
    """The table's merged axis and the indices are each split by both mesh dimensions."""
    g, grid = Chains(), plain(MESHES[1], 0, 1)
    x, places = rng.standard_normal((6, 8), np.float32), rng.integers(0, 6, (7, 5, 2))
    g.output(g.laid(g.GatherND(g.split(x, grid), places), grid))
    flat = places[..., 0] * 8 + places[..., 1]
    read = [np.unique(flat[grid.held(flat.shape, device)]) for device in range(4)]
    missing = [~grid.held(x.shape, device).ravel()[read[device]] for device in range(4)]
    return g, 4 * sum(int(mask.sum()) for mask in missing)


def test_a_warp_over_two_mesh_dimensions(rng):
    g, least = warp(rng)
    assert total(moved(g.text())) == least
    assert_close(run(g.text(), g.feeds, env=SYNC_SENDS), reference(g.model(), g.feeds))


def test_a_sparse_product_with_its_columns_in_a_file(rng, tmp_path):
    n, p = 3000, 4
    columns = (np.arange(n)[:, None] + rng.integers(-200, 200, (n, 3))) % n
    columns.tofile(tmp_path / "columns.bin")
    feeds = {"x": rng.standard_normal(n), "values": rng.standard_normal((n, 3))}
    body = f"""
        %columns = Constant() {{value = i64[{n},3] file "columns.bin" offset 0}}
        %tiles = Neg(%x) : <x>
        %read = Gather(%tiles, %columns)
        %terms = Mul(%read, %values)
        %axes = Constant() {{value = i64[1] [1]}}
        %y = ReduceSum(%terms, %axes) {{keepdims = 0}}"""
    (path := tmp_path / "sparse.meshir").write_text(program([line(p)], feeds, body, ["y"]))
    owners = [np.unique(part) // (n // p) for part in np.split(columns, p)]
    foreign = [owner[owner != device] for device, owner in enumerate(owners)]
    listed = moved(path)
    assert total(listed) == 8 * sum(map(len, foreign))
    assert total(listed, "messages") == sum(len(set(owner)) for owner in foreign)
    assert_close(run(path, feeds), {"y": -(feeds["x"][columns] * feeds["values"]).sum(1)})


@pytest.mark.parametrize("devices", [2, 8, 64])
@pytest.mark.parametrize("count", [1, 640, 3000, 30000])
@pytest.mark.parametrize("layout", ["<x>", "<_>"])
def test_computed_indices_move_no_more_than_the_table(devices, count, layout):
    feeds = {"x": np.zeros(4096), "i": np.zeros(count, np.int64)}
    body = f"%t = Neg(%x) : <x>\n%y = Gather(%t, %i) : {layout}"
    n_bytes = total(moved(program([line(devices)], feeds, body, ["y"])))
    assert 0 < n_bytes <= (devices - 1) * 8 * min(4096, 8 * count)


def test_a_loop_fetches_a_table_once_if_it_would_read_all_of_it():
    def kinds(trips):
        body = f"""
            %t = Neg(%x) : <x, _>
            %zero = Constant() {{value = i64[] [0]}}
            %trips = Constant() {{value = i64[] [{trips}]}}
            %y = for(%zero, %trips, %first) (%k: i64[], %sum: f64[8]) {{
              %row = Gather(%t, %k)
              %next = Add(%sum, %row)
              yield %next
            }}"""
        feeds = {"x": np.zeros((1000, 8)), "first": np.zeros(8)}
        return {t["kind"] for t in moved(program([line(4)], feeds, body, ["y"]))}

    assert (kinds(10), kinds(1000)) == ({"reduce"}, {"reshard"})


def test_a_constant_index_out_of_range_fails_the_run():
    g = Chains()
    g.output(g.Gather(g.split(np.zeros(9, np.float32), plain(line(2), 0)), np.array([3, 9, 1, 1])))
    assert "index 9 is out of range" in refusal(g.text(), g.feeds, status=3)


def rows_read(length, resized, settings):
    """Which rows of the input ONNX Runtime reads for each row of the result."""
    g = Chains()
    identity = np.eye(length, dtype=np.float32)[None, None]
    g.output(g.Resize(g.input(identity), None, None, np.array([1, 1, resized, length]), **settings))
    return np.abs(next(iter(reference(g.model(), g.feeds).values()))[0, 0]) > 1e-7


@pytest.mark.parametrize("sizes", [(2,), (7,), (3, 2), (32, 32), (1024,)])
def test_resizing_moves_the_halos_of_its_input(sizes):
    mesh = Mesh("m", sizes, tuple(range(math.prod(sizes))))
    parts = (*sizes, 1)[:2]
    shape = (parts[0] + 76, 67)
    cases = [
        (2, np.float32, {"mode": "linear"}),
        (1.7, np.float32, {"mode": "cubic", "coordinate_transformation_mode": "align_corners"}),
        (0.6, np.float32, {"mode": "linear", "antialias": 1}),
        (0.3, np.float32, {"mode": "nearest"}),
        (2.5, np.int32, {"mode": "nearest"}),
        (1.5, np.int8, {"mode": "linear"}),
    ]
    for scale, dtype, settings in cases:
        resized = [max(int(n * scale), p) for n, p in zip(shape, parts, strict=True)]
        needed = own = 1
        for length, new, p in zip(shape, resized, parts, strict=True):
            reads = [part.any(0) for part in np.array_split(rows_read(length, new, settings), p)]
            tiles = np.array_split(np.arange(length), p)
            needed *= sum(int(read.sum()) for read in reads)
            own *= sum(int(read[tile].sum()) for read, tile in zip(reads, tiles, strict=True))
        g = Chains()
        layout = plain(mesh, None, None, 0, 1 if len(sizes) > 1 else None)
        x = g.split(np.zeros((1, 1, *shape), dtype), layout)
        g.output(g.Neg(g.Resize(x, None, None, np.array([1, 1, *resized]), **settings)))
        assert total(moved(g.text())) <= 1.1 * dtype().itemsize * (needed - own), (scale, settings)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_spatial_split_passes_through_a_resize(rng, mode):
    g = Chains()
    kernels = [rng.standard_normal((2, 2, 3, 3), np.float32) for _ in range(2)]
    x = g.Conv(g.input(rng.standard_normal((1, 2, 30, 20), np.float32)), kernels[0], pads=[1] * 4)
    x = g.Resize(x, None, np.array([1, 1, 2, 2], np.float32), mode=mode)
    g.output(g.Conv(x, kernels[1], pads=[1] * 4))
    assert {t["kind"] for t in moved(g.model(), n=3, split="spatial")} == {"halo"}
    outputs = run(g.model(), g.feeds, n=3, split="spatial")
    assert_close(outputs, reference(g.model(), g.feeds), atol=1e-4)


@pytest.mark.parametrize("mesh", MESHES[:2], ids=lambda mesh: mesh.name)
def test_the_gradient_of_a_constant_lookup_moves_what_the_lookup_does(rng, mesh):
    layout = plain(mesh, 0, 1 if len(mesh.sizes) > 1 else None)
    places = rng.integers(0, 8, (12, 6, 2))
    feeds = {"x": rng.standard_normal((8, 8), np.float32)}
    body = f"""
        %places = Constant() {{value = {literal(places)}}}
        %t = Neg(%x) : {layout}
        %read = GatherND(%t, %places) : {layout}
        %squares = Mul(%read, %read)
        %loss = ReduceSum(%squares) {{keepdims = 0}}"""
    text = program([mesh], feeds, body, ["loss"])

    def bytes_moved(**options):
        return total(t for t in moved(text, **options) if t["bytes"] > 4 * t["messages"])

    assert bytes_moved(grad="x") == 2 * bytes_moved()
    uses = np.zeros((8, 8), np.float32)
    np.add.at(uses, (places[..., 0], places[..., 1]), 1)
    outputs = run(text, feeds, grad="x", env=SYNC_SENDS)
    (gradient,) = (value for value in outputs.values() if value.shape == (8, 8))
    assert_close({"x": gradient}, {"x": 2 * uses * feeds["x"]})
