"""A job on hosts that differ in their sockets, cores and memory."""

import json
import re

import numpy as np
import pytest

from harness import load_outputs, meshc, save_feeds, save_model
from hosts import Hosts, address
from topologies import layers, statements, write_topology

MACHINES = ["[numa(memory=1GiB)] core:1 pu:2", "pack:2 [numa(memory=16MiB)] core:2 pu:1"]
FOUND = (
    'host { ranks: [0] threads: 1 memory: "1G" } '
    'host { ranks: [1, 2] threads: 2 memory: "16M" '
    "numa { ranks: [1] } numa { ranks: [2] } }"
)


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    own = tmp_path / "own"
    own.mkdir()
    with Hosts(2, slots=4, own=own) as hosts:
        write_topology(hosts.own_folder(1) / "machine.xml", MACHINES[1])
        hosts.env |= write_topology(own / "machine.xml", MACHINES[0])
        for name in list(hosts.env):
            if name.endswith("binding_policy"):  # Nothing is bound to a pretend machine's cores.
                del hosts.env[name]
        yield hosts


def test_what_a_job_found_gives_the_same_plan_anywhere(hosts, tmp_path):
    """By their threads, ranks 1 and 2 would each get 19 MiB of the weights, which is too much."""
    model, saved, plan = (
        save_model(layers(2048, 3), tmp_path),
        tmp_path / "saved",
        tmp_path / "plan",
    )
    options = {"hostfile": hosts.env["HOSTS_FILE"], "random_inputs": True}

    def run(model, name, **more):
        trace = tmp_path / f"{name}.json"
        result = hosts.meshc(
            "run", model, output_dir=tmp_path / name, trace=trace, **options, **more
        )
        assert "meshc:" not in result.stderr
        events = json.loads(trace.read_text())["traceEvents"]
        steps = {(event["pid"], event["name"]) for event in events if event["ph"] == "X"}
        return steps, [array.tobytes() for array in load_outputs(tmp_path / name).values()]

    job = run(model, "job", save_mesh=saved)
    assert statements(saved) == FOUND
    assert f"# {hosts.name(1)}\n" in saved.read_text()
    meshc("compile", model, "-o", plan, mesh=saved)
    ranks = json.loads(meshc("explain", plan, json=True).stdout)["ranks"]
    assert ranks[0]["weight_bytes"] > 16 << 20 > ranks[1]["weight_bytes"] > 0
    assert run(plan, "planned") == job


def test_a_file_that_disagrees_with_the_hosts_gets_a_notice(hosts, tmp_path):
    (tmp_path / "mesh").write_text("host { ranks: [0, 1] }")
    options = {"hostfile": hosts.env["HOSTS_FILE"], "ranks_per_host": 1, "mesh": tmp_path / "mesh"}
    result = hosts.meshc("run", save_model(layers(), tmp_path), random_inputs=True, **options)
    assert f"on one host, but they run on {hosts.name(0)} and {hosts.name(1)}" in result.stderr


def test_each_host_gets_its_own_count_wherever_it_is_listed(hosts, tmp_path):
    options = {"mpirun_args": f"-host {address(1)},{address(0)}", "save_mesh": tmp_path / "saved"}
    hosts.meshc("run", save_model(layers(), tmp_path), random_inputs=True, **options)
    ranks = re.findall(r"# (\S+)\nhost { ranks: (\[.*?\])", (tmp_path / "saved").read_text())
    counts = {name: len(json.loads(listed)) for name, listed in ranks}
    assert counts == {hosts.name(0): 1, hosts.name(1): 2}


def test_min_ranks_counts_the_domains_too(hosts, tmp_path):
    program = "func @main(%x: f32[rows,4]) {\n %y = Neg(%x)\n return %y\n}"
    x = np.arange(32, dtype=np.float32).reshape(8, 4)
    words = [save_model(program, tmp_path), *save_feeds({"x": x}, tmp_path), "--min-ranks=2"]
    options = {"hostfile": hosts.env["HOSTS_FILE"], "save_mesh": tmp_path / "saved"}
    hosts.meshc("run", *words, batch_size=4, output_dir=tmp_path / "out", **options)
    assert statements(tmp_path / "saved") == FOUND
    np.testing.assert_array_equal(load_outputs(tmp_path / "out")["y"], -x)
