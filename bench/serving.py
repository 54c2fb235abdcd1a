"""Puts `meshc serve` under load, and times it against `meshc bench`.

    python bench/serving.py [load] [throughput] [--rounds N]

The clients use tritonclient, and share the service's cores. A turn of the service counts by its
mean time for a request, and one of `meshc bench` by the median of as many runs. Ends with status 1
if an answer is wrong or a floor is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from common import (
    MESHC,
    ROOT,
    Timing,
    cpu_name,
    interleave,
    ort_session,
    pinned,
    print_header,
    print_row,
    time_meshc,
)
from models import Feeds, make_feeds, model_path, save_feeds

REQUESTS, CLIENTS, PARTS = 20_000, 16, 5
WORDS, WIDTH, LONGEST = 100, 32, 12
MERGED_ROWS = 32  # The most in a batch of merged requests.
MOST_GROWTH = 0.03  # Of the resident memory, from the end of the first part on.
LEAST_THROUGHPUT = 0.9
TURN = 12  # Requests, or runs.

SMALL_MODEL = """<ir_version: 10, opset_import: ["": 20]>
small (int64[batch, length] ids) => (float[batch, length, 32] y) {
  x = Gather(table, ids)
  a = MatMul(x, first)
  h = Tanh(a)
  b = MatMul(h, second)
  y = Softmax(b)
}"""


@dataclass
class Service:
    address: str
    pid: int

    def client(self) -> Any:
        return triton.InferenceServerClient(self.address)


@contextlib.contextmanager
def serving(model: Path, *options: object) -> Iterator[Service]:
    words = [str(word) for word in (MESHC, "serve", model, "--name", "m", "--port", 0, *options)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            address = process.stdout.readline().partition("http://")[2].strip()
            if not address:
                raise SystemExit(f"{' '.join(words)} failed")
            yield Service(address, process.pid)
        finally:
            process.terminate()


def resident_mib(root: int) -> float:
    """Of a process and all below it."""
    total = 0.0
    for path in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            fields = dict(line.split(":", 1) for line in path.read_text().splitlines())
            if int(fields["Pid"]) == root:
                total += int(fields["VmRSS"].split()[0]) / 1024
            elif int(fields["PPid"]) == root:
                total += resident_mib(int(fields["Pid"]))
    return total


def as_input(name: str, array: Any, binary: bool = True) -> Any:
    described = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return described.set_data_from_numpy(array, binary)


def malformed(rng: np.random.Generator, ids: Any, binary: bool) -> list[Any]:
    outside = ids.copy()
    outside[-1, -1] = WORDS
    choices = [
        [as_input("ids", outside, binary)],
        [as_input("idz", ids, binary)],
        [as_input("ids", ids.astype(np.float32), binary)],
        [as_input("ids", ids.ravel(), binary)],
        [as_input("ids", ids, binary).set_shape([len(ids) + 1, ids.shape[1]])],
        [as_input("ids", ids, binary).set_shape([-1, "?"])],
        [],
    ]
    return choices[rng.integers(len(choices))]


def be_a_client(service: Service, by_word: Any, seed: int) -> int:
    """Gives the number of wrong answers."""
    rng, wrong = np.random.default_rng(seed), 0
    with service.client() as client:
        for index in range(REQUESTS // CLIENTS // PARTS):
            ids = rng.integers(0, WORDS, (rng.integers(1, 5), rng.integers(1, LONGEST + 1)))
            binary, is_bad = bool(rng.integers(2)), index % 10 == 9
            inputs = malformed(rng, ids, binary) if is_bad else [as_input("ids", ids, binary)]
            try:
                y = client.infer("m", inputs, outputs=[triton.InferRequestedOutput("y", binary)])
                got, expected = y.as_numpy("y"), by_word[ids]
                is_right = got.shape == expected.shape and np.allclose(got, expected, 1e-4, 1e-6)
                wrong += is_bad or not is_right
            except InferenceServerException as error:
                wrong += not is_bad or error.status() != "400"
    return wrong


def send_every_shape(service: Service) -> None:
    """A program is kept for each shape, and merging may first bring one up at any time. After this,
    what still grows is a leak."""
    with service.client() as client:
        for shape in itertools.product(range(1, MERGED_ROWS + 1), range(1, LONGEST + 1)):
            client.infer("m", [as_input("ids", np.zeros(shape, np.int64))])


def load(args: argparse.Namespace) -> bool:
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(SMALL_MODEL)
    for name, rows in ("table", WORDS), ("first", WIDTH), ("second", WIDTH):
        weight = rng.standard_normal((rows, WIDTH), np.float32) / 3
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    path = args.folder / "small.onnx"
    onnx.save(model, path)
    by_word = ort_session(path, 1).run(None, {"ids": np.arange(WORDS)[None]})[0][0]

    print_header(["Requests", "Wrong answers", "Requests a second", "Resident MiB, all processes"])
    wrong, memory = 0, []
    with (
        serving(path, "-n", 2, "--split", "pipeline") as service,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        send_every_shape(service)
        for part in range(PARTS):
            start, seeds = time.perf_counter(), range(part * CLIENTS, (part + 1) * CLIENTS)
            wrong += sum(pool.map(partial(be_a_client, service, by_word), seeds))
            rate = REQUESTS / PARTS / (time.perf_counter() - start)
            memory.append(resident_mib(service.pid))
            print_row([REQUESTS // PARTS * (part + 1), wrong, f"{rate:.0f}", f"{memory[-1]:.1f}"])
    return wrong == 0 and memory[-1] <= memory[0] * (1 + MOST_GROWTH)


def time_service(service: Service, feeds: Feeds, expected: Any, clients: int, count: int) -> Timing:
    """The time per request, from the first one's start to the last one's outputs."""
    inputs = [as_input(name, array) for name, array in feeds.items()]

    def ask(_: int) -> Any:
        with service.client() as client:
            for _ in range(count // clients):
                output = client.infer("m", inputs).as_numpy("last_hidden_state")
        return output

    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        outputs = list(pool.map(ask, range(clients)))
        each_ms = 1e3 * (time.perf_counter() - start) / count
    for output in outputs:
        np.testing.assert_allclose(output, expected, rtol=1e-3, atol=1e-4)
    return Timing(each_ms, each_ms)


def compare_throughput(
    args: argparse.Namespace, model: Path, title: str, job: list[object]
) -> float:
    """Prints a row for each number of clients, and gives the least share, best against best."""
    feeds = make_feeds(model, 8)
    expected = ort_session(model, 1).run(None, feeds)[0]
    options = ["--inputs", save_feeds(feeds, args.folder), *job]
    single_runs, shares = [], []

    def time_bench() -> Timing:
        timing = time_meshc(model, *options, iterations=TURN)
        single_runs.append(timing.best_ms)
        return Timing(timing.median_ms, timing.median_ms)

    with pinned(2), serving(model, *options) as service:
        turns = {str(n): partial(time_service, service, feeds, expected, n, TURN) for n in (4, 1)}
        times = interleave({"bench": time_bench, **turns}, args.rounds)
    bench = times.pop("bench")
    for clients, serve in times.items():
        shares.append(bench.best_ms / serve.best_ms)
        cells = [f"{t.best_ms:.1f} ({t.median_ms:.1f})" for t in (bench, serve)]
        cells.append(f"{shares[-1]:.0%} ({bench.median_ms / serve.median_ms:.0%})")
        cells.append(f"{min(single_runs) / serve.best_ms:.0%}")
        print_row([title, clients, *cells])
    return min(shares)


def throughput(args: argparse.Namespace) -> bool:
    model = model_path("minilm", ROOT / ".cache" / "models")
    ranks: list[object] = ["-n", 2, "--threads", 1]
    jobs: dict[str, list[object]] = {
        "1 rank, 2 threads": ["--threads", 2],
        "2 ranks": ranks,
        "2 stages, 1 micro-batch": [*ranks, "--split=pipeline", "--microbatches=1"],
    }
    columns = ["Clients", "bench, best (median) ms", "serve", "Share", "Of bench's fastest run"]
    print_header(["MiniLM, 8x128", *columns])
    return min(compare_throughput(args, model, *job) for job in jobs.items()) >= LEAST_THROUGHPUT


def main() -> None:
    parts = {"load": load, "throughput": throughput}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"default: {' and '.join(parts)}")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    if set(args.parts) - set(parts):
        parser.error(f"the parts are {' and '.join(parts)}")
    print(cpu_name())
    with tempfile.TemporaryDirectory() as folder:
        args.folder = Path(folder)
        missed = [name for name in args.parts or parts if not parts[name](args)]
    if missed:
        raise SystemExit(f"below the floor: {', '.join(missed)}")


if __name__ == "__main__":
    main()
