"""Reductions and broadcasts across a mesh: their results, and the messages that they take."""

import json
import math

import numpy as np
import pytest

from harness import Graph, on_model, run
from meshes import DTYPES, Mesh, bytes_by_key, program

REDUCTIONS = {"ReduceSum": np.sum, "ReduceProd": np.prod, "ReduceMax": np.max, "ReduceMin": np.min}


def test_every_combiner_and_type_with_empty_tiles_and_nan():
    """Five devices share three rows. All terms have one sign, so a wrong identity would show."""
    rng = np.random.default_rng(0)
    feeds, body, expected = {}, [], {}
    for name, dtype in DTYPES.items():
        x = rng.integers(1, 5, (3, 4)).astype(dtype)
        if name == "bool":
            x[:, 0] = x[1, 1] = False
        elif name[0] != "u":
            x[:, :2] *= -1
        if name[0] == "f":
            x[2, 1] = x[0, 3] = np.nan
        feeds[f"a{name}"] = x
        body.append(f"%t{name} = Identity(%a{name}) : <x, _>")
        for op, function in REDUCTIONS.items():
            if name != "bool" or op in ("ReduceMax", "ReduceMin"):
                body.append(f"%{op}{name} = {op}(%t{name}) {{axes = [0], keepdims = 0}} : <_>")
                expected[op + name] = function(x, axis=0).astype(dtype)
    outputs = run(program([Mesh("m", (5,), range(5))], feeds, body, expected), feeds)
    for name, value in expected.items():
        np.testing.assert_array_equal(outputs[name], value, name, strict=True)


@pytest.mark.parametrize("op", REDUCTIONS)
def test_bytes_do_not_grow_with_the_axis(op):
    def moved(length):
        feeds = {"a": np.empty(length, np.float32)}
        body = ["%t = Abs(%a) : <x>", f"%r = {op}(%t) : <_>"]
        moves = bytes_by_key(program([Mesh("m", (4,), range(4))], feeds, body, ["r"]))
        return sum(count for key, count in moves.items() if not key.startswith("input"))

    assert moved(8) == moved(1 << 20) == 4 * 3 * 4


def explain(text, **options):
    return json.loads(on_model("explain", text, json=True, **options).stdout)


def grid(*sizes):
    return Mesh("m", sizes, range(math.prod(sizes)))


def total(report, field, kind):
    return sum(t[field] for t in report["transfers"] if t["kind"] == kind)


def sent_besides_input(report):
    """By rank. Rank 0 also hands out the input."""
    sent = [rank["messages_sent"] for rank in report["ranks"]]
    assert sum(sent) == sum(t["messages"] for t in report["transfers"])
    return [sent[0] - total(report, "messages", "input"), *sent[1:]]


def hosts_file(folder, host_of_rank):
    hosts = [np.flatnonzero(np.equal(host_of_rank, h)).tolist() for h in set(host_of_rank)]
    path = folder / "hosts.textproto"
    path.write_text("".join(f"host {{ ranks: {ranks} }}\n" for ranks in hosts))
    return path


def scalar_sum(mesh):
    splits = ", ".join("xyz"[: len(mesh.sizes)])
    body = [f"%t = Abs(%a) : <{splits}>", "%r = ReduceSum(%t) {keepdims = 0} : <>"]
    return program([mesh], {"a": np.empty(mesh.sizes, np.float32)}, body, ["r"])


SHAPES = [(p,) for p in (2, 3, 4, 7, 8, 9, 13, 17, 32, 33, 97, 129, 360, 1021, 1024)]


@pytest.mark.parametrize("sizes", [*SHAPES, (2, 2), (3, 5), (32, 32), (7, 11, 13)], ids=str)
def test_a_scalar_sum_takes_logarithmically_many_messages(sizes):
    p, report = math.prod(sizes), explain(scalar_sum(grid(*sizes)))
    assert 1 <= max(sent_besides_input(report)) <= 4 * math.log2(p)
    # Every device but one must send once and receive once. The last eight talk to each other.
    assert 2 * (p - 1) <= total(report, "messages", "reduce") <= 2 * (p - 1) + 6 * 7
    assert total(report, "bytes", "reduce") == 4 * total(report, "messages", "reduce")


@pytest.mark.parametrize("seed", range(6))
def test_so_it_does_on_uneven_hosts(seed, tmp_path):
    rng = np.random.default_rng(seed)
    p = int(rng.integers(2, 4 ** (seed + 1) // 4 + 8))
    hosts = (rng.geometric(rng.uniform(0.02, 0.7), p) - 1).tolist()
    report = explain(scalar_sum(grid(p)), mesh=hosts_file(tmp_path, hosts))
    assert max(sent_besides_input(report)) <= 4 * math.log2(p)


@pytest.mark.parametrize("p", [2, 9, 100, 1021])
def test_inputs_and_conditions_reach_each_device_once_and_in_few_steps(p):
    body = """
        %t = Neg(%a) : <_>
        %r = if (%c) { %u = Abs(%t) : <_>
                       yield %u } else { yield %t }"""
    feeds = {"a": np.empty(5, np.float32), "c": np.array(True)}
    report = explain(program([grid(p)], feeds, body, ["r"]))
    moves = {t["key"]: (t["messages"], t["bytes"]) for t in report["transfers"]}
    assert moves == {"input:a": (p - 1, 20 * (p - 1)), "condition:c": (p - 1, p - 1)}
    assert max(rank["messages_sent"] for rank in report["ranks"]) <= 2 * 4 * math.log2(p)


@pytest.mark.parametrize("p", [4, 9, 100, 1021])
def test_a_small_all_gather_takes_few_messages(p):
    body = ["%t = Neg(%a) : <x>", "%r = transfer(%t) : <_>"]
    report = explain(program([grid(p)], {"a": np.empty(p, np.float32)}, body, ["r"]))
    assert max(sent_besides_input(report)) <= 4 * math.log2(p)
    # A device that is handed the whole gets its own element back.
    assert 4 * p * (p - 1) <= total(report, "bytes", "reshard") <= 4 * p * p


def exchanges(mesh, seed):
    """A program with sums and broadcasts, small and large, and a loop; its inputs; and its outputs.

    Each output has a row for each device, which that device made from its own copy of the result.
    """
    rng, p = np.random.default_rng(seed), len(mesh.devices)
    rows = "x" if len(mesh.sizes) == 1 else f"x(1,{mesh.sizes[1]})*y({mesh.sizes[0]},1)"
    feeds = {"ones": np.ones((p, 1), np.float32), "trips": np.array(3)}
    body, expected = [f"%each = Abs(%ones) : <{rows}, _>"], {}

    def show(name, value):
        body.append(f"%{name}_copies = Mul(%each, %{name}) : <{rows}, _>")
        expected[f"{name}_copies"] = value

    for size, length in {"small": 3, "large": 5003}.items():
        x = feeds[size] = rng.uniform(0.5, 1.5, (p, length)).astype(np.float32)
        body.append(f"%{size}_rows = Abs(%{size}) : <{rows}, _>")
        for op, function in REDUCTIONS.items():
            body.append(f"%{size}{op} = {op}(%{size}_rows) {{axes = [0]}} : <_, _>")
            show(size + op, function(x.astype(np.float64), axis=0))
        body.append(f"%{size}_parts = ReduceSum(%{size}_rows) {{axes = [0]}} : <_, x>")
        body.append(f"%{size}_gathered = transfer(%{size}_parts) : <_, _>")
        show(f"{size}_gathered", x.sum(axis=0, dtype=np.float64))
        feeds[f"{size}_input"] = x[0]
        show(f"{size}_input", x[0])
    body.append("""
        %zero = Sub(%trips, %trips)
        %one = Div(%trips, %trips)
        %start = Less(%zero, %trips)
        %n, %scaled = while (%start) (%i = %zero, %v = %small_rows) {
          %top = ReduceSum(%v) {axes = [0]} : <_, _>
          %shifted = Add(%v, %top)
          %next = Add(%i, %one)
          %again = Less(%next, %trips)
          yield %again, %next, %shifted
        }
        %looped = ReduceMax(%scaled) {axes = [0]} : <_, _>""")
    v = feeds["small"].astype(np.float64)
    for _ in range(3):
        v = v + v.sum(axis=0)
    show("looped", v.max(axis=0))
    return program([mesh], feeds, body, expected), feeds, expected


def assert_right_and_alike(outputs, expected):
    for name, value in expected.items():
        np.testing.assert_allclose(outputs[name][0], value, rtol=1e-5, err_msg=name)
        assert len({row.tobytes() for row in outputs[name]}) == 1, name


@pytest.mark.parametrize(
    ("sizes", "hosts", "synchronous"),
    [
        ((11,), [0] * 11, "1"),
        ((3, 3), [0] * 9, "0"),
        ((7,), [1, 0, 1, 1, 2, 1, 1], "1"),
        ((2, 3), [0, 1, 1, 0, 0, 1], "0"),
    ],
    ids=str,
)
def test_results_are_right_and_alike_on_all_devices(sizes, hosts, synchronous, tmp_path):
    devices = np.random.default_rng(len(hosts)).permutation(len(hosts)).tolist()
    text, feeds, expected = exchanges(Mesh("m", sizes, devices), seed=1)
    env = {"MESHC_SYNC_SENDS": synchronous}
    assert_right_and_alike(run(text, feeds, mesh=hosts_file(tmp_path, hosts), env=env), expected)


@pytest.mark.unsanitized
def test_the_search_on_many_ranks_finds_what_trying_every_product_does():
    rng, g, n = np.random.default_rng(0), Graph(), 36
    h = g.input(rng.standard_normal((720, 64), np.float32))
    for shape in [(64, 9216), (9216, 64)]:
        h = g.Relu(g.MatMul(h, rng.standard_normal(shape, np.float32)))
    g.output(h)
    divisors = [d for d in range(1, n + 1) if n % d == 0]
    # There are four ops, and so at most four stages.
    splits = [
        f"pipeline={s},tensor={t},data" for s in (1, 2, 3, 4) for t in divisors if n % (s * t) == 0
    ]
    best = min(explain(g.model(), n=n, split=split)["predicted_ms"] for split in splits)
    report = explain(g.model(), n=n)
    assert report["predicted_ms"] == best
    assert "," in report["split"], "the search starts at single factors, and must have left them"


def test_ranks_with_unlike_tiles_get_their_own_memory_figures():
    body = [
        "%w = Constant() {value = i64[150] " + str(list(range(150))) + "}",
        "%r = Add(%a, %w) : <x>",
    ]
    report = explain(program([grid(100)], {"a": np.empty(150, np.int64)}, body, ["r"]))
    parts = np.array_split(np.empty(150, np.int64), 100)
    assert [rank["weight_bytes"] for rank in report["ranks"]] == [part.nbytes for part in parts]
