#!/usr/bin/env python3
"""Runs a folder of cases in ONNX's backend-test layout, each on 1 rank and sharded over 3.

A case passes if both runs give the expected shapes, element types and values. It is refused if
meshc ends both with status 1 and one message. Anything else is a fault, and makes this fail.
"""

import argparse
import contextlib
import fnmatch
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

# The tolerances of ONNX's own test runner.
RTOL, ATOL, BFLOAT16_RTOL = 1e-3, 1e-7, 2**-6
DEADLINE = 120  # Seconds. Only a hang takes this long.
ERROR_PREFIX = "meshc: error: "

# Cases run side by side, so nothing may spin while it waits.
SHARED_MACHINE = {"OMPI_MCA_mpi_yield_when_idle": "1", "KMP_BLOCKTIME": "0"}


class Verdict(Enum):
    PASS = "pass"
    REFUSED = "refused"
    FAULT = "fault"


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    detail: str = ""


@dataclass(frozen=True)
class DataSet:
    """One run of a model: files by the names of its inputs and outputs."""

    model: Path
    inputs: dict[str, Path]
    outputs: dict[str, Path]


def data_sets(case: Path) -> list[DataSet]:
    model = case / "model.onnx"
    graph = onnx.load(model, load_external_data=False).graph
    defaults = {tensor.name for tensor in graph.initializer}
    inputs = [value.name for value in graph.input if value.name not in defaults]
    return [
        DataSet(
            model,
            {name: folder / f"input_{i}.pb" for i, name in enumerate(inputs)},
            {value.name: folder / f"output_{i}.pb" for i, value in enumerate(graph.output)},
        )
        for folder in sorted(case.glob("test_data_set_*"))
    ]


def read_tensor(path: Path) -> np.ndarray:
    return numpy_helper.to_array(onnx.load_tensor(path))


def difference(got: np.ndarray, wanted: np.ndarray) -> str | None:
    """How an output falls short, if it does."""
    rtol = RTOL
    if wanted.dtype.name == "bfloat16":  # .npy cannot state it, so meshc writes float32.
        got = got.astype(np.float32) if got.dtype == wanted.dtype else got
        wanted, rtol = wanted.astype(np.float32), BFLOAT16_RTOL
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    if wanted.dtype.kind == "f":
        same = np.isclose(got.astype(float), wanted.astype(float), rtol, ATOL, equal_nan=True)
    else:
        same = got == wanted
    if np.all(same):
        return None
    wrong = np.flatnonzero(~same)
    i = wrong[0]
    return f"{wrong.size} of {got.size} differ: [{i}] is {got.flat[i]}, not {wanted.flat[i]}"


def mesh_text(data: DataSet, ranks: int, seed: int) -> str:
    """A mesh file that splits each input along an axis drawn by lot, if it can an uneven one."""
    lots = random.Random(f"{data.model.parent.name} {seed}")
    lines = [
        f'mesh {{ name: "all" mesh_dimensions {{ name: "x" size: {ranks} }} '
        f"global_device_ids: {list(range(ranks))} }}"
    ]
    for name, path in data.inputs.items():
        dims = onnx.load_tensor(path).dims
        if dims:
            odds = [1 if length < 2 else 8 if length % ranks == 0 else 16 for length in dims]
            chosen = lots.choices(range(len(dims)), odds)[0]
            specs = ["x" if axis == chosen else "unsharded" for axis in range(len(dims))]
            glob = json.dumps(re.sub(r"[*?\[]", "?", name), ensure_ascii=False)
            lines.append(f"shard {{ tensor: {glob} sharding_specs: {json.dumps(specs)} }}")
    return "\n".join(lines) + "\n"


def execute(command: list[str], folder: Path) -> tuple[int | None, str]:
    """A command's status, or None if it hung, and its standard error."""
    environment = {**SHARED_MACHINE, **os.environ, "TMPDIR": str(folder)}
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        errors="backslashreplace",
        env=environment,
    ) as process:
        try:
            errors = process.communicate(timeout=DEADLINE)[1]
        except subprocess.TimeoutExpired:
            process.terminate()  # So that mpirun can end its ranks.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            return None, ""
        return process.returncode, errors


def compare_outputs(data: DataSet, folder: Path) -> Outcome:
    for name, expected in data.outputs.items():
        path = folder / (re.sub(r"[^A-Za-z0-9._-]", "_", name) + ".npy")
        fault = difference(np.load(path), read_tensor(expected)) if path.exists() else "missing"
        if fault:
            return Outcome(Verdict.FAULT, f"{name}: {fault}")
    return Outcome(Verdict.PASS)


def run_meshc(meshc: Path, data: DataSet, ranks: int, seed: int) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="meshc-case-") as name:
        folder = Path(name)
        command = [str(meshc), "run", str(data.model), "--output-dir", str(folder / "out")]
        for input_name, path in data.inputs.items():
            command += ["--input", f"{input_name}={path}"]
        if ranks > 1:
            mesh = folder / "mesh.textproto"
            mesh.write_text(mesh_text(data, ranks, seed), encoding="utf-8")
            command += ["-n", str(ranks), "--mesh", str(mesh)]
        status, errors = execute(command, folder)
        if status == 0:
            return compare_outputs(data, folder / "out")
    if status == 1 and errors.count(ERROR_PREFIX) == 1:
        return Outcome(Verdict.REFUSED, errors.partition(ERROR_PREFIX)[2].strip())
    return Outcome(
        Verdict.FAULT, "hangs" if status is None else f"status {status}: {errors.strip()}"
    )


def judge(meshc: Path, case: Path, ranks: int, seed: int) -> Outcome:
    sets = data_sets(case)
    for data in sets:
        alone = run_meshc(meshc, data, 1, seed)
        if alone.verdict == Verdict.FAULT:
            return alone
        sharded = run_meshc(meshc, data, ranks, seed) if ranks > 1 else alone
        if sharded.verdict != alone.verdict:
            return Outcome(
                Verdict.FAULT, f"on {ranks} ranks, {sharded.verdict.value}: {sharded.detail}"
            )
        if alone.verdict == Verdict.REFUSED:
            return alone
    return Outcome(Verdict.PASS) if sets else Outcome(Verdict.FAULT, "has no test_data_set_N")


def onnxruntime_passes(case: Path) -> bool:
    # It refuses opsets newer than its last release unless told otherwise, before it is loaded.
    os.environ["ALLOW_RELEASED_ONNX_OPSET_ONLY"] = "0"
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    for data in data_sets(case):
        try:
            session = onnxruntime.InferenceSession(data.model, providers=["CPUExecutionProvider"])
            results = session.run(None, {k: read_tensor(path) for k, path in data.inputs.items()})
        except Exception:  # Its errors share no narrower base.
            return False
        pairs = zip(results, data.outputs.values(), strict=True)
        if any(difference(np.asarray(got), read_tensor(path)) for got, path in pairs):
            return False
    return True


def parse_arguments() -> argparse.Namespace:
    built = Path(__file__).resolve().parents[1] / "build" / "meshc"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds CASE/model.onnx and CASE/test_data_set_N")
    parser.add_argument("globs", nargs="*", default=["*"], help="the cases to run")
    parser.add_argument("--meshc", type=Path, default=os.environ.get("MESHC", built))
    parser.add_argument("--ranks", type=int, default=3, help="of the sharded run; 1 leaves it out")
    parser.add_argument("--seed", type=int, default=0, help="chooses the axes that are split")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)) + 1)
    parser.add_argument("--floor", type=float, default=0, help="fail under this percentage")
    parser.add_argument("--onnxruntime", action="store_true", help="count its passes too")
    return parser.parse_intermixed_args()


def main() -> int:
    options = parse_arguments()
    cases = [
        model.parent
        for model in sorted(options.folder.glob("*/model.onnx"))
        if any(fnmatch.fnmatchcase(model.parent.name, glob) for glob in options.globs)
    ]
    if not os.access(options.meshc, os.X_OK):
        sys.exit(f"{options.meshc} is not a program; build it, or name it with --meshc")
    if not cases:
        sys.exit(f"no case in {options.folder} matches")
    counts: Counter[Verdict] = Counter()
    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = pool.map(lambda c: judge(options.meshc, c, options.ranks, options.seed), cases)
        for case, outcome in zip(cases, outcomes, strict=True):
            counts[outcome.verdict] += 1
            if outcome.verdict != Verdict.PASS:
                print(f"{outcome.verdict.value} {case.name}: {outcome.detail}", flush=True)
    share = 100 * counts[Verdict.PASS] / len(cases)
    print(
        f"{len(cases)} cases: {counts[Verdict.PASS]} pass ({share:.1f}%), "
        f"{counts[Verdict.REFUSED]} refused, {counts[Verdict.FAULT]} faults"
    )
    if options.onnxruntime:
        print(f"ONNX Runtime passes {sum(map(onnxruntime_passes, cases))}")
    return int(counts[Verdict.FAULT] > 0 or share < options.floor)


if __name__ == "__main__":
    sys.exit(main())
