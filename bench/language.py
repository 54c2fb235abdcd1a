"""Times language models beside llama.cpp on the same cores and files, and prints tables.

    python bench/language.py --llama BIN    # the quick parts, on the 1.1B model in Q4_0
    python bench/language.py decode prompt --llama BIN --models smollm2-360m --formats Q4_K_M,Q8_0

BIN has llama-bench, llama-batched-bench, llama-perplexity, llama-quantize and ggml-rpc-server,
built for this processor. Speeds are tokens a second: the best, and in brackets the median, of turns
that alternate. They leave out loading and lowering. llama.cpp runs with and without its flash
attention, and the faster counts. The parts on hosts need root, as tests/hosts.sh does.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from common import (
    MESHC,
    ROOT,
    Timing,
    cpu_name,
    interleave,
    output_of,
    physical_cores,
    pinned,
    print_header,
    print_row,
)
from gguf_models import model_file

SHORT_PROMPT, LONG_PROMPT, LONG_CONTEXT = 8, 512, 2048
HOSTS = ["10.77.0.1", "10.77.0.2"]  # In the namespaces of tests/hosts.sh.
RPC_PORT = 50052
LEAST_SAVED = -16  # llama-perplexity raises a logit that lies further below the largest.

Contenders = Mapping[str, Callable[[], Timing]]  # Each gives milliseconds for one token.
RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Bench:
    model: Path
    llama: Path
    tokens: int  # That each sequence decodes in a turn.
    rounds: int
    cores: Sequence[int]
    flash: Sequence[str]


def json_lines(text: str) -> list[Any]:
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def each_of(ms: float, tokens: int) -> Timing:
    return Timing(ms / tokens, ms / tokens)


# ---- meshc


def random_ids(count: int) -> list[int]:
    return [int(id_) for id_ in RANDOM.integers(100, 30000, count)]


@contextlib.contextmanager
def generate_command(b: Bench, prompt: int, tokens: int, *options: object) -> Iterator[list[str]]:
    with tempfile.NamedTemporaryFile("w") as file:
        print(*random_ids(prompt), file=file, flush=True)
        words = ["--prompt-ids", file.name, "--max-tokens", tokens, "--ignore-end-tokens", "--json"]
        yield [str(word) for word in (MESHC, "generate", b.model, *words, *options)]


def generate(b: Bench, prompt: int, tokens: int, *options: object) -> list[Any]:
    with generate_command(b, prompt, tokens, *options) as command:
        return json_lines(output_of(*command))


def our_decoding(b: Bench, context: int, *options: object) -> Timing:
    steps = generate(b, context, b.tokens + 2, *options)
    return each_of(steps[-1]["ms"] - steps[1]["ms"], b.tokens)


def our_prompt(b: Bench, *options: object) -> Timing:
    return each_of(generate(b, LONG_PROMPT, 1, *options)[0]["prompt_ms"], LONG_PROMPT)


def our_batch(b: Bench, count: int, *options: object) -> Timing:
    """From the first token of any sequence to the last."""
    with tempfile.NamedTemporaryFile("w") as file:
        for _ in range(count):
            request = {"ids": random_ids(SHORT_PROMPT), "max_tokens": b.tokens + 1}
            print(json.dumps(request), file=file, flush=True)
        words = ["--prompts", file.name, "--ignore-end-tokens", "--json", *options]
        lines = json_lines(output_of(MESHC, "generate", b.model, *words))
    took = max(line["ms"] for line in lines) - min(line["first_ms"] for line in lines)
    return each_of(took, count * b.tokens)


def our_start(b: Bench, *options: object) -> Timing:
    with generate_command(b, SHORT_PROMPT, 1, *options) as command:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            if not process.stdout.readline():
                raise SystemExit(f"{' '.join(command)} gave no token")
            return each_of(1e3 * (time.perf_counter() - start), 1)


# ---- llama.cpp


def their_single(b: Bench, prompt: int, tokens: int, *options: object) -> Timing:
    words = ["-m", b.model, "-p", prompt, "-n", tokens, "-r", 1, "-o", "jsonl", *options]
    (result,) = json_lines(output_of(b.llama / "llama-bench", *words))
    return each_of(result["avg_ns"] / 1e6, prompt + tokens)


def their_batch(b: Bench, count: int, *options: object) -> Timing:
    words = ["-m", b.model, "-c", count * 256, "-npp", SHORT_PROMPT, "-ntg", b.tokens]
    words += ["-npl", count, "--output-format", "jsonl", *options]
    (result,) = json_lines(output_of(b.llama / "llama-batched-bench", *words))
    return each_of(1e3, result["speed_tg"])


def their_modes(b: Bench, timer: Callable[..., Timing], *words: object) -> Contenders:
    return {f"flash {f}": functools.partial(timer, b, *words, "-fa", f) for f in b.flash}


# ---- Tables


def speed_text(t: Timing) -> str:
    return f"{1e3 / t.best_ms:.1f} ({1e3 / t.median_ms:.1f})"


def gigabyte_read() -> Timing:
    """By as many threads as this process has cores."""
    threads = f"OMP_NUM_THREADS={len(os.sched_getaffinity(0))}"
    return each_of(1e3 / float(output_of("env", threads, MESHC.parent / "memory_peak")), 1)


def compare(b: Bench, work: str, ours: Contenders, theirs: Contenders, reads: int = 0) -> None:
    """Prints a row with the fastest mode of each side. A token `reads` so many bytes."""
    times = interleave({**ours, **theirs}, b.rounds)
    best = [min(side, key=lambda name: times[name].best_ms) for side in (ours, theirs)]
    cells = [f"{speed_text(times[name])}, {name}".removesuffix(", ") for name in best]
    ratio = times[best[1]].best_ms / times[best[0]].best_ms
    verdict = f"{ratio:.2f}x"
    if reads:
        limit_ms = gigabyte_read().best_ms
        share = reads * 1e-9 * limit_ms / times[best[0]].best_ms
        verdict += f"; {share:.0%} of {1e3 / limit_ms:.1f} GB/s"
    print_row([b.model.stem, work, *cells, verdict])


@functools.cache
def bytes_read(model: Path) -> tuple[int, int]:
    """For each token: of weights, and of the keys and values of one position."""
    tensors = {t.name: t for t in gguf.GGUFReader(model).tensors}
    if "output.weight" in tensors:
        del tensors["token_embd.weight"]
    cached = [t for name, t in tensors.items() if name.endswith(("_k.weight", "_v.weight"))]
    return sum(t.n_bytes for t in tensors.values()), sum(2 * int(t.shape[1]) for t in cached)


def each_count_of_threads(b: Bench) -> Iterator[int]:
    for threads in b.cores:
        with pinned(threads):
            yield threads


def decode(b: Bench, context: int = SHORT_PROMPT) -> None:
    if not (MESHC.parent / "memory_peak").exists():
        output_of("cmake", "--build", MESHC.parent, "--target", "memory_peak")
    weights, position = bytes_read(b.model)
    reads = weights + position * (context + b.tokens // 2)
    for t in each_count_of_threads(b):
        ours = {"": functools.partial(our_decoding, b, context, "--threads", t)}
        theirs = their_modes(b, their_single, 0, b.tokens, "-t", t, "-d", context)
        compare(b, f"Decoding after {context}, {t} threads", ours, theirs, reads)


def prompt(b: Bench) -> None:
    for t in each_count_of_threads(b):
        ours = {"": functools.partial(our_prompt, b, "--threads", t)}
        theirs = their_modes(b, their_single, LONG_PROMPT, 0, "-t", t, "--no-warmup")
        compare(b, f"A prompt of {LONG_PROMPT}, {t} threads", ours, theirs)


def batch(b: Bench, count: int = 16) -> None:
    t = max(b.cores)
    with pinned(t):
        ours = {"": functools.partial(our_batch, b, count, "--threads", t)}
        theirs = their_modes(b, their_batch, count, "-t", t)
        compare(b, f"{count} sequences, {t} threads", ours, theirs)


def ranks(b: Bench) -> None:
    def timer(*options: object) -> Callable[[], Timing]:
        return functools.partial(our_decoding, b, SHORT_PROMPT, *options)

    with pinned(2):
        ours, threads = timer("-n", 2, "--threads", 1), timer("--threads", 2)
        compare(b, "Decoding on 2 ranks", {"": ours}, {"meshc on 2 threads": threads})


@contextlib.contextmanager
def rpc_servers(b: Bench) -> Iterator[str]:
    """One thread on each host. They have no authentication, but nothing leads to these hosts."""
    with contextlib.ExitStack() as stack:
        for host, core in zip(HOSTS, physical_cores()[-2:], strict=True):
            enter = [os.environ["HOSTS_ENTER"], host]
            words = ["taskset", "-c", core, b.llama / "ggml-rpc-server", "-t", 1, "-H", host]
            command = [str(word) for word in (*enter, *words, "-p", RPC_PORT)]
            server = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
            stack.callback(server.kill)
            while not output_of(*enter, "ss", "-Hltn", f"sport = {RPC_PORT}"):
                if server.poll() is not None:
                    raise SystemExit(f"{' '.join(command)} failed")
                time.sleep(0.05)
        yield ",".join(f"{host}:{RPC_PORT}" for host in HOSTS)


def hosts(b: Bench, count: int) -> None:
    """Runs on the first of two hosts."""
    with pinned(2), rpc_servers(b) as servers:
        timer = functools.partial(our_batch, b, count, "-n", 2, "--threads", 1, "--split")
        ours = {split: functools.partial(timer, split) for split in ("tensor", "pipeline")}
        timer = functools.partial(their_batch, b, count, "-t", 1, "--rpc", servers, "-sm")
        theirs = {f"-sm {mode}": functools.partial(timer, mode) for mode in ("layer", "tensor")}
        compare(b, f"2 hosts at 1 Gbit/s, {count} at once", ours, theirs)


def start(b: Bench) -> None:
    t = max(b.cores)
    with pinned(t):
        took = interleave({"": functools.partial(our_start, b, "--threads", t)}, b.rounds + 1)[""]
    seconds = f"{took.best_ms / 1e3:.2f} ({took.median_ms / 1e3:.2f}) s"
    print_row([b.model.stem, f"From start to first token, {t} threads", seconds, "", ""])


def their_log_probabilities(b: Bench, folder: Path, chunks: int) -> tuple[Any, Any]:
    """The tokens of some English, [chunks, length], and what llama.cpp predicts after each of the
    second half but the last. Its file has 16 bits for each, behind an f32 scale and offset."""
    words = ["-f", ROOT / "docs" / "architecture.md", "-c", 256, "--chunks", chunks]
    output_of(
        b.llama / "llama-perplexity", "-m", b.model, *words, "--save-all-logits", folder / "p"
    )
    data = np.fromfile(folder / "p", np.uint8)
    length, vocabulary, _ = data[8:20].view(np.int32)
    ids = data[20:].view(np.int32)[: chunks * length].reshape(chunks, length)
    rows = data[20 + ids.nbytes :].view(np.uint16).reshape(chunks, length // 2 - 1, -1)
    scale, offset = np.split(rows[..., :4].copy().view(np.float32), 2, axis=-1)
    return ids.astype(np.int64), rows[..., 4 : 4 + vocabulary] * scale + offset


def our_log_probabilities(b: Bench, folder: Path, activations: str, isa: str = "") -> Any:
    words = ["--input", f"input_ids={folder / 'ids.npy'}", "--activations", activations]
    output_of("env", f"MESHC_ISA={isa}", MESHC, "run", b.model, *words, "--output-dir", folder)
    logits = np.load(folder / "logits.npy")
    logits = logits[:, logits.shape[1] // 2 : -1].astype(np.float64)
    logits -= logits.max(-1, keepdims=True)
    return np.maximum(logits, LEAST_SAVED) - np.log(np.exp(logits).sum(-1, keepdims=True))


def divergence(b: Bench) -> None:
    """From f32 arithmetic on the same weights. With AMX, prompts are rounded otherwise than single
    tokens are, so meshc runs without it too."""
    with tempfile.TemporaryDirectory() as name:
        ids, theirs = their_log_probabilities(b, Path(name), chunks=6)
        np.save(Path(name) / "ids.npy", ids)
        exact = our_log_probabilities(b, Path(name), "f32")
        ours = [our_log_probabilities(b, Path(name), "int8", isa) for isa in ("", "avx2")]
    best, plain, peer = ((np.exp(exact) * (exact - q)).sum(-1).mean() for q in (*ours, theirs))
    cells = [f"{best:.5f}; with AVX2 {plain:.5f}", f"{peer:.5f}", f"{max(best, plain) / peer:.2f}x"]
    print_row([b.model.stem, "Mean KL divergence (lower is better)", *cells])


PARTS: dict[str, Callable[[Bench], None]] = {
    "decode": decode,
    "context": functools.partial(decode, context=LONG_CONTEXT),
    "prompt": prompt,
    "batch": batch,
    "ranks": ranks,
    "hosts": functools.partial(hosts, count=1),
    "hosts-batch": functools.partial(hosts, count=8),
    "divergence": divergence,
    "start": start,
}
QUICK_PARTS = ["decode", "batch", "ranks", "start"]


def on_two_hosts(args: argparse.Namespace, part: str, name: str, format_: str) -> None:
    options = {key: getattr(args, key) for key in ("llama", "cache", "tokens", "rounds")}
    options |= {"models": name, "formats": format_}
    words = [f"--{key}={value}" for key, value in options.items()]
    command = [ROOT / "tests" / "hosts.sh", 2, sys.executable, __file__, part, *words]
    print(output_of("env", "RATE=1gbit", *command), end="", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=QUICK_PARTS, help=f"of {', '.join(PARTS)}")
    parser.add_argument("--llama", type=Path, metavar="BIN")
    parser.add_argument("--models", default="random-1.1b", help="see gguf_models.py")
    parser.add_argument("--formats", default="Q4_0")
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--flash", nargs="+", choices=["on", "off"], default=["on", "off"])
    parser.add_argument("--tokens", type=int, default=24, help="that a turn decodes")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each contender")
    parser.add_argument("--cache", type=Path, default=ROOT / ".cache" / "models")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    if not args.llama:
        print("Skipped: --llama must name the folder of llama.cpp's programs.")
        return 0
    is_on_hosts = "HOSTS_ENTER" in os.environ
    if not is_on_hosts:
        print(cpu_name())
        print_header(["Model", "Work", "meshc", "llama.cpp", "Ratio"])
    for name, format_ in itertools.product(args.models.split(","), args.formats.split(",")):
        model = model_file(args.cache, name, format_, args.llama)
        bench = Bench(model, args.llama, args.tokens, args.rounds, args.cores, args.flash)
        for part in args.parts:
            if part.startswith("hosts") and not is_on_hosts:
                on_two_hosts(args, part, name, format_)
            else:
                PARTS[part](bench)
    return 0


if __name__ == "__main__":
    sys.exit(main())
