"""Sessions on several ranks, behind the service: runs side by side, and weights that stay."""

import json
import os
import re
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from harness import (
    ROOT,
    SYNC_SENDS,
    Graph,
    assert_close,
    launcher_is_hydra,
    meshc,
    on_model,
    reference,
    wait_until,
)
from models import normal
from services import infer, serving, status_of

# Each request loops between two meshes for its own number of trips. On each trip the second one
# forks, and then swaps its two tiles by remote DMA.
RELAY = """
mesh @a [x=2] devices [0, 1]
mesh @b [y=2] devices [2, 3]

func @main(%x: f32[4,n], %trips: i64[], %rows: i64[4]) {
  %zero = Constant() {value = i64[] [0]}
  %one = Constant() {value = i64[] [1]}
  %first = Less(%zero, %trips)
  %count, %y = while (%first) (%trip = %zero, %v = %x) {
    %u = cluster @a {
      %negated = Neg(%v) : <_, x>
      %picked = Gather(%negated, %rows)
      yield %picked
    }
    %again, %next, %w = cluster @b {
      %p, %q = parallel {
        %left = fork {
          %t = Add(%u, %u)
          yield %t
        }
        %right = fork {
          %t = Abs(%u)
          yield %t
        }
        yield %left, %right
      }
      %sum = Add(%p, %q) : <y, _>
      %swapped = manual(%sum) (%tile: f32[2,n] <y, _>) {
        %landing = buffer() : f32[2,n]
        %sent = dma_semaphore()
        %received = dma_semaphore()
        %me = coordinate() {dim = "y"}
        %other = Sub(%one, %me)
        dma_start(%tile, %landing, %received, %sent, %other) {dims = ["y"]}
        dma_wait_send(%tile, %sent)
        dma_wait_recv(%landing, %received)
        yield %landing
      } : f32[4,n] <y, _>
      %taken = Add(%trip, %one)
      %more = Less(%taken, %trips)
      yield %more, %taken, %swapped
    }
    yield %again, %next, %w
  }
  return %y
}
"""


def relayed(x, trips, rows):
    for _ in range(trips):
        u = -x[rows]
        x = np.roll(2 * u + abs(u), 2, axis=0)
    return x


@pytest.mark.parametrize(("threads", "env"), [(1, SYNC_SENDS), (2, {})])
def test_runs_with_loops_forks_and_dma_do_not_disturb_each_other(rng, monkeypatch, threads, env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    requests = [
        {
            "x": rng.integers(-9, 9, (4, rng.choice([3, 3, 3, 700]))).astype(np.float32),
            "trips": np.array(rng.integers(5)),
            "rows": rng.integers(0, 4 + (index % 3 == 0), 4),
        }
        for index in range(40)
    ]
    failing = [feeds["trips"] > 0 and feeds["rows"].max() == 4 for feeds in requests]
    assert any(failing)
    with serving(RELAY, threads=threads) as service:
        calls = service.infer_at_once("program", requests)
        for feeds, fails, call in zip(requests, failing, calls, strict=True):
            if fails:
                with pytest.raises(Exception, match="index 4 is out of range"):
                    call.result()
            else:
                assert_close(call.result(), {"y": relayed(**feeds)}, 0, 0)


def ask(service, **feeds):
    with service.triton() as client:
        return infer(client, "program", feeds)["y"]


def await_queue(service, length):
    wait_until(lambda: service.metric("meshc_queued_requests") == length)


OUTER_SUM = """func @main(%x: f32[n,1], %row: f32[4096]) {
  %y = Add(%x, %row)
  return %y
}"""
TILE_BYTES = 1000 * 4096 * 4


@pytest.mark.parametrize(("memory_limit", "runs"), [("1G", 2), ("160M", 1)])
def test_a_rank_that_waits_works_on_the_next_request_if_memory_is_ample(rng, memory_limit, runs):
    """A rank's tile of the result becomes resident once for each run in flight."""
    requests = [{"x": normal(rng, 3000, 1), "row": normal(rng, 4096)} for _ in range(4)]

    def resident_tiles(pid):
        return int(status_of(pid)[21]) * resource.getpagesize() / TILE_BYTES

    options = {"n": 3, "split": "data", "memory_limit": memory_limit}
    with ThreadPoolExecutor() as pool, serving(OUTER_SUM, **options) as service:
        _, middle, last = service.ranks()
        ask(service, **requests[0])
        others = resident_tiles(middle) - 1
        os.kill(last, signal.SIGSTOP)
        results = pool.map(lambda feeds: ask(service, **feeds), requests)
        await_queue(service, len(requests))
        wait_until(lambda: round(resident_tiles(middle) - others) == runs)
        os.kill(last, signal.SIGCONT)
        for feeds, y in zip(requests, results, strict=True):
            np.testing.assert_array_equal(y, feeds["x"] + feeds["row"])
        assert round(resident_tiles(middle) - others) == runs


def test_a_request_runs_if_the_host_has_memory_for_just_one(rng, monkeypatch):
    # Otherwise a thread's first malloc, whenever that comes, takes 64 MiB of the address space.
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    x, row = normal(rng, 8000, 1), normal(rng, 4096)
    with serving(OUTER_SUM, n=2, split="data", memory_limit="4G") as service:
        rank = service.ranks()[-1]
        room = int(status_of(rank)[20]) + 6 * TILE_BYTES
        resource.prlimit(rank, resource.RLIMIT_AS, (room, resource.RLIM_INFINITY))
        np.testing.assert_array_equal(ask(service, x=x, row=row), x + row)


# Each trip multiplies two n by n matrices of ones, and needs messages in both directions.
SQUARING = """
mesh @a [x=2] devices [0, 1]

func @main(%ones: f32[n], %trips: i64[]) {
  %zero = Constant() {value = i64[] [0]}
  %one = Constant() {value = i64[] [1]}
  %axis = Constant() {value = i64[1] [1]}
  %first = Less(%zero, %trips)
  %y = cluster @a {
    %column = Unsqueeze(%ones, %axis)
    %square = Mul(%column, %ones)
    %count, %last = while (%first) (%trip = %zero, %v = %square) {
      %left = Sign(%v) : <_, x>
      %right = Sign(%v) : <x, _>
      %product = MatMul(%left, %right) : <_, _>
      %taken = Add(%trip, %one)
      %more = Less(%taken, %trips)
      yield %more, %taken, %product
    }
    %largest = ReduceMax(%last)
    yield %largest
  }
  return %y
}
"""


def test_a_later_request_does_not_take_a_kernels_time_at_each_exchange():
    """If it did, the first request would miss its deadline."""

    def square(n, trips):
        return ask(service, ones=np.ones(n, np.float32), trips=np.array(trips)).item()

    with ThreadPoolExecutor() as pool, serving(SQUARING, threads=1) as service:
        assert (square(4, 1), square(5000, 0)) == (4, 1)
        rank = service.ranks()[-1]
        os.kill(rank, signal.SIGSTOP)
        brief = pool.submit(square, 4, 5000)
        await_queue(service, 1)
        pool.submit(square, 5000, 10**9)
        await_queue(service, 2)
        os.kill(rank, signal.SIGCONT)
        assert brief.result() == 4
        service.end(signal.SIGKILL)


def front_heavy_when_long(rng, width):
    g = Graph()
    x = g.input(normal(rng, 1, 2, width), "x", ["batch", "length", width])
    x = g.MatMul(g.Softmax(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1]))), x)
    for _ in range(8):
        x = g.Tanh(g.MatMul(x, normal(rng, width, width) / np.float32(width**0.5)))
    g.output(x)
    return g.model()


@pytest.mark.parametrize("from_plan", [False, True])
def test_weights_stay_on_their_stage_when_other_shapes_would_cut_elsewhere(
    rng, tmp_path, from_plan
):
    width = 128
    model = front_heavy_when_long(rng, width)
    short, long = ({"x": normal(rng, 1, length, width)} for length in (128, 500))
    job = {"n": 2, "split": "pipeline"}

    def first_stages_weights(feeds):
        report = json.loads(on_model("explain", model, feeds, json=True, **job).stdout)
        return report["ranks"][0]["weight_bytes"]

    def bytes_read(pid):
        return int(Path(f"/proc/{pid}/io").read_text().split()[1])

    assert first_stages_weights(short) > first_stages_weights(long)
    plan = tmp_path / "model.plan"
    on_model("compile", model, short, o=plan, **job)
    with serving(plan if from_plan else model, **job) as service, service.triton() as client:
        assert_close(infer(client, "model", short), reference(model, short))
        before = sum(map(bytes_read, service.ranks()))
        assert_close(infer(client, "model", long), reference(model, long))
        assert sum(map(bytes_read, service.ranks())) - before < width * width * 4


@pytest.mark.skipif(launcher_is_hydra(), reason="MPICH does not count the messages that it sends")
@pytest.mark.parametrize(
    ("name", "options", "commands"), [("turn", {}, 0), ("tally", {"carry": "sum_after=sum"}, 1)]
)
def test_a_repeated_run_takes_a_command_only_if_it_carries_state(tmp_path, name, options, commands):
    """Besides that, rank 1 gets its rows and returns them, and each rank says that it has ended."""

    def messages(runs):
        settings = {"enable": 1, "enable_output": 3, "filename": tmp_path / str(runs)}
        env = {f"OMPI_MCA_pml_monitoring_{key}": str(value) for key, value in settings.items()}
        env["OMPI_MCA_pml"] = "ob1,monitoring"
        job = {"n": 2, "split": "data", "dim": "rows=4", "peer_timeout": 3600, **options}
        model = ROOT / "tests" / "api" / f"{name}.meshir"
        meshc("bench", model, random_inputs=True, iterations=runs, env=env, **job)
        text = "".join(path.read_text() for path in tmp_path.glob(f"{runs}.*"))
        return sum(map(int, re.findall(r"^[EI]\t.* bytes\t(\d+) msgs", text, re.M)))

    assert round((messages(105) - messages(5)) / 100) == 2 + 2 + commands
