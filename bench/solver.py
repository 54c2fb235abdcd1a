"""Times one small meshc_run on two ranks (solver_timer.c), beside one small MPI_Allreduce.

The model negates 16 floats, so the time is what the call itself costs. With --before, the library
of another build takes turns with this one's.
"""

import argparse
import functools
import tempfile
from pathlib import Path

from common import MESHC, Timing, cpu_name, interleave, output_of, pinned, print_header, print_row

MPIRUN = ["mpirun", "--allow-run-as-root", "--bind-to", "core", "--mca", "pml", "ob1", "-np", "2"]
TRANSPORTS = {
    "shared memory": ["--mca", "btl", "self,vader"],
    "TCP": ["--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"],
}
CASES = {"whole tensors": [], "tiles": ["tiles"], "other shapes in every run": ["changing"]}
MODEL = "func @main(%x: f32[n]) {\n  %y = Neg(%x)\n  return %y\n}\n"
TIMER = MESHC.parent / "solver_timer"
CALLS = 200


def time_timer(transport: str, build: Path, model: Path | str, words: list[str]) -> Timing:
    library = ["-x", f"LD_PRELOAD={build.resolve() / 'libmeshc.so.0'}"]
    printed = output_of(*MPIRUN, *TRANSPORTS[transport], *library, TIMER, model, CALLS, *words)
    return Timing(*(float(microseconds) / 1e3 for microseconds in printed.split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--before", type=Path, help="the folder of another build's libmeshc.so.0")
    parser.add_argument("--transport", action="append", choices=TRANSPORTS)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    builds = {"meshc": MESHC.parent} | ({"Before": options.before} if options.before else {})
    output_of("cmake", "--build", MESHC.parent, "--target", TIMER.name)
    print(cpu_name())
    columns = [cell for name in [*builds, "MPI_Allreduce"] for cell in (f"{name} best", "median")]
    print_header(["One call (µs)", *columns])
    with tempfile.TemporaryDirectory() as folder, pinned(2):
        model = Path(folder) / "negate.meshir"
        model.write_text(MODEL)
        for transport in options.transport or TRANSPORTS:
            timer = functools.partial(time_timer, transport)
            for case, words in CASES.items():
                contenders = {
                    n: functools.partial(timer, b, model, words) for n, b in builds.items()
                }
                contenders["MPI"] = functools.partial(timer, MESHC.parent, "allreduce", [])
                timings = interleave(contenders, options.turns).values()
                cells = [f"{1e3 * ms:.1f}" for t in timings for ms in (t.best_ms, t.median_ms)]
                print_row([f"{transport}, {case}", *cells])


if __name__ == "__main__":
    main()
