#!/usr/bin/env python3
"""Times meshc's untuned f32 matrix product beside OpenBLAS, BLIS and oneDNN, packing included.

Needs a configured build/ and the packages of tools/packages/bench.apt. Prints a table of GFLOP/s.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

SIZES = Path(__file__).resolve().with_name("matmul_sizes.txt")
TIMER = SIZES.parents[1] / "build" / "matmul_timer"
LIBRARIES = {
    "meshc": "meshc",
    "OpenBLAS": "libopenblas.so.0",
    "BLIS": "libblis.so.4",
    "oneDNN": "libdnnl.so.2",
}

# A library that does not know the processor falls back to a slow kernel, so each says its choice.
KERNEL_PROBE = """
import ctypes
def text(function, *arguments):
    function.restype = ctypes.c_char_p
    return function(*arguments).decode()
blas, blis, dnnl = map(ctypes.CDLL, {libraries})
blis.bli_init()
print("Kernels: OpenBLAS", text(blas.openblas_get_corename), end=", ")
print("BLIS", text(blis.bli_arch_string, blis.bli_arch_query_id()), end=", ")
print("oneDNN instruction set", hex(dnnl.dnnl_get_effective_cpu_isa()))
"""


def environment(command: list[str], threads: int) -> dict[str, str]:
    kept = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
    names = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS"]
    # The timer's libomp also runs the threads of BLIS and oneDNN. OpenBLAS starts its own, which
    # would all inherit the first one's core.
    if not any("openblas" in word for word in command):
        kept["KMP_AFFINITY"] = "scatter"
    return kept | dict.fromkeys(names, str(threads))


def output_of(command: list[str], threads: int) -> str:
    done = subprocess.run(
        command, env=environment(command, threads), stdout=subprocess.PIPE, text=True, check=False
    )
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def measure(sizes: Path, threads: int, rounds: int) -> dict[str, dict[str, float]]:
    """By size and library, the best median of the rounds, in which the libraries take turns."""
    table: dict[str, dict[str, float]] = {}
    for _ in range(rounds):
        for name, library in LIBRARIES.items():
            lines = output_of([str(TIMER), str(threads), str(sizes), library], threads)
            for size, gflops in map(str.split, lines.splitlines()):
                row = table.setdefault(size, {})
                row[name] = max(row.get(name, 0), float(gflops))
    return table


def print_table(table: dict[str, dict[str, float]]) -> None:
    rows = {}
    for size, speeds in table.items():
        best = max(gflops for name, gflops in speeds.items() if name != "meshc")
        rows[size] = [*speeds.values(), best, speeds["meshc"] / best]
    columns = zip(*rows.values(), strict=True)
    rows["geometric mean"] = [statistics.geometric_mean(column) for column in columns]
    print("| Size |", " | ".join(LIBRARIES), "| Best peer | Ratio |")
    print("|---|" + "--:|" * (len(LIBRARIES) + 2))
    for size, (*numbers, ratio) in rows.items():
        print(f"| {size} |", *(f"{gflops:.1f} |" for gflops in numbers), f"{ratio:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=Path, nargs="?", default=SIZES, help="a list like mmperf's")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    output_of(["cmake", "--build", str(TIMER.parent), "--target", TIMER.name], arguments.threads)
    table = measure(arguments.sizes, arguments.threads, arguments.rounds)
    probe = KERNEL_PROBE.format(libraries=list(LIBRARIES.values())[1:])
    print(output_of([sys.executable, "-c", probe], arguments.threads))
    print_table(table)


if __name__ == "__main__":
    main()
