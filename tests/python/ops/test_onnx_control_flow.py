"""ONNX's If, Loop and Scan, against ONNX Runtime."""

import numpy as np
import onnx.parser
import pytest

from harness import assert_close, assert_matches_reference, refusal, run
from op_checks import floats


def parse(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {text}')


# Halves x until it is small, and on odd steps also adds a row of an outer value.
UNTIL_SMALL = """
g (float[5,1000] x, float[4,1000] rows, int64 limit) => (float[5,1000] y, int64 steps) {
  go = Constant <value = bool {1}> ()
  zero = Constant <value = int64 {0}> ()
  y, steps = Loop (limit, go, x, zero) <body = body (int64 i, bool c, float[5,1000] v, int64 n)
      => (bool again, float[5,1000] next, int64 count) {
    one = Constant <value = int64 {1}> ()
    two = Constant <value = int64 {2}> ()
    half = Constant <value = float {0.5}> ()
    parity = Mod (i, two)
    odd = Equal (parity, one)
    halved = Mul (v, half)
    next = If (odd) <
      then_branch = add () => (float[5,1000] sum) {
        row = Gather (rows, parity)
        sum = Add (halved, row)
      },
      else_branch = keep () => (float[5,1000] same) { same = Identity (halved) }>
    largest = ReduceMax <keepdims = 0> (next)
    again = Greater (largest, half)
    count = Add (n, one)
  }>
}"""


@pytest.mark.parametrize(
    ("limit", "options"),
    [
        (0, {}),
        (3, {}),
        (99, {}),
        (99, {"n": 3, "split": "tensor"}),
        (99, {"n": 2, "split": "pipeline"}),
    ],
)
def test_loop_ends_when_its_data_says(rng, limit, options):
    feeds = {"x": floats(rng, 5, 1000) * 50, "rows": floats(rng, 4, 1000) / 50}
    assert_matches_reference(parse(UNTIL_SMALL), {**feeds, "limit": np.int64(limit)}, **options)


SCAN = """
g (float[3] first, float[T,3] a, float[3,T] b) => (float[3] last, float[T,3] s, float[3,T] t) {
  last, s, t = Scan (first, a, b) <num_scan_inputs = 2, scan_input_axes = [0, -1],
      scan_input_directions = [0, 1], scan_output_axes = [0, 1], scan_output_directions = [0, 1],
      body = body (float[3] state, float[3] p, float[3] q)
          => (float[3] next, float[3] u, float[3] v) {
    sum = Add (state, p)
    next = Tanh (sum)
    u = Identity (state)
    v = Mul (next, q)
  }>
}"""


# Written out, one `while`, and nested ones with and without a rest.
@pytest.mark.parametrize(
    ("length", "ranks"), [(1, 1), (8, 1), (9, 1), (16, 1), (17, 1), (256, 1), (275, 3), (20000, 1)]
)
def test_scan_of_any_length(rng, length, ranks):
    feeds = {"first": floats(rng, 3), "a": floats(rng, length, 3), "b": floats(rng, 3, length)}
    assert_matches_reference(parse(SCAN), feeds, n=ranks, atol=1e-4)


def test_scan_of_nothing_keeps_its_state(rng):
    feeds = {"first": floats(rng, 3), "a": floats(rng, 0, 3), "b": floats(rng, 3, 0)}
    expected = {"last": feeds["first"], "s": feeds["a"], "t": feeds["b"]}
    assert_close(run(parse(SCAN), feeds), expected)


def test_scan_of_opset_8_has_a_batch(rng):
    model = """
    g (float[10,2] first, float[10,11,2] x) => (float[10,2] last, float[10,11,2] all) {
      last, all = Scan ("", first, x) <num_scan_inputs = 1, directions = [1],
          body = body (float[2] state, float[2] p) => (float[2] next, float[2] row) {
        next = Add (state, p)
        row = Neg (next)
      }>
    }"""
    feeds = {"first": floats(rng, 10, 2), "x": floats(rng, 10, 11, 2)}
    assert_matches_reference(parse(model, opset=8), feeds)


def loop(body, results="y", limit="limit"):
    """A loop over `v`, whose body sets `again`, `next`, and with two results `row`."""
    stacks = "," in results
    return parse(f"""
    g (float[N] x, int64 limit) => (float[M] y {", float[T,K] all" * stacks}) {{
      go = Constant <value = bool {{1}}> ()
      {results} = Loop ({limit}, go, x) <body = body (int64 i, bool c, float[A] v)
          => (bool again, float[B] next {", float[C] row" * stacks}) {{
        two = Constant <value = int64 {{2}}> ()
        {body}
      }}>
    }}""")


STACKS = "next = Sin (v) row = Neg (v)"
GROWS = "next = Concat <axis = 0> (v, x)"
ON_DATA = "total = ReduceSum <keepdims = 0> (v) again = Less (total, total)"


@pytest.mark.parametrize(
    "model",
    [
        loop(f"again = Identity (c) {STACKS}", "y, all"),
        loop(f"again = Less (i, two) {STACKS}", "y, all"),
        loop(f"again = Less (i, two) {STACKS}", "y, all", limit='""'),
        loop(f"again = Identity (c) {GROWS}"),
        loop(f"{ON_DATA} {STACKS}", "y, all"),
        loop(f"{ON_DATA} {GROWS}"),
        loop(f"again = Less (i, two) {GROWS}", limit='""'),
    ],
)
def test_loop_whose_shapes_follow_from_its_steps(rng, model):
    assert_matches_reference(model, {"x": floats(rng, 4), "limit": np.int64(40)})


@pytest.mark.parametrize(
    ("model", "limit", "cause"),
    [
        (loop(f"again = Identity (c) {GROWS}"), 10**9, "must keep its types"),
        (loop("again = Identity (c) next = Sin (v)", limit='""'), 5, "never ends"),
        (loop("again = Identity (i) next = Sin (v)"), 5, "must be one bool"),
    ],
)
def test_loop_without_static_shapes_is_refused(rng, model, limit, cause):
    assert cause in refusal(model, {"x": floats(rng, 5000), "limit": np.int64(limit)})


@pytest.mark.parametrize("flag", [False, True])
def test_if_may_choose_between_shapes(rng, flag):
    model = """
    g (bool flag, float[3] x) => (float[N] y) {
      y = If (flag) <then_branch = a () => (float[6] t) { t = Concat <axis = 0> (x, x) },
                     else_branch = b () => (float[3] e) { e = Neg (x) }>
    }"""
    assert_matches_reference(parse(model), {"flag": np.bool_(flag), "x": floats(rng, 3)})
