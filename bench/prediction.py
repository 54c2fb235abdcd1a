"""Sets the times that the cost model predicts after `meshc probe` beside measured ones.

    python bench/prediction.py                      # everything; the slow links need root
    python bench/prediction.py --links memory --models minilm heat

Two ranks of one thread run each split that `auto` compares: on shared memory, and on two pretend
hosts (tests/hosts.sh). Each round probes anew, predicts, and times a turn of runs. A cell has the
best and the median milliseconds, and the error of the least prediction against the best: a shared
machine's speed drifts by more than the model errs. A user probes once, so the last columns give
the round that erred most, and the slowest of the splits that `auto` took in any round.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from math import inf
from pathlib import Path

from common import (
    MESHC,
    ROOT,
    cpu_name,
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


@dataclass
class Times:
    """Of one model, by split: the least milliseconds of any round, and each round's median."""

    predicted: dict[str, float] = field(default_factory=dict)
    measured: dict[str, float] = field(default_factory=dict)
    medians: dict[str, list[float]] = field(default_factory=dict)
    round_errors: list[float] = field(default_factory=list)
    taken: set[str] = field(default_factory=set)  # By `auto`.

    def add_round(self, words: list[str], config: Path) -> None:
        model, options = Path(words[0]), [*words[1:], *JOB, "--mesh", config, "--random-inputs"]
        report = meshc_json("explain", model, *options)
        self.taken.add(report["split"].partition("=")[0])
        for alternative in report["alternatives"]:
            split, ms = alternative["split"].partition("=")[0], alternative["predicted_ms"]
            runs = max(2, int(TURN_MS / ms))
            timing = time_meshc(model, *options, "--split", split, iterations=runs)
            self.predicted[split] = min(ms, self.predicted.get(split, inf))
            self.measured[split] = min(timing.best_ms, self.measured.get(split, inf))
            self.medians.setdefault(split, []).append(timing.median_ms)
            self.round_errors.append(ms / timing.best_ms - 1)

    def errors(self) -> dict[str, float]:
        return {split: self.predicted[split] / ms - 1 for split, ms in self.measured.items()}

    def cells(self) -> list[str]:
        ms, errors = self.measured, self.errors()
        over_best = max(ms[split] for split in self.taken) / min(ms.values()) - 1
        known = {
            s: f"{ms[s]:.1f} ({statistics.median(self.medians[s]):.1f}), {errors[s]:+.0%}"
            for s in ms
        }
        cells = [known.get(split, "") for split in SPLITS]
        worst = max(self.round_errors, key=abs)
        return [*cells, f"{worst:+.0%}", ", ".join(sorted(self.taken)), f"{over_best:+.0%}"]


def table(link: str, models: dict[str, list[str]], rounds: int) -> None:
    times = {name: Times() for name in models}
    probed = []
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "probed.textproto"
        for _ in range(rounds):
            output_of(MESHC, "probe", *JOB, "-o", config)
            probed.append(" ".join(re.sub("#.*", "", config.read_text()).split()))
            for name, words in models.items():
                times[name].add_round(words, config)
    print_header([LINKS[link], *SPLITS, "Worst round", "auto takes", "Over the best"])
    for name, t in times.items():
        print_row([TITLES[name], *t.cells()])
    errors = [abs(error) for t in times.values() for error in t.errors().values()]
    print(f"\nMedian error {statistics.median(errors):.0%}, largest {max(errors):.0%}. Probed:")
    print(*probed, sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--models", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--rounds", type=int, default=3, help="of probing and timing")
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
                env=os.environ
                | {"RATE": link, "CORES": " ".join(map(str, os.sched_getaffinity(0)))},
                check=True,
            )


if __name__ == "__main__":
    main()
