"""Per-device programs: collectives from DMA and semaphores, and their mistakes."""

import json
import re

import numpy as np
import pytest

from harness import ROOT, SYNC_SENDS, on_model, refusal, run, sanitize_only
from hosts import run_on_hosts
from models import normal


def example(name, n, assignment=None):
    """An example of four devices, rewritten for n."""
    text = (ROOT / "examples" / "collectives" / f"{name}.meshir").read_text()
    mesh = f"[x={n}] devices {list(range(n))}" + (
        f"\nassignment {assignment}" if assignment else ""
    )
    for old, new in [
        ("[x=4] devices [0, 1, 2, 3]", mesh),
        ("i64[] [4]", f"i64[] [{n}]"),
        ("i64[4]", f"i64[{n}]"),
        ("[4,8,128]", f"[{n},8,128]"),
        ("[4,4,16,128]", f"[{n},{n},16,128]"),
        ("[1,4,16,128]", f"[1,{n},16,128]"),
    ]:
        text = text.replace(old, new)
    return re.sub(r"\[(32|64),128\]", lambda m: f"[{int(m[1]) // 4 * n},128]", text)


def case(name, n, rng):
    """Whole numbers, so that sums are exact in any order."""
    x = rng.integers(-99, 99, (n, n, 16, 128) if name == "reduce_scatter" else (n, 8, 128)).astype(
        np.float32
    )
    if name == "reduce_scatter":
        return x, x.sum(0).reshape(-1, 128)
    expected = {
        "permute": np.roll(x, 1, 0),
        "all_gather": x,
        "all_reduce": np.broadcast_to(x.sum(0), x.shape),
    }[name]
    return x.reshape(-1, 128), expected if name == "all_gather" else expected.reshape(-1, 128)


COLLECTIVES = ["permute", "all_gather", "all_reduce", "reduce_scatter"]


def analysis(program):
    return json.loads(on_model("explain", program, json=True).stdout)


@pytest.mark.parametrize("name", COLLECTIVES)
@pytest.mark.parametrize(
    "n",
    [
        *sanitize_only([1, 2, 3], [1, 2, 3, 8]),
        *(pytest.param(n, marks=pytest.mark.full) for n in (4, 5, 6, 7)),
    ],
)
def test_collective(name, n, rng):
    x, expected = case(name, n, rng)
    program = example(name, n, rng.permutation(n).tolist())
    y = run(program, {"x": x}, threads=1 + n % 2, env=SYNC_SENDS if n % 3 else None)["y"]
    np.testing.assert_array_equal(y, expected)
    assert analysis(program)["manual_regions"][0]["proven"]


@pytest.mark.parametrize("name", ["all_gather", "reduce_scatter"])
def test_collective_across_tcp(name, rng):
    x, expected = case(name, 3, rng)
    result = run_on_hosts(3, example(name, 3), {"x": x})
    np.testing.assert_array_equal(result.outputs["y"], expected)
    assert min(result.sent) > 2 * 8 * 128 * 4


def test_a_ring_of_64_devices_is_proven():
    for name in COLLECTIVES:
        assert analysis(example(name, 64))["manual_regions"][0]["proven"]


def region(body, n=4):
    """%tile is the device's row of %x, %k an input that all see, and %out what it gives back."""
    numbers = "\n".join(f"%c{i} = Constant() {{value = i64[] [{i}]}}" for i in range(5))
    return f"""mesh @m [x={n}] devices {list(range(n))}
    func @main(%x: f32[{n},6], %data: i64[]) {{
      %y = cluster @m {{
        %r = manual(%x, %data) (%tile: f32[1,6] <x, _>, %k: i64[]) {{
          {numbers}
          %n = Constant() {{value = i64[] [{n}]}}
          %me = device_id()
          %next = Add(%me, %c1)
          %right = Mod(%next, %n)
          %previous = Sub(%me, %c1)
          %left = Mod(%previous, %n)
          %out = buffer() : f32[1,6]
          %spare = buffer() : f32[1,6]
          %sent = dma_semaphore()
          %got = dma_semaphore()
          %sem = semaphore()
          {body}
          yield %out
        }} : f32[{n},6] <x, _>
        yield %r
      }}
      return %y
    }}"""


def feeds(n=4, k=0):
    return {"x": np.arange(6 * n, dtype=np.float32).reshape(n, 6), "data": np.int64(k)}


def on(device, body):
    return f"""%is{device} = Equal(%me, %c{device})
    if (%is{device}) {{
      {body}
    }}
    """


def push(target, into="%out", got="%got"):
    return f"dma_start(%tile, {into}, {got}, %sent, {target})\ndma_wait_send(%tile, %sent)\n"


TAKE = "dma_wait_recv(%out, %got)\n"


def test_asymmetric_exchange():
    body = on(0, "store(%tile, %out)\n" + push("%c1")) + on(1, TAKE)
    body += on(2, push("%c3") + TAKE) + on(3, push("%c2") + TAKE)
    np.testing.assert_array_equal(run(region(body), feeds())["y"], feeds()["x"][[0, 0, 3, 2]])


def test_local_dma_strided_parts_and_reading_a_semaphore():
    body = """%from = at(%tile, %c0, %c3) : f32[1,3]
    %to = at(%out, %c0, %c0) : f32[1,3]
    dma_start(%from, %to, %got)
    dma_wait_recv(%to, %got)
    sem_signal(%sem, %me)
    %count = sem_read(%sem)
    sem_wait(%sem, %me)
    %float = Cast(%count) {to = 1}
    for(%c3, %n) (%i: i64[]) {
      %cell = at(%out, %c0, %i)
      store(%float, %cell)
    }"""
    y = run(region(body, 6), feeds(6))["y"]
    np.testing.assert_array_equal(y[:, :3], feeds(6)["x"][:, 3:])
    np.testing.assert_array_equal(y[:, 3:], np.arange(6).repeat(3).reshape(6, 3))


TWO_BY_THREE = """mesh @m [x=2, y=3] devices [5, 1, 3, 0, 2, 4]
func @main(%x: f32[8,12], %trips: i64[]) {
  %zero = Constant() {value = i64[] [0]}
  %one = Constant() {value = i64[] [1]}
  %three = Constant() {value = i64[] [3]}
  %y = for(%zero, %trips, %x) (%i: i64[], %v: f32[8,12]) {
    %moved = manual(%v) (%tile: f32[4,4] <@m: x, y>) {
      %out = buffer() : f32[4,4]
      %sent = dma_semaphore()
      %got = dma_semaphore()
      %column = coordinate() {dim = "y"}
      %next = Add(%column, %one)
      %right = Mod(%next, %three)
      store(%tile, %out)
      %ready = barrier_semaphore()
      %previous = Sub(%column, %one)
      %left = Mod(%previous, %three)
      sem_signal(%ready, _, %left) {dims = ["y"]}
      sem_wait(%ready)
      %edge = at(%tile, %zero, %three) : f32[4,1]
      %halo = at(%out, %zero, %zero) : f32[4,1]
      dma_start(%edge, %halo, %got, %sent, %right) {dims = ["y"]}
      dma_wait_send(%edge, %sent)
      dma_wait_recv(%halo, %got)
      yield %out
    } : f32[8,12] <@m: x, y>
    %turned = Add(%moved, %v)
    yield %turned
  }
  return %y
}"""


def test_strided_columns_along_one_dimension_in_an_outer_loop(rng):
    x = expected = normal(rng, 8, 12)
    for _ in range(20):
        moved = expected.copy()
        moved[:, 0::4] = np.roll(expected[:, 3::4], 1, 1)
        expected = moved + expected
    np.testing.assert_array_equal(run(TWO_BY_THREE, {"x": x, "trips": np.int64(20)})["y"], expected)


def test_a_loop_whose_condition_is_a_carried_value():
    body = """%yes = Less(%c0, %c1)
    %no = Less(%c1, %c0)
    %v = load(%tile)
    %flag, %sum = while (%yes) (%again = %yes, %s = %v) {
      %more = Add(%s, %v)
      yield %again, %no, %more
    }
    store(%sum, %out)"""
    np.testing.assert_array_equal(run(region(body, 2), feeds(2))["y"], 3 * feeds(2)["x"])


def test_more_messages_than_can_be_under_way():
    body = """%many = Constant() {value = i64[] [2000]}
    for(%c0, %many) (%i: i64[]) {
      sem_signal(%sem, %c1, %right)
    }
    sem_wait(%sem, %many)
    store(%tile, %out)"""
    np.testing.assert_array_equal(
        run(region(body, 2), feeds(2), env=SYNC_SENDS)["y"], feeds(2)["x"]
    )


def test_analysis_sees_any_depth():
    def found(body):
        report = analysis(region(body))
        assert report["manual_regions"][0]["line"] == 4
        return report["has_communication"], report["has_custom_barrier"]

    assert found("dma_start(%tile, %out, %got)\n" + TAKE) == (False, False)
    nested = "for(%c0, %c1) (%i: i64[]) {\n" + on(0, push("%c1")) + "}\n" + on(1, TAKE)
    assert found(nested) == (True, False)
    assert found("%b = barrier_semaphore()\nsem_signal(%b, _, %left)\nsem_wait(%b)") == (True, True)


NEIGHBOURS = "sem_signal(%b, %c1, %left)\nsem_signal(%b, %c1, %right)\nsem_wait(%b, %c2)\n"
SECOND_ROUND = NEIGHBOURS.replace("%b", "%sem")


def repeated_exchange(barrier):
    loop = barrier + push("%right") + TAKE + "%v = load(%out)\nstore(%v, %spare)\n"
    return f"%b = barrier_semaphore()\nfor(%c0, %c3) (%i: i64[]) {{\n{loop}}}"


MISTAKES = {
    "no sender": (
        TAKE,
        r"never be met:\n  device 0, at .*:\d+.*waits for 24 on %got, which stays at 0",
    ),
    "too little sent": (
        "%a = at(%tile, %c0, %c0) : f32[2]\n%b = at(%out, %c0, %c0) : f32[2]\n"
        "dma_start(%a, %b, %got, %sent, %right)\ndma_wait_send(%a, %sent)\n" + TAKE,
        "waits for 24 on %got, which stays at 8",
    ),
    "too much sent": (
        push("%right") + push("%right", "%spare") + TAKE,
        r"device \d's %got is left at 24",
    ),
    "a start never waited for": (
        "dma_start(%tile, %out, %got, %sent, %right)\n" + TAKE,
        "%sent is left at 24",
    ),
    "a barrier not waited back": (
        "%b = barrier_semaphore()\nsem_signal(%b, _, %left)",
        "%b is left at 1",
    ),
    "two writers": (
        on(1, push("%c2")) + on(3, push("%c2")) + on(2, TAKE + TAKE),
        r"race on device 2's %out: this write by device \d, and the write by device \d at .*:\d+",
    ),
    "a read during a write": (
        push("%right") + "%v = load(%out)\n" + TAKE,
        r"race on device \d's %out",
    ),
    "a source reused too soon": (
        "store(%tile, %spare)\ndma_start(%spare, %out, %got, %sent, %right)\nstore(%tile, %spare)\n"
        "dma_wait_send(%spare, %sent)\n" + TAKE,
        r"race on device \d's %spare",
    ),
    "one semaphore for two DMAs": (
        push("%right") + push("%right", "%spare") + TAKE + "%v = load(%out)\n" + TAKE,
        r"race on device \d's %out",
    ),
    "one barrier semaphore for two patterns": (
        "store(%tile, %out)\n"
        + on(0, "sem_wait(%sem)\n" + push("%c1") + "sem_wait(%sem)")
        + on(1, "sem_signal(%sem, _, %c0)\n" + TAKE)
        + on(2, "sem_signal(%sem, _, %c0)"),
        "race on device 1's %out",
    ),
    "a single neighbour barrier, used again": (
        "%b = barrier_semaphore()\n"
        + NEIGHBOURS
        + "store(%tile, %out)\n"
        + NEIGHBOURS
        + push("%right")
        + TAKE
        + NEIGHBOURS,
        r"race on device \d's %out",
    ),
    "a target outside the mesh": (
        push("%next") + TAKE,
        "on device 3: its target, device 4, is not in the mesh @m",
    ),
    "an index out of range": (
        "%cell = at(%out, %me)\n%v = load(%cell)",
        "on device 1: the index 1 on axis 0 is not from 0 to 0",
    ),
    "a buffer as a value": (
        "%v = Relu(%out)",
        "%out is a reference, not a value; read it with load",
    ),
    "a value from outside": ("%v = Relu(%x)", "uses %x from outside its manual region"),
    "a use above its definition": (
        "store(%v, %out)\n%v = load(%spare)",
        "uses %v above its definition",
    ),
    "the wrong kind of semaphore": (
        push("%right", got="%sem"),
        "operand 3 must be a dma_semaphore",
    ),
    "a target without a send semaphore": (
        "dma_start(%tile, %out, %got, _, %right)",
        "has a send semaphore and a target",
    ),
    "too few coordinates": (
        'sem_signal(%sem, _, %left, %left) {dims = ["x"]}',
        "one coordinate for each name",
    ),
    "a send": ('send(%tile) {key = "k"}\n%v = recv() {key = "k"}', "holds no send, recv"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake_is_refused_before_anything_runs(mistake):
    body, pattern = MISTAKES[mistake]
    message = refusal(region(body), command="explain")
    assert re.search(pattern, message), message
    assert re.search(r"program\.meshir:\d+", message)


def test_examples_without_their_safeguards_race():
    one_semaphore = example("all_gather", 4).replace("at(%received, %s)", "at(%received, %zero)")
    assert "race" in refusal(one_semaphore, command="explain")
    no_back_pressure = re.sub(r"sem_(signal|wait)\(%credit.*", "", example("all_reduce", 4))
    assert "race" in refusal(no_back_pressure, command="explain")


def test_a_second_round_cures_the_neighbour_barrier():
    program = region(repeated_exchange(NEIGHBOURS + SECOND_ROUND))
    assert analysis(program)["manual_regions"][0]["proven"]
    np.testing.assert_array_equal(run(program, feeds())["y"], np.roll(feeds()["x"], 1, 0))


def test_refusals_outside_a_region():
    stray = "func @main(%x: f32[2]) {\ncall @f()\nreturn %x\n}\n"
    stray += "func @f() {\n%s = semaphore()\nsem_signal(%s)\n}"
    assert "put it in a `manual` region" in refusal(stray, command="explain")
    assert "lists no devices" in refusal("assignment []\n" + stray, command="explain")
    uneven = region("").replace("%x: f32[4,6]", "%x: f32[3,6]")
    assert "does not divide evenly" in refusal(uneven, command="explain")


SHIFT = "%far = Add(%me, %k)\n%target = Mod(%far, %n)\n" + push("%target") + TAKE


def test_a_target_that_depends_on_data_is_unproven_but_runs():
    result = on_model("explain", region(SHIFT), json=True)
    assert not json.loads(result.stdout)["manual_regions"][0]["proven"]
    assert "unproven" in result.stderr
    for k in (0, 3):
        np.testing.assert_array_equal(
            run(region(SHIFT), feeds(k=k))["y"], np.roll(feeds()["x"], k, 0)
        )


@pytest.mark.parametrize(
    ("body", "k", "pattern"),
    [
        (
            "sem_signal(%sem, %k, %right)\nsem_wait(%sem, %c2)",
            1,
            r"sem_wait: on rank \d: device \d is stuck: it waits for 2 on %sem, which stays at 1",
        ),
        (on(2, "sem_wait(%sem, %k)"), 1, "device 2 is stuck"),
        ("sem_signal(%sem, %k, %right)\nsem_wait(%sem)", 3, r"device \d's %sem is left at 2"),
        (on(1, push("%k")) + on(2, TAKE), 9, "on rank 1: its target, device 9, is not in the mesh"),
        (
            on(3, "%cell = at(%out, %k)\n%v = load(%cell)\n") + push("%right") + TAKE,
            5,
            "on rank 3: the index 5",
        ),
    ],
)
def test_the_launcher_reports_what_the_checker_cannot_know(body, k, pattern):
    message = refusal(region(body), feeds(k=k), status=3)
    assert re.search(pattern, message), message


def test_check_needs_the_right_outputs(tmp_path):
    """On one device this would give zeros, and so look like a sharding fault."""
    program = """mesh @m [x=2] devices [0, 1]
func @main(%x: i64[2]) {
  %y = manual(%x) (%tile: <x>) {
    %me = device_id()
    %product = Mul(%tile, %me)
    yield %product
  } : <x>
  return %y
}
"""
    feeds = {"x": np.array([5, 7])}
    assert "--expect FILE" in refusal(program, feeds, command="check")
    np.save(tmp_path / "y.npy", np.array([0, 7]))
    assert "matches" in on_model("check", program, feeds, expect=tmp_path / "y.npy").stdout


def test_a_buffer_starts_as_zeros_each_time():
    """The second trip's buffer has the memory that the first one filled."""
    program = """mesh @m [x=2] devices [0, 1]
    func @main(%x: f32[2,4]) {
      %zero = Constant() {value = i64[] [0]}
      %two = Constant() {value = i64[] [2]}
      %y = for(%zero, %two, %x) (%i: i64[], %v: f32[2,4]) {
        %next = manual(%v) (%tile: f32[1,4] <x, _>) {
          %b = buffer() : f32[1,4]
          %found = load(%b)
          %own = load(%tile)
          store(%own, %b)
          %sum = Add(%found, %own)
          yield %sum
        } : f32[2,4] <x, _>
        yield %next
      }
      return %y
    }"""
    x = np.arange(1, 9, dtype=np.float32).reshape(2, 4)
    np.testing.assert_array_equal(run(program, {"x": x})["y"], x)


def test_a_trace_shows_a_regions_kernels(tmp_path):
    x = np.zeros((16, 128), np.float32)
    run(example("all_gather", 2), {"x": x}, trace=tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {e["pid"] for e in events if e.get("args") == {"op": "per_device"}} == {0, 1}


def overwritten(program, **options):
    """The numbers of the one region's buffers that are not cleared."""
    text = on_model("opt", program, None, "--pass=check", **options).stdout
    listed = re.search(r"overwritten = \[(.*?)\]", text)
    return json.loads(f"[{listed[1]}]") if listed else []


def random_pieces(rng, rows, columns, depth=3):
    """Ranges of rows and of columns that cover these once."""
    box = [rows, columns]
    axis = rng.integers(2)
    if depth == 0 or len(box[axis]) == 1:
        return [(rows, columns)]
    cut = rng.integers(1, len(box[axis]))
    halves = [[*box[:axis], part, *box[axis + 1 :]] for part in (box[axis][:cut], box[axis][cut:])]
    return [piece for half in halves for piece in random_pieces(rng, *half, depth - 1)]


def test_only_buffers_that_show_their_first_contents_are_cleared(rng):
    """Each buffer is written in pieces, by its own device or the other. Some pieces are left out,
    and some are read too early."""
    x = rng.integers(1, 99, (2, 4, 6)).astype(np.float32)
    lines = [f"%n{i} = Constant() {{value = i64[] [{i}]}}" for i in range(6)]
    lines += ['%me = coordinate() {dim = "x"}', "%other = Sub(%n1, %me)"]
    lines += ["%sent = dma_semaphore()"]
    expected, wanted = {}, []

    def part(base, piece):
        name, (rows, columns) = f"%p{len(lines)}", piece
        place = f"at({base}, %n{rows[0]}, %n{columns[0]})"
        lines.append(f"{name} = {place} : f32[{len(rows)},{len(columns)}]")
        return name

    for b in range(24):
        lines += [f"%b{b} = buffer() : f32[4,6]"]
        is_remote, is_yielded, shows = b % 2, b % 3, False
        contents = np.zeros_like(x)
        pieces = random_pieces(rng, range(4), range(6))
        pieces += random_pieces(rng, range(4), range(6))[: 0 if is_remote else 2]
        order = rng.permutation(len(pieces))[rng.integers(2) :]
        for k in order:
            source, target = part("%tile", pieces[k]), part(f"%b{b}", pieces[k])
            where = (slice(None), *np.ix_(*pieces[k]))
            contents[where] = (x[::-1] if is_remote else x)[where]
            if is_remote:
                got = f"%got{len(lines)}"
                lines += [f"{got} = dma_semaphore()"]
                lines += [f"dma_start({source}, {target}, {got}, %sent, %other)"]
                lines += [f"dma_wait_send({source}, %sent)", f"dma_wait_recv({target}, {got})"]
            else:
                lines += [f"{source}v = load({source})", f"store({source}v, {target})"]
            if not is_remote and k == order[-2]:
                piece = random_pieces(rng, range(4), range(6))[0]
                lines += [f"%l{b} = load({part(f'%b{b}', piece)})"]
                expected[f"l{b}"] = np.concatenate(contents[(slice(None), *np.ix_(*piece))])
                shows |= not expected[f"l{b}"].all()
        if is_yielded:
            expected[f"b{b}"] = np.concatenate(contents)
            shows |= not contents.all()
        wanted += [] if shows else [b]
    names = ", ".join(f"%{name}" for name in expected)
    results = names.replace("%", "%y")
    types = ", ".join(f"f32[{y.shape[0]},{y.shape[1]}] <x, _>" for y in expected.values())
    body = "\n".join(lines)
    program = f"""mesh @m [x=2] devices [0, 1]
    func @main(%x: f32[8,6]) {{
      {results} = manual(%x) (%tile: f32[4,6] <x, _>) {{
        {body}
        yield {names}
      }} : {types}
      return {results}
    }}"""
    assert 2 < len(wanted) < 22
    assert overwritten(program) == wanted
    got = run(program, {"x": x.reshape(8, 6)})
    for name, array in expected.items():
        np.testing.assert_array_equal(got[f"y{name}"], array, name)


def test_clearing_is_skipped_only_with_a_proof_for_every_device(tmp_path):
    def program(index):
        return f"""mesh @m [x=2] devices [0, 1]
        func @main(%x: i64[2]) {{
          %y = manual(%x) (%tile: i64[1] <x>) {{
            %b = buffer() : i64[2,1]
            %zero = Constant() {{value = i64[] [0]}}
            %one = Constant() {{value = i64[] [1]}}
            %me = coordinate() {{dim = "x"}}
            %v = load(%tile)
            %data = Squeeze(%v)
            %first = at(%b, %one)
            %second = at(%b, {index})
            store(%v, %first)
            store(%v, %second)
            yield %b
          }} : i64[4,1] <x, _>
          return %y
        }}"""

    assert [overwritten(program(index)) for index in ("%zero", "%me", "%data")] == [[0], [], []]
    assert overwritten(example("all_gather", 4)) == [0]
    lowered = on_model("opt", program("%me"), None, "--pass=all").stdout
    claim = lowered.replace("has_communication =", "overwritten = [0], has_communication =")
    assert claim != lowered and overwritten(claim) == []
