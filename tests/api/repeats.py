"""`repeats.py LAYER REPORTS`, on four ranks: what runs of unchanged shapes send, and what happens
when a rank does something else. REPORTS has cases to count, each with what `explain` says."""

import ctypes
import json
import os
import sys
from collections import namedtuple

os.environ.pop("LD_PRELOAD", None)  # A sanitizer's runtime is for this process alone.
LAYER = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)

import numpy as np  # noqa: E402
from with_mpi4py import HERE, WORLD, assert_raises, tile  # noqa: E402

import meshc  # noqa: E402

Counts = namedtuple("Counts", "collectives collective_bytes messages message_bytes")


def counted(call, *arguments):
    numbers = (ctypes.c_longlong * 4)()
    LAYER.take_counts(numbers)
    result = call(*arguments)
    LAYER.take_counts(numbers)
    return result, Counts(*numbers)


def share(name, array, tiles, all_give=False):
    if name in tiles:
        return tile(array, tiles[name])
    return array if all_give or WORLD.rank == 0 else None


def feed_of(arrays, tiles, all_give=False):
    feed = {name: share(name, array, tiles, all_give) for name, array in arrays.items()}
    return {name: array for name, array in feed.items() if array is not None}


def assert_shares(results, wanted, tiles):
    for result, (name, array) in zip(results, wanted.items(), strict=True):
        assert np.array_equal(result, share(name, array, tiles)), name


def blend_sends_what_explain_says(tiles, split, all_give, report):
    """Nothing but the model's own messages, and one collective."""
    rng = np.random.default_rng(0)
    options = {"comm": WORLD, "tiles": tiles, "split": split, "threads": 1}
    with meshc.InferenceSession(HERE / "blend.meshir", **options) as session:
        for run, rows in enumerate([7, 7, 7, 2, 7, 7]):
            u, v = rng.integers(-4, 5, (2, rows, 5, 6)).astype(np.float32)
            got, counts = counted(session.run, None, feed_of({"u": u, "v": v}, tiles, all_give))
            wanted = {"y": u * v + u.sum(), "turned": v.transpose(2, 0, 1), "total": u.sum()}
            assert_shares(got, wanted | {"v": v}, tiles)
            if run in (1, 2, 5):
                assert counts[:3] == (1, 24, report["ranks"][WORLD.rank]["messages_sent"]), counts
                predicted = sum(transfer["bytes"] for transfer in report["transfers"])
                assert WORLD.allreduce(counts.message_bytes) == predicted
            else:
                assert counts.collectives > 1


def blend_needs_what_explain_says(tiles, split, all_give, report):
    peak = max(rank["peak_bytes"] for rank in report["ranks"])
    options = {"comm": WORLD, "tiles": tiles, "split": report["split"], "threads": 1}

    def load(limit):
        words = [f"--memory-limit={limit}", "--dim=a=7", "--dim=b=5", "--dim=c=6"]
        meshc.InferenceSession(HERE / "blend.meshir", **options, options=words).close()

    load(peak)
    assert_raises(meshc.RefusedError, "above the memory limit", load, peak - 1)


def loops_and_state_add_no_collective():
    plate = np.zeros((16, 32), np.float32)
    with meshc.InferenceSession(HERE.parents[1] / "examples" / "heat.meshir", comm=WORLD) as s:
        counts = [counted(s.run, None, feed_of({"plate": plate}, {}))[1] for _ in range(2)]
        assert counts[1].collectives == 1
    x, tiles = np.arange(18, dtype=np.float32).reshape(6, 3), {"x": [4], "seen": [2]}
    options = {"carry": {"sum_after": "sum"}, "tiles": tiles, "split": "data"}
    with meshc.InferenceSession(HERE / "tally.meshir", comm=WORLD, **options) as s:
        for run in range(1, 5):
            got, counts = counted(s.run, None, feed_of({"x": x}, tiles))
            assert_shares(got, {"seen": -run * x}, tiles)
            assert (counts.collectives == 1) == (run > 1)


def shapes_that_keep_changing_stop_the_repeats():
    with meshc.InferenceSession(HERE / "turn.meshir", comm=WORLD, split="data") as s:

        def collectives(rows):
            x = np.arange(3 * rows, dtype=np.float32).reshape(rows, 3)
            got, counts = counted(s.run, None, feed_of({"x": x}, {}))
            assert_shares(got, {"y": 2 * x.T}, {})
            return counts.collectives

        settled = [collectives(rows) for rows in (4, 4, 5, 5, 4, 4, 5, 5, 4, 4)][1::2]
        assert settled == [1] * 5
        counts = [collectives(rows) for rows in (5, 4, 5, 4, 5, 5, 5, 4, 4)]
        asks = counts[3]
        assert counts == [asks + 1] * 3 + [asks] * 3 + [1, asks + 1, 1]


def a_device_that_polls_hears_of_a_void_run():
    with meshc.InferenceSession(HERE / "spin.meshir", comm=WORLD, threads=1) as s:
        for n in (3, 3, 4, 4):
            x = np.ones(n, np.float32)
            assert_shares(s.run(None, feed_of({"x": x}, {})), {"y": -x, "marks": [0, 2, 2, 3]}, {})


def void_runs_draw_no_random_numbers():
    def draws(detour):
        with meshc.InferenceSession(HERE / "noise.meshir", comm=WORLD, split="data") as s:
            feed = feed_of({"x": np.zeros(8, np.float32)}, {})
            first = s.run(None, feed)
            if detour:
                s.reset_state()
            return np.array([first, s.run(None, feed), s.run(None, feed)])

    plain, other = draws(False), draws(True)
    assert WORLD.rank or (np.array_equal(plain, other) and len(np.unique(plain)) == plain.size)


def values_that_decide_shapes_are_looked_at():
    x = np.arange(12, dtype=np.float32)
    with meshc.InferenceSession(HERE / "window.meshir", comm=WORLD) as s:
        for rows, start in [(2, 0), (2, 1), (3, 1), (3, 2), (3, 11), (3, 11), (3, 0), (3, 0)]:
            given = {"x": x, "shape": np.array([rows, -1]), "start": np.array([start], np.float32)}
            wanted = {"y": x.reshape(rows, -1), "window": x[start : start + 3]}
            assert_shares(s.run(None, feed_of(given, {})), wanted, {})


def busy(u, limit, index, state):
    level, top, picked = -u, u.max(), np.float32(10 * (index + 1))
    for _ in range(3):
        level = level + level.max()
    count = max(top, limit)
    raised = level + (count - top)
    y = raised + (raised.sum() if top < limit else picked)
    passed = np.roll(np.arange(4) + top, 1)
    return {"y": y, "passed": passed, "seen": state + count + picked}, state + count


def one_rank_strays(tiles, seed):
    """Good runs alternate at random with all that can go wrong on one rank, and must not notice."""
    rng = np.random.default_rng(seed)
    options = {"comm": WORLD, "tiles": tiles, "carry": {"sum_after": "sum"}}
    session = meshc.InferenceSession(HERE / "busy.meshir", **options)
    rows, state = 8, np.float32(0)
    events = ["rows", "reset", "one resets", "name", "shape", "missing", "copy", "index"]
    for event in [*rng.permutation(events), "close"]:
        for _ in range(rng.integers(2, 4)):
            u = rng.integers(-3, 4, (rows, 3)).astype(np.float32)
            given = {"u": u, "limit": np.float32(rng.integers(7)), "index": rng.integers(3)}
            feed = feed_of({name: np.array(x) for name, x in given.items()}, tiles, all_give=True)
            wanted, state = busy(**given, state=state)
            assert_shares(session.run(None, feed), wanted, tiles)
        stray = rng.integers(4)
        changes = {
            "name": ({"w": u}, 'no input "w"'),
            "shape": ({"u": np.zeros((5, 3), np.float32)}, "must be|other values|different"),
            "copy": ({"limit": np.array(np.inf, np.float32)}, "other values|different values"),
        }
        if event == "rows":
            rows = 3
        elif event == "reset":
            session.reset_state()
            state = np.float32(0)
        elif event == "one resets":
            call = session.reset_state if WORLD.rank == stray else session.run
            arguments = () if WORLD.rank == stray else (None, feed)
            assert_raises(meshc.UsageError, f"rank {stray} resets", call, *arguments)
        elif event == "index":
            feed["index"] = np.array(3)
            assert_raises(meshc.Error, r"busy.meshir:\d+.* on rank 3", session.run, None, feed)
        elif event == "missing":
            own = {} if WORLD.rank == 0 else feed
            assert_raises(meshc.RefusedError, "gives no tile|is missing", session.run, None, own)
        elif event in changes:
            change, text = changes[event]
            own = feed | change if WORLD.rank == stray else feed
            assert_raises(meshc.RefusedError, text, session.run, None, own)
        elif WORLD.rank != stray:
            assert_raises(meshc.Error, f"rank {stray} has closed", session.run, None, feed)
    session.close()


with open(sys.argv[2]) as file:
    for case in json.load(file):
        blend_sends_what_explain_says(**case)
        blend_needs_what_explain_says(**case)
loops_and_state_add_no_collective()
shapes_that_keep_changing_stop_the_repeats()
a_device_that_polls_hears_of_a_void_run()
void_runs_draw_no_random_numbers()
values_that_decide_shapes_are_looked_at()
TILINGS = [{}, {"u": [4], "y": [2, 2]}, {"u": [2], "limit": [], "y": [1], "passed": [4]}]
for seed in range(6):
    one_rank_strays(TILINGS[seed % len(TILINGS)], seed)
WORLD.Barrier()
if WORLD.rank == 0:
    print("passed")
