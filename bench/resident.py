"""Resident memory of quantised models, over the bytes of their files, loading included.

    python bench/resident.py [MODEL.gguf...] [--ranks 1,2] [--split tensor]

Each model computes the logits of one token. The figure is the sum of the ranks' high-water marks,
less that of a program without weights on as many ranks.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from common import MESHC, ROOT, output_of, print_header, print_row
from gguf_models import model_file

# Stands between mpirun and a rank, and prints the rank's high-water mark in KiB.
WATCHER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL, close_fds=False)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""
NO_WEIGHTS = "func @main(%x: f32[batch,seq]) {\n  %y = Neg(%x)\n  return %y\n}\n"


def peak_bytes(model: Path, ranks: int, split: str) -> int:
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", ranks]
    run = [MESHC, "run", model, "--random-inputs", "--dim=batch=1", "--dim=seq=1", "--threads=1"]
    marks = output_of(*launcher, sys.executable, "-S", "-c", WATCHER, *run, "--split", split)
    return 1024 * sum(map(int, marks.split()))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "models", nargs="*", type=Path, help="default: 1.1B random weights in Q4_K_M"
    )
    parser.add_argument("--ranks", default="1,2")
    parser.add_argument("--split", default="tensor")
    args = parser.parse_args()
    models = args.models or [model_file(ROOT / ".cache" / "models", "random-1.1b", "Q4_K_M")]
    print_header(["Model", "Ranks", "File, MiB", "Resident, MiB", "Ratio"])
    with tempfile.TemporaryDirectory() as folder:
        empty = Path(folder) / "empty.meshir"
        empty.write_text(NO_WEIGHTS)
        for ranks in map(int, args.ranks.split(",")):
            idle = peak_bytes(empty, ranks, args.split)
            for model in models:
                size, held = model.stat().st_size, peak_bytes(model, ranks, args.split) - idle
                print_row([model.stem, ranks, size >> 20, held >> 20, f"{held / size:.2f}"])


if __name__ == "__main__":
    main()
