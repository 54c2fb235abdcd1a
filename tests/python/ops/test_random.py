"""Random ops: their distributions, and what their numbers do and do not depend on."""

import math

import numpy as np
import onnx.parser
import pytest
from onnx import TensorProto

from harness import Graph, assert_close, refusal, run, save_model
from services import infer, serving

SHAPE = [12, 50, 101]
N = math.prod(SHAPE)
WEIGHTS = np.array([0.1, 0, 0.6, 0.3])


def noises():
    g = Graph()
    x = g.input(np.full(SHAPE, 0.25, np.float32), "x")
    with np.errstate(divide="ignore"):
        logits = g.input(np.tile(np.log(WEIGHTS).astype(np.float32) + 200, (6, 1)))
    g.output(
        g.RandomNormal(shape=SHAPE, mean=2.0, scale=3.0, results=["normal"]),
        g.RandomNormalLike(x, dtype=TensorProto.DOUBLE, results=["normal64"]),
        g.RandomUniform(shape=SHAPE, low=-1.0, high=3.0, results=["uniform"]),
        g.Add(x, g.RandomUniformLike(x), results=["shifted"]),
        g.RandomUniformLike(x, seed=1.0, results=["seeded"]),
        g.RandomNormal(shape=[1], dtype=TensorProto.FLOAT16, results=["one"]),
        g.Bernoulli(x, results=["coins"]),
        g.Multinomial(logits, sample_size=N // 6, results=["classes"]),
        *g.Dropout(x, np.float32(0.2), np.True_, results=["dropped", "mask"]),
    )
    return g


@pytest.fixture(scope="module")
def drawn():
    g = noises()
    return run(g.model(), g.feeds, seed=5)


def assert_follows(sample, cdf):
    """Kolmogorov and Smirnov's test, at a level of one in a million."""
    expected = np.vectorize(cdf)(np.sort(sample, axis=None).astype(np.float64))
    assert np.abs(expected - np.arange(N) / N).max() < 2.7 / math.sqrt(N)


def test_distributions(drawn):
    assert_follows(drawn["normal"], lambda x: (1 + math.erf((x - 2) / 3 / math.sqrt(2))) / 2)
    assert_follows(drawn["normal64"], lambda x: (1 + math.erf(x / math.sqrt(2))) / 2)
    assert_follows(drawn["uniform"], lambda x: (x + 1) / 4)
    assert_follows(drawn["shifted"], lambda x: x - 0.25)
    assert (drawn["normal64"].dtype, drawn["one"].dtype) == (np.float64, np.float16)
    shares = np.bincount(drawn["classes"].ravel()) / N
    assert shares[1] == 0
    got = [drawn["coins"].mean(), drawn["mask"].mean(), *shares]
    np.testing.assert_allclose(got, [0.25, 0.8, *WEIGHTS], atol=2.5 / math.sqrt(N))
    np.testing.assert_array_equal(drawn["dropped"], drawn["mask"] * np.float32(0.25 / 0.8))


def test_ops_and_neighbours_are_independent(drawn):
    series = [drawn[name] for name in ["normal", "normal64", "uniform", "shifted", "seeded"]]
    series += [np.roll(drawn["uniform"], 1, axis) for axis in range(3)]
    correlations = np.corrcoef([s.ravel() for s in series])
    assert np.abs(correlations - np.eye(len(series))).max() < 5 / math.sqrt(N)


@pytest.mark.parametrize("options", [{"n": 3, "split": "data"}, {"n": 2, "split": "pipeline"}])
def test_the_split_changes_no_number(drawn, options):
    g = noises()
    assert_close(run(g.model(), g.feeds, seed=5, **options), drawn, rtol=0, atol=0)


def test_each_run_and_each_seed_has_its_own_numbers(drawn, tmp_path):
    g = noises()
    with serving(save_model(g.model(), tmp_path), seed=5) as service, service.triton() as client:
        first, second = (infer(client, "model", g.feeds)["uniform"] for _ in range(2))
    np.testing.assert_array_equal(first, drawn["uniform"])
    for other in second, run(g.model(), g.feeds, seed=6)["uniform"]:
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 5 / math.sqrt(N)


def test_each_step_of_a_loop_and_each_part_has_its_own_numbers():
    model = """<ir_version: 10, opset_import: ["" : 21]>
    g (int64 steps) => (double[T,3] all, double[3] before, double[K] after) {
      go = Constant <value = bool {1}> ()
      before = RandomUniform <shape = [3], dtype = 11> ()
      all = Loop (steps, go) <body = body (int64 i, bool c) => (bool again, double[3] row) {
        again = Identity (c)
        row = RandomUniform <shape = [3], dtype = 11> ()
      }>
      every = Equal (before, before)
      kept = Compress (before, every)
      after = RandomUniformLike (kept)
    }"""
    outputs = run(onnx.parser.parse_model(model), {"steps": np.int64(300)})
    assert len(np.unique(np.concatenate([x.ravel() for x in outputs.values()]))) == 906


def test_batches_have_their_own_numbers():
    g = Graph()
    g.output(g.RandomUniformLike(g.input(np.zeros((8, 5)), shape=["batch", 5]), results=["y"]))
    assert "--per-batch" in refusal(g.model(), g.feeds, batch_size=2)
    assert len(np.unique(run(g.model(), g.feeds, batch_size=2, per_batch=True)["y"])) == 40


def test_noise_that_all_rows_share_makes_them_dependent():
    g = Graph()
    x = g.input(np.zeros((8, 5), np.float32), shape=["batch", 5])
    g.output(g.Add(x, g.RandomUniform(shape=[5])))
    assert "draws new random numbers" in refusal(g.model(), g.feeds, batch_size=2)


def test_a_loop_that_does_not_count_is_refused():
    program = """func @main(%x: f32[2], %go: bool[]) {
      %y = while (%go) (%v = %x) {
        %next = RandomNormalLike(%v)
        yield %go, %next
      }
      return %y
    }"""
    assert "counts its trips" in refusal(program, {"x": np.zeros(2, np.float32), "go": np.False_})
