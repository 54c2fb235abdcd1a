"""Times ONNX decoders beside ONNX Runtime, on the same cores, and prints tables.

    python bench/decoding.py                # everything
    python bench/decoding.py speed --cores 1 --rounds 20
    python bench/decoding.py speed --bits 32 --other OLD/meshc     # also beside another build

The published weights are downloaded and exported on first use. GPT-2 is timed from its first token
through 128 more, which leaves out loading and the prompt, and every f32 run must give ONNX
Runtime's tokens. SmolLM2-135M, in 4 bits from the builder of onnxruntime-genai, is timed on a
prompt of 512 and on the 128 tokens after it. Speed-ups compare best runs.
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
SMOL_LM, LONG_PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", 512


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


def generate(
    model: Path, prompt: Sequence[int], count: int, *options: object, program: Path = MESHC
) -> list[Any]:
    with tempfile.NamedTemporaryFile("w") as file:
        print(*prompt, file=file, flush=True)
        words = ["--prompt-ids", file.name, "--max-tokens", count, "--json", *options]
        return [
            json.loads(line) for line in output_of(program, "generate", model, *words).splitlines()
        ]


def time_meshc(
    model: Path, options: Sequence[object], expected: list[int] | None, program: Path
) -> Timing:
    steps = generate(model, PROMPT, TOKENS + 1, *options, program=program)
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
        for bits in args.bits:
            run = functools.partial(time_meshc, halved, options, None)
            if bits == 32:
                run = functools.partial(time_meshc, model, options, expected)
            contenders[f"{name} {bits}"] = functools.partial(run, MESHC)
            if args.other:
                contenders[f"{name} {bits} other"] = functools.partial(run, args.other)
    probe = ["env", f"OMP_NUM_THREADS={cores}", MESHC.parent / "memory_peak"]
    contenders["gigabyte"] = lambda: Timing(*[1e3 / float(output_of(*probe))] * 2)
    times = interleave(contenders, args.rounds)
    bandwidth = 1e3 / times["gigabyte"].best_ms

    def speeds(name: str) -> str:
        return f"{rate(times[name].best_ms):.1f} ({rate(times[name].median_ms):.1f})"

    for name in setups:
        for bits in args.bits:
            peer = "ort" if bits == 32 or 32 not in args.bits else f"{name} 32"
            best = times[f"{name} {bits}"].best_ms
            limit = bandwidth * 1e9 / (WEIGHTS_READ * bits // 8 + MEAN_CACHE_BYTES)
            against = "ONNX Runtime" if peer == "ort" else "32 bits"
            other = f"{name} {bits} other"
            print_row(
                [
                    name,
                    bits,
                    speeds(f"{name} {bits}"),
                    speeds("ort") if bits == 32 else "",
                    f"{times[peer].best_ms / best:.2f}x {against}",
                    f"{rate(best) / limit:.0%} of {bandwidth:.1f} GB/s",
                    *([speeds(other), f"{times[other].best_ms / best:.2f}x"] if args.other else []),
                ]
            )


def speed(args: argparse.Namespace) -> None:
    """Tokens a second, best (median), and the share of what memory bandwidth allows."""
    output_of("cmake", "--build", MESHC.parent, "--target", "memory_peak")
    columns = [
        "GPT-2: ranks x threads",
        "Bits",
        "meshc",
        "ONNX Runtime",
        "Speed-up",
        "Of the limit",
    ]
    print_header(columns + (["Other build", "Speed-up"] if args.other else []))
    for cores in args.cores:
        with pinned(cores):
            compare_on(cores, args)


def genai_folder(cache: Path) -> Path:
    folder = cache / "smollm2-genai-int4"
    if not (folder / "genai_config.json").exists():
        options = ["-m", SMOL_LM, "-o", folder, "-p", "int4", "-e", "cpu", "-c", cache / "genai"]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        output_of(*builder, *options, "--extra_options", "hf_token=false")
    return folder


def genai_runner(folder: Path, threads: int, prompt: list[int]) -> Callable[[], list[float]]:
    """Its runs give the milliseconds for the prompt with its token, and for the other tokens."""
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    settings = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": settings}}))
    model = og.Model(config)

    def run() -> list[float]:
        parameters, length = og.GeneratorParams(model), len(prompt) + TOKENS + 2
        parameters.set_search_options(min_length=length, max_length=length)
        generator, times = og.Generator(model, parameters), [time.perf_counter()]
        generator.append_tokens(prompt)
        for _ in range(TOKENS + 1):
            generator.generate_next_token()
            times.append(time.perf_counter())
        return [1e3 * (times[1] - times[0]), 1e3 * (times[-1] - times[1])]

    return run


def compare_with_genai(cores: int, args: argparse.Namespace) -> None:
    folder = genai_folder(args.cache)
    prompt = np.random.default_rng(0).integers(100, 40_000, LONG_PROMPT).tolist()

    def ours() -> list[float]:
        steps = generate(
            folder / "model.onnx", prompt, TOKENS + 1, "--threads", cores, "--ignore-end-tokens"
        )
        return [steps[0]["prompt_ms"], steps[-1]["ms"] - steps[0]["ms"]]

    theirs = genai_runner(folder, cores, prompt)
    times = np.array([[ours(), theirs()] for _ in range(args.rounds)])
    rates = 1e3 * np.array([LONG_PROMPT, TOKENS]) / times
    best, median = rates.max(axis=0), np.median(rates, axis=0)
    for part, work in enumerate([f"A prompt of {LONG_PROMPT}", "Decoding"]):
        cells = [f"{best[side, part]:.0f} ({median[side, part]:.0f})" for side in (0, 1)]
        print_row([work, cores, *cells, f"{best[0, part] / best[1, part]:.2f}x"])


def genai(args: argparse.Namespace) -> None:
    """Tokens a second, best (median)."""
    print_header(["SmolLM2-135M, 4 bits", "Threads", "meshc", "onnxruntime-genai", "Speed-up"])
    for cores in args.cores:
        with pinned(cores):
            compare_with_genai(cores, args)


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
    parts = {"speed": speed, "genai": genai, "traffic": traffic}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=parts, help="default: all")
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender")
    parser.add_argument("--bits", type=int, nargs="+", choices=[32, 16], default=[32, 16])
    parser.add_argument("--other", type=Path, help="another meshc, to time GPT-2 with as well")
    parser.add_argument("--cache", type=Path, default=ROOT / ".cache" / "models")
    args = parser.parse_args()
    print(f"{cpu_name()}; {TOKENS} tokens")
    for name in [args.part] if args.part else parts:
        parts[name](args)
    return 0


if __name__ == "__main__":
    sys.exit(main())
