"""Loops with a constant count, slices at computed starts, and the examples that use them."""

import json
import re

import numpy as np
import onnx.parser
import pytest
from onnx import TensorProto, helper

from chains import Chains
from harness import (
    ROOT,
    SYNC_SENDS,
    Graph,
    assert_close,
    assert_matches_reference,
    on_model,
    reference,
    refusal,
    run,
    save_model,
)
from meshes import Mesh, program, random_layout, transfers
from services import serving

EXAMPLES = ROOT / "examples"
GRID = Mesh("grid", (2, 2), (0, 1, 2, 3))


def ints(*values):
    return np.array(values, np.int64)


def kinds(model, **options):
    return {transfer["kind"] for transfer in transfers(model, **options)}


def computed(g, number):
    """A scalar that the compiler leaves to the ranks."""
    return g.ArgMax(g.input((np.arange(5000) == number).astype(np.float32)), keepdims=0)


def random_slice(g, rng, x, shape):
    axis, step = int(rng.integers(len(shape))), int(rng.choice([1, 1, 2, -1]))
    width = int(rng.integers(1, shape[axis] // 2))
    k = computed(g, int(rng.integers(1, shape[axis] // width)))
    size, first = np.int64(width), ints(0)
    spellings = [
        lambda: (s := g.Mul(k, ints(width)), g.Add(s, ints(width))),
        lambda: [g.Unsqueeze(g.Mul(i, size), first) for i in (k, g.Add(k, np.int64(1)))],
        lambda: (g.Sub(e := g.Mul(ints(width), k), ints(width)), e),
        lambda: [g.Sub(g.Mul(k, ints(width)), ints(shape[axis] + i)) for i in (width, 0)],
        lambda: g.Split(g.Add(g.Mul(k, size), ints(0, width)), num_outputs=2, results=2),
    ]
    starts, ends = rng.choice(spellings)()
    if step < 0:
        starts, ends = (
            g.Add(starts := g.Mul(k, ints(width)), ints(width - 1)),
            g.Sub(starts, ints(1)),
        )
    if rng.random() < 0.5:
        return g.Slice(x, starts, ends, ints(axis), ints(step))
    bounds = g.Concat(ints(1), starts, axis=0), g.Concat(ints(2**62), ends, axis=0)
    return g.Slice(x, *bounds, ints(1 - axis, axis), ints(1, step))


def test_random_slices_at_computed_starts(rng):
    g = Chains()
    for _ in range(40):
        shape = tuple(rng.integers(6, 20, 2).tolist())
        x = g.split(rng.standard_normal(shape, np.float32), random_layout(rng, GRID, shape))
        g.output(random_slice(g, rng, x, shape))
    expected = reference(g.model(), g.feeds)
    assert_close(run(g.text(), g.feeds, env=SYNC_SENDS), expected)
    assert_close(run(g.model(), g.feeds), expected)


def test_a_slice_at_computed_bounds_is_clamped():
    g = Graph()
    for start in 1, 8, -2, 400:
        starts = g.Add(computed(g, 0), ints(start))
        for ends in g.Add(starts, ints(3)), g.Mul(starts, ints(2)):
            g.output(g.Slice(g.input(np.arange(10.0)), starts, ends))
    assert_matches_reference(g.model(), g.feeds)


def test_a_slice_of_fixed_size_is_cut_only_in_runs_that_clamp_it(tmp_path):
    g = Graph()
    start = g.ArgMax(g.input(np.zeros(12, np.float32), "scores"))
    g.output(g.Neg(g.Slice(g.input(np.arange(10.0), "x"), start, g.Add(start, ints(3)))))
    model = g.model()
    assert "cut" not in json.loads(on_model("explain", model, g.feeds, json=True).stdout)
    requests = [g.feeds | {"scores": np.eye(12, dtype=np.float32)[k]} for k in (2, 8, 7, 11, 9, 0)]
    with serving(save_model(model, tmp_path), n=2) as service:
        replies = service.infer_at_once("model", requests)
        for feeds, reply in zip(requests, replies, strict=True):
            assert_close(reply.result(), reference(model, feeds))


WINDOWS = """<ir_version: 10, opset_import: ["" : 21]>
    windows (float[10] x, int64[2] starts, float[1] before) => (float[1] y) {
      which = Constant <value = int64[1] {1}> ()
      width = Constant <value = int64[1] {3}> ()
      trips = Constant <value = int64 {TRIPS}> ()
      start = Gather(starts, which)
      y = Loop(trips, "", before) <body = step (int64 i, bool go, float[1] sum) => (on, next) {
        on = Identity(go)
        end = Add(start, width)
        window = Slice(x, start, end)
        part = ReduceSum(window)
        next = Add(sum, part)
      }>
    }"""


@pytest.mark.parametrize(
    ("trips", "options"), [(20, {"n": 2}), (1, {"grad": "x"}), (20, {"carry": "y=before"})]
)
@pytest.mark.parametrize(("start", "total"), [(2, 2 + 3 + 4), (8, 8 + 9)])
def test_a_start_that_is_looked_up_is_clamped_without_a_cut(trips, options, start, total):
    model = onnx.parser.parse_model(WINDOWS.replace("TRIPS", str(trips)))
    feeds = {"x": np.arange(10, dtype="f"), "starts": ints(0, start), "before": np.zeros(1, "f")}
    outputs = run(model, feeds, **options)
    assert outputs["y"] == trips * total
    if "grad" in options:
        np.testing.assert_array_equal(outputs["x.grad"].nonzero()[0], np.arange(10)[start:][:3])


def test_ops_may_suit_only_a_clamped_slice():
    g = Graph()
    start = g.Add(computed(g, 8), ints(0))
    window = g.Slice(g.input(np.arange(10.0)), start, g.Add(start, ints(3)))
    g.output(g.Add(window, g.input(np.ones(2))))
    assert_matches_reference(g.model(), g.feeds)


@pytest.mark.parametrize("options", [{}, {"grad": "x"}])
def test_a_slice_may_be_longer_than_its_axis(options):
    g = Graph()
    start = g.Gather(g.input(ints(5, 7)), ints(1))
    x = g.input(np.arange(10.0), "x")
    g.output(g.Slice(x, start, g.Add(start, ints(100)), results=["y"]))
    np.testing.assert_array_equal(run(g.model(), g.feeds, **options)["y"], [7, 8, 9])


@pytest.mark.parametrize("start", [8, -2, 400])
def test_a_slice_out_of_range_fails_a_run_that_cannot_know_its_bounds(start):
    g = Graph()
    starts = g.Add(g.ArgMax(g.RandomUniform(shape=[1])), ints(start))
    g.output(g.Slice(g.input(np.zeros(10), "x"), starts, g.Add(starts, ints(3)), name="window"))
    message = refusal(g.model(), g.feeds, grad="x", status=3)
    assert '"window"' in message
    assert f"from {start} to {start + 3} of an axis of length 10" in message


@pytest.mark.parametrize("given", [False, True])
def test_the_last_slice_of_an_onnx_loop_may_be_short(rng, given):
    g, body = Graph(), Graph()
    x = g.input(rng.standard_normal(34, np.float32), "signal")
    starts = body.Mul(body.input(np.int64(0), "i"), ints(3))
    goes_on, before = body.input(np.True_, "on"), body.input(np.zeros(1, np.float32), "sum")
    part = body.ReduceMax(body.Slice(x, starts, body.Add(starts, ints(3))))
    body.output(body.Identity(goes_on), body.Add(before, part))
    body.outputs[0].type.CopyFrom(helper.make_tensor_type_proto(TensorProto.BOOL, []))
    trips = g.input(np.int64(12), "trips") if given else g.weight(np.int64(12), "trips")
    start = g.weight(np.True_, "start"), g.weight(np.zeros(1, np.float32), "first")
    g.output(g.Loop(trips, *start, body=body.model().graph))
    assert_matches_reference(g.model(), g.feeds)


def test_summa_broadcasts_each_panel_along_one_mesh_dimension(rng):
    a, b = rng.standard_normal((96, 128), np.float32), rng.standard_normal((128, 64), np.float32)
    example = EXAMPLES / "summa.meshir"
    assert_close(run(example, {"a": a, "b": b}, env=SYNC_SENDS), {"c": a @ b}, atol=1e-4)
    for rows, columns in (2, 2), (2, 4), (8, 8), (3, 5):
        mesh = Mesh("grid", (rows, columns), tuple(range(rows * columns)))
        listed = transfers(example.read_text().replace(str(GRID), str(mesh)))
        sent = sum(t["bytes"] for t in listed if t["kind"] not in ("input", "output"))
        assert sent == a.nbytes * (columns - 1) + b.nbytes * (rows - 1)


def test_a_panel_past_the_end_fails_the_run():
    text = (EXAMPLES / "summa.meshir").read_text().replace("i64[] [8]", "i64[] [9]")
    message = refusal(text, None, "--random-inputs", status=3)
    assert "Slice" in message
    assert "from 128 to 144 of an axis of length 128" in message


def test_summa_holds_few_panels_and_passes_them_down_trees():
    text = (EXAMPLES / "summa.meshir").read_text().replace("[8]", "[32]").replace("[16]", "[128]")
    text = re.sub(r"f32\[\d+,\d+\]", "f32[4096,4096]", text)
    text = text.replace(str(GRID), str(Mesh("grid", (2, 32), tuple(range(64)))))
    ranks = json.loads(on_model("explain", text, json=True).stdout)["ranks"][1:]
    tile, panel = 4 * 2048 * 128, 4 * 2048 * 128
    assert max(rank["peak_bytes"] for rank in ranks) < 5 * tile + 5 * panel
    lowered = on_model("opt", text, None, "--pass=relay").stdout
    assert len(re.findall(r'a_panel".*round = 1', lowered)) == 32


def test_a_loop_too_long_to_write_out_gathers_its_operand_once(rng):
    body = """
        %t = Neg(%x) : <x, y>
        %zero = Constant() {value = i64[] [0]}
        %trips = Constant() {value = i64[] [1500]}
        %two = Constant() {value = i64[1] [2]}
        %y = for(%zero, %trips, %first) (%k: i64[], %sum: f64[2,4]) {
          %start = Mul(%k, %two)
          %end = Add(%start, %two)
          %rows = Slice(%t, %start, %end) : <_, y>
          %next = Add(%sum, %rows)
          yield %next
        }"""
    feeds = {"x": rng.standard_normal((3000, 4)), "first": np.zeros((2, 4))}
    text = program([GRID], feeds, body, ["y"])
    lowered = on_model("opt", text, None, "--pass=partition").stdout
    assert "transfer(" not in lowered[lowered.index("while (") : lowered.index("yield")]
    assert_close(run(text, feeds), {"y": -feeds["x"].reshape(-1, 2, 4).sum(0)})


def test_conjugate_gradients_solve_the_poisson_problem(rng):
    f, example = rng.standard_normal((32, 32)), EXAMPLES / "conjugate_gradients.meshir"
    second = 2 * np.eye(32) - np.eye(32, k=1) - np.eye(32, k=-1)
    scales, modes = np.linalg.eigh(second)
    u = modes @ (modes.T @ f @ modes / np.add.outer(scales, scales)) @ modes.T
    outputs = run(example, {"f": f}, env=SYNC_SENDS)
    assert_close(outputs, {"u": u}, rtol=1e-7, atol=1e-8)
    assert 50 < outputs["iterations"] < 200
    assert [t["bytes"] for t in transfers(example) if t["kind"] == "halo"] == [8 * 16 * 8]
    assert "reshard" not in kinds(example)


@pytest.mark.parametrize("steps", [None, 3])
def test_the_heat_example(rng, steps):
    u = rng.random((16, 32), np.float32)
    feeds = {"plate": u} if steps is None else {"plate": u, "steps": np.int64(steps)}
    for _ in range(steps or 20):
        p = np.pad(u, 1)
        u = (u + p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]) / 5
    assert_close(run(EXAMPLES / "heat.meshir", feeds), {"heat": u})
    assert kinds(EXAMPLES / "heat.meshir") == {"input", "halo", "output"}


def counting_loop(name, dtype, first, step, test, limit, swapped):
    operands = f"%{name}_limit, %j" if swapped else f"%j, %{name}_limit"
    return f"""
        %{name}_first = Constant() {{value = {dtype}[] [{first}]}}
        %{name}_step = Constant() {{value = {dtype}[] [{step}]}}
        %{name}_limit = Constant() {{value = {dtype}[] [{limit}]}}
        %{name}_end, %{name} = while (%go) (%i = %{name}_first, %v = %x) {{
          %next = Add(%v, %one) : <x, y>
          %j = Add(%{name}_step, %i)
          %again = {test}({operands})
          yield %again, %j, %next
        }}"""


def test_random_counted_loops_make_their_trips_and_send_no_condition(rng):
    tests = {"Less": np.less, "LessOrEqual": np.less_equal}
    tests |= {"Greater": np.greater, "GreaterOrEqual": np.greater_equal}
    feeds, expected = {"x": np.zeros((2, 2), np.float32)}, {}
    body = ["%go = Constant() {value = bool[] [true]}", "%one = Constant() {value = f32[] [1]}"]
    for index in range(40):
        test, swapped = rng.choice(list(tests)), rng.random() < 0.5
        first, limit = rng.integers(-9, 9, 2)
        step = rng.integers(1, 4) * (1 if test.startswith("Less") != swapped else -1)
        trips = 1
        while tests[test](*[first + trips * step, limit][:: -1 if swapped else 1]):
            trips += 1
        dtype = rng.choice(["i32", "i64"])
        body.append(counting_loop(f"y{index}", dtype, first, step, test, limit, swapped))
        expected[f"y{index}"] = feeds["x"] + trips
    text = program([GRID], feeds, body, expected)
    assert "condition" not in kinds(text)
    assert_close(run(text, feeds, env=SYNC_SENDS), expected)


def test_a_recurrent_layer_sends_no_condition(rng):
    g = Graph()
    weights = [rng.standard_normal((1, 3, 3), np.float32) / 3 for _ in range(2)]
    g.output(g.RNN(g.input(rng.standard_normal((40, 4, 3), np.float32)), *weights, hidden_size=3))
    assert "condition" not in kinds(g.model(), n=2, split="tensor")
    assert_matches_reference(g.model(), g.feeds, n=2, split="tensor")


# Devices 0 to 2 pass halos on in two nested loops. Device 3 only counts, and so runs far ahead.
# Device 4 takes no part, and ends first. The index passes the table's end on device 2 alone.
FAILING = """
    mesh @ring [x=3] devices [0, 1, 2]
    mesh @alone [] devices [3]
    mesh @idle [] devices [4]
    func @main(%x: f32[6] <@ring: x>, %at: i64[3] <@ring: x>, %z: f32[2] <@alone: _>) {
      %zero = Constant() {value = i64[] [0]}
      %outer = Constant() {value = i64[] [1000000000000]}
      %inner = Constant() {value = i64[] [7]}
      %table = Constant() {value = f32[300,2] [1]}
      %flat = Constant() {value = i64[1] [6]}
      %y, %w = for(%zero, %outer, %x, %z) (%i: i64[], %u: f32[6], %other: f32[2]) {
        %passed = cluster @ring {
          %v = for(%zero, %inner, %u) (%k: i64[], %t: f32[6]) {
            %wide = Pad(%t) {pads = [1, 0], mode = "wrap"}
            %rolled = Slice(%wide) {starts = [0], ends = [6]} : <x>
            yield %rolled
          }
          %index = Mul(%at, %i)
          %rows = Gather(%table, %index) : <x, _>
          %added = Reshape(%rows, %flat)
          %next = Add(%v, %added) : <x>
          yield %next
        }
        %negated = Neg(%other) : <@alone: _>
        yield %passed, %negated
      }
      return %y, %w
    }"""


@pytest.mark.parametrize("env", [None, SYNC_SENDS])
def test_a_failure_ends_counted_loops_promptly(env):
    feeds = {"x": np.zeros(6, np.float32), "at": ints(0, 0, 9), "z": np.zeros(2, np.float32)}
    assert "condition" not in kinds(FAILING)
    assert "index 306 is out of range" in refusal(FAILING, feeds, status=3, env=env)


def test_runs_in_flight_go_on_after_a_counted_loop_has_failed(rng):
    requests = [
        {"x": rng.random(6, np.float32), "at": ints(0, 1, at), "z": rng.random(2, np.float32)}
        for at in rng.choice([0, 100, 299], 12)
    ]
    text = FAILING.replace("1000000000000", "5")
    with serving(text) as service:
        calls = service.infer_at_once("program", requests)
        for feeds, call in zip(requests, calls, strict=True):
            if feeds["at"][2]:
                with pytest.raises(Exception, match="is out of range"):
                    call.result()
            else:
                expected = {"y": np.roll(feeds["x"], 35) + 5, "w": -feeds["z"]}
                assert_close(call.result(), expected)


def test_the_checker_refuses_counts_that_differ():
    lowered = on_model("opt", FAILING, None, "--pass=outline").stdout
    assert lowered.count("trips = 1000000000000") > 1
    damaged = lowered.replace("trips = 1000000000000", "trips = 5", 1)
    assert "follow different conditions" in refusal(damaged, None, "--pass=check", command="opt")
