"""16-bit weights stay 16-bit in memory, a tied table is held once, and no value changes for it."""

import json
import re
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from harness import (
    MESHC,
    ROOT,
    Graph,
    assert_close,
    finish,
    on_model,
    reference,
    refusal,
    run,
    save_feeds,
    save_model,
    start,
)

BFLOAT16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
both_types = pytest.mark.parametrize("half", [np.dtype(np.float16), BFLOAT16], ids=str)
SETTINGS = {
    "threads": {"threads": 2},
    "portable": {"env": {"MESHC_ISA": "portable"}},
    "tensor": {"n": 3, "split": "tensor"},
    "data": {"n": 2, "split": "data"},
    "pipeline": {"n": 2, "split": "pipeline"},
}


def whole(rng, *shape):
    """Small integers, which both 16-bit types hold, and whose sums are exact in any order."""
    return rng.integers(-3, 4, shape).astype(np.float32)


def widened(g, array, half):
    return g.Cast(array.astype(half), to=TensorProto.FLOAT)


def turned(array):
    return np.ascontiguousarray(array.T)


def product_forms(g, rng, weight, rows, k, n):
    """Every way to a product with a weight, which `weight` makes from an array."""
    x, w, batch = g.input(whole(rng, rows, k)), whole(rng, k, n), whole(rng, 2, k, n)
    stacked = g.input(whole(rng, 3, 2, rows, k))
    return [
        g.MatMul(x, weight(w)),
        g.MatMul(stacked, weight(batch)),
        g.MatMul(stacked, g.Expand(weight(batch), np.array([3, 2, k, n]))),
        g.MatMul(g.input(whole(rng, k)), g.Transpose(weight(turned(w)))),
        g.MatMul(x, g.Reshape(weight(w.ravel()), np.array([k, n]))),
        g.MatMul(x, g.Concat(weight(w), weight(-w), axis=1)),
        g.MatMul(x, g.Split(weight(np.hstack([w, -w])), axis=1, num_outputs=2, results=2)[1]),
        g.Relu(g.Gemm(x, weight(turned(w)), whole(rng, n), transB=1, alpha=0.5)),
        g.Add(g.MatMul(weight(turned(w)), g.Transpose(x)), whole(rng, rows)),
        g.MatMul(weight(whole(rng, 2, n, k)), g.Transpose(stacked, perm=[0, 1, 3, 2])),
        g.MatMul(weight(turned(w)), g.input(whole(rng, k))),
        g.Einsum(weight(turned(w)), stacked, equation="nk,abmk->abmn"),
        g.Einsum(x, weight(batch), equation="mk,hkn->mhn"),
    ]


def convolution_forms(g, rng, weight, channels):
    x = g.input(whole(rng, 2, channels, 9, 10))
    return [
        g.Relu(g.Conv(x, weight(whole(rng, channels, channels, 3, 3)), whole(rng, channels))),
        g.Conv(x, weight(whole(rng, 70, channels, 1, 1))),
        g.Conv(x, weight(whole(rng, 32, channels // 2, 2, 3)), group=2, strides=[5, 4]),
        g.Conv(x, weight(whole(rng, channels, 1, 3, 3)), group=channels, pads=[1] * 4),
        g.ConvTranspose(x, weight(whole(rng, channels, 32, 3, 3)), strides=[2, 2]),
    ]


def lookup_forms(g, rng, weight, rows, width):
    ids = g.input(rng.integers(-rows, rows, (2, 3)))
    table, tied = weight(whole(rng, rows, width)), weight(whole(rng, rows, width))
    return [
        g.Gather(table, ids),
        g.Add(g.Gather(table, ids), g.Gather(table, np.array([1, 0, 1]))),
        g.MatMul(g.Gather(tied, ids), g.Transpose(tied)),
    ]


@both_types
@pytest.mark.parametrize("options", SETTINGS.values(), ids=SETTINGS)
def test_results_are_those_of_f32_weights(half, options):
    def graph(weight):
        g, rng = Graph(), np.random.default_rng(1)
        for rows, k, n in [(1, 70, 200), (3, 33, 37), (9, 40, 3), (14, 900, 70), (50, 20, 150)]:
            g.output(*product_forms(g, rng, lambda w: weight(g, w), rows, k, n))
        g.output(*convolution_forms(g, rng, lambda w: weight(g, w), 36))
        for rows, width in [(2, 200), (101, 24)]:
            g.output(*lookup_forms(g, rng, lambda w: weight(g, w), rows, width))
        x = g.input(whole(rng, 1, 520, 8, 8))
        g.output(g.Conv(x, weight(g, whole(rng, 36, 520, 3, 3)), pads=[1] * 4))
        return g

    plain, narrow = graph(lambda g, w: g.Identity(w)), graph(lambda g, w: widened(g, w, half))
    expected = reference(plain.model(), plain.feeds)
    assert_close(run(narrow.model(), narrow.feeds, **options), expected, rtol=0, atol=0)


@both_types
@pytest.mark.parametrize("isa", ["portable", "best"])
def test_every_bit_pattern(half, isa):
    """Subnormals, infinities and NaN, through the kernels for few rows and for many."""
    w = np.arange(1 << 16, dtype=np.uint16).view(half).reshape(1, -1)
    g, expected = Graph(), {}
    weight = widened(g, w, half)
    for rows in [1, 5, 13]:
        y = g.output(g.MatMul(g.input(np.ones((rows, 1), np.float32)), weight))
        expected[y] = np.repeat(w.astype(np.float32), rows, 0)
    assert_close(
        run(g.model(), g.feeds, env={} if isa == "best" else {"MESHC_ISA": isa}),
        expected,
        rtol=0,
        atol=0,
    )


def decoder(rng, half, cast, width=64, vocabulary=300, layers=2):
    """A model with a tied table, in `half` throughout or with `cast` weights, and its f64 form."""
    g, ids = Graph(), rng.integers(0, vocabulary, (2, 3))

    def weight(*shape):
        array = (rng.standard_normal(shape, np.float32) / shape[-1] ** 0.5).astype(half)
        return widened(g, array, half) if cast else g.weight(array), array.astype(np.float64)

    table, exact_table = weight(vocabulary, width)
    x, exact = g.Gather(table, g.input(ids, shape=["batch", "length"])), exact_table[ids]
    for _ in range(layers):
        (up, u), (bias, b) = weight(width, 2 * width), weight(2 * width)
        down, d = weight(2 * width, width)
        x = g.Add(x, g.MatMul(g.Tanh(g.Add(g.MatMul(x, up), bias)), down))
        exact = exact + np.tanh(exact @ u + b) @ d
    logits = g.output(g.Cast(g.MatMul(x, g.Transpose(table)), to=TensorProto.FLOAT))
    return g, logits, exact @ exact_table.T


@both_types
@pytest.mark.parametrize("setting", ["threads", "tensor", "pipeline"])
def test_model_that_is_16_bit_throughout(rng, half, setting):
    g, logits, exact = decoder(rng, half, cast=False)
    unit = 2.0 ** (-11 if half == np.float16 else -8)  # One rounding; the path has nine.
    actual = run(g.model(), g.feeds, **SETTINGS[setting])[logits]
    np.testing.assert_allclose(actual, exact, rtol=0, atol=4 * unit * np.abs(exact).max())


def test_a_cast_in_the_model_rounds_where_it_stands():
    g = Graph()
    x, w = np.float32([[2048, 1]]), np.ones((2, 8), np.float32)
    rounded = g.Cast(g.MatMul(g.input(x), w), to=TensorProto.FLOAT16)
    y = g.output(g.Add(rounded, np.full(8, -2048, np.float16)))
    assert_close(run(g.model(), g.feeds), {y: np.zeros((1, 8), np.float16)}, rtol=0, atol=0)


def test_operands_of_two_types_are_refused():
    g = Graph()
    g.output(g.MatMul(g.input(np.ones((2, 3), np.float32)), np.ones((3, 8), np.float16)))
    assert "f16" in refusal(g.model(), g.feeds)


def explained(g, *words, **options):
    return json.loads(on_model("explain", g.model(), g.feeds, "--json", *words, **options).stdout)


def stored_bytes(g):
    return sum(len(weight.raw_data) for weight in g.initializers)


@pytest.mark.parametrize("setting", ["threads", "tensor"])
def test_no_form_is_widened_at_load(rng, setting):
    g = Graph()

    def weight(w):
        return widened(g, w, np.float16)

    g.output(*product_forms(g, rng, weight, 2, 48, 96), *convolution_forms(g, rng, weight, 36))
    g.output(*lookup_forms(g, rng, weight, 100, 24))
    program = on_model("opt", g.model(), g.feeds, "--pass=all", **SETTINGS[setting]).stdout
    casts = re.findall(r"Cast\(.*: f32\[([\d,]*)\]", program)
    assert casts
    assert max(np.prod([int(n) for n in dims.split(",")]) for dims in casts) <= 2 * 3 * 24


PEAK_OF_CHILD = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def resident_bytes(g, folder, *more):
    """Measured from a small process, since a child starts with the peak of its parent."""
    words = [MESHC, "run", save_model(g.model(), folder), *save_feeds(g.feeds, folder), *more]
    unquarantined = {"ASAN_OPTIONS": "quarantine_size_mb=0"}
    result = finish(start([sys.executable, "-c", PEAK_OF_CHILD, *words], unquarantined))
    assert result.returncode == 0, result.stderr
    return int(result.stdout)


@pytest.mark.parametrize(("half", "cast"), [(np.float16, False), (BFLOAT16, True)])
@pytest.mark.unsanitized
def test_memory_is_that_of_the_stored_weights(rng, tmp_path, half, cast):
    small = decoder(rng, half, cast)[0]
    g = decoder(rng, half, cast, width=512, vocabulary=12000, layers=12)[0]
    stored = stored_bytes(g)
    (rank,) = explained(g)["ranks"]
    assert rank["weight_bytes"] == stored
    assert stored < rank["peak_bytes"] < 1.1 * stored  # A second table would be a third more.
    grown = resident_bytes(g, tmp_path) - resident_bytes(small, tmp_path)
    assert 0.9 * stored < grown < 1.3 * stored
    for rank in explained(g, n=2, split="tensor")["ranks"]:
        assert rank["peak_bytes"] < 0.55 * stored


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_one_row_and_many_share_their_weights(rng, tmp_path, dtype):
    """15 rows in batches of 14 are lowered for 14 rows and for 1; 28 rows only once."""

    def resident(rows):
        g, w = Graph(), whole(rng, 1024, 2048)
        x = g.input(whole(rng, rows, 1024), shape=["batch", 1024])
        g.output(g.MatMul(x, widened(g, w, dtype)))
        g.output(g.Transpose(g.MatMul(g.Transpose(widened(g, -w, dtype)), g.Transpose(x))))
        more = ["--batch-size", 14, "--output-dir", tmp_path / str(rows)]
        return resident_bytes(g, tmp_path, *more)

    assert resident(15) - resident(28) < 2 << 20  # Either weight takes at least 4 MiB.


MESH = 'mesh { name: "all" mesh_dimensions { name: "x" size: 2 } global_device_ids: [0, 1] }'


@pytest.mark.parametrize("sharded", ["stored", "cast_out0"])
def test_sharded_by_a_rule_and_run_from_a_plan(rng, tmp_path, sharded):
    g, x, w = Graph(), whole(rng, 2, 256), whole(rng, 256, 512)
    cast = g.Cast(g.weight(w.astype(np.float16), "stored"), to=TensorProto.FLOAT, name="cast")
    y = g.output(g.MatMul(g.input(x), cast))
    mesh, plan = tmp_path / "mesh.textproto", tmp_path / "model.plan"
    mesh.write_text(f'{MESH} shard {{ tensor: "{sharded}" sharding_specs: ["x", "unsharded"] }}')
    program = on_model("opt", g.model(), g.feeds, "--pass=all", mesh=mesh).stdout
    assert "Cast(" not in program
    on_model("compile", g.model(), g.feeds, mesh=mesh, o=plan)
    assert_close(run(plan, g.feeds), {y: x @ w}, rtol=0, atol=0)


def test_weight_used_in_a_loop():
    def graph(weight):
        g, own = Graph(), np.random.default_rng(2)
        w, r = whole(own, 1, 4 * 32, 20) / 8, whole(own, 1, 4 * 32, 32) / 8
        x = g.input(whole(own, 12, 2, 20))
        g.output(g.LSTM(x, weight(g, w), weight(g, r), hidden_size=32))
        return g

    plain, narrow = graph(lambda g, w: g.Identity(w)), graph(lambda g, w: widened(g, w, np.float16))
    assert "Cast(" not in on_model("opt", narrow.model(), narrow.feeds, "--pass=all").stdout
    assert_close(run(narrow.model(), narrow.feeds), reference(plain.model(), plain.feeds))


def test_a_step_is_predicted_from_the_stored_bytes(rng):
    def predicted(dtype):
        g = Graph()
        g.output(g.MatMul(g.input(whole(rng, 1, 1024)), widened(g, whole(rng, 1024, 1024), dtype)))
        return explained(g)["predicted_ms"]

    assert predicted(np.float32) / predicted(np.float16) == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("options", [{}, SETTINGS["tensor"]], ids=["alone", "tensor"])
def test_gradients_pass_through_and_reach_16_bit_weights(rng, options):
    g, x = Graph(), whole(rng, 4, 30)
    frozen, trained = whole(rng, 30, 24), whole(rng, 24, 18)
    second = g.Cast(g.weight(trained.astype(np.float16), "trained"), to=TensorProto.FLOAT)
    y = g.MatMul(g.MatMul(g.input(x, "x"), widened(g, frozen, np.float16)), second)
    g.output(g.ReduceSum(y, keepdims=0))
    dy = np.ones((4, 18), np.float32)
    expected = {
        "x.grad": dy @ trained.T @ frozen.T,
        "trained.grad": ((x @ frozen).T @ dy).astype(np.float16),
    }
    assert_close(run(g.model(), g.feeds, grad="x,trained", **options), expected, rtol=0, atol=0)


def test_tool_halves_weights_that_fit(rng, tmp_path):
    g, large = Graph(), whole(rng, 40, 40) * 2**20
    g.output(g.MatMul(g.MatMul(g.input(whole(rng, 3, 40)), whole(rng, 40, 40)), large))
    out = tmp_path / "half.onnx"
    tool = [sys.executable, ROOT / "tools" / "halve_weights.py"]
    result = finish(start([*tool, save_model(g.model(), tmp_path), out]))
    assert result.returncode == 0, result.stderr
    types = [weight.data_type for weight in onnx.load(out).graph.initializer]
    assert types == [TensorProto.FLOAT16, TensorProto.FLOAT]
    assert_close(run(out, g.feeds), reference(g.model(), g.feeds), rtol=0, atol=0)
