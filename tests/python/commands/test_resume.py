"""What a run over a data set leaves behind when it is cut short, and `--resume`."""

import contextlib
import os
import re
import shutil
import signal
import time

import numpy as np
import pytest

from harness import (
    DEADLINE,
    MESHC,
    ROOT,
    assert_close,
    error_of,
    finish,
    flags,
    live_processes,
    load_outputs,
    meshc,
    reference,
    save_model,
    start,
)
from models import mlp, normal

ENTRY_BYTES = 16

LOOK_UP = """func @main(%ids: i64[n], %scale: f32[]) {
  %table = Constant() {value = f32[4,2] [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]}
  %rows = Gather(%table, %ids)
  %y = Mul(%rows, %scale)
  %z = Neg(%ids)
  return %y, %z
}"""


class Job:
    """A data set in a folder, and the command that runs a model over it."""

    def __init__(self, folder, model, feeds, **options):
        self.folder, self.feeds, self.out = folder, feeds, folder / "out"
        self.model = save_model(model, folder)
        self.options = {"inputs": folder / "data.npz", "output_dir": self.out, **options}
        self.journal = self.out / ".meshc" / "journal"
        self.save()

    def save(self):
        np.savez(self.folder / "data.npz", **self.feeds)

    def command(self, **options):
        return [MESHC, "run", self.model, *flags({"resume": True, **self.options, **options})]

    def run(self, status=0, **options):
        return meshc(*self.command(**options)[1:], status=status)

    def kept(self, **options):
        """Runs to the end, and says how many rows it took over."""
        found = re.search(r"after (\d+) from an earlier run", self.run(**options).stdout)
        return int(found[1]) if found else 0

    def files(self, pattern="*.npy"):
        return {p.name: p.read_bytes() for p in self.out.rglob(pattern) if p.is_file()}

    def finished_batches(self):
        with contextlib.suppress(FileNotFoundError):
            return len(self.journal.read_bytes().partition(b"\n\n")[2]) // ENTRY_BYTES
        return 0

    def start_and_await(self, batches):
        process = start(self.command())
        deadline = time.monotonic() + DEADLINE
        while self.finished_batches() < batches and process.poll() is None:
            assert time.monotonic() < deadline
            time.sleep(0.001)
        return process


class LookUp(Job):
    def __init__(self, folder, **options):
        feeds = {"ids": np.arange(22) % 4, "scale": np.float32(2)}
        super().__init__(folder, LOOK_UP, feeds, batch_size=4, threads=1, **options)

    def fail_at(self, row):
        """Runs until a bad row, and then mends that."""
        good = self.feeds["ids"][row]
        self.feeds["ids"][row] = 99
        self.save()
        message = error_of(self.run(status=3, resume=False))
        self.feeds["ids"][row] = good
        self.save()
        return message

    def assert_right(self):
        ids = self.feeds["ids"]
        y = np.arange(8, dtype="f4").reshape(4, 2)[ids] * self.feeds["scale"]
        assert_close(load_outputs(self.out), {"y": y, "z": -ids}, rtol=0, atol=0)


@pytest.fixture
def job(tmp_path):
    return LookUp(tmp_path)


def kill_all(process):
    while pids := live_processes(process):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    finish(process)


@pytest.mark.parametrize("n", [1, 2])
def test_kills_change_no_byte_and_lose_no_finished_batch(rng, tmp_path, n):
    g = mlp(rng, rows=6003, width=64, hidden=256, layers=2)
    job = Job(tmp_path, g.model(), g.feeds, batch_size=6, n=n, split="pipeline", threads=1)
    job.run()
    assert_close(load_outputs(job.out), reference(g.model(), g.feeds), atol=1e-4)
    unbroken = job.files()
    shutil.rmtree(job.out)
    for batches in [0, *sorted(rng.integers(1, 600, 4 // n))]:
        kill_all(job.start_and_await(batches))
        assert job.files() in ({}, unbroken)
    finished = job.finished_batches()
    assert job.kept() == min(6 * finished, 6003) > 0
    assert job.files() == unbroken


@pytest.mark.parametrize("n", [1, 2])
def test_a_failing_row_is_named_and_can_be_mended(tmp_path, n):
    job = LookUp(tmp_path, n=n, split="pipeline")
    job.out.mkdir()
    (job.out / "y.npy").write_bytes(b"earlier")
    (job.out / "y.npy").chmod(0o600)
    message = job.fail_at(13)
    assert "program.meshir:3:3: Gather" in message
    assert "stopped at rows 12 to 15; --resume keeps the 12" in message
    assert job.files() == {"y.npy": b"earlier"}
    assert job.kept() == 12
    job.assert_right()
    assert (job.out / "y.npy").stat().st_mode & 0o777 == 0o600
    assert not job.files("*.part")


def test_the_short_batch_alone_runs_as_it_would_have(rng, tmp_path):
    """For one row the compiler would choose another split than for many."""
    g = mlp(rng, rows=129, width=64, hidden=512, layers=2)
    g.feeds["x"] = g.feeds["x"].astype("f8")
    job = Job(tmp_path, g.model(), g.feeds, batch_size=64, n=2)
    job.run()
    unbroken = job.files()
    good, g.feeds["x"][128, 0] = g.feeds["x"][128, 0], 1e300
    job.save()
    assert "stopped at row 128;" in error_of(job.run(status=3, resume=False))
    g.feeds["x"][128, 0] = good
    job.save()
    assert job.kept() == 128
    assert job.files() == unbroken


def test_a_full_disk_loses_nothing(rng, tmp_path):
    g = mlp(rng, rows=100, layers=1)
    job = Job(tmp_path, g.model(), g.feeds, batch_size=8)
    result = finish(start(["prlimit", "--fsize=5000", *job.command()]))
    assert result.returncode == 3
    assert "cannot write: File too large; the run stopped at rows 32 to 39" in error_of(result)
    assert not job.files()
    assert job.kept() == 32
    assert_close(load_outputs(job.out), reference(g.model(), g.feeds))


@pytest.mark.parametrize("seed", range(12))
def test_a_crash_may_drop_any_of_the_last_bytes(job, seed):
    rng = np.random.default_rng(seed)
    job.fail_at(21)
    name, batch_bytes = [("journal", ENTRY_BYTES), ("0.part", 32), ("1.part", 32)][seed % 3]
    path = job.out / ".meshc" / name
    data, lost = path.read_bytes(), int(rng.integers(1, 5 * batch_bytes))
    hole = [b"", b"\xaa" * lost, b"\xaa" + data[-lost:][1:]][seed // 3 % 3]
    path.write_bytes(data[:-lost] + hole)
    assert job.kept() == 4 * ((5 * batch_bytes - lost) // batch_bytes)
    job.assert_right()


def test_a_kill_between_two_renames(job):
    job.run()
    (job.out / "z.npy").rename(job.out / ".meshc" / "1.part")
    (job.out / "z.npy").write_bytes(b"earlier")
    assert job.kept() == 22
    job.assert_right()


def test_random_ops_go_on_with_the_numbers_of_an_unbroken_run(tmp_path):
    job = LookUp(tmp_path, per_batch=True, seed=3)
    noisy = LOOK_UP.replace("Mul(%rows, %scale)", "RandomUniformLike(%rows)")
    job.model = save_model(noisy.replace("%z = Neg(%ids)", "%z = Mul(%rows, %scale)"), tmp_path)
    job.run(output_dir=tmp_path / "unbroken")
    job.fail_at(13)
    assert "--seed was 3, but is now 4" in error_of(job.run(status=1, seed=4))
    assert job.kept() == 12
    assert_close(load_outputs(job.out), load_outputs(tmp_path / "unbroken"), rtol=0, atol=0)


def test_resuming_a_finished_run_does_nothing(job):
    assert job.kept() == 0
    before = (job.out / "y.npy").stat()
    assert job.run().stdout == "0 rows, after 22 from an earlier run\n"
    after = (job.out / "y.npy").stat()
    assert (before.st_ino, before.st_mtime_ns) == (after.st_ino, after.st_mtime_ns)


@pytest.mark.parametrize("change", ["removed", "rewritten"])
def test_outputs_that_are_gone_are_made_again(job, change):
    job.run()
    if change == "removed":
        (job.out / "z.npy").unlink()
    else:
        np.save(job.out / "z.npy", -np.minimum(job.feeds["ids"], np.arange(22)[::-1]))
    assert "gone or changed; starting again" in job.run().stderr
    job.assert_right()


@pytest.mark.parametrize("batch_size", [5, None])
def test_only_restart_discards_finished_batches(job, batch_size):
    job.fail_at(13)
    job.feeds["scale"] = np.float32(3)
    job.save()
    before = job.files("*")
    assert "--restart" in error_of(job.run(status=1, resume=False, batch_size=batch_size))
    assert job.files("*") == before
    job.run(resume=False, restart=True, batch_size=batch_size)
    job.assert_right()
    assert not job.files("*.part")


@pytest.mark.parametrize("lost", ["journal", "1.part"])
def test_resuming_discards_nothing_either(job, lost):
    job.fail_at(13)
    (job.out / ".meshc" / lost).unlink()
    before = job.files("*")
    assert "--restart" in error_of(job.run(status=1))
    assert job.files("*") == before


def test_a_run_that_finished_no_batch_is_in_nobodys_way(job):
    job.fail_at(1)
    job.run(resume=False)
    job.assert_right()


def test_changes_are_refused_and_lose_nothing(job):
    job.fail_at(13)
    before = job.files("*")

    def cause(**options):
        return error_of(job.run(status=1, **options)).partition("cannot resume the run there: ")[2]

    assert cause(batch_size=2).startswith("--batch-size was 4, but is now 2")
    assert cause(rows="1:").startswith("the range of rows was 0:22, but is now 1:22")
    assert cause(n=2).startswith("-n was 1, but is now 2")
    assert cause(threads=2).startswith("--threads was 1, but is now 2")
    assert cause(microbatches=2).startswith("--microbatches was not set, but is now 2")
    assert cause(output="rows").startswith("the choice of outputs has changed")
    job.model.write_text(LOOK_UP.replace("7.0", "7.5"))
    assert cause().startswith("the model has changed")
    job.model.write_text("// A remark changes nothing.\n" + LOOK_UP)
    for name, value, wanted in [
        ("scale", np.float32(1), "an input without rows has changed"),
        ("ids", np.where(np.arange(22) == 9, 0, job.feeds["ids"]), "changed in rows 8 to 11"),
    ]:
        np.savez(job.folder / "other.npz", **{**job.feeds, name: value})
        assert wanted in cause(inputs=job.folder / "other.npz")
    assert job.files("*") == before

    np.savez_compressed(job.folder / "copy.npz", **{**job.feeds, "ids": np.int8(job.feeds["ids"])})
    assert job.kept(inputs=job.folder / "copy.npz") == 12
    job.assert_right()
    assert cause(batch_size=2).startswith("--batch-size was 4")


def test_the_threads_of_every_rank_must_stay(tmp_path):
    """The file states those of rank 0, and leaves rank 1 to the variable."""
    (tmp_path / "mesh").write_text("host { ranks: 0 threads: 1 } host { ranks: 1 }")
    job = LookUp(tmp_path, split="pipeline", mesh=tmp_path / "mesh")
    del job.options["threads"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "2")
        job.fail_at(13)
        patch.setenv("OMP_NUM_THREADS", "1")
        assert "the number of threads of a rank has changed" in error_of(job.run(status=1))
        assert job.kept(min_ranks=1) == 12
        job.assert_right()

        # As a release wrote it, which did not note them.
        older, count = re.subn(rb".* of a rank\t.*\n", b"", job.journal.read_bytes(), count=2)
        job.journal.write_bytes(older)
        patch.setenv("OMP_NUM_THREADS", "2")
        assert count == 2 and job.kept() == 22


def test_a_changed_weight_file_is_refused(rng, tmp_path):
    model = """func @main(%x: f32[n,40]) {
      %w = Constant() {value = f32[40,40] file "w.npy"}
      %y = MatMul(%x, %w)
      return %y
    }"""
    weight = normal(rng, 40, 40)
    np.save(tmp_path / "w.npy", weight)
    job = Job(tmp_path, model, {"x": normal(rng, 5, 40)}, batch_size=2)
    job.run()
    weight[-1, -1] += 1
    np.save(tmp_path / "w.npy", weight)
    assert "the model has changed" in error_of(job.run(status=1))


@pytest.mark.unsanitized
def test_a_second_run_in_the_folder_is_refused(job):
    job.feeds["ids"] = np.zeros(5_000_000, "i1")
    job.save()
    first = job.start_and_await(1)
    try:
        first.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, first.pid, os.WSTOPPED)
        before = job.files("*")
        assert "another run is writing there" in error_of(job.run(status=1, resume=False))
        single = {"resume": False, "restart": True, "batch_size": None}
        assert "another run is writing there" in error_of(job.run(status=1, **single))
        assert job.files("*") == before
    finally:
        kill_all(first)


def test_journals_that_cannot_be_read(job):
    job.fail_at(13)
    whole = job.journal.read_bytes()
    for text, wanted in [
        (whole.replace(b"journal 1", b"journal 3"), "has format version 3"),
        (whole[:40], "is damaged"),
        (b"", "is damaged"),
    ]:
        job.journal.write_bytes(text)
        assert wanted in error_of(job.run(status=1))
    assert "--restart" in error_of(job.run(status=1, resume=False))
    job.run(resume=False, restart=True)
    job.assert_right()


def test_another_version_must_give_the_same_values(job):
    """The other version is played by a run of another model, under this one's settings."""
    job.fail_at(13)
    header = job.journal.read_bytes().partition(b"\n\n")[0]
    shutil.rmtree(job.out)
    job.model.write_text(LOOK_UP.replace("7.0", "7.5"))
    job.fail_at(13)
    job.model.write_text(LOOK_UP)
    entries = job.journal.read_bytes().partition(b"\n\n")[2]
    job.journal.write_bytes(re.sub(rb"meshc\t.*", b"meshc\t0.0.1", header) + b"\n\n" + entries)
    before = job.files("*")
    message = error_of(job.run(status=1))
    assert "meshc 0.0.1 began it" in message
    assert "other values for rows 8 to 11" in message
    assert job.files("*") == before


def test_a_run_of_format_1_still_resumes(job):
    shutil.copytree(ROOT / "tests" / "data" / "journal-1", job.out / ".meshc")
    assert job.kept() == 12
    job.assert_right()
