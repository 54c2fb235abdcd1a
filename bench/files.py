"""Runs a stencil from one .npy file to another on four pretend hosts (tests/hosts.sh; needs root).

Gives each rank's peak resident memory and the bytes that its link has received, first with shared
files and then without. Samples of the result, among them the rows at every cut, are compared with
NumPy's. It needs twice the grid's size both in memory and on disk.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from common import MESHC, ROOT, cpu_name, output_of, print_header, print_row

RANKS, COLUMNS = 4, 32768
ROWS_AT_ONCE, SAMPLES = 512, 64

PROGRAM = f"""
mesh @m [x={RANKS}] devices {list(range(RANKS))}
func @main(%grid: f32[rows,{COLUMNS}], %steps: i64[] = i64[] [STEPS]) {{
  %zero = Constant() {{value = i64[] [0]}}
  %axes = Constant() {{value = i64[2] [0, 1]}}
  %taps = Constant() {{value = f32[1,1,3,3] [0, 0.25, 0, 0.25, 0, 0.25, 0, 0.25, 0]}}
  %image = Unsqueeze(%grid, %axes)
  %last = for(%zero, %steps, %image) (%step: i64[], %u: f32[1,1,rows,{COLUMNS}]) {{
    %next = Conv(%u, %taps) {{pads = [1, 1, 1, 1]}} : <_, _, x, _>
    yield %next
  }}
  %result = Squeeze(%last, %axes)
  return %result
}}"""

# Each rank runs inside this, which leaves its peak in the folder that it is given.
RANK = """
import os, resource, subprocess, sys
status = subprocess.call(sys.argv[2:], close_fds=False)
rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]
with open(f"{sys.argv[1]}/peak{rank}", "w") as file:
    print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=file)
sys.exit(status)
"""


def make_grid(path: Path, rows: int) -> None:
    """Whole numbers, so that a few steps are exact."""
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, COLUMNS)}
        np.lib.format.write_array_header_1_0(file, header)
        for first in range(0, rows, ROWS_AT_ONCE):
            shape = (min(ROWS_AT_ONCE, rows - first), COLUMNS)
            rng.integers(256, size=shape, dtype=np.uint8).astype(np.float32).tofile(file)


def check_samples(source: Path, result: Path, steps: int) -> int:
    grid, got = np.load(source, mmap_mode="r"), np.load(result, mmap_mode="r")
    rows = len(grid)
    if got.shape != grid.shape:
        raise SystemExit(f"the result is {got.shape}, not {grid.shape}")
    cuts = [rows * rank // RANKS + near for rank in range(RANKS + 1) for near in range(-4, 4)]
    chosen = {*np.clip(cuts, 0, rows - 1), *np.random.default_rng(1).integers(rows, size=SAMPLES)}
    for row in sorted(chosen):
        first = max(row - steps, 0)
        band = np.array(grid[first : row + steps + 1])
        for _ in range(steps):
            p = np.pad(band, 1)
            band = (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]) / 4
        if not np.allclose(got[row], band[row - first], rtol=1e-6, atol=0):
            raise SystemExit(f"row {row} differs from NumPy's")
    return len(chosen)


def run_job(folder: Path) -> None:
    """On the first host. Prints the seconds, and the bytes that each host has received."""
    work = folder / "work"
    rank = [sys.executable, "-S", "-c", RANK, folder, MESHC, "run", work / "stencil.meshir"]
    files = ["--input", f"grid={work}/grid.npy", "--output-dir", work / "out"]
    start = time.perf_counter()
    output_of("mpirun", "-np", RANKS, *rank, *files, "--threads", 1)
    seconds = time.perf_counter() - start
    received = []
    for host in range(1, RANKS + 1):
        link = output_of(
            "ip", "-n", f"{os.environ['HOSTS_NS']}h{host}", "-j", "-s", "link", "show", "eth0"
        )
        received.append(json.loads(link)[0]["stats64"]["rx"]["bytes"])
    print(json.dumps([seconds, received]))


def measure(folder: Path, files: str, steps: int) -> None:
    work = folder / "work"
    job = [f"{ROOT}/tests/hosts.sh", str(RANKS), sys.executable, __file__, "--job", str(folder)]
    own = {"OWN": str(work) if files == "own" else ""}
    output = subprocess.run(job, env=os.environ | own, stdout=subprocess.PIPE, check=True).stdout
    seconds, received = json.loads(output)
    peaks = [int((folder / f"peak{rank}").read_text()) for rank in range(RANKS)]
    checked = check_samples(work / "grid.npy", work / "out" / "result.npy", steps)
    (work / "out" / "result.npy").unlink()
    print_row(
        [
            files,
            f"{seconds:.1f}",
            ", ".join(f"{peak / 1e6:.0f}" for peak in peaks),
            f"{peaks[0] / min(peaks[1:]):.2f}",
            ", ".join(f"{count / 1e6:.2f}" for count in received),
            checked,
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=6, help="of the grid (default 6)")
    parser.add_argument("--steps", type=int, default=4, help="of the stencil (default 4)")
    parser.add_argument("--files", choices=["shared", "own"], help="only this case")
    parser.add_argument("--folder", type=Path, help="for the files (default: a temporary one)")
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        run_job(args.job)
        return
    rows = round(args.gigabytes * 1e9 / (4 * COLUMNS))
    halos = 2 * args.steps * 4 * COLUMNS
    print(f"{cpu_name()}: f32[{rows},{COLUMNS}], {args.steps} steps, {RANKS} ranks")
    print(f"The halos of a rank between two others are {halos / 1e6:.2f} MB.")
    with tempfile.TemporaryDirectory(prefix="meshc-bench-", dir=args.folder) as name:
        folder = Path(name).resolve()
        (folder / "work").mkdir()
        (folder / "work" / "stencil.meshir").write_text(PROGRAM.replace("STEPS", str(args.steps)))
        make_grid(folder / "work" / "grid.npy", rows)
        columns = ["Peak by rank, MB", "Rank 0's over the least", "Received by host, MB"]
        print_header(["Files", "Seconds", *columns, "Rows checked"])
        for files in [args.files] if args.files else ["shared", "own"]:
            measure(folder, files, args.steps)


if __name__ == "__main__":
    main()
