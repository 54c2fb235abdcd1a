"""Each rank reads and writes its own tiles of large inputs and outputs, here on one host."""

import fcntl
import json
import os
import re
import shutil
import threading

import numpy as np
import pytest

from harness import (
    ROOT,
    Graph,
    assert_close,
    error_of,
    load_outputs,
    meshc,
    on_model,
    refusal,
    run,
    save_feeds,
    save_model,
)
from large_files import (
    MIB,
    DataSet,
    grid,
    random_reshardings,
    save_safetensors,
    smoothed,
    smoothing,
)


def test_random_layouts_orders_and_types(tmp_path):
    job, words = random_reshardings(np.random.default_rng(0), 4, 33, tmp_path)
    meshc("run", *words, n=4)
    job.check(load_outputs(tmp_path / "out"))


def test_tensors_above_the_memory_limit_of_each_rank(tmp_path):
    """From the model, and from a plan that was compiled without the files."""
    x = grid(0, 4096)
    model, given = save_model(smoothing(6), tmp_path), save_feeds({"x": x}, tmp_path)
    limit = {"memory_limit": "12M", "threads": 1}
    explained = json.loads(meshc("explain", model, *given, json=True, **limit).stdout)
    assert sum(t["bytes"] for t in explained["transfers"]) <= 10 * x[0].nbytes
    assert "  output y: m <x, _>\n" in meshc("explain", model, *given, **limit).stdout
    plan = tmp_path / "model.plan"
    meshc("compile", model, dim=["rows=4096", "columns=1024"], o=plan, **limit)
    meshc("run", plan, *given, output_dir=tmp_path / "out", threads=1)
    assert np.array_equal(load_outputs(tmp_path / "out")["y"], smoothed(x))
    assert "above the memory limit" in error_of(meshc("bench", plan, *given, status=1))


@pytest.mark.full
def test_a_plan_for_whole_tensors_is_lowered_again(tmp_path):
    x, plan = grid(1, 1024), tmp_path / "model.plan"
    on_model("compile", smoothing(2), dim=["rows=1024", "columns=1024"], o=plan)
    trace = tmp_path / "trace.json"
    assert np.array_equal(run(plan, {"x": x}, trace=trace)["y"], smoothed(x))
    assert "halo" in trace.read_text()
    assert not re.search("input:x|output:y", trace.read_text())


def two_layers():
    rng = np.random.default_rng(2)
    g = Graph()
    weights = [rng.integers(-1, 2, (256, 256)).astype("f4") for _ in range(2)]
    x = g.input(grid(2, 1030, 256), "x", ["batch", 256])
    h = g.Relu(g.MatMul(x, weights[0]))
    y = g.output(g.MatMul(h, weights[1], results=["y"]))
    g.output(g.ReduceMax(y, np.array([1]), results=["top"]), g.Transpose(y, results=["turned"]))
    y = np.maximum(g.feeds["x"] @ weights[0], 0) @ weights[1]
    return g, {"y": y, "top": y.max(1, keepdims=True), "turned": y.T}


@pytest.mark.full
def test_a_plan_keeps_its_choices_and_its_bits_in_tiles(tmp_path):
    """Whether or not it was compiled with the input's file."""
    rng = np.random.default_rng(6)
    g = Graph()
    h = g.input(rng.standard_normal((256, 1024), "f4"), "x")
    for name in "abcd":
        h = g.Relu(g.MatMul(h, g.weight(rng.standard_normal((1024, 1024), "f4") / 32, name)))
    g.output(h)
    model, given = save_model(g.model(), tmp_path), save_feeds(g.feeds, tmp_path)
    plan, job = tmp_path / "model.plan", {"n": 2, "split": "pipeline"}

    def choice(path, threads):
        return meshc("explain", path, *given, threads=threads, **job).stdout.partition(":")[0]

    planned = choice(model, 64)
    assert planned != choice(model, 1)
    for inputs in given, []:
        meshc("compile", model, *inputs, threads=64, o=plan, **job)
        assert choice(plan, 1) == planned
    np.savez(tmp_path / "whole.npz", **g.feeds)  # Which only rank 0 reads.
    assert_close(run(plan, g.feeds), run(plan, inputs=tmp_path / "whole.npz"), 0, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"n": 3, "split": "tensor"},
        {"n": 4, "split": "pipeline=2,data=2", "microbatches": 3},
    ],
    ids=["sums", "microbatches"],
)
def test_only_small_tensors_pass_through_rank_0(options):
    g, expected = two_layers()
    listed = json.loads(on_model("explain", g.model(), g.feeds, json=True, **options).stdout)
    ends = [t for t in listed["transfers"] if t["kind"] in ("input", "output")]
    assert [t["key"] for t in ends if t["bytes"] > expected["top"].nbytes] == []
    assert not any(re.match("input:x|output:(y|turned)", t["key"]) for t in listed["transfers"])
    assert_close(run(g.model(), g.feeds, **options), expected, 0, 0)


@pytest.mark.full
def test_the_summary_covers_all_tiles_once():
    x = grid(3, 70_000, 5)
    x[[1, 60_000], [1, 4]] = np.nan
    text = """mesh @m [x=3] devices [0, 1, 2]
        func @main(%x: f32[70000,5]) {
          %y = Neg(%x) : <_, x>
          %top = ReduceMax(%y) {axes = [0]}
          %same = Abs(%x) : <_, _>
          return %y, %top, %same
        }"""
    lines = on_model("run", text, {"x": x}).stdout.splitlines()
    assert [line.split(":")[0] for line in lines] == ["y", "top", "same"]
    for line, y in [(lines[0], -x), (lines[2], abs(x))]:
        first = ", ".join(f"{value:.6g}" for value in y.flat[:8])
        figures = f"min -?{abs(np.nanmin(y)):g}  max 99  mean {np.nanmean(y, dtype='f8'):.6g}"
        assert re.search(
            rf"f32\[70000,5\] = \[{first}, ...\]  {figures}  2 NaN", line.replace("-nan", "nan")
        )


def test_archives_bfloat16_and_an_input_that_is_returned(tmp_path):
    a, b, c = (grid(seed, 512) for seed in range(3))
    halves = (b.view("u4") >> 16).astype("u2")
    save_safetensors(tmp_path / "in.safetensors", {"b": halves, "a": a}, {"b": "BF16"})
    np.savez_compressed(tmp_path / "in.npz", c=c)
    text = """mesh @m [x=2] devices [0, 1]
        func @main(%a: f32[512,1024], %b: bf16[512,1024], %c: f32[512,1024]) {
          %sum = Add(%a, %c) : <x, _>
          %minus = Neg(%b) : <_, x>
          return %sum, %minus, %a
        }"""
    outputs = run(text, inputs=[tmp_path / "in.safetensors", tmp_path / "in.npz"])
    assert_close(outputs, {"sum": a + c, "minus": -b, "a": a}, 0, 0)


@pytest.mark.full
def test_an_element_that_cannot_be_converted_is_named():
    x = np.zeros((600, 500), "i8", order="F")
    x[599, 7] = 2**24 + 1
    message = refusal(smoothing(2), {"x": x})
    assert f"cannot hold its element {599 * 500 + 7} (16777217)" in message


def test_a_graph_that_data_cuts():
    """The input crosses the cut in its file, and the last part's output is written in tiles."""
    g = Graph()
    x = g.input(grid(4, 1200, 512), "x")
    keep = g.Greater(g.ReduceSum(x, np.array([1]), keepdims=0), np.float32(-500))
    g.output(g.Neg(g.Compress(x, keep, axis=0), results=["y"]))
    x = g.feeds["x"]
    expected = -x[x.sum(1) > -500]
    assert expected.nbytes > MIB
    assert_close(run(g.model(), g.feeds, n=2, split="data"), {"y": expected}, 0, 0)


@pytest.mark.full
def test_an_output_may_go_to_a_pipe(tmp_path):
    x, pipe, got = grid(5, 300), tmp_path / "y.npy", []
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: got.append(pipe.read_bytes()), daemon=True)
    reader.start()
    on_model("run", smoothing(2), {"x": x}, output_dir=tmp_path)
    reader.join(10)
    assert got[0][128:] == smoothed(x).tobytes()
    assert os.listdir(tmp_path) == ["y.npy"]


@pytest.mark.full
def test_an_output_replaces_its_own_input_behind_a_link(tmp_path):
    x, real, out = grid(6, 512), tmp_path / "real.npy", tmp_path / "out"
    np.save(real, x)
    real.chmod(0o440)
    out.mkdir()
    (out / "y.npy").symlink_to(real)
    meshc("run", save_model(smoothing(2), tmp_path), input=f"x={out}/y.npy", output_dir=out)
    assert np.array_equal(np.load(real), smoothed(x))
    assert (out / "y.npy").is_symlink()
    assert real.stat().st_mode & 0o777 == 0o440


# ---- Data sets


def test_a_data_set_resumes_and_notices_changes(tmp_path):
    job = DataSet(tmp_path, n=2, split="data", rows=70, resume=True)
    assert "rows 48 to 63" in error_of(job.fail_at(50))
    assert (job.out / ".meshc" / "journal").read_bytes().startswith(b"meshc journal 2\n")

    job.x[20, 9000] += 1
    job.save()
    assert "the inputs have changed in rows 16 to 31" in error_of(job.run(status=1))
    job.x[20, 9000] -= 1
    job.save()

    with open(job.out / ".meshc" / "0.part", "r+b") as part:
        part.seek(128 + 47 * job.x[0].nbytes + 3)
        part.write(b"\x00")
    assert "after 32 from an earlier run" in job.run().stdout
    job.assert_right()


def test_a_frozen_rank_of_an_earlier_job_is_shut_out(tmp_path):
    """The test plays one that has stopped in the middle of a write, with its span locked."""
    job = DataSet(tmp_path, n=2, split="data", rows=40, resume=True)
    job.fail_at(20)
    with open(job.out / ".meshc" / "0.part", "r+b", buffering=0) as part:
        fcntl.lockf(part, fcntl.LOCK_EX, 4096, job.x[:20].nbytes)
        result = job.run()
        os.pwrite(part.fileno(), b"late", job.x[:20].nbytes)
    assert "after 16 from" in result.stdout and "going on in a copy" in result.stderr
    job.assert_right()


@pytest.mark.full
def test_a_padded_batch_of_some_rows(tmp_path):
    """Padding repeats the last row that is taken: the one after it would fail."""
    text = """func @main(%x: f32[16,16384], %ids: i64[16]) {
      %table = Constant() {value = f32[1009] [1]}
      %places = Cast(%x) {to = 7}
      %ones = Gather(%table, %places)
      %y = Mul(%x, %ones)
      return %y
    }"""
    job = DataSet(tmp_path, rows=30, text=text, n=3, split="data")
    job.x[24] = 5000
    job.save()
    job.run(rows="3:24")
    assert np.array_equal(load_outputs(job.out)["y"], job.x[3:24])
    summary = job.run(rows="3:24", output_dir=None).stdout
    assert "y: f32[21,16384] = [720, 721, " in summary
    assert f"min 0  max 1008  mean {job.x[3:24].mean(dtype='f8'):.6g}\n" in summary


@pytest.mark.full
def test_a_data_set_in_tiles_goes_on_with_one_rank(tmp_path):
    job = DataSet(tmp_path, n=3, split="data", resume=True)
    job.fail_at(40)
    assert "after 32 from an earlier run" in job.run(n=1, min_ranks=1).stdout
    job.assert_right()
    assert "after 70 from an earlier run" in job.run(n=2, min_ranks=1).stdout


SUMS = """func @main(%x: f32[batch,16384], %ids: i64[batch]) {
  %table = Constant() {value = f32[3,1] [10, 20, 30]}
  %offsets = Gather(%table, %ids)
  %sums = ReduceSum(%x) {axes = [1]}
  %y = Add(%sums, %offsets)
  return %y
}"""


def test_a_run_of_format_2_still_resumes(tmp_path):
    job = DataSet(tmp_path, rows=40, text=SUMS, n=2, split="data", threads=1)
    shutil.copytree(ROOT / "tests" / "data" / "journal-2", job.out / ".meshc")
    assert "after 32 from an earlier run" in job.run(resume=True).stdout
    expected = job.x.sum(1, keepdims=True) + np.float32([10, 20, 30])[job.ids, None]
    assert np.array_equal(load_outputs(job.out)["y"], expected)
