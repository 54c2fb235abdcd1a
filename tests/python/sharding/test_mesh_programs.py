"""Hand-written programs: the examples, control flow across meshes, forks, and what is refused."""

import re

import numpy as np
import pytest

from harness import (
    MESHC,
    ROOT,
    SYNC_SENDS,
    assert_close,
    error_of,
    finish,
    live_processes,
    meshc,
    on_model,
    refusal,
    run,
    sanitize_only,
    save_feeds,
    save_model,
    start,
)
from meshes import Mesh, bytes_by_key, program
from random_programs import RandomProgram

EXAMPLES = ROOT / "examples"
MESHES = [Mesh("a", (2,), (0, 1)), Mesh("b", (2,), (2, 3)), Mesh("c", (), (1,))]

TOUR = """
// Rows on two devices become columns on three.
mesh @a [x=2] devices [0, 1]
mesh @b [y=3] devices [2, 3, 4]

func @main(%x: f32[3,5], %flag: bool[]) {
  cluster @a {
    %h = Relu(%x) : f32[3,5] <x, _>
    send(%h) {key = "h"}
  }
  %y = cluster @b {
    %r = recv() {key = "h"} : f32[3,5] <_, y>
    %two = Constant() {value = f32[] [2.0]}
    %p, %q = parallel {
      %u = fork {
        %t = Mul(%r, %two)
        yield %t
      }
      %v = fork {
        %s = call @square(%r)
        yield %s
      }
      yield %u, %v
    }
    %z = if (%flag) {
      yield %p
    } else {
      yield %q
    }
    yield %z
  }
  return %y
}

func @square(%v: f32[3,5]) {
  %w = Mul(%v, %v)
  return %w
}
"""


def test_a_tour_of_the_language(rng, tmp_path):
    x = rng.standard_normal((3, 5), np.float32)
    h = np.maximum(x, 0)
    assert bytes_by_key(TOUR)["h"] == 60
    assert_close(run(TOUR, {"x": x, "flag": True}), {"y": 2 * h})
    inner = run(TOUR, {"x": x, "flag": True}, output=["h", "s"])
    assert_close(inner, {"h": h, "s": h * h})
    on_model("compile", TOUR, o=tmp_path / "tour.plan")
    assert_close(run(tmp_path / "tour.plan", {"x": x, "flag": False}, mpirun=5), {"y": h * h})


def test_the_guide_opens_with_the_reshard_example(rng):
    guide = (ROOT / "docs" / "language.md").read_text().split("```")[1]
    example = (EXAMPLES / "reshard.meshir").read_text()
    assert guide[guide.index("mesh @a") :] in example
    x = rng.standard_normal((3, 5), np.float32)
    assert_close(run(example, {"x": x}), {"y": np.maximum(x, 0) ** 2})


@pytest.mark.parametrize(("steps", "env"), [(None, None), (0, None), (3, SYNC_SENDS)])
def test_two_meshes_swap_halos_by_send_and_recv(rng, steps, env):
    u = rng.random((16, 32), np.float32)
    feeds = {"plate": u} if steps is None else {"plate": u, "steps": np.int64(steps)}
    for _ in range(20 if steps is None else steps):
        p = np.pad(u, 1)
        u = (u + p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]) / 5
    assert_close(
        run(ROOT / "tests/python/sharding/programs/two-mesh-heat.meshir", feeds, env=env),
        {"heat": u},
    )


def test_the_power_iteration_example(rng):
    a = rng.random((7, 11), np.float32)
    feeds = {"a": a, "start": np.ones((11, 1), np.float32)}
    outputs = run(EXAMPLES / "power_iteration.meshir", feeds, env=SYNC_SENDS)
    _, sigmas, vectors = np.linalg.svd(a)
    assert_close(outputs, {"sigma": sigmas[0], "vector": np.abs(vectors[:1].T)})
    assert 2 < outputs["steps"] < 30


@pytest.mark.parametrize("seed", sanitize_only([0, 4, 7, 14, 21, 23], range(24)))
def test_random_programs(seed):
    ranks = [1, 2, 3, 4, 5, 8][seed % 6]
    case = RandomProgram(seed, ranks, length=25)
    options = {"env": SYNC_SENDS if seed // 6 % 2 else None, "threads": 1 + seed // 12}
    assert_close(run(case.text, case.feeds, n=ranks, **options), case.expected)


def test_every_stage_of_a_random_program_reads_back(tmp_path):
    case = RandomProgram(100, 4, length=10)
    printed = on_model("opt", case.text, None, "--pass=outline", "--print-after-all")
    stages = re.split(r"(?m)^(?=opset )", printed.stderr + printed.stdout)[1:]
    assert len(stages) > 15
    for stage in stages:
        text = re.sub(r"(?m)^//.*\n", "", stage).strip()
        assert meshc("opt", save_model(text, tmp_path)).stdout.strip() == text


@pytest.mark.parametrize(("outer", "inner"), [(True, True), (True, False), (False, True)])
def test_nested_branches_on_other_meshes(outer, inner):
    feeds = {"x": np.float32([1, 2, 3]), "outer": outer, "inner": inner}
    body = """
        %y = cluster @c {
          %r = if (%outer) {
            %flipped = cluster @a { %t = Not(%inner) yield %t }
            %s = if (%flipped) {
              %u = cluster @a { %t = Neg(%x) : <x> yield %t }
              yield %u
            } else {
              %u = cluster @b { %t = Add(%x, %x) : <x> yield %t }
              yield %u
            }
            yield %s
          } else {
            %u = cluster @b { %t = Mul(%x, %x) yield %t }
            yield %u
          }
          yield %r
        }"""
    x = feeds["x"]
    expected = {"y": (2 * x if inner else -x) if outer else x * x}
    assert_close(run(program(MESHES, feeds, body, ["y"]), feeds, env=SYNC_SENDS), expected)


@pytest.mark.parametrize("flag", [True, False])
def test_ends_in_two_ifs_on_one_condition(flag):
    feeds = {"x": np.float32([1, 2, 3]), "flag": flag}
    body = """
        cluster @a {
          if (%flag) {
            %t = Neg(%x) : <x>
            send(%t) {key = "k"}
          }
        }
        %y = cluster @b {
          %r = if (%flag) {
            %t = recv() {key = "k"} : f32[3] <x>
            yield %t
          } else {
            yield %x
          }
          yield %r
        }"""
    outputs = run(program(MESHES, feeds, body, ["y"]), feeds, env=SYNC_SENDS)
    assert_close(outputs, {"y": -feeds["x"] if flag else feeds["x"]})


@pytest.mark.parametrize(("p", "q"), [(True, False), (True, True), (False, False)])
def test_ifs_with_messages_make_no_false_cycle(p, q):
    """The outer `if`s answer each other; of the inner ones, the second needs the first's result."""
    feeds = {"x": np.float32([1, 2, 3]), "p": p, "q": q}
    body = """
        %y = cluster @a {
          %r = if (%p) {
            %h = if (%q) { yield %x } else {
              %t = Neg(%x) : <x>
              send(%t) {key = "inner"}
              %u = Add(%x, %x)
              yield %u
            }
            send(%h) {key = "there"}
            %t = recv() {key = "back"}
            yield %t
          } else { yield %x }
          yield %r
        }
        cluster @b {
          if (%p) {
            %h = recv() {key = "there"}
            %g = Mul(%h, %h)
            %s = if (%q) { yield %g } else {
              %t = recv() {key = "inner"} : <x>
              %u = Add(%t, %g)
              yield %u
            }
            send(%s) {key = "back"}
          }
        }"""
    x = feeds["x"]
    expected = {"y": (x * x if q else 4 * x * x - x) if p else x}
    assert_close(run(program(MESHES, feeds, body, ["y"]), feeds, env=SYNC_SENDS), expected)


def test_clusters_may_each_need_the_other():
    feeds = {"x": np.float32([1, 2, 3])}
    body = """
        %first, %y = cluster @a {
          %late = Add(%second, %early)
          %early = Neg(%x)
          yield %early, %late
        }
        %second = cluster @b { %t = Mul(%first, %first) yield %t }"""
    assert_close(run(program(MESHES, feeds, body, ["y"]), feeds), {"y": np.float32([0, 2, 6])})


def test_weights_come_from_files(rng, tmp_path):
    w, bias = rng.standard_normal((17, 16), np.float32), rng.standard_normal(16, np.float32)
    np.save(tmp_path / "w.npy", w)
    (tmp_path / "bias.bin").write_bytes(b"junk!" + bias.tobytes())
    feeds = {"x": rng.standard_normal((2, 17), np.float32)}
    body = """
        %y = cluster @b {
          %w = Constant() {value = f32[17,16] file "w.npy"} : <x, _>
          %bias = Constant() {value = f32[16] file "bias.bin" offset 5}
          %t = Gemm(%x, %w, %bias)
          yield %t
        }"""
    path = save_model(program(MESHES, feeds, body, ["y"]), tmp_path)
    assert_close(run(path, feeds), {"y": feeds["x"] @ w + bias})


def ends(sent, received, keys=("k", "k")):
    return [
        f'cluster @a {{ send(%{sent}) {{key = "{keys[0]}"}} }}',
        f'%y = cluster @b {{ %r = recv() {{key = "{keys[1]}"}} : {received} yield %r }}',
    ]


SEND, RECV = ends("x", "f32[3]")

# Lines of @main, the first of which is line 5, and what the message must name.
REFUSED = {
    "sizes differ": (ends("x", "f32[4]"), ['"k"', ":5:", ":6:", "f32[3]", "f32[4]"]),
    "types differ": (ends("ints", "f32[2]"), ['"k"', ":5:", ":6:", "i32[2]", "f32[2]"]),
    "no send": ([RECV], ['"k"', ":5:", "no send"]),
    "no recv": ([SEND, "%y = Neg(%x)"], ['"k"', ":5:", "no recv"]),
    "misspelt key": (ends("x", "f32[3]", ("hidden", "hiden")), ['"hidden"', '"hiden"']),
    "two sends": ([SEND, SEND, RECV], ['"k"', ":5:", ":6:", "twice"]),
    "two recvs": ([SEND, RECV, RECV.replace("%y", "%z")], ['"k"', ":6:", ":7:", "twice"]),
    "send in a branch": (["if (%p) {", SEND, "}", RECV], ['"k"', ":6:", ":8:", "equally often"]),
    "send in a loop": (
        ["while (%p) {", SEND, "yield %q }", RECV],
        ['"k"', ":6:", ":8:", "equally often"],
    ),
    "other conditions": (
        ["if (%p) {", SEND, "} if (%q) {", RECV, "} %y = Neg(%x)"],
        ['"k"', ":6:", ":8:", "equally often"],
    ),
    "opposite branches": (
        ["if (%p) {", SEND, "} else {", RECV, "} %y = Neg(%x)"],
        ['"k"', ":6:", ":8:", "equally often"],
    ),
    "cycle of messages": (
        [
            '%y = cluster @a { %r = recv() {key = "k1"} : f32[3]',
            'send(%r) {key = "k2"} yield %r }',
            'cluster @b { %r = recv() {key = "k2"} : f32[3]',
            'send(%r) {key = "k1"} }',
        ],
        ["cycle", "k1", "k2", ":5:", ":6:", ":7:", ":8:"],
    ),
    "cycle of values": (
        [
            "%y = cluster @a { %t = Neg(%z) yield %t }",
            "%z = cluster @b { %t = Abs(%y) yield %t }",
        ],
        ["cycle", "Neg", "Abs", ":5:", ":6:"],
    ),
    "value that needs itself": (["%y = Add(%x, %y)"], ["cycle", ":5:"]),
    "cycle in a loop": (
        ["%y = while (%p) (%v = %x) {", "%s = Add(%v, %t)", "%t = Neg(%s)", "yield %q, %t }"],
        ["cycle", ":6:", ":7:"],
    ),
    "no mesh": (["%y = cluster { yield %x }"], [":5:", "no mesh"]),
    "fork alone": (["%y = fork { yield %x }"], [":5:", "parallel"]),
    "sibling's result": (
        ["%y = parallel { %u = fork { yield %x }", "%v = fork { yield %u }", "yield %v }"],
        [":6:", "%u", "sibling"],
    ),
    "recursion": (["%y = call @main(%x, %ints, %p, %q)"], [":5:", "itself"]),
    "condition of floats": (["%y = if (%x) { yield %x } else { yield %x }"], [":5:", "bool"]),
    "carried type changes": (
        ["%y = while (%p) (%v = %x) { yield %q, %ints }"],
        [":5:", "f32[3]", "i32[2]"],
    ),
    "wrong declared type": (["%y = Neg(%x) : f32[4]"], [":5:", "f32[3]", "f32[4]"]),
    "wrong layout rank": (["%y = Neg(%x) : <@a: x, _>"], [":5:", "2 axes", "f32[3]"]),
    "lowered op": (["%y = device_id()"], [":5:", "device_id"]),
}


@pytest.mark.parametrize(("lines", "named"), REFUSED.values(), ids=REFUSED)
def test_refused(lines, named, tmp_path):
    feeds = {"x": np.float32([1, 2, 3]), "ints": np.int32([1, 2]), "p": True, "q": False}
    text = program(MESHES, feeds, lines, ["y"])
    message = refusal(text, command="compile", o=tmp_path / "refused.plan")
    assert [part for part in named if part not in message] == [], message
    assert not list(tmp_path.iterdir())


def test_too_few_ranks_are_refused():
    message = refusal(TOUR, None, "--random-inputs", n=3)
    assert "5" in message and "3" in message


FAILING = {
    "while others wait": """
        %h = cluster @c { %t = Gather(%x, %index) yield %t }
        %y = cluster @b { %t = Neg(%h) yield %t }""",
    "in a loop that would never end": """
        %y = while (%go) (%v = %x) {
          %h = cluster @c { %t = Gather(%v, %index) yield %t }
          %w = cluster @b { %t = Add(%v, %h) : <x> yield %t }
          yield %go, %w
        }""",
    "in a fork": """
        %y, %z = parallel {
          %u = fork { %t = cluster @b { %r = recv() {key = "k"} yield %r } yield %t }
          %v = fork { cluster @c { %t = Gather(%x, %index) send(%t) {key = "k"} } yield %x }
          yield %u, %v
        }""",
}


@pytest.mark.parametrize("body", FAILING.values(), ids=FAILING)
def test_one_rank_fails_and_the_job_ends(body, tmp_path):
    feeds = {"x": np.float32([1, 2, 3]), "index": np.int64([7]), "go": True}
    path = save_model(program(MESHES, feeds, body, ["y"]), tmp_path)
    words = [MESHC, "run", path, *save_feeds(feeds, tmp_path), "--output-dir", tmp_path / "out"]
    job = start(words, SYNC_SENDS)
    result = finish(job, deadline=60)
    message = error_of(result)
    assert result.returncode == 3 and "Gather" in message and "rank 1" in message, message
    assert not list(tmp_path.glob("out/*")) and not live_processes(job)


def test_ifs_that_need_each_other_may_also_share_a_result():
    program = """func @main(%x: f32[4], %c: bool[]) {
      %u = if (%c) {
        %h = Neg(%x)
        send(%h) {key = "go"}
        %r = recv() {key = "back"}
        yield %r
      } else {
        yield %x
      }
      %v = if (%c) {
        %r = recv() {key = "go"}
        send(%r) {key = "back"}
        %s = Add(%u, %r)
        yield %s
      } else {
        yield %u
      }
      return %v
    }"""
    x = np.float32([1, 2, 3, 4])
    for flag, factor in [(True, -2), (False, 1)]:
        np.testing.assert_array_equal(run(program, {"x": x, "c": np.bool_(flag)})["v"], factor * x)
