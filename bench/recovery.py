"""Times a service with --min-ranks from a host's death to its next right answer.

    sudo python bench/recovery.py [--deaths killed frozen] [--peer-timeout 2] [--rounds 2]

It runs on three pretend hosts (tests/hosts.sh). A dead host leaves each login hanging, which is
the slowest case. The last column is the longest wait of a request while the host is taken back.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from common import MESHC, ROOT, cpu_name, output_of, print_header, print_row

HOSTS, WIDTH, ALLOWANCE_SECONDS = 3, 256, 10
DEATHS = ["killed", "frozen", "cut", "rank"]

# Small whole numbers, so that every split gives the same bits.
FIRST, SECOND, ROWS = np.random.default_rng(0).integers(-2, 3, (3, WIDTH, WIDTH)).astype("f4")
X = ROWS[:1]


def save_model(path: Path) -> None:
    nodes = [
        helper.make_node("MatMul", ["x", "first"], ["h"]),
        helper.make_node("Relu", ["h"], ["r"]),
        helper.make_node("MatMul", ["r", "second"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, X.shape) for n in "xy")
    weights = [numpy_helper.from_array(FIRST, "first"), numpy_helper.from_array(SECOND, "second")]
    graph = helper.make_graph(nodes, "layers", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


class Service:
    def __init__(self, url: str) -> None:
        self._url = url
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self) -> float:
        """The seconds until a right answer. Any other ends the benchmark."""
        start = time.perf_counter()
        x = {"name": "x", "datatype": "FP32", "shape": X.shape, "data": X.tolist()}
        body = json.dumps({"inputs": [x]}).encode()
        with self._opener.open(f"{self._url}/v2/models/model/infer", body, 300) as reply:
            y = json.load(reply)["outputs"][0]["data"]
        if y != (np.maximum(X @ FIRST, 0) @ SECOND).ravel().tolist():
            raise SystemExit("the service gave a wrong answer")
        return time.perf_counter() - start

    def ranks(self) -> int:
        with self._opener.open(f"{self._url}/v2/health/ready", timeout=10) as reply:
            return int(json.load(reply)["ranks"])


@contextlib.contextmanager
def serving(folder: Path, peer_timeout: float) -> Iterator[Service]:
    words = [str(MESHC), "serve", str(folder / "model.onnx"), "--port=0", "--split=tensor"]
    words += [f"-n={HOSTS}", f"--min-ranks={HOSTS - 1}", f"--peer-timeout={peer_timeout}"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(words, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            if not (greeting := process.stdout and process.stdout.readline()):
                raise SystemExit((folder / "log").read_text())
            yield Service(greeting.split()[-1])
        finally:
            process.terminate()


def set_link(*state: str) -> None:
    output_of("ip", "-n", os.environ["HOSTS_NS"] + "sw", "link", "set", f"p{HOSTS}", *state)


def measure(folder: Path, death: str, peer_timeout: float) -> tuple[float, float]:
    """The last host dies. Gives the seconds to the next answer, and the wait at its return."""
    logins = Path(os.environ["HOSTS_LOGINS"]) / f"10.77.0.{HOSTS}"
    with serving(folder, peer_timeout) as service:
        service.ask()
        pids = output_of("ip", "netns", "pids", f"{os.environ['HOSTS_NS']}h{HOSTS}").split()
        if death == "rank":
            pids = [p for p in pids if Path(f"/proc/{p}/comm").read_text() == "meshc\n"]
        elif death == "cut":
            set_link("nomaster")
        else:
            logins.write_text("hangs\n")
        start = time.perf_counter()
        for pid in pids if death != "cut" else []:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGSTOP if death == "frozen" else signal.SIGKILL)
        service.ask()
        recovery = time.perf_counter() - start
        if service.ranks() != HOSTS - (death != "rank"):
            raise SystemExit((folder / "log").read_text())

        set_link("master", "br0")
        logins.unlink(missing_ok=True)
        waits = [0.0]
        while service.ranks() < HOSTS:
            waits.append(service.ask())
            time.sleep(0.02)
        return recovery, max(waits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--deaths", nargs="+", choices=DEATHS, default=DEATHS)
    parser.add_argument("--peer-timeout", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    if "HOSTS_NS" not in os.environ:
        script = str(ROOT / "tests" / "hosts.sh")
        os.execv(script, [script, str(HOSTS), sys.executable, *sys.argv])

    results: dict[str, list[tuple[float, float]]] = {death: [] for death in options.deaths}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_model(folder / "model.onnx")
        for death in options.deaths * options.rounds:
            results[death].append(measure(folder, death, options.peer_timeout))

    floor = options.peer_timeout + ALLOWANCE_SECONDS
    print(f"{cpu_name()}; peer timeout {options.peer_timeout:g} s, so at most {floor:g} s")
    print_header(["Death", "Best, s", "Median, s", "Worst, s", "Wait at its return, s"])
    for death, pairs in results.items():
        times, waits = zip(*pairs, strict=True)
        figures = [min(times), statistics.median(times), max(times)]
        back = "" if death == "rank" else f"{max(waits):.1f}"
        print_row([death, *(f"{seconds:.1f}" for seconds in figures), back])


if __name__ == "__main__":
    main()
