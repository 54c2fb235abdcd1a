"""Large inputs and outputs on hosts that share their folder, or do not, by the links' counters."""

import contextlib
import fcntl
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from harness import MESHC, Graph, error_of, finish, load_outputs, save_model, wait_until
from hosts import Hosts
from large_files import MIB, DataSet, grid, random_reshardings, smoothed, smoothing
from test_hosts import assert_carried


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def smooth(hosts, work, layout="<x, _>", **options):
    model = save_model(smoothing(hosts.count, layout), work)
    return hosts.meshc("run", model, input=f"x={work}/x.npy", output_dir=work / "out", **options)


def test_with_shared_files_only_halos_cross(work):
    """What a killed job has left is removed."""
    x = grid(0, 1536)
    np.save(work / "x.npy", x)
    (work / "out").mkdir()
    (work / "out" / ".meshc-shared-1-0x1-0").write_bytes(b"left")
    with Hosts(3) as hosts:
        assert smooth(hosts, work).stderr == ""
        assert_carried(hosts.counted("rx"), [0, 0, 0])
    assert np.array_equal(load_outputs(work / "out")["y"], smoothed(x))
    assert os.listdir(work / "out") == ["y.npy"]


def test_right_stale_and_missing_copies(work):
    """The stale one has the size and the date of rank 0's. No host can see the outputs' folder."""
    x = grid(1, 2048)
    np.save(work / "x.npy", x)
    with Hosts(4, own=work) as hosts:
        shutil.copy(work / "x.npy", hosts.own_folder(1))
        np.save(hosts.own_folder(2) / "x.npy", x + 1)
        shutil.copystat(work / "x.npy", hosts.own_folder(2) / "x.npy")
        (hosts.own_folder(1) / "out").mkdir()
        assert "has no matching copy" in smooth(hosts, work).stderr
        assert_carried(hosts.counted("rx"), [6 * MIB, 0, 2 * MIB, 2 * MIB])
        assert os.listdir(hosts.own_folder(1) / "out") == []
    assert np.array_equal(load_outputs(work / "out")["y"], smoothed(x))
    assert os.listdir(work / "out") == ["y.npy"]


COPIES = """mesh @m [x=4] devices [0, 1, 2, 3]
func @main(%x: f32[batch,1024]) {
  %all = Neg(%x) : <_, _>
  %own = Abs(%all) : <_, x>
  %y = ReduceMax(%own) {axes = [1]}
  return %y
}"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("is_shared", "options", "copies"),
    [
        (False, {}, 1),
        (False, {"batch_size": 256}, 1),
        (False, {"memory_limit": "15M"}, 2),
        (True, {}, 0),
    ],
)
def test_an_input_that_every_rank_needs(work, is_shared, options, copies):
    """It reaches a host once, unless rank 0 is short of memory."""
    x = grid(6, 1024)
    np.save(work / "x.npy", x)
    files = {"input": f"x={work}/x.npy", "output_dir": work / "out"}
    with Hosts(2, slots=2, own="" if is_shared else work) as hosts:
        hosts.meshc("run", save_model(COPIES, work), n=4, **files, **options)
        assert_carried(hosts.counted("rx"), [0, copies * x.nbytes])
    assert np.array_equal(load_outputs(work / "out")["y"], abs(x).max(1, keepdims=True))


@pytest.mark.full
def test_random_layouts_through_rank_0(work):
    """Rank 1 is beside rank 0, so it writes between the runs that rank 0 writes for the others."""
    job, words = random_reshardings(np.random.default_rng(2), 4, 22, work)
    with Hosts(2, slots=2, own=work) as hosts:
        hosts.meshc("run", *words, n=4)
    job.check(load_outputs(work / "out"))


# The disk is mounted for all hosts. It is listed, and its old file compared, before it goes.
ON_SMALL_DISK = """
    mount -t tmpfs -o size=3m tmpfs "$0" && echo old >"$0/y.npy" || exit 9
    "$@"
    status=$?
    ls -A "$0"; cat "$0/y.npy"
    exit $status"""


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_disk_that_fills_while_ranks_write(work, is_shared):
    """Rank 0 has no tile of the output, so it is another rank's write that fails."""
    np.save(work / "x.npy", grid(2, 1024))
    (work / "out").mkdir()
    model = save_model(smoothing(2).replace("[0, 1]\n", "[1, 2]\n", 1), work)
    words = ["run", model, "--input", f"x={work}/x.npy", "--output-dir", work / "out", "-n", 3]
    with Hosts(1 if is_shared else 3, slots=3 if is_shared else 1, own=work) as hosts:
        on_small_disk = ["sh", "-c", ON_SMALL_DISK, work / "out"]
        result = hosts.meshc(*words, launcher=on_small_disk, status=3)
    assert f"{work}/out/y.npy: cannot write: No space left on device" in error_of(result)
    assert ("rank 0 was writing for" in result.stderr) != is_shared
    assert result.stdout == "y.npy\nold\n"


@pytest.mark.full
def test_a_data_set_that_fills_its_disk(work):
    job = DataSet(work, n=2, split="data")
    job.out.mkdir()
    with Hosts(1, slots=2) as hosts:
        result = hosts.meshc(*job.words(), launcher=["sh", "-c", ON_SMALL_DISK, job.out], status=3)
    assert "0.part: cannot write: No space left on device" in error_of(result)
    assert "--resume keeps the 32 that are finished" in result.stderr
    assert result.stdout == ".meshc\ny.npy\nold\n"


@pytest.mark.full
@pytest.mark.parametrize("is_shared", [True, False])
def test_a_data_set(work, is_shared):
    """Without shared files, host 1 has a stale input, and the work of another run."""
    job = DataSet(work, rows=128, n=2, split="data", resume=True)
    with Hosts(2, own="" if is_shared else work) as hosts:
        if not is_shared:
            np.save(hosts.own_folder(1) / "x.npy", job.x + 1)
            other = hosts.own_folder(1) / "out" / ".meshc" / "0.part"
            other.parent.mkdir(parents=True)
            other.write_bytes(b"other")
        job.fail_at(20, hosts.meshc)
        before = np.array(hosts.counted("rx"))
        assert "after 16 from an earlier run" in hosts.meshc(*job.words()).stdout
        half = 0 if is_shared else job.x[16:].nbytes // 2
        assert_carried(hosts.counted("rx") - before, [half, half])
        assert is_shared or other.read_bytes() == b"other"
    job.assert_right()


STAGES = """
mesh @first [x=2] devices [1, 2]
mesh @last [] devices [0]
func @main(%x: f32[batch,512]) {
  %h = cluster @first {
    %minus = Neg(%x) : <x, _>
    yield %minus
  }
  %y = cluster @last {
    %twice = Add(%h, %h)
    yield %twice
  }
  return %y
}"""


@pytest.mark.full
def test_a_batch_that_a_rank_cannot_read_while_others_are_in_flight(work):
    """The input is in Fortran order. Rank 1 reads it itself, and rank 2 through rank 0."""
    x = np.asfortranarray(grid(4, 2600, 512), "i4")
    options = {"input": f"x={work}/x.npy", "output_dir": work / "out", "batch_size": 512}
    model = save_model(STAGES, work)
    with Hosts(2, slots=2, own=work) as hosts:
        x[1400, 3] = 2**24 + 1
        np.save(work / "x.npy", x)
        message = error_of(hosts.meshc("run", model, status=3, **options))
        assert f"its element {1400 * 512 + 3} (16777217)" in message
        assert "stopped at rows 1024 to 1535" in message
        x[1400, 3] = 1
        np.save(work / "x.npy", x)
        assert "after 1024 from" in hosts.meshc("run", model, resume=True, **options).stdout
    assert np.array_equal(load_outputs(work / "out")["y"], -2 * x)


@pytest.mark.full
def test_a_job_that_is_ended_while_it_writes_leaves_nothing(work):
    """It waits for the folder's lock, with its output complete under a temporary name."""
    np.save(work / "x.npy", grid(5, 256))
    out, model = work / "out", save_model(smoothing(2), work)
    out.mkdir()
    with Hosts(2) as hosts, open(out / ".meshc-output-dir.lock", "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        job = hosts.start([MESHC, "run", model, "--input", f"x={work}/x.npy", "--output-dir", out])

        def is_written():
            with contextlib.suppress(FileNotFoundError):
                return any(path.stat().st_size for path in out.glob(".meshc-shared-*"))

        wait_until(is_written)
        for pid in hosts.processes(0):
            if b"_RANK=0\0" in Path(f"/proc/{pid}/environ").read_bytes():
                os.kill(pid, signal.SIGTERM)
        assert "signal 15" in error_of(finish(job))
    assert os.listdir(out) == [".meshc-output-dir.lock"]


@pytest.mark.full
@pytest.mark.parametrize("is_shared", [True, False])
def test_a_checkpoint(work, is_shared):
    """With shared files, only the trained model's weight crosses."""
    rng = np.random.default_rng(3)
    x, w = rng.standard_normal((2, 512)), rng.standard_normal((512, 512))
    g = Graph()
    g.output(g.MatMul(g.input(x, "x"), g.weight(w, "w"), results=["y"]))
    np.savez(work / "data.npz", x=x)
    (work / "mesh").write_text("""
        mesh { name: "m" mesh_dimensions { name: "x" size: 2 } global_device_ids: [0, 1] }
        shard { tensor: "w" sharding_specs: ["unsharded", "x"] }""")
    options = {"data": work / "data.npz", "loss": "y", "optimizer": "sgd", "lr": 1}
    options |= {"mesh": work / "mesh", "checkpoint": work / "kept", "o": work / "out.onnx"}
    model = save_model(g.model(), work.parent)
    with Hosts(2, own="" if is_shared else work) as hosts:
        hosts.meshc("train", model, **options)
        assert (
            "after step 1" in hosts.meshc("train", model, epochs=2, resume=True, **options).stderr
        )
        assert_carried(hosts.counted("rx"), [2 * MIB, 0] if is_shared else [4 * MIB, MIB])
    trained = numpy_helper.to_array(onnx.load(work / "out.onnx").graph.initializer[0])
    np.testing.assert_allclose(trained, w - 2 * x.sum(0)[:, None] / 1024, atol=1e-12)
