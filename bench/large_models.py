"""Language models that are larger than one rank's memory.

    python bench/large_models.py [run] [predict]

`run` decodes with a random model of 8.5 GB on 5 ranks that may each use 2.2 GB. It needs 12 GB of
memory, and deletes its file afterwards. `predict` asks `meshc explain` about a model of 70 billion
weights on 4 and 8 hosts, from a file that takes no room.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from common import MESHC, cpu_name, meshc_json, print_header, print_row
from gguf_models import FOLDER, write_random

RANKS, LIMIT_BYTES = 5, 2_200_000_000
THREADS, HOST_GBPS = 8, 48  # Of a predicted host: its cores, and the bandwidth of its memory.
NETWORKS = {"1 Gbit/s": (0.117, 100), "10 Gbit/s": (1.1, 25)}  # GB/s, and microseconds.


def note_peaks(pid: int, peaks: dict[int, int]) -> None:
    """Of the resident memory of a process and its descendants, in bytes."""
    with contextlib.suppress(OSError, IndexError):
        status = Path(f"/proc/{pid}/status").read_text()
        peaks[pid] = 1024 * int(status.split("VmHWM:")[1].split()[0])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                note_peaks(int(child), peaks)


def run(folder: Path) -> None:
    model, prompt = folder / "model.gguf", folder / "prompt.txt"
    write_random(model, "random-8b", "Q8_0")
    prompt.write_text("5 6 7 8")
    print(f"\n{model.stat().st_size / 1e9:.2f} GB on {RANKS} ranks, on {cpu_name()}")
    print_header(["Split", "Largest rank, GB", "First token, s", "Later ones, ms", "Tokens"])
    for split in ["tensor", "pipeline"]:
        command = [MESHC, "generate", model, "--prompt-ids", prompt, "--max-tokens", 6, "--json"]
        command += ["-n", RANKS, "--threads", 1, "--split", split, "--memory-limit", LIMIT_BYTES]
        peaks: dict[int, int] = {}
        with subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE) as process:
            while process.poll() is None:
                note_peaks(process.pid, peaks)
                time.sleep(0.1)
            lines = [json.loads(line) for line in process.communicate()[0].splitlines()]
        if process.returncode or max(peaks.values()) > LIMIT_BYTES:
            raise SystemExit(f"status {process.returncode}, and peaks of {[*peaks.values()]} bytes")
        times = [line["ms"] for line in lines]
        step = statistics.median(b - a for a, b in itertools.pairwise(times))
        figures = [f"{max(peaks.values()) / 1e9:.2f}", f"{times[0] / 1e3:.1f}", f"{step:.0f}"]
        print_row([split, *figures, " ".join(str(line["token"]) for line in lines)])


def predict(folder: Path) -> None:
    model, mesh = folder / "sparse.gguf", folder / "hosts.textproto"
    write_random(model, "random-70b", "Q4_K_M", sparse=True)
    print(f"\nPredicted, not measured: {model.stat().st_size / 1e9:.1f} GB in Q4_K_M, on hosts")
    print(f"of {THREADS} cores and {HOST_GBPS} GB/s, for one sequence")
    print_header(["Hosts", "Network", "Split", "GB a host", "A token, ms", "A prompt of 512, s"])
    for hosts in 4, 8:
        for network, (gbps, latency) in NETWORKS.items():
            costs = f"memory_gbps: {HOST_GBPS / THREADS} network_gbps: {gbps}"
            lines = [f"host {{ ranks: {rank} }}" for rank in range(hosts)]
            mesh.write_text(
                "\n".join([*lines, f"costs {{ {costs} network_latency_us: {latency} }}"])
            )
            for split in ["tensor", "pipeline"]:
                words = ["-n", hosts, "--threads", THREADS, "--split", split, "--mesh", mesh]
                token, prompt = (
                    meshc_json("explain", model, *words, "--dim", "batch=1", "--dim", f"seq={seq}")
                    for seq in (1, 512)
                )
                peak = max(rank["peak_bytes"] for rank in prompt["ranks"]) / 1e9
                times = [f"{token['predicted_ms']:.0f}", f"{prompt['predicted_ms'] / 1e3:.1f}"]
                print_row([hosts, network, split, f"{peak:.1f}", *times])


def main() -> None:
    parts = {"run": run, "predict": predict}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="default: both")
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in parser.parse_args().parts or parts:
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
