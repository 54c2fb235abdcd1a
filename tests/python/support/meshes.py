"""Meshes, layouts and tensors as a mesh program writes them, and what they mean in NumPy."""

import json
import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from harness import on_model

DTYPES = {"bool": np.bool_, "f16": np.float16, "f32": np.float32, "f64": np.float64} | {
    f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}").type
    for kind in "iu"
    for bits in (8, 16, 32, 64)
}


def type_of(array):
    name = next(name for name, dtype in DTYPES.items() if array.dtype == dtype)
    return f"{name}[{','.join(map(str, array.shape))}]"


@dataclass(frozen=True)
class Mesh:
    """Its dimensions are named x, y and z."""

    name: str
    sizes: tuple
    devices: tuple
    shares: tuple = ()  # For each dimension, one for each part. Empty: all are equal.

    def __str__(self):
        dims = ", ".join(
            f"{'xyz'[dim]}={size}" + (f" shares {list(self.shares[dim])}" if self.shares else "")
            for dim, size in enumerate(self.sizes)
        )
        return f"mesh @{self.name} [{dims}] devices {list(self.devices)}"

    def deal(self, dim, units):
        """How many units each part gets."""
        size = self.sizes[dim]
        return deal(units, self.shares[dim] if self.shares else [1] * size)

    def unequal(self, seed):
        """With random shares, of which the least often get nothing."""
        rng = np.random.default_rng([seed, *self.devices])
        shares = (rng.permutation([1, 2, 3, 3, 5, 8, 40, 1] * size)[:size] for size in self.sizes)
        return replace(self, shares=tuple(tuple(part.tolist()) for part in shares))


def deal(units, shares):
    """Each unit goes to the part that would finish it first, unless there is one for each."""
    if units == len(shares):
        return [1] * units
    counts = [units * share // sum(shares) for share in shares]
    for _ in range(units - sum(counts)):
        counts[min(range(len(shares)), key=lambda i: Fraction(counts[i] + 1, shares[i]))] += 1
    return counts


@dataclass(frozen=True)
class Layout:
    mesh: Mesh
    axes: tuple  # For each axis, None or (mesh dimension, outer factor, inner factor).

    def __str__(self):
        def spelling(dim, outer, inner):
            return "xyz"[dim] + (f"({outer},{inner})" if outer * inner > 1 else "")

        return "<" + ", ".join(spelling(*split) if split else "_" for split in self.axes) + ">"

    def held(self, shape, device):
        """A mask of the elements that a device holds."""
        mask = np.full(shape, device in self.mesh.devices)
        for axis, split in enumerate(self.axes):
            if split and mask.any():
                dim, outer, inner = split
                place = np.unravel_index(self.mesh.devices.index(device), self.mesh.sizes)
                units = np.arange(shape[axis]).reshape(outer, -1, inner)
                ends = np.cumsum(self.mesh.deal(dim, units.shape[1]))
                kept = np.split(units, ends[:-1], axis=1)[place[dim]]
                mask &= np.isin(np.indices(shape)[axis], kept)
        return mask


def elements_crossing(shape, source, target):
    """How many elements must move: each to each device that needs it and does not have it."""
    return sum(
        int((target.held(shape, device) & ~source.held(shape, device)).sum())
        for device in target.mesh.devices
    )


def random_mesh(rng, name, ranks):
    sizes = []
    for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 3])):
        room = ranks // math.prod(sizes)
        sizes.append(int(rng.integers(1, room + 1)))
    devices = rng.permutation(ranks)[: math.prod(sizes)]
    mesh = Mesh(name, tuple(sizes), tuple(devices.tolist()))
    return mesh.unequal(ranks) if devices[0] % 2 else mesh


def random_layout(rng, mesh, shape):
    def divisor(n):
        return int(rng.choice([d for d in range(1, max(n, 1) + 1) if n % d == 0]))

    axes = [None] * len(shape)
    for dim, axis in zip(rng.permutation(len(mesh.sizes)), rng.permutation(len(shape))):  # noqa: B905
        if rng.random() < 0.8:
            outer = divisor(shape[axis]) if rng.random() < 0.2 else 1
            inner = divisor(shape[axis] // outer) if rng.random() < 0.2 else 1
            axes[axis] = (int(dim), outer, inner)
    return Layout(mesh, tuple(axes))


def program(declarations, feeds, body, outputs, functions=""):
    """The text of a program whose inputs have the names and types of `feeds`."""
    arguments = ", ".join(f"%{name}: {type_of(np.asarray(x))}" for name, x in feeds.items())
    body = body if isinstance(body, str) else "\n".join(body)
    results = ", ".join(f"%{name}" for name in outputs)
    head = "\n".join(map(str, declarations))
    return f"{head}\nfunc @main({arguments}) {{\n{body}\nreturn {results}\n}}\n{functions}"


def transfers(model, **options):
    """What `meshc explain` lists."""
    return json.loads(on_model("explain", model, json=True, **options).stdout)["transfers"]


def bytes_by_key(model, **options):
    totals = {}
    for transfer in transfers(model, **options):
        totals[transfer["key"]] = totals.get(transfer["key"], 0) + transfer["bytes"]
    return totals


class Reshardings:
    """One program of many independent sends, since starting a job costs more than they do."""

    def __init__(self):
        self.meshes, self.feeds, self.body = {}, {}, []
        self.expected, self.payloads = {}, {}

    def add(self, array, source, target):
        i, tensor = len(self.feeds), type_of(array)
        self.meshes |= {source.mesh.name: source.mesh, target.mesh.name: target.mesh}
        self.feeds[f"x{i}"] = self.expected[f"y{i}"] = array
        self.payloads[f"k{i}"] = elements_crossing(array.shape, source, target) * array.itemsize
        self.body.append(f"""
            cluster @{source.mesh.name} {{
              %tiles = Identity(%x{i}) : {tensor} {source}
              send(%tiles) {{key = "k{i}"}}
            }}
            %y{i} = cluster @{target.mesh.name} {{
              %tiles = recv() {{key = "k{i}"}} : {tensor} {target}
              yield %tiles
            }}""")

    def add_random(self, rng, ranks, count, sizes=(0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 12, 18)):
        meshes = [random_mesh(rng, f"m{i}", ranks) for i in range(8)]
        for _ in range(count):
            shape = tuple(rng.choice(sizes, rng.integers(5)).tolist())
            while math.prod(shape) > 200_000:
                shape = shape[1:]
            dtype = np.dtype(DTYPES[rng.choice(list(DTYPES))])
            noise = rng.bytes(math.prod(shape) * dtype.itemsize)
            array = np.frombuffer(noise, np.uint8 if dtype.kind == "b" else dtype).reshape(shape)
            source, target = (random_layout(rng, rng.choice(meshes), shape) for _ in range(2))
            self.add(np.asarray(array > 127) if dtype.kind == "b" else array, source, target)
        return self

    def text(self):
        return program(self.meshes.values(), self.feeds, self.body, self.expected)

    def check(self, outputs):
        """Bit for bit, so that NaNs count too."""
        for (name, wanted), text in zip(self.expected.items(), self.body, strict=True):
            got = outputs[name]
            assert (type_of(got), got.tobytes()) == (type_of(wanted), wanted.tobytes()), text
