"""Times 8-bit models against ONNX Runtime, and compares each one's error against the f32 model.

    python bench/eight_bit.py
    python bench/eight_bit.py --models minilm --threads 1 --batches 1 8

minilm     The published model_quantized.onnx: dynamic quantisation. It is downloaded.
qdq        ResNet-18 with random weights, in pairs of QuantizeLinear and DequantizeLinear.
qoperator  The same as QLinearConv and its family.

Floor: 1.0x ONNX Runtime's speed, with at most 1.2x its error.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from common import (
    MESHC,
    ROOT,
    cpu_name,
    interleave,
    ort_session,
    output_of,
    pinned,
    print_header,
    print_row,
    time_calls,
    time_meshc,
)
from models import make_feeds, model_path, save_feeds

TITLES = {"minilm": "MiniLM", "qdq": "ResNet-18, QDQ", "qoperator": "ResNet-18, QOperator"}


def model_paths(name: str, cache: Path) -> tuple[Path, Path]:
    """The 8-bit model, and the one that it was made from."""
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
        return Path(path), model_path(name, cache)
    folder = cache / "resnet18"
    if not (folder / f"{name}.onnx").exists():
        output_of(sys.executable, ROOT / "tools" / "eight_bit_models.py", folder)
    return folder / f"{name}.onnx", folder / "float.onnx"


def compare(args: argparse.Namespace, name: str, batch: int, threads: int, folder: Path) -> None:
    model, original = model_paths(name, args.cache)
    feeds = make_feeds(model, batch)
    options = ["--inputs", save_feeds(feeds, folder), "--threads", threads]
    with pinned(threads):
        session = ort_session(model, threads)
        iterations = max(3, args.iterations // batch)
        times = interleave(
            {
                "meshc": lambda: time_meshc(model, *options, iterations=iterations),
                "ort": lambda: time_calls(lambda: session.run(None, feeds), iterations),
            },
            args.rounds,
        )
        exact = ort_session(original, threads).run(None, feeds)[0]
        output_of(MESHC, "run", model, *options, "--output-dir", folder)
        ours = np.load(folder / f"{session.get_outputs()[0].name}.npy")
        error = np.linalg.norm(ours - exact) / np.linalg.norm(session.run(None, feeds)[0] - exact)
    cells = [f"{ms:.1f}" for t in times.values() for ms in (t.best_ms, t.median_ms)]
    speed_up = times["ort"].best_ms / times["meshc"].best_ms
    print_row([TITLES[name], batch, threads, *cells, f"{speed_up:.2f}x", f"{error:.2f}x"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--batches", nargs="+", type=int, default=[1])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--iterations", type=int, default=30)
    parser.add_argument("--cache", type=Path, default=ROOT / ".cache" / "models")
    args = parser.parse_args()
    print(cpu_name())
    columns = ["meshc best", "median", "ONNX Runtime best", "median", "Speed-up", "Error"]
    print_header(["Model (ms)", "Batch", "Threads", *columns])
    with tempfile.TemporaryDirectory() as folder:
        for name in args.models:
            for batch in args.batches:
                for threads in args.threads:
                    compare(args, name, batch, threads, Path(folder))


if __name__ == "__main__":
    main()
