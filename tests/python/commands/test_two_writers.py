"""A folder that another command is writing is left alone. test_train.py has training's."""

import fcntl

import numpy as np

from harness import MESHC, error_of, finish, flags, save_feeds, save_model, start


def test_a_locked_folder_is_left_alone(tmp_path):
    model = save_model("func @main(%x: f32[n]) { %y = Neg(%x) return %y }", tmp_path)
    run = ["run", model, *save_feeds({"x": np.ones(4, np.float32)}, tmp_path)]
    sizes = tmp_path / "sizes.txt"
    sizes.write_text("4x4x4")
    commands = [
        (run, "output-dir", 3),
        ([*run, "--batch-size=2"], "output-dir", 1),
        (["tune", "--sizes", sizes], "save-dir", 1),
        (["tune", "--sizes", sizes], "object-dir", 1),
    ]
    # Each has a folder of its own: a run that finds a data set's files there is refused sooner.
    locks, jobs = [], []
    for index, (words, name, _) in enumerate(commands):
        folder = tmp_path / f"out{index}"
        folder.mkdir()
        locks.append((folder / f".meshc-{name}.lock").open("w"))
        fcntl.lockf(locks[-1], fcntl.LOCK_EX)
        jobs.append(start([MESHC, *words, *flags({name: folder})]))
    results = [finish(job) for job in jobs]
    for lock in locks:
        lock.close()
    for result, (_, name, status) in zip(results, commands, strict=True):
        assert result.returncode == status, result.stderr
        assert f"another run is writing there; give each run its own --{name}" in error_of(result)
    assert not list(tmp_path.glob("out*/[!.]*"))

    # A lock file whose owner is gone blocks nothing.
    assert finish(start([MESHC, *run, "--output-dir", folder])).returncode == 0
    assert list(np.load(folder / "y.npy")) == [-1] * 4
