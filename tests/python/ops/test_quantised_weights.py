"""Block-quantised weights stay as they are, against the gguf package and ONNX Runtime."""

import functools
import itertools
import json
import re

import gguf
import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from harness import (
    Graph,
    assert_close,
    load_outputs,
    meshc,
    on_model,
    refusal,
    run,
    save_feeds,
    save_model,
)
from op_checks import assert_refused, by_evaluator, by_runtime, floats

FORMATS = [
    "q4_0",
    "q4_1",
    "q5_0",
    "q5_1",
    "q8_0",
    "q2_k",
    "q3_k",
    "q4_k",
    "q5_k",
    "q6_k",
    "iq4_nl",
    "iq4_xs",
    "mxfp4",
]
# Where a block's f16 factors lie. The other bytes may hold anything.
FACTORS = {"q4_1": [0, 2], "q5_1": [0, 2], "q2_k": [80, 82], "q3_k": [108], "q6_k": [208]}
FACTORS |= {"q4_k": [0, 2], "q5_k": [0, 2], "mxfp4": []}
full = functools.partial(pytest.param, marks=pytest.mark.full)
ISAS = [full("portable"), "avx2", full("avx512bw"), full("avx512vnni"), ""]
SPLITS = [
    {"n": 2, "split": "tensor"},
    {"n": 5, "split": "tensor"},
    {"n": 4, "split": "data=2,tensor=2"},
    {"n": 2, "split": "pipeline"},
]
MS = {"domain": "com.microsoft"}


def kind_of(name):
    return gguf.GGMLQuantizationType[name.upper()]


def random_blocks(rng, name, shape, extreme=False):
    """The bytes of a weight whose elements are at most about 1, and those elements."""
    elements, size = gguf.GGML_QUANT_SIZES[kind_of(name)]
    blocks = rng.integers(0, 256, (np.prod(shape) // elements, size), np.uint8)
    if extreme:
        blocks[:] = rng.choice([0x00, 0x7F, 0x80, 0xFF], (len(blocks), 1))

    def with_factors(scale):
        for place in FACTORS.get(name, [0]):
            factors = rng.choice([-1, 1], len(blocks)) * rng.uniform(0.5, 1, len(blocks)) * scale
            blocks[:, place : place + 2] = factors.astype(np.float16)[:, None].view(np.uint8)
        if name == "mxfp4":
            blocks[:, 0] = rng.integers(123, 126, len(blocks))
        return gguf.dequantize(blocks, kind_of(name)).reshape(shape)

    values = with_factors(1 / np.abs(with_factors(1)).max())
    return blocks.ravel(), values


def packed(g, rng, name, shape, extreme=False):
    data, values = random_blocks(rng, name, shape, extreme)
    weight = g.DequantizePacked(data, format=f"gguf:{name}", shape=shape)
    return weight, values.astype(np.float64)


def lowered(g, **options):
    """The lowered program, in which no weight is widened."""
    result = on_model("opt", g.model(), g.feeds, "--pass=all", **options)
    assert "dequantise(" not in result.stdout and "widened" not in result.stderr, result.stderr
    return result.stdout


def assert_near(actual, expected, share=2e-5):
    """Within a share of each result's largest element, since sums cancel."""
    assert expected
    for name, value in expected.items():
        wanted = {name: value.astype(actual[name].dtype)}
        assert_close(actual, wanted, rtol=0, atol=share * np.abs(value).max())


def rms(x):
    return np.sqrt(np.mean(np.square(x, dtype=np.float64)))


def rounded_to(name, x):
    return gguf.dequantize(gguf.quantize(x, kind_of(name)), kind_of(name))


@pytest.fixture(scope="module")
def every_format():
    """Products of few and many rows, lookups, and what ggml's rounding to Q8_0 would give."""
    rng, g, exact, peer = np.random.default_rng(0), Graph(29), {}, {}
    rows = [floats(rng, m, 512) for m in (1, 5, 67)]
    rows[1][:2] = [[1], [-1]]  # Sums of the largest products, which must not saturate.
    inputs, ids = [g.input(x) for x in rows], np.array([[36, 0, -1], [16, 15, 7]])
    for name in FORMATS:
        for extreme in False, True:
            w, values = packed(g, rng, name, [37, 512], extreme)
            for x, given in zip(rows, inputs, strict=True):
                y = g.MatMul(given, g.Transpose(w), name=f"{name}_{extreme}_{len(x)}")
                exact[g.output(y)] = x @ values.T
                peer[y] = rounded_to("q8_0", x) @ values.T
            exact[g.output(g.Gather(w, g.input(ids)))] = values[ids]
    return g, exact, peer


def test_blocks_decode_as_gguf_does(rng):
    g, expected = Graph(29), {}
    for name in FORMATS:
        data, values = random_blocks(rng, name, [2, 3, 512])
        for dtype in np.float32, np.float16, np.float64:
            to = {"output_dtype": {4: 1, 2: 10, 8: 11}[np.dtype(dtype).itemsize]}
            y = g.DequantizePacked(g.input(data), format=f"gguf:{name}", shape=[2, 3, 512], **to)
            expected[g.output(y)] = values.astype(dtype)
    assert_close(run(g.model(), g.feeds), expected, rtol=0, atol=0)


@pytest.mark.parametrize("isa", ISAS)
def test_products_and_lookups_of_every_format(every_format, isa):
    g, exact, peer = every_format
    env = {"MESHC_ISA": isa} if isa else {}
    assert_near(run(g.model(), g.feeds, env=env), exact)
    actual = run(g.model(), g.feeds, env=env, activations="int8")
    # One row times constant blocks has only a few independent errors, so those are pooled.
    groups = [[name] for name in peer if "False" in name]
    groups += [[name for name in peer if name.startswith(f"{each}_True")] for each in FORMATS]
    for names in groups:
        ours, theirs = (rms(np.vstack([y[k] - exact[k] for k in names])) for y in (actual, peer))
        assert 0.02 * theirs < ours <= 1.2 * theirs, names


def decoder_layer(rng, name):
    """Attention's projections from one weight, a gated layer, experts, and a tied embedding."""
    g = Graph(29)
    ids, chosen = rng.integers(0, 301, (4, 3)), rng.integers(0, 3, (12, 2))
    table, t = packed(g, rng, name, [301, 256])
    x, h = g.Gather(table, g.input(ids, shape=["batch", 3])), t[ids]

    both, qv = packed(g, rng, name, [1088, 256])
    heads, stay = np.array([0, 0, 8, 64]), np.array([0, 0, 512])
    q, v = (
        g.Reshape(g.MatMul(x, g.Transpose(part)), heads)
        for part in g.Split(both, np.array([512, 64, 512]), results=3)[::2]
    )
    mixed = g.Reshape(g.Mul(g.Softmax(g.Mul(q, np.float32(0.1))), v), stay)
    e = np.exp(0.1 * (h @ qv[:512].T).reshape(4, 3, 8, 64))
    m = (e / e.sum(-1, keepdims=True)).reshape(4, 3, 512) * (h @ qv[576:].T)
    out, o = packed(g, rng, name, [256, 512])
    x, h = g.Add(x, g.MatMul(mixed, g.Transpose(out))), h + m @ o.T

    (up, u), (down, d) = packed(g, rng, name, [768, 256]), packed(g, rng, name, [256, 768])
    bias, flat = floats(rng, 768), g.Reshape(x, np.array([-1, 256]))
    inner = g.Tanh(g.Gemm(flat, up, bias, transB=1))
    x, h = g.Add(flat, g.Gemm(inner, down, transB=1)), h.reshape(12, 256)
    h = h + np.tanh(h @ u.T + bias) @ d.T
    expected = {g.output(g.MatMul(x, g.Transpose(table))): h @ t.T}

    experts, w = packed(g, rng, name, [3, 40, 256])
    y = g.GroupedMatMul(x, experts, g.input(chosen), transB=1)
    expected[g.output(y)] = np.einsum("mk,msnk->msn", h, w[chosen])
    left, w = packed(g, rng, name, [9, 256])
    expected[g.output(g.MatMul(left, g.Transpose(x)))] = w @ h.T
    return g, expected


@pytest.mark.parametrize("name", [full("q4_0"), "q4_k", full("q6_k")])
def test_every_split(rng, name):
    g, expected = decoder_layer(rng, name)
    assert "fused_quant_matmul" in lowered(g)
    for options in [{}, *SPLITS] if name == "q4_k" else SPLITS[1:2]:
        assert_near(run(g.model(), g.feeds, **options), expected, 1e-4)


def test_a_product_takes_over_its_gate(rng):
    g, x, other = Graph(29), floats(rng, 5, 64), floats(rng, 5, 40)
    rows, whole = g.input(x), g.input(other)

    def product():
        weight, values = packed(g, rng, "q4_0", [40, 64])
        return g.MatMul(rows, g.Transpose(weight)), x @ values.T

    (a, av), (b, bv), (c, cv), (d, dv), (e, ev) = (product() for _ in range(5))
    expected = {
        g.output(g.Mul(g.Tanh(a), b)): np.tanh(av) * bv,
        g.output(g.Tanh(g.Mul(c, g.Relu(d)))): np.tanh(cv * np.maximum(dv, 0)),
        g.output(g.Mul(g.Add(e, whole), whole)): (ev + other) * other,
    }
    assert lowered(g).count("gates = 1") == 2
    assert_near(run(g.model(), g.feeds), expected, 1e-4)


def test_an_epilogue_ends_at_a_reshape_into_heads(rng):
    """Of products with blocks, floats and bytes, once it has a bias or a residual."""
    g, x, expected = Graph(29), floats(rng, 6, 64), {}
    w, values = packed(g, rng, "q4_0", [48, 64])
    dense, heads = floats(rng, 64, 48) / 8, np.array([6, 3, 16])
    a, b = (rng.integers(-1, 2, shape, np.int8) for shape in [(6, 64), (64, 48)])
    products = [
        (lambda: g.MatMul(g.input(x), g.Transpose(w)), x @ values.T),
        (lambda: g.MatMul(g.input(x), dense), x @ dense),
        (lambda: g.Cast(g.MatMulInteger(g.input(a), b), to=TensorProto.FLOAT), np.float32(a) @ b),
    ]
    for (product, sums), shape, gated in itertools.product(products, [(48,), (6, 48)], [0, 1]):
        term, gate = floats(rng, *shape), floats(rng, *heads)
        y, right = g.Reshape(g.Add(product(), g.input(term)), heads), (sums + term).reshape(heads)
        y = g.Mul(y, g.input(gate)) if gated else g.Tanh(y)
        expected[g.output(y)] = right * gate if gated else np.tanh(right)
    for options in {}, {"n": 2, "split": "tensor"}:
        assert_near(run(g.model(), g.feeds, **options), expected, 1e-4)


def test_k_formats_are_cut_inside_their_blocks(rng):
    """Each format's rows of 512 go to three ranks as 192, 160 and 160 elements."""
    g, expected, x = Graph(29), {}, floats(rng, 3, 32)
    first, w = packed(g, rng, "q8_0", [512, 32])
    inner = g.Tanh(g.MatMul(g.input(x), g.Transpose(first)))
    for name in FORMATS:
        second, v = packed(g, rng, name, [5, 512])
        expected[g.output(g.MatMul(inner, g.Transpose(second)))] = np.tanh(x @ w.T) @ v.T
    assert lowered(g, n=3, split="tensor").count("reduce(") == len(FORMATS)
    assert_near(run(g.model(), g.feeds, n=3, split="tensor"), expected)


def test_views_and_joins_of_weights_and_empty_tiles(rng):
    """Five ranks share 2 or 3 rows, and one or two units of the summed axis."""
    g, x, ids = Graph(29), floats(rng, 2, 256), np.array([1, 0, 1])
    given, index = g.input(x), g.input(ids)
    (a, u), (b, v) = (packed(g, rng, "q5_k", [rows, 256]) for rows in (40, 24))
    joined, w = g.Concat(a, b, axis=0), np.vstack([u, v])
    pairs = g.Transpose(g.Reshape(joined, np.array([2, 16, 2, 256])), perm=[0, 2, 1, 3])
    turned = w.reshape(2, 16, 2, 256).swapaxes(1, 2)
    inner = g.Tanh(g.Gemm(given, g.Reshape(pairs, np.array([64, 256])), transB=1))
    h = np.tanh(x @ turned.reshape(64, 256).T)
    last, z = packed(g, rng, "q4_1", [3, 64])
    odd = g.Slice(a, *np.array([[38], [30], [0], [-3]]))
    stack = g.Concat(*(g.Unsqueeze(each, np.array([0])) for each in (b, b)), axis=0)
    chosen = g.input(np.array([[1], [0]]))
    expected = {
        g.Gemm(inner, last, transB=1): h @ z.T,
        g.Gemm(given, odd, transB=1): x @ u[38:30:-3].T,
        g.MatMul(a, g.input(x[0])): u @ x[0],
        g.Gather(last, index): z[ids],
        g.Gather(pairs, index, axis=1): turned[:, ids],
        g.GroupedMatMul(given, stack, chosen, transB=1): (x @ v.T)[:, None],
    }
    g.output(*expected)
    assert "widened" not in on_model("opt", g.model(), g.feeds, "--pass=all").stderr
    for options in {}, {"n": 5, "split": "tensor"}:
        assert_near(run(g.model(), g.feeds, **options), expected)


@pytest.mark.parametrize("name", ["q8_0", "q6_k"])
def test_a_stated_layout_splits_the_blocks(rng, name, tmp_path):
    g, x = Graph(29), floats(rng, 2, 256)
    (up, u), (down, d) = packed(g, rng, name, [768, 256]), packed(g, rng, name, [40, 768])
    y = g.Gemm(g.Tanh(g.Gemm(g.input(x), up, transB=1)), down, transB=1)
    expected = {g.output(y): np.tanh(x @ u.T) @ d.T}
    mesh = tmp_path / "mesh.textproto"
    mesh.write_text("""
        mesh { mesh_dimensions { name: "a" size: 2 } global_device_ids: [0, 1] }
        shard { tensor: "w0" sharding_specs: ["a", "unsharded"] }
        shard { tensor: "w1" sharding_specs: ["unsharded", "a"] }
    """)
    assert lowered(g, mesh=mesh).count("reduce(") == 1
    elements, size = gguf.GGML_QUANT_SIZES[kind_of(name)]
    blocks = 384 * 256 // elements + 40 * -(-384 // elements)
    assert weight_bytes(g, mesh=mesh) == [blocks * size] * 2
    assert_near(run(g.model(), g.feeds, mesh=mesh), expected)


def test_gradients_pass_through_widened_weights(rng):
    g, x = Graph(29), floats(rng, 2, 64)
    w, values = packed(g, rng, "q4_0", [9, 64])
    g.output(g.ReduceSum(g.Gemm(g.input(x, "x"), w, transB=1)))
    assert_near(run(g.model(), g.feeds, grad="x"), {"x.grad": np.tile(values.sum(0), (2, 1))})
    assert "widened" in on_model("explain", g.model(), g.feeds, grad="x").stderr
    assert "cannot go with" in refusal(g.model(), g.feeds, status=2, grad="x", quantize="q8_0")


def file_bytes(g):
    return sum(len(tensor.raw_data) for tensor in g.initializers)


def weight_bytes(g, **options):
    ranks = json.loads(on_model("explain", g.model(), g.feeds, json=True, **options).stdout)[
        "ranks"
    ]
    return [rank["weight_bytes"] for rank in ranks]


def test_each_rank_reads_its_own_blocks_and_a_tied_table_once(rng):
    g, _ = decoder_layer(rng, "q4_k")
    assert 0.95 * file_bytes(g) < weight_bytes(g)[0] < 1.01 * file_bytes(g)
    # A quarter, and the blocks that a cut goes through. Whole rows would make it a half.
    assert max(weight_bytes(g, n=4, split="tensor")) < 0.38 * file_bytes(g)


def test_other_uses_are_widened_with_a_notice(rng):
    g, x = Graph(29), floats(rng, 9, 32)
    w, values = packed(g, rng, "q4_0", [9, 32])
    expected = {g.output(g.Add(g.input(x), w, name="culprit")): x + values}
    assert_near(run(g.model(), g.feeds), expected)
    notice = on_model("opt", g.model(), g.feeds, "--pass=all").stderr
    assert re.search("widened to f32 for 1 op, first for .*culprit", notice)


def nbits(g, rng, k, n, bits=4, block=32, zeros=None, dtype=np.float32):
    """The operands of a MatMulNBits, and its attributes."""
    blocks = -(-k // block)
    codes = rng.integers(0, 256, (n, blocks, block * bits // 8), np.uint8)
    scales = (rng.uniform(-1, 1, (n, blocks)) / 2**bits).astype(dtype)
    points = {
        None: None,
        "packed": rng.integers(0, 256, (n, -(-blocks * bits // 8)), np.uint8),
        "float": rng.uniform(0, 2**bits, (n, blocks)).astype(dtype),
    }[zeros]
    operands = [None if part is None else g.weight(part) for part in (codes, scales, points)]
    return operands, {"K": k, "N": n, "bits": bits, "block_size": block, **MS}


def test_onnx_runtimes_ops(rng):
    g, ids = Graph(21), np.array([[0, 20], [-1, 3]])
    for bits, block, zeros, k in [
        (4, 32, None, 256),
        (4, 16, "packed", 224),
        (4, 128, "float", 384),
        (4, 32, "packed", 75),
        (8, 32, "packed", 192),
        (8, 64, None, 100),
        (2, 32, None, 160),
        (2, 16, "packed", 96),
    ]:
        first, attributes = nbits(g, rng, 64, k)
        x = g.MatMulNBits(g.input(floats(rng, 2, 3, 64)), *first, **attributes)
        parts, attributes = nbits(g, rng, k, 21, bits, block, zeros)
        g.output(g.MatMulNBits(x, *parts, None, floats(rng, 21), **attributes))
        if k % block == 0 and zeros != "float":
            table = g.Reshape(parts[0], np.array([21, -1]))
            lookup = {"bits": bits, "block_size": block, **MS}
            g.output(g.GatherBlockQuantized(table, g.input(ids), *parts[1:], **lookup))
    for dtype, shape, axes in [
        (ml_dtypes.int4, (21, 40), (0, 1)),
        (ml_dtypes.uint4, (21, 3, 32), (0, 2)),
        (ml_dtypes.uint4, (32, 21), (1, 0)),
    ]:
        blocks = list(shape)
        blocks[axes[1]] = -(-shape[axes[1]] // 16)
        data, points = (rng.integers(0, 16, s).astype(dtype) for s in (shape, blocks))
        lookup = {"gather_axis": axes[0], "quantize_axis": axes[1], "block_size": 16, **MS}
        g.output(g.GatherBlockQuantized(data, g.input(ids), floats(rng, *blocks), points, **lookup))
    expected = by_runtime(g)
    assert "widened" not in on_model("opt", g.model(), g.feeds, "--pass=all").stderr
    for options in {}, {"n": 3, "split": "tensor"}:
        assert_near(run(g.model(), g.feeds, **options), expected)


def test_matmul_nbits_in_f16(rng):
    g = Graph(21)
    parts, attributes = nbits(g, rng, 96, 20, zeros="float", dtype=np.float16)
    x, bias = (floats(rng, *shape, dtype=np.float16) for shape in [(3, 96), (20,)])
    g.output(g.MatMulNBits(g.input(x), *parts, None, bias, **attributes))
    lowered(g)
    assert_close(run(g.model(), g.feeds), by_runtime(g), rtol=2e-3, atol=2e-3)


def test_a_lookup_outside_a_quantised_table_gives_zeros(rng):
    g = Graph(21)
    codes, scales = np.full((3, 16), 0x9A, np.uint8), np.ones((3, 1), np.float32)
    ids = g.input(np.array([3, 2, -4]))
    y = g.output(g.GatherBlockQuantized(codes, ids, scales, block_size=32, **MS))
    assert run(g.model(), g.feeds)[y].tolist() == [[0] * 32, [2, 1] * 16, [0] * 32]


def test_the_file_chooses_the_arithmetic_unless_the_user_does(rng):
    g = Graph(21)
    x, (parts, attributes) = g.input(floats(rng, 3, 512)), nbits(g, rng, 512, 200)
    exact, rounded = (g.MatMulNBits(x, *parts, accuracy_level=n, **attributes) for n in (0, 4))
    g.output(exact, rounded)
    theirs, ours = by_runtime(g), run(g.model(), g.feeds)
    assert_near(ours, {exact: theirs[exact]})
    limit = 1.2 * rms(rounded_to("q8_0", g.feeds[x]) - g.feeds[x]) / rms(g.feeds[x])
    limit = max(limit * rms(theirs[exact]), 1.2 * rms(theirs[rounded] - theirs[exact]))
    assert 0.02 * limit < rms(ours[rounded] - theirs[exact]) <= limit
    assert_near(run(g.model(), g.feeds, activations="f32"), {rounded: theirs[exact]})
    assert_close(run(g.model(), g.feeds, activations="int8"), {exact: ours[rounded]}, 0, 0)


INTEGERS = [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2]
SMALL_FLOATS = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2]
SMALL_FLOATS += [ml_dtypes.float8_e5m2fnuz, ml_dtypes.float4_e2m1fn]


def random_codes(rng, dtype, shape):
    if dtype in SMALL_FLOATS:
        return floats(rng, *shape).astype(dtype)
    return rng.integers(0, 256, shape).astype(dtype)


def test_weights_behind_dequantize_linear(rng):
    g, x = Graph(25), floats(rng, 3, 96)
    given = g.input(x)
    for dtype in [*INTEGERS, *SMALL_FLOATS, np.int8, np.uint8]:
        cases = [
            ((96, 22), (3, 22), 0, 32),
            ((21, 96), (21, 6), 1, 16),
            ((96, 21), (1, 21), 0, 128),
        ]
        cases += [((96, 21), (21,), 1, 0), ((21, 96), (21,), 0, 0), ((96, 22), (), 1, 0)]
        for shape, scales, axis, block in cases:
            zeros = None if dtype in SMALL_FLOATS else random_codes(rng, dtype, scales)
            operands = random_codes(rng, dtype, shape), floats(rng, *scales), zeros
            w = g.DequantizeLinear(*operands, axis=axis, block_size=block)
            g.output(g.Gemm(given, w, transB=int(shape[0] != 96)))
    powers = np.exp2(rng.integers(-5, 5, (3, 22))).astype(ml_dtypes.float8_e8m0fnu)
    codes = random_codes(rng, ml_dtypes.float4_e2m1fn, (96, 22))
    w = g.DequantizeLinear(codes, powers, axis=0, block_size=32, output_dtype=TensorProto.FLOAT)
    g.output(g.MatMul(given, w))
    assert lowered(g).count("quant_matmul(") == len(g.outputs)
    table = g.DequantizeLinear(random_codes(rng, np.int8, (21, 96)), floats(rng, 21), axis=0)
    g.output(g.Gather(table, g.input(np.array([20, 3]))))
    assert "quant_gather(" in lowered(g)
    for options in {}, {"n": 3, "split": "tensor"}:
        assert_near(run(g.model(), g.feeds, **options), by_evaluator(g))


def test_dequantize_linear_says_what_it_widens(rng):
    g, x, expected = Graph(25), floats(rng, 3, 48), {}
    for dtype, block in (ml_dtypes.int4, 24), (np.int8, 8), (ml_dtypes.float8_e4m3fn, 16):
        codes, scales = random_codes(rng, dtype, (48, 9)), floats(rng, 48 // block, 9)
        w = g.DequantizeLinear(codes, scales, np.ones_like(scales, dtype), axis=0, block_size=block)
        values = (np.float32(codes) - 1) * scales.repeat(block, 0)
        expected[g.output(g.MatMul(g.input(x), w))] = x @ values
    notices = on_model("opt", g.model(), g.feeds, "--pass=all").stderr
    assert notices.count("widened to f32") == 2
    assert "no multiple of 16" in notices and "zero points beside a small float" in notices
    assert_near(run(g.model(), g.feeds), expected)


def test_conversions_to_coded_types(rng):
    """Every number of each type, the ties between them, and what lies beyond."""
    g = Graph(25)
    for dtype in SMALL_FLOATS:
        every = np.arange(16 if dtype == SMALL_FLOATS[-1] else 256, dtype=np.uint8).view(dtype)
        g.output(g.Cast(g.Slice(every, *np.array([[1], [999]])), to=TensorProto.FLOAT))
        finite = np.unique(every.astype(np.float32)[np.isfinite(every.astype(np.float32))])
        ties = (finite[1:] + finite[:-1]) / 2
        beyond = np.float32([1.01, 1.04, 1.07, 1.1, 1e9, np.inf]) * finite[-1]
        x = np.concatenate([finite, ties, np.nextafter(ties, 0), beyond, -beyond, [1e-30, -1e-30]])
        x = g.input(np.float32(x if dtype == SMALL_FLOATS[-1] else [*x, np.nan]))
        for saturate in 0, 1:
            rounded = g.CastLike(x, every[:1], saturate=saturate)
            g.output(g.Cast(rounded, to=TensorProto.FLOAT))
    x = g.input(np.arange(-40, 40, dtype=np.float32).reshape(5, 16) / 4)
    for dtype in INTEGERS + SMALL_FLOATS:
        zero = np.array(dtype in INTEGERS, np.float32).astype(dtype)
        pair = np.float32(0.5), zero
        g.output(g.DequantizeLinear(g.Transpose(g.QuantizeLinear(x, *pair)), *pair))
    assert_close(run(g.model(), g.feeds), by_evaluator(g), rtol=0, atol=0)


@pytest.mark.parametrize("name", [full("q8_0"), "q4_0"])
def test_quantize_stores_weights_as_gguf_would(rng, name, tmp_path):
    g, ids = Graph(), rng.integers(0, 300, (2, 3))
    table = floats(rng, 300, 64).astype(np.float16)
    up, down, odd = floats(rng, 64, 96), floats(rng, 64, 96), floats(rng, 300, 5)
    stored = g.weight(table)
    x = g.Cast(g.Gather(stored, g.input(ids)), to=TensorProto.FLOAT)
    x = g.MatMul(g.Tanh(g.MatMul(x, up)), g.Transpose(down))
    x = g.MatMul(x, g.Transpose(g.Cast(stored, to=TensorProto.FLOAT)))
    t = rounded_to(name, np.float32(table)).astype(np.float64)
    h = np.tanh(t[ids] @ rounded_to(name, up.T.copy()).T) @ rounded_to(name, down).T
    expected = {g.output(g.MatMul(x, odd, name="odd")): h @ t.T @ odd}

    path, plan = save_model(g.model(), tmp_path), tmp_path / "model.plan"
    options = {"quantize": name, "activations": "f32"}
    notice = meshc("compile", path, o=plan, n=2, split="tensor", **options).stderr
    assert re.search("leaves the weights of 1 product as they are, first at .*odd", notice)
    assert_near(run(plan, g.feeds), expected)
    assert lowered(g, quantize=name).count('activations = "int8"') == 3


def test_a_plan_holds_the_blocks_once(rng, tmp_path):
    g, expected = decoder_layer(rng, "q5_k")
    plan, words = tmp_path / "model.plan", save_feeds(g.feeds, tmp_path)
    meshc("compile", save_model(g.model(), tmp_path), *words, o=plan, n=3, split="tensor")
    (tmp_path / "model.onnx").unlink()
    assert plan.stat().st_size < 1.15 * file_bytes(g)
    meshc("run", plan, *words, output_dir=tmp_path / "out")
    assert_near(load_outputs(tmp_path / "out"), expected, 1e-4)


def test_check_tells_rounding_from_a_wrong_result(rng, tmp_path):
    g, expected = decoder_layer(rng, "q4_0")
    strict = {"activations": "int8", "n": 3, "split": "tensor", "atol": 1e-3, "rtol": 0}
    np.savez(tmp_path / "right.npz", **expected)
    np.savez(tmp_path / "wrong.npz", **{name: y * 1.001 for name, y in expected.items()})
    result = on_model("check", g.model(), g.feeds, expect=tmp_path / "right.npz", **strict)
    assert "matches with f32 activations" in result.stdout
    message = refusal(
        g.model(), g.feeds, command="check", status=4, expect=tmp_path / "wrong.npz", **strict
    )
    assert "with --activations f32 too" in message
    assert "matches" in on_model("check", g.model(), g.feeds, **strict).stdout


def test_check_does_not_pass_a_result_that_rounding_has_ruined(tmp_path):
    g, x, w = Graph(), np.ones((1, 32), np.float32), np.ones((32, 9), np.float32)
    x[0, 0], w[0] = 1000, 0  # Beside the outlier, the others round to zero.
    g.output(g.MatMul(g.input(x), w))
    np.save(tmp_path / "y.npy", x @ rounded_to("q8_0", w.T.copy()).T)
    options = {"quantize": "q8_0", "expect": tmp_path / "y.npy"}
    message = refusal(g.model(), g.feeds, command="check", status=4, **options)
    assert "With --activations f32 it agrees, but" in message


def test_check_does_not_pass_another_shape_as_rounding(tmp_path):
    g, x = Graph(), np.ones((1, 32), np.float32)
    x[0, 0] = 1000
    found = g.NonZero(g.MatMul(g.input(x), np.eye(32, dtype=np.float32)))
    rows = g.Gather(g.input(np.zeros((32, 32), np.float32)), found)
    g.output(g.MatMul(rows, np.ones((32, 9), np.float32)))
    np.save(tmp_path / "y.npy", np.zeros((2, 32, 9), np.float32))
    options = {"quantize": "q8_0", "expect": tmp_path / "y.npy"}
    message = refusal(g.model(), g.feeds, command="check", status=4, **options)
    assert "with int8 it has another shape" in message


BYTES = np.zeros(36, np.uint8)
NBITS = [(1, 32), np.zeros((2, 1, 16), np.uint8), np.ones(2, np.float32)]
SIZES = {"K": 32, "N": 2, "block_size": 32, **MS}


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "words"),
    [
        ("DequantizePacked", [BYTES], {"format": "gguf:q8_1", "shape": [32]}, '"gguf:q8_1" is not'),
        ("DequantizePacked", [BYTES], {"format": "gguf:q4_0", "shape": [4, 16]}, "whole blocks"),
        ("DequantizePacked", [BYTES], {"format": "gguf:q4_0", "shape": [32]}, "must be u8[18]"),
        ("MatMulNBits", NBITS, SIZES | {"bits": 3}, "bits is 3"),
        ("MatMulNBits", NBITS, SIZES | {"N": 3}, "the weights are u8[2,1,16]"),
        ("MatMulNBits", NBITS, SIZES | {"weight_prepacked": 1}, "prepacked"),
        ("MatMulNBits", [*NBITS, None, np.zeros(32, np.int32)], SIZES, "g_idx"),
        ("Neg", [np.zeros(3, ml_dtypes.int4)], {}, "cannot take int4[3]"),
    ],
)
def test_refusals(op, inputs, attributes, words):
    assert_refused(op, inputs, attributes, words)


def test_options_are_checked(rng):
    g, _ = decoder_layer(rng, "q4_0")
    assert "expected q8_0 or q4_0" in refusal(g.model(), status=2, quantize="q4_k")
    assert "expected int8 or f32" in refusal(g.model(), status=2, activations="f16")
