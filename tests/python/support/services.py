"""Starts `meshc serve` on a free port of this host, and talks to it."""

import contextlib
import http.client
import json
import os
import re
import select
import signal
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype

from harness import DEADLINE, MESHC, finish, flags, mpirun_words, save_model, start, wait_until

LOOKUP = """
func @main(%at: i64[n]) {
  %table = Constant() {value = f32[3] [10.0, 20.5, 30.0]}
  %y = Gather(%table, %at)
  return %y
}
"""
TABLE = np.float32([10, 20.5, 30])

# Without a token, both service/access.c and python/meshc/_text/access.py refuse these headers,
# and let in these values of Host.
FROM_PAGES = [
    {"Host": "example.org"},
    {"Host": "localhost.example.org:8000"},
    {"Host": "127.0.0.1:80@example.org"},
    {"Origin": "https://example.org"},
    {"Origin": "http://localhost:1"},
    {"Origin": "null"},
    {"Sec-Fetch-Site": "cross-site"},
]
OWN_HOSTS = ["LocalHost", "localhost:9000", "[::1]:1"]


def status_of(pid):
    """The fields of /proc/PID/stat from the state on; none if the process is gone."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return []


def is_alive(pid):
    return status_of(pid)[:1] not in ([], ["Z"])


def children(pid):
    pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
    return sorted(child for child in pids if status_of(child)[1:2] == [str(pid)])


def descendants(pid):
    return [each for child in children(pid) for each in [child, *descendants(child)]]


def outside_listeners(pid):
    """The addresses other than the loopback's on which a process accepts TCP connections."""
    sockets = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            sockets.add(os.readlink(link))
    tables = Path(f"/proc/{pid}/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    loopback = "0100007F:", "00000000000000000000000001000000:"
    listening = [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    return [address for address in listening if not address.startswith(loopback)]


def own_listeners(rank):
    """Those of a rank, without the one that it inherits from MPICH's mpirun."""
    return sorted(set(outside_listeners(rank)) - set(outside_listeners(int(status_of(rank)[1]))))


def strict_json(text):
    """As json.loads, but without Python's bare words for NaN and the infinities."""

    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)


def tensor(name, array, **more):
    array = np.asarray(array)
    kind, data = np_to_triton_dtype(array.dtype), array.ravel().tolist()
    return {"name": name, "datatype": kind, "shape": array.shape, "data": data, **more}


@dataclass
class Reply:
    code: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return strict_json(self.body)

    def error(self, code):
        assert self.code == code, self.body
        assert self.headers["Content-Type"] == "application/json"
        return self.json["error"]

    @property
    def data(self):
        """Of the first output."""
        assert self.code == 200, self.body
        return self.json["outputs"][0]["data"]


def reply_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return Reply(response.status, response.headers, response.read())


class Service:
    def __init__(self, process, folder):
        self.process, self.folder, self.seen = process, folder, set()
        line = (
            process.stdout.readline()
            if select.select([process.stdout], [], [], DEADLINE)[0]
            else ""
        )
        found = re.search(r"http://(.+):(\d+)(/v1)?$", line)
        assert found, finish(process, 1).stderr
        self.greeting, self.address = line, (found[1], int(found[2]))

    def call(self, method, path, body=None, headers=None):
        with contextlib.closing(http.client.HTTPConnection(*self.address, DEADLINE)) as connection:
            text = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method, path, text, headers or {})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def get(self, path, headers=None):
        return self.call("GET", path, headers=headers)

    def post(self, body, headers=None):
        return self.call("POST", "/v2/models/program/infer", body, headers)

    def look_up(self, *indices):
        return self.post({"inputs": [tensor("at", np.int64(indices))]})

    def connect(self):
        return socket.create_connection(self.address, DEADLINE)

    def begin(self, length, path="/v2/models/program/infer"):
        """A connection whose request has been let in, and has yet to send its body."""
        connection = self.connect()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n"
        connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        return connection

    def triton(self, **options):
        address = "{}:{}".format(*self.address)
        return triton.InferenceServerClient(address, network_timeout=DEADLINE, **options)

    def infer_at_once(self, model, requests):
        """A future of each request's outputs, from eight clients. Triton's own `async_infer` can
        deadlock with more requests than connections."""

        def infer(feeds):
            with self.triton() as client:
                return arrays_of(client.infer(model, triton_inputs(feeds)))

        with ThreadPoolExecutor(8) as clients:
            return [clients.submit(infer, feeds) for feeds in requests]

    def metric(self, series):
        lines = self.get("/metrics").body.decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(series))

    def processes(self):
        pids = descendants(self.process.pid)
        self.seen.update(pids)
        return pids

    def ranks(self):
        """Their pids, in the order in which they were started."""
        return [pid for pid in self.processes() if not children(pid)]

    def end(self, number=signal.SIGTERM):
        """Checks that nothing is left."""
        self.processes()
        self.process.send_signal(number)
        result = finish(self.process)
        wait_until(lambda: not any(map(is_alive, self.seen)))
        assert not list((self.folder / "tmp").iterdir())
        return result


@contextlib.contextmanager
def serving(model, *words, program=MESHC, mpirun=None, hosts=None, **options):
    """Unless the test ends it, the service must end cleanly on SIGTERM. With `hosts` it runs on
    the first of them, and so must the threads that talk to it; see failing_hosts.py."""
    with tempfile.TemporaryDirectory(prefix="meshc-test-") as name:
        folder = Path(name)
        (folder / "tmp").mkdir()
        command = [program, "serve", *([save_model(model, folder)] if model else []), *words]
        command += flags({"port": 0, **options})
        if mpirun:
            command = mpirun_words("-np", mpirun, *command)
        # An mpirun that is killed cannot remove its shared memory.
        env = {"TMPDIR": str(folder / "tmp"), "OMPI_MCA_btl_vader_backing_directory": name}
        process = (hosts.start if hosts else start)(command, env, folder)
        try:
            service = Service(process, folder)
            yield service
            if not process.stdout.closed:
                result = service.end()
                assert result.returncode == 0, result.stderr
        finally:
            if process.poll() is None:
                for pid in [*descendants(process.pid), process.pid]:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                finish(process)


def triton_inputs(feeds, binary=True):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in feeds.items()
    ]


def infer(client, model, feeds, **options):
    """All outputs by name, through tritonclient."""
    return arrays_of(client.infer(model, triton_inputs(feeds), **options))


def arrays_of(result):
    return {o["name"]: result.as_numpy(o["name"]) for o in result.get_response()["outputs"]}
