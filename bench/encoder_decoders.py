"""Times greedy generation with encoder-decoder models, against ONNX Runtime with its caches.

Each folder is an export of Optimum, which needs an environment of its own:

    pip install optimum-onnx onnxruntime
    optimum-cli export onnx -m openai/whisper-tiny whisper
    optimum-cli export onnx -m google/flan-t5-small t5

The inputs are random, and end tokens are ignored. ONNX Runtime runs decoder_model.onnx and then
decoder_with_past_model.onnx, which is faster than the merged file.
"""

import argparse
import functools
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common import MESHC, Timing, cpu_name, interleave, ort_session, pinned, print_header, print_row

sys.path.insert(0, str(MESHC.parent / "python"))
import meshc

Arrays = dict[str, Any]
Tokens = Callable[[], Iterator[int]]


def random_inputs(config: dict[str, Any], length: int) -> Arrays:
    rng = np.random.default_rng(0)
    if "num_mel_bins" in config:
        shape = 1, config["num_mel_bins"], 2 * config["max_source_positions"]
        return {"input_features": rng.standard_normal(shape, np.float32)}
    ids = rng.integers(3, config["vocab_size"] // 2, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def ort_tokens(sessions: list[Any], inputs: Arrays, token: int, count: int) -> Iterator[int]:
    encoder, first, later = sessions
    values = {
        "encoder_hidden_states": encoder.run(None, inputs)[0],
        "encoder_attention_mask": inputs.get("attention_mask"),
    }
    for session, positions in (first, range(1)), (later, range(1, count)):
        names = [given.name for given in session.get_inputs()]
        pasts = [o.name.replace("present", "past_key_values") for o in session.get_outputs()[1:]]
        for position in positions:
            values |= {"input_ids": np.array([[token]]), "cache_position": np.array([position])}
            logits, *present = session.run(None, {name: values[name] for name in names})
            values.update(zip(pasts, present, strict=True))
            token = int(logits[0, -1].argmax())
            yield token


def time_tokens(tokens: Tokens, firsts: list[float]) -> Timing:
    start = time.perf_counter()
    times = [1e3 * (time.perf_counter() - start) for _ in tokens()]
    firsts.append(times[0])
    return Timing(times[-1], times[-1])


def compare(folder: Path, threads: int, args: argparse.Namespace) -> None:
    config = json.loads((folder / "config.json").read_text())
    inputs, start = random_inputs(config, args.length), config["decoder_start_token_id"]
    files = [folder / f"{name}_model.onnx" for name in ("encoder", "decoder", "decoder_with_past")]
    sessions = [ort_session(file, threads) for file in files]
    with meshc.Generator(files[1], encoder=files[0], ranks=1, threads=threads) as generator:
        contenders: dict[str, Tokens] = {
            "meshc": lambda: generator.stream(
                [start], encoder_inputs=inputs, max_tokens=args.tokens
            ),
            "ort": lambda: ort_tokens(sessions, inputs, start, args.tokens),
        }
        same = list(contenders["meshc"]()) == list(contenders["ort"]())
        while not generator.counters().is_warm:
            time.sleep(0.2)
        firsts: dict[str, list[float]] = {name: [] for name in contenders}
        timings = interleave(
            {n: functools.partial(time_tokens, c, firsts[n]) for n, c in contenders.items()},
            args.rounds,
        )
    own, peer = timings["meshc"], timings["ort"]
    print_row(
        [
            folder.name,
            threads,
            *(
                f"{1e3 * args.tokens / t.best_ms:.0f} / {1e3 * args.tokens / t.median_ms:.0f}"
                for t in (own, peer)
            ),
            f"{peer.best_ms / own.best_ms:.2f} / {peer.median_ms / own.median_ms:.2f}",
            *(f"{min(times):.0f}" for times in firsts.values()),
            "yes" if same else "no",
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--tokens", type=int, default=64, help="to generate")
    parser.add_argument("--length", type=int, default=64, help="of an encoder's text")
    parser.add_argument("--rounds", type=int, default=5, help="turns of each contender")
    args = parser.parse_args()
    print(f"{cpu_name()}; tokens a second with the encoder's time, as best / median")
    times = ["First token, ms", "ONNX Runtime's"]
    print_header(["Model", "Threads", "meshc", "ONNX Runtime", "Speed-up", *times, "Same tokens"])
    for folder in args.folders:
        for threads in args.threads:
            with pinned(threads):
                compare(folder, threads, args)
    return 0


if __name__ == "__main__":
    sys.exit(main())
