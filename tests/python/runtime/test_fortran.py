"""The Fortran module as it is installed: against meshc.h, and through programs of a user.
tests/packages.sh builds the example with CMake."""

import os
import re
import subprocess
import tempfile

import numpy as np
import pytest

from harness import MESHC, ROOT, finish, meshc, mpirun_words, start
from staged import SANITIZED

pytestmark = pytest.mark.skipif(SANITIZED, reason="gfortran cannot link clang's sanitizers")

EXAMPLE = ROOT / "examples" / "fortran_solver"
STRICT = ["-std=f2018", "-Wall", "-Werror", "-fcheck=bounds,pointer,do", "-ffpe-trap=invalid,zero"]


def output_of(*words, **options):
    result = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Compiles the module, and gives a function that builds a program on it."""
    folder = tmp_path_factory.mktemp("fortran")
    output_of("cmake", "--install", MESHC.parent, "--prefix", folder)
    env = {**os.environ, "PKG_CONFIG_PATH": str(next(folder.rglob("pkgconfig")))}
    source, libdir = (
        output_of("pkg-config", f"--variable={name}", "meshc", env=env).strip()
        for name in ("fortran_source", "libdir")
    )
    output_of("mpifort", *STRICT, "-c", source, cwd=folder)

    def program(path):
        libraries = ["meshc.o", f"-L{libdir}", "-lmeshc", f"-Wl,-rpath,{libdir}"]
        output_of("mpifort", *STRICT, path, *libraries, "-o", path.stem, cwd=folder)
        return folder / path.stem

    return program


def run_on(ranks, *words, cwd=None):
    with tempfile.TemporaryDirectory(prefix="meshc-test-") as private:
        result = finish(start([*mpirun_words("-np", ranks), *words], {"TMPDIR": private}, cwd))
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_module_has_all_of_the_header(build, tmp_path):
    header = re.sub(r"/\*.*?\*/", "", (ROOT / "api" / "meshc.h").read_text(), flags=re.S)
    functions = re.findall(r"\b(meshc_\w+)\(", header)
    constants = re.findall(r"\b(MESHC_\w+) =", header)
    structs = dict(re.findall(r"typedef struct (\w+) \{(.*?)\}", header, re.S))
    assert len(functions) >= 10 and len(constants) >= 20 and len(structs) >= 2
    assert set(re.findall(r"\bMESHC_\w+", header)) == {*constants, "MESHC_H"}

    numbers = {name: name for name in constants}  # In C, and in Fortran.
    for name, members in structs.items():
        numbers[f"sizeof({name})"] = f"c_sizeof(a_{name})"
        for member in re.findall(r"(\w+);", members):
            own = f"a_{name}%{member}"
            numbers[f"sizeof((({name} *)0)->{member})"] = f"c_sizeof({own})"
            numbers[f"offsetof({name}, {member})"] = (
                f"transfer(c_loc({own}), 0_c_intptr_t) - transfer(c_loc(a_{name}), 0_c_intptr_t)"
            )
    prints = "".join(f'printf("%ld\\n", (long){number});' for number in numbers)
    source = f"#include <meshc.h>\n#include <stdio.h>\nint main(void) {{ {prints} }}"
    output_of("gcc", "-xc", f"-I{ROOT / 'api'}", "-", "-o", tmp_path / "in_c", input=source)
    lines = ["program numbers", "use, intrinsic :: iso_c_binding"]
    lines += [f"use meshc, only: {name}" for name in functions + constants]
    lines += [f"use meshc_c, only: c_{name}" for name in [*functions, *structs]]
    lines += ["implicit none"]
    lines += [f"type(c_{name}), target :: a_{name}" for name in structs]
    lines += [f"print '(i0)', {number}" for number in numbers.values()]
    (tmp_path / "numbers.f90").write_text("\n".join([*lines, "end program\n"]))
    assert output_of(build(tmp_path / "numbers.f90")) == output_of(tmp_path / "in_c")


def test_a_client(build):
    folder = ROOT / "tests" / "api"
    version = run_on(2, build(folder / "client.f90"), cwd=folder)
    assert f"meshc {version}" == meshc("--version").stdout


def test_the_example_solver(build):
    def rate(u):
        p = np.pad(u, 1)
        return 0.05 * (p[1:-1, :-2] + p[1:-1, 2:] + p[2:, 1:-1]) + 0.45 * p[:-2, 1:-1] - 0.6 * u

    x, y = np.mgrid[1:46, 1:23]
    u, expected = np.exp(-((x - 18) ** 2 + (y - 10) ** 2) / 8), []
    for step in range(41):
        expected.append([step, u.max(), (u * x).sum() / u.sum(), (u * y).sum() / u.sum()])
        u = u + 0.25 * (rate(u) + rate(u + 0.5 * rate(u)))
    printed = run_on(6, build(EXAMPLE / "solver.f90"), EXAMPLE / "rate.meshir")
    rows = [re.findall(r"[\d.]+", line) for line in printed.splitlines()]
    np.testing.assert_allclose(np.array(rows, float), expected[::10], rtol=2e-5)
