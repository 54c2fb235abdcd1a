"""Times greedy generation with encoder-decoder models, against ONNX Runtime with its caches.

Each model is a repository of the hub, with its files in onnx/, or a folder that Optimum has
exported. That needs an environment of its own:

    pip install optimum-onnx onnxruntime
    optimum-cli export onnx -m openai/whisper-tiny whisper
    optimum-cli export onnx -m google/flan-t5-small t5

The inputs are random, and end tokens are ignored. ONNX Runtime runs decoder_model.onnx and then
decoder_with_past_model.onnx if both are there, since that is faster than the merged file.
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
from huggingface_hub import hf_hub_download

from common import MESHC, Timing, cpu_name, interleave, ort_session, pinned, print_header, print_row

sys.path.insert(0, str(MESHC.parent / "python"))
import meshc

Arrays = dict[str, Any]
Tokens = Callable[[], Iterator[int]]

PUBLISHED = ["Xenova/whisper-tiny", "Xenova/flan-t5-small"]


def find_file(model: str, name: str) -> Path:
    """Raises OSError if the model lacks it."""
    if Path(model).is_dir():
        (Path(model) / name).stat()
        return Path(model) / name
    return Path(hf_hub_download(model, f"onnx/{name}" if name.endswith(".onnx") else name))


def find_graphs(model: str) -> list[Path]:
    """The encoder, the decoder of the first token, and any other for the later ones."""
    encoder = find_file(model, "encoder_model.onnx")
    try:
        decoders = [find_file(model, f"decoder{kind}_model.onnx") for kind in ("", "_with_past")]
    except OSError:
        decoders = [find_file(model, "decoder_model_merged.onnx")]
    return [encoder, *decoders]


def random_inputs(config: dict[str, Any], length: int) -> Arrays:
    rng = np.random.default_rng(0)
    if "num_mel_bins" in config:
        shape = 1, config["num_mel_bins"], 2 * config["max_source_positions"]
        return {"input_features": rng.standard_normal(shape, np.float32)}
    ids = rng.integers(3, config["vocab_size"] // 2, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def ort_tokens(sessions: list[Any], inputs: Arrays, token: int, count: int) -> Iterator[int]:
    encoder, first, later = sessions[0], sessions[1], sessions[-1]
    values = {
        "encoder_hidden_states": encoder.run(None, inputs)[0],
        "encoder_attention_mask": inputs.get("attention_mask"),
    }
    for given in first.get_inputs():
        if given.name.startswith("past_key_values"):
            values[given.name] = np.zeros((1, given.shape[1], 0, given.shape[3]), np.float32)
    for session, positions in (first, range(1)), (later, range(1, count)):
        names = [given.name for given in session.get_inputs()]
        outputs = [o.name for o in session.get_outputs()[1:]]
        outputs = [name for name in outputs if not (positions.start and "encoder" in name)]
        pasts = [name.replace("present", "past_key_values") for name in outputs]
        values["use_cache_branch"] = np.array([positions.start > 0])
        for position in positions:
            values |= {"input_ids": np.array([[token]]), "cache_position": np.array([position])}
            logits, *present = session.run(
                ["logits", *outputs], {name: values[name] for name in names}
            )
            values.update(zip(pasts, present, strict=True))
            token = int(logits[0, -1].argmax())
            yield token


def time_tokens(tokens: Tokens, firsts: list[float]) -> Timing:
    start = time.perf_counter()
    times = [1e3 * (time.perf_counter() - start) for _ in tokens()]
    firsts.append(times[0])
    return Timing(times[-1], times[-1])


def compare(
    model: str, config: dict[str, Any], files: list[Path], threads: int, args: argparse.Namespace
) -> None:
    inputs, start = random_inputs(config, args.length), config["decoder_start_token_id"]
    sessions = [ort_session(file, threads) for file in files]
    with meshc.Generator(files[1], encoder=files[0], ranks=1, threads=threads) as generator:
        contenders: dict[str, Tokens] = {
            "meshc": lambda: generator.stream(
                [start], encoder_inputs=inputs, max_tokens=args.tokens, ignore_end_tokens=True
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
            Path(model).name + (" (merged)" if len(files) == 2 else ""),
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
    parser.add_argument("models", nargs="*", default=PUBLISHED, metavar="MODEL")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--tokens", type=int, default=64, help="to generate")
    parser.add_argument("--length", type=int, default=64, help="of an encoder's text")
    parser.add_argument("--rounds", type=int, default=5, help="turns of each contender")
    args = parser.parse_args()
    print(f"{cpu_name()}; tokens a second with the encoder's time, as best / median")
    times = ["First token, ms", "ONNX Runtime's"]
    print_header(["Model", "Threads", "meshc", "ONNX Runtime", "Speed-up", *times, "Same tokens"])
    n_missing = 0
    for model in args.models:
        try:
            files = find_graphs(model)
            config = json.loads(find_file(model, "config.json").read_text())
        except OSError as error:
            print(f"{model} is left out: {error}", file=sys.stderr)
            n_missing += 1
            continue
        for threads in args.threads:
            with pinned(threads):
                compare(model, config, files, threads, args)
    return int(n_missing == len(args.models))


if __name__ == "__main__":
    sys.exit(main())
