"""Times Jacobi sweeps beside plain C with MPI (jacobi_mpi.c), and f64 products beside OpenBLAS.

A run of meshc also hands out the grid and collects it. So a step's time is that of a loop less that
of one with no trips. Both programs are started by the same mpirun command, in turns, and must give
the same grid. The products' peer is the OpenBLAS in NumPy; both operands are inputs, so packing
counts. Ratios are of the best times over all turns.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from common import (
    MESHC,
    Timing,
    cpu_name,
    interleave,
    output_of,
    pinned,
    print_header,
    print_row,
    time_meshc,
)

MPIRUN = ["mpirun", "--allow-run-as-root", "--bind-to", "core", "--mca", "pml", "ob1", "-np"]
PEER = MESHC.parent / "jacobi_mpi"
STEPS, ROUNDS = 40, 4
TYPES = {"f32": np.float32, "f64": np.float64}
PRODUCTS = [
    "256x256x256",
    "768x768x768",
    "2048x2048x2048",
    "16x2048x2048",
    "2048x16x2048",
    "2048x2048x32",
    "1x2048x2048",
]

NUMPY_PRODUCT = """
import sys, numpy as np
sys.path.insert(0, {folder!r})
from common import time_calls
a, b, c = np.random.rand({m}, {k}), np.random.rand({k}, {n}), np.empty(({m}, {n}))
timing = time_calls(lambda: np.matmul(a, b, out=c), {iterations})
print(timing.best_ms, timing.median_ms)
"""


def step_by_slices(element: str, side: int) -> str:
    lines = ["%pads = Constant() {value = i64[4] [1]}", "%p = Pad(%u, %pads)"]
    for name, (y, x) in {"n": (0, 1), "s": (2, 1), "w": (1, 0), "e": (1, 2)}.items():
        lines += [
            f"%{name}0 = Constant() {{value = i64[2] [{y}, {x}]}}",
            f"%{name}1 = Constant() {{value = i64[2] [{y + side}, {x + side}]}}",
            f"%{name} = Slice(%p, %{name}0, %{name}1)",
        ]
    lines += [f"%q = Constant() {{value = {element}[] [0.25]}}", "%t = Sum(%n, %s, %w, %e)"]
    return "\n".join([*lines, "%v = Mul(%t, %q)"])


def step_by_conv(element: str, _side: int) -> str:
    taps = "0, 0.25, 0, 0.25, 0, 0.25, 0, 0.25, 0"
    weights = f"%w = Constant() {{value = {element}[1,1,3,3] [{taps}]}}"
    return weights + "\n%v = Conv(%u, %w) {pads = [1, 1, 1, 1]}"


FORMS = {"slices": step_by_slices, "conv": step_by_conv}


def jacobi(form: str, element: str, side: int, ranks: int, steps: int) -> str:
    grid, layout = f"{element}[{side},{side}]", "<x, _>"
    if form == "conv":
        grid, layout = f"{element}[1,1,{side},{side}]", "<_, _, x, _>"
    return f"""
mesh @m [x={ranks}] devices {list(range(ranks))}
func @main(%a: {grid}) {{
  %y = cluster @m {{
    %zero = Constant() {{value = i64[] [0]}}
    %steps = Constant() {{value = i64[] [{steps}]}}
    %first = Abs(%a) : {layout}
    %last = for(%zero, %steps, %first) (%i: i64[], %u: {grid}) {{
      {FORMS[form](element, side)} : {layout}
      yield %v
    }}
    yield %last
  }}
  return %y
}}"""


def time_jacobi(form: str, element: str, side: int, ranks: int, turns: int, folder: Path) -> None:
    ones = folder / "ones.npy"
    np.save(ones, np.ones((1, 1, side, side) if form == "conv" else (side, side), TYPES[element]))

    def meshc(command: str, steps: int, *words: object) -> str:
        path = folder / "jacobi.meshir"
        path.write_text(jacobi(form, element, side, ranks, steps))
        given = ["--input", f"a={ones}", "--threads", 1]
        return output_of(*MPIRUN, ranks, MESHC, command, path, *given, *words)

    def loop(steps: int) -> Timing:
        report = json.loads(meshc("bench", steps, "--iterations", ROUNDS, "--json"))
        return Timing(report["min_ms"], report["median_ms"])

    sums = []

    def by_hand() -> Timing:
        printed = output_of(*MPIRUN, ranks, PEER, element, side, STEPS, ROUNDS)
        best, median, total = map(float, printed.split())
        sums.append(total)
        return Timing(best, median)

    contenders = {"long": partial(loop, STEPS), "short": partial(loop, 0)}
    long, short, peer = interleave({**contenders, "peer": by_hand}, turns).values()
    meshc("run", STEPS, "--output-dir", folder)
    lost = side * side - np.load(folder / "y.npy").sum(dtype=np.float64)
    if abs(lost / (side * side - statistics.mean(sums)) - 1) > 1e-4:
        raise SystemExit(f"{form} in {element} does not give the peer's grid")
    best, median = (
        (long.best_ms - short.best_ms) / STEPS,
        (long.median_ms - short.median_ms) / STEPS,
    )
    cells = [best, median, peer.best_ms, peer.median_ms, best / peer.best_ms]
    print_row([form, element, ranks, *(f"{x:.2f}" for x in cells)])


def time_product(size: str, threads: int, turns: int, folder: Path) -> None:
    m, n, k = map(int, size.split("x"))
    path, flops = folder / "product.meshir", 2 * m * n * k
    path.write_text(
        f"func @main(%a: f64[{m},{k}], %b: f64[{k},{n}]) {{ %c = MatMul(%a, %b) return %c }}"
    )
    iterations = min(max(int(5e9 / flops), 2), 100)
    script = NUMPY_PRODUCT.format(
        folder=str(Path(__file__).parent), m=m, n=n, k=k, iterations=iterations
    )
    os.environ["OPENBLAS_NUM_THREADS"] = str(threads)
    options = ["--random-inputs", "--threads", threads]
    contenders = {
        "meshc": lambda: time_meshc(path, *options, iterations=iterations),
        "peer": lambda: Timing(*map(float, output_of(sys.executable, "-c", script).split())),
    }
    with pinned(threads):
        ours, peer = interleave(contenders, turns).values()
    speeds = [flops / ms / 1e6 for t in (ours, peer) for ms in (t.best_ms, t.median_ms)]
    print_row([size, threads, *(f"{x:.1f}" for x in speeds), f"{peer.best_ms / ours.best_ms:.2f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["jacobi", "products"])
    parser.add_argument("--form", action="append", choices=FORMS)
    parser.add_argument("--type", action="append", choices=TYPES)
    parser.add_argument("--cores", action="append", type=int, help="ranks, or a product's threads")
    parser.add_argument("--side", type=int, default=2048)
    parser.add_argument("--size", action="append", metavar="MxNxK")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    cores = options.cores or [1, 2]
    print(cpu_name())
    with tempfile.TemporaryDirectory() as name:
        if options.only != "products":
            output_of("cmake", "--build", MESHC.parent, "--target", PEER.name)
            print_header(
                [
                    "Jacobi (ms a step)",
                    "Type",
                    "Ranks",
                    "meshc best",
                    "median",
                    "C best",
                    "median",
                    "Time ratio",
                ]
            )
            for form, element, ranks in itertools.product(
                options.form or FORMS, options.type or TYPES, cores
            ):
                time_jacobi(form, element, options.side, ranks, options.turns, Path(name))
        if options.only != "jacobi":
            print_header(
                [
                    "f64 product (GFLOP/s)",
                    "Threads",
                    "meshc best",
                    "median",
                    "OpenBLAS best",
                    "median",
                    "Speed ratio",
                ]
            )
            for size, threads in itertools.product(options.size or PRODUCTS, cores):
                time_product(size, threads, options.turns, Path(name))


if __name__ == "__main__":
    main()
