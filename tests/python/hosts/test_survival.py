"""--min-ranks: services and data sets that lose hosts, and take them back."""

import concurrent.futures
import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import socket
import threading

import numpy as np
import pytest

from failing_hosts import FailingHosts
from harness import (
    MESHC,
    Graph,
    error_of,
    finish,
    flags,
    launcher_is_hydra,
    meshc,
    refusal,
    save_feeds,
    save_model,
    wait_until,
)
from hosts import address
from large_files import DataSet
from services import is_alive, reply_on, serving, tensor

WIDTH = 64
HOST_OPTION = "-hosts" if launcher_is_hydra() else "--host"
COUNT_TO = """
func @main(%n: i64[]) {
  %one = Constant() {value = i64[] [1]}
  %go = Less(%one, %n)
  %y = while (%go) (%i = %one) {
    %next = Add(%i, %one)
    %again = Less(%next, %n)
    yield %again, %next
  }
  return %y
}"""
NEGATE = "func @main(%x: f32[batch,4]) {\n %y = Neg(%x)\n return %y\n}"
ON_MESH = """mesh @a [x=2] devices [0, 1]
func @main(%x: f32[batch,4]) { %y = cluster @a { %n = Neg(%x)\n yield %n }\n return %y }"""


class Layers:
    """Two products. All numbers are small and whole, so every split gives NumPy's very result."""

    def __init__(self, hidden=96):
        rng = np.random.default_rng(0)
        self.first = rng.integers(-2, 3, (WIDTH, hidden)).astype(np.float32)
        self.second = rng.integers(-2, 3, (hidden, WIDTH)).astype(np.float32)
        g = Graph()
        x = g.input(self.rows(1), name="x", shape=["batch", WIDTH])
        g.output(g.MatMul(g.Relu(g.MatMul(x, self.first)), self.second, results=["y"]))
        self.model = g.model()

    @staticmethod
    def rows(count, seed=0):
        return np.random.default_rng(seed).integers(-3, 4, (count, WIDTH)).astype(np.float32)

    def __call__(self, x):
        return np.maximum(x @ self.first, 0) @ self.second

    def ask(self, service, seed=0):
        return service.post({"inputs": [tensor("x", self.rows(2, seed))]})

    def check(self, service, seed=0):
        assert self.ask(service, seed).data == self(self.rows(2, seed)).ravel().tolist()


def ranks(service):
    return service.metric("meshc_ranks{")


def restarts(service):
    return service.metric("meshc_restarts_total{")


def has_ended(process):
    return process.poll() is not None


@contextlib.contextmanager
def under_load(check, n_clients=3):
    """Calls `check` with ever new seeds. No call may fail, and each client makes one at the end."""
    ending, seeds = threading.Event(), itertools.count()

    def client():
        while not ending.wait(0.005):
            check(next(seeds))
        check(next(seeds))

    with concurrent.futures.ThreadPoolExecutor(n_clients) as threads:
        clients = [threads.submit(client) for _ in range(n_clients)]
        try:
            yield
        finally:
            ending.set()
            for each in clients:
                each.result()


def test_a_service_loses_a_host_under_load_and_takes_it_back():
    layers = Layers()
    options = {"name": "program", "n": 3, "split": "tensor=3", "min_ranks": 2, "peer_timeout": 2}
    with FailingHosts(3) as hosts, serving(layers.model, hosts=hosts, **options) as service:
        wait_until(lambda: ranks(service) == 3)
        with under_load(lambda seed: layers.check(service, seed)):
            hosts.kill(1)
            wait_until(lambda: ranks(service) == 2)
            assert service.get("/v2/health/ready").json == {"ready": True, "ranks": 2}
            hosts.revive(1)
            wait_until(lambda: ranks(service) == 3)
        assert restarts(service) >= 2
        log = service.end().stderr
        wait_until(hosts.are_idle)
    assert f"starts on 2 of 3 ranks, without host {address(1)} (no route to {address(1)})" in log
    assert re.search(
        "ready on 2 ranks, split tensor=2\n(.*\n)*.*ready on 3 ranks, split tensor=3", log
    )


def start_data_set(hosts, model, x, folder, **options):
    """Returns once batches have been finished. The links are so slow that many more are to come."""
    words = ["run", save_model(model, folder), *save_feeds({"x": x}, folder)]
    options = {"batch_size": 16, "output_dir": folder / "out", "peer_timeout": 2, **options}
    process = hosts.start([MESHC, *words, *flags(options)])
    part = folder / "out" / ".meshc" / "0.part"
    wait_until(
        lambda: has_ended(process) or (part.exists() and part.stat().st_size > 3 * x[:16].nbytes)
    )
    return process


def test_a_data_set_loses_a_host_and_another_while_it_starts_again(tmp_path):
    """The second host answers the roll call, and is gone when its rank should start."""
    layers, x = Layers(), Layers.rows(40001)
    named = f"{HOST_OPTION} {address(0)}:2,{address(1)},{address(2)}"
    options = {"n": 4, "split": "tensor", "min_ranks": 2, "mpirun_args": named, "restart": True}
    with FailingHosts(3, slots=2, rate="4mbit") as hosts:
        process = start_data_set(hosts, layers.model, x, tmp_path, **options)
        hosts.logins(1, "works refuses")
        hosts.kill(2)
        result = finish(process)
        wait_until(hosts.are_idle)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"starts on (\d) of 4 ranks", result.stderr)[-1] == "2"
    ran, kept = map(int, re.search(r"(\d+) rows .* after (\d+) ", result.stdout).groups())
    assert kept > 0 and ran + kept == len(x)
    np.testing.assert_array_equal(np.load(tmp_path / "out" / "y.npy"), layers(x))


def test_what_cannot_survive_is_refused_at_the_start(tmp_path):
    def refused(model, status, **options):
        options = {"batch_size": 2, "output_dir": tmp_path / "out", "n": 2, **options}
        return refusal(model, {"x": np.ones((4, 4), np.float32)}, status=status, **options)

    assert "program.meshir: names the devices of 2 ranks" in refused(ON_MESH, 1, min_ranks=1)
    assert "--min-ranks 3 is more than the 2 ranks" in refused(NEGATE, 2, min_ranks=3)
    assert "needs --output-dir" in refused(NEGATE, 2, min_ranks=1, output_dir=None)
    assert "leave --map-by node out" in refused(NEGATE, 2, min_ranks=1, mpirun_args="--map-by node")
    (tmp_path / "hosts").write_text("localhost # The first.\nlocalhost slots = many\n")
    message = refused(NEGATE, 1, min_ranks=1, hostfile=tmp_path / "hosts")
    assert 'hosts:2: host localhost must have from 1 to 65536 slots, but has "many"' in message
    for name in ["-oOption", "a;b"]:
        (tmp_path / "hosts").write_text(f"localhost\n{name}\n")
        message = refused(NEGATE, 1, min_ranks=1, hostfile=tmp_path / "hosts")
        assert f'hosts:2: "{name}" is no host' in message


# The first job leaves another program behind, as ssh can, and fails when its work is done.
FAILS_AT_THE_END = """#!/bin/sh
"$REAL_MPIRUN" "$@" || exit
[ -n "$MESHC_WATCHED_JOB" ] && [ ! -e "$0.pid" ] || exit 0
env -i MESHC_WATCHED_JOB="$MESHC_WATCHED_JOB" setsid sleep 300 >/dev/null 2>&1 &
echo $! >"$0.pid"
exit 1
"""


@pytest.mark.full
def test_a_loss_after_the_last_batch_fails_nothing_and_kills_no_other_program(tmp_path):
    (tmp_path / "mpirun").write_text(FAILS_AT_THE_END)
    (tmp_path / "mpirun").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "REAL_MPIRUN": shutil.which("mpirun")}
    job = DataSet(tmp_path, rows=20, n=2, min_ranks=1)
    result = meshc(*job.words(), env=env)
    other = int((tmp_path / "mpirun.pid").read_text())
    assert is_alive(other)
    os.kill(other, signal.SIGKILL)
    assert "job 1 was lost" in result.stderr
    job.assert_right()


@pytest.mark.full
def test_a_host_freezes_with_an_output_open(tmp_path):
    job = DataSet(tmp_path, rows=1600, n=2, split="data", min_ranks=1, peer_timeout=1)
    part = job.out / ".meshc" / "0.part"
    with FailingHosts(2, rate="1mbit") as hosts:
        process = hosts.start([MESHC, *job.words()])
        wait_until(lambda: has_ended(process) or (part.exists() and part.stat().st_size > 1 << 21))
        hosts.freeze(1)
        wait_until(lambda: has_ended(process) or (job.out / "y.npy").exists())
        hosts.signal(1, signal.SIGCONT)
        result = finish(process)
    assert result.returncode == 0 and "going on in a copy" in result.stderr, result.stderr
    job.assert_right()


@pytest.mark.full
def test_a_frozen_host_too_few_ranks_and_a_model_that_no_longer_fits(tmp_path):
    """The weights take 6 MiB. The first two hosts can hold them, but not the first and the last."""
    layers, mesh = Layers(hidden=12288), tmp_path / "hosts.textproto"
    limits = enumerate(["2.9M", "64M", "2.9M"])
    mesh.write_text("".join(f'host {{ ranks: [{i}] memory_limit: "{m}" }}\n' for i, m in limits))
    options = {"name": "program", "n": 3, "mesh": mesh, "min_ranks": 2, "peer_timeout": 1}

    def is_unready_since(cause):
        reply = service.get("/v2/health/ready")
        return reply.code == 503 and cause in reply.error(503)

    with FailingHosts(3) as hosts, serving(layers.model, hosts=hosts, **options) as service:
        wait_until(lambda: ranks(service) == 3)
        frozen = hosts.processes(2)
        hosts.freeze(2)
        layers.check(service)
        wait_until(lambda: ranks(service) == 2)

        hosts.logins(2, "refuses")
        hosts.kill(1)
        assert "only 1 of 3 ranks is left without host" in layers.ask(service).error(503)
        assert is_unready_since("but --min-ranks is 2") and ranks(service) == 0

        hosts.revive(2)
        wait_until(lambda: is_unready_since("cannot go on with the 2 of 3 ranks that are left"))
        assert "memory" in layers.ask(service).error(503)
        wait_until(lambda: not any(map(is_alive, frozen)))

        hosts.revive(1)
        wait_until(lambda: ranks(service) == 3)
        layers.check(service)
        assert service.end().returncode == 0
        wait_until(hosts.are_idle)


@pytest.mark.full
def test_a_plans_data_set_is_cut_off_from_a_host_and_then_resumed_on_fewer(tmp_path):
    layers, x, plan = Layers(), Layers.rows(40001), tmp_path / "model.plan"
    meshc(
        "compile", save_model(layers.model, tmp_path), n=2, split="tensor", dim="batch=16", o=plan
    )
    with FailingHosts(2, rate="4mbit") as hosts:
        process = start_data_set(hosts, plan, x, tmp_path, min_ranks=2, peer_timeout=1)
        hosts.unplug(1)
        hosts.logins(1, "refuses")
        stopped = finish(process)
        assert stopped.returncode == 3
        assert re.match("only 1 of 2 ranks is left .*; --resume keeps", error_of(stopped))
        assert not (tmp_path / "out" / "y.npy").exists()
        resumed = finish(start_data_set(hosts, plan, x, tmp_path, min_ranks=1, resume=True))
        assert resumed.returncode == 0 and "from an earlier run" in resumed.stdout, resumed.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "out" / "y.npy"), layers(x))


@pytest.mark.full
def test_a_request_under_which_ranks_keep_dying_fails_alone():
    """On one host, which the launcher names. The endless request stands for one that kills."""

    def count_to(n):
        return service.post({"inputs": [tensor("n", np.int64(n))]})

    def job_after(losses):
        return endless.done() or (restarts(service) == losses and ranks(service) == 2)

    with (
        concurrent.futures.ThreadPoolExecutor(2) as threads,
        serving(COUNT_TO, n=2, min_ranks=2) as service,
    ):
        endless = threads.submit(count_to, 1 << 62)
        wait_until(lambda: service.metric("meshc_queued_requests{") == 1)
        other = threads.submit(count_to, 5)
        for losses in range(5):
            if wait_until(lambda losses=losses: job_after(losses)) and not endless.done():
                os.kill(service.ranks()[-1], signal.SIGKILL)
        assert "lost 3 times under this request" in endless.result().error(503)
        assert other.result().data == [5]


@pytest.mark.full
def test_text_is_generated_again_unless_it_has_been_streamed(tmp_path):
    from texts import ChatModel, user

    small, hello = ChatModel(tmp_path, max_position_embeddings=1 << 17), [user("Guten Tag")]
    path, expected = "/v1/chat/completions", small.reply(hello, 10)

    def check(_):
        reply = service.call("POST", path, {"messages": hello, "temperature": 0, "max_tokens": 10})
        assert reply.code == 200, reply.body
        assert reply.json["choices"][0]["message"]["content"] == expected

    options = {"api": "openai", "n": 2, "split": "tensor", "min_ranks": 1, "peer_timeout": 2}
    with FailingHosts(2) as hosts, serving(small.gguf, hosts=hosts, **options) as service:
        wait_until(lambda: ranks(service) == 2)
        body = json.dumps({"messages": hello, "ignore_eos": True, "stream": True}).encode()
        with under_load(check, n_clients=2), service.begin(len(body), path) as stream:
            stream.sendall(body)
            wait_until(lambda: stream.recv(1 << 16, socket.MSG_PEEK).count(b'"content"') > 2)
            hosts.kill(1)
            last = json.loads(reply_on(stream).body.rpartition(b"data: ")[2])
            assert "the ranks were lost" in last["error"]["message"]
            wait_until(lambda: ranks(service) == 1)
            assert service.get("/health").json == {"status": "ok", "ranks": 1}
            before = restarts(service)
            hosts.logins(1, "works refuses works refuses")  # It comes and goes.
            wait_until(lambda: hosts.next_logins(1) == ["refuses"])
            assert (ranks(service), restarts(service)) == (1, before)
            hosts.revive(1)
            wait_until(lambda: ranks(service) == 2)
        assert "starts on 1 of 2 ranks, without host" in service.end().stderr
        wait_until(hosts.are_idle)


@pytest.mark.full
def test_embed_loses_a_host(tmp_path):
    """The link is so slow that both hosts would need 20 s, in which the kill must come."""
    from texts import SmallEncoder

    encoder, texts = SmallEncoder(tmp_path / "model"), [f"Cup {i % 50}" for i in range(20000)]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    options = {"o": "out.npy", "n": 2, "split": "data", "min_ranks": 1, "peer_timeout": 2}
    with FailingHosts(2, rate="1mbit") as hosts:
        process = hosts.start([MESHC, "embed", "model", "texts.txt", *flags(options)], cwd=tmp_path)
        wait_until(lambda: has_ended(process) or hosts.counted("tx")[1] > 100000)
        hosts.kill(1)
        result = finish(process)
    assert result.returncode == 0, result.stderr
    assert re.search("was lost(.*\n)+.*starts on 1 of 2 ranks", result.stderr), result.stderr
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), encoder.vectors(texts), atol=1e-5)


@pytest.mark.full
def test_a_host_whose_first_login_is_slow_takes_part(tmp_path):
    """After a loss, a host would be given only 2 s."""
    job = DataSet(tmp_path, rows=20, n=2, min_ranks=1, peer_timeout=2)
    with FailingHosts(2) as hosts:
        hosts.logins(1, "dawdles works")
        result = finish(hosts.start([MESHC, *job.words()]))
    assert result.returncode == 0 and "without host" not in result.stderr, result.stderr
    job.assert_right()
