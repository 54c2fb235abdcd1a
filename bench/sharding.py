"""Times models split inside a mesh. Prints tables.

    python bench/sharding.py            # everything
    python bench/sharding.py tensor

tensor   BERT-base on 2 ranks beside one rank, PyTorch's DTensor and ONNX Runtime
scaling  predicted times up to 1,024 ranks; nothing is run
large    a generated model of 6 GB on 4 ranks, and each rank's peak resident memory
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from common import (
    MESHC,
    ROOT,
    Timing,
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
from models import LENGTH, make_feeds, model_options, model_path, print_tables, save_feeds

MIB = 2**20


def peak_resident(folder: Path, ranks: int, *words: object) -> list[int]:
    """Each rank's largest resident set in bytes, loading included, as the kernel counts it."""
    report = folder / "resident.txt"
    report.write_text("")
    timed = ["/usr/bin/time", "-f", "%M", "-a", "-o", report, MESHC, "run", *words]
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", ranks]
    output_of(*(launcher if ranks > 1 else []), *timed)
    return [1024 * int(line) for line in report.read_text().split()]


def time_dtensor(iterations: int) -> Timing:
    script = ROOT / "bench" / "dtensor" / "bert.py"
    printed = output_of(sys.executable, script, LENGTH, iterations)  # Gloo prints too.
    return Timing(**json.loads(printed.splitlines()[-1]))


def tensor(args: argparse.Namespace) -> None:
    model = model_path("bert", args.cache)
    feeds = make_feeds(model, 1)
    one = ["--inputs", save_feeds(feeds, args.folder), "--threads", 1]
    two = [*one, "--split", "tensor"]
    runs = args.iterations
    with pinned(2):
        session = ort_session(model, 2)
        times = interleave(
            {
                "meshc, 2 ranks of 1 thread": lambda: time_meshc(
                    model, *two, "-n", 2, iterations=runs
                ),
                "meshc, 1 rank of 1 thread": lambda: time_meshc(model, *one, iterations=runs),
                "DTensor over Gloo, 2 ranks of 1 thread": lambda: time_dtensor(runs),
                "ONNX Runtime, 2 threads": lambda: time_calls(
                    lambda: session.run(None, feeds), runs
                ),
            },
            args.rounds,
        )
    split_ms = next(iter(times.values())).best_ms
    print_header(
        [f"BERT-base, 1x{LENGTH}", "Best ms", "Median ms", "Best time relative to the first row"]
    )
    for name, t in times.items():
        print_row([name, f"{t.best_ms:.1f}", f"{t.median_ms:.1f}", f"{t.best_ms / split_ms:.2f}"])
    whole = peak_resident(args.folder, 1, model, *one)[0]
    part = max(peak_resident(args.folder, 2, model, *two))
    print_header(["Peak resident MiB", "1 rank", "Each of 2, at most", "Share"])
    print_row(["BERT-base", f"{whole / MIB:.0f}", f"{part / MIB:.0f}", f"{part / whole:.2f}"])


def scaling(args: argparse.Namespace) -> None:
    """Hosts of 16 ranks of 1 thread, with the default costs."""
    model = model_path("bert", args.cache)
    inputs = save_feeds(make_feeds(model, 1024), args.folder)
    print_header(
        [f"Ranks (BERT-base, 1024x{LENGTH})", "Split", "Predicted ms", "Predicted speed-up"]
    )
    alone = 0.0
    for ranks in [1, 4, 16, 64, 256, 1024]:
        hosts = [list(range(first, min(first + 16, ranks))) for first in range(0, ranks, 16)]
        mesh = args.folder / "hosts.textproto"
        mesh.write_text("".join(f"host {{ ranks: {host} }}\n" for host in hosts))
        report = meshc_json(
            "explain", model, "--inputs", inputs, "--threads", 1, "-n", ranks, "--mesh", mesh
        )
        ms = report["predicted_ms"]
        alone = alone or ms
        print_row([ranks, report["split"], f"{ms:.0f}", f"{alone / ms:.0f}x"])


def write_large_model(folder: Path, layers: int, width: int) -> Path:
    """Feed-forward blocks with external weights, and in expected.npy their result by NumPy."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4, width), np.float32)
    np.save(folder / "x.npy", x)
    nodes, weights = [], []
    with (folder / "large.data").open("wb") as data:
        for i in range(2 * layers):
            shape = (width, 4 * width) if i % 2 == 0 else (4 * width, width)
            w = (rng.random(shape, np.float32) - np.float32(0.5)) * np.float32(4 / shape[0] ** 0.5)
            weight = TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=shape)
            weight.data_location = TensorProto.EXTERNAL
            for key, value in {
                "location": "large.data",
                "offset": data.tell(),
                "length": w.nbytes,
            }.items():
                weight.external_data.add(key=key, value=str(value))
            w.tofile(data)
            weights.append(weight)
            nodes += [helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"p{i}"])]
            nodes += [helper.make_node("Tanh", [f"p{i}"], [f"x{i + 1}"])]
            x = np.tanh(x @ w)
    np.save(folder / "expected.npy", x)
    ends = [
        [helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, [4, width])]
        for i in (0, 2 * layers)
    ]
    graph = helper.make_graph(nodes, "large", ends[0], ends[1], weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)]), folder / "large.onnx"
    )
    return folder / "large.onnx"


def large(args: argparse.Namespace) -> None:
    layers = 20
    model = write_large_model(args.folder, layers, width=3072)
    size = (args.folder / "large.data").stat().st_size
    print_header(
        [f"Model of {size / 1e9:.2f} GB on 4 ranks", "Peak resident GB of each", "Largest error"]
    )
    for split in ["auto", "pipeline"]:
        options = ["--split", split, "--memory-limit", "1800M", "--output-dir", args.folder]
        peaks = peak_resident(args.folder, 4, model, "--input", f"x0={args.folder}/x.npy", *options)
        error = np.load(args.folder / f"x{2 * layers}.npy") - np.load(args.folder / "expected.npy")
        print_row([split, ", ".join(f"{p / 1e9:.2f}" for p in peaks), f"{np.abs(error).max():.0e}"])
        if not np.abs(error).max() < 1e-4:
            raise SystemExit("the result differs from NumPy's")


def main() -> None:
    parser = model_options(__doc__, rounds=2, iterations=10)
    print_tables(parser, [tensor, scaling, large])


if __name__ == "__main__":
    main()
