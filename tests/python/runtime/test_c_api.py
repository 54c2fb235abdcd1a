"""meshc.h, through programs of a user: tests/api/client.c, and the example solver."""

import json
import re
import subprocess
import tempfile

import numpy as np
import pytest

from harness import MESHC, ROOT, finish, meshc, mpirun_words, start
from staged import python

MODELS = ROOT / "tests" / "api"

# Open MPI leaks, so only the case without it is checked for that.
IGNORE_LEAKS = {"LSAN_OPTIONS": "detect_leaks=0"}


def run_program(name, ranks, *words, env=None):
    program = MESHC.parent / "tests" / name
    assert program.exists(), "build the target unit_tests first"
    launcher = mpirun_words("-np", ranks) if ranks else []
    with tempfile.TemporaryDirectory(prefix="meshc-test-") as private:
        env = {"TMPDIR": private, **IGNORE_LEAKS} if ranks else env
        return finish(start([*launcher, program, *words], env))


def test_without_mpi(tmp_path):
    (tmp_path / "source").write_text(
        'LC_NUMERIC\ndecimal_point ","\nthousands_sep ""\ngrouping -1\nEND LC_NUMERIC\n'
    )
    finish(start(["localedef", "-c", "-i", "./source", "./comma"], cwd=tmp_path))
    result = run_program("api_client", 0, "alone", MODELS, env={"LOCPATH": str(tmp_path)})
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("case", "ranks"),
    [("whole", 1), ("whole", 2), ("failures", 3), ("tiles", 2), ("several", 4), ("funneled", 2)],
)
def test_client(case, ranks):
    result = run_program("api_client", ranks, case, MODELS)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_a_silent_rank_is_left_to_the_caller():
    result = run_program("api_client", 2, "silence", MODELS)
    assert result.returncode == 7, result.stderr


LAYER = MESHC.parent / "tests" / "libcount_calls.so"


def test_the_counting_layer_sees_all_that_the_library_sends():
    def names(which, path):
        listing = subprocess.check_output(["nm", "-D", which, path], text=True)
        return set(re.findall(r" (MPI_\w+)", listing))

    sending = "send|barrier|bcast|reduce|gather|scatter|alltoall|scan|_win_|_file_|_start"
    sending += "|comm_(i?dup|split|create$|create_group)"
    used = names("--undefined-only", MESHC.parent / "libmeshc.so.0")
    wanted = {name for name in used if re.search(sending, name, re.I)}
    assert {"MPI_Iallreduce"} < wanted <= names("--defined-only", LAYER)


def test_runs_of_unchanged_shapes(tmp_path):
    cases = [
        {"tiles": {}, "split": "data", "all_give": False},
        {"tiles": {"u": [2], "y": [1, 2, 2], "total": []}, "split": "pipeline", "all_give": True},
        {"tiles": {"u": [4], "v": [2, 2], "turned": [4]}, "split": "auto", "all_give": False},
    ]
    for case in cases:
        tiles = [
            f"{name}={'x'.join(map(str, parts)) or 1}" for name, parts in case["tiles"].items()
        ]
        options = {"n": 4, "threads": 1, "dim": ["a=7", "b=5", "c=6"], "split": case["split"]}
        report = meshc("explain", MODELS / "blend.meshir", "--json", tile=tiles, **options)
        case["report"] = json.loads(report.stdout)
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    script = python("-m", "mpi4py", MODELS / "repeats.py", LAYER, tmp_path / "cases.json")
    with tempfile.TemporaryDirectory(prefix="meshc-test-") as private:
        result = finish(start([*mpirun_words("-np", 4), *script], {"TMPDIR": private}))
    assert (result.returncode, result.stdout) == (0, "passed\n"), result.stderr


def peaks_of_the_plate():
    u = np.zeros((52, 32))  # With the two rows that stay cold.
    u[15:29, 8:16] = 1
    while True:
        yield u.max()
        if u.max() < 0.25:
            return
        inner = u[1:-1, 1:-1]
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] = 0.2 * (inner + around) + 0.02 * np.tanh(u[1:-1].mean() - inner)


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_example_solver(ranks):
    result = run_program("solver", ranks, ROOT / "examples" / "solver" / "source.meshir")
    assert result.returncode == 0, result.stderr
    printed = {
        int(step): float(peak) for step, peak in re.findall(r"(\d+): peak (.+)", result.stdout)
    }
    peaks = list(peaks_of_the_plate())
    assert max(printed) == len(peaks) - 1 > 20
    assert printed == pytest.approx({step: peaks[step] for step in printed}, abs=1e-5)
