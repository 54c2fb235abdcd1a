"""Ops that reshape, cut, pad and index, against ONNX Runtime or NumPy."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from harness import Graph, assert_close, assert_matches_reference, on_model, refusal, run
from models import ints
from op_checks import floats

LOWEST, HIGHEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max


def random_slices(g, rng, x, shape):
    for _ in range(40):
        axes = rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)]
        starts = rng.integers(-9, 10, len(axes))
        steps = rng.choice([1, 1, 2, 3, -1, -2, 1000, -1000], len(axes))
        far = np.where(steps > 0, HIGHEST, LOWEST)
        ends = np.where(rng.random(len(axes)) < 0.5, far, rng.integers(-9, 10, len(axes)))
        g.output(g.Slice(x, starts, ends, axes - len(shape) * rng.integers(2), steps))


def random_pads(g, rng, x, shape):
    for mode in ["constant", "edge", "reflect", "wrap"] * 4:
        pads = rng.integers(-1 if mode != "wrap" else 0, 3, 2 * len(shape))
        g.output(g.Pad(x, pads, np.float32(7), mode=mode))
    g.output(g.Pad(x, ints(1, 2), None, ints(-2)), g.CenterCropPad(x, ints(2, 9), axes=[0, -1]))


def reshapes(g, x):
    turned = g.Transpose(x, perm=[2, 0, 1])
    for source in [x, turned]:
        for shape in [(0, -1), (-1,), (5, 2, -1, 1), (7, 6, 5)]:
            g.output(g.Reshape(source, ints(*shape)))
    g.output(*(g.Flatten(x, axis=axis) for axis in [0, -1, 3]))
    raised = g.Unsqueeze(x, ints(-1, 1))
    g.output(
        g.Squeeze(raised), g.Squeeze(raised, ints(-1)), g.Expand(raised, ints(2, 1, 3, 1, 1, 2))
    )
    g.output(g.Transpose(x), g.Identity(x), *g.Dropout(x, results=2))
    g.output(g.Tile(x, ints(2, 1, 3)), g.Tile(turned, ints(1, 0, 2)))
    g.output(g.Concat(x, g.Neg(x), axis=-2), g.Concat(g.Slice(x, ints(0), ints(0)), x, x, axis=0))
    g.output(*g.Split(x, axis=-1, num_outputs=3, results=3), *g.Split(x, ints(1, 0, 4), results=3))
    g.output(g.Shape(x, start=-2), g.Shape(x, start=2, end=1), g.Size(x))


def indexing(g, rng, x, shape):
    turned = g.Transpose(x, perm=[1, 0, 2])
    for axis, length in enumerate(shape):
        for dims, dtype in [((), np.int64), ((2,), np.int32), ((4, 3), np.int64), ((0,), np.int64)]:
            indices = g.input(rng.integers(-5, 5, dims).astype(dtype))
            g.output(g.Gather(x, indices, axis=axis - 3), g.Gather(turned, indices, axis=axis))
        dims = [4 if i == axis else n - (i == 1) for i, n in enumerate(shape)]
        at, new = g.input(rng.integers(-length, length, dims)), g.input(floats(rng, *dims))
        g.output(g.GatherElements(x, at, axis=axis))
        for reduction in ["none", "add", "mul", "max", "min"]:
            g.output(g.ScatterElements(x, at, new, axis=axis, reduction=reduction))
    for batch, arity in [(0, 1), (0, 2), (0, 3), (1, 1), (1, 2), (2, 1)]:
        tuples = g.input(rng.integers(-5, 5, (*shape[:batch], 2, 3, arity)))
        taken = g.output(g.GatherND(x, tuples, batch_dims=batch))
        if batch == 0:
            g.output(g.ScatterND(x, tuples, g.Neg(taken)))
            g.output(g.ScatterND(x, tuples, taken, reduction="add"))
    lengths = g.input(rng.integers(1, 6, shape[1]))
    g.output(g.ReverseSequence(x, lengths, batch_axis=1, time_axis=0))


def constant_indices(g, x):
    counting = np.arange(6).reshape(2, 3)
    views = [
        np.int64(-1),
        counting,
        counting[::-1, ::-1],
        ints(0, 2, 4),
        ints(3, 3),
        counting[:, :1],
    ]
    views += [np.broadcast_to(counting[:, None], (2, 4, 3)), ints(-2, -1), ints(-1, 0)]
    others = [counting.T, ints(0, 1, 3), np.array([[0, 1], [1, 2]]), np.array([[0, 1], [2, 2]])]
    g.output(*(g.Gather(x, indices, axis=1) for indices in views + others))


def along_axes(g, rng, x):
    ties = g.input(rng.integers(0, 3, (4, 9)))
    for axis in [0, 1, -1]:
        for a, b in [(0, 0), (0, 1), (1, 0), (1, 1)]:
            g.output(g.CumSum(x, np.int64(axis), exclusive=a, reverse=b))
            g.output(*g.TopK(ties if a else x, ints(3), axis=axis, largest=b, results=2))
        values = np.array([2, 5], np.float32)
        g.output(g.OneHot(g.Sub(g.Mul(ties, ints(3)), ints(2)), np.int64(3), values, axis=axis))
    for k in [-9, -1, 0, 2]:
        g.output(g.Trilu(x, g.input(np.int64(k))), g.Trilu(x, np.int64(k), upper=0))
        g.output(g.EyeLike(ties, k=k, dtype=TensorProto.FLOAT))


def shard_inputs(path, feeds, ranks, choose_axis):
    lines = [
        f'mesh {{ name: "m" mesh_dimensions {{ name: "x" size: {ranks} }}',
        f"global_device_ids: {list(range(ranks))} }}",
    ]
    for name, array in feeds.items():
        if array.ndim:
            specs = ["unsharded"] * array.ndim
            specs[choose_axis(array.ndim)] = "x"
            lines.append(f'shard {{ tensor: "{name}" sharding_specs: {specs} }}')
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize(("ranks", "seed"), [(1, 0), (3, 1), (4, 2), (3, 3)])
def test_ops_match_onnxruntime(tmp_path, ranks, seed):
    rng, g, shape = np.random.default_rng(seed), Graph(), (5, 6, 7)

    def fresh():
        return g.input(floats(rng, *shape))

    random_slices(g, rng, fresh(), shape)
    random_pads(g, rng, fresh(), shape)
    reshapes(g, fresh())
    indexing(g, rng, fresh(), shape)
    constant_indices(g, fresh())
    along_axes(g, rng, fresh())
    image = g.input(floats(rng, 2, 8, 4, 6))
    g.output(g.SpaceToDepth(image, blocksize=2))
    g.output(*(g.DepthToSpace(image, blocksize=2, mode=mode) for mode in ["DCR", "CRD"]))
    mesh = shard_inputs(tmp_path / "mesh.textproto", g.feeds, ranks, rng.integers)
    assert_matches_reference(g.model(), g.feeds, n=ranks, mesh=mesh, rtol=1e-6, atol=1e-6)


def test_older_opsets_take_attributes(rng):
    g = Graph(opset=9)
    x = g.input(floats(rng, 4, 1, 6))
    g.output(
        g.Slice(x, starts=[1, -4], ends=[100, -1], axes=[0, 2]), g.Slice(x, starts=[1], ends=[3])
    )
    g.output(g.Squeeze(x, axes=[1]), g.Unsqueeze(x, axes=[0, 4]), *g.TopK(x, k=2, results=2))
    g.output(*g.Split(x, axis=2, split=[2, 4], results=2), *g.Split(x, results=2))
    g.output(g.Pad(x, pads=[0, 1, 2, 1, 0, 0], value=1.5), g.Dropout(x, ratio=0.3))
    g.output(g.Scatter(x, ints(3, 0).reshape(1, 1, 2), floats(rng, 1, 1, 2)))
    assert_matches_reference(g.model(), g.feeds)


def test_large_tensors_span_many_blocks(rng):
    g = Graph()
    x, rows = g.input(floats(rng, 300, 500)), g.input(rng.integers(0, 300, 400))
    at = g.input(rng.integers(0, 300, (300, 500)))
    for axis in [0, 1]:
        g.output(g.Gather(x, rows, axis=axis), g.GatherElements(x, at, axis=axis))
        g.output(g.ScatterElements(x, at, x, axis=axis, reduction="add"))
        g.output(g.CumSum(x, np.int64(axis)), *g.TopK(x, ints(200), axis=axis, results=2))
    g.output(g.ScatterND(x, rng.permutation(300)[:, None], g.Neg(x)))
    assert_matches_reference(g.model(), g.feeds, threads=2)


def test_small_inputs_decide_shapes(rng):
    g = Graph()
    x, flags = g.input(floats(rng, 4, 6)), g.input(rng.random((3, 4)) < 0.5)
    g.output(g.Reshape(x, g.input(ints(3, -1))), g.NonZero(flags))
    keep = g.input(np.array([True, False, True]))
    g.output(g.Compress(x, keep, axis=-1), g.Compress(x, keep))
    repeats = g.input(rng.integers(0, 2, (9, 2)).astype(np.float32))
    for attributes in [{}, {"sorted": 0}, {"axis": 0}, {"axis": 0, "sorted": 0}]:
        g.output(*g.Unique(repeats, results=4, **attributes))
    for dtype, bounds in [
        (np.int64, (10, -3, -4)),
        (np.int32, (5, 5, 1)),
        (np.float32, (1, 2, 0.3)),
    ]:
        g.output(g.Range(*(g.input(dtype(bound)) for bound in bounds)))
    g.output(g.ConstantOfShape(g.input(ints(2, 3)), value=numpy_helper.from_array(ints(HIGHEST))))
    assert_matches_reference(g.model(), g.feeds)


def test_edges_that_onnxruntime_leaves_out():
    g, short = Graph(opset=26), np.array([1, 2, 3], np.int16)
    x, odd = g.input(short), g.input(np.array([0, np.nan, -0.0, np.inf], np.float32))
    expected = {
        g.Pad(x, ints(7, 8), mode=mode): np.pad(short, (7, 8), mode) for mode in ["reflect", "wrap"]
    }
    expected[g.Pad(x, ints(-4, 3))] = np.zeros(2, np.int16)
    expected[g.Slice(x, ints(HIGHEST), ints(LOWEST), ints(0), ints(LOWEST))] = short[2:]
    expected[g.CumProd(x, np.int64(0), exclusive=1, reverse=1)] = np.array([6, 3, 1], np.int16)
    expected[g.TopK(odd, ints(4), results=2)[1]] = ints(1, 3, 0, 2)
    expected[g.Range(*ints(LOWEST, HIGHEST, HIGHEST))] = ints(LOWEST, -1, HIGHEST - 1)
    cache, new = g.input(np.zeros((2, 3, 1), np.int64)), ints(1, 2, 3, 4).reshape(2, 2, 1)
    written = g.TensorScatter(cache, new, g.input(ints(0, 5)), mode="circular")
    expected[written] = ints(1, 2, 0, 4, 0, 3).reshape(2, 3, 1)
    g.output(*expected)
    assert_close(run(g.model(), g.feeds), expected)


def test_a_split_table_keeps_every_bit(tmp_path):
    table = np.array([[-0.0], [0.0], [np.inf], [1e-45], [-1]], np.float32)
    g = Graph()
    y = g.output(g.Gather(g.input(table), g.input(ints(0, 1, 2, 3, -1))))
    mesh = shard_inputs(tmp_path / "mesh.textproto", {"x0": table}, 3, lambda rank: 0)
    assert run(g.model(), g.feeds, n=3, mesh=mesh)[y].tobytes() == table.tobytes()
    message = refusal(g.model(), {**g.feeds, "x1": ints(0, 1, 2, 3, 5)}, n=3, mesh=mesh, status=3)
    assert "index 5 is out of range for an axis of length 5" in message


def test_an_exported_mask_is_seen_as_a_view():
    g = Graph()
    mask = g.input(np.ones((40, 30), bool))
    rows, _, columns = np.indices((40, 9, 30))
    g.output(g.GatherND(mask, np.stack([rows, columns], -1)))
    lowered = on_model("opt", g.model(), None, "--pass=flatten,pair,bind-shapes").stdout
    assert "expand(" in lowered
    assert "Gather(" not in lowered


@pytest.mark.parametrize(
    ("op", "indices", "more"),
    [
        ("Gather", ints(0, -5), []),
        ("GatherElements", ints(4).reshape(1, 1), []),
        ("GatherND", ints(0, 6), []),  # Inside the tensor, were it flat.
        ("ScatterElements", ints(HIGHEST).reshape(1, 1), [np.zeros((1, 1), np.float32)]),
        ("ScatterND", ints(LOWEST, 0), [np.float32(0)]),
    ],
)
def test_an_index_out_of_range_fails_the_run(rng, op, indices, more):
    g = Graph()
    g.output(g.op(op, g.input(floats(rng, 4, 6)), g.input(indices), *more, name="culprit"))
    message = refusal(g.model(), g.feeds, status=3)
    assert "culprit" in message
    assert f"index {max(indices.ravel().tolist(), key=abs)} is out of range" in message


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "cause"),
    [
        ("Reshape", [ints(7, -1)], {}, "cannot be reshaped to [7, -1]"),
        ("Reshape", [ints(-1, -1)], {}, "negative length"),
        ("Reshape", [ints(1, 1, 0)], {}, "copies axis 2"),
        ("Reshape", [ints(*[1] * 12, -1)], {}, "the limit is 12"),
        ("Expand", [ints(2**40, 2**40, 1, 1)], {}, "too large"),
        ("Expand", [ints(3, 1)], {}, "cannot be broadcast"),
        ("Tile", [ints(HIGHEST, 1)], {}, "too large"),
        ("Squeeze", [ints(0)], {}, "its length is not 1"),
        ("Unsqueeze", [ints(0, -4)], {}, "appears twice"),
        ("Transpose", [], {"perm": [0, 0]}, "each axis"),
        ("Concat", [np.zeros((2, 2), np.float32)], {"axis": 0}, "cannot be joined"),
        ("Slice", [ints(0), ints(1), ints(0), ints(0)], {}, "must not be 0"),
        ("Slice", [ints(0, 0), ints(1)], {}, "must have 2 entries"),
        ("Split", [ints(HIGHEST, 1)], {"results": 2}, "do not add up"),
        ("Pad", [ints(HIGHEST, 0, 0, 0)], {}, "do not fit"),
        ("Pad", [ints(0, 0, 0, 0)], {"mode": "mirror"}, 'must be one of "constant"'),
        ("Gather", [np.float32(0)], {}, "i32, i64"),
        ("Gather", [ints(0)], {"axis": 2}, "axis 2 is out of range"),
        ("GatherND", [ints(0, 0, 0)], {}, "do not fit"),
        ("TopK", [ints(101)], {"results": 2}, "k is 101"),
        ("Dropout", [np.float32(1), np.True_], {}, "ratio is 1"),
        ("SequenceLength", [], {}, "must be a sequence"),
        ("SequenceConstruct", [], {}, "cannot be an output"),
    ],
)
def test_bad_nodes_are_refused(op, operands, attributes, cause):
    g = Graph()
    results = g.op(
        op, g.input(np.ones((100, 100), np.float32)), *operands, name="culprit", **attributes
    )
    g.output(*np.atleast_1d(results).tolist())
    message = refusal(g.model(), g.feeds)
    assert "culprit" in message
    assert cause in message
