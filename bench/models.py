"""Times whole models on one rank beside ONNX Runtime, on the same cores, and prints tables.

    python bench/models.py                  # everything
    python bench/models.py speed --models minilm --threads 1

MiniLM is downloaded. The others have random weights, and are exported with PyTorch on first use.
Each model's outputs are compared with ONNX Runtime's before it is timed. Speed-ups compare best
times.
"""

from __future__ import annotations

import argparse
import functools
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from common import (
    MESHC,
    ROOT,
    cpu_name,
    interleave,
    meshc_json,
    ort_session,
    output_of,
    pinned,
    print_header,
    print_row,
    time_calls,
    time_meshc,
)

Feeds = dict[str, NDArray[np.generic]]
TITLES = {"minilm": "MiniLM", "bert": "BERT-base", "gpt2": "GPT-2", "resnet": "ResNet-50"}
LENGTH = 128

FIRST_ANSWER = """
import sys, numpy, onnxruntime
settings = onnxruntime.SessionOptions()
settings.intra_op_num_threads = int(sys.argv[4])
session = onnxruntime.InferenceSession(sys.argv[1], settings, providers=["CPUExecutionProvider"])
numpy.save(sys.argv[3] + "/output.npy", session.run(None, dict(numpy.load(sys.argv[2])))[0])
"""


def model_path(name: str, cache: Path) -> Path:
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    path = cache / f"{name}-full-dynamo" / "model.onnx"
    if not path.exists():
        options = ["--size", "full", "--exporter", "dynamo", "--output-dir", cache]
        output_of(sys.executable, ROOT / "tools" / "export_models.py", *options, name)
    return path


def make_feeds(model: Path, batch: int) -> Feeds:
    rng = np.random.default_rng(0)
    feeds: Feeds = {}
    for argument in onnx.load(model, load_external_data=False).graph.input:
        if argument.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            feeds[argument.name] = rng.standard_normal((batch, 3, 224, 224), np.float32)
        elif argument.name == "input_ids":
            feeds[argument.name] = rng.integers(1000, 30000, (batch, LENGTH))
        else:
            feeds[argument.name] = np.full((batch, LENGTH), int(argument.name == "attention_mask"))
    return feeds


def save_feeds(feeds: Feeds, folder: Path) -> Path:
    path = folder / "inputs.npz"
    np.savez(path, allow_pickle=False, **feeds)
    return path


def compare_speed(args: argparse.Namespace, model: Path, batch: int, threads: int) -> list[float]:
    """The best and the median milliseconds of meshc, then those of ONNX Runtime."""
    feeds = make_feeds(model, batch)
    options = ["--inputs", save_feeds(feeds, args.folder), "--threads", threads]
    with pinned(threads):
        session = ort_session(model, threads)
        output_of(MESHC, "run", model, *options, "--output-dir", args.folder)
        for output, expected in zip(session.get_outputs(), session.run(None, feeds), strict=True):
            actual = np.load(args.folder / f"{output.name}.npy")
            np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
        times = interleave(
            {
                "meshc": lambda: time_meshc(model, *options, iterations=args.iterations),
                "ort": lambda: time_calls(lambda: session.run(None, feeds), args.iterations),
            },
            args.rounds,
        )
    return [ms for timing in times.values() for ms in (timing.best_ms, timing.median_ms)]


def speed(args: argparse.Namespace) -> None:
    columns = ["meshc best", "median", "ONNX Runtime best", "median", "Speed-up"]
    print_header(["Model (ms)", "Input", "Threads", *columns])
    for name in args.models:
        model = model_path(name, args.cache)
        for batch in args.batches:
            size = f"batch {batch}" if name == "resnet" else f"{batch}x{LENGTH}"
            for threads in args.threads:
                ms = compare_speed(args, model, batch, threads)
                cells = [f"{value:.1f}" for value in ms]
                print_row([TITLES[name], size, threads, *cells, f"{ms[2] / ms[0]:.2f}x"])


def peak(args: argparse.Namespace) -> None:
    """BERT-base's matrix products as a share of what one core's FMA units can do."""
    layers, width, batch = 12, 768, 8
    flops = layers * batch * LENGTH * (24 * width * width + 4 * LENGTH * width)
    model, program = model_path("bert", args.cache), MESHC.parent / "fma_peak"
    output_of("cmake", "--build", program.parent, "--target", program.name)
    options = ["--inputs", save_feeds(make_feeds(model, batch), args.folder), "--threads", 1]
    with pinned(1):
        limit = float(output_of(program))
        timing = time_meshc(model, *options, iterations=args.rounds * args.iterations)
    rate = flops / timing.best_ms / 1e6
    print_header(["Model", "GFLOP/s", "FMA peak", "Share"])
    print_row([f"BERT-base, 8x{LENGTH}, 1 thread", f"{rate:.1f}", limit, f"{rate / limit:.0%}"])


def start(args: argparse.Namespace) -> None:
    """A whole process, from the model's file to the first answer on disk, with a warm cache."""
    model = model_path("minilm", args.cache)
    inputs = save_feeds(make_feeds(model, 1), args.folder)
    print_header(["First answer (best ms)", "Threads", "meshc", "ONNX Runtime", "Speed-up"])
    for threads in args.threads:
        options = ["--inputs", inputs, "--threads", threads, "--output-dir", args.folder]
        ours = functools.partial(output_of, MESHC, "run", model, *options)
        theirs = functools.partial(
            output_of, sys.executable, "-c", FIRST_ANSWER, model, inputs, args.folder, threads
        )
        turns = {
            "meshc": functools.partial(time_calls, ours, args.iterations),
            "ort": functools.partial(time_calls, theirs, args.iterations),
        }
        with pinned(threads):
            meshc, ort = (t.best_ms for t in interleave(turns, args.rounds).values())
        cells = [f"{meshc:.0f}", f"{ort:.0f}", f"{ort / meshc:.2f}x"]
        print_row([f"MiniLM, 1x{LENGTH}", threads, *cells])


def memory(args: argparse.Namespace) -> None:
    """One layer of causal attention with a padding mask, spelt out as exporters do."""
    program = ROOT / "bench" / "attention.meshir"
    print_header(["Attention, 12 heads of 64", "Planned peak (MiB)", "Scores alone (MiB)", "ms"])
    for length in [512, 5120]:
        options = ["--dim", f"seq={length}", "--threads", 1]
        planned = meshc_json("explain", program, *options)["ranks"][0]["peak_bytes"]
        with pinned(1):
            timing = time_meshc(program, *options, "--random-inputs", iterations=args.iterations)
        sizes = [f"{size / 2**20:.1f}" for size in (planned, 12 * length * length * 4)]
        print_row([f"{length} tokens", *sizes, f"{timing.best_ms:.1f}"])


def model_options(description: str, rounds: int, iterations: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", nargs="*", help="default: all")
    parser.add_argument("--models", nargs="*", choices=TITLES, default=list(TITLES))
    parser.add_argument("--rounds", type=int, default=rounds, help="turns that each side takes")
    parser.add_argument("--iterations", type=int, default=iterations, help="timed runs in a turn")
    parser.add_argument("--cache", type=Path, default=ROOT / ".cache" / "models")
    return parser


def print_tables(
    parser: argparse.ArgumentParser, printers: Sequence[Callable[[argparse.Namespace], None]]
) -> None:
    """Runs the printers that the command line names, with a scratch folder in `args.folder`."""
    tables = {printer.__name__: printer for printer in printers}
    args = parser.parse_args()
    if unknown := [name for name in args.tables if name not in tables]:
        parser.error(f"unknown table {unknown[0]}; choose from {', '.join(tables)}")
    print(cpu_name())
    with tempfile.TemporaryDirectory() as folder:
        args.folder = Path(folder)
        for name in args.tables or tables:
            tables[name](args)


def main() -> None:
    parser = model_options(__doc__, rounds=4, iterations=5)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    print_tables(parser, [speed, peak, start, memory])


if __name__ == "__main__":
    main()
