"""--grad and --loss on whole programs: across meshes, through control flow, under each split."""

import re

import numpy as np
import pytest
from onnx import TensorProto, helper

from harness import (
    SYNC_SENDS,
    Graph,
    assert_close,
    meshc,
    on_model,
    refusal,
    run,
    sanitize_only,
    save_model,
)
from random_programs import RandomProgram

ACROSS_MESHES = """
mesh @a [x=2] devices [0, 1]
mesh @b [y=2] devices [2, 1]

func @layer(%v) {
  %k = Constant() {value = f64[] [0.7]}
  %s = Mul(%v, %k)
  %t = Tanh(%s)
  return %t
}

func @main(%x: f64[3,4], %w: f64[4,4], %flag: bool[]) {
  %zero = Constant() {value = i64[] [0]}
  %one = Constant() {value = i64[] [1]}
  %three = Constant() {value = i64[] [3]}
  %go = Less(%zero, %three)
  cluster @a {
    %h = MatMul(%x, %w) : f64[3,4] <x, _>
    send(%h) {key = "h"}
  }
  %forked = cluster @b {
    %r = recv() {key = "h"} : f64[3,4] <_, y>
    %p, %q = parallel {
      %p1 = fork {
        %called = call @layer(%r)
        yield %called
      }
      %q1 = fork {
        %again = MatMul(%r, %w)
        yield %again
      }
      yield %p1, %q1
    }
    %joined = Mul(%p, %q)
    %moved = transfer(%joined) : <y, _>
    yield %moved
  }
  %n, %looped = while (%go) (%i = %zero, %u = %forked) {
    %on_a = cluster @a {
      %product = MatMul(%u, %w)
      yield %product
    }
    %odd = Equal(%i, %one)
    %next = if (%odd) {
      yield %on_a
    } else {
      %on_b = cluster @b {
        %squashed = call @layer(%on_a)
        yield %squashed
      }
      yield %on_b
    }
    %j = Add(%i, %one)
    %more = Less(%j, %three)
    yield %more, %j, %next
  }
  %y, %unused = if (%flag) {
    %sine = cluster @a {
      %s = Sin(%looped)
      yield %s
    }
    %inner = if (%flag) {
      %scaled = cluster @b {
        %m = Mul(%sine, %x)
        yield %m
      }
      yield %scaled
    } else {
      yield %sine
    }
    yield %inner, %x
  } else {
    yield %looped, %x
  }
  return %y
}
"""


def across_meshes(x, w, k, flag):
    h = x @ w
    u = np.tanh(k * h) * (h @ w)
    for i in range(3):
        u = u @ w if i == 1 else np.tanh(k * (u @ w))
    return np.sin(u) * x if flag else u


def derivatives(function, **point):
    """Of the sum of an analytic function, exact to rounding: by steps along the imaginary axis."""
    gradients = {}
    for name, value in point.items():
        gradient = gradients[f"{name}.grad"] = np.zeros_like(value)
        for index in np.ndindex(value.shape):
            moved = value.astype(complex)
            moved[index] += 1e-30j
            gradient[index] = np.sum(function(**point | {name: moved})).imag / 1e-30
    return gradients


@pytest.mark.parametrize("flag", [True, False])
def test_through_messages_calls_forks_loops_and_branches(rng, flag):
    x, w, k = rng.normal(size=(3, 4)), rng.normal(size=(4, 4)) / 2, np.array(0.7)
    expected = derivatives(lambda **point: across_meshes(**point, flag=flag), x=x, w=w, k=k)
    outputs = run(ACROSS_MESHES, {"x": x, "w": w, "flag": flag}, grad="x,w,k", env=SYNC_SENDS)
    assert_close(outputs, expected | {"y": across_meshes(x, w, k, flag)}, 1e-10, 1e-12)


def smooth_program(seed, ranks):
    """A random program over several meshes, on floats and with two trips in each loop."""
    case = RandomProgram(seed, ranks, length=12, depth=2)
    text = re.sub(r"Mod\((%\w+), %modulus\)", r"Sin(\1)", case.text.replace("i64[5,5]", "f64[5,5]"))
    for trips in re.findall(r"%(\w+)\.end,", text):
        count = rf"(%{trips} = cluster \S+ {{\s+).*\s+.*"
        text = re.sub(count, r"\1%digit = Add(%one, %one)", text)
    text = text.replace(
        "%digit = Mod(%sum,", "%whole = Cast(%sum) {to = i64}\n%digit = Mod(%whole,"
    )
    results = ", ".join(f"%{name}" for name in case.expected)
    return text.replace(f"return {results}", f"%loss = Sum({results})\nreturn %loss")


@pytest.mark.parametrize("seed", sanitize_only([0, 1], range(4)))
def test_random_programs_against_a_difference_along_one_direction(rng, seed):
    ranks = 2 + seed % 3
    text = smooth_program(seed, ranks)
    point, direction = ({f"x{i}": rng.normal(size=(5, 5)) / 2 for i in range(3)} for _ in range(2))
    outputs = run(text, point, grad="x0,x1,x2", n=ranks, env=SYNC_SENDS)
    ahead, behind = (
        run(text, {k: point[k] + step * direction[k] for k in point}, n=ranks)["loss"].sum()
        for step in (1e-7, -1e-7)
    )
    slope = sum(np.sum(outputs[f"{k}.grad"] * direction[k]) for k in point)
    assert slope == pytest.approx((ahead - behind) / 2e-7, rel=1e-5, abs=1e-5)


def tied_network(rng):
    """A model that embeds and classifies with one table, and the same in NumPy."""
    shapes = {"table": (9, 6), "up": (6, 10), "down": (10, 6), "bias": (6,)}
    weights = {name: rng.normal(size=shape) / 2 for name, shape in shapes.items()}
    ids = rng.integers(9, size=(5, 3))
    g = Graph()
    for name, value in weights.items():
        g.weight(value, name)
    h = g.Gather("table", g.input(ids, "ids", ["batch", 3]), name="embed")
    for _ in range(2):
        h = g.Add(h, g.Add(g.MatMul(g.Tanh(g.MatMul(h, "up")), "down"), "bias"))
    g.output(g.Sin(g.MatMul(h, g.Transpose("table"), name="head"), results=["y"]))

    def function(table, up, down, bias):
        h = table[ids]
        for _ in range(2):
            h = h + np.tanh(h @ up) @ down + bias
        return np.sin(h @ table.T)

    return g, derivatives(function, **weights)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n": 3, "split": "pipeline", "microbatches": 4},
        {"n": 3, "split": "tensor"},
        {"n": 3, "split": "data"},
        {"n": 4, "split": "pipeline=2,data=2", "microbatches": 2},
        {"n": 4, "split": "tensor=2,data=2"},
    ],
    ids=str,
)
def test_shared_weights_get_the_sum_under_each_split(rng, options):
    g, expected = tied_network(rng)
    outputs = run(g.model(), g.feeds, grad="*", env=SYNC_SENDS, **options)
    assert set(outputs) == {"y", *expected}
    assert_close(outputs, expected, 1e-9, 1e-11)


def test_a_weight_sharded_on_two_meshes_gets_the_sum(rng, tmp_path):
    g, expected = tied_network(rng)
    (tmp_path / "mesh.txt").write_text("""
        mesh { name: "a" mesh_dimensions { name: "x" size: 2 } global_device_ids: [0, 1] }
        mesh { name: "b" mesh_dimensions { name: "x" size: 2 } global_device_ids: [2, 3] }
        place { nodes: "embed" mesh: "a" }
        place { nodes: "head" mesh: "b" }
        shard { tensor: "table" sharding_specs: ["x", "unsharded"] }
    """)
    assert_close(run(g.model(), g.feeds, grad="*", mesh=tmp_path / "mesh.txt"), expected, 1e-9)


def test_a_plan_keeps_its_gradients_for_other_shapes(rng, tmp_path):
    g, expected = tied_network(rng)
    plan = tmp_path / "model.plan"
    meshc("compile", save_model(g.model(), tmp_path), o=plan, grad="*", loss="y", dim="batch=5")
    assert_close(run(plan, g.feeds), expected, 1e-9)
    doubled = {name: 2 * value for name, value in expected.items()}
    assert_close(run(plan, {"ids": np.tile(g.feeds["ids"], (2, 1))}), doubled, 1e-9)


def test_check_compares_the_gradients(rng):
    g, expected = tied_network(rng)
    printed = on_model("check", g.model(), g.feeds, grad="*", n=2, split="tensor").stdout
    assert all(f"{name}: " in printed for name in expected)


def test_through_a_long_scan(rng):
    body = Graph()
    state = body.input(np.zeros(2), "state")
    new = body.Tanh(body.Add(body.MatMul(state, "w"), body.input(np.zeros(2), "row")), name="t")
    body.output(new, body.Identity(new, name="copy"))
    g = Graph()
    x, w = rng.normal(size=(19, 2)), rng.normal(size=(2, 2))
    g.weight(w, "w")
    scan = g.Scan(
        np.zeros(2), g.input(x, "x"), body=body.model().graph, num_scan_inputs=1, results=2
    )
    g.output(scan[1])

    def function(x, w):
        states = [np.zeros(2)]
        for row in x:
            states.append(np.tanh(states[-1] @ w + row))
        return np.array(states)

    assert_close(run(g.model(), g.feeds, grad="x,w"), derivatives(function, x=x, w=w), 1e-9)


@pytest.mark.parametrize("options", [{"microbatches": 3}, {"n": 4, "split": "data=2,tensor=2"}])
def test_lookups_in_a_large_table_make_one_gradient(rng, options):
    table, ids = rng.normal(size=(40, 2)), rng.integers(-3, 9, size=(5, 3))
    g = Graph()
    looked_up = g.Gather(g.weight(table, "table"), g.input(ids, "ids"))
    g.output(g.Sin(g.Mul(looked_up, g.Gather("table", np.int32([7, 7, 30])))))
    expected = derivatives(lambda table: np.sin(table[ids] * table[[7, 7, 30]]), table=table)
    assert_close(run(g.model(), g.feeds, grad="table", **options), expected, 1e-9)
    lowered = on_model("opt", g.model(), grad="table", **options, **{"pass": "all"}).stdout
    assert lowered.count("scatter_add(") == 1


def test_a_weight_with_long_rows(rng):
    """Its gradient is a product whose left side is copied, transposed, first."""
    x, w = (rng.normal(size=shape).astype(np.float32) / 4 for shape in [(131, 261), (261, 130)])
    g = Graph()
    g.output(g.Sin(g.MatMul(g.input(x), g.weight(w, "w"))))
    expected = {"w.grad": np.float32(x.T @ np.cos(np.float64(x) @ w))}
    assert_close(run(g.model(), g.feeds, grad="w"), expected, atol=1e-4)


def test_the_loss_may_be_any_value_and_what_it_ignores_gets_zeros():
    g = Graph()
    x = g.input(np.float16([1, 2]), "x")
    g.weight(np.float16([3, 4]), "w")
    g.weight(np.float32([5]), "idle")
    g.inputs.append(helper.make_tensor_value_info("w", TensorProto.FLOAT16, [2]))
    g.output(g.Neg(g.Mul(x, "w", results=["product"]), results=["y"]))
    gradients = {"x.grad": np.float16([3, 4]), "w.grad": np.float16([1, 2])}
    outputs = run(g.model(), g.feeds, grad="*", loss="product")
    assert_close(outputs, gradients | {"idle.grad": np.float32([0])})
    negated = {name: -value for name, value in gradients.items()}
    assert_close(run(g.model(), g.feeds, grad="x,w", output="product"), negated)


def test_stages_run_one_forward_then_one_backward():
    g = Graph()
    h = g.input(np.zeros((6, 64), np.float32))
    for _ in range(3):
        h = g.Softmax(g.MatMul(h, np.zeros((64, 64), np.float32)))
    g.output(h)
    options = {"grad": "w*", "n": 3, "microbatches": 6, "split": "pipeline", "pass": "schedule"}
    lines = on_model("opt", g.model(), **options).stdout.splitlines()

    def turns(stage):
        """A product with a weight's gradient for its result is a backward one."""
        products = [x for x in lines if "matmul(" in x.lower() and f"on @stage{stage}" in x]
        return "".join(
            "B" if "f32[64,64]" in x else "F" * ("%w" in x[x.index("(") :]) for x in products
        )

    assert [turns(stage) for stage in range(3)] == ["FFFBFBFBFBBB", "FFBFBFBFBFBB", "FBFBFBFBFBFB"]


OPEN_LOOP = """
func @main(%x: f32[], %count: i64[2]) {
  %limit = Constant() {value = f32[] [100.0]}
  %go = Less(%x, %limit)
  %y = while (%go) (%v = %x) {
    %next = Add(%v, %v)
    %again = Less(%next, %limit)
    yield %again, %next
  }
  %square = Mul(%x, %x)
  return %y, %square, %count
}
"""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grad": "x"}, ":5:3: while: a loop without a constant count"),
        ({"grad": "limits"}, 'matches no floating-point input or weight; did you mean "limit"?'),
        ({"grad": "count"}, '"count" is i64[2], but only floating-point values have gradients'),
        ({"grad": "x", "loss": "go"}, 'the loss "go" is bool[]'),
        ({"grad": "x", "loss": "squire"}, 'did you mean "square"?'),
        ({"loss": "y", "status": 2}, "--loss needs --grad"),
    ],
)
def test_refusals(options, message):
    assert message in refusal(OPEN_LOOP, random_inputs=True, **options)


def test_only_ops_on_the_path_need_a_rule():
    feeds = {"x": np.float32(3), "count": np.zeros(2, np.int64)}
    assert run(OPEN_LOOP, feeds, grad="x", loss="square")["x.grad"] == 6
    g = Graph()
    g.output(g.Det(g.input(np.eye(2, dtype=np.float32), "x"), name="volume"))
    assert 'node "volume" (Det): Det has no gradient' in refusal(g.model(), g.feeds, grad="x")
