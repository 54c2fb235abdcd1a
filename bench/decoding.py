"""Times GPT-2's decoding beside ONNX Runtime with a cache, on the same cores, and prints tables.

    python bench/decoding.py                # everything
    python bench/decoding.py speed --cores 1 --rounds 20

The published weights are downloaded and exported on first use. A run is timed from its first token
through 128 more, so it leaves out loading and the prompt, but not the lowering for a growing cache.
Every f32 run must give ONNX Runtime's tokens. Speed-ups compare best runs.
"""

from __future__ import annotations

import argparse
import functools
import json
import re
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common import (
    MESHC,
    ROOT,
    Timing,
    cpu_name,
    interleave,
    ort_session,
    output_of,
    pinned,
    print_header,
    print_row,
)

# "The quick brown fox jumps over the lazy"
PROMPT = [464, 2068, 7586, 21831, 18045, 625, 262, 16931]
TOKENS = 128
LAYERS, HEADS, WIDTH, VOCABULARY = 12, 12, 768, 50257
WEIGHTS_READ = LAYERS * 12 * WIDTH * WIDTH + VOCABULARY * WIDTH  # Elements, for each token.
MEAN_CACHE_BYTES = 2 * LAYERS * WIDTH * (len(PROMPT) + TOKENS // 2) * 4


def model_paths(cache: Path) -> tuple[Path, Path]:
    """With weights of 32 and of 16 bits."""
    model = cache / "gpt2_past-published-torchscript" / "model.onnx"
    halved = model.with_name("half.onnx")
    if not model.exists():
        options = ["--size", "published", "--exporter", "torchscript", "--output-dir", cache]
        output_of(sys.executable, ROOT / "tools" / "export_models.py", *options, "gpt2_past")
    if not halved.exists():
        output_of(sys.executable, ROOT / "tools" / "halve_weights.py", model, halved)
    return model, halved


def generate(model: Path, prompt: Sequence[int], count: int, *options: object) -> list[Any]:
    with tempfile.NamedTemporaryFile("w") as file:
        print(*prompt, file=file, flush=True)
        words = ["--prompt-ids", file.name, "--max-tokens", count, "--json", *options]
        return [
            json.loads(line) for line in output_of(MESHC, "generate", model, *words).splitlines()
        ]


def time_meshc(model: Path, options: Sequence[object], expected: list[int] | None) -> Timing:
    steps = generate(model, PROMPT, TOKENS + 1, *options)
    if expected and [step["token"] for step in steps] != expected:
        raise SystemExit(f"with {options}, the tokens are not those of ONNX Runtime")
    took = steps[-1]["ms"] - steps[0]["ms"]
    return Timing(took, took)


def decode_with_ort(session: Any) -> tuple[list[int], Timing]:
    """The cache stays in ONNX Runtime's own buffers."""
    from onnxruntime import OrtValue

    wrap = OrtValue.ortvalue_from_numpy
    empty = np.zeros((1, HEADS, 0, WIDTH // HEADS), np.float32)
    cache = {given.name: wrap(empty) for given in session.get_inputs() if "past" in given.name}
    tokens, cached, times = list(PROMPT), 0, []
    for _ in range(TOKENS + 1):
        feeds = cache | {
            "input_ids": wrap(np.array([tokens[cached:]])),
            "attention_mask": wrap(np.ones((1, len(tokens)), np.int64)),
            "position_ids": wrap(np.arange(cached, len(tokens))[None]),
        }
        logits, *present = session.run_with_ort_values(None, feeds)
        cache, cached = dict(zip(cache, present, strict=True)), len(tokens)
        tokens.append(int(logits.numpy()[0, -1].argmax()))
        times.append(1e3 * time.perf_counter())
    return tokens[len(PROMPT) :], Timing(times[-1] - times[0], times[-1] - times[0])


def rate(milliseconds: float) -> float:
    return 1e3 * TOKENS / milliseconds


def compare_on(cores: int, args: argparse.Namespace) -> None:
    model, halved = model_paths(args.cache)
    setups: dict[str, list[object]] = {f"1 x {cores}": ["--threads", cores]}
    if cores > 1:
        setups[f"{cores} x 1, tensor"] = ["-n", cores, "--threads", 1, "--split", "tensor"]
    session = ort_session(model, cores)
    expected = decode_with_ort(session)[0]
    contenders: dict[str, Callable[[], Timing]] = {"ort": lambda: decode_with_ort(session)[1]}
    for name, options in setups.items():
        contenders[f"{name} 32"] = functools.partial(time_meshc, model, options, expected)
        contenders[f"{name} 16"] = functools.partial(time_meshc, halved, options, None)
    probe = ["env", f"OMP_NUM_THREADS={cores}", MESHC.parent / "memory_peak"]
    contenders["gigabyte"] = lambda: Timing(*[1e3 / float(output_of(*probe))] * 2)
    times = interleave(contenders, args.rounds)
    bandwidth = 1e3 / times["gigabyte"].best_ms

    def speeds(name: str) -> str:
        return f"{rate(times[name].best_ms):.1f} ({rate(times[name].median_ms):.1f})"

    for name in setups:
        for bits, peer in (32, "ort"), (16, f"{name} 32"):
            best = times[f"{name} {bits}"].best_ms
            limit = bandwidth * 1e9 / (WEIGHTS_READ * bits // 8 + MEAN_CACHE_BYTES)
            against = "ONNX Runtime" if bits == 32 else "32 bits"
            print_row(
                [
                    name,
                    bits,
                    speeds(f"{name} {bits}"),
                    speeds("ort") if bits == 32 else "",
                    f"{times[peer].best_ms / best:.2f}x {against}",
                    f"{rate(best) / limit:.0%} of {bandwidth:.1f} GB/s",
                ]
            )


def speed(args: argparse.Namespace) -> None:
    """Tokens a second, best (median), and the share of what memory bandwidth allows."""
    output_of("cmake", "--build", MESHC.parent, "--target", "memory_peak")
    print_header(["Ranks x threads", "Bits", "meshc", "ONNX Runtime", "Speed-up", "Of the limit"])
    for cores in args.cores:
        with pinned(cores):
            compare_on(cores, args)


def bytes_sent(model: Path, split: str, count: int) -> int:
    """In a whole job, by Open MPI's own count of messages and collectives."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"enable": 1, "enable_output": 3, "filename": f"{folder}/rank"}
        words = [f"--mca pml_monitoring_{key} {value}" for key, value in settings.items()]
        monitoring = " ".join(["--mca pml ob1,monitoring", *words])
        options = ["-n", 2, "--split", split, "--mpirun-args", monitoring, "--peer-timeout", 3600]
        generate(model, PROMPT, count, *options)
        text = "".join(path.read_text() for path in Path(folder).iterdir())
    return sum(int(sent) for sent in re.findall(r"^[EI]\t\d+\t\d+\t(\d+) bytes", text, re.M))


def traffic(args: argparse.Namespace) -> None:
    """Bytes between two ranks for each token: the difference that 16 more tokens make."""
    model, contexts, more = model_paths(args.cache)[1], [16, 400], 16
    print_header(["Split", *(f"Bytes a token after {context}" for context in contexts)])
    for split in "tensor", "pipeline":
        counts = [context - len(PROMPT) for context in contexts]
        added = [bytes_sent(model, split, n + more) - bytes_sent(model, split, n) for n in counts]
        print_row([split, *(f"{count // more:,}" for count in added)])


def main() -> int:
    parts = {"speed": speed, "traffic": traffic}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=parts, help="default: both")
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=20, help="runs of each contender")
    parser.add_argument("--cache", type=Path, default=ROOT / ".cache" / "models")
    args = parser.parse_args()
    print(f"{cpu_name()}; GPT-2, {TOKENS} tokens")
    for name in [args.part] if args.part else parts:
        parts[name](args)
    return 0


if __name__ == "__main__":
    sys.exit(main())
