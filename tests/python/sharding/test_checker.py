"""Breaks correct lowered programs, and compares the checker with a simulation of their runs."""

import collections
import itertools
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest

from harness import error_of, on_model
from simulation import Run

MESHES = """
mesh @a [x=2] devices [0, 1]
mesh @b [x=2] devices [1, 2]
mesh @c [] devices [2]
"""
LOOP = """
func @main(%x: f32[4,4], %limit: f32[]) {
  %rows = cluster @a { %t = Abs(%x) : <x, _> yield %t }
  %columns = cluster @a { %t = Neg(%rows) : <_, x> yield %t }
  %go = cluster @c { %t = IsNaN(%limit) %u = Not(%t) yield %u }
  %start = cluster @b { %t = Exp(%rows) : <_, x> yield %t }
  %grown = while (%go) (%v: <@b: _, x> = %start) {
    %there = cluster @a { %t = Add(%v, %rows) : <x, _> yield %t }
    %back = cluster @b { %t = Add(%there, %v) : <_, x> yield %t }
    %again = cluster @c {
      %whole = transfer(%there)
      %most = ReduceMax(%whole) {keepdims = 0}
      %t = Less(%most, %limit)
      yield %t
    }
    yield %again, %back
  }
  %y = cluster @c { %t = Sub(%grown, %columns) yield %t }
  return %y
}
"""
FORKS_AND_BRANCHES = """
func @main(%x: f32[4,4], %flag: bool[]) {
  %rows = cluster @a { %t = Abs(%x) : <x, _> yield %t }
  %p, %q = parallel {
    %u = fork {
      %there = cluster @b { %t = Exp(%rows) : <_, x> yield %t }
      %back = cluster @a { %t = Neg(%there) : <x, _> yield %t }
      yield %back
    }
    %v = fork {
      %there = cluster @c { %t = Tanh(%rows) yield %t }
      %back = cluster @a { %t = Neg(%there) : <x, _> yield %t }
      yield %back
    }
    yield %u, %v
  }
  %z = if (%flag) {
    %there = cluster @b { %t = Add(%p, %q) : <_, x> yield %t }
    %back = cluster @a { %t = Neg(%there) : <_, x> yield %t }
    yield %back
  } else {
    %there = cluster @c { %t = Sub(%p, %q) yield %t }
    %back = cluster @a { %t = Abs(%there) : <_, x> yield %t }
    yield %back
  }
  return %z
}
"""


@dataclass(frozen=True)
class Line:
    text: str  # Without its order.
    order: int | None

    def __str__(self):
        return self.text if self.order is None else f"{self.text} order {self.order}"


def parse(text):
    """Leaves room between the orders, for ops that move."""
    matches = [re.fullmatch(r"(.*?)(?: order (\d+))?", line) for line in text.splitlines()]
    return [Line(m[1], int(m[2]) << 10 if m[2] else None) for m in matches]


def text_of(lines):
    return "\n".join(map(str, lines))


def is_unsafe(lines):
    runs = [Run(text_of(lines), trips, branch) for trips in range(3) for branch in range(2)]
    return any(run.has_race() or run.hangs() for run in runs)


def with_its_wait(lines, at):
    name = re.search(r"%[\w.#]+", lines[at].text)[0]
    function = itertools.takewhile(lambda i: lines[i].text != "}", range(at, len(lines)))
    return name, [i for i in function if i == at or f"mpi.wait({name})" in lines[i].text]


def mutate(rng, lines):
    lines = list(lines)
    at = rng.choice([i for i, line in enumerate(lines) if "mpi." in line.text])
    kind = rng.choice(["swap", "swap", "move", "move", "move", "drop", "repeat", "retag"])
    name, group = with_its_wait(lines, at)
    other = int(np.clip(at + rng.choice([-1, 1]) * rng.geometric(0.3), 0, len(lines) - 1))
    if kind == "drop":
        return [line for i, line in enumerate(lines) if i not in group]
    if kind == "repeat":
        twin = f"%twin{rng.integers(1 << 30)}"
        for i in reversed(group):
            lines.insert(i + 1, Line(lines[i].text.replace(name, twin, 1), lines[i].order + 1))
    elif kind == "retag":
        text = re.sub(r"tag = \d+", f"tag = {rng.integers(8)}", lines[at].text)
        lines[at] = replace(lines[at], text=text)
    elif lines[other].order is None or "}" in lines[other].text.split()[0]:
        return mutate(rng, lines)
    elif kind == "swap":
        a, b = lines[at], lines[other]
        lines[at], lines[other] = replace(b, order=a.order), replace(a, order=b.order)
    else:
        order = lines[other].order + int(rng.integers(2, 500)) * (1 if other > at else -1)
        lines.insert(other, replace(lines.pop(at), order=order))
    return lines


def check(lines):
    return on_model("opt", text_of(lines), None, "--pass=check", status=None)


def lower(function):
    return parse(on_model("opt", MESHES + function, None, "--pass=outline").stdout)


@pytest.fixture(scope="module", params=[LOOP, FORKS_AND_BRANCHES], ids=["loop", "forks"])
def lowered(request):
    return lower(request.param)


def test_the_unbroken_program_passes(lowered):
    assert check(lowered).returncode == 0
    assert not is_unsafe(lowered)


@pytest.mark.unsanitized
def test_the_checker_catches_every_mutant_that_can_hang(lowered, rng):
    verdicts = collections.Counter()
    for _ in range(400):
        mutant = lowered
        for _ in range(rng.integers(1, 3)):
            mutant = mutate(rng, mutant)
        result, text = check(mutant), text_of(mutant)
        assert result.returncode in (0, 1), f"{result.stderr}\n{text}"
        if result.returncode == 0:
            assert not is_unsafe(mutant), text
            verdicts["harmless"] += 1
        elif "the program can hang" in result.stderr:
            verdicts["hangs"] += 1
            verdicts["confirmed"] += is_unsafe(mutant)
        else:
            verdicts["hangs" if "can hang" in result.stderr else "malformed"] += 1
    assert verdicts["harmless"] > 40 and verdicts["hangs"] > 40, verdicts
    # The checker is the stricter: it lets no rank into a loop or branch before all have come.
    assert verdicts["confirmed"] > 30, verdicts


def find(lines, *words):
    return next(i for i, line in enumerate(lines) if all(word in line.text for word in words))


def share_a_tag(lines):
    """In each fork, rank 2 sends to rank 1."""
    first = re.search(r"tag = \d+", lines[find(lines, "isend", "on @b fork 1")].text)[0]
    second = re.search(r"tag = \d+", lines[find(lines, "isend", "on @c fork 2")].text)[0]
    return [replace(line, text=line.text.replace(second + "}", first + "}")) for line in lines]


def feed_a_fork_its_result(lines):
    """The parent's send then awaits the fork, though no strand's own order is wrong."""
    _, group = with_its_wait(lines, find(lines, "isend", "to = <@c", "on @a"))
    wait, send = (lines.pop(i) for i in reversed(group))
    at = find(lines, "Neg(", "on @a fork 2")
    result, order = lines[at].text.split()[0], lines[at].order
    moved = [
        Line(re.sub(r"\([^,]*", f"({result}", send.text), order + 1),
        Line(wait.text, order + 2),
    ]
    return lines[: at + 1] + moved + lines[at + 1 :]


def send_in_the_other_branch(lines):
    at = find(lines, "Sub(") - 1
    assert lines.pop(at).text.strip() == "} else {"
    return lines


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (share_a_tag, "two forks of rank"),
        (feed_a_fork_its_result, "waits for a fork"),
        (send_in_the_other_branch, "may not run equally often"),
    ],
)
def test_faults_that_chance_seldom_makes(damage, message):
    mutant = damage(lower(FORKS_AND_BRANCHES))
    assert is_unsafe(mutant)
    assert message in error_of(check(mutant))


TREE = f"""
mesh @m [x=40] devices {list(range(40))}
func @main(%x: f32[40], %go: bool[]) {{
  %t = Neg(%x) : <x>
  %y = if (%go) {{ %u = Abs(%t) : <x> yield %u }} else {{ yield %t }}
  return %y
}}
"""


@pytest.mark.parametrize(
    ("line", "old", "new", "message"),
    [
        # The first round reaches the top of the tree alone, but the next expects more to have it.
        ("round = 1", r"(senders|heads) = <@(\S+)\.2:>", r"\1 = <@\2.1:>", "does not reach rank"),
        ("isend.*round = 2", r"receivers = <@(\S+)\.0:>", r"receivers = <@\1.1:>", "can hang"),
        ("round = 2", r"heads = <\S+>, ", "", "is no round of a tree"),
    ],
)
def test_damaged_rounds_of_a_broadcast(line, old, new, message):
    text = on_model("opt", TREE, None, "--pass=all").stdout
    lines = [re.sub(old, new, x) if re.search(line, x) else x for x in text.splitlines()]
    result = on_model("opt", "\n".join(lines), None, "--pass=check", status=1)
    assert message in error_of(result)
