"""Times greedy decoding of real text with each kind of draft, and prints a table.

Further options go to `meshc generate`, such as -n 2 --split tensor. For a slow link, run it under
tests/hosts.sh with RATE set.
"""

import argparse
import functools
import json
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from common import (
    ROOT,
    Timing,
    cpu_name,
    interleave,
    meshc_json,
    pinned,
    print_header,
    print_row,
)
from gguf_models import model_file

CODE = """def mean(values):
    total = 0
    for value in values:
        total += value
    if len(values) == 0:
        raise ValueError("there is no mean of an empty list")
    return total / len(values)
"""
TASKS = {
    "Explaining": "Why is the sky blue?",
    "Editing": f"Rename the function mean to average, and change nothing else.\n\n{CODE}",
}


def time_token(model: Path, prompts: str, *options: object) -> Timing:
    answer = meshc_json("generate", model, "--prompts", prompts, *options)
    ms = (answer["ms"] - answer["first_ms"]) / (len(answer["ids"]) - 1)
    return Timing(ms, ms)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--llama", type=Path, metavar="BIN", help="to quantise the models")
    parser.add_argument("--cache", type=Path, default=ROOT / ".cache" / "models")
    parser.add_argument("--format", default="Q8_0", help="of SmolLM2-360M")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3, help="turns of each contender")
    parser.add_argument("--cores", type=int, default=2)
    args, options = parser.parse_known_args()
    model = model_file(args.cache, "smollm2-360m", args.format, args.llama)
    small = model_file(args.cache, "smollm2-135m", "Q4_0", args.llama)
    drafts = {"No draft": [], "Lookup": ["--draft=lookup"], "135M, Q4_0": [f"--draft={small}"]}
    hub_name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    tokenizer = Tokenizer.from_file(hf_hub_download(hub_name, "tokenizer.json"))
    print(f"{cpu_name()}; tokens a second, best (median)")
    print_header(["Task", *drafts])
    for task, text in TASKS.items():
        ids = tokenizer.encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n").ids
        with tempfile.NamedTemporaryFile("w") as file, pinned(args.cores):
            print(json.dumps({"ids": ids, "max_tokens": args.tokens}), file=file, flush=True)
            timer = functools.partial(time_token, model, file.name, *options)
            contenders = {name: functools.partial(timer, *words) for name, words in drafts.items()}
            times = interleave(contenders, args.rounds).values()
        print_row([task, *(f"{1e3 / t.best_ms:.1f} ({1e3 / t.median_ms:.1f})" for t in times)])
    return 0


if __name__ == "__main__":
    sys.exit(main())
