"""meshc.h, through programs of a user: tests/api/client.c, and the example solver."""

import tempfile

import pytest

from harness import MESHC, ROOT, finish, mpirun_words, start

# Open MPI leaks, so only the case without it is checked for that.
IGNORE_LEAKS = {"LSAN_OPTIONS": "detect_leaks=0"}


def run_program(name, ranks, *words):
    program = MESHC.parent / "tests" / name
    assert program.exists(), "build the target unit_tests first"
    launcher = mpirun_words("-np", ranks) if ranks else []
    with tempfile.TemporaryDirectory(prefix="meshc-test-") as private:
        env = {"TMPDIR": private, **IGNORE_LEAKS} if ranks else None
        return finish(start([*launcher, program, *words], env))


@pytest.mark.parametrize(
    ("case", "ranks"), [("alone", 0), ("whole", 1), ("whole", 2), ("failures", 3), ("several", 4)]
)
def test_client(case, ranks):
    result = run_program("api_client", ranks, case, ROOT / "tests" / "api")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
