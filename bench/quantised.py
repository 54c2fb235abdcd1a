"""Times products with block-quantised weights, of one row and of many, and prints tables.

Speeds are the best, and in brackets the median. MESHC_ISA chooses a lesser instruction set.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from dataclasses import dataclass

from common import MESHC, cpu_name, output_of, pinned, print_header, print_row

FORMATS = ["q4_0", "q4_k", "q5_0", "q6_k", "q8_0"]
MEGABYTES = 600
N, K = 5632, 2048  # The first feed-forward product of a model of 1.1 billion weights.


@dataclass
class Trial:
    file_bytes: int
    packed_bytes: int
    packing_seconds: float
    seconds: list[float]

    def rates(self, amount: float) -> tuple[float, float]:
        return amount / min(self.seconds), amount / statistics.median(self.seconds)


def on_threads(cores: int, program: str, *words: object) -> str:
    settings = [f"OMP_NUM_THREADS={cores}", "OMP_PROC_BIND=true"]
    with pinned(cores):
        return output_of("env", *settings, MESHC.parent / program, *words)


def time_products(
    cores: int, rows: int, megabytes: int, repeats: int, formats: list[str]
) -> dict[str, Trial]:
    """The formats take turns."""
    text = on_threads(cores, "quantised_timer", rows, N, K, megabytes, repeats, *formats)
    return {
        name: Trial(int(stored), int(packed), float(packing), [float(s) for s in seconds])
        for name, stored, packed, packing, *seconds in map(str.split, text.splitlines())
    }


def one_row(args: argparse.Namespace) -> None:
    streaming = [f"One row times {MEGABYTES} MB, GB/s", "Of the bandwidth"]
    print_header(["Threads", "Format", *streaming, "Packing, GB/s", "Packed size"])
    for cores in args.cores:
        before = float(on_threads(cores, "memory_peak"))
        trials = time_products(cores, 1, MEGABYTES, args.rounds, args.formats)
        bandwidth = max(before, float(on_threads(cores, "memory_peak")))
        for name, trial in trials.items():
            best, median = trial.rates(trial.file_bytes / 1e9)
            share = f"{best / bandwidth:.0%} of {bandwidth:.1f} GB/s"
            packing = f"{trial.file_bytes / 1e9 / trial.packing_seconds:.1f}"
            size = f"{trial.packed_bytes / trial.file_bytes:.2f}x"
            print_row([cores, name, f"{best:.1f} ({median:.1f})", share, packing, size])


def many_rows(args: argparse.Namespace) -> None:
    print_header(["Threads", "Rows", "Format", "GFLOP/s", "Against f32"])
    for cores in args.cores:
        for rows in args.rows:
            trials = time_products(cores, rows, 0, args.rounds, ["f32", *args.formats])
            for name, trial in trials.items():
                best, median = trial.rates(2e-9 * rows * N * K)
                ratio = min(trials["f32"].seconds) / min(trial.seconds)
                print_row([cores, rows, name, f"{best:.0f} ({median:.0f})", f"{ratio:.2f}x"])


def main() -> int:
    parts = {"one-row": one_row, "many-rows": many_rows}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=parts, help="default: both")
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--formats", nargs="+", default=FORMATS, help="q4_0:f32 has A in f32")
    parser.add_argument("--rows", type=int, nargs="+", default=[16, 256])
    parser.add_argument("--rounds", type=int, default=10, help="runs of each contender")
    args = parser.parse_args()
    output_of("cmake", "--build", MESHC.parent, "--target", "memory_peak", "quantised_timer")
    print(f"{cpu_name()}; weights of {N} x {K}")
    for name in [args.part] if args.part else parts:
        parts[name](args)
    return 0


if __name__ == "__main__":
    sys.exit(main())
