"""Plays a printed lowered program on its ranks, under an MPI that buffers nothing.

It shares no code with meshc. Meshes have at most the dimension x, and no source has replicas.
"""

import collections
import functools
import graphlib
import itertools
import re
from dataclasses import dataclass, field

from meshes import Layout, Mesh

NAME = r"%[\w.#]+"


@dataclass
class Op:
    """One line. An `if` or `while` has the text of its first and last lines, and regions."""

    text: str
    regions: list = field(default_factory=list)

    def __getitem__(self, pattern):
        found = re.search(pattern, self.text)
        return found and found[1]

    @property
    def mesh(self):
        return self[r" on @(\S+)"]

    def names(self, text):
        return [(self.mesh, name) for name in re.findall(NAME, text)]

    def results(self):
        return self.names(self[r"^ *(%[^(]*) = "] or "")

    def uses(self):
        inner = [name for region in self.regions for op in region for name in op.uses()]
        return self.names(self.text.partition("(")[2]) + inner


def read_ops(lines):
    """Up to the end of the region. Returns them, and the line that ends it."""
    ops = []
    for line in lines:
        if line.lstrip().startswith("}"):
            return ops, line
        op, end = Op(line), line
        while end.endswith("{"):
            region, end = read_ops(lines)
            op.regions.append(region)
            op.text += end
        if op.mesh:
            ops.append(op)
    raise AssertionError("a region has no end")


@functools.cache
def peers(text, meshes, rank):
    """Whom a rank's part of an isend or irecv talks to."""
    other, far, dims, near, own = re.search(
        r"<@(\S+): ?(.*?)>.* : \w+\[(.*)\] <(.*)> on @(\S+)", text
    ).groups()
    shape = tuple(map(int, re.findall(r"\d+", dims)))

    def held(name, axes, device):
        splits = tuple((0, 1, 1) if axis == "x" else None for axis in axes.split(", "))
        return Layout(next(m for m in meshes if m.name == name), splits).held(shape, device)

    devices = sorted({device for mesh in meshes for device in mesh.devices})
    return [peer for peer in devices if (held(own, near, rank) & held(other, far, peer)).any()]


def read_mesh(name, dims, devices):
    def numbers(text):
        return tuple(map(int, re.findall(r"\d+", text)))

    found = re.findall(r"=(\d+)(?: shares \[(.*?)\])?", dims)
    shares = tuple(numbers(listed) or (1,) * int(size) for size, listed in found)
    return Mesh(name, tuple(int(size) for size, _ in found), numbers(devices), shares)


class Run:
    """What must happen before what, if each loop makes `trips` trips and each `if` takes `branch`.

    An event is a number. Whatever can happen stays able to, so if any order of events hangs, all
    do; only the order in which two forks post messages could make a difference.
    """

    def __init__(self, text, trips=1, branch=0):
        self.trips, self.branch = trips, branch
        self.meshes = tuple(
            read_mesh(*parts)
            for parts in re.findall(r"mesh @(\S+) \[(.*)\] devices \[(.*)\]", text)
        )
        self.after = []  # By event: those of its own rank that it follows.
        self.posts = collections.defaultdict(list)  # By (rank, peer, tag, sends).
        self.matches = {}  # By wait: the posts that it needs, as (channel, turn).
        lines = iter(text.splitlines())
        bodies = {
            m[1]: read_ops(lines)[0] for x in lines if (m := re.match(r"func @on.(.*?)\(", x))
        }
        for rank in {device for mesh in self.meshes for device in mesh.devices}:
            self.rank, self.makers, self.requests = rank, {}, {}
            own = [bodies.get(mesh.name, []) for mesh in self.meshes if rank in mesh.devices]
            self.add_block(own, None, self.event())

    def event(self, *after):
        self.after.append(set(after))
        return len(self.after) - 1

    def add_block(self, regions, own_fork, start):
        """Merges the regions of the rank's meshes, and returns the event that ends them.

        From the first forked op on, each fork and the parent go their own ways. They join when the
        parent needs a fork's result, and no fork that has begun has ops left.
        """

        def order(op):
            return int(op[r" order (\d+)"])

        merged = sorted(itertools.chain(*regions), key=order)
        steps = [list(twins) for _, twins in itertools.groupby(merged, order)]
        forks = [twins[0][r" fork (\d+)"] for twins in steps]
        tails, fork_of = {}, {}
        for place, (twins, fork) in enumerate(zip(steps, forks, strict=True)):
            needs = {self.makers[n] for op in twins for n in op.uses() if n in self.makers}
            needs |= self.own_send(twins[0])
            begun = {*tails, fork} - {own_fork}
            if not begun & set(forks[place:]) and any(fork_of.get(n, fork) != fork for n in needs):
                start, tails, fork_of = self.event(*tails.values()), {}, {}
            end = self.add_step(twins, fork, self.event(tails.get(fork, start), *needs))
            self.makers |= {name: end for op in twins for name in op.results()}
            if tails or fork != own_fork:
                tails[fork], fork_of[end] = end, fork
            else:
                start = end
        return self.event(start, *tails.values())

    def own_send(self, op):
        """What a rank keeps for itself is a copy, for which only the receiver waits."""
        request = self.requests[op.uses()[0]][0] if "mpi.wait" in op.text else Op("")
        if "mpi.irecv" in request.text and self.rank in peers(request.text, self.meshes, self.rank):
            return {self.makers["sent", request[r"id = (\d+)"]]}
        return set()

    def add_step(self, twins, fork, event):
        op = twins[0]
        if op.regions:
            for taken in [0] * self.trips if "while (" in op.text else [self.branch]:
                regions = [twin.regions[taken] for twin in twins if taken < len(twin.regions)]
                event = self.add_block(regions, fork, event)
        elif "mpi.wait" in op.text:
            self.makers[op.uses()[0]] = event
            self.matches[event] = self.requests[op.uses()[0]][1]
        elif "mpi." in op.text:
            self.post(op, event)
        return event

    def post(self, op, event):
        """MPI matches the n-th send of a channel with its n-th receive."""
        sends, tag, matches = "mpi.isend" in op.text, op[r"tag = (\d+)"], []
        self.requests[op.results()[0]] = op, matches
        if sends:
            self.makers["sent", op[r"id = (\d+)"]] = event
        for peer in set(peers(op.text, self.meshes, self.rank)) - {self.rank}:
            earlier = self.posts[self.rank, peer, tag, sends]
            matches.append(((peer, self.rank, tag, not sends), len(earlier)))
            earlier.append(event)

    def has_race(self):
        """Whether a rank may post two messages of one channel in either order."""
        before = []
        for after in self.after:
            before.append(after.union(*(before[event] for event in after)))
        pairs = [pair for events in self.posts.values() for pair in itertools.pairwise(events)]
        return any(first not in before[second] for first, second in pairs)

    def hangs(self):
        needs = dict(enumerate(self.after))
        for wait, matches in self.matches.items():
            if any(turn >= len(self.posts[channel]) for channel, turn in matches):
                return True
            needs[wait] = needs[wait] | {self.posts[channel][turn] for channel, turn in matches}
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError:
            return True
        return False
