"""Attention over split keys: its results, and that no device holds all the keys."""

import json
import math

import numpy as np
import pytest
from onnx import TensorProto

from chains import Chains
from harness import assert_close, on_model, reference, run, sanitize_only
from meshes import program
from split_axes import (
    WrittenLayout,
    exchanged,
    mesh_of,
    random_splits,
    tiled_input,
    with_specials,
)

F32 = np.float32
BY_ROWS = "<_, _, x, _>"


def attend(g, q, k, v, adjust, zero_nan=False, rounding=False):
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), F32(0.3))
    weights = g.Softmax(adjust(scores))
    if zero_nan:
        weights = g.Where(g.IsNaN(weights), F32(0), weights)
    if rounding:
        weights = g.Cast(g.Cast(weights, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)
    return g.MatMul(weights, v)


def add_random_attention(rng, g, mesh, specials=False, rounding=False):
    batch, shared, group = (int(n) for n in rng.integers(1, 3, 3))
    queries, keys = (int(n) for n in rng.choice([1, 2, 5, 6, 12, 30, 61], 2))
    depth, width = (int(n) for n in rng.choice([3, 32], 2))

    def given(array, axis):
        if rng.random() < 0.15:
            return g.input(array)
        return tiled_input(g, array, random_splits(rng, mesh, array.shape, axis))

    def normal(*shape):
        return rng.standard_normal(shape, F32)

    def repeated(x, columns):
        if stored != F32:
            x = g.Cast(x, to=TensorProto.FLOAT)
        if group == 1:
            return x
        x = g.Expand(g.Unsqueeze(x, [2]), [batch, shared, group, keys, columns])
        return g.Reshape(x, [batch, shared * group, keys, columns])

    def adjust(scores):
        kind = rng.integers(5)
        if kind == 0:
            return scores
        if kind == 1:
            keep = rng.random((batch, 1, 1, keys)) < rng.choice([0, 0.1, 0.8])
            return g.Where(given(keep, 3), g.Tanh(scores), F32(rng.choice([-np.inf, -3e38])))
        if kind == 2:
            causal = g.LessOrEqual(np.arange(keys), np.arange(queries)[:, None] - 1)
            return g.Add(scores, g.Where(causal, F32(0), F32(-np.inf)))
        shape = [n if rng.random() < 0.7 else 1 for n in (shared * group, queries, keys)]
        bias = with_specials(rng, normal(*shape)) if specials else normal(*shape)
        return g.Add(scores, given(bias, 1 + int(kind == 3)))

    stored = np.float16 if rng.random() < 0.2 else F32
    q = given(normal(batch, shared * group, queries, depth), 2)
    k, v = (given(normal(batch, shared, keys, n).astype(stored), 2) for n in (depth, width))
    if rng.random() < 0.4:
        q, k, v = (g.laid(g.Identity(x), WrittenLayout(mesh, BY_ROWS)) for x in (q, k, v))
    zero_nan = rng.random() < 0.5
    g.output(attend(g, q, repeated(k, depth), repeated(v, width), adjust, zero_nan, rounding))


MESHES = [(2,), (7,), (3, 2), (2, 2, 2), ([1, 20, 7], [2, 3])]


@pytest.mark.parametrize("sizes", sanitize_only([(7,), MESHES[-1]], MESHES), ids=str)
def test_random_attention_matches_the_runtime(rng, sizes):
    g, mesh = Chains(), mesh_of(*sizes)
    for _ in range(24):
        add_random_attention(rng, g, mesh)
    assert_close(run(g.text(), g.feeds), reference(g.model(), g.feeds))


@pytest.mark.parametrize("sizes", [(3,), (2, 3)], ids=str)
def test_nan_and_infinite_scores_match_one_rank(rng, sizes):
    g, mesh = Chains(), mesh_of(*sizes)
    for _ in range(24):
        add_random_attention(rng, g, mesh, specials=True)
    outputs = run(g.text(), g.feeds, env={"MESHC_SYNC_SENDS": "1"})
    assert_close(outputs, run(g.model(), g.feeds))


def test_weights_are_rounded_after_the_division(rng):
    """A weight at the edge of two 16-bit values may go either way, but few do."""
    g, mesh = Chains(), mesh_of(3, 2)
    for _ in range(20):
        add_random_attention(rng, g, mesh, specials=True, rounding=True)
    outputs, alone = run(g.text(), g.feeds), run(g.model(), g.feeds)
    assert_close(outputs, alone, atol=2e-3)
    errors = np.concatenate([np.abs(outputs[name] - y).ravel() for name, y in alone.items()])
    assert np.nanquantile(errors, 0.9) < 1e-6


def test_rings_in_forks_loops_and_microbatches(rng):
    feeds = {"a": rng.standard_normal((2, 2, 11, 4), F32)}
    body = """
        %x0 = Identity(%a) LAYOUT
        %from = Constant() {value = i64[] [0]}
        %to = Constant() {value = i64[] [2]}
        %causal, %plain = parallel {
          %c = fork { %y = Attention(%x0, %x0, %x0) {is_causal = 1} yield %y }
          %p = fork { %y = Attention(%x0, %x0, %x0) yield %y }
          yield %c, %p
        }"""
    loop = """
        %looped = for(%from, %to, %causal) (%i: i64[], %x: f32[2,2,11,4]) {
          %y = Attention(%x, %x, %plain)
          yield %y
        }"""
    for text, outputs, options in [
        (body + loop, ["looped"], {"threads": 2}),
        (body, ["causal", "plain"], {"microbatches": 2}),
    ]:
        split = program([mesh_of(3)], feeds, text.replace("LAYOUT", f": {BY_ROWS}"), outputs)
        alone = program([], feeds, text.replace("LAYOUT", ""), outputs)
        assert " attention(" not in on_model("opt", split, **options, **{"pass": "all"}).stdout
        assert_close(run(split, feeds, **options), run(alone, feeds))


HEADS, DEPTH = 2, 64


def document(queries, keys, devices, query_layout=BY_ROWS):
    """Causal attention with a padding mask. Nothing as large as the keys is an input or output."""
    g = Chains()

    def made(length, layout=BY_ROWS):
        zeros = np.broadcast_to(F32(0), (1, 1, length, 1))
        seeds = tiled_input(g, zeros, WrittenLayout(mesh_of(devices), layout))
        return seeds, g.Mul(seeds, np.ones((HEADS, 1, DEPTH), F32))

    def adjust(scores):
        causal = g.LessOrEqual(g.Transpose(k_seeds, perm=[0, 1, 3, 2]), q_seeds)
        return g.Where(g.And(causal, keep), scores, F32(-np.inf))

    (q_seeds, q), (k_seeds, k), (_, v) = made(queries, query_layout), made(keys), made(keys)
    keep = tiled_input(g, np.broadcast_to(True, keys), WrittenLayout(mesh_of(devices), "<x>"))
    g.output(g.ReduceSum(attend(g, q, k, v, adjust), [1, 3]))
    return g


@pytest.mark.unsanitized
def test_memory_shrinks_with_the_devices():
    """Some ten tiles are alive: the queries and sums, and two blocks of keys and values."""
    length = (1 << 18) + 1
    for devices in [4, 64, 1024]:
        text = document(length, length, devices).text()
        ranks = json.loads(on_model("explain", text, json=True).stdout)["ranks"]
        tile = math.ceil(length / devices) * HEADS * DEPTH * 4
        assert max(rank["peak_bytes"] for rank in ranks[1:]) < 12 * tile


def test_a_causal_mask_takes_no_memory_of_the_whole_length():
    length, devices = 1 << 22, 256
    g = Chains()
    seeds = np.broadcast_to(np.uint8(0), (1, 1, length, 1))
    x = g.Cast(
        tiled_input(g, seeds, WrittenLayout(mesh_of(devices), BY_ROWS)), to=TensorProto.FLOAT
    )
    g.output(g.Attention(x, x, x, is_causal=1))
    ranks = json.loads(on_model("explain", g.text(), json=True).stdout)["ranks"]
    assert max(rank["peak_bytes"] for rank in ranks[1:]) < length * np.dtype(np.int64).itemsize / 4


def test_the_program_has_as_many_ops_for_any_number_of_devices():
    texts = (document(4096, 4096, devices).text() for devices in [4, 256])
    few, many = (on_model("opt", text, **{"pass": "distribute"}).stdout for text in texts)
    assert few.count("block_attention(") == 2
    assert few.count("\n") == many.count("\n")


@pytest.mark.parametrize("devices", [2, 16])
def test_a_few_queries_leave_the_keys_where_they_are(devices):
    short, long = (exchanged(document(3, n, devices, "<>")) for n in [1 << 15, 1 << 20])
    sums = 3 * HEADS * (DEPTH + 2) * 4
    assert 0 < short == long <= 1.5 * devices * math.log2(devices) * sums
