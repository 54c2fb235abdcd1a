"""`with_mpi4py.py CASE` checks the module in a process that has started MPI."""

import math
import os
import re
import sys
import warnings
from pathlib import Path

os.environ.pop("LD_PRELOAD", None)  # A sanitizer's runtime is for this process alone.

import numpy as np
from mpi4py import MPI

import meshc

HERE = Path(__file__).parent
WORLD = MPI.COMM_WORLD


def assert_raises(error, text, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except error as raised:
        assert re.search(text, str(raised)), raised
    else:
        raise AssertionError(f"no {error.__name__}: {text}")


def assert_turns(session, leads):
    x = np.arange(15, dtype=np.float32).reshape(5, 3)
    (y,) = session.run(None, {"x": x} if leads else {})
    assert np.array_equal(y, 2 * x.T) if leads else y is None


def beside_mpi():
    """Started by hand, MPI leaves variables behind that would mislead mpirun."""
    with meshc.InferenceSession(HERE / "turn.meshir", ranks=2) as session:
        assert_turns(session, True)


def whole_tensors():
    path = HERE / "turn.meshir"
    assert_raises(meshc.UsageError, "pass comm=", meshc.InferenceSession, path, ranks=2)
    assert_raises(meshc.RefusedError, "cannot open", meshc.InferenceSession, "none", comm=WORLD)
    with meshc.InferenceSession(path) as own:
        assert_turns(own, True)
    pair = WORLD.Split(WORLD.rank % 2)
    with meshc.InferenceSession(path.read_bytes(), comm=pair, split="data") as session:
        assert session.get_inputs() == [meshc.NodeArg("x", "tensor(float)", ["rows", 3])]
        feed = {"x": "text" if pair.rank else np.zeros((1, 3))}
        assert_raises(meshc.RefusedError, "does not take", session.run, None, feed)
        assert_turns(session, pair.rank == 0)


def tile(array, parts):
    """This rank's, by NumPy's rule for uneven parts."""
    places = np.unravel_index(WORLD.rank % math.prod(parts), parts) if parts else ()
    for axis, (count, place) in enumerate(zip(parts, places, strict=True)):
        array = np.array_split(array, count, axis)[place]
    return array


def random_tiles():
    rng = np.random.default_rng(0)
    grids = [None, (), (4,), (2,), (2, 2), (1, 4), (2, 1, 2), (1, 1, 4), (1, 2, 2), (1, 1, 2)]
    for trial in range(12):
        chosen = {name: grids[rng.integers(len(grids))] for name in ("u", "v", "y", "turned")}
        chosen |= {"total": grids[trial % 2], "unused": grids[trial % 3]}
        tiles = {name: parts for name, parts in chosen.items() if parts is not None}

        def own(name, array, tiles=tiles):
            return tile(array, tiles[name]) if name in tiles else None if WORLD.rank else array

        split = ["auto", "data", "pipeline", "pipeline=2,tensor=2"][trial % 4]
        with meshc.InferenceSession(
            HERE / "blend.meshir", comm=WORLD, split=split, tiles=tiles
        ) as s:
            for run in range(3):
                u, v = rng.integers(-4, 5, (2, *rng.integers(1, 8, 3))).astype(np.float32)
                given = {"u": u, "v": v, **({"unused": u[0, 0]} if run == 1 else {})}
                feed = {name: own(name, array) for name, array in given.items()}
                got = s.run(None, {name: a for name, a in feed.items() if a is not None})
                wanted = {
                    "y": u * v + u.sum(),
                    "turned": v.transpose(2, 0, 1),
                    "total": u.sum(),
                    "v": v,
                }
                for result, (name, array) in zip(got, wanted.items(), strict=True):
                    assert np.array_equal(result, own(name, array)), (name, tiles, split, u.shape)


def wrong_tiles():
    for tiles, error, text in [
        ({"x": [3]}, meshc.UsageError, "must divide that of the ranks, 4"),
        ({"x": [0]}, meshc.UsageError, "such as u=2x3"),
        ({"x": [1] * 13}, meshc.UsageError, "that many axes"),
        ({"sen": [4]}, meshc.RefusedError, 'did you mean "seen"'),
        ({"sum": [4]}, meshc.UsageError, "it is carried"),
    ]:
        options = {"comm": WORLD, "tiles": tiles, "carry": {"sum_after": "sum"}}
        assert_raises(error, text, meshc.InferenceSession, HERE / "tally.meshir", **options)
    with meshc.InferenceSession(HERE / "turn.meshir", comm=WORLD, tiles={"x": [4]}) as session:
        for rows, text in [
            (
                [1, 1, 1, 2],
                r"add up to f32\[5,3\], so rank 0's must be f32\[2,3\], but is f32\[1,3\]",
            ),
            ([1, 1, None, 1], 'rank 2 gives no tile of the input "x"'),
            ([None] * 4, "is missing"),
        ]:
            feed = {"x": np.zeros((rows[WORLD.rank], 3))} if rows[WORLD.rank] else {}
            assert_raises(meshc.RefusedError, text, session.run, None, feed)


def differing_ranks():
    """What one rank gives is never dropped in favour of what another gives."""
    path, last = HERE / "turn.meshir", WORLD.rank == 3
    for model, options, text in [
        (path, {"threads": 1 + last}, "rank 3 gives the option --threads=2, but rank 0 does not"),
        (path.read_bytes() + b"\n" * last, {}, "rank 3 opens .* differs from rank 0's"),
    ]:
        assert_raises(meshc.UsageError, text, meshc.InferenceSession, model, comm=WORLD, **options)
    u = np.ones((4, 1, 1), np.float32)
    with meshc.InferenceSession(HERE / "blend.meshir", comm=WORLD, tiles={"u": [2]}) as session:
        for change, text in [
            ({"v": 2 * u}, 'rank 3 gives the input "v", but rank 0 gives other values'),
            ({"v": u.reshape(1, 4, 1)}, "rank 0 gives other values"),
            ({"unused": u[0, 0]}, "but rank 0 gives none"),
            ({"w": u}, 'on rank 3: the model has no input "w"'),
            ({"u": 2 * u[:2]}, 'ranks 1 and 3 have the same tile of the input "u"'),
        ]:
            feed = {"u": u[:2], "v": u} | (change if last else {})
            assert_raises(meshc.RefusedError, text, session.run, None, feed)
        feed = {"u": u[:2], "v": u}
        assert_raises(meshc.Error, "as onnxruntime", session.run, None, feed, last or None)
        with warnings.catch_warnings(record=True) as seen:
            (total,) = session.run(["total"], {"u": u[:2].astype(float), "v": u})
        assert total == (None if WORLD.rank else 4)
        assert [warning.category for warning in seen] == [meshc.NoticeWarning]


def carried_state():
    x = np.arange(18, dtype=np.float32).reshape(6, 3)
    options = {"carry": {"sum_after": "sum"}, "tiles": {"x": [4], "seen": [2, 2]}, "split": "data"}
    with meshc.InferenceSession(HERE / "tally.meshir", comm=WORLD, **options) as session:
        for _ in range(2):
            for count in (1, 2, 3):
                (seen,) = session.run(None, {"x": tile(x, [4])})
                assert np.array_equal(seen, tile(-count * x, [2, 2]))
            session.reset_state()


def tiled_gradient():
    u, v = np.arange(60, dtype=np.float32).reshape(2, 5, 3, 2)
    options = {"tiles": {"u": [4], "u.grad": [2, 2]}, "options": ["--grad=u", "--loss=y"]}
    with meshc.InferenceSession(HERE / "blend.meshir", comm=WORLD, **options) as session:
        (gradient,) = session.run(["u.grad"], {"u": tile(u, [4]), "v": v})
        assert np.array_equal(gradient, tile(v + v.size, [2, 2]))


def together():
    for check in (whole_tensors, random_tiles, wrong_tiles, carried_state, tiled_gradient):
        check()
    differing_ranks()
    assert_turns(
        meshc.InferenceSession(HERE / "turn.meshir", comm=WORLD), WORLD.rank == 0
    )  # Unclosed.


if __name__ == "__main__":
    {"beside_mpi": beside_mpi, "together": together}[sys.argv[1]]()
    WORLD.Barrier()
    if WORLD.rank == 0:
        print("passed")
