"""Batching never changes an answer unasked: it gives that of the whole run, or is refused."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from harness import (
    Graph,
    assert_close,
    error_of,
    load_outputs,
    on_model,
    reference,
    refusal,
    run,
)
from models import ints, normal

WIDTH = 4
FLOAT = TensorProto.FLOAT


def count(g, x):
    return g.Gather(g.Shape(x), np.int64(0))


def positions(g, x):
    return g.Range(np.int64(0), count(g, x), np.int64(1))


def column(g, v):
    return g.Unsqueeze(g.Cast(v, to=FLOAT), ints(1))


def ones(g, x):
    return g.Expand(np.float32(1), g.Shape(x))


def branch(g, condition, x):
    def body(op):
        name = f"{op}_branch_{len(g.nodes)}"
        result = helper.make_tensor_value_info(name, FLOAT, None)
        return helper.make_graph([helper.make_node(op, [x], [name], name)], name, [], [result])

    return g.If(condition, then_branch=body("Neg"), else_branch=body("Tanh"))


def recur(g, rng, steps):
    """An RNN over [steps, rows, WIDTH]. Gives all its states, and the last."""
    weights = [normal(rng, 1, WIDTH, WIDTH) / 2 for _ in range(2)]
    return g.RNN(steps, *weights, hidden_size=WIDTH, results=2)


def gather_own_rows(g, rng, x):
    at = g.Add(g.Mul(g.Unsqueeze(positions(g, x), ints(1)), np.int64(WIDTH)), np.arange(WIDTH))
    return g.Gather(g.Reshape(x, ints(-1)), at)


def gather_own_tuples(g, rng, x):
    axes = g.Unsqueeze(positions(g, x), ints(1)), np.arange(WIDTH)
    entries = [g.Unsqueeze(g.Expand(axis, g.Shape(x)), ints(2)) for axis in axes]
    return g.GatherND(x, g.Concat(*entries, axis=2))


def gather_maxima(g, x, rows):
    tuples = g.Concat(g.Unsqueeze(rows, ints(1)), g.ArgMax(x, axis=1), axis=1)
    return g.Unsqueeze(g.GatherND(x, tuples), ints(1))


def stack_twice(g, rng, x):
    both = g.Tanh(g.Concat(x, g.Neg(x), axis=0))
    return g.Sub(*g.Split(both, num_outputs=2, results=2))


def merge_rows(g, rng, x):
    halves = g.MatMul(g.Reshape(x, ints(-1, 2)), normal(rng, 2, 2))
    return g.Reshape(halves, g.Shape(x))


def tile(g, x, rows):
    return g.Tile(rows, g.Concat(g.Shape(x, end=1), ints(1), axis=0))


def first_rows(g, x, v):
    return g.Slice(v, ints(0), g.Shape(x, end=1))


# Each takes and gives f32[rows, WIDTH].
INDEPENDENT = {
    "product": lambda g, rng, x: g.MatMul(x, normal(rng, WIDTH, WIDTH)),
    "softmax": lambda g, rng, x: g.Softmax(x, axis=1),
    "sums along a row": lambda g, rng, x: g.CumSum(x, np.int64(1)),
    "transposed": lambda g, rng, x: g.Transpose(g.Softmax(g.Transpose(x), axis=0)),
    "filled": lambda g, rng, x: g.Add(x, g.CumSum(ones(g, x), np.int64(1))),
    "tiled row": lambda g, rng, x: g.Mul(x, tile(g, x, normal(rng, 1, WIDTH))),
    "positions that cancel": lambda g, rng, x: g.Add(
        x, column(g, g.GreaterOrEqual(positions(g, x), np.int64(0)))
    ),
    "by width": lambda g, rng, x: g.Div(x, g.Cast(g.Shape(x, start=1), to=FLOAT)),
    "flipped row": lambda g, rng, x: g.Slice(x, ints(-1), ints(-99), ints(1), ints(-1)),
    "padded row": lambda g, rng, x: g.Pad(x, ints(0, 1, 0, -1)),
    "recurrent": lambda g, rng, x: g.Squeeze(
        recur(g, rng, g.Expand(x, ints(19, 1, 1)))[1], ints(0)
    ),
    "branch on width": lambda g, rng, x: branch(g, g.Greater(g.Shape(x, start=1), ints(2)), x),
    "own maximum": lambda g, rng, x: g.Sub(x, gather_maxima(g, x, positions(g, x))),
    "own rows": gather_own_rows,
    "own tuples": gather_own_tuples,
    "stacked twice": stack_twice,
    "merged rows": merge_rows,
}

# With the op that the refusal names.
DEPENDENT = {
    "row index": ("Add", lambda g, rng, x: g.Add(x, column(g, positions(g, x)))),
    "counted ones": ("Add", lambda g, rng, x: g.Add(x, g.CumSum(ones(g, x), np.int64(0)))),
    "row count": ("Div", lambda g, rng, x: g.Div(x, g.Cast(count(g, x), to=FLOAT))),
    "size": ("Div", lambda g, rng, x: g.Div(x, g.Cast(g.Size(x), to=FLOAT))),
    "summed ones": ("Div", lambda g, rng, x: g.Div(x, g.ReduceSum(ones(g, x), ints(0)))),
    "late rows": (
        "Add",
        lambda g, rng, x: g.Add(x, column(g, g.Greater(positions(g, x), np.int64(9)))),
    ),
    "many rows": (
        "Add",
        lambda g, rng, x: g.Add(x, g.Cast(g.Greater(count(g, x), np.int64(10)), to=FLOAT)),
    ),
    "branch on rows": (
        "Tanh",
        lambda g, rng, x: branch(g, g.Greater(count(g, x), np.int64(10)), x),
    ),
    "branch on a sum": (
        "ReduceSum",
        lambda g, rng, x: branch(g, g.Greater(g.ReduceSum(x), np.float32(0)), x),
    ),
    "reversed": ("Slice", lambda g, rng, x: g.Slice(x, ints(-1), ints(-99), ints(0), ints(-1))),
    "shifted": ("Pad", lambda g, rng, x: g.Pad(x, ints(1, 0, -1, 0))),
    "triangle": ("Trilu", lambda g, rng, x: g.Trilu(x)),
    "diagonal": ("Add", lambda g, rng, x: g.Add(x, g.EyeLike(x))),
    "tiled rows": (
        "Mul",
        lambda g, rng, x: g.Mul(x, first_rows(g, x, tile(g, x, normal(rng, 3, WIDTH)))),
    ),
    "table": ("Add", lambda g, rng, x: g.Add(x, first_rows(g, x, normal(rng, 20, WIDTH)))),
    "mean": ("ReduceMean", lambda g, rng, x: g.Sub(x, g.ReduceMean(g.Abs(x), ints(0)))),
    "running sum": ("CumSum", lambda g, rng, x: g.CumSum(x, np.int64(0))),
    "first row": ("Gather", lambda g, rng, x: g.Sub(x, g.Gather(x, np.int64(0)))),
    "rows as steps": (
        "RNN",
        lambda g, rng, x: g.Reshape(recur(g, rng, g.Unsqueeze(x, ints(1)))[0], ints(-1, WIDTH)),
    ),
    "row before": (
        "GatherND",
        lambda g, rng, x: g.Add(x, gather_maxima(g, x, g.Sub(positions(g, x), np.int64(1)))),
    ),
    "attention": ("MatMul", lambda g, rng, x: g.MatMul(g.Tanh(g.MatMul(x, g.Transpose(x))), x)),
}


def chain(rng, rows, *layers, axis="n"):
    g = Graph()
    x = g.input(normal(rng, rows, WIDTH), "x", [axis, WIDTH])
    for layer in layers:
        x = layer(g, rng, x)
    g.output(g.Identity(x, results=["y"]))
    return g


def each_by_itself(g, size):
    x = g.feeds["x"]
    parts = [reference(g.model(), {"x": x[i : i + size]})["y"] for i in range(0, len(x), size)]
    return {"y": np.concatenate(parts)}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_stream(rng, name):
    """In 301 rows the constants are too large to be folded, as they are in a batch."""
    g = chain(rng, 301, INDEPENDENT[name])
    for size in 1, 4:
        assert_close(run(g.model(), g.feeds, batch_size=size), reference(g.model(), g.feeds))


def sequence(g, x):
    return g.Reshape(x, ints(0, 16, 9))


def recurrent_layer(g, rng, x):
    steps = g.Transpose(sequence(g, x), perm=[1, 0, 2])
    lengths = g.Cast(g.ArgMax(g.Flatten(x), axis=1, keepdims=0), to=TensorProto.INT32)
    weights = normal(rng, 2, 8, 9), normal(rng, 2, 8, 2), None, g.Min(lengths, np.int32(16))
    states = g.LSTM(steps, *weights, hidden_size=2, direction="bidirectional")
    return g.Transpose(states, perm=[2, 0, 1, 3])


def last_token(g, rng, x):
    tokens = sequence(g, x)
    last = g.Sub(g.ArgMax(g.ReduceSum(tokens, ints(2), keepdims=0), axis=1), np.int64(3))
    return g.GatherND(tokens, g.Concat(g.Unsqueeze(positions(g, x), ints(1)), last, axis=1))


def to_bytes(g, x):
    return g.QuantizeLinear(x, np.float32(0.1), np.uint8(128))


def channels(rng):
    return np.abs(normal(rng, 4))


# Each takes f32[rows, 4, 6, 6]. Their rewriting into core ops may depend on the shapes.
LAYERS = [
    lambda g, rng, x: g.Conv(x, normal(rng, 8, 4, 3, 3), normal(rng, 8), pads=[1] * 4),
    lambda g, rng, x: g.Conv(x, normal(rng, 8, 4, 1, 1)),
    lambda g, rng, x: g.Conv(x, normal(rng, 4, 1, 3, 3), group=4),
    lambda g, rng, x: g.Conv(x, normal(rng, 8, 4, 3, 3), strides=[3, 3]),
    lambda g, rng, x: g.ConvTranspose(x, normal(rng, 4, 2, 3, 3), strides=[2, 2]),
    lambda g, rng, x: g.ConvInteger(to_bytes(g, x), np.ones((2, 4, 3, 3), np.uint8)),
    lambda g, rng, x: g.MatMulInteger(to_bytes(g, x), np.ones((6, 3), np.uint8), np.uint8(128)),
    lambda g, rng, x: g.MaxPool(x, kernel_shape=[2, 2]),
    lambda g, rng, x: g.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4),
    lambda g, rng, x: g.GlobalAveragePool(x),
    lambda g, rng, x: g.Resize(x, None, np.float32([1, 1, 2, 2]), mode="linear"),
    lambda g, rng, x: g.Resize(x, None, None, g.Concat(g.Shape(x, end=2), ints(9, 9), axis=0)),
    lambda g, rng, x: g.GridSample(x, g.Tanh(g.Reshape(x, ints(0, 8, 9, 2)))),
    lambda g, rng, x: g.BatchNormalization(x, *[channels(rng) for _ in range(4)]),
    lambda g, rng, x: g.InstanceNormalization(x, channels(rng), channels(rng)),
    lambda g, rng, x: g.GroupNormalization(x, channels(rng), channels(rng), num_groups=2),
    lambda g, rng, x: g.LayerNormalization(x, normal(rng, 6)),
    lambda g, rng, x: g.LRN(x, size=3),
    lambda g, rng, x: g.DepthToSpace(x, blocksize=2),
    lambda g, rng, x: g.Pad(x, ints(0, 0, 1, 2, 0, 0, 2, 1), mode="reflect"),
    lambda g, rng, x: g.Einsum(x, x, equation="bhqd,bhkd->bhqk"),
    lambda g, rng, x: g.Einsum(x, normal(rng, 6, 5), equation="bhqd,de->bqe"),
    lambda g, rng, x: g.Attention(x, x, x, is_causal=1),
    lambda g, rng, x: g.Gemm(g.Flatten(x), normal(rng, 3, 144), normal(rng, 3), transB=1),
    lambda g, rng, x: g.TopK(x, ints(2), results=2)[1],
    lambda g, rng, x: g.Hardmax(x),
    lambda g, rng, x: g.OneHot(g.ArgMax(x, axis=1), np.int64(4), np.float32([0, 1])),
    lambda g, rng, x: g.GatherElements(x, g.ArgMax(x, axis=2), axis=2),
    lambda g, rng, x: g.Trilu(x),
    lambda g, rng, x: g.DFT(g.Reshape(x, ints(0, 144, 1))),
    lambda g, rng, x: g.STFT(g.Reshape(x, ints(0, 144, 1)), np.int64(8), None, np.int64(16)),
    lambda g, rng, x: g.Pow(g.ReduceSum(g.Abs(x), ints(1, 2, 3)), g.ReduceMean(x, ints(1, 2, 3))),
    recurrent_layer,
    last_token,
]


def test_common_layers_stream(rng):
    g = Graph()
    x = g.input(normal(rng, 6, 4, 6, 6), "x", ["n", 4, 6, 6])
    g.output(*[layer(g, rng, x) for layer in LAYERS])
    for size in 1, 4:
        outputs = run(g.model(), g.feeds, batch_size=size)
        assert_close(outputs, reference(g.model(), g.feeds), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", DEPENDENT)
def test_dependent_rows_are_refused_unless_asked_for(rng, name):
    op, layer = DEPENDENT[name]
    g = chain(rng, 12, INDEPENDENT["product"], layer, INDEPENDENT["softmax"])
    for options in {"batch_size": 1}, {"batch_size": 2}, {"rows": "4:8"}:
        message = refusal(g.model(), g.feeds, **options)
        assert "--per-batch" in message
        assert f"({op})" in message or options == {"batch_size": 1}
    assert_close(run(g.model(), g.feeds, batch_size=5, per_batch=True), each_by_itself(g, 5))
    assert_close(run(g.model(), g.feeds, batch_size=12), reference(g.model(), g.feeds))


@pytest.mark.parametrize("size", [2, 8, 10])
def test_the_first_rows_only(rng, size):
    g = chain(rng, 12, lambda g, rng, x: g.Relu(g.Slice(x, ints(0), ints(8))))
    assert "(Slice)" in refusal(g.model(), g.feeds, batch_size=size)


@pytest.mark.parametrize(("axis", "dim"), [(4, None), ("n", "n=4")])
@pytest.mark.parametrize("name", ["row index", "row count"])
def test_a_fixed_batch_size_hides_nothing(rng, name, axis, dim):
    op, layer = DEPENDENT[name]
    g = chain(rng, 10, layer, axis=axis)
    assert f"({op})" in refusal(g.model(), g.feeds, batch_size=4, dim=dim)
    assert "cannot be padded" in refusal(g.model(), g.feeds, batch_size=4, dim=dim, per_batch=True)


def test_a_last_batch_that_would_take_another_branch(rng):
    g = chain(rng, 9, lambda g, rng, x: branch(g, g.Equal(count(g, x), np.int64(1)), x))
    assert_close(run(g.model(), g.feeds, batch_size=4), reference(g.model(), g.feeds))
    assert_close(run(g.model(), g.feeds, batch_size=4, per_batch=True), each_by_itself(g, 4))
    assert "--per-batch" in refusal(g.model(), g.feeds, batch_size=1)


def test_a_branch_that_all_rows_take(rng):
    g = Graph()
    x = g.input(normal(rng, 7, WIDTH), "x", ["n", WIDTH])
    g.output(branch(g, g.input(np.True_, "flag"), x))
    assert_close(run(g.model(), g.feeds, batch_size=3), reference(g.model(), g.feeds))


@pytest.mark.parametrize("layer", [gather_own_rows, gather_own_tuples])
def test_more_rows_than_the_compiler_could_index(rng, tmp_path, layer):
    rows, path = 10**9, tmp_path / "x.npy"
    x = np.lib.format.open_memmap(path, "w+", np.float32, (rows, WIDTH))  # A sparse file.
    x[-5:] = last = normal(rng, 5, WIDTH)
    x.flush()
    model = chain(rng, 1, layer).model()
    assert_close(run(model, input=f"x={path}", batch_size=2, rows=f"{rows - 5}:"), {"y": last})
    path.unlink()


def test_the_range_of_dynamic_quantisation_is_each_batchs(rng, tmp_path):
    def quantise(g, rng, x):
        return g.DequantizeLinear(*g.DynamicQuantizeLinear(x, results=3))

    g = chain(rng, 10, quantise)
    said = on_model("run", g.model(), g.feeds, batch_size=4, output_dir=tmp_path).stderr
    assert "the results depend on --batch-size" in said
    assert_close(load_outputs(tmp_path), each_by_itself(g, 4))
    g = chain(rng, 10, DEPENDENT["mean"][1], quantise)
    assert "(ReduceMean)" in refusal(g.model(), g.feeds, batch_size=4)


def test_a_range_that_quantises_nothing_is_no_exception(rng):
    def scale_only(g, rng, x):
        counted = g.Mul(x, g.Cast(count(g, x), to=FLOAT))
        return g.Mul(x, g.DynamicQuantizeLinear(counted, results=3)[1])

    g = chain(rng, 10, scale_only)
    assert "(DynamicQuantizeLinear)" in refusal(g.model(), g.feeds, batch_size=4)


def test_each_input_with_as_many_rows_is_cut_as_it_is_used(rng):
    g = Graph()
    x, table, other = (g.input(normal(rng, 6, 3), name, [f"{name}_rows", 3]) for name in "xtz")
    g.output(g.Add(g.Mul(x, other), g.ReduceMax(table, ints(0))))
    assert_close(run(g.model(), g.feeds, batch_size=4), reference(g.model(), g.feeds))


def test_an_input_that_may_be_a_table_is_not_guessed(rng):
    g = Graph()
    x, table = (g.input(normal(rng, 6, 3), name, [f"{name}_rows", 3]) for name in "xt")
    g.output(g.Add(g.CumSum(x, np.int64(0)), g.ReduceMax(table, ints(0)), results=["y"]))
    job = {"batch_size": 3, "per_batch": True}
    assert "--dim t_rows=6" in refusal(g.model(), g.feeds, **job)
    y = g.feeds["x"].reshape(2, 3, 3).cumsum(1).reshape(6, 3) + g.feeds["t"].max(0)
    assert_close(run(g.model(), g.feeds, dim="t_rows=6", **job), {"y": y})


def random_graph(rng):
    """Up to five layers, each with a skip connection or none. One in five is dependent."""
    independent = list(INDEPENDENT.values())
    dependent = [layer for _, layer in DEPENDENT.values()]

    def layer(g, rng, x):
        kinds = dependent if rng.random() < 0.2 else independent
        y = kinds[rng.integers(len(kinds))](g, rng, x)
        return g.Tanh(g.Add(x, y)) if rng.random() < 0.3 else y

    return chain(rng, int(rng.integers(2, 15)), *[layer] * int(rng.integers(1, 6)))


def streamed(rng, rows):
    first = int(rng.integers(rows)) * (rng.random() < 0.3)
    return {"batch_size": int(rng.integers(1, rows)), "rows": f"{first}:"}, first


def micro_batched(rng, rows):
    return {"microbatches": int(rng.integers(2, 6))}, 0


def split_by_rows(rng, rows):
    return {"n": 2, "split": "data", "batch_size": max(rows - 2, 1) if rows % 2 else None}, 0


@pytest.mark.parametrize(
    ("cut", "graphs"),
    [
        pytest.param(streamed, 120, marks=pytest.mark.unsanitized),
        (micro_batched, 60),
        (split_by_rows, 10),
    ],
)
def test_a_random_graph_gives_the_whole_answer_or_is_refused(tmp_path, cut, graphs):
    refused = 0
    for seed in range(graphs):
        rng = np.random.default_rng([seed, graphs])
        g = random_graph(rng)
        options, first = cut(rng, len(g.feeds["x"]))
        out = tmp_path / str(seed)
        result = on_model("run", g.model(), g.feeds, output_dir=out, status=None, **options)
        if result.returncode == 0:
            whole = reference(g.model(), g.feeds)["y"]
            np.testing.assert_allclose(
                load_outputs(out)["y"], whole[first:], 1e-4, 1e-4, True, seed
            )
        else:
            assert result.returncode == 1
            assert any(word in error_of(result) for word in ("not independent", "the output"))
            refused += 1
    assert graphs / 10 <= refused <= graphs * 2 / 3


@pytest.mark.parametrize("name", ["row index", "row count", "triangle", "table", "tiled rows"])
def test_gradients_of_micro_batches_keep_positions(rng, name):
    g = chain(rng, 7, DEPENDENT[name][1], lambda g, rng, x: g.Mul(x, x))
    x, step = g.feeds["x"], np.float32(0.5)  # Exact, since each element is a square.
    above, below = (reference(g.model(), {"x": x + sign * step})["y"] for sign in (1, -1))
    outputs = run(g.model(), g.feeds, grad="x", microbatches=3)
    assert_close(outputs, {"x.grad": above - below}, atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("name", ["bert", "gpt2", "vit", "resnet"])
def test_real_exports_stream(exported, name, exporter):
    folder = exported(name, exporter)
    sample = np.load(folder / "inputs-0.npz")
    feeds = {key: value[np.arange(41) % len(value)] for key, value in sample.items()}
    whole = reference(folder / "model.onnx", feeds)
    for size in 1, 4:
        assert_close(run(folder / "model.onnx", feeds, batch_size=size), whole, atol=1e-4)
