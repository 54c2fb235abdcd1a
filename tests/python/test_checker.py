"""Breaks a correct lowered program, and compares the checker with a simulation of every order in
which the ranks could run it. The simulation reads the printed text, and shares no code with meshc.
"""

import collections
import functools
import itertools
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest

from harness import on_model
from meshes import Layout, Mesh

SOURCE = """
mesh @a [x=2] devices [0, 1]
mesh @b [x=2] devices [1, 2]
mesh @c [] devices [2]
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
RANKS = range(3)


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


def meshes_of(lines):
    found = [re.match(r"mesh @(\S+) \[(.*)\] devices \[(.*)\]", line.text) for line in lines]
    numbers = functools.partial(re.findall, r"\b\d+")
    return {
        m[1]: Mesh(m[1], tuple(map(int, numbers(m[2]))), tuple(map(int, numbers(m[3]))))
        for m in found
        if m
    }


@functools.cache
def peers(text, meshes, rank):
    """Whom a rank's part of an isend or irecv talks to. No source here has replicas."""
    other, far, dims, near, own = re.search(
        r"<@(\S+): ?(.*?)>.* : \w+\[(.*)\] <(.*)> on @(\S+)", text
    ).groups()
    shape = tuple(map(int, re.findall(r"\d+", dims)))

    def held(name, axes, device):
        splits = tuple((0, 1, 1) if axis == "x" else None for axis in axes.split(", "))
        return Layout(next(m for m in meshes if m.name == name), splits).held(shape, device)

    return [peer for peer in RANKS if (held(own, near, rank) & held(other, far, peer)).any()]


def trace(lines, meshes, rank, trips):
    """The rank's MPI ops, with the loop unrolled: its meshes' functions merged by their order."""
    ops, body = [], None
    for line in lines:
        if "while (" in line.text:
            body = []
        elif body is not None and line.text.lstrip().startswith("}"):
            ops += [((line.order, trip, op.order), op) for trip in range(trips) for op in body]
            body = None
        elif "mpi." in line.text and rank in meshes[line.text.rpartition("@")[2]].devices:
            if body is None:
                ops.append(((line.order,), line))
            else:
                body.append(line)
    return [op.text for _, op in sorted(ops, key=lambda entry: entry[0])]


def requirements(lines, trips):
    """For each rank and op: which ranks must have passed which of their ops before it can end."""
    meshes = meshes_of(lines)
    posts, waits = collections.defaultdict(list), []
    for rank in RANKS:
        waits.append([])
        requests = {}
        for place, text in enumerate(trace(lines, meshes, rank, trips)):
            name = re.search(r"%[\w.#]+", text)[0], text.rpartition("@")[2]
            waits[rank].append(requests.get(name, []) if "mpi.wait" in text else [])
            if "mpi.wait" in text:
                continue
            sends, tag, requests[name] = "isend" in text, re.search(r"tag = (\d+)", text)[1], []
            for peer in peers(text, tuple(meshes.values()), rank):
                # MPI matches the n-th send of a channel with its n-th receive. What a rank
                # keeps for itself is a copy, for which only the receiver waits.
                if peer != rank or not sends:
                    turn = len(posts[rank, peer, tag, sends])
                    requests[name].append((peer, (peer, rank, tag, not sends), turn))
                posts[rank, peer, tag, sends].append(place)
    never = [10**9] * 100
    return [
        [[(peer, (posts[end] + never)[turn]) for peer, end, turn in wait] for wait in ops]
        for ops in waits
    ]


def can_hang(lines, trips):
    needs = requirements(lines, trips)
    frontier = [(0,) * len(RANKS)]
    seen = set(frontier)
    while frontier:
        state = frontier.pop()
        unfinished = [rank for rank in RANKS if state[rank] < len(needs[rank])]
        movable = [r for r in unfinished if all(state[p] > at for p, at in needs[r][state[r]])]
        if unfinished and not movable:
            return True
        following = {(*state[:r], state[r] + 1, *state[r + 1 :]) for r in movable} - seen
        seen |= following
        frontier += following
    return False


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
    return on_model("opt", "\n".join(map(str, lines)), None, "--pass=check", status=None)


@pytest.fixture(scope="module")
def lowered():
    return parse(on_model("opt", SOURCE, None, "--pass=outline").stdout)


def test_the_unbroken_program_passes(lowered):
    assert check(lowered).returncode == 0
    assert not any(can_hang(lowered, trips) for trips in range(3))


def test_the_checker_catches_every_mutant_that_can_hang(lowered, rng):
    verdicts = collections.Counter()
    for _ in range(400):
        mutant = lowered
        for _ in range(rng.integers(1, 3)):
            mutant = mutate(rng, mutant)
        result, text = check(mutant), "\n".join(map(str, mutant))
        assert result.returncode in (0, 1), f"{result.stderr}\n{text}"
        if result.returncode == 0:
            assert not any(can_hang(mutant, trips) for trips in range(3)), text
            verdicts["harmless"] += 1
        else:
            verdicts["hangs" if "can hang" in result.stderr else "malformed"] += 1
    assert verdicts["harmless"] > 40 and verdicts["hangs"] > 40, verdicts
