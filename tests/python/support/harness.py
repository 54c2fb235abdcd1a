"""Runs the built program as a user would, and ONNX Runtime as the reference.

Wherever a model is asked for, it may be a Path, an onnx.ModelProto, or the text of a mesh program.
Keyword options become flags: `n=3, split="tensor", output_dir=p` is `-n 3 --split tensor
--output-dir p`. A list repeats its flag, True gives a bare one, and None or False gives none.
"""

import contextlib
import functools
import os
import re
import signal
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

ROOT = Path(__file__).resolve().parents[3]
MESHC = Path(os.environ.get("MESHC", ROOT / "build" / "meshc")).resolve()
DEADLINE = 120  # Seconds. Only a hang takes this long.

SYNC_SENDS = {"MESHC_SYNC_SENDS": "1"}  # As `env`: no send ends before its receive starts.

# Tests run side by side, so nothing may spin while it waits.
SHARED_MACHINE = {"OMPI_MCA_mpi_yield_when_idle": "1", "KMP_BLOCKTIME": "0"}
SHARED_MACHINE["OMPI_MCA_btl_tcp_if_include"] = "lo"  # Whatever its real network is like.
# hwloc's plug-ins find graphics cards and the like, and every rank would load X11 and ICU for them.
SHARED_MACHINE["HWLOC_PLUGINS_PATH"] = os.devnull


def sanitize_only(kept, cases):
    """The cases of a test with one parameter. Those that are not kept are marked `unsanitized`."""
    assert all(case in cases for case in kept)
    return [c if c in kept else pytest.param(c, marks=pytest.mark.unsanitized) for c in cases]


@functools.cache
def launcher_is_hydra():
    """Whether the mpirun on the PATH is MPICH's. Otherwise it is Open MPI's."""
    return "HYDRA" in subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout


def mpirun_words(*arguments):
    """Plain mpirun, allowed to run as root and with more ranks than cores."""
    leave = [] if launcher_is_hydra() else ["--allow-run-as-root", "--oversubscribe"]
    return ["mpirun", *leave, *arguments]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def flags(options):
    words = []
    for key, given in options.items():
        flag = "-" + key if len(key) == 1 else "--" + key.replace("_", "-")
        for value in given if isinstance(given, list) else [given]:
            if value is not None and value is not False:
                words += [flag] if value is True else [flag, value]
    return words


def start(words, env=None, cwd=None):
    """Starts a command in a session of its own, whose id is the command's pid."""
    mark = uuid.uuid4().hex
    process = subprocess.Popen(
        [str(word) for word in words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="backslashreplace",
        env={**SHARED_MACHINE, **os.environ, **(env or {}), f"TEST_JOB_{mark}": "1"},
        cwd=cwd,
        start_new_session=True,
    )
    process.mark = mark.encode()
    return process


def live_processes(process):
    """The pids of `process` and of all that it started, as far as they still run.

    Launchers start sessions of their own, so these are also known by a variable that they inherit.
    """
    pids = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, _, session = (folder / "stat").read_text().rpartition(")")[2].split()[:4]
            if state != "Z" and (
                int(session) == process.pid or process.mark in (folder / "environ").read_bytes()
            ):
                pids.append(int(folder.name))
    return sorted(pids)


def finish(process, deadline=DEADLINE):
    """Waits for a started command. Past the deadline, ends all its processes and fails."""
    try:
        stdout, stderr = process.communicate(timeout=deadline)
    except subprocess.TimeoutExpired:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        for pid in live_processes(process):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        stderr = process.communicate()[1]
        raise AssertionError(f"no end after {deadline} s: {process.args}\n{stderr}") from None
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def meshc(*words, status=0, mpirun=None, env=None, cwd=None, deadline=DEADLINE, **options):
    """Runs `meshc WORDS OPTIONS`, and checks its exit status unless `status` is None.

    `mpirun` starts it under plain mpirun: a number of ranks, or a list of mpirun's arguments.
    """
    command = [MESHC, *words, *flags(options)]
    with tempfile.TemporaryDirectory(prefix="meshc-test-") as private:
        if mpirun is not None:
            arguments = ["-np", mpirun] if isinstance(mpirun, int) else mpirun
            command = mpirun_words(*arguments, *command)
            # Jobs that share a session folder can remove it under one another.
            env = {"TMPDIR": private, **(env or {})}
        result = finish(start(command, env, cwd), deadline)
    assert status is None or result.returncode == status, (
        f"exit status {result.returncode}, not {status}: "
        f"{' '.join(result.args)}\n{result.stdout[-2000:]}{result.stderr}"
    )
    return result


def save_model(model, folder):
    """The path of a model, which is written into `folder` unless it is a file already."""
    if isinstance(model, onnx.ModelProto):
        path = Path(folder) / "model.onnx"
        path.write_bytes(model.SerializeToString())
    elif isinstance(model, str) and "func " in model:
        path = Path(folder) / "program.meshir"
        path.write_text(model)
    else:
        path = Path(model)
    return path


def save_feeds(feeds, folder):
    """Writes arrays into `folder`, and returns the flags that name them."""
    words = []
    for index, (name, value) in enumerate((feeds or {}).items()):
        array = np.asarray(value)
        if array.dtype.kind == "V":  # bfloat16, which .npy cannot state.
            path = Path(folder) / f"input{index}.pb"
            path.write_bytes(numpy_helper.from_array(array).SerializeToString())
        else:
            path = Path(folder) / f"input{index}.npy"
            np.save(path, array)
        words += ["--input", f"{name}={path}"]
    return words


def on_model(command, model, feeds=None, *words, **options):
    """Runs `meshc COMMAND MODEL` on the feeds. The options are those of `meshc`."""
    with tempfile.TemporaryDirectory(prefix="meshc-test-") as folder:
        path = save_model(model, folder)
        return meshc(command, path, *save_feeds(feeds, folder), *words, **options)


class Outputs(dict):
    """Arrays by the stem of their file. An output's own name finds them too."""

    def __missing__(self, name):
        stem = re.sub(r"[^A-Za-z0-9._-]", "_", name)
        if stem not in self:
            raise KeyError(f"no output {name!r} among {list(self)}")
        return self[stem]


def load_outputs(folder):
    return Outputs({path.name[:-4]: np.load(path) for path in sorted(Path(folder).glob("*.npy"))})


def run(model, feeds=None, *words, **options):
    """The outputs of `meshc run`, as in `run(model, {"x": x}, n=3, split="tensor")["y"]`."""
    with tempfile.TemporaryDirectory(prefix="meshc-test-") as folder:
        on_model("run", model, feeds, *words, output_dir=folder, **options)
        return load_outputs(folder)


def error_of(result):
    """The one error message of a failed command."""
    assert result.stderr.count("meshc: error: ") == 1, result.stderr
    return result.stderr.partition("meshc: error: ")[2]


def refusal(model, feeds=None, *words, command="run", status=1, **options):
    """The one error message of a command that must fail with `status`."""
    return error_of(on_model(command, model, feeds, *words, status=status, **options))


def reference(model, feeds=None):
    """ONNX Runtime's outputs by name, from the graph as it is written."""
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads = 1
    settings.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, settings, providers=["CPUExecutionProvider"])
    arrays = session.run(None, {name: np.asarray(value) for name, value in (feeds or {}).items()})
    return {output.name: array for output, array in zip(session.get_outputs(), arrays, strict=True)}


def assert_close(actual, expected, rtol=1e-4, atol=1e-5):
    """Each expected array, by name, has the same type and shape; all but floats are exact."""
    assert expected, "nothing to compare"
    for name, value in expected.items():
        got, wanted = actual[name], np.asarray(value)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (
            f"{name}: {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
        )
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=rtol, atol=atol, err_msg=name)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=name)


def assert_matches_reference(model, feeds=None, *words, rtol=1e-4, atol=1e-5, **options):
    assert_close(run(model, feeds, *words, **options), reference(model, feeds), rtol, atol)


class Graph:
    """Builds an ONNX model, and its feeds beside it.

    g = Graph()
    x = g.input(np.ones((2, 3), np.float32), shape=["batch", 3])
    g.output(g.Softmax(g.MatMul(x, weight_array), axis=-1))
    assert_matches_reference(g.model(), g.feeds, n=2)
    """

    def __init__(self, opset=23):
        self.opset = opset
        self.feeds = {}
        self.nodes, self.inputs, self.outputs, self.initializers = [], [], [], []

    def input(self, array, name=None, shape=None):
        name = name or f"x{len(self.inputs)}"
        array = self.feeds[name] = np.asarray(array)
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        dims = array.shape if shape is None else shape
        self.inputs.append(helper.make_tensor_value_info(name, element, dims))
        return name

    def weight(self, array, name=None):
        name = name or f"w{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def op(self, op_type, *operands, results=1, name=None, **attributes):
        """An operand is a value's name, None if omitted, or an array, which becomes a weight.

        `results` is a count or a list of names. Returns the name, or with several a list.
        """
        name = name or f"{op_type}_{len(self.nodes)}"
        inputs = [
            "" if x is None else x if isinstance(x, str) else self.weight(x) for x in operands
        ]
        if isinstance(results, int):
            results = [f"{name}_out{index}" for index in range(results)]
        self.nodes.append(helper.make_node(op_type, inputs, results, name, **attributes))
        return results[0] if len(results) == 1 else results

    def __getattr__(self, op_type):
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *operands, **attributes: self.op(op_type, *operands, **attributes)

    def output(self, *names):
        """Their types are left to be inferred. Returns the first name."""
        self.outputs += [helper.make_empty_tensor_value_info(name) for name in names]
        return names[0]

    def model(self):
        graph = helper.make_graph(self.nodes, "test", self.inputs, self.outputs, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        if any(node.domain == "com.microsoft" for node in self.nodes):
            opsets.append(helper.make_opsetid("com.microsoft", 1))
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)
