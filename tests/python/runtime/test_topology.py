"""What a job finds of one host, and how a mesh configuration's hosts hold for each rank."""

import ctypes
import json
import os
import platform
import re
from pathlib import Path

import numpy as np
import pytest

from harness import (
    MESHC,
    finish,
    live_processes,
    meshc,
    mpirun_words,
    on_model,
    refusal,
    save_model,
    start,
    wait_until,
)
from staged import python
from topologies import layers, statements, write_topology

NEGATE = "func @main(%x: f32[64]) {\n %y = Neg(%x)\n return %y\n}"
PRODUCT = "func @main(%x: f32[1024,1024]) {\n %y = MatMul(%x, %x)\n return %y\n}"
TWO_SOCKETS = "pack:2 [numa(memory=512MiB)] core:3 pu:2"
LOCALHOST = {"mpirun_args": "-host localhost"}


@pytest.fixture(autouse=True)
def default_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def found(tmp_path, env, **options):
    """The saved configuration, and the threads that each rank has."""
    saved = tmp_path / "found.txt"
    options |= {"random_inputs": True, "iterations": 1, "json": True, "save_mesh": saved}
    report = json.loads(on_model("bench", NEGATE, env=env, **options).stdout)
    return statements(saved), [rank["threads"] for rank in report["ranks"]]


def mesh_file(tmp_path, text):
    (tmp_path / "mesh.txt").write_text(text)
    return tmp_path / "mesh.txt"


def test_hosts_without_a_count_get_a_rank_for_each_domain(tmp_path):
    assert found(tmp_path, {"HWLOC_SYNTHETIC": TWO_SOCKETS}, **LOCALHOST) == (
        'host { ranks: [0, 1] threads: 3 memory: "512M" numa { ranks: [0] } numa { ranks: [1] } }',
        [3, 3],
    )


def test_only_memory_with_cores_of_its_own_is_a_domain(tmp_path):
    """Each socket has two kinds of memory, the machine a third, and the last socket no cores."""
    node = "[numa(memory=128MiB)]"
    machine = f"{node} pack:3 {node} {node} core:3 pu:2"
    env = write_topology(tmp_path / "machine.xml", machine, cpus="0-7")
    assert found(tmp_path, env, **LOCALHOST) == (
        'host { ranks: [0, 1] memory: "448M" '
        "numa { ranks: [0] threads: 3 } numa { ranks: [1] threads: 1 } }",
        [3, 1],
    )


def test_without_hosts_one_rank_has_the_whole_machine(tmp_path):
    assert found(tmp_path, {"HWLOC_SYNTHETIC": TWO_SOCKETS}) == (
        'host { ranks: [0] threads: 6 memory: "1G" }',
        [6],
    )


def test_what_the_file_states_wins_over_what_is_found(tmp_path):
    mesh = mesh_file(tmp_path, 'host { ranks: 0 threads: 2 } host { ranks: 1 memory_limit: "3G" }')
    assert found(tmp_path, {"HWLOC_SYNTHETIC": TWO_SOCKETS}, mesh=mesh) == (
        'host { ranks: [0] threads: 2 memory: "512M" } '
        'host { ranks: [1] threads: 3 memory_limit: "3G" }',
        [2, 3],
    )
    assert "would overwrite the file of --mesh" in refusal(
        NEGATE, n=1, random_inputs=True, mesh=mesh, save_mesh=mesh, status=2
    )


def test_the_library_saves_the_configuration_over_no_tuning_file(tmp_path):
    model, tuned = str(save_model(NEGATE, tmp_path)), tmp_path / "tuning" / "c.json"
    config = '{"expert": "Blocked", "options": [{"tile_sizes": [0, 8, 8]}], "m": 8, "n": 8, "k": 8}'
    tuned.parent.mkdir()
    tuned.write_text(config)
    options = ["--tuning", str(tuned.parent), "--save-mesh", str(tuned)]
    script = f"""
import os, meshc
os.environ.pop("LD_PRELOAD", None)
meshc.InferenceSession({model!r}, options={options!r})
"""
    assert "would overwrite" in finish(start(python("-c", script))).stderr
    assert tuned.read_text() == config


def test_the_library_finds_ranks_that_differ(tmp_path):
    model, options = str(save_model(NEGATE, tmp_path)), ["--save-mesh", str(tmp_path / "found.txt")]
    script = f"""
import os, meshc
from mpi4py import MPI
os.environ["HWLOC_SYNTHETIC"] = {TWO_SOCKETS!r}
if MPI.COMM_WORLD.rank == 1:
    os.environ["OMP_NUM_THREADS"] = "1"
meshc.InferenceSession({model!r}, comm=MPI.COMM_WORLD, options={options!r}).close()
"""
    result = finish(start(mpirun_words("-np", 2, *python("-c", script)), {"TMPDIR": tmp_path}))
    assert result.returncode == 0, result.stderr
    assert statements(tmp_path / "found.txt") == (
        'host { ranks: [0, 1] memory: "512M" '
        "numa { ranks: [0] threads: 3 } numa { ranks: [1] threads: 1 } }"
    )


def has_memory_policies():
    """Containers may forbid them, and kernels lack them."""
    get_mempolicy = {"x86_64": 239, "aarch64": 236}[platform.machine()]
    return ctypes.CDLL(None).syscall(get_mempolicy, *[ctypes.c_long(0)] * 5) == 0


def test_threads_and_memory_are_bound_to_the_domain(tmp_path):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        pytest.skip("needs two processors")
    machine = f"pack:2 [numa] core:1 pu:1(indexes={cpus[0]},{cpus[1]})"
    words = [MESHC, "bench", save_model(NEGATE, tmp_path), "--random-inputs"]
    words += ["--iterations=100000000", "--mpirun-args=-host localhost"]
    job = start(words, {"HWLOC_SYNTHETIC": machine})

    def bound_ranks():
        masks = {pid: os.sched_getaffinity(pid) for pid in live_processes(job)}
        return {min(mask): pid for pid, mask in masks.items() if len(mask) == 1}

    def is_bound():
        try:
            ranks = bound_ranks()
            if sorted(ranks) != cpus:
                return False
            maps = Path(f"/proc/{ranks[cpus[0]]}/numa_maps")
            # This machine may lack the second node.
            return not has_memory_policies() or " prefer:0 " in maps.read_text()
        except OSError:  # A process has just ended.
            return False

    try:
        wait_until(is_bound, 30)
    finally:
        job.terminate()
        finish(job)


def test_a_plan_takes_from_the_machine_only_threads_that_are_not_stated(tmp_path):
    model = save_model(PRODUCT, tmp_path)

    def plan(cores, **options):
        env = {"HWLOC_SYNTHETIC": f"core:{cores} pu:2"}
        meshc("compile", model, "-o", tmp_path / "plan", n=2, env=env, **options)
        return (tmp_path / "plan").read_bytes()

    assert plan(8) == plan(1, threads=4) != plan(2)
    mesh = mesh_file(tmp_path, "host { ranks: [0, 1] threads: 4 }")
    assert plan(1, mesh=mesh) == plan(64, mesh=mesh)


@pytest.mark.parametrize("stated", [0, 1])
def test_explain_gives_the_default_to_hosts_that_state_no_threads(tmp_path, stated):
    def explained(other, **env):
        hosts = f"host {{ ranks: {stated} threads: 1 }} host {{ ranks: {1 - stated} {other} }}"
        mesh = mesh_file(tmp_path, hosts)
        return on_model("explain", PRODUCT, mesh=mesh, json=True, env=env).stdout

    expected = json.loads(explained("threads: 3"))["shares"]
    assert expected[stated]["speed"] < 0.5
    assert json.loads(explained("", OMP_NUM_THREADS="3"))["shares"] == expected
    assert json.loads(explained("", HWLOC_SYNTHETIC=TWO_SOCKETS))["shares"] == expected


def test_the_tensor_dimension_stays_inside_a_domain(tmp_path):
    def assignment(hosts):
        options = {"mesh": mesh_file(tmp_path, hosts), "split": "pipeline=2,tensor=2"}
        text = on_model("opt", layers(), None, "--pass=all", **options).stdout
        return re.search(r"assignment \[(.*)\]", text)[1]

    host = "host {{ ranks: [0, 1, 2, 3] {} }}"
    assert assignment(host.format("")) == "0, 1, 2, 3"
    assert assignment(host.format("numa { ranks: [0, 2] } numa { ranks: [1, 3] }")) == "0, 2, 1, 3"


# Rank 1 holds 32 MiB, and rank 0 next to nothing.
LOPSIDED = """
mesh @a [] devices [0]
mesh @b [] devices [1]
func @main(%x: f32[2048,1]) {
  %y = cluster @b {
    %shape = Constant() {value = i64[2] [1, 4096]}
    %one = ConstantOfShape(%shape) {value = f32[1] [1]}
    %axis = Constant() {value = i64[] [0]}
    %wide = MatMul(%x, %one)
    %sums = CumSum(%wide, %axis)
    %most = ReduceMax(%sums) {keepdims = 0}
    yield %most
  }
  return %y
}
"""


def test_each_rank_is_held_to_its_own_limit(tmp_path):
    def limits(first, second):
        host = 'host {{ ranks: {} memory_limit: "{}" }}'
        return mesh_file(tmp_path, host.format(0, first) + host.format(1, second))

    plan = tmp_path / "lopsided.plan"
    error = refusal(LOPSIDED, None, "-o", plan, command="compile", mesh=limits("1G", "16M"))
    assert re.search("rank 1 would need .* above the memory limit of 16.0 MiB", error)
    on_model("compile", LOPSIDED, None, "-o", plan, mesh=limits("16M", "1G"))
    x = {"x": np.ones((2048, 1), np.float32)}
    assert "2048" in on_model("run", plan, x).stdout
    error = refusal(plan, None, "-o", tmp_path / "other", command="compile", memory_limit="20M")
    assert re.search("rank 1 would need .* above the memory limit of 20.0 MiB", error)


def test_a_rank_may_exceed_the_memory_that_was_only_found(tmp_path):
    x = {"x": np.ones((2048, 1), np.float32)}
    small, saved = {"HWLOC_SYNTHETIC": "[numa(memory=32MiB)] pu:2"}, tmp_path / "saved.txt"
    result = on_model("run", LOPSIDED, x, env=small, save_mesh=saved)
    assert "2048" in result.stdout
    assert "rank 1 has 16.0 MiB of its host's memory" in result.stderr

    # Saving it does not make it a limit.
    result = on_model("run", LOPSIDED, x, mesh=saved)
    assert "2048" in result.stdout and "memory" not in result.stderr
    plan = ["-o", tmp_path / "plan"]
    on_model("compile", LOPSIDED, None, *plan, mesh=saved, memory_limit="1G")
    assert "rank 1 would need" in refusal(LOPSIDED, None, *plan, command="compile", mesh=saved)
    mesh = mesh_file(tmp_path, 'host { ranks: 0 memory: "1G" } host { ranks: 1 memory: "16M" }')
    assert "rank 1 has 16.0 MiB" in on_model("compile", LOPSIDED, None, *plan, mesh=mesh).stderr
