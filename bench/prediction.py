"""Sets the times that the cost model predicts after `meshc probe` beside measured ones.

    python bench/prediction.py                      # everything; the slow links need root
    python bench/prediction.py --links memory --models minilm heat

Two ranks of one thread run each split that `auto` compares: on shared memory, and on two pretend
hosts (tests/hosts.sh). A cell has the median milliseconds, and the error of their prediction.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import (
    MESHC,
    ROOT,
    cpu_name,
    interleave,
    meshc_json,
    output_of,
    pinned,
    print_header,
    print_row,
    time_meshc,
)

LINKS = {"memory": "Shared memory", "1gbit": "1 Gbit/s", "100mbit": "100 Mbit/s"}
SPLITS = ["pipeline", "tensor", "data", "spatial"]
TITLES = {
    "minilm": "MiniLM, 2x128",
    "resnet": "ResNet-18, 1 image",
    "resnet8": "ResNet-18 in 8 bits, 4 images",
    "token": "SmolLM2-135M in Q4_0, 1 token",
    "heat": "Heat, 20 steps on 1024x1024",
}
JOB = ["-n", 2, "--threads", 1]
TURN_MS = 250

HEAT = """
func @main(%plate: f32[1,1,1024,1024]) {
  %zero = Constant() {value = i64[] [0]}
  %steps = Constant() {value = i64[] [20]}
  %stencil = Constant() {value = f32[1,1,3,3] [0, 0.2, 0, 0.2, 0.2, 0.2, 0, 0.2, 0]}
  %last = for(%zero, %steps, %plate) (%step: i64[], %u: f32[1,1,1024,1024]) {
    %next = Conv(%u, %stencil) {pads = [1, 1, 1, 1]}
    yield %next
  }
  %hottest = ReduceMax(%last)
  return %hottest
}
"""


def download(repository: str, *files: str) -> Path:
    """Returns the path of the last file."""
    from huggingface_hub import hf_hub_download

    return [Path(hf_hub_download(repository, file)) for file in files][-1]


def dims(**sizes: int) -> list[str]:
    return [f"--dim={name}={size}" for name, size in sizes.items()]


def model_words(name: str, cache: Path) -> list[str]:
    """The model's path, and the options that say what it runs on."""
    if name == "minilm":
        path = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        return [str(path), *dims(batch_size=2, sequence_length=128)]
    if name == "token":
        path = download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json", "model.safetensors")
        return [str(path.parent), "--quantize=q4_0", *dims(batch=1, seq=1)]
    if name == "heat":
        cache.mkdir(parents=True, exist_ok=True)
        (cache / "heat.meshir").write_text(HEAT)
        return [str(cache / "heat.meshir")]
    path = cache / "resnet18" / ("float.onnx" if name == "resnet" else "qoperator.onnx")
    if not path.exists():
        output_of(sys.executable, ROOT / "tools" / "eight_bit_models.py", path.parent)
    return [str(path), *dims(batch=1 if name == "resnet" else 4)]


def compare(name: str, words: list[str], config: Path, rounds: int) -> list[float]:
    """Prints the model's row, and returns the errors."""
    model, options = Path(words[0]), [*words[1:], *JOB, "--mesh", config, "--random-inputs"]
    report = meshc_json("explain", model, *options)
    predicted = {a["split"].partition("=")[0]: a["predicted_ms"] for a in report["alternatives"]}
    turns = {
        split: functools.partial(
            time_meshc, model, *options, "--split", split, iterations=max(2, int(TURN_MS / ms))
        )
        for split, ms in predicted.items()
    }
    measured = {split: t.median_ms for split, t in interleave(turns, rounds).items()}
    errors = {split: predicted[split] / ms - 1 for split, ms in measured.items()}
    taken = report["split"].partition("=")[0]  # `auto` gives the very plan of that split.
    cells = [f"{measured[s]:.1f} ({errors[s]:+.0%})" if s in measured else "" for s in SPLITS]
    print_row([TITLES[name], *cells, taken, f"{measured[taken] / min(measured.values()) - 1:+.0%}"])
    return list(errors.values())


def table(link: str, models: dict[str, list[str]], rounds: int) -> None:
    print_header([LINKS[link], *SPLITS, "auto takes", "Over the best"])
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "probed.textproto"
        output_of(MESHC, "probe", *JOB, "-o", config)
        for name, words in models.items():
            errors += map(abs, compare(name, words, config, rounds))
        stated = (line.partition("#")[0] for line in config.read_text().splitlines())
        print(f"\nMedian error {statistics.median(errors):.0%}, largest {max(errors):.0%}, with")
        print(" ".join(" ".join(stated).split()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--models", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--rounds", type=int, default=3, help="turns that each split takes")
    parser.add_argument("--cache", type=Path, default=ROOT / ".cache" / "models")
    parser.add_argument("--on-hosts", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.on_hosts:  # The hosts cannot download, so they are told where the models are.
        table(args.links[0], args.on_hosts, args.rounds)
        return
    print(cpu_name(), flush=True)
    models = {name: model_words(name, args.cache.resolve()) for name in args.models}
    with pinned(2):
        for link in args.links:
            if link == "memory":
                table(link, models, args.rounds)
                continue
            inside = [
                f"--links={link}",
                f"--rounds={args.rounds}",
                "--on-hosts",
                json.dumps(models),
            ]
            subprocess.run(
                [str(ROOT / "tests" / "hosts.sh"), "2", sys.executable, __file__, *inside],
                env=os.environ | {"RATE": link},
                check=True,
            )


if __name__ == "__main__":
    main()
