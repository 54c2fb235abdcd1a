"""Forks give what a serial run gives, on any number of threads, and the trace shows them."""

import json

import numpy as np
import pytest

from harness import (
    SYNC_SENDS,
    Graph,
    assert_matches_reference,
    on_model,
    reference,
    refusal,
    run,
    sanitize_only,
)
from hosts import run_on_hosts
from models import mlp, normal

SHAPE = (96, 512)  # More than one block, so that threads also share an op.
TYPE = "f32[96,512]"


class ForkNest:
    """A seeded program of nested forks, loops and messages, and its result by NumPy."""

    def __init__(self, seed, meshes):
        self.rng = np.random.default_rng(seed)
        self.meshes, self.count, self.lines = meshes, 0, []
        self.x = normal(self.rng, *SHAPE)
        result, function = self.block(["%x"], depth=0)
        self.expected = function({"%x": self.x})
        heads = [f"mesh @m{i} [x={len(m)}] devices {m}" for i, m in enumerate(meshes)]
        self.text = "\n".join(
            [
                *heads,
                f"func @main(%x: {TYPE}) {{",
                "%zero = Constant() {value = i64[] [0]}",
                "%one = Constant() {value = i64[] [1]}",
                "%trips = Constant() {value = i64[] [3]}",
                "%true = Constant() {value = bool[] [true]}",
                "%y = cluster @m0 {",
                *self.lines,
                f"yield {result}",
                "}",
                "return %y",
                "}",
            ]
        )

    def name(self):
        self.count += 1
        return f"%v{self.count}"

    def block(self, visible, depth):
        """Emits ops, and returns the last value's name and a function of the visible values."""
        visible, steps = list(visible), []
        for _ in range(self.rng.integers(1, 4)):
            makers = [self.op] + [self.parallel, self.parallel, self.loop, self.detour] * (
                depth < 3
            )
            maker = self.parallel if depth == 0 else makers[self.rng.integers(len(makers))]
            steps.append(maker(visible, depth + 1))
            visible.append(steps[-1][0])

        def evaluate(values):
            values = dict(values)
            for name, function in steps:
                values[name] = function(values)
            return values[visible[-1]]

        return visible[-1], evaluate

    def op(self, visible, _depth):
        a, b, total, out = visible[-1], self.rng.choice(visible), self.name(), self.name()
        # Softmax keeps the op from being fused with its neighbours.
        self.lines += [f"{total} = Softmax({a})", f"{out} = Sub({total}, {b})"]
        return out, lambda v: np.exp(v[a]) / np.exp(v[a]).sum(1, keepdims=True) - v[b]

    def parallel(self, visible, depth):
        outs, inner, functions = [self.name() for _ in range(self.rng.integers(2, 4))], [], []
        self.lines.append(f"{', '.join(outs)} = parallel {{")
        for _ in outs:
            inner.append(self.name())
            self.lines.append(f"{inner[-1]} = fork {{")
            result, function = self.block(visible, depth)
            self.lines += [f"yield {result}", "}"]
            functions.append(function)
        out = self.name()
        self.lines += [f"yield {', '.join(inner)}", "}", f"{out} = Mean({', '.join(outs)})"]
        return out, lambda v: sum(f(v) for f in functions) / np.float32(len(functions))

    def loop(self, visible, depth):
        first, (n, out, i, j, again, carried) = visible[-1], (self.name() for _ in range(6))
        self.lines.append(f"{n}, {out} = while (%true) ({i} = %zero, {carried} = {first}) {{")
        result, function = self.block([*visible, carried], depth)
        kept = self.name()
        self.lines += [
            f"{kept} = Tanh({result})",
            f"{j} = Add({i}, %one)",
            f"{again} = Less({j}, %trips)",
        ]
        self.lines += [f"yield {again}, {j}, {kept}", "}"]

        def evaluate(values):
            value = values[first]
            for _ in range(3):
                value = np.tanh(function({**values, carried: value}))
            return value

        return out, evaluate

    def detour(self, visible, _depth):
        """To another mesh and back, by explicit messages."""
        source, (there, made, out) = visible[-1], (self.name() for _ in range(3))
        self.lines += [
            f'{out} = recv() {{key = "{out}"}}',
            f'send({source}) {{key = "{there}"}}',
            f"cluster @m{self.rng.integers(len(self.meshes))} {{",
            f'{there} = recv() {{key = "{there}"}} : {TYPE} <x, _>',
            f"{made} = Tanh({there})",
            f'send({made}) {{key = "{out}"}}',
            "}",
        ]
        return out, lambda v: np.tanh(v[source])


@pytest.mark.parametrize("seed", sanitize_only([0, 1, 2, 11], range(12)))
def test_random_fork_nest_equals_its_serial_run(seed):
    nest = ForkNest(seed, [[[0]], [[0], [1]], [[0, 1], [2, 1]]][seed % 3])
    serial = run(nest.text, {"x": nest.x}, threads=1, env=SYNC_SENDS)["y"]
    np.testing.assert_allclose(serial, nest.expected, rtol=1e-4, atol=1e-5)
    threaded = run(nest.text, {"x": nest.x}, threads=2 + seed % 4, env=SYNC_SENDS)["y"]
    np.testing.assert_array_equal(threaded, serial)


CROSSED = """
mesh @a [] devices [0]
mesh @b [] devices [1]
func @main(%x: f32[300000]) {
  %y = cluster @a {
    %p = parallel {
      %late = fork {
        %back = recv() {key = "back"}
        %t = Neg(%back)
        yield %t
      }
      fork {
        %h = Relu(%x)
        send(%h) {key = "out"}
      }
      yield %late
    }
    yield %p
  }
  cluster @b {
    %got = recv() {key = "out"}
    %twice = Add(%got, %got)
    send(%twice) {key = "back"}
  }
  return %y
}
"""


@pytest.mark.parametrize("threads", [1, 3])
def test_a_fork_may_wait_for_what_its_sibling_sends(rng, threads):
    x = normal(rng, 300000)
    y = run(CROSSED, {"x": x}, threads=threads, env=SYNC_SENDS)["y"]
    np.testing.assert_array_equal(y, -2 * np.maximum(x, 0))


@pytest.mark.parametrize("threads", [1, 3])
def test_thousands_of_forks_that_wait_for_each_other(threads):
    """Fork i gets its operand from fork i // 2."""
    count, x = 3000, np.float32([[1, 2]])
    names = ", ".join(f"%v{i}" for i in range(count))
    lines = ["mesh @m [] devices [0]", "func @main(%x: f32[1,2]) {", "%y = cluster @m {"]
    lines.append(f"{names} = parallel {{")
    for i in range(count):
        lines.append(f"%v{i} = fork {{")
        lines.append(f'%r = recv() {{key = "{i}"}} %t = Add(%r, %x)' if i else "%t = Neg(%x)")
        lines += [f'send(%t) {{key = "{to}"}}' for to in (2 * i, 2 * i + 1) if 0 < to < count]
        lines.append("yield %t }")
    lines += [f"yield {names}", "}", f"%all = Concat({names}) {{axis = 0}}", "yield %all", "}"]
    y = run("\n".join([*lines, "return %y", "}"]), {"x": x}, threads=threads)["y"]
    assert y.tolist() == [(x[0] * (i.bit_length() - 1)).tolist() for i in range(count)]


def test_a_failure_in_one_fork_ends_the_run():
    program = """
    func @main(%x: f32[4], %i: i64[2]) {
      %p, %q = parallel {
        %u = fork {
          %g = Gather(%x, %i)
          yield %g
        }
        %v = fork {
          %t = Tanh(%x)
          yield %t
        }
        yield %u, %v
      }
      return %p, %q
    }"""
    feeds = {"x": np.zeros(4, np.float32), "i": np.int64([0, 9])}
    assert ".meshir:5:" in refusal(program, feeds, threads=3, status=3)


def branches(rng, n_branches=3, length=30):
    g = Graph()
    trunk = g.Tanh(g.input(normal(rng, 8, 64)))
    ends = []
    for branch in range(n_branches):
        x = trunk
        for step in range(length):
            x = g.Tanh(
                g.MatMul(x, normal(rng, 64, 64) / np.float32(8), name=f"branch{branch}.{step}")
            )
        ends.append(x)
    g.output(g.Sum(*ends))
    return g


def test_branches_of_an_ordinary_model_are_forked(rng):
    g = branches(rng)
    for fork, forked in [("auto", True), ("off", False)]:
        lowered = on_model("opt", g.model(), None, "--pass=all", threads=2, fork=fork).stdout
        assert (" fork " in lowered) == forked
        assert_matches_reference(g.model(), g.feeds, threads=2, fork=fork)


def test_trace_has_named_ops_and_an_arrow_for_each_message(rng, tmp_path):
    g = mlp(rng, rows=64)
    g.nodes[0].name = 'a "quoted"\nnämé'
    path = tmp_path / "trace.json"
    outputs = run(g.model(), g.feeds, n=2, split="pipeline", microbatches=4, threads=2, trace=path)
    np.testing.assert_allclose(outputs["y"], reference(g.model(), g.feeds)["y"], atol=1e-4)
    events = json.loads(path.read_text())["traceEvents"]
    ops = [e for e in events if e.get("cat") == "op"]
    assert {e["pid"] for e in ops} == {0, 1}
    assert {'a "quoted"\nnämé', "layer3.down.matmul"} <= {e["name"] for e in ops}
    tracks = {(e["pid"], e["tid"]) for e in events if e["name"] == "thread_name"}
    assert {(e["pid"], e["tid"]) for e in ops} <= tracks
    starts, ends = ({e["id"]: e for e in events if e["ph"] == phase} for phase in "sf")
    assert len(starts) == 8  # Each micro-batch goes there and back.
    assert starts.keys() == ends.keys()
    assert all(starts[key]["pid"] == 1 - ends[key]["pid"] for key in starts)


def test_bench_accounts_for_each_ranks_time(rng):
    g = mlp(rng, rows=256)
    report = on_model("bench", g.model(), g.feeds, n=2, split="pipeline", iterations=2, json=True)
    ranks = json.loads(report.stdout)["ranks"]
    assert [rank["rank"] for rank in ranks] == [0, 1]
    for rank in ranks:
        assert min(rank["compute_ms"], rank["transfer_ms"], rank["waiting_ms"]) > 0


@pytest.mark.full
def test_a_transfer_moves_on_while_its_sender_computes(tmp_path):
    """64 MiB over TCP, and then a long computation: the receive ends well before that does."""
    products = "\n".join(f"%p{i + 1} = MatMul(%p{i}, %p0)" for i in range(24))
    program = f"""
    mesh @a [] devices [0]
    mesh @b [] devices [1]
    func @main(%payload: u8[67108864], %p0: f32[1024,1024]) {{
      %ours = cluster @a {{
        send(%payload) {{key = "payload"}}
        {products}
        yield %p24
      }}
      %theirs = cluster @b {{
        %got = recv() {{key = "payload"}}
        %last = Constant() {{value = i64[] [-1]}}
        %mark = Gather(%got, %last)
        yield %mark
      }}
      return %ours, %theirs
    }}"""
    feeds = {"payload": np.full(64 << 20, 7, np.uint8), "p0": np.eye(1024, dtype=np.float32)}
    result = run_on_hosts(2, program, feeds, threads=1, trace=tmp_path / "trace.json")
    assert result.outputs["theirs"] == 7
    assert result.received[1] > 64 << 20
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    arrived = next(e["ts"] for e in events if e["ph"] == "f" and e["name"] == "payload")
    assert any(e.get("cat") == "op" and e["pid"] == 0 and e["ts"] > arrived for e in events)
