"""The Python module, as the build stages it in BUILD/python."""

import concurrent.futures
import gc
import itertools
import os
import signal
import tempfile
import threading
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

from harness import (
    ROOT,
    Graph,
    assert_close,
    finish,
    mpirun_words,
    reference,
    save_model,
    start,
    wait_until,
)
from staged import (
    NEEDS_OWN_PROCESS,
    import_staged,
    is_rank,
    processes_on,
    python,
    run_in_own_process,
)

SCRIPTS = ROOT / "tests" / "api"
CPU = "CPUExecutionProvider"

if NEEDS_OWN_PROCESS:

    def test_again_with_the_sanitizers_runtime():
        run_in_own_process(__file__)


@pytest.fixture(scope="module")
def meshc():
    return import_staged()


def test_a_session_quantises_its_weights(meshc):
    g = Graph()
    w = np.zeros((32, 1), np.float32)
    w[:2, 0] = [-8, 2.4]  # Q4_0 gives them steps of 1.
    g.output(g.MatMul(g.input(np.linspace(1, 32, 32, dtype=np.float32)), w))
    model = g.model().SerializeToString()
    with meshc.InferenceSession(model, quantize="q4_0", activations="f32") as session:
        assert session.run(None, g.feeds)[0].tolist() == [-8 * 1 + 2 * 2]


@pytest.fixture(scope="module")
def mlp(tmp_path_factory):
    """A model with symbols, a table that an index can miss, and an input that has a default."""
    rng = np.random.default_rng(1)
    g = Graph()
    x = g.input(np.zeros((1, 6), np.float32), "x", ["batch", 6])
    ids = g.input(np.zeros(1, np.int64), "ids", ["batch"])
    scale = g.weight(np.float32(2), g.input(np.float32(0), "scale"))
    up, table, down = (rng.standard_normal(s, np.float32) for s in [(6, 16), (10, 16), (16, 4)])
    hidden = g.Relu(g.Add(g.MatMul(x, up), g.Gather(table, ids)), results=["hidden"])
    g.output(g.Mul(g.MatMul(hidden, down), scale, results=["y"]), hidden)
    model = onnx.shape_inference.infer_shapes(g.model())
    return save_model(model, tmp_path_factory.mktemp("mlp"))


def mlp_feeds(rng, batch):
    return {"x": rng.standard_normal((batch, 6), np.float32), "ids": rng.integers(0, 10, batch)}


def assert_runs_right(session, path, feeds):
    outputs = dict(zip(["y", "hidden"], session.run(None, feeds), strict=True))
    assert_close(outputs, reference(path, feeds))


@pytest.fixture(scope="module")
def shared(meshc, mlp):
    with meshc.InferenceSession(
        mlp, providers=["CPUExecutionProvider"], ranks=2, split="tensor"
    ) as s:
        yield s


def test_describes_the_model_as_onnx_runtime_does(shared, mlp):
    theirs = onnxruntime.InferenceSession(mlp)
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        ports = [
            [(p.name, p.type, p.shape) for p in getattr(s, method)()] for s in (shared, theirs)
        ]
        assert ports[0] == ports[1] != []


def test_runs_as_onnx_runtime_does(shared, mlp, rng):
    for batch in (3, 1, 0, 40, 3):
        assert_runs_right(shared, mlp, mlp_feeds(rng, batch))
    feeds = {**mlp_feeds(rng, 2), "scale": np.float32(-3)}
    expected = reference(mlp, feeds)
    hidden, y = shared.run(["hidden", "y"], feeds)
    assert_close({"y": y, "hidden": hidden}, expected)
    y += 1  # It is the caller's own.


@pytest.mark.filterwarnings("ignore:the input .x. is converted")
def test_takes_arrays_in_any_form(shared, mlp, rng):
    feeds = mlp_feeds(rng, 4)
    x, expected = feeds["x"], reference(mlp, feeds)["y"]
    askew = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    spaced = np.repeat(x, 2, axis=1)[:, ::2]
    forms = [np.asfortranarray(x), x[::-1].copy()[::-1], spaced, askew, x.astype(">f4"), x.tolist()]
    for form in forms:
        (y,) = shared.run(["y"], {"x": form, "ids": feeds["ids"].astype(np.int32)})
        assert_close({"y": y}, {"y": expected})


def test_threads_share_a_session(shared, mlp, rng):
    requests = [mlp_feeds(rng, 1 + i % 3) for i in range(48)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda feeds: shared.run(["y"], feeds), requests))
    for feeds, (y,) in zip(requests, results, strict=True):
        assert_close({"y": y}, {"y": reference(mlp, feeds)["y"]})


@pytest.mark.parametrize(
    ("names", "change", "error", "text"),
    [
        (["z"], {}, "RefusedError", 'no output "z"; it has "y", "hidden"'),
        ("y", {}, "UsageError", "as a list"),
        (None, {"idz": [1]}, "RefusedError", 'did you mean "ids"'),
        (None, {"x\0": [1]}, "UsageError", "NUL"),
        (
            None,
            {"x": np.ones((3, 6), "f"), "ids": [1, 2]},
            "RefusedError",
            "the dimension batch is 3 .* but 2",
        ),
        (None, {"ids": [0.5]}, "RefusedError", "cannot hold its element 0"),
        (None, {"ids": ["one"]}, "RefusedError", "<U3, which meshc does not take"),
        (None, {"ids": [[1], [2, 3]]}, "RefusedError", '"ids" is no array'),
        (None, {"ids": [10]}, "RunError", "Gather"),
    ],
)
def test_a_failed_run_raises_and_loses_nothing(meshc, shared, mlp, rng, names, change, error, text):
    with pytest.raises(getattr(meshc, error), match=text):
        shared.run(names, {**mlp_feeds(rng, 1), **change})
    assert_runs_right(shared, mlp, mlp_feeds(rng, 1))


def test_a_failed_start_raises(meshc, mlp):
    sequential = meshc.SessionOptions(execution_mode=meshc.ExecutionMode.ORT_SEQUENTIAL)
    two_threads = meshc.SessionOptions(intra_op_num_threads=2)
    for path, options, error, text in [
        ("-none.onnx", {}, meshc.RefusedError, "-none.onnx: cannot open"),
        (b"\x08\xff", {"ranks": 2}, meshc.RefusedError, "ONNX"),
        (mlp, {"split": "tenser"}, meshc.UsageError, 'did you mean "tensor"'),
        (mlp, {"options": ["--mpirun-args=--nonsense"]}, meshc.RanksLostError, "nonsense"),
        (mlp, {"ranks": 0}, meshc.UsageError, "from 1 to"),
        (mlp, {"tiles": {"x": [2]}}, meshc.UsageError, "tiles need comm"),
        (mlp, {"options": "--fork off"}, meshc.UsageError, "list of words"),
        (mlp, {"options": ["--help"]}, meshc.UsageError, "meshc --help"),
        (mlp, {"options": ["--mesh", Path("none")]}, meshc.RefusedError, "none: cannot open"),
        (mlp, {"options": ["--random-inputs"]}, meshc.UsageError, "give the inputs to run"),
        (mlp, {"ranks": 1, "options": ["-n", 2]}, meshc.UsageError, "-n is given twice"),
        (mlp, {"sess_options": two_threads, "threads": 1}, meshc.UsageError, "as 1 and as 2"),
        (mlp, {"sess_options": sequential, "options": ["--fork=auto"]}, meshc.UsageError, "as off"),
        (mlp, {"providers": ["CUDAExecutionProvider"]}, meshc.UsageError, "only the CPU"),
        (mlp, {"providers": [(CPU, {"use_arena": 0})]}, meshc.UsageError, "has no options"),
        (mlp, {"providers": [CPU], "provider_options": [{"a": 1}]}, meshc.UsageError, "no options"),
        (mlp, {"provider_options": [{}]}, meshc.UsageError, "one entry for each"),
    ]:
        with pytest.raises(error, match=text):
            meshc.InferenceSession(path, **options)


def test_a_script_for_onnx_runtime_gives_the_same(meshc, mlp, rng):
    feeds = mlp_feeds(rng, 3)

    def script(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
        options.add_free_dimension_override_by_name("batch", 3)
        assert CPU in ort.get_available_providers()
        session = ort.InferenceSession(mlp, options, [CPU], [{}])
        (y,) = session.run(["y"], feeds, ort.RunOptions())
        threads = session.get_session_options().intra_op_num_threads
        return y, session.get_inputs()[0].shape, session.get_provider_options(), threads

    ours, theirs = script(meshc), script(onnxruntime)
    assert_close({"y": ours[0]}, {"y": theirs[0]})
    assert ours[1:] == theirs[1:] == ([3, 6], {CPU: {}}, 1)
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        members = getattr(onnxruntime, name).__members__.items()
        assert getattr(meshc, name).__members__ == {key: int(value) for key, value in members}


def test_onnx_runtimes_own_objects_are_refused(meshc, shared, mlp, rng):
    options = onnxruntime.SessionOptions()
    options.add_initializer("scale", onnxruntime.OrtValue.ortvalue_from_numpy(np.ones((), "f4")))
    with pytest.raises(meshc.UsageError, match="import meshc as onnxruntime"):
        meshc.InferenceSession(mlp, options)
    with pytest.raises(meshc.UsageError, match="import meshc as onnxruntime"):
        shared.run(None, mlp_feeds(rng, 1), onnxruntime.RunOptions())


@pytest.mark.parametrize("kind", ["SessionOptions", "RunOptions"])
def test_each_of_onnx_runtimes_settings_is_honoured_or_refused(meshc, kind):
    tested_elsewhere = {"intra_op_num_threads", "execution_mode", "log_severity_level", "logid"}
    tested_elsewhere |= {"add_free_dimension_override_by_name", "terminate"}
    always_true = {"use_deterministic_compute"}
    theirs, ours = getattr(onnxruntime, kind)(), getattr(meshc, kind)()
    for name in {name for name in dir(theirs) if name[0] != "_"} - tested_elsewhere - always_true:
        default = getattr(theirs, name)
        if callable(default):
            with pytest.raises((meshc.UsageError, AttributeError), match=name):
                getattr(ours, name)("name", "value")
            continue
        default = default if isinstance(default, bool | str) else int(default)
        assert getattr(ours, name) == default
        other = not default if isinstance(default, bool) else "a" if isinstance(default, str) else 2
        with pytest.raises(meshc.UsageError, match=name):
            setattr(ours, name, other)
    with pytest.raises(AttributeError, match="no setting"):
        ours.misspelt = 1


def test_notices_are_warnings_of_the_call_that_caused_them(meshc, tmp_path):
    g = Graph()
    past = g.input(np.zeros((1, 2), np.float32), "past", ["length", 2])
    now = g.Concat(past, g.input(np.zeros((1, 2), np.float32), "x"), axis=0, results=["now"])
    g.output(now, g.CumSum(now, np.int64(0), results=["sums"]))
    path = save_model(g.model(), tmp_path)
    with pytest.warns(meshc.NoticeWarning, match="no CUDAExecutionProvider"):
        options = {"providers": ["CUDAExecutionProvider", CPU], "carry": {"now": "past"}}
        session = meshc.InferenceSession(path, ranks=2, **options)
    with session:
        with pytest.warns(meshc.NoticeWarning, match='^mine: the input "x" is converted') as seen:
            session.run(None, {"x": [[0.1, 2]]}, meshc.RunOptions(logid="mine"))
        assert [warning.filename for warning in seen] == [__file__]
        with pytest.warns(meshc.NoticeWarning, match="lowered anew") as seen:  # From the ranks.
            for _ in range(6):
                session.run(None, {"x": [[0.1, 2]]})
        assert len(seen) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with meshc.InferenceSession(path, meshc.SessionOptions(log_severity_level=3)) as quiet:
            quiet.run(None, {"x": [[0.1, 2]], "past": [[0.1, 2]]})


def test_every_element_type_from_a_model_in_bytes(meshc, rng):
    g = Graph()
    kinds = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)] + ["f2", "f4", "f8", "?"]
    for dtype in [*kinds, ml_dtypes.bfloat16]:
        g.output(g.Transpose(g.input(rng.integers(0, 3, (2, 3)).astype(dtype))))
    g.output(g.Cast(g.input(np.array([0, 1, 255], np.uint8).view(bool)), to=6))
    with meshc.InferenceSession(g.model().SerializeToString(), ranks=2) as session:
        *turned, brain, truths = session.run(None, g.feeds)
    del session
    gc.collect()
    *given, given_brain, _ = g.feeds.values()
    assert_close(dict(enumerate(turned)), {i: array.T for i, array in enumerate(given)})
    assert_close({0: brain, 1: truths}, {0: given_brain.T.astype("f4"), 1: np.int32([0, 1, 1])})


def test_state_is_carried_until_it_is_reset_or_given(meshc, rng):
    x = rng.integers(0, 9, (5, 3)).astype(np.float32)
    options = {"ranks": 2, "split": "data", "carry": {"sum_after": "sum"}}
    with meshc.InferenceSession(SCRIPTS / "tally.meshir", **options) as session:
        assert [port.name for port in session.get_inputs()] == ["x"]
        assert session.get_outputs() == [meshc.NodeArg("seen", "tensor(float)", [None, None])]

        def assert_sum(count, **state):
            np.testing.assert_array_equal(session.run(None, {"x": x, **state}), [-count * x])

        assert_sum(1)
        assert_sum(2)
        with pytest.raises(meshc.RefusedError, match="rows"):
            session.run(None, {"x": x[1:]})
        assert_sum(3)
        assert_sum(8, sum=7 * x)
        session.reset_state()
        with pytest.raises(meshc.RefusedError, match="missing"):
            session.run(None, {})
        assert_sum(1)
        assert_sum(2)


@pytest.fixture
def own_mlp(mlp, tmp_path):
    """A copy, whose path tells this test's processes from others."""
    path = tmp_path / mlp.name
    path.write_bytes(mlp.read_bytes())
    return path


def test_ranks_end_when_closed_or_collected(meshc, own_mlp, rng):
    with meshc.InferenceSession(own_mlp, dims={"batch": 2}) as session:
        assert session.get_inputs()[0].shape == [2, 6]
        assert processes_on(own_mlp)
    assert not processes_on(own_mlp)
    session.close()
    with pytest.raises(meshc.UsageError, match="closed"):
        session.run(None, mlp_feeds(rng, 2))

    feeds = mlp_feeds(rng, 2)
    (y,) = meshc.InferenceSession(own_mlp).run(["y"], feeds)
    assert not processes_on(own_mlp)
    assert_close({"y": y}, {"y": reference(own_mlp, feeds)["y"]})


def test_a_session_survives_ctrl_c(meshc, own_mlp, rng):
    with meshc.InferenceSession(own_mlp) as session:
        (rank,) = processes_on(own_mlp)
        os.kill(rank, signal.SIGSTOP)
        handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.2)
                session.run(None, mlp_feeds(rng, 1))
        finally:
            signal.signal(signal.SIGALRM, handler)
            os.kill(rank, signal.SIGCONT)
        assert_runs_right(session, own_mlp, mlp_feeds(rng, 2))


def test_an_abandoned_run_does_not_leave_unknown_state(meshc, tmp_path):
    path, x = tmp_path / "tally.meshir", np.ones((2, 3), np.float32)
    path.write_bytes((SCRIPTS / path.name).read_bytes())
    with meshc.InferenceSession(path, carry={"sum_after": "sum"}) as session:
        with pytest.raises(meshc.RunError, match="terminate"):
            session.run(None, {"x": x}, meshc.RunOptions(terminate=True))
        np.testing.assert_array_equal(session.run(None, {"x": x}), [-x])
        (rank,) = processes_on(path)
        os.kill(rank, signal.SIGSTOP)
        options = meshc.RunOptions()
        try:
            with pytest.raises(meshc.RunError, match="terminate"):
                threading.Timer(0.5, setattr, [options, "terminate", True]).start()
                session.run(None, {"x": x}, options)
        finally:
            os.kill(rank, signal.SIGCONT)
        with pytest.raises(meshc.UsageError, match="reset_state"):
            session.run(None, {"x": x})
        session.reset_state()
        np.testing.assert_array_equal(session.run(None, {"x": x}), [-x])


def test_a_model_in_bytes_reads_no_other_open_file(meshc, tmp_path):
    (tmp_path / "private").write_bytes(np.float32([1, 2]).tobytes())
    with open(tmp_path / "private") as private:
        g = Graph()
        g.output(g.Add(g.input(np.zeros(2, np.float32)), np.zeros(2, np.float32)))
        model = g.model()
        onnx.external_data_helper.set_external_data(
            model.graph.initializer[0], str(private.fileno())
        )
        model.graph.initializer[0].ClearField("raw_data")
        with pytest.raises(meshc.RefusedError, match="outside"):
            meshc.InferenceSession(model.SerializeToString())


def test_a_killed_rank_raises(meshc, own_mlp, rng):
    with meshc.InferenceSession(own_mlp, ranks=2) as session:
        os.kill(max(pid for pid, p in processes_on(own_mlp).items() if is_rank(p)), signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(meshc.RanksLostError, match="signal 9"):
                session.run(None, mlp_feeds(rng, 2))
    assert not processes_on(own_mlp)


@pytest.mark.usefixtures("meshc")
@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_a_script(ending, tmp_path):
    path = tmp_path / "count.meshir"
    path.write_bytes((SCRIPTS / path.name).read_bytes())
    script = start(python(SCRIPTS / "script.py", path, 2**60 if ending else 3))
    try:
        assert script.stdout.readline() == "running\n", script.stderr.read()
        if ending:
            os.killpg(script.pid, ending)
    finally:
        result = finish(script)
    assert result.returncode == -(ending or 0), result.stderr
    if ending == signal.SIGKILL:
        wait_until(lambda: not processes_on(path))
    assert not processes_on(path)
    assert ending != signal.SIGINT or result.stderr.endswith("KeyboardInterrupt\n")


KILLED_WITH_A_WORKER = """
import os, signal, sys
import meshc
os.environ.pop("LD_PRELOAD", None)
session = meshc.InferenceSession(sys.argv[1], ranks=2)
if worker := os.fork():
    print(worker, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
signal.pause()
"""


@pytest.mark.usefixtures("meshc")
def test_a_forked_worker_does_not_keep_a_killed_scripts_ranks(tmp_path):
    path = tmp_path / "count.meshir"
    path.write_bytes((SCRIPTS / path.name).read_bytes())
    script = start(python("-c", KILLED_WITH_A_WORKER, path))
    worker = int(script.stdout.readline())
    try:
        wait_until(lambda: not processes_on(path))
    finally:
        os.kill(worker, signal.SIGKILL)
        finish(script)


@pytest.mark.usefixtures("meshc")
@pytest.mark.parametrize(("case", "ranks"), [("beside_mpi", 0), ("together", 4)])
def test_with_mpi4py(case, ranks):
    launcher = mpirun_words("-np", ranks) if ranks else []
    with tempfile.TemporaryDirectory(prefix="meshc-test-") as private:
        command = [*launcher, *python("-m", "mpi4py", SCRIPTS / "with_mpi4py.py", case)]
        result = finish(start(command, {"TMPDIR": private}))
    assert (result.returncode, result.stdout) == (0, "passed\n"), result.stderr


@pytest.mark.full
@pytest.mark.parametrize("split", ["tensor", "pipeline"])
def test_decoding_with_a_carried_cache(meshc, exported, rng, split):
    path = exported("gpt2_past") / "model.onnx"
    theirs = onnxruntime.InferenceSession(path)
    past = [port for port in theirs.get_inputs() if port.name.startswith("past")]
    carry = {"present.*": "past_key_values.*"}
    with meshc.InferenceSession(path, ranks=2, split=split, carry=carry) as ours:
        assert [port.name for port in ours.get_outputs()] == ["logits"]
        for batch in (1, 2):
            state = {p.name: np.zeros((batch, p.shape[1], 0, p.shape[3]), "f4") for p in past}
            for first, end in itertools.pairwise([0, *range(5, 40)]):
                feeds = {
                    "input_ids": rng.integers(0, 200, (batch, end - first)),
                    "attention_mask": np.ones((batch, end), np.int64),
                    "position_ids": np.broadcast_to(np.arange(first, end), (batch, end - first)),
                }
                logits, *present = theirs.run(None, feeds | state)
                state = dict(zip(state, present, strict=True))
                assert_close({"logits": ours.run(None, feeds)[0]}, {"logits": logits})
            ours.reset_state()
