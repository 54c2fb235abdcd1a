"""Times `meshc run --batch-size` beside `meshc bench`, and measures its memory. Prints tables.

    python bench/streaming.py            # everything
    python bench/streaming.py speed

speed    rows per second from files to files on disk, beside those of one batch in memory; floor 95%
memory   each rank's peak resident memory for ten times the rows; at most 1.1 times as much

A turn of `meshc bench` times as many runs as the stream has batches, and counts by their median.
Each side's best turn is compared. MiniLM is downloaded, and has mean pooling appended.
"""

from __future__ import annotations

import argparse
import functools
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common import (
    MESHC,
    ROOT,
    Timing,
    interleave,
    output_of,
    pinned,
    print_header,
    print_row,
    time_meshc,
)
from models import Feeds, make_feeds, model_path, print_tables
from sharding import MIB, peak_resident

WIDTH, LAYERS = 1024, 4
JOBS = {"1 rank": 1, "2 stages": 2}


@dataclass(frozen=True)
class Task:
    title: str
    model: Path
    options: list[object]
    batch: Feeds
    batches: int  # In a turn.

    @property
    def batch_size(self) -> int:
        return len(next(iter(self.batch.values())))

    def save(self, folder: Path, batches: int) -> Path:
        folder.mkdir(exist_ok=True)
        for name, array in self.batch.items():
            np.save(folder / f"{name}.npy", np.concatenate([array] * batches))
        return folder

    def inputs(self, folder: Path) -> list[object]:
        return [f"--input={name}={folder / name}.npy" for name in self.batch]

    def stream_options(self, folder: Path) -> list[object]:
        out = folder / "out"
        return [*self.inputs(folder), "--batch-size", self.batch_size, "--output-dir", out]


def minilm(args: argparse.Namespace) -> Task:
    model = model_path("minilm", args.cache)
    then: list[object] = ["--then", ROOT / "examples" / "mean_pooling.meshir"]
    return Task("MiniLM, 4 x 128 tokens", model, then, make_feeds(model, 4), batches=12)


def perceptron(args: argparse.Namespace, width: int) -> Task:
    """Far less work for each byte that is read and written than an encoder has."""
    rng = np.random.default_rng(0)
    lines = [f"func @main(%x0: f32[batch,{width}]) {{"]
    for i in range(LAYERS):
        np.save(args.folder / f"w{i}.npy", rng.standard_normal((width, width), "f4") / width**0.5)
        lines += [
            f'%w{i} = Constant() {{value = f32[{width},{width}] file "w{i}.npy"}}',
            f"%h{i} = MatMul(%x{i}, %w{i})",
            f"%x{i + 1} = Relu(%h{i})",
        ]
    model = args.folder / "perceptron.meshir"
    model.write_text("\n".join([*lines, f"return %x{LAYERS}", "}"]))
    batch: Feeds = {"x0": rng.standard_normal((64, width), "f4")}
    return Task(f"{LAYERS} layers of {width}, 64 rows", model, [], batch, batches=60)


def job_options(task: Task, ranks: int) -> list[object]:
    return [*task.options, "-n", ranks, "--split", "pipeline", "--threads", 1]


def time_stream(task: Task, ranks: int, data: Path) -> Timing:
    """For one batch. Like `meshc bench`, the last line leaves out compiling and loading."""
    shutil.rmtree(data / "out", ignore_errors=True)  # Else freeing the old outputs is timed too.
    said = output_of(
        MESHC, "run", task.model, *job_options(task, ranks), *task.stream_options(data)
    )
    ms = 1e3 * task.batch_size / float(re.findall(r"([\d.]+) rows/s", said)[0])
    return Timing(ms, ms)


def time_one_batch(task: Task, ranks: int, data: Path) -> Timing:
    options = [*job_options(task, ranks), *task.inputs(data)]
    ms = time_meshc(task.model, *options, iterations=task.batches).median_ms
    return Timing(ms, ms)


def speed(args: argparse.Namespace) -> None:
    print_header(["Model", "Job", "bench, rows/s (median)", "Streamed (median)", "Share"])
    for task in minilm(args), perceptron(args, WIDTH):
        one, many = task.save(args.folder / "one", 1), task.save(args.folder / "many", task.batches)
        for job, ranks in JOBS.items():
            sides = {
                "bench": functools.partial(time_one_batch, task, ranks, one),
                "stream": functools.partial(time_stream, task, ranks, many),
            }
            with pinned(ranks):
                times = interleave(sides, args.rounds)
            scale = 1e3 * task.batch_size
            rates = [f"{scale / t.best_ms:.1f} ({scale / t.median_ms:.1f})" for t in times.values()]
            share = times["bench"].best_ms / times["stream"].best_ms
            print_row([task.title, job, *rates, f"{share:.1%}"])


def memory(args: argparse.Namespace) -> None:
    task, counts = perceptron(args, WIDTH // 4), (500, 5000)
    sizes = [f"{n * task.batch_size} rows, MiB" for n in counts]
    files = [task.save(args.folder / str(n), n) for n in counts]
    print_header(["Job", *sizes, "Largest ratio"])
    for job, ranks in JOBS.items():
        words = [task.model, *job_options(task, ranks)]
        few, many = (
            sorted(peak_resident(args.folder, ranks, *words, *task.stream_options(data)))
            for data in files
        )
        peaks = [", ".join(f"{peak / MIB:.1f}" for peak in side) for side in (few, many)]
        print_row([job, *peaks, f"{max(b / a for a, b in zip(few, many, strict=True)):.3f}"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", nargs="*", help="default: all")
    parser.add_argument("--rounds", type=int, default=20, help="turns that each side takes")
    parser.set_defaults(cache=ROOT / ".cache" / "models")
    print_tables(parser, [speed, memory])


if __name__ == "__main__":
    main()
