"""The ranks behind `meshc serve`: shapes, requests in flight, faults and endings.

Stopping a rank holds requests in the queue for as long as a test needs them there.
"""

import json
import os
import re
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from harness import MESHC, Graph, assert_close, error_of, finish, reference, start, wait_until
from hosts import SCRIPT, require_hosts
from models import dense, normal
from services import (
    LOOKUP,
    descendants,
    infer,
    is_alive,
    reply_on,
    serving,
    status_of,
    tensor,
)


def encoder(rng, width=24):
    g = Graph()
    x = g.Gather(normal(rng, 50, width), g.input(np.zeros((1, 1), np.int64), "ids", ["b", "s"]))
    for layer in range(4):
        x = g.Tanh(dense(g, rng, x, width, width, f"layer{layer}"))
    g.output(x)
    return g.model()


def check_mixed_shapes(service, model, rng, count):
    """Many requests at once, of which every seventh fails inside a rank."""
    batches = [rng.integers(0, 50, rng.integers(1, 8, 2)) for _ in range(count)]
    for ids in batches[::7]:
        ids[-1, -1] = 50
    calls = service.infer_at_once("model", [{"ids": ids} for ids in batches])
    for index, (ids, call) in enumerate(zip(batches, calls, strict=True)):
        if index % 7:
            assert_close(call.result(), reference(model, {"ids": ids}))
        else:
            with pytest.raises(Exception, match=r"\[400\].*index 50 is out of range"):
                call.result()


@pytest.mark.parametrize("split", ["pipeline", "tensor", "data"])
def test_concurrent_requests_of_many_shapes_get_their_own_answers(rng, split):
    model = encoder(rng)
    with serving(model, n=3, split=split) as service:
        check_mixed_shapes(service, model, rng, 70)


def test_weights_are_loaded_before_it_is_ready_and_stay(rng):
    model = encoder(rng, width=512)

    def bytes_read(pid):
        return int(Path(f"/proc/{pid}/io").read_text().split()[1])

    with serving(model, n=2, split="pipeline") as service, service.triton() as client:
        before = sum(map(bytes_read, service.ranks()))
        for shape in (1, 3), (4, 9), (2, 200):
            feeds = {"ids": rng.integers(0, 50, shape)}
            assert_close(infer(client, "model", feeds), reference(model, feeds), atol=1e-3)
        assert sum(map(bytes_read, service.ranks())) - before < 512 * 512 * 4


def test_an_idle_service_sleeps():
    with serving(LOOKUP, n=2) as service:
        assert service.look_up(0, 1).data == [10, 20.5]
        pids = [service.process.pid, *service.processes()]

        def seconds_used():
            ticks = sum(int(field) for pid in pids for field in status_of(pid)[11:13])
            return ticks / os.sysconf("SC_CLK_TCK")

        before = seconds_used()
        time.sleep(2)
        assert seconds_used() - before < 0.2


def hold(service, pool, count):
    """Stops the last rank, and gives it with that many requests that are waiting for it."""
    rank = service.ranks()[-1]
    os.kill(rank, signal.SIGSTOP)
    calls = [pool.submit(service.look_up, 0, 2) for _ in range(count)]
    wait_until(lambda: service.metric("meshc_queued_requests") == count)
    return rank, calls


def test_a_full_queue_refuses_at_once():
    with ThreadPoolExecutor() as pool, serving(LOOKUP, max_queue=2) as service:
        rank, calls = hold(service, pool, 2)
        refused = service.look_up(0)
        assert "limit of 2" in refused.error(429) and refused.headers["Retry-After"]
        os.kill(rank, signal.SIGCONT)
        assert [call.result().data for call in calls] == [[10, 30]] * 2
        assert service.look_up(0).data == [10]


def test_sigterm_finishes_the_accepted_requests():
    body = json.dumps({"inputs": [tensor("at", [1])]}).encode()
    with ThreadPoolExecutor() as pool, serving(LOOKUP, n=2, split="data") as service:
        rank, calls = hold(service, pool, 3)
        with service.begin(len(body)) as uploading:
            ending = pool.submit(service.end)
            wait_until(lambda: service.get("/v2/health/ready").code == 503)
            assert "ending" in service.look_up(0).error(503)
            os.kill(rank, signal.SIGCONT)
            assert [call.result().data for call in calls] == [[10, 30]] * 3
            uploading.sendall(body)
            assert reply_on(uploading).data == [20.5]
        assert (ending.result().returncode, ending.result().stderr) == (0, "")


def test_a_second_signal_fails_what_is_left():
    with ThreadPoolExecutor() as pool, serving(LOOKUP) as service:
        _, (call,) = hold(service, pool, 1)
        service.process.send_signal(signal.SIGINT)
        wait_until(lambda: service.get("/v2/health/ready").code == 503)
        service.end(signal.SIGINT)
        assert "stopped" in call.result().error(503)


def assert_recovers(service, restarts=1):
    wait_until(lambda: service.get("/v2/models/program/ready").code == 200)
    assert service.look_up(1, 2).data == [20.5, 30]
    assert service.metric("meshc_restarts_total") >= restarts


@pytest.mark.parametrize("n", [1, 2])
def test_a_killed_rank_fails_its_requests_and_is_replaced(n):
    with ThreadPoolExecutor() as pool, serving(LOOKUP, n=n, split="data") as service:
        rank, calls = hold(service, pool, 3)
        os.kill(rank, signal.SIGKILL)
        for call in calls:
            assert "signal 9" in call.result().error(503)
        assert_recovers(service)
        result = service.end()
        assert result.returncode == 0 and "starting the ranks again" in result.stderr


def test_a_killed_mpirun_is_replaced():
    with serving(LOOKUP, n=2) as service:
        mpirun = int(status_of(service.ranks()[0])[1])
        os.kill(mpirun, signal.SIGKILL)
        wait_until(lambda: service.metric("meshc_restarts_total"))
        assert_recovers(service)


def test_a_silent_rank_is_named_and_replaced():
    with serving(LOOKUP, n=2, split="data", peer_timeout=3) as service:
        os.kill(service.ranks()[-1], signal.SIGSTOP)
        assert "rank 1" in service.look_up(0, 1).error(503)
        assert_recovers(service)


def test_a_run_that_never_ends_is_given_up():
    with serving(LOOKUP, request_timeout=2) as service:
        os.kill(service.ranks()[0], signal.SIGSTOP)
        assert "no reply for 2 s" in service.look_up(0).error(503)
        assert_recovers(service)


def test_ranks_that_cannot_start_again_are_tried_until_they_can():
    with serving(LOOKUP) as service:
        model = service.folder / "program.meshir"
        model.unlink()
        os.kill(service.ranks()[0], signal.SIGKILL)
        wait_until(lambda: service.metric("meshc_restarts_total") >= 2)
        assert service.look_up(0).error(503) and service.get("/v2/health/live").code == 200
        model.write_text(LOOKUP)
        assert_recovers(service, 2)


def test_ranks_of_another_build_are_not_used(tmp_path):
    program, other = (
        Path(shutil.copy(MESHC, tmp_path)),
        Path(shutil.copy(MESHC, tmp_path / "other")),
    )
    other.write_bytes(re.sub(rb"\(sources \w{12}\)", b"(sources 0123456789ab)", MESHC.read_bytes()))
    with serving(LOOKUP, program=program) as service:
        other.replace(program)
        os.kill(service.ranks()[0], signal.SIGKILL)
        wait_until(lambda: service.metric("meshc_restarts_total") >= 2)
        assert service.look_up(0).error(503)
        assert "another build" in service.end().stderr


@pytest.mark.parametrize("stuck", [False, True])
def test_a_killed_service_leaves_nothing_behind(stuck):
    with ThreadPoolExecutor() as pool, serving(LOOKUP, n=2, split="data") as service:
        assert len(service.processes()) >= 4
        if stuck:
            hold(service, pool, 1)
        assert service.end(signal.SIGKILL).returncode == -signal.SIGKILL


def test_under_plain_mpirun_rank_0_listens(rng):
    model = encoder(rng)
    with serving(model, mpirun=2, split="pipeline") as service:
        check_mixed_shapes(service, model, rng, 15)
        for rank in reversed(service.ranks()):
            os.kill(rank, signal.SIGTERM)
        result = finish(service.process)
        assert result.returncode == 0, result.stderr


def test_under_plain_mpirun_a_stuck_run_ends_the_job():
    with serving(LOOKUP, mpirun=2, split="data", request_timeout=1) as service:
        os.kill(service.ranks()[-1], signal.SIGSTOP)
        assert "no reply for 1 s" in service.look_up(0, 1).error(503)
        result = finish(service.process)
        assert result.returncode == 3 and "no reply" in error_of(result)


def test_a_signal_ends_a_service_that_is_still_loading(tmp_path):
    os.mkfifo(tmp_path / "program.meshir")
    process = start([MESHC, "serve", tmp_path / "program.meshir", "--port", 0])
    (rank,) = wait_until(lambda: descendants(process.pid))
    process.terminate()
    result = finish(process)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert not is_alive(rank)


def serve_from_the_first_host():
    rng = np.random.default_rng(0)
    model = encoder(rng)
    with serving(model, n=2, split="pipeline", hostfile=os.environ["HOSTS_FILE"]) as service:
        check_mixed_shapes(service, model, rng, 15)
        there = finish(start(["ip", "netns", "pids", os.environ["HOSTS_NS"] + "h2"])).stdout.split()
        (far,) = [int(pid) for pid in there if Path(f"/proc/{pid}/comm").read_text() == "meshc\n"]
        os.kill(far, signal.SIGKILL)
        wait_until(lambda: service.metric("meshc_restarts_total") and service.metric("meshc_ready"))
        check_mixed_shapes(service, model, rng, 8)


def test_a_service_on_two_hosts_outlives_a_far_rank():
    require_hosts()
    script = f"import sys; sys.path = {sys.path}; import {__name__} as tests; "
    script += "tests.serve_from_the_first_host()"
    result = finish(start([SCRIPT, 2, sys.executable, "-c", script]))
    assert result.returncode == 0, result.stderr


@pytest.mark.full
def test_minilm_is_served(minilm, rng):
    with serving(minilm, n=2, name="minilm") as service, service.triton() as client:
        for shape in (1, 7), (8, 128):
            ids = rng.integers(1000, 20000, shape)
            feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
            assert_close(infer(client, "minilm", feeds), reference(minilm, feeds), atol=1e-4)
        ids = np.ones((1, 600), np.int64)
        with pytest.raises(Exception, match="is 600, but the model takes at most 512") as refused:
            infer(client, "minilm", dict.fromkeys(feeds, ids))
        assert str(minilm.parent) not in str(refused.value)
