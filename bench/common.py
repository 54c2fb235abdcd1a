"""What the benchmarks share: pinning, timing meshc and its peers side by side, and tables."""

from __future__ import annotations

import contextlib
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
MESHC = Path(os.environ.get("MESHC", ROOT / "build" / "meshc"))
ALL_CORES = os.sched_getaffinity(0)


@dataclass(frozen=True)
class Timing:
    best_ms: float
    median_ms: float


def cpu_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return os.uname().machine


def physical_cores() -> list[int]:
    """One hardware thread of each core that this process may use."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(cores.values())


@contextlib.contextmanager
def pinned(n_cores: int) -> Iterator[None]:
    """Keeps this thread, and the threads and processes that it starts, on so many cores."""
    before, cores = os.sched_getaffinity(0), physical_cores()
    if n_cores > len(cores):
        raise SystemExit(f"{n_cores} cores are needed, but there are only {len(cores)}")
    os.sched_setaffinity(0, cores[-n_cores:])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def output_of(*command: object) -> str:
    """Runs a command. If it fails, the benchmark ends with its message."""
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{' '.join(words)} failed:\n{result.stderr}")
    return result.stdout


def meshc_json(*words: object) -> Any:
    return json.loads(output_of(MESHC, *words, "--json"))


def time_meshc(model: Path, *options: object, iterations: int) -> Timing:
    report = meshc_json("bench", model, *options, "--iterations", iterations)
    return Timing(report["min_ms"], report["median_ms"])


def time_calls(call: Callable[[], object], iterations: int) -> Timing:
    """Times `call` after one warm-up."""
    call()
    times = []
    for _ in range(iterations):
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return Timing(min(times), statistics.median(times))


def interleave(contenders: Mapping[str, Callable[[], Timing]], rounds: int) -> dict[str, Timing]:
    """Lets the contenders take turns, so that a busy spell of the machine hits them all.

    Gives each one's best time, and the median of its rounds' medians.
    """
    turns: dict[str, list[Timing]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            turns[name].append(contender())
    return {
        name: Timing(
            min(t.best_ms for t in timings), statistics.median(t.median_ms for t in timings)
        )
        for name, timings in turns.items()
    }


def take_turns(
    sessions: Sequence[Any], requests: Sequence[Any], per_turn: int
) -> tuple[list[list[float]], list[list[Any]]]:
    """Gives each session's milliseconds for each request, and its answers.

    Threads and ranks spin for a while after their work, so there is a rest before each turn.
    """
    times: list[list[float]] = [[] for _ in sessions]
    answers: list[list[Any]] = [[] for _ in sessions]
    for first in range(0, len(requests), per_turn):
        for session, own_times, own_answers in zip(sessions, times, answers, strict=True):
            time.sleep(0.25 if len(os.sched_getaffinity(0)) > 1 else 0)
            for feeds in requests[first : first + per_turn]:
                start = time.perf_counter()
                own_answers.append(session.run(None, feeds))
                own_times.append(1e3 * (time.perf_counter() - start))
    return times, answers


def ort_session(model: Path, threads: int) -> Any:
    """ONNX Runtime with all its graph optimisations. Make it while pinned."""
    # First imported on fewer cores than there are, it runs 8-bit models about 40% slower.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, ALL_CORES)
    import onnxruntime

    os.sched_setaffinity(0, cores)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 3
    # Its threads spin within a run as usual, but not into the next contender's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(str(model), settings, providers=["CPUExecutionProvider"])


def print_row(cells: Sequence[object]) -> None:
    print("| " + " | ".join(str(cell) for cell in cells) + " |", flush=True)


def print_header(cells: Sequence[str]) -> None:
    """Starts a Markdown table, whose rows can then be printed as they are measured."""
    print()
    print_row(cells)
    print("|" + "---|" * len(cells))
