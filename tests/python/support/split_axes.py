"""Meshes, layouts and elements for the tests of ops along split axes."""

import math
from dataclasses import dataclass

import numpy as np

from meshes import Mesh, transfers


def mesh_of(*sizes):
    """A dimension is its size, or a list of its shares."""
    shares = tuple([1] * size if isinstance(size, int) else size for size in sizes)
    counts = tuple(map(len, shares))
    return Mesh("m", counts, range(math.prod(counts)), () if counts == sizes else shares)


@dataclass(frozen=True)
class WrittenLayout:
    mesh: Mesh
    text: str

    def __str__(self):
        return self.text


def tiled_input(g, array, layout):
    return g.laid(g.Identity(g.input(array)), layout)


def exchanged(g, what="bytes", **options):
    """The bytes or messages between the devices of the mesh."""
    moves = transfers(g.text(), **options)
    return sum(move[what] for move in moves if move["kind"] not in ("input", "output"))


def random_splits(rng, mesh, shape, axis):
    """A layout in which most mesh dimensions split `axis`, each a factor of its own."""

    def divisor(n):
        return int(rng.choice([d for d in range(1, n + 1) if n % d == 0]))

    dims = [[] for _ in shape]
    for dim in rng.permutation(len(mesh.sizes)):
        if rng.random() < 0.9:
            dims[axis if rng.random() < 0.7 else rng.integers(len(shape))].append("xyz"[dim])
    axes = []
    for length, names in zip(shape, dims, strict=True):
        outer, splits = divisor(length) if rng.random() < 0.2 else 1, []
        for name in names:
            last = name == names[-1] and rng.random() < 0.8
            units = length // outer if last else divisor(length // outer)
            splits.append(f"{name}({outer},{length // outer // units})")
            outer *= units
        axes.append("*".join(splits) or "_")
    return WrittenLayout(mesh, f"<{', '.join(axes)}>")


def with_specials(rng, array):
    """Floats get NaNs, infinities and negative zeros; integers their extremes."""
    if array.dtype.kind == "f":
        specials = [np.nan, np.inf, -np.inf, -0.0]
    else:
        specials = [np.iinfo(array.dtype).min, np.iinfo(array.dtype).max]
    chosen = np.array(specials, array.dtype)[rng.integers(len(specials), size=rng.integers(1, 3))]
    share = rng.choice([0.03, 0.2, 0.9])
    return np.where(rng.random(array.shape) < share, rng.choice(chosen, array.shape), array)
