"""Shapes that data decides, and sequences and optionals inside a graph, against ONNX Runtime."""

import json

import numpy as np
import onnx.parser
import pytest

from harness import (
    Graph,
    assert_close,
    assert_matches_reference,
    meshc,
    on_model,
    reference,
    refusal,
    run,
    save_model,
)
from models import ints, normal
from services import serving

SPLITS = [
    {},
    {"n": 2, "split": "pipeline", "microbatches": 2},
    {"n": 3, "split": "tensor"},
    {"n": 2, "split": "data"},
]


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')


def add_selections(g, rng):
    x = g.input(normal(rng, 4097))
    where = g.Transpose(g.NonZero(g.Greater(x, np.float32(1))))
    g.output(g.ScatterND(x, where, g.Neg(g.GatherND(x, where))))
    cube = g.Relu(g.input(normal(rng, 3, 50, 7)))
    g.output(g.NonZero(cube), g.NonZero(g.Sub(cube, cube)))
    g.output(g.Compress(cube, g.input(rng.random(50) < 0.3), axis=1))
    rounded = g.Round(g.input(normal(rng, 3000, 2) + 9))
    g.output(*g.Unique(rounded, results=4), *g.Unique(rounded, results=4, axis=0, sorted=0))
    squares = g.Cast(g.Mul(x, x), to=onnx.TensorProto.FLOAT16)
    g.output(g.GatherND(squares, where))


def add_suppressions(g, rng):
    equal = g.input(np.tile(np.float32([0, 0, 1, 1]), (1, 8400, 1)))
    scores = g.Sigmoid(g.input(np.zeros((1, 1, 8400), np.float32)))
    g.output(g.NonMaxSuppression(equal, scores, ints(100), np.float32([0.5])))
    boxes = g.input(rng.random((2, 900, 4), np.float32) * np.float32([9, 9, 2, 2]))
    scores = g.Neg(g.input(rng.permutation(5400).reshape(2, 3, 900).astype(np.float32)))
    least = g.ReduceMean(scores, keepdims=0)
    for centred in 0, 1:
        limits = ints(2**62), np.float32([0.4]), least
        g.output(g.NonMaxSuppression(boxes, scores, *limits, center_point_box=centred))


def add_computed_operands(g, rng):
    """Each size comes from the values that the one before has shaped."""
    x, weight = g.input(normal(rng, 64, 96)), g.weight(normal(rng, 96, 96))
    y = g.MatMul(x, weight)

    def size(of):
        return g.Add(g.Reshape(g.Mod(g.ArgMax(g.Reshape(of, ints(-1))), ints(5)), ints(1)), ints(2))

    best, _ = g.TopK(y, size(y), axis=0, results=2)
    z = g.MatMul(best, weight)
    cut = g.Slice(z, ints(1), g.Mul(size(z), ints(7)), ints(1))
    wide = g.Expand(cut, g.Concat(size(cut), ints(1, 1), axis=0))
    flat = g.Reshape(wide, g.Concat(size(cut), ints(-1), axis=0))
    g.output(y, flat, g.Range(np.int64(0), g.Squeeze(size(flat)), np.int64(1)))
    states = g.LSTM(
        g.input(normal(rng, 9, 1, 4)), normal(rng, 1, 12, 4), normal(rng, 1, 12, 3), hidden_size=3
    )
    total = g.Mul(g.ReduceSum(g.Abs(states), keepdims=0), np.float32(10))
    g.output(g.Range(np.float32(0), total, np.float32(1)))


@pytest.mark.parametrize("options", SPLITS)
def test_data_decides_shapes(rng, options):
    g = Graph()
    for add in add_selections, add_suppressions, add_computed_operands:
        add(g, rng)
    assert_matches_reference(
        g.model(), g.feeds, atol=1e-3, env={"MESHC_SYNC_SENDS": "1"}, **options
    )


# A loop that drops the elements below the mean until few are left, and stacks the means; a branch
# that searches; and a loop of a computed length that fills a sequence.
CONTROL = """
g (float[N] x, int64 limit) => (float[A] left, float[B] means, int64[C] found, float[D] joined) {
  go = Constant <value = bool {1}> ()
  two = Constant <value = int64 {2}> ()
  left, means = Loop (limit, go, x) <body = body (int64 i, bool c, float[P] v)
      => (bool again, float[Q] next, float row) {
    mean = ReduceMean <keepdims = 0> (v)
    high = Greater (v, mean)
    kept = Compress (v, high)
    step = Cast <to = 1> (i)
    next = Add (kept, step)
    count = Size (next)
    again = Greater (count, two)
    row = Neg (mean)
  }>
  first = Gather (x, two)
  flag = Cast <to = 9> (first)
  found = If (flag) <
    then_branch = a () => (int64[R] t) {
      above = Greater (x, first)
      places = NonZero (above)
      row = Constant <value = int64 {0}> ()
      t = Gather (places, row)
    },
    else_branch = b () => (int64[1] e) { e = Shape (left) }>
  largest = ArgMax <keepdims = 0> (x)
  five = Constant <value = int64 {5}> ()
  trips = Mod (largest, five)
  pieces = SplitToSequence (x, five)
  fewer = SequenceErase (pieces, two)
  filled = Loop (trips, go, fewer) <body = fill (int64 i, bool c, seq(float[K]) list)
      => (bool again, seq(float[K]) longer) {
    again = Identity (c)
    piece = SequenceAt (list, i)
    sum = Sin (piece)
    longer = SequenceInsert (list, sum, two)
  }>
  joined = ConcatFromSequence <axis = 0> (filled)
}"""


@pytest.mark.parametrize(
    ("flag", "options"), [(0, {}), (0.5, {}), (1, {"n": 2, "split": "tensor"})]
)
def test_data_decides_shapes_in_loops_and_branches(rng, flag, options):
    x = normal(rng, 203)
    x[2], x[8] = flag, 9
    assert_matches_reference(parse(CONTROL), {"x": x, "limit": np.int64(50)}, **options)


def test_a_loop_may_be_cut_more_often_than_programs_are_kept():
    model = """
    g (float[N] x) => (float[A] left, float[B] taken) {
      go = Constant <value = bool {1}> ()
      left, taken = Loop ("", go, x) <body = body (int64 i, bool c, float[P] v)
          => (bool again, float[Q] next, float least) {
        least = ReduceMin <keepdims = 0> (v)
        others = Greater (v, least)
        next = Compress (v, others)
        most = ReduceMax <keepdims = 0> (v)
        again = Less (least, most)
      }>
    }"""
    x = np.random.default_rng(0).permutation(1040).astype(np.float32)
    assert_close(run(parse(model), {"x": x}), {"left": x[:0], "taken": np.sort(x)})


def test_sequences(rng):
    g = Graph()
    x = g.input(normal(rng, 4, 7))
    rows = g.SplitToSequence(x, keepdims=0)
    g.output(g.SequenceAt(rows, g.input(np.int64(-2))), g.SequenceLength(rows))
    g.output(g.ConcatFromSequence(g.SequenceErase(rows), axis=-1, new_axis=1))
    g.output(g.SequenceAt(g.SplitToSequence(x, ints(2, 0, 5), axis=1), np.int64(2)))
    both = g.SequenceInsert(g.SequenceConstruct(x, g.Neg(x)), g.Abs(x), np.int64(-1))
    g.output(g.ConcatFromSequence(both, axis=1))
    g.output(g.ConcatFromSequence(g.SequenceInsert(g.SequenceEmpty(), x), axis=0))
    assert_matches_reference(g.model(), g.feeds)
    g.output(g.Neg(rows))
    assert "input 0 is a sequence" in refusal(g.model(), g.feeds)


def parsed(signature, body):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> model {signature} {{ {body} }}'
    )


MAPPED = """
    rows = SplitToSequence <keepdims = 0> (x)
    others = SplitToSequence <keepdims = 0, axis = 1> (y)
    sums, found = SequenceMap(rows, others, bias) <
      body = each (float[N] row, float[N] other, float[N] shared) => (float[N] s, int64[1,M] f) {
        product = Mul(row, other)
        s = Add(product, shared)
        positive = Relu(s)
        f = NonZero(positive)
      }>
    stacked = ConcatFromSequence <axis = 0, new_axis = 1> (sums)
    places = ConcatFromSequence <axis = 1> (found)"""


@pytest.mark.parametrize("options", [{}, {"n": 3, "split": "tensor"}])
def test_sequence_map(rng, options):
    signature = "(float[3,5] x, float[5,K] y, float[5] bias) => (stacked, places)"
    model = parsed(signature, MAPPED)
    feeds = {"x": normal(rng, 3, 5), "y": normal(rng, 5, 3), "bias": normal(rng, 5)}
    assert_matches_reference(model, feeds, **options)
    if not options:
        message = refusal(model, feeds | {"y": normal(rng, 5, 4)})
        assert "input 1 has 4 elements, but input 0 has 3" in message


# As TorchScript writes `best = None`, a loop that may set it, and `if best is None`.
BEST = """
    nothing = Optional <type = float[3]> ()
    trips = Constant <value = int64 {4}> ()
    zero = Constant <value = float {0}> ()
    best = Loop(trips, "", nothing) <
      body = step (int64 i, bool go, optional(float[3]) old)
          => (bool on, optional(float[3]) new) {
        on = Identity(go)
        row = Gather(x, i)
        sum = ReduceSum <keepdims = 0> (row)
        is_better = Greater(sum, zero)
        new = If(is_better) <
          then_branch = take () => (optional(float[3]) taken) { taken = Optional(row) },
          else_branch = keep () => (optional(float[3]) kept) { kept = Identity(old) }>
      }>
    has = OptionalHasElement(best)
    y = If(has) <
      then_branch = some () => (float[3] got) { got = OptionalGetElement(best) },
      else_branch = none () => (float[3] least) {
        axes = Constant <value = int64[1] {0}> ()
        least = ReduceMin <keepdims = 0> (x, axes)
      }>"""


@pytest.mark.parametrize("signs", [(-1, -1, -1, -1), (-1, 1, 1, -1)])
@pytest.mark.parametrize("options", [{}, {"n": 2, "split": "pipeline"}])
def test_an_optional_that_data_fills(rng, signs, options):
    feeds = {"x": rng.random((4, 3), "f") * np.float32(signs)[:, None]}
    assert_matches_reference(parsed("(float[4,3] x) => (y, has)", BEST), feeds, **options)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        ("OptionalGetElement", "its optional is empty"),
        ("Neg", "input 0 is an empty optional, but must be a tensor"),
        ("SequenceLength", "input 0 is an empty optional, but must be a sequence"),
        ("Identity", "gives an empty optional, which cannot be an output"),
    ],
)
def test_an_empty_optional_is_no_tensor(use, words):
    model = parsed("() => (y)", f"nothing = Optional <type = float[3]> ()  y = {use}(nothing)")
    assert words in refusal(model)


def repeater(rng):
    """Gives as many rows as the sum of `durations`, as a speech synthesiser does."""
    g = Graph()
    durations = g.input(np.float32([1, 2]), "durations", ["n"])
    total = g.ReduceSum(g.Ceil(durations), keepdims=0)
    frames = g.Range(np.float32(0), total, np.float32(1), name="frames")
    wave = g.Sin(g.Mul(g.Unsqueeze(frames, ints(1)), normal(rng, 64)))
    g.output(g.MatMul(wave, normal(rng, 64, 300), results=["audio"]))
    return g


def test_a_service_outlives_a_size_beyond_the_limit(rng, tmp_path):
    model = repeater(rng).model()
    path = save_model(model, tmp_path)
    with serving(path, n=2, memory_limit="64M") as service:
        lengths = [3, 40, 3, 0, 10**6, 17]
        requests = [{"durations": np.float32([length, 0])} for length in lengths]
        replies = service.infer_at_once("model", requests)
        for length, feeds, reply in zip(lengths, requests, replies, strict=True):
            if length == 10**6:
                with pytest.raises(Exception, match="above the memory limit"):
                    reply.result()
            else:
                assert_close(reply.result(), reference(model, feeds), atol=1e-3)


def test_every_command_takes_a_model_that_is_cut(rng, tmp_path):
    g = repeater(rng)
    model = g.model()
    assert '"frames" (Range): limit decides a shape' in on_model("explain", model, g.feeds).stdout
    cut = json.loads(on_model("explain", model, g.feeds, json=True).stdout)["cut"]
    assert (cut["waits_for"], cut["values"], cut["bytes"]) == ("limit", 1, 4)
    on_model("bench", model, g.feeds, iterations=2)
    on_model("check", model, g.feeds, n=2)
    plan = tmp_path / "model.plan"
    meshc("compile", save_model(model, tmp_path), o=plan, dim="n=2")
    assert_close(run(plan, g.feeds), reference(model, g.feeds), atol=1e-4)
    huge = {"durations": np.float32([1e9, 0])}
    assert "above the memory limit" in refusal(model, huge, memory_limit="1G", status=3)


def test_a_data_set_is_run_batch_by_batch(rng):
    g = Graph()
    x = g.input(normal(rng, 11, 6), "x", ["batch", 6])
    where = g.Transpose(g.NonZero(g.Less(x, np.float32(0)), name="search"))
    g.output(g.ScatterND(x, where, g.Neg(g.GatherND(x, where)), results=["y"]))
    assert '"search"' in refusal(g.model(), g.feeds, batch_size=4)
    assert_close(run(g.model(), g.feeds, batch_size=4, per_batch=True), {"y": abs(g.feeds["x"])})


def test_an_input_without_rows_may_decide_a_shape_in_a_data_set(rng):
    g = Graph()
    x = g.input(normal(rng, 11, 6), "x", ["batch", 6])
    width = g.Gather(g.input(ints(9, 4), "sizes"), ints(1))
    g.output(g.Slice(x, ints(0), width, ints(1), results=["y"]))
    assert_close(run(g.model(), g.feeds, batch_size=4), {"y": g.feeds["x"][:, :4]})


def test_gradients_pass_through_a_selection(rng):
    g = Graph()
    x = normal(rng, 5000)
    kept = g.Compress(g.input(x, "x"), g.Greater("x", np.float32(0)))
    g.output(g.Mul(kept, kept))
    assert_close(run(g.model(), g.feeds, grad="x"), {"x.grad": np.maximum(2 * x, 0)})


def test_a_cut_keeps_the_meshes_of_a_mesh_program(rng):
    program = """
    mesh @a [x=2] devices [0, 1]
    mesh @b [] devices [2]
    func @main(%v: f32[50], %none: f32[0,3]) {
      %total = cluster @b {
        %got = recv() {key = "kept"}
        %sum = ReduceSum(%got) {keepdims = 0}
        yield %sum
      }
      cluster @a {
        %positive = Relu(%v) : <x>
        %keep = Cast(%positive) {to = 9}
        %kept = Compress(%v, %keep)
        %squares = Mul(%kept, %kept) : <x>
        send(%squares) {key = "kept"}
      }
      %nowhere = NonZero(%none)
      return %total, %nowhere
    }"""
    v = normal(rng, 50)
    outputs = run(program, {"v": v, "none": np.zeros((0, 3), np.float32)})
    assert_close(outputs, {"total": (v[v > 0] ** 2).sum(), "nowhere": np.zeros((2, 0), np.int64)})
