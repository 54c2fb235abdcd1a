"""Hosts without a shared file system: a rank reads its own copy of a file if that is right, and
otherwise is sent its tiles and no more."""

import os
import shutil

import numpy as np
import onnx
import pytest

from harness import (
    MESHC,
    Graph,
    assert_close,
    error_of,
    finish,
    load_outputs,
    meshc,
    mpirun_words,
    reference,
    save_feeds,
    save_model,
    start,
)
from hosts import Hosts
from language_models import random_model
from services import serving, tensor
from test_hosts import MIB, assert_carried
from training import Task
from tunings import mmperf_config, write_configs


@pytest.fixture
def work(tmp_path):
    """The folder that each host has for itself."""
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def layer(seed, columns):
    """A weight of 4 KiB a column."""
    rng = np.random.default_rng(seed)
    g = Graph()
    x = g.input(np.linspace(-1, 1, 2048, dtype=np.float32).reshape(2, 1024))
    g.output(g.MatMul(x, g.weight(rng.standard_normal((1024, columns), np.float32) / 32, "w")))
    return g


def save(g, folder, form):
    """Returns the name of the file to run, and of the one that holds the weight."""
    folder.mkdir(exist_ok=True)
    onnx.save(g.model(), folder / "m.onnx", save_as_external_data=form == "data", location="m.data")
    if form == "plan":
        meshc("compile", "m.onnx", n=5, mesh=by_columns(folder, 5), o="m.plan", cwd=folder)
    return "m.plan" if form == "plan" else "m.onnx", f"m.{form}"


def by_columns(folder, n):
    (folder / "mesh").write_text(f"""
        mesh {{ name: "m" mesh_dimensions {{ name: "x" size: {n} }}
                global_device_ids: {[*range(n)]} }}
        shard {{ tensor: "w" sharding_specs: ["unsharded", "x"] }}""")
    return folder / "mesh"


@pytest.mark.parametrize("form", ["onnx", "data", "plan"])
def test_right_stale_short_and_missing_copies(work, form):
    """Hosts 1 to 4 have one of each. Host 4 lacks even the working directory."""
    g, here = layer(0, 5 * 512), work / "job"
    model, weights = save(g, here, form)
    with Hosts(5, own=work) as hosts:
        right, stale, short = (hosts.own_folder(i) / "job" for i in (1, 2, 3))
        for copy in [right, stale, short]:
            shutil.copytree(here, copy)
        with open(stale / weights, "r+b") as file:  # In the middle tile of a late row.
            file.seek(-4 * (10 * 2560 + 1280), os.SEEK_END)
            file.write(np.float32(1000).tobytes())
        os.truncate(short / weights, 9 * MIB)
        options = {} if form == "plan" else {"mesh": by_columns(here, 5)}
        words = [model, *save_feeds(g.feeds, here)]
        result = hosts.meshc("run", *words, output_dir="out", cwd=here, **options)
        assert_close(load_outputs(here / "out"), reference(g.model(), g.feeds), atol=1e-4)
        assert_carried(hosts.counted("rx"), [0, 0, 2 * MIB, 2 * MIB, 2 * MIB])
    assert result.stderr.count(f"{weights}: rank ") == result.stderr.count("meshc: ") == 1


def test_tiles_of_a_programs_files_in_random_layouts(work, rng):
    """With runs that are longer than one piece of the sending, and tiles that are empty."""
    cases = [((3, 2_200_001), "<y, x>"), ((1200, 2200), "<_, x>"), ((1,), "<x>")]
    cases += [((5, 3 * 4 * 8), "<y, x(3,8)>"), ((), "<>")]
    for _ in range(20):
        axes = rng.permutation(["x", "y", "_", "_"])[: rng.integers(1, 5)]
        cases.append((rng.integers(1, 9, len(axes)), f"<{', '.join(axes)}>"))
    lines, expected = [], {}
    for i, (shape, layout) in enumerate(cases):
        w = rng.integers(-99, 99, shape, np.int32)
        np.save(work / f"w{i}.npy", w)
        kind = f"i32[{','.join(map(str, shape))}]"
        lines += [f'%w{i} = Constant() {{value = {kind} file "w{i}.npy"}} : {kind} {layout}']
        lines += [f"%s{i} = Add(%w{i}, %one) : {kind} {layout}"]
        expected[f"y{i}"] = w + np.int32(1)
    results = ", ".join(f"%{name}" for name in expected)
    body = "\n".join([*lines, "yield " + results.replace("y", "s")])
    (work / "p.meshir").write_text(f"""mesh @m [x=2, y=2] devices [0, 1, 2, 3]
        func @main(%one: i32[]) {{
          {results} = cluster @m {{
            {body}
          }}
          return {results}
        }}""")
    with Hosts(2, slots=2, own=work) as hosts:
        words = [work / "p.meshir", *save_feeds({"one": np.int32(1)}, work)]
        assert "no matching copy" in hosts.meshc("run", *words, output_dir=work / "out").stderr
    assert_close(load_outputs(work / "out"), expected)


def test_a_plan_that_is_damaged_on_rank_0_too(work):
    g = layer(0, 5 * 64)
    save(g, work, "plan")
    with open(work / "m.plan", "r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(b"damaged!")
    with Hosts(2, slots=3, own=work) as hosts:
        result = hosts.meshc("run", work / "m.plan", *save_feeds(g.feeds, work), status=1)
    assert "m.plan: is damaged" in error_of(result)


def test_on_one_host_another_file_at_the_same_path(tmp_path):
    """The second rank starts in another folder, where the model has other weights."""
    g = layer(0, 64)
    for rank in range(2):
        save(layer(rank, 64), tmp_path / str(rank), "onnx")
    in_own_folder = ["sh", "-c", 'cd "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}" && exec "$@"', "sh"]
    words = [MESHC, "run", "m.onnx", *save_feeds(g.feeds, tmp_path), "--split=data"]
    words = mpirun_words("-np", 2, *in_own_folder, *words, "--output-dir", tmp_path)
    result = finish(start(words, {"TMPDIR": tmp_path}, tmp_path))
    assert result.returncode == 0, result.stderr
    outputs = load_outputs(tmp_path)
    assert_close(outputs, reference(g.model(), g.feeds), atol=1e-4)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_model_that_changes_under_a_service(tmp_path, in_place):
    """Each new length folds another slice of the table, and so reads the file again."""

    def model(table):
        g = Graph()
        x = g.input(np.zeros((2, 3), np.float32), "x", ["batch", "length"])
        part = g.Slice(table, np.int64([0]), g.Shape(x, start=1))
        g.output(g.Add(x, g.Neg(part), results=["y"]))
        return g.model()

    table, path = np.arange(1 << 19, dtype=np.float32), tmp_path / "program.onnx"
    onnx.save(model(table), path)
    with serving(path, n=2, split="data") as service:
        onnx.save(model(-table), path if in_place else tmp_path / "new.onnx")
        if not in_place:
            os.replace(tmp_path / "new.onnx", path)
        reply = service.post({"inputs": [tensor("x", np.zeros((2, 5000), np.float32))]})
    if in_place:
        assert "has changed since meshc first opened it" in reply.error(500)
    else:
        assert reply.data == 2 * (-table[:5000]).tolist()


def test_training_resumes_from_a_checkpoint_that_only_the_first_host_has(work):
    task = Task(work)
    with Hosts(2, slots=2, own=work) as hosts:
        for epochs, split in [(2, "pipeline=2,tensor=2"), (5, "data")]:
            options = task.options(epochs=epochs, checkpoint=work / "state", resume=epochs > 2)
            result = hosts.meshc("train", task.model, n=4, split=split, **options)
        assert os.listdir(hosts.own_folder(1)) == []
    assert "step 1/" not in result.stdout
    assert_close(task.trained(), task.expected(5), 1e-7, 1e-9)


def test_tuning_that_only_the_first_host_has(work, rng):
    """Rank 1's nine rows are summed in another order, which rounds differently."""
    g = Graph()
    x, w = rng.standard_normal((19, 41), np.float32), rng.standard_normal((41, 37), np.float32)
    g.output(g.MatMul(g.input(x), w, results=["y"]))
    words = ["run", save_model(g.model(), work), *save_feeds(g.feeds, work), "--split=data", "-n2"]
    configs = write_configs(work / "tuning", mmperf_config(m=9))
    with Hosts(2, own=work) as hosts:
        hosts.meshc(*words, output_dir=work / "plain")
        hosts.meshc(*words, output_dir=work / "tuned", tuning=configs)
    plain, tuned = load_outputs(work / "plain"), load_outputs(work / "tuned")
    assert_close(tuned, {"y": x @ w})
    assert (plain["y"][10:] != tuned["y"][10:]).any()


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_a_language_model_that_one_host_lacks(work, form):
    """Host 1 has the files, and host 2 is sent its third of them."""
    model = random_model("mixtral", intermediate_size=3072).stored_as(
        "q8_0" if form == "gguf" else "bf16"
    )
    ids, here = np.arange(6)[None], work / "job"
    here.mkdir()
    path = model.save_gguf(here / "m.gguf", 2) if form == "gguf" else model.save_folder(here, 2)
    size = sum(file.stat().st_size for file in here.iterdir())
    with Hosts(3, own=work) as hosts:
        shutil.copytree(here, hosts.own_folder(1) / "job")
        words = [path, *save_feeds({"input_ids": ids}, work)]
        hosts.meshc("run", *words, output_dir=work / "out", n=3, split="tensor", activations="f32")
        assert_carried(hosts.counted("rx"), [0, 0, size // 3 - 50_000])
    assert_close(load_outputs(work / "out"), {"logits": model.logits(ids)}, atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("split", ["tensor", "pipeline"])
def test_generating_on_hosts_without_the_model(work, split):
    model, prompt = random_model("qwen3_moe"), [5, 6, 7]
    (work / "prompt").write_text("5 6 7")
    words = [model.save_gguf(work / "m.gguf"), "--prompt-ids", work / "prompt"]
    with Hosts(3, own=work) as hosts:
        printed = hosts.meshc("generate", *words, max_tokens=40, n=3, split=split).stdout
    tokens = [int(word) for word in printed.split()]
    assert len(tokens) == 40 and model.shortfall(prompt, tokens) < 0.02
