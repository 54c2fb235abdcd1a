"""A session that meets more lengths than it can keep programs for."""

import os

import numpy as np
import pytest

from harness import Graph, sanitize_only, save_model
from models import ints
from services import infer, serving


@pytest.mark.parametrize(
    "memory_limit", sanitize_only(["2M"], ["1G", "2M"]), ids=["all kept", "few kept"]
)
def test_many_lengths_on_two_ranks(rng, tmp_path, memory_limit):
    """Each length reads its own rows of a weight, and only the last stage holds those. So the ranks
    run out of room at different times, and must still drop the same programs."""
    first, second = rng.integers(-3, 4, (2, 256, 256)).astype(np.float32)
    positions = rng.integers(-3, 4, (100, 256)).astype(np.float32)
    g = Graph()
    x = g.input(positions, "x", shape=["length", 256])
    rows = g.Slice(positions, ints(0), g.Gather(g.Shape(x), ints(0)), ints(0))
    g.output(g.Add(g.MatMul(g.MatMul(x, first), second), g.Neg(rows)))
    path = save_model(g.model(), tmp_path)
    options = {"n": 2, "split": "pipeline", "microbatches": 1, "memory_limit": memory_limit}
    with serving(path, **options) as service, service.triton() as client:
        for length in [100, *rng.integers(30, 100, 60)]:
            given = rng.integers(-3, 4, (length, 256)).astype(np.float32)
            (y,) = infer(client, "model", {"x": given}).values()
            np.testing.assert_array_equal(y, given @ first @ second - positions[:length])
        for rank in service.ranks():
            folder = f"/proc/{rank}/fd"
            files = [os.path.realpath(f"{folder}/{fd}") for fd in os.listdir(folder)]
            assert files.count(os.path.realpath(path)) <= 2
