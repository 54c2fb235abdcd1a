"""MiniLM on one text at a time, each of a length that is new, beside ONNX Runtime.

    python bench/lengths.py
    python bench/lengths.py --layouts 1x2 --count 50

The texts have 200 different lengths in random order, from a query of 4 tokens to a passage of 256,
which is where sentence-transformers cuts this model's input. One more text loads the weights, and
is not counted. Both run from Python on the same cores, and take turns at 20 texts. Then the same
texts come again. A speed-up compares total times, and each answer is checked.

Floor for new lengths: 1.1x. Target: 1.25x.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from pathlib import Path

import numpy as np

from common import MESHC, ROOT, cpu_name, ort_session, pinned, print_header, print_row, take_turns
from models import Feeds, model_path

sys.path.insert(0, str(MESHC.parent / "python"))
import meshc

SHORTEST, LONGEST, FIRST = 4, 256, 128
TEXTS_PER_TURN = 20


def make_text(rng: np.random.Generator, length: int) -> Feeds:
    return {
        "input_ids": rng.integers(1000, 30000, (1, length)),
        "attention_mask": np.ones((1, length), np.int64),
        "token_type_ids": np.zeros((1, length), np.int64),
    }


def compare(model: Path, ranks: int, threads: int, arguments: argparse.Namespace) -> None:
    rng = np.random.default_rng(0)
    choices = [length for length in range(SHORTEST, LONGEST + 1) if length != FIRST]
    texts = [make_text(rng, n) for n in rng.choice(choices, arguments.count, replace=False)]
    with (
        pinned(ranks * threads),
        meshc.InferenceSession(
            model, ranks=ranks, threads=threads, split=arguments.split
        ) as session,
    ):
        runtimes = [session, ort_session(model, ranks * threads)]
        take_turns(runtimes, [make_text(rng, FIRST)], 1)
        for title in ["New", "Seen before"]:
            times, answers = take_turns(runtimes, texts, TEXTS_PER_TURN)
            for (got,), (wanted,) in zip(*answers, strict=True):
                np.testing.assert_allclose(got, wanted, atol=1e-4 * np.abs(wanted).max())
            cells = [
                f"{min(ms):.1f} / {statistics.median(ms):.1f} / {statistics.mean(ms):.1f}"
                for ms in times
            ]
            print_row([title, ranks, threads, *cells, f"{sum(times[1]) / sum(times[0]):.2f}x"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--layouts", nargs="+", default=["1x1", "1x2", "2x1"], metavar="RANKSxTHREADS"
    )
    parser.add_argument("--split")
    parser.add_argument("--count", type=int, default=200, help="texts")
    arguments = parser.parse_args()
    model = model_path("minilm", ROOT / ".cache" / "models")
    print(cpu_name())
    columns = ["meshc, best / median / mean ms", "ONNX Runtime", "Speed-up"]
    print_header(["Lengths", "Ranks", "Threads", *columns])
    for layout in arguments.layouts:
        ranks, threads = map(int, layout.split("x"))
        compare(model, ranks, threads, arguments)


if __name__ == "__main__":
    main()
