"""Times two ranks, of which one is slowed to half speed, and prints a table.

    python bench/shares.py            # everything
    python bench/shares.py decode --gguf smollm2-360m-Q8_0

bert     BERT-base at 1x128 and 8x128
decode   one sequence of a quantised language model

bench/slow_rank.c slows the rank from outside meshc. Each kind of rank is first timed alone, and the
mesh configuration states that ratio. The figure is the pair's speed as a share of the two speeds
added up, from best times, and in brackets from medians. Equal shares can reach 67%.
The last column is that figure with neither rank slowed: what splitting itself leaves.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from common import (
    MESHC,
    Timing,
    interleave,
    output_of,
    pinned,
    print_header,
    print_row,
    time_meshc,
)
from gguf_models import model_file
from models import LENGTH, make_feeds, model_options, model_path, print_tables, save_feeds

Timer = Callable[..., Timing]  # Takes further options of meshc.

PERIOD_US = 100
COLUMNS = ["Fast rank alone", "Slow rank alone", "Equal shares", "Shares by speed"]
COLUMNS += ["Of the summed speeds: equal", "by speed", "neither slowed"]


@functools.cache
def slowing_library() -> Path:
    output_of("cmake", "--build", MESHC.parent, "--target", "slow_rank")
    return MESHC.parent / "libslow_rank.so"


@contextlib.contextmanager
def slowed(rank: int, spin_us: float) -> Iterator[None]:
    settings = {"LD_PRELOAD": slowing_library(), "SLOW_RANK": rank}
    settings |= {"SLOW_PERIOD_US": PERIOD_US, "SLOW_SPIN_US": spin_us}
    before = dict(os.environ)
    os.environ.update({name: str(value) for name, value in settings.items()})
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def write_hosts(folder: Path, speed: float) -> Path:
    """One host, whose second rank has that part of the first's speed."""
    domains = [
        f"numa {{ ranks: [{rank}] costs {{ gflops: {88 * part} memory_gbps: {16 * part} }} }}"
        for rank, part in enumerate([1, speed])
    ]
    path = folder / "hosts.textproto"
    path.write_text(f"host {{ ranks: [0, 1] {' '.join(domains)} }}\n")
    return path


def share_of_speeds(pair: Timing, first: Timing, second: Timing) -> str:
    best = 1 / pair.best_ms / (1 / first.best_ms + 1 / second.best_ms)
    median = 1 / pair.median_ms / (1 / first.median_ms + 1 / second.median_ms)
    return f"{best:.0%} ({median:.0%})"


def compare(args: argparse.Namespace, title: str, timer: Timer) -> None:
    def alone(is_slow: bool) -> Timing:
        with pinned(1), slowed(0 if is_slow else -1, args.spin):
            return timer()

    def pair(*options: object, slow_rank: int = 1) -> Timing:
        with pinned(2), slowed(slow_rank, args.spin):
            return timer("-n", 2, *options)

    contenders: dict[str, Callable[[], Timing]] = {
        "fast": functools.partial(alone, False),
        "slow": functools.partial(alone, True),
    }
    ratio = args.speed
    if not ratio:  # A busy spell in one of two timings would misstate it, and spoil every round.
        fast, slow = interleave(contenders, args.rounds).values()
        ratio = fast.best_ms / slow.best_ms
    contenders["equal"] = pair
    contenders["by speed"] = functools.partial(pair, "--mesh", write_hosts(args.folder, ratio))
    contenders["neither slowed"] = functools.partial(pair, slow_rank=-1)
    fast, slow, equal, by_speed, unslowed = interleave(contenders, args.rounds).values()
    print_row(
        [
            f"{title}, stated {ratio:.2f}",
            *(f"{t.best_ms:.1f} ({t.median_ms:.1f})" for t in (fast, slow, equal, by_speed)),
            share_of_speeds(equal, fast, slow),
            share_of_speeds(by_speed, fast, slow),
            share_of_speeds(unslowed, fast, fast),
        ]
    )


def bert(args: argparse.Namespace) -> None:
    model = model_path("bert", args.cache)
    print_header(["ms for a run", *COLUMNS])
    for batch in args.batches:
        inputs = save_feeds(make_feeds(model, batch), args.folder)
        runs = max(args.iterations // batch, 2)
        timer = functools.partial(
            time_meshc, model, "--inputs", inputs, "--threads", 1, iterations=runs
        )
        compare(args, f"BERT-base, {batch}x{LENGTH}", timer)


def decode(args: argparse.Namespace) -> None:
    name, _, mixture = args.gguf.rpartition("-")
    model = model_file(args.gguf_folder or args.cache, name, mixture)
    prompt = args.folder / "prompt.txt"
    prompt.write_text(" ".join(str(100 + 37 * i) for i in range(8)))

    def timer(*options: object) -> Timing:
        words = ["--prompt-ids", prompt, "--max-tokens", 2 + args.tokens, "--ignore-end-tokens"]
        printed = output_of(MESHC, "generate", model, *words, "--threads", 1, "--json", *options)
        ends = [json.loads(line)["ms"] for line in printed.splitlines()][1:]
        steps = sorted(b - a for a, b in itertools.pairwise(ends))
        return Timing(steps[0], steps[len(steps) // 2])

    print_header(["ms for a token", *COLUMNS])
    compare(args, args.gguf, timer)


def main() -> None:
    parser = model_options(__doc__, rounds=2, iterations=8)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--gguf", default="random-1.1b-Q4_0", help="as gguf_models.py names it")
    parser.add_argument("--gguf-folder", type=Path, help="default: that of --cache")
    parser.add_argument("--tokens", type=int, default=12, help="timed tokens in a turn")
    parser.add_argument(
        "--spin",
        type=float,
        default=42,
        help=f"µs of each {PERIOD_US} that the slow rank spins; the interrupt itself takes more",
    )
    parser.add_argument("--speed", type=float, help="of the slow rank, to state; default: measured")
    print_tables(parser, [bert, decode])


if __name__ == "__main__":
    main()
