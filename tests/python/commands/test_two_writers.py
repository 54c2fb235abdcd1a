"""A folder that another command is writing is left alone. test_train.py has training's."""

import fcntl

import numpy as np

from harness import MESHC, error_of, finish, flags, save_feeds, save_model, start


def test_a_locked_folder_is_left_alone(tmp_path):
    model = save_model("func @main(%x: f32[n]) { %y = Neg(%x) return %y }", tmp_path)
    run = ["run", model, *save_feeds({"x": np.ones(4, np.float32)}, tmp_path)]
    sizes, folder = tmp_path / "sizes.txt", tmp_path / "out"
    sizes.write_text("4x4x4")
    folder.mkdir()
    commands = [
        (run, "output-dir", 3),
        ([*run, "--batch-size=2"], "output-dir", 1),
        (["tune", "--sizes", sizes], "save-dir", 1),
        (["tune", "--sizes", sizes], "object-dir", 1),
    ]
    locks = [(folder / f".meshc-{name}.lock").open("w") for name in {c[1] for c in commands}]
    for lock in locks:
        fcntl.lockf(lock, fcntl.LOCK_EX)
    jobs = [start([MESHC, *words, *flags({name: folder})]) for words, name, _ in commands]
    results = [finish(job) for job in jobs]
    for lock in locks:
        lock.close()
    for result, (_, name, status) in zip(results, commands, strict=True):
        assert result.returncode == status, result.stderr
        assert f"another run is writing there; give each run its own --{name}" in error_of(result)
    assert not list(folder.glob("[!.]*"))

    # A lock file whose owner is gone blocks nothing.
    assert finish(start([MESHC, *run, "--output-dir", folder])).returncode == 0
    assert list(np.load(folder / "y.npy")) == [-1] * 4
