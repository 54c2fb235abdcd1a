"""Times lowered transfers on two ranks beside the same ones written by hand (transfers_mpi.c).

A run of meshc also hands out its input and collects its output. So the time of one transfer, with
its data in place, is that of a long chain of them less that of a short one. Both programs are
started by the same mpirun command, in turns. The ratio is of the best times over all turns.
"""

import argparse
import json
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

from common import MESHC, ROOT, cpu_name, output_of, print_header, print_row

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ob1", "-np", "2"]
SHORT_CHAIN = 2
ROUNDS = 10


@dataclass
class Case:
    name: str
    kind: str
    size: int
    hops: int


CASES = [
    Case("8B", "relay", 8, 2000),
    Case("64KiB", "relay", 64 << 10, 400),
    Case("1MiB", "relay", 1 << 20, 100),
    Case("16MiB", "relay", 16 << 20, 16),
    Case("reshard", "reshard", 2048, 20),
    Case("all-gather", "gather", 16 << 20, 20),
]


def ring_all_gather(devices: int, columns: int, repeats: int = 1) -> str:
    """The example, on another ring and another width, with its region repeated."""
    text = (ROOT / "examples" / "collectives" / "all_gather.meshir").read_text()
    for old, new in {
        "[x=4] devices [0, 1, 2, 3]": f"[x={devices}] devices {list(range(devices))}",
        "[4": f"[{devices}",
        "[32,": f"[{8 * devices},",
        "128]": f"{columns}]",
    }.items():
        text = text.replace(old, new)
    start, end = text.index("    %everywhere ="), text.index("    yield %everywhere")
    copies = [text[start:end].replace("%everywhere", f"%again{i}") for i in range(repeats - 1)]
    return text[:start] + "".join(copies) + text[start:]


def chain(case: Case, hops: int) -> str:
    """A program that passes a tensor between two places, and ends where it began."""
    if case.kind == "gather":
        return ring_all_gather(2, case.size // (2 * 8 * 4), hops)
    if case.kind == "relay":
        meshes = "mesh @a [] devices [0]\nmesh @b [] devices [1]"
        tensor, places = f"f32[{case.size // 4}]", [("a", "<_>"), ("b", "<_>")]
    else:
        meshes = "mesh @a [x=2] devices [0, 1]"
        tensor, places = f"f32[{case.size},{case.size}]", [("a", "<x, _>"), ("a", "<_, x>")]
    lines = [meshes, f"func @main(%x: {tensor}) {{"]
    for hop in range(hops + 1):
        mesh, layout = places[hop % 2]
        source = f'recv() {{key = "{hop}"}}' if hop else "Neg(%x)"
        onward = f'send(%v) {{key = "{hop + 1}"}}' if hop < hops else ""
        lines.append(f"%v{hop} = cluster @{mesh} {{ %v = {source} : {tensor} {layout}")
        lines.append(f"{onward} yield %v }}")
    return "\n".join([*lines, f"return %v{hops}", "}"])


def chain_microseconds(case: Case, hops: int, folder: Path) -> float:
    path = folder / "chain.meshir"
    path.write_text(chain(case, hops))
    flags = ["--random-inputs", "--threads", 1, "--iterations", ROUNDS, "--json"]
    return 1e3 * float(json.loads(output_of(*MPIRUN, MESHC, "bench", path, *flags))["min_ms"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=[case.name for case in CASES])
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        by_hand = MESHC.parent / "transfers_mpi"
        output_of("cmake", "--build", MESHC.parent, "--target", by_hand.name)
        print(cpu_name())
        print_header(["Transfer (µs)", "meshc best", "median", "By hand best", "median", "Ratio"])
        for case in CASES:
            if options.case and case.name not in options.case:
                continue
            long, short, theirs = [], [], []
            for _ in range(options.turns):
                long.append(chain_microseconds(case, SHORT_CHAIN + case.hops, folder))
                short.append(chain_microseconds(case, SHORT_CHAIN, folder))
                words = [by_hand, case.kind, case.size, case.hops, ROUNDS]
                theirs.append(float(output_of(*MPIRUN, *words)))
            best = (min(long) - min(short)) / case.hops
            median = (statistics.median(long) - statistics.median(short)) / case.hops
            cells = [best, median, min(theirs), statistics.median(theirs), best / min(theirs)]
            print_row([case.name, *(f"{x:.2f}" for x in cells)])


if __name__ == "__main__":
    main()
