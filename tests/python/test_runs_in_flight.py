"""Sessions on several ranks, behind the service: runs side by side, and weights that stay."""

import json
from pathlib import Path

import numpy as np
import pytest

from harness import SYNC_SENDS, Graph, assert_close, on_model, reference
from models import normal
from services import arrays_of, infer, serving, triton_inputs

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
    with serving(RELAY, threads=threads) as service, service.triton(concurrency=8) as client:
        calls = [client.async_infer("program", triton_inputs(feeds)) for feeds in requests]
        for feeds, fails, call in zip(requests, failing, calls, strict=True):
            if fails:
                with pytest.raises(Exception, match="index 4 is out of range"):
                    call.get_result()
            else:
                assert_close(arrays_of(call.get_result()), {"y": relayed(**feeds)}, 0, 0)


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
