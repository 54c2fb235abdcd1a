"""Requests that wait together run as one batch, where that changes no answer."""

import concurrent.futures
import os
import signal

import numpy as np
import pytest

from harness import wait_until
from services import LOOKUP, TABLE, serving, tensor


def ask_together(service, requests):
    """The ranks are stopped until all the requests wait."""
    ranks = service.ranks()
    for rank in ranks:
        os.kill(rank, signal.SIGSTOP)
    with concurrent.futures.ThreadPoolExecutor(len(requests)) as threads:
        replies = threads.map(lambda inputs: service.post({"inputs": inputs}), requests)
        try:
            wait_until(lambda: service.metric("meshc_queued_requests{") == len(requests))
        finally:
            for rank in ranks:
                os.kill(rank, signal.SIGCONT)
        return list(replies)


def test_a_bad_request_fails_alone(rng):
    indices = [rng.integers(3, size=rng.integers(4)) for _ in range(40)]
    indices[7] = indices[30] = np.array([1, 3])
    with serving(LOOKUP, n=2, split="data") as service:
        replies = ask_together(service, [[tensor("at", at)] for at in indices])
        assert service.metric("meshc_merged_requests_total{") > 10
    for at, reply in zip(indices, replies, strict=True):
        if 3 in at:
            assert "out of range" in reply.error(400)
        else:
            assert reply.data == TABLE[at].tolist()


BODIES = {
    "independent": ("%y = Sub(%x, %z)", lambda x, z: x - z),
    "mixed": ("%s = ReduceSum(%z) %y = Sub(%x, %s)", lambda x, z: x - z.sum()),
    "counted": (
        "%n = Size(%z) %s = Cast(%n) {to = 1} %y = Sub(%x, %s)",
        lambda x, z: x - z.size,
    ),
    "turned": ("%y = Transpose(%x)", lambda x, _: x.T),
}


@pytest.mark.parametrize("name", BODIES)
def test_each_request_gets_the_answer_that_it_has_alone(rng, name):
    body, function = BODIES[name]
    pairs = [np.float32(rng.integers(9, size=(2, 1 + i % 3, 2 + i % 2))) for i in range(12)]
    requests = [[tensor("x", x), tensor("z", z)][:: rng.choice([1, -1])] for x, z in pairs]
    with serving(f"func @main(%x: f32[n,m], %z: f32[n,m]) {{ {body} return %y }}") as service:
        replies = ask_together(service, requests)
        assert bool(service.metric("meshc_merged_requests_total{")) == (name == "independent")
    assert [reply.data for reply in replies] == [function(*p).ravel().tolist() for p in pairs]


def test_requests_that_wait_together_share_no_random_numbers():
    program = """func @main(%x: f32[n,3]) {
      %noise = RandomUniform() {shape = [3]}
      %y = Add(%x, %noise)
      return %y
    }"""
    with serving(program) as service:
        replies = ask_together(service, 8 * [[tensor("x", np.zeros((1, 3), np.float32))]])
    assert len({tuple(reply.data) for reply in replies}) == 8
