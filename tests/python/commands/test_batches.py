"""`run --batch-size` and `--rows`: how a data set is read and cut."""

import os
import re
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from onnx import numpy_helper

from harness import (
    MESHC,
    Graph,
    assert_close,
    error_of,
    finish,
    load_outputs,
    on_model,
    reference,
    refusal,
    run,
    save_feeds,
    save_model,
    start,
)
from models import dense, ints, mlp, normal, transformer

NEGATE = "func @main(%x: f32[*]) { %y = Neg(%x)\n return %y }"


def program(arguments, *lines):
    return f"func @main({arguments}) {{\n" + "\n".join(lines) + "\nreturn %y }"


@pytest.mark.parametrize(
    ("n", "split"), [(1, "auto"), (3, "pipeline"), (2, "tensor"), (4, "pipeline=2,data=2")]
)
def test_batches_give_what_one_run_gives(rng, n, split):
    g = transformer(rng, rows=41, layers=1)
    outputs = run(g.model(), g.feeds, batch_size=4, n=n, split=split)
    assert_close(outputs, reference(g.model(), g.feeds), atol=1e-4)


def save_as(form, array, folder):
    """Returns the option that gives the array as the input x."""
    path = folder / f"data.{form}"
    with path.open("wb") as file:
        if form == "npy":
            np.save(file, array)
        elif form == "pb":
            file.write(numpy_helper.from_array(array).SerializeToString())
        elif form == "safetensors":
            file.write(safetensors.numpy.save({"before": np.arange(3), "x": array}))
        else:
            getattr(np, form)(file, before=np.arange(3), x=array)
    return {"input": f"x={path}"} if form in ("npy", "pb") else {"inputs": path}


@pytest.mark.parametrize("form", ["npy", "savez", "savez_compressed", "safetensors", "pb"])
@pytest.mark.parametrize("seed", range(6))
def test_any_rows_of_any_file(tmp_path, form, seed):
    rng = np.random.default_rng([seed, len(form)])
    rows = int(rng.choice([9, 300, 9000]))
    shape = (rows, *rng.integers(2, 9, rng.integers(1, 3) if seed else 0))
    array = rng.integers(0, 200, shape).astype(["f4", "f8", "u1", "i8", "f2", "f4"][seed])
    if form not in ("pb", "safetensors"):
        array = array.astype(array.dtype.newbyteorder("<>"[seed % 3 == 1]), order="CF"[seed % 2])
    first, end = sorted(rng.choice(rows + 1, 2, replace=False))
    outputs = run(
        NEGATE,
        batch_size=int(rng.integers(1, 8) * (1 + rows // 100)),
        rows=f"{first}:{end}",
        **save_as(form, array, tmp_path),
    )
    assert_close(outputs, {"y": -array[first:end].astype("f4")}, rtol=0, atol=0)


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize("rows", [":", "4:", ":4", "7:8", "8:99", "5:5", "10:20", "50:"])
def test_rows_are_a_slice(rng, rows, batch_size):
    x = normal(rng, 10, 2)
    part = slice(*[int(bound) if bound else None for bound in rows.split(":")])
    assert_close(run(NEGATE, {"x": x}, rows=rows, batch_size=batch_size), {"y": -x[part]})


@pytest.mark.parametrize(("rows", "n"), [(0, 1), (0, 2), (1, 2)])
def test_fewer_rows_than_a_batch(rng, rows, n):
    g = mlp(rng, rows=rows, layers=1)
    expected = reference(g.model(), g.feeds)
    assert_close(run(g.model(), g.feeds, batch_size=100_000_000, n=n), expected)


def test_outputs_are_the_files_of_a_single_run(rng, tmp_path):
    model = """func @main(%x: f32[n,3]) {
      %h = Cast(%x) {to = 16}
      %b = IsNaN(%x)
      %i = ArgMax(%x) {axis = 1, keepdims = 0}
      return %h as "a/b", %b as "a:b", %i, %x
    }"""
    feeds = {"x": normal(rng, 11, 3)}
    on_model("run", model, feeds, output_dir=tmp_path / "once")
    said = on_model("run", model, feeds, output_dir=tmp_path / "cut", batch_size=4).stdout
    assert re.fullmatch(r"11 rows in 3 batches and [\d.]+ s: [\d.]+ rows/s\n", said)
    once, cut = (
        {path.name: path.read_bytes() for path in (tmp_path / folder).glob("*.npy")}
        for folder in ("once", "cut")
    )
    assert len(once) == 4
    assert once == cut
    rounded = feeds["x"].astype(ml_dtypes.bfloat16).astype("f4")
    assert_close(load_outputs(tmp_path / "cut"), {"a_b": rounded}, rtol=0, atol=0)

    summary = on_model("run", model, feeds).stdout
    assert on_model("run", model, feeds, batch_size=2).stdout.startswith(summary)
    assert "i: i64[0] = []" in on_model("run", model, feeds, rows="0:0").stdout


@pytest.mark.parametrize("table_rows", [3, 10, 50])
def test_inputs_without_rows_go_whole_to_each_batch(rng, table_rows):
    """Even a table with as many rows as the data."""
    g = Graph()
    scale = g.input(normal(rng), "scale")
    bias = g.input(normal(rng, 10), "bias")
    x = g.input(normal(rng, 10, 10), "x", ["n", 10])
    table = g.input(normal(rng, table_rows, 10), "table", ["k", 10])
    scores = g.MatMul(g.Add(g.Mul(x, scale), bias), g.Transpose(table))
    g.output(g.ArgMax(scores, axis=1))
    assert_close(run(g.model(), g.feeds, batch_size=4), reference(g.model(), g.feeds))


@pytest.mark.parametrize(
    ("shapes", "dim"),
    [(("k", "n"), "k=7"), (("k", "batch_size"), None), ((7, None), None), ((7, 4), None)],
)
def test_the_rows_need_not_be_in_the_first_input(rng, shapes, dim):
    g = Graph()
    table = g.input(normal(rng, 7, 2), "table", [shapes[0], 2])
    g.output(g.Gather(table, g.input(rng.integers(0, 7, 9), "ids", [shapes[1]]), results=["y"]))
    outputs = run(g.model(), g.feeds, batch_size=4, dim=dim)
    assert_close(outputs, {"y": g.feeds["table"][g.feeds["ids"]]})


def test_inputs_whose_rows_have_different_names_are_cut_together(rng):
    model = program("%a: f32[s0,2], %b: f32[s1,2], %c: f32[?,2]", "%y = Sum(%a, %b, %c)")
    feeds = {name: normal(rng, 7, 2) for name in "abc"}
    for size in 1, 3:
        assert_close(run(model, feeds, batch_size=size), {"y": sum(feeds.values())})


@pytest.mark.parametrize(("size", "n"), [(1, 1), (4, 1), (4, 2), (16, 1)])
def test_a_fixed_batch_is_padded_with_a_valid_row(rng, size, n):
    g = Graph()
    divisors = rng.integers(1, 9, (10, 1))
    quotient = g.Div(ints(60), g.input(divisors, "d", [size, 1]))
    g.output(dense(g, rng, g.Cast(quotient, to=1), 1, 5, "layer"))
    outputs = run(g.model(), g.feeds, batch_size=size, n=n, split="data")
    g.inputs[0].type.tensor_type.shape.dim[0].dim_param = "n"
    assert_close(outputs, reference(g.model(), g.feeds))


@pytest.mark.parametrize(
    "lines",
    [
        ["%y = Squeeze(%x)"],
        ["%shape = Constant() {value = i64[2] [4, 3]}", "%y = Reshape(%x, %shape)"],
    ],
)
def test_so_is_a_batch_that_only_seems_free(rng, lines):
    x = normal(rng, 9, 1, 3)
    model = program("%x: f32[n,1,3]", *lines)
    assert_close(run(model, {"x": x}, batch_size=4), {"y": x[:, 0]})
    assert_close(run(model, {"x": x}, batch_size=4, rows="8:"), {"y": x[8:, 0]})


CENTRE = ["%axis = Constant() {value = i64[1] [0]}", "%m = ReduceMean(%x, %axis)"]


def test_rows_that_see_each_other(rng):
    x = normal(rng, 10, 3)
    expected = np.concatenate([x[i : i + 4] - x[i : i + 4].mean(0) for i in (0, 4, 8)])
    free = program("%x: f32[n,3]", *CENTRE, "%y = Sub(%x, %m)")
    assert "--per-batch" in refusal(free, {"x": x}, batch_size=4)
    job = {"batch_size": 4, "per_batch": True}
    assert_close(run(free, {"x": x}, **job), {"y": expected})

    fixed = free.replace("[n,", "[4,")
    message = refusal(fixed, {"x": x}, **job)
    assert "ReduceMean" in message
    assert "the last 2 cannot be padded" in message
    assert "--rows 0:8" in message
    assert_close(run(fixed, {"x": x}, rows="0:8", **job), {"y": expected[:8]})


def test_rows_that_see_each_other_behind_a_branch(rng):
    branch = "%v = if (%flag) { yield %x } else { yield %x }"
    lines = [branch, CENTRE[0], "%m = ReduceMean(%v, %axis)", "%y = Sub(%x, %m)"]
    feeds = {"x": normal(rng, 6, 3), "flag": np.True_}
    model = program("%x: f32[4,3], %flag: bool[]", *lines)
    assert "cannot be padded" in refusal(model, feeds, batch_size=4, per_batch=True)


# Its rows are independent, but each is as long as their number.
WIDENED = [
    "%axis = Constant() {value = i64[1] [1]}",
    "%sums = ReduceSum(%x, %axis)",
    "%count = Shape(%x) {end = 1}",
    "%y = Expand(%sums, %count)",
]
# It has the shape of the input, but each of its rows is a column of the batch.
INTERLEAVED = ["%shape = Shape(%x)", "%t = Transpose(%x)", "%y = Reshape(%t, %shape)"]


@pytest.mark.parametrize(
    ("rows", "lines", "finding"),
    [
        ("n", ["%y = ReduceSum(%x) {keepdims = 0}"], 'is f32[] for 4 rows of "x"'),
        ("n", [CENTRE[0], "%y = ReduceSum(%x, %axis) {keepdims = 0}"], "and is f32[4] for 5 rows"),
        ("n", ["%y = Transpose(%x)"], "and is f32[4,5] for 5 rows"),
        ("n", ["%y = Gemm(%x, %x) {transB = 1}"], "and is f32[5,5] for 5 rows"),
        ("n", WIDENED, "and is f32[5,5] for 5 rows"),
        ("n", ["%y = Concat(%x, %x) {axis = 0}"], "is f32[8,4] for 4 rows"),
        ("n", INTERLEAVED, "does not have the input's rows first"),
        (4, ["%y = Transpose(%x)"], "does not have the input's rows first"),
    ],
)
def test_outputs_without_rows_are_refused(rng, tmp_path, rows, lines, finding):
    model = program(f"%x: f32[{rows},4]", *lines)
    message = refusal(model, {"x": normal(rng, 8, 4)}, batch_size=4, output_dir=tmp_path / "out")
    assert 'the output "y"' in message
    assert finding in message
    assert not (tmp_path / "out").exists()


RUNNING_SUM = """func @main(%x: f32[steps,3], %total: f32[3]) {
  %axis = Constant() {value = i64[1] [0]}
  %zero = Constant() {value = i64[] [0]}
  %sums = CumSum(%x, %zero)
  %y = Add(%sums, %total)
  %sum = ReduceSum(%x, %axis) {keepdims = 0}
  %next = Add(%total, %sum)
  return %next, %y
}"""


@pytest.mark.parametrize(("rows", "n"), [(11, 1), (11, 2), (3, 1)])
def test_state_runs_from_batch_to_batch(rng, rows, n):
    x, total = normal(rng, rows, 3), normal(rng, 3)
    job = {"carry": "next=total", "batch_size": 4, "n": n}
    outputs = run(RUNNING_SUM, {"x": x, "total": total}, **job)
    assert_close(outputs, {"y": total + x.cumsum(0), "next": total + x.sum(0)})
    assert_close(run(RUNNING_SUM, {"x": x}, **job), {"y": x.cumsum(0), "next": x.sum(0)})
    assert "next: f32[3] = " in on_model("run", RUNNING_SUM, {"x": x}, **job).stdout


def test_state_with_rows_of_its_own(rng, tmp_path):
    model = """func @main(%h: f32[1,n,3], %x: f32[n,3]) {
      %next = Add(%h, %x)
      %y = Squeeze(%next)
      return %y, %next
    }"""
    x, job = normal(rng, 10, 3), {"carry": "next=h", "batch_size": 4}
    sums = x[:8].reshape(2, 4, 3).cumsum(0)
    assert_close(
        run(model, {"x": x}, rows=":8", **job), {"y": sums.reshape(8, 3), "next": sums[1:]}
    )
    assert "the last 2 cannot be padded" in refusal(model, {"x": x}, **job)
    assert "no state" in refusal(model, {"x": x}, rows="0:0", **job)
    message = refusal(model, {"x": x}, resume=True, output_dir=tmp_path, status=2, **job)
    assert "--resume cannot restore" in message


def test_an_output_that_grows_with_the_state(rng, tmp_path):
    model = """func @main(%x: f32[1,3], %past: f32[length,3]) {
      %seen = Concat(%past, %x) {axis = 0}
      %scores = Gemm(%x, %seen) {transB = 1}
      %axis = Constant() {value = i64[1] [1]}
      %best = ReduceMax(%scores, %axis)
      return %scores, %best, %seen
    }"""
    x, job = normal(rng, 40, 3), {"carry": "seen=past", "batch_size": 1}
    message = refusal(model, {"x": x}, output_dir=tmp_path, status=3, **job)
    assert '"scores" was f32[1,1] and is now f32[1,2]' in message
    assert not load_outputs(tmp_path)
    best = np.where(np.tri(40, dtype=bool), x @ x.T, -np.inf).max(1, keepdims=True)
    assert_close(
        run(model.replace("return %scores,", "return"), {"x": x}, **job), {"best": best, "seen": x}
    )


def test_other_refusals(rng):
    x = normal(rng, 6, 2)
    pair = program("%x: f32[n,2], %z: f32[n,2]", "%y = Add(%x, %z)")
    assert '"z" has 5 rows, but "x" has 6' in refusal(pair, {"x": x, "z": x[1:]}, batch_size=2)
    assert 'missing input "z"' in refusal(pair, {"x": x}, batch_size=2)
    fixed = program("%x: f32[3,2]", "%y = Neg(%x)")
    assert "use --batch-size 3" in refusal(fixed, {"x": x}, batch_size=2)
    assert "no input has rows" in refusal(NEGATE, {"x": np.float32(1)}, batch_size=2)
    constant = program("", "%y = Constant() {value = f32[1] [1.0]}")
    assert "no input has rows" in refusal(constant, batch_size=2)
    sized = program("%x: i64[n]", "%y = ConstantOfShape(%x)")
    assert "decides a shape" in refusal(sized, {"x": ints(2, 3, 2, 4)}, batch_size=2)
    for options, wanted in [
        ({"rows": "5"}, "such as 0:1000"),
        ({"rows": "-1:"}, "such as 0:1000"),
        ({"rows": "5:4"}, "ends before it starts"),
        ({"resume": True}, "needs --batch-size"),
        ({"resume": True, "batch_size": 2}, "needs --output-dir"),
        ({"per_batch": True}, "needs --batch-size"),
        ({"per_batch": True, "batch_size": 2, "carry": "y=x"}, "leave one out"),
        ({"restart": True, "batch_size": 2}, "needs --output-dir"),
        ({"restart": True, "resume": True, "batch_size": 2}, "leave one out"),
        ({"batch_size": 2, "trace": "trace.json"}, "is for one batch"),
        ({"batch_size": 2, "loss": "y"}, "needs --grad"),
        ({"batch_size": 2, "random_inputs": True}, "is for one batch"),
        ({"batch_size": 2, "grad": "x"}, "is for one batch"),
    ]:
        assert wanted in refusal(NEGATE, {"x": x}, status=2, **options)


@pytest.mark.parametrize(
    ("option", "wanted"),
    [
        ({"memory_limit": "1"}, "limit"),
        ({"dim": "m=3"}, "no such dimension"),
        ({"output": "absent"}, "absent"),
        ({"mesh": "absent.textproto"}, "absent.textproto"),
        ({"then": "absent.meshir"}, "absent.meshir"),
        ({"tuning": "absent"}, "absent"),
        ({"microbatches": 2}, "micro-batches"),
    ],
)
def test_the_options_of_a_single_run_reach_each_batch(rng, option, wanted):
    model = program("%x: f32[n,3]", *CENTRE, "%y = Sub(%x, %m)")
    assert wanted in refusal(
        model, {"x": normal(rng, 8, 3)}, batch_size=4, per_batch=True, **option
    )


def test_conversion_names_the_element_in_the_file(rng):
    x = rng.standard_normal((9, 2))
    said = on_model("run", NEGATE, {"x": x}, batch_size=2).stderr
    assert said.count("converted from f64 to f32") == 1
    x[7, 1] = 1e300
    message = refusal(NEGATE, {"x": x}, batch_size=2, status=3)
    assert "element 15 " in message
    assert "stopped at rows 6 to 7" in message


def test_a_damaged_archive_leaves_no_output(rng, tmp_path):
    x = normal(rng, 3000, 4)
    data = save_as("savez", x, tmp_path)["inputs"]
    data.write_bytes(data.read_bytes().replace(x[5].tobytes(), x[6].tobytes()))
    assert "CRC error" in refusal(NEGATE, inputs=data, batch_size=99, output_dir=tmp_path, status=3)
    assert not (tmp_path / "y.npy").exists()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_is_found_whichever_rows_are_read(rng, tmp_path, save, order):
    data, out = tmp_path / "x.npz", tmp_path / "out"
    x = np.asarray(rng.integers(0, 256, (100_000, 4), np.uint8), order=order)
    save(data, x=x)
    damaged = bytearray(data.read_bytes())
    damaged[len(damaged) // 2] ^= 1  # Random bytes are stored even when compressing.
    data.write_bytes(damaged)
    for rows in "0:4", "99990:", "5:5", ":":
        job = {"inputs": data, "batch_size": 5000, "rows": rows, "output_dir": out / rows}
        for _ in range(2):
            result = on_model("run", NEGATE, resume=True, status=None, **job)
            assert result.returncode in ((1, 3) if rows == ":" else (1,))
            assert "x.npy: is damaged" in error_of(result)
            assert not load_outputs(out / rows)


def test_a_large_compressed_array_in_fortran_order_is_refused(tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "x.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("x.npy", "w") as entry,
    ):
        np.save(entry, np.zeros((17 << 10, 1 << 10), "f4", order="F"))
    result = on_model("run", NEGATE, inputs=tmp_path / "x.npz", batch_size=8, status=1)
    assert "numpy.ascontiguousarray" in error_of(result)


def peak_kib(*words):
    """By GNU time, since a child of ours would start with our own peak."""
    no_hoard = {"ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=0"}
    result = finish(start(["time", "-f", "%M", MESHC, *words], no_hoard))
    assert result.returncode == 0, result.stderr
    return int(result.stderr.split()[-1])


@pytest.mark.parametrize(("form", "order"), [("npy", "F"), ("savez_compressed", "C"), ("pb", "C")])
def test_memory_does_not_grow_with_the_rows(tmp_path, form, order):
    peaks = []
    for rows in 8_000, 80_000:
        ((option, value),) = save_as(form, np.zeros((rows, 64), "f4", order), tmp_path).items()
        words = ["--batch-size=16", f"--{option}={value}", "--output-dir", tmp_path / "out"]
        peaks.append(peak_kib("run", save_model(NEGATE, tmp_path), *words))
    assert peaks[1] <= 1.1 * peaks[0]


def cpu_seconds(*words):
    result = finish(start(["time", "-f", "%U", MESHC, *words]))
    assert result.returncode == 0, result.stderr
    return float(result.stderr.split()[-1])


@pytest.mark.parametrize("words", [[], ["--batch-size=2"]])
@pytest.mark.unsanitized
def test_time_is_linear_in_the_number_of_inputs(tmp_path, words):
    """Quadratic time would be 100 times as long."""
    seconds = []
    for count in 600, 6_000:
        g = Graph()
        g.output(g.Sum(*[g.input(np.ones((3, 1), "f4"), shape=["n", 1]) for _ in range(count)]))
        np.savez(tmp_path / "x.npz", **dict(reversed(g.feeds.items())))
        job = [save_model(g.model(), tmp_path), "--inputs", tmp_path / "x.npz", "--threads=1"]
        seconds.append(cpu_seconds("run", *job, *words, "--output-dir", tmp_path / "out"))
        assert [y.tolist() for y in load_outputs(tmp_path / "out").values()] == [[[count]] * 3]
    assert seconds[1] < 30 * max(seconds[0], 0.03)


@pytest.mark.unsanitized
def test_time_is_linear_in_the_number_of_random_inputs(tmp_path):
    seconds = []
    for count in 600, 6_000:
        g = Graph()
        g.output(g.Sum(*[g.Neg(g.input(np.ones(1, "f4"))) for _ in range(count)]))
        model = save_model(g.model(), tmp_path)
        seconds.append(cpu_seconds("run", model, "--random-inputs", "--threads=1"))
    assert seconds[1] < 30 * max(seconds[0], 0.03)


def test_more_files_than_a_shell_allows_at_first(rng, tmp_path):
    g = Graph()
    g.output(*[g.Neg(g.input(normal(rng, 3, 1), shape=["n", 1])) for _ in range(40)])
    job = [save_model(g.model(), tmp_path), *save_feeds(g.feeds, tmp_path), "--batch-size=2"]
    words = ["prlimit", "--nofile=64:", MESHC, "run", *job, "--output-dir", tmp_path / "out"]
    assert finish(start(words)).returncode == 0
    assert_close(load_outputs(tmp_path / "out"), reference(g.model(), g.feeds))


def test_a_plan_takes_a_data_set(rng, tmp_path):
    g, plan = mlp(rng, rows=11, layers=2), tmp_path / "model.plan"
    on_model("compile", g.model(), dim="batch=4", n=2, split="pipeline", o=plan)
    for size in 4, 5:
        assert_close(run(plan, g.feeds, batch_size=size), reference(g.model(), g.feeds))
