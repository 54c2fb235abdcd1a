"""Any layout on any mesh goes to any other, with no more bytes than that takes."""

import itertools
import re

import numpy as np
import pytest

from harness import SYNC_SENDS, assert_close, on_model, run, sanitize_only
from meshes import Layout, Mesh, Reshardings, bytes_by_key, program, transfers

ONE, OTHER = Mesh("one", (), (0,)), Mesh("other", (), (1,))
A, B = Mesh("a", (2,), (0, 1)), Mesh("b", (3,), (2, 3, 4))
GRID = Mesh("grid", (2, 2), (1, 2, 3, 4))
X, Y = (0, 1, 1), (1, 1, 1)


def assert_payloads(cases):
    listed = bytes_by_key(cases.text())
    assert {key: listed.get(key, 0) for key in cases.payloads} == cases.payloads


@pytest.mark.parametrize("ranks", sanitize_only([3, 6], [2, 3, 5, 6, 8]))
def test_random_layouts(ranks):
    cases = Reshardings().add_random(np.random.default_rng(ranks), ranks, 100)
    assert_payloads(cases)
    for env in (None, SYNC_SENDS):
        cases.check(run(cases.text(), cases.feeds, n=ranks, env=env))


def test_random_layouts_past_the_eager_limit(rng):
    cases = Reshardings().add_random(rng, 4, 30, sizes=(3, 96, 257, 360))
    cases.check(run(cases.text(), cases.feeds, n=4, threads=2))


def test_between_a_host_a_grid_and_a_line(rng):
    places = [Layout(ONE, (None, None)), Layout(OTHER, (None, None)), Layout(A, (X, None))]
    places += [Layout(GRID, axes) for axes in [(None, None), (X, None), (X, Y), (Y, X)]]
    cases = Reshardings()
    for source, target in itertools.product(places, places):
        for dtype in (np.int32, np.float64):
            cases.add(rng.integers(1000, size=(8, 8)).astype(dtype), source, target)
    assert_payloads(cases)
    cases.check(run(cases.text(), cases.feeds, env=SYNC_SENDS))


def test_uneven_and_empty_tiles():
    four = Mesh("four", (4,), (0, 1, 2, 3))
    cases = Reshardings()
    table = np.arange(15, dtype=np.float32).reshape(3, 5)
    cases.add(table, Layout(A, (X, None)), Layout(B, (None, X)))
    cases.add(np.arange(1, 6, dtype=np.float32), Layout(four, (X,)), Layout(four, (None,)))
    cases.add(table[:1], Layout(four, (X, None)), Layout(B, (X, None)))
    cases.add(table[:0], Layout(A, (None, X)), Layout(B, (X, None)))
    cases.add(np.array(7, np.int8), Layout(A, ()), Layout(B, ()))
    assert list(cases.payloads.values()) == [60, 60, 20, 0, 3]
    assert_payloads(cases)
    cases.check(run(cases.text(), cases.feeds))


def test_bf16_crosses_as_two_bytes():
    feeds = {"x": np.arange(-7, 8, dtype=np.float32).reshape(3, 5)}
    body = """
        cluster @a {
          %half = Cast(%x) {to = bf16} : <x, _>
          send(%half) {key = "half"}
        }
        %y = cluster @b {
          %half = recv() {key = "half"} : bf16[3,5] <_, x>
          %full = Cast(%half) {to = f32}
          yield %full
        }"""
    text = program([A, B], feeds, body, ["y"])
    assert bytes_by_key(text)["half"] == 30
    assert_close(run(text, feeds), {"y": feeds["x"]}, rtol=0, atol=0)


def test_views_are_sent(rng):
    x = rng.standard_normal((6, 10), np.float32)
    views = {
        "Transpose(%h)": x.T,
        "Slice(%h, %nine, %zero, %one, %back)": x[:, 9:0:-2],
        "Slice(%h, %one, %nine, %zero)": x[1:],
        "Expand(%h, %wide)": np.broadcast_to(x, (3, 6, 10)),
        "Reshape(%h, %regrouped)": x.reshape(4, 15),
    }
    lists = {"zero": [0], "one": [1], "nine": [9], "back": [-2]}
    lists |= {"wide": [3, 6, 10], "regrouped": [4, 15]}
    body = [f"%{k} = Constant() {{value = i64[{len(v)}] {v}}}" for k, v in lists.items()]
    for i, (view, wanted) in enumerate(views.items()):
        body.append(f"""
            cluster @a {{
              %h = Neg(%x) : <x, _>
              %view = {view}
              send(%view) {{key = "k{i}"}}
            }}
            %y{i} = cluster @b {{
              %r = recv() {{key = "k{i}"}} : <{"_, " * (wanted.ndim - 1)}x>
              yield %r
            }}""")
    expected = {f"y{i}": -wanted for i, wanted in enumerate(views.values())}
    outputs = run(program([A, B], {"x": x}, body, expected), {"x": x}, env=SYNC_SENDS)
    assert_close(outputs, expected, rtol=0, atol=0)


@pytest.mark.parametrize("env", [None, SYNC_SENDS])
def test_both_send_before_they_receive(rng, env):
    feeds, body, expected = {}, [], {}
    for size in (1, 1 << 20):
        for own, peer in [("one", "other"), ("other", "one")]:
            feeds[f"{own}{size}"] = rng.standard_normal(size, np.float32)
            expected[f"at_{peer}{size}"] = -feeds[f"{own}{size}"]
            body.append(f"""
                %at_{own}{size} = cluster @{own} {{
                  %mine = Neg(%{own}{size})
                  send(%mine) {{key = "to {peer} {size}"}}
                  %theirs = recv() {{key = "to {own} {size}"}} : f32[{size}]
                  yield %theirs
                }}""")
    assert_close(run(program([ONE, OTHER], feeds, body, expected), feeds, env=env), expected, 0, 0)


def between_meshes(text):
    """The payloads that cross, apart from handing out inputs and collecting outputs."""
    listed = transfers(text)
    return sorted(t["bytes"] for t in listed if t["kind"] not in ("input", "output") and t["bytes"])


def test_one_value_goes_once_to_each_mesh_that_uses_it():
    feeds = {"x": np.arange(4, dtype=np.float32)}
    body = """
        %h = cluster @one { %t = Exp(%x) yield %t }
        %home = cluster @one { %t = Add(%h, %h) yield %t }
        %near = cluster @other { %t = Add(%h, %h) %u = Mul(%t, %h) yield %u }
        %again = cluster @other { %t = Neg(%h) yield %t }
        %far = cluster @b { %t = Sqrt(%h) : <x> yield %t }"""
    h = np.exp(feeds["x"])
    expected = {"home": h + h, "near": 2 * h * h, "again": -h, "far": np.sqrt(h)}
    text = program([ONE, OTHER, B], feeds, body, expected)
    assert between_meshes(text) == [16, 16]
    assert_close(run(text, feeds), expected)


def test_constants_are_made_where_they_are_used():
    feeds = {"x": np.arange(4, dtype=np.float32)}
    body = """
        %k = cluster @a { %t = Constant() {value = f32[4] [1, 2, 3, 4]} yield %t }
        cluster @a { send(%k) {key = "k"} }
        %y = cluster @b {
          %sent = recv() {key = "k"} : f32[4] <x>
          %t = Add(%x, %k)
          %u = Mul(%t, %sent)
          yield %u
        }"""
    text = program([A, B], feeds, body, ["y"])
    assert between_meshes(text) == []
    assert_close(run(text, feeds), {"y": np.float32([1, 6, 15, 28])})


def test_reductions_over_unequal_tiles():
    feeds = {
        "table": np.arange(12, dtype=np.float32).reshape(3, 4),
        "row": np.arange(4, dtype=np.float32).reshape(1, 4),
        "v": np.float32([1, 2, 3, 4]),
        "pair": np.float32([[1, 2]]),
    }
    body = """
        %of_table, %of_row, %sum, %biased = cluster @a {
          %rows = Identity(%table) : <x, _>
          %lone = Identity(%row) : <x, _>
          %halves = Identity(%v) : <x>
          %inner = Identity(%pair) : <_, x>
          %w = Constant() {value = f32[2,1] [3, 4]} : <x, _>
          %bias = Constant() {value = f32[1] [100]}
          %m = ReduceMean(%rows) {keepdims = 0}
          %n = ReduceMean(%lone) {keepdims = 0}
          %s = ReduceSum(%halves) {keepdims = 0}
          %g = Gemm(%inner, %w, %bias)
          yield %m, %n, %s, %g
        }
        %root = cluster @b { %t = Sqrt(%sum) yield %t }"""
    expected = {"of_table": 5.5, "of_row": 1.5, "root": 10**0.5, "biased": [[111]]}
    outputs = run(program([A, B], feeds, body, expected), feeds)
    assert_close(outputs, {name: np.float32(value) for name, value in expected.items()})


def test_a_sum_has_the_same_bits_every_time():
    feeds = {"x": np.float32([1e8, 1, -1e8, 1])}
    sums = [f"s{i}" for i in range(20)]
    body = ["%tiles = transfer(%x) : <@four: x>"]
    body += [f"%{s} = cluster @four {{ %t = ReduceSum(%tiles) yield %t }}" for s in sums]
    text = program([Mesh("four", (4,), (0, 1, 2, 3))], feeds, body, sums)
    runs = [run(text, feeds, env=env) for env in (None, SYNC_SENDS)]
    assert len({outputs[s].tobytes() for outputs in runs for s in sums}) == 1


def test_an_assignment_moves_devices_and_may_leave_ranks_idle(rng):
    cases = Reshardings().add_random(rng, 4, 30)
    text = "assignment [4, 2, 5, 1]\n" + cases.text()
    assert_payloads(cases)
    cases.check(run(text, cases.feeds, env=SYNC_SENDS))


def relay(hops):
    """Lines that pass %v0 back and forth, adding to it at each end, to give %v{hops}."""
    lines = []
    for i in range(hops):
        mesh = "one" if i % 2 else "other"
        lines.append(f"%v{i + 1} = cluster @{mesh} {{ %t = Add(%v{i}, %step) yield %t }}")
    return lines


@pytest.mark.full
def test_more_transfers_than_tags():
    feeds = {"v0": np.int64(5), "step": np.int64(3)}
    text = program([ONE, OTHER], feeds, relay(40_000), ["v40000"])
    tags = re.findall(r"tag = (\d+)", on_model("opt", text, None, "--pass=outline").stdout)
    assert len(tags) >= 80_000 and max(map(int, tags)) <= 32767
    assert run(text, feeds)["v40000"] == 120_005


def test_one_transfer_more_often_than_there_are_tags():
    feeds = {"x": np.int64(0), "step": np.int64(1), "end": np.int64(80_000), "go": np.True_}
    body = [
        "%y = while (%go) (%v0 = %x) {",
        *relay(2),
        "%again = Less(%v2, %end) yield %again, %v2 }",
    ]
    assert run(program([ONE, OTHER], feeds, body, ["y"]), feeds)["y"] == 80_000


@pytest.mark.full
def test_a_message_past_two_gibibytes():
    feeds = {"first": np.uint8([9]), "fill": np.uint8([7]), "last": np.uint8([11])}
    body = f"""
        cluster @one {{
          %length = Constant() {{value = i64[1] [{2**31 - 1}]}}
          %middle = Expand(%fill, %length)
          %all = Concat(%first, %middle, %last) {{axis = 0}}
          send(%all) {{key = "all"}}
        }}
        %marks, %least = cluster @other {{
          %all = recv() {{key = "all"}} : u8[{2**31 + 1}]
          %places = Constant() {{value = i64[4] [0, 1, {2**31 - 1}, {2**31}]}}
          %picked = Gather(%all, %places)
          %smallest = ReduceMin(%all)
          yield %picked, %smallest
        }}"""
    expected = {"marks": np.uint8([9, 7, 7, 11]), "least": np.uint8([7])}
    text = program([ONE, OTHER], feeds, body, expected)
    assert bytes_by_key(text)["all"] == 2**31 + 1
    assert_close(run(text, feeds), expected)


def test_a_constant_that_is_gathered_for_two_messages():
    """Both transfers cut the same short runs from it, at load."""
    text = """
    mesh @a [x=2] devices [0, 1]
    mesh @b [x=2] devices [0, 1]
    func @main(%x: f32[4,4]) {
      cluster @a {
        %rows = Constant() {value = f32[4,4] [7.0]} : <x, _>
        %tiles = Neg(%rows) : <x, _>
        send(%tiles) {key = "one"}
        send(%tiles) {key = "two"}
      }
      %y = cluster @b {
        %one = recv() {key = "one"} : f32[4,4] <_, x>
        %two = recv() {key = "two"} : f32[4,4] <_, x>
        %sum = Sum(%x, %one, %two)
        yield %sum
      }
      return %y
    }"""
    outputs = run(text, {"x": np.zeros((4, 4), np.float32)})
    np.testing.assert_array_equal(outputs["y"], np.full((4, 4), -14))
