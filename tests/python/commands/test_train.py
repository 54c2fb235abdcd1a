"""`meshc train` against optimisers written in NumPy, and the files that it reads and writes."""

import json
import os
import re
import shutil
import signal
import sys
import time

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from harness import (
    DEADLINE,
    MESHC,
    ROOT,
    Graph,
    assert_close,
    error_of,
    finish,
    flags,
    live_processes,
    meshc,
    on_model,
    reference,
    sanitize_only,
    save_model,
    start,
)
from models import mlp
from training import Task


@pytest.fixture
def task(tmp_path):
    return Task(tmp_path)


@pytest.fixture(scope="module")
def after_20_steps(tmp_path_factory):
    return Task(tmp_path_factory.mktemp("task")).expected(20)


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 2},
        {"n": 3, "split": "pipeline", "microbatches": 3},
        {"n": 3, "split": "tensor"},
        {"n": 2, "split": "data"},
        {"n": 4, "split": "pipeline=2,tensor=2", "microbatches": 2},
    ],
    ids=str,
)
def test_adamw_under_each_split(task, after_20_steps, options):
    result = task.train(epochs=20, eval=task.data, **options)
    assert_close(task.trained(), after_20_steps, 1e-7, 1e-9)
    scores = reference(task.folder / "out.onnx", {"ids": task.ids})["scores"]
    np.testing.assert_allclose(scores, task.scores(**after_20_steps), atol=1e-6)

    assert "training 4 weights of 80 elements" in result.stdout
    assert '"table" is shared by 2 nodes' in result.stderr
    rows = re.findall(r"step \d+/20  loss (\S+) .* eval loss (\S+)  accuracy (\S+)", result.stdout)
    accuracy = np.mean((scores.argmax(-1) == task.labels)[task.labels >= 0])
    first, last = (task.loss("cross-entropy", w) for w in (task.weights, after_20_steps))
    assert [float(x) for x in (rows[0][0], *rows[19][1:])] == pytest.approx(
        [first, last, accuracy], 1e-3
    )


@pytest.mark.parametrize(("loss", "n"), [("mse", 1), ("energy", 2)])
def test_sgd_with_other_losses_and_frozen_weights(task, loss, n):
    options = {"n": n, "split": "data", "train": ["up", "*e", "bias"], "freeze": "b*"}
    labels = "targets" if loss == "mse" else None
    task.train(loss=loss, labels=labels, optimizer="sgd", epochs=3, **options)
    assert_close(task.trained(), task.expected(3, loss, "sgd", frozen=["down", "bias"]), 1e-9)


@pytest.mark.parametrize(
    ("decay", "rates", "split"),
    [
        ("linear", [0, 0.5, 1, 2 / 3, 1 / 3], "pipeline=2,data=2"),
        ("cosine", [0, 0.5, 1, 0.75, 0.25], "tensor=3"),
    ],
)
def test_warm_up_decay_and_clipping(task, decay, rates, split):
    options = {"n": 4 if "," in split else 3, "split": split, "optimizer": "sgd", "lr": 1}
    task.train(epochs=5, warmup=2, decay=decay, clip_norm=0.1, **options)
    expected = task.expected(5, optimizer="sgd", lr=rates, clip=0.1)
    assert_close(task.trained(), expected, 1e-7, 1e-9)
    unclipped = task.expected(5, optimizer="sgd", lr=rates)
    assert not np.allclose(expected["up"], unclipped["up"], atol=1e-3)


def test_a_head_is_trained_and_saved_though_its_names_clash(tmp_path, rng):
    x, y, first, second = (rng.standard_normal((3, 3)) for _ in range(4))
    paths = {}
    for name, source, result, w in ("body", "x", "h", first), ("head", "pooled", "out", second):
        g, paths[name] = Graph(), tmp_path / f"{name}.onnx"
        g.output(g.MatMul(g.input(x, source), g.weight(w, "w"), results=[result]))
        onnx.save(g.model(), paths[name])
    # This default is not saved, so it must not be trained, or the second step would differ.
    signature = "func @main(%h, %weight: f64[3] = f64[3] [-1.0, -1.0, -1.0])"
    between = save_model(
        signature + " {\n %pooled = Mul(%h, %weight)\n return %pooled\n}", tmp_path
    )
    np.savez(tmp_path / "d.npz", x=x, y=y)
    options = {"data": tmp_path / "d.npz", "labels": "y", "loss": "mse", "optimizer": "sgd"}
    options |= {"then": [between, paths["head"]], "lr": 0.1, "epochs": 2}
    meshc("train", paths["body"], o=tmp_path / "tuned.onnx", **options)
    for _ in range(2):
        step = -0.2 * (-x @ first @ second - y) / y.size
        first, second = first - x.T @ step @ second.T, second - (x @ first).T @ step
    for name, expected in ("tuned.onnx", first), ("tuned.head.onnx", second):
        (saved,) = onnx.load(tmp_path / name).graph.initializer
        assert_close({saved.name: numpy_helper.to_array(saved)}, {"w": expected}, 1e-9)
    refused = meshc("train", paths["body"], o=paths["head"], status=2, **options)
    assert "would overwrite" in error_of(refused)


def test_each_epoch_takes_each_row_once_in_an_order_that_the_seed_decides(tmp_path):
    """A step of 1/2 on (w[i] - 1)^2 / 2 halves the distance to 1. One row fills no batch."""
    g = Graph()
    g.output(g.Gather(g.weight(np.zeros(9, np.float32), "w"), g.input(np.arange(2), "i")))
    np.savez(tmp_path / "d.npz", i=np.arange(9), y=np.ones(9))
    options = {"data": tmp_path / "d.npz", "labels": "y", "loss": "mse", "optimizer": "sgd"}
    options |= {"lr": 0.5, "batch_size": 2, "o": tmp_path / "out.onnx", "eval": tmp_path / "d.npz"}
    left_out = set()
    for seed in range(4):
        result = meshc("train", save_model(g.model(), tmp_path), seed=seed, **options)
        w = numpy_helper.to_array(onnx.load(tmp_path / "out.onnx").graph.initializer[0])
        assert sorted(w) == [0] + [0.5] * 8
        assert f"eval loss {(1 + 8 / 4) / 9:.6g}" in result.stdout
        left_out.add(w.argmin())
    assert len(left_out) > 1


def test_constants_are_left_out_unless_named(tmp_path):
    g = Graph()
    ones = np.ones(4, np.float32)
    h = g.Mul(g.input(np.ones((2, 4), np.float32), "x"), g.weight(np.float32(0.5), "scale"))
    h = g.BatchNormalization(h, *[g.weight(ones, name) for name in ["gain", "shift", "mu", "var"]])
    positions = g.Cast(g.input(np.ones((2, 1), np.int64), "at"), to=onnx.TensorProto.FLOAT)
    h = g.Mul(h, g.Cos(g.Identity(g.Mul(positions, g.weight(ones, "frequencies")))))
    h = g.MatMul(h, g.weight(np.eye(4, dtype=np.float32), "val_2"))
    h = g.Add(g.Add(h, g.weight(ones, "val_3")), g.weight(np.float32([1]), "head.bias"))
    h = g.Add(h, g.Floor(g.Cast(g.Less(h, g.weight(ones, "limits")), to=onnx.TensorProto.FLOAT)))
    g.output(g.Add(h, g.weight(np.float32([0, 0, 0, -np.inf]), "mask")))
    np.savez(tmp_path / "d.npz", **g.feeds, y=np.arange(2))

    def listed(**options):
        options |= {"data": tmp_path / "d.npz", "labels": "y", "o": tmp_path / "out.onnx"}
        result = meshc("train", save_model(g.model(), tmp_path), **options)
        return set(re.findall(r"^  (\S+): f32", result.stdout, re.MULTILINE))

    assert listed() == {"gain", "shift", "val_2", "head.bias"}
    assert listed(train=["s*", "frequencies"]) == {"shift", "frequencies"}


def test_the_saved_model_keeps_all_else_and_brings_its_external_data(task):
    model = onnx.load(task.model)
    model.doc_string = "kept"
    model.graph.initializer.append(numpy_helper.from_array(np.arange(3000), "large"))
    onnx.save(model, task.model, save_as_external_data=True, size_threshold=150)
    (task.folder / "elsewhere").mkdir()
    saved = task.folder / "elsewhere" / "out.onnx"
    task.train(o=saved, freeze="up", n=2, split="tensor")
    assert sorted(os.listdir(saved.parent)) == ["out.onnx", "out.onnx.data"]
    before, after = onnx.load(task.model), onnx.load(saved)
    weights = {t.name: numpy_helper.to_array(t) for t in after.graph.initializer}
    assert_close(weights, task.expected(1, frozen=["up"]) | {"large": np.arange(3000)}, 1e-7)
    assert reference(saved, {"ids": task.ids})["scores"].shape == (7, 3, 7)
    for model in before, after:
        model.graph.ClearField("initializer")
    assert before == after


@pytest.mark.parametrize("external", [False, True])
def test_a_head_trains_on_frozen_weights_of_four_bits(rng, tmp_path, external):
    g, x, head = Graph(), rng.random((4, 16), np.float32), rng.random((16, 3), np.float32)
    codes = onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [16, 16], rng.bytes(128), raw=True)
    g.initializers.append(codes)
    hidden = g.MatMul(g.input(x, "x"), g.DequantizeLinear("w", np.float32(0.125)))
    g.output(g.MatMul(hidden, g.weight(head, "head")))
    model, data, saved = tmp_path / "in.onnx", tmp_path / "data.npz", tmp_path / "out.onnx"
    onnx.save(g.model(), model, save_as_external_data=external, size_threshold=100, location="w")
    np.savez(data, x=x, labels=np.zeros((4, 3), np.float32))
    options = {"labels": "labels", "loss": "mse", "optimizer": "sgd", "lr": 0.01, "batch_size": 4}
    meshc("train", model, data=data, train="head", epochs=1, o=saved, **options)

    weights = {t.name: numpy_helper.to_array(t) for t in onnx.load(saved).graph.initializer}
    assert np.array_equal(weights["w"], numpy_helper.to_array(codes))
    h = x @ (weights["w"].astype(np.float32) / 8)
    expected = head - 0.01 * 2 * h.T @ (h @ head) / 12
    np.testing.assert_allclose(weights["head"], expected, atol=1e-5)


def test_weights_that_the_saved_model_would_overwrite_are_refused_at_the_start(task):
    onnx.save(
        onnx.load(task.model),
        task.model,
        save_as_external_data=True,
        size_threshold=0,
        location="out.onnx.data",
    )
    for name in "out.onnx", "out.onnx.data":
        result = task.train(status=2, o=task.folder / name)
        assert f"would overwrite {task.folder}/out.onnx.data" in error_of(result)
        assert not result.stdout


def save_with_another_bias(task, path):
    model = onnx.load(task.model)
    model.graph.initializer[-1].CopyFrom(numpy_helper.from_array(np.ones(4), "bias"))
    onnx.save(model, path)


@pytest.mark.parametrize("change", ["replaced", "rewritten", "touched"])
def test_a_model_that_changes_meanwhile_is_neither_mixed_in_nor_a_loss(task, change):
    """The command prints more than a pipe holds, so it cannot end until that is read."""
    options, original = {"epochs": 3000, "freeze": "bias"}, task.model.read_bytes()
    process = start([MESHC, "train", task.model, *flags(task.options(**options))], cwd=task.folder)
    assert process.stdout.readline()
    if change == "touched":
        os.utime(task.model, (0, 0))
    elif change == "rewritten":
        save_with_another_bias(task, task.model)
    else:
        save_with_another_bias(task, task.folder / "new.onnx")
        os.replace(task.folder / "new.onnx", task.model)
    result = finish(process)
    if change != "replaced":
        assert result.returncode == 3 and not (task.folder / "out.onnx").exists()
        kept = re.search(r"has changed.* --checkpoint (\S+) --resume", error_of(result))[1]
        task.model.write_bytes(original)
        resumed = task.train(checkpoint=task.folder / kept, resume=True, **options)
        assert "resuming after step 3000" in resumed.stderr
    np.testing.assert_array_equal(task.trained()["bias"], task.weights["bias"])


def test_large_weights_are_saved_whole_whether_trained_or_not(tmp_path):
    """The loss is the mean of x times the sum of both, so one step takes x / n from the first."""
    n, g = 300_000, Graph()
    x, first, second = (np.arange(n, dtype=np.float64) % k for k in (3, 5, 7))
    weights = g.Add(g.weight(first, "first"), g.weight(second, "second"))
    g.output(g.Mul(g.input(x[None], "x"), weights, results=["y"]))
    np.savez(tmp_path / "data.npz", x=x[None])
    options = {"loss": "y", "optimizer": "sgd", "lr": n, "train": "first", "peer_timeout": 30}
    saved, model = tmp_path / "out.onnx", save_model(g.model(), tmp_path)
    meshc("train", model, data=tmp_path / "data.npz", o=saved, n=2, **options)
    got = {t.name: numpy_helper.to_array(t) for t in onnx.load(saved).graph.initializer}
    assert_close(got, {"first": first - x, "second": second}, 1e-12, 1e-12)


def metadata(path):
    content = path.read_bytes()
    return json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]


def test_a_killed_run_resumes_to_the_same_weights(task):
    options = {"batch_size": 2, "seed": 5, "checkpoint": task.folder / "kept", "resume": True}
    checkpoint = task.folder / "kept" / "checkpoint.safetensors"
    process = start([MESHC, "train", task.model, *flags(task.options(epochs=10**7, **options))])
    deadline = time.monotonic() + DEADLINE
    while not checkpoint.exists() and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.01)
    for pid in live_processes(process):
        os.kill(pid, signal.SIGKILL)
    assert finish(process).returncode == -signal.SIGKILL
    assert not (task.folder / "out.onnx").exists()

    step = int(metadata(checkpoint)["step"])
    epochs = step // 3 + 2
    task.train(epochs=epochs, batch_size=2, seed=5)
    left_alone = task.trained()
    assert f"resuming after step {step}" in task.train(epochs=epochs, **options).stderr
    assert_close(task.trained(), left_alone, 0, 0)


def test_dropout_resumes_with_the_masks_of_an_unbroken_run(task):
    g = Graph()
    rows = g.Gather(g.weight(np.eye(7), "table"), g.input(task.ids, "ids", ["batch", 3]))
    g.output(g.Dropout(rows, np.float32(0.5), np.True_))
    task.model = save_model(g.model(), task.folder)
    task.train(epochs=4)
    unbroken = task.trained()
    for epochs in 2, 4:
        task.train(epochs=epochs, checkpoint=task.folder / "kept", resume=True)
    assert_close(task.trained(), unbroken, 0, 0)


def test_a_second_writer_is_refused_until_the_first_has_ended(task):
    """The first prints more than a pipe holds, so it cannot end until that is read."""
    kept, other = task.folder / "kept", task.folder / "other.onnx"
    options = {"checkpoint": kept, "resume": True}
    first = start([MESHC, "train", task.model, *flags(task.options(epochs=3000, **options))])
    assert first.stdout.readline()
    rivals = {
        option: start([MESHC, "train", task.model, *flags(task.options(**given))])
        for option, given in {"--checkpoint": options | {"o": other}, "-o": {}}.items()
    }
    refused = {option: finish(rival) for option, rival in rivals.items()}
    assert finish(first).returncode == 0
    for option, result in refused.items():
        assert result.returncode == 1 and not result.stdout
        assert f"another run is writing there; give each run its own {option}" in error_of(result)
    assert "resuming after step 3000" in task.train(epochs=3001, **options).stderr
    assert not other.exists() and not list(task.folder.rglob(".*"))


def test_training_is_kept_when_the_disk_is_full(task, after_20_steps):
    message = error_of(task.train(epochs=20, o="/dev/full", cwd=task.folder, status=3))
    kept = re.search(r"No space.* --checkpoint (\S+) --resume", message)[1]
    resumed = task.train(epochs=20, checkpoint=task.folder / kept, resume=True)
    assert "resuming after step 20" in resumed.stderr
    assert_close(task.trained(), after_20_steps, 1e-7, 1e-9)


@pytest.mark.parametrize("checkpoint", [None, "kept"])
def test_training_is_kept_when_evaluation_fails(task, checkpoint):
    np.savez(task.folder / "bad.npz", ids=task.ids + 7, labels=task.labels)
    options = {"cwd": task.folder, "n": 2}
    result = task.train(eval="bad.npz", checkpoint=checkpoint, status=3, **options)
    kept = re.search(r"Gather.* --checkpoint (\S+) --resume", error_of(result))[1]
    assert "resuming after step 1" in task.train(checkpoint=kept, resume=True, **options).stderr
    assert_close(task.trained(), task.expected(1), 1e-7, 1e-9)


def test_a_checkpoint_resumes_on_other_ranks(task, after_20_steps):
    options = {"checkpoint": task.folder / "kept", "resume": True}
    task.train(epochs=7, n=4, split="tensor=2,data=2", **options)
    task.train(epochs=20, n=3, split="pipeline", **options)
    assert_close(task.trained(), after_20_steps, 1e-7, 1e-9)


@pytest.mark.parametrize("seed", sanitize_only([1], range(3)))
def test_weights_move_between_files_and_any_layout_on_any_ranks(task, after_20_steps, seed):
    rng = np.random.default_rng(seed)

    def shares(n):
        return rng.choice([1, 2, 9], n).tolist() if seed else [1] * n

    def random_mesh():
        """Four of five ranks, in any order; rank 0 may be the one that is left out."""
        sizes = [(2, 2), (1, 4), (4, 1)][rng.integers(3)]
        dims = [
            f'mesh_dimensions {{ name: "{d}" size: {n} shares: {shares(n)} }}'
            for d, n in zip("xy", sizes, strict=True)
        ]
        lines = [f"mesh {{ {' '.join(dims)} global_device_ids: {rng.permutation(4).tolist()} }}"]
        lines.append(f"device_assignment: {rng.permutation(5)[:4].tolist()}")
        for name, value in task.weights.items():
            specs = rng.permutation(["x", "y", "unsharded"])[: value.ndim].tolist()
            lines.append(f'shard {{ tensor: "{name}" sharding_specs: {json.dumps(specs)} }}')
        (task.folder / "mesh.txt").write_text("\n".join(lines))
        return {"mesh": task.folder / "mesh.txt", "n": 5}

    options = {"checkpoint": task.folder / "kept", "resume": True}
    task.train(epochs=18, **options, **random_mesh())
    result = task.train(epochs=20, eval=task.data, **options, **random_mesh())
    assert_close(task.trained(), after_20_steps, 1e-7, 1e-9)
    last = float(re.findall(r"eval loss (\S+)", result.stdout)[-1])
    assert last == pytest.approx(task.loss("cross-entropy", after_20_steps), 1e-5)


def test_a_checkpoint_is_refused_for_other_untrained_weights_alone(task):
    options = {"checkpoint": task.folder / "kept", "resume": True, "freeze": "bias"}
    task.train(**options)
    os.replace(task.folder / "out.onnx", task.model)
    assert "resuming after step 1" in task.train(epochs=2, **options).stderr
    save_with_another_bias(task, task.model)
    assert "untrained weights had other values" in error_of(
        task.train(status=1, epochs=3, **options)
    )


@pytest.fixture(params=[1, 2])
def sample(task, request):
    """The checkpoint that a version of the format wrote after five epochs."""
    (task.folder / "kept").mkdir()
    path = task.folder / "kept" / "checkpoint.safetensors"
    return shutil.copy(ROOT / "tests" / "data" / f"checkpoint-{request.param}.safetensors", path)


def test_each_checkpoint_format_is_still_read(task, sample, after_20_steps):
    result = task.train(epochs=20, checkpoint=sample.parent, resume=True, n=2, split="tensor")
    assert "resuming after step 5" in result.stderr
    assert_close(task.trained(), after_20_steps, 1e-7, 1e-9)


@pytest.mark.parametrize(
    ("options", "damage", "message"),
    [
        ({"resume": False}, bytes, "is there already"),
        ({"optimizer": "sgd"}, bytes, "whose optimizer was adamw, not sgd"),
        ({"batch_size": 3}, bytes, "whose batch-size was 7, not 3"),
        ({"freeze": "up"}, bytes, "has more weights than are trained"),
        ({"epochs": 4}, bytes, "already past epoch 4"),
        ({"n": 2}, lambda b: b[:-1] + bytes([b[-1] ^ 1]), "is damaged"),
        ({}, lambda b: b[:-8], "is damaged"),
        ({}, lambda b: b[:20], "is damaged"),
        ({}, lambda b: b.replace(b'"step":"5"', b'"step":"4"'), "is damaged"),
        ({}, lambda b: re.sub(rb'point":"\d', b'point":"9', b), "use a newer meshc"),
    ],
)
def test_unfit_checkpoints_are_refused(task, sample, options, damage, message):
    sample.write_bytes(damage(sample.read_bytes()))
    options = {"epochs": 9, "checkpoint": sample.parent, "resume": True} | options
    assert message in error_of(task.train(status=1, **options))


@pytest.mark.parametrize(
    ("options", "data", "status", "message"),
    [
        ({"labels": None}, {}, 2, "needs --labels"),
        ({"optimizer": "adam"}, {}, 2, "expected sgd or adamw"),
        ({"lr": 0}, {}, 2, "expected a positive number"),
        ({"resume": True}, {}, 2, "--resume needs --checkpoint"),
        ({"labels": "y"}, {}, 1, 'has no tensor "y"; it has "ids", "labels"'),
        ({"loss": "energy"}, {}, 2, "--loss energy reads no --labels labels"),
        ({"loss": "energi", "labels": None}, {}, 1, 'did you mean "energy"?'),
        ({"train": "left"}, {}, 1, "--train left matches no weight"),
        ({"freeze": "*"}, {}, 1, "no weight left to train"),
        ({}, {"labels": np.zeros((6, 3), int)}, 1, '"labels" has 6 rows, but "ids" has 7'),
        ({}, {"labels": np.zeros((7, 2), int)}, 1, "must have the shape [7, 3]"),
        ({}, {"labels": np.zeros((7, 3))}, 1, "takes the numbers of classes"),
        ({}, {"labels": np.full((7, 3), -1)}, 1, "holds the label -1"),
        ({"n": 2}, {"labels": np.full((7, 3), 7)}, 3, "(cross-entropy)"),
        ({"loss": "mse"}, {"labels": np.full((7, 3, 7), np.nan)}, 3, "not finite at step 1"),
    ],
)
def test_refusals(task, options, data, status, message):
    np.savez(task.data, **{"ids": task.ids, "labels": task.labels} | data)
    assert message in error_of(task.train(status=status, **options))
    assert not (task.folder / "out.onnx").exists()


def train_graph(g, folder, data, **options):
    """Returns the command's result, and the weights that it saved, if any."""
    np.savez(folder / "data.npz", **data)
    out = folder / "out.onnx"
    options = {"data": folder / "data.npz", "loss": "y", "optimizer": "sgd", "o": out} | options
    result = meshc("train", save_model(g.model(), folder), **options)
    saved = onnx.load(out).graph.initializer if out.exists() else []
    return result, {t.name: numpy_helper.to_array(t) for t in saved}


def test_what_is_left_out_is_listed_with_the_reason(tmp_path):
    g = Graph()
    ones = np.ones((1, 2), np.float32)
    h = g.input(ones, "x")
    h = g.MatMul(h, g.weight(np.eye(2, dtype=np.float32), "onnx::MatMul_7"), name="/fc/MatMul")
    h = g.Mul(g.Add(h, g.weight(ones, "fc.bias")), g.weight(np.float32(2), "logit_scale"))
    h = g.Add(h, g.Constant(value=numpy_helper.from_array(ones), results=["table"]))
    g.output(g.Neg(h, results=["y"]), g.Add(h, g.weight(ones, "head.bias")))

    def train(**options):
        result, saved = train_graph(g, tmp_path, g.feeds, lr=1, **options)
        reasons = dict(re.findall(r"(?m)^  (.+), f32\S*: (.+)", result.stdout))
        return result.stdout, reasons, saved["logit_scale"]

    listing, reasons, scale = train(freeze="fc.bias")
    assert "  onnx::MatMul_7 (fc.weight): f32[2,2]" in listing
    assert scale == 2
    assert reasons == {
        "fc.bias": "named by --freeze",
        "logit_scale": "looks constant: a single number",
        "head.bias": "the loss has no gradient by it",
        "table": "a Constant node, not an initializer",
    }
    _, reasons, scale = train(train="logit_scale")
    assert scale == 4  # The loss is -(2 * scale + 1).
    assert reasons["onnx::MatMul_7 (fc.weight)"] == "not named by --train"


@pytest.mark.parametrize("rows", ["batch", 4])
def test_a_loss_of_the_whole_batch_is_evaluated_on_every_example(tmp_path, rows):
    g = Graph()
    x = g.input(np.zeros((4, 2)), "x", [rows, 2])
    g.output(g.ReduceMean(g.Mul(x, g.weight(np.ones(2), "w")), keepdims=0, results=["y"]))
    examples = np.arange(12.0).reshape(6, 2) ** 2
    np.savez(tmp_path / "eval.npz", x=examples)
    options = {"eval": tmp_path / "eval.npz", "batch_size": 4, "n": 2, "status": int(rows == 4)}
    result = train_graph(g, tmp_path, g.feeds, **options)[0]
    if rows == 4:
        assert "one loss for exactly 4" in error_of(result)
    else:
        assert f"eval loss {examples.mean():.6g}" in result.stdout


def test_a_gradient_that_is_just_another_weight_or_an_input(tmp_path):
    g = Graph()
    a, b, c, x = np.arange(1.0, 13).reshape(4, 1, 3)
    product = g.Mul(g.weight(a, "a"), g.weight(b, "b"))
    g.output(g.Add(product, g.Mul(g.weight(c, "c"), g.input(x, "x")), results=["y"]))
    saved = train_graph(g, tmp_path, g.feeds, lr=3)[1]
    assert_close(saved, {"a": a - b, "b": b - a, "c": c - x})


def test_an_input_with_a_default_is_taken_from_the_data(tmp_path):
    g = Graph()
    w, x, scale = np.arange(1.0, 7).reshape(3, 1, 2)
    g.input(scale, g.weight(np.ones((1, 2)), "scale"))
    g.output(g.Mul(g.Mul(g.weight(w, "w"), g.input(x, "x")), "scale", results=["y"]))
    saved = train_graph(g, tmp_path, g.feeds, lr=2)[1]
    assert_close(saved, {"w": w - x * scale, "scale": np.ones((1, 2))})
    np.savez(tmp_path / "eval.npz", **g.feeds)
    result = train_graph(g, tmp_path, {"x": x}, eval=tmp_path / "eval.npz", status=1)[0]
    assert 'has the input "scale", but the training data' in error_of(result)


def test_a_weight_that_overflows_is_not_saved_but_one_that_was_infinite_is(tmp_path):
    g = Graph()
    x = g.input(np.ones((1, 3)), "x")
    g.output(g.Mul(g.Sqrt(g.weight(np.array([0.0, 1, 4]), "w")), x, results=["y"]))
    result, saved = train_graph(g, tmp_path, g.feeds, status=3)
    assert '"w" has become infinite' in error_of(result)
    assert not saved

    g = Graph()
    bias = g.weight(np.array([-np.inf, 0, 0]), "bias")
    g.output(g.Exp(g.Add(g.input(np.zeros((1, 3)), "x"), bias), results=["y"]))
    assert_close(train_graph(g, tmp_path, g.feeds, lr=3)[1], {"bias": np.array([-np.inf, -1, -1])})


@pytest.mark.parametrize("n", [1, 2])
def test_the_memory_limit_counts_the_moments(rng, tmp_path, n):
    g = Graph()
    x = g.input(rng.standard_normal((2, 1024), "f4"), "x")
    g.output(g.MatMul(x, g.weight(rng.standard_normal((1024, 1024), "f4"), "w"), results=["y"]))
    job = {"n": n, "split": "tensor", "threads": 1}

    def needed_mib(optimizer):
        result = train_graph(
            g, tmp_path, g.feeds, optimizer=optimizer, memory_limit="1M", status=1, **job
        )[0]
        return float(re.search(r"would need ([\d.]+) MiB", error_of(result))[1])

    sgd, adamw = needed_mib("sgd"), needed_mib("adamw")
    assert adamw - sgd == pytest.approx(2 * 4 / n, abs=0.11)
    train_graph(g, tmp_path, g.feeds, optimizer="adamw", memory_limit=f"{adamw + 0.1}M", **job)

    job |= {"optimizer": "adamw", "memory_limit": f"{adamw + 0.1}M", "batch_size": 2, "status": 1}
    result = train_graph(g, tmp_path, g.feeds, eval=tmp_path / "data.npz", **job)[0]
    assert "and the copy for --eval, above the memory limit" in error_of(result)
    result = train_graph(g, tmp_path, {"x": np.zeros((256, 1024), "f4")}, **job)[0]
    assert "with the examples, above the memory limit" in error_of(result)


def test_the_choice_of_a_split_counts_the_backward_pass(rng):
    g = mlp(rng, rows=64, width=128, hidden=256)
    job = {"grad": "*.weight", "n": 2, "threads": 1}
    report = json.loads(on_model("explain", g.model(), g.feeds, json=True, **job).stdout)
    (chosen,) = [c for c in report["alternatives"] if c["split"] == report["split"]]
    peak = max(rank["peak_bytes"] for rank in report["ranks"])
    assert (chosen["peak_bytes"], chosen["predicted_ms"]) == (peak, report["predicted_ms"])
    job |= {"split": report["split"], "microbatches": report["microbatches"]}
    result = on_model("explain", g.model(), g.feeds, memory_limit=peak - 1, status=1, **job)
    assert "above the memory limit" in error_of(result)


def test_only_onnx_is_trained_and_never_overwritten(task):
    assert "would overwrite the model" in error_of(task.train(o=task.model, status=2))
    assert "would overwrite the file of --data" in error_of(task.train(o=task.data, status=2))
    clash = {"checkpoint": task.folder / "new", "o": task.folder / "new/./checkpoint.safetensors"}
    assert "-o and --checkpoint both write" in error_of(task.train(status=2, **clash))
    task.model = save_model("func @main(%ids: f32[2]) { return %ids }", task.folder)
    assert "is no ONNX model" in error_of(task.train(status=1))


def test_the_example_reaches_its_accuracy_on_two_meshes(tmp_path):
    example = ROOT / "examples" / "train_classifier.py"
    result = finish(start([sys.executable, example, tmp_path], {"MESHC": str(MESHC)}))
    assert result.returncode == 0, result.stderr
    test = np.load(tmp_path / "test.npz")
    (scores,) = reference(tmp_path / "trained.onnx", {"points": test["points"]}).values()
    assert np.mean(scores.argmax(1) == test["arm"]) >= 0.95
