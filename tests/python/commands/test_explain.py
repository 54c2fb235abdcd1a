"""What `explain` reports is what a run does."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from harness import ROOT, launcher_is_hydra, meshc, on_model, save_model
from hosts import Hosts

MESH = "mesh @m [x=4] devices [0, 1, 2, 3]\n"


def explained(program, **options):
    return json.loads(on_model("explain", program, json=True, **options).stdout)


def of_kind(report, kind):
    return [transfer for transfer in report["transfers"] if transfer["kind"] == kind]


def rolling(count):
    """A loop that rolls a split vector by one element in each trip."""
    return f"""{MESH}
    func @main(%a: f32[400000], %given: i64[]) {{
      %zero = Constant() {{value = i64[] [0]}}
      %fixed = Constant() {{value = i64[] [30]}}
      %pads = Constant() {{value = i64[2] [1, 0]}}
      %start = Constant() {{value = i64[1] [0]}}
      %end = Constant() {{value = i64[1] [-1]}}
      %u0 = Abs(%a) : <x>
      %y = for(%zero, %{count}, %u0) (%i, %u) {{
        %longer = Pad(%u, %pads) {{mode = "wrap"}}
        %rolled = Slice(%longer, %start, %end)
        %next = Neg(%rolled) : <x>
        yield %next
      }}
      return %y
    }}"""


@pytest.mark.parametrize(("count", "trips"), [("fixed", 30), ("given", None)])
def test_traffic_per_trip_stands_apart(count, trips):
    report = explained(rolling(count))
    (halo,) = of_kind(report, "halo")
    assert (halo["bytes"], halo["messages"], halo["per_trip"], halo["trips"]) == (
        16,
        4,
        True,
        trips,
    )
    (output,) = of_kind(report, "output")
    assert (output["per_trip"], output["trips"]) == (False, 1)
    once, _, repeated = on_model("explain", rolling(count)).stdout.partition(
        "in each trip of a loop"
    )
    assert "output:y" in once and "halo:" not in once
    assert "16 B in 4 messages  halo:u" in repeated and "output:y" not in repeated


def test_a_counted_loop_is_predicted_for_all_its_trips():
    one, thirty, ninety = (
        explained(rolling("fixed").replace("[30]", f"[{n}]"))["predicted_ms"] for n in (1, 30, 90)
    )
    assert (ninety - thirty) / 60 == pytest.approx((thirty - one) / 29, rel=0.05)
    assert ninety > 2 * one


def test_each_op_that_forces_a_gather_is_named():
    program = f"""{MESH}
    func @main(%a: f32[8,8]) {{
      %u = Abs(%a) : <x, _>
      %d = Det(%u)
      %n = Neg(%u)
      %f = Einsum(%u) {{equation = "ij->j"}}
      %e = Det(%u)
      return %d, %n, %f, %e
    }}"""
    gathers = [t for t in explained(program)["transfers"] if t["gathered_for"]]
    assert [(t["bytes"], t["gathered_for"]) for t in gathers] == [
        (3 * 8 * 8 * 4, ["Det (line 5)", "Det (line 8)"])
    ]
    assert "gathered for Det (line 5)" in on_model("explain", program).stdout


def test_the_dmas_and_work_of_a_manual_region_count():
    """Each of 4 devices sends its own block of 4 KiB, and then passes two others on."""
    program = (ROOT / "examples" / "collectives" / "all_gather.meshir").read_text()
    report = explained(program)
    dmas = [(t["messages"], t["bytes"]) for t in of_kind(report, "dma")]
    assert sorted(dmas) == [(4, 4 * 4096), (8, 8 * 4096)]
    assert [rank["messages_sent"] for rank in report["ranks"]] == [3 + 3, 3, 3, 3]

    def with_products(trips):
        work = f"""%trips = Constant() {{value = i64[] [{trips}]}}
            %w = Constant() {{value = f32[128,128] [0.01]}}
            %worked = for(%zero, %trips, %tile) (%k, %t) {{
              %product = MatMul(%t, %w)
              yield %product
            }}
            store(%worked, %own)"""
        return explained(program.replace("store(%tile, %own)", work), threads=1)["predicted_ms"]

    at_full_speed = 1000 * 2 * 8 * 128 * 128 / 88e9 * 1e3
    assert at_full_speed < with_products(1100) - with_products(100) < 3 * at_full_speed


@pytest.mark.skipif(launcher_is_hydra(), reason="MPICH does not count the messages that it sends")
@pytest.mark.unsanitized
def test_bytes_and_messages_are_those_that_mpi_counts_on_several_hosts(tmp_path):
    """A run also agrees on its status, which a program without transfers shows alone."""
    head = "mesh @m [x=3, y=2] devices [0, 1, 2, 3, 4, 5]\nfunc @main(%a: f32[1,1,50,41]) {"
    busy = """
      %k = Constant() {value = f32[1,1,3,3] [0.1]}
      %axis = Constant() {value = i64[] [2]}
      %u = Abs(%a) : <_, _, x, y>
      %v = Conv(%u, %k) {pads = [1, 1, 1, 1]}
      %top = ReduceMax(%v)
      %scaled = Div(%v, %top)
      %running = CumSum(%scaled, %axis)
      %y = Softmax(%running)
      return %y
    }"""
    mesh = tmp_path / "hosts.textproto"
    mesh.write_text("".join(f"host {{ ranks: [{r}, {r + 1}] }}" for r in (0, 2, 4)))

    def counted(hosts, body, runs):
        """Bytes and messages by rank."""
        name = tmp_path / f"counts-{len(body)}-{runs}"
        settings = {"enable": 1, "enable_output": 3, "filename": name}
        env = {f"OMPI_MCA_pml_monitoring_{key}": str(value) for key, value in settings.items()}
        env["OMPI_MCA_pml"] = "ob1,monitoring"
        job = {"mesh": mesh, "random_inputs": True, "iterations": runs, "peer_timeout": 3600}
        hosts.meshc("bench", save_model(head + body, tmp_path), env=env, **job)
        texts = [Path(f"{name}.{rank}.prof").read_text() for rank in range(6)]
        pattern = re.compile(r"^[EI]\t.*\t(\d+) bytes\t(\d+) msgs", re.M)
        return np.array([np.int64(pattern.findall(text)).sum(0) for text in texts])

    with Hosts(3, slots=2) as hosts:
        idle, real = (
            np.round((counted(hosts, body, 103) - counted(hosts, body, 3)) / 100)
            for body in ("return %a }", busy)
        )
    report = explained(head + busy, mesh=mesh)
    assert (real - idle)[:, 1].tolist() == [rank["messages_sent"] for rank in report["ranks"]]
    assert (real - idle)[:, 0].sum() == sum(t["bytes"] for t in report["transfers"])


@pytest.mark.parametrize("microbatches", [1, 64])
def test_a_link_carries_one_thing_at_a_time(tmp_path, microbatches):
    """1 MB crosses a link of 1 MB/s each way, and the two ways can overlap."""
    program = """
    mesh @a [] devices [0]
    mesh @b [] devices [1]
    func @main(%x: f32[1000,250]) {
      %y = cluster @b {
        %r = Relu(%x)
        yield %r
      }
      return %y
    }"""
    mesh = tmp_path / "slow.textproto"
    mesh.write_text("host { ranks: [0] } host { ranks: [1] } costs { network_gbps: 0.001 }")
    report = explained(program, mesh=mesh, microbatches=microbatches)
    assert report["predicted_ms"] == pytest.approx(1000 + 1000 / microbatches, rel=0.03)


PLATE = ROOT / "examples" / "solver" / "source.meshir"


def test_the_callers_tiles(tmp_path):
    """tests/python/runtime/test_c_api.py compares the figures with those of real runs."""
    options = {"n": 4, "split": "data", "dim": ["rows=4096", "columns=4096"], "threads": 1}
    text = meshc("explain", PLATE, tile=["u=...x4", "source=4"], **options).stdout
    assert "48.0 MiB in 12 messages  stage:u: f32[4096,4096], the callers' tiles 1x4 ->" in text
    assert "source:" not in text
    assert "tile_input" in meshc("opt", PLATE, "--pass=make-resident", tile="u=4", **options).stdout

    tiled = {**options, "split": "auto", "tile": ["u=4", "source=4"]}
    too_little = meshc("explain", PLATE, **tiled, memory_limit="20M", status=1).stderr
    assert "smaller tiles" in too_little
    plan = tmp_path / "plate.plan"
    meshc("compile", PLATE, **tiled, memory_limit="20M", o=plan, status=1)
    meshc("compile", PLATE, **tiled, memory_limit="60M", o=plan)
    meshc("compile", PLATE, **tiled, o=plan)
    assert "input:u" in meshc("explain", plan).stdout
    assert "input:u" not in meshc("explain", plan, tile=tiled["tile"]).stdout


@pytest.mark.parametrize("command", [["explain"], ["opt", "--pass=all"]], ids=["explain", "opt"])
def test_wrong_tiles(command):
    for tile, status, words in [
        ("u=3", 2, "must divide that of the ranks, 4"),
        ("sourc=4", 1, 'did you mean "source"'),
        ("u=...x2x1x1", 1, "no axis -3"),
        ("u=...", 2, "such as u=2x3"),
    ]:
        options = {"n": 4, "dim": ["rows=8", "columns=8"], "tile": tile, "status": status}
        assert words in meshc(*command, PLATE, **options).stderr
    without_ranks = meshc(*command, PLATE, dim=options["dim"], tile="u=2x2", status=2)
    assert "give the number of ranks with -n" in without_ranks.stderr
