"""Plan files: self-contained, reproducible, lowered again when need be, and checked on load."""

import ctypes
import re
import shutil
import struct

import numpy as np
import pytest

from harness import (
    ROOT,
    Graph,
    assert_close,
    error_of,
    meshc,
    on_model,
    reference,
    refusal,
    run,
    save_model,
)

MESH = """
mesh { name: "front" mesh_dimensions { name: "x" size: 1 } global_device_ids: [0] }
mesh { name: "back" mesh_dimensions { name: "x" size: 1 } global_device_ids: [1] }
place { nodes: "fc1" mesh: "front" }
place { nodes: "fc2" mesh: "back" }
"""


def two_layers():
    rng = np.random.default_rng(0)
    g = Graph()
    x = g.input(rows(1), "x", ["batch", 300])
    first, second = (rng.normal(0, 0.1, (300, 300)).astype(np.float32) for _ in range(2))
    hidden = g.Relu(g.MatMul(x, first, name="fc1"), results=["hidden"])
    g.output(g.MatMul(hidden, second, name="fc2", results=["y"]))
    return g.model()


def rows(n):
    return np.random.default_rng(n).normal(size=(n, 300)).astype(np.float32)


def assert_right(plan, n_rows, **options):
    feeds = {"x": rows(n_rows)}
    assert_close(run(plan, feeds, **options), reference(two_layers(), feeds))


def compiled(model, folder, feeds=None, **options):
    """The model's own file is gone by the time that this returns."""
    on_model("compile", model, feeds, o=folder / "model.plan", **options)
    return folder / "model.plan"


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    return compiled(two_layers(), folder, n=2, split="pipeline", dim="batch=4")


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return compiled(two_layers(), tmp_path_factory.mktemp("single"), dim="batch=4")


def weights_start(data):
    return -(-(32 + struct.unpack_from("<Q", data, 16)[0]) // 4096) * 4096


def edited(plan, folder, old, new):
    """A copy with other bytes of the same length in its description, and a right checksum."""
    data = bytearray(plan.read_bytes())
    end = weights_start(data)
    assert old in data[32:end]
    assert len(old) == len(new)
    data[32:end] = data[32:end].replace(old, new)
    xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    xxh3.argtypes, xxh3.restype = [ctypes.c_char_p, ctypes.c_size_t], ctypes.c_uint64
    struct.pack_into("<Q", data, 24, xxh3(bytes(data[32:end]), end - 32))
    (folder / "edited.plan").write_bytes(data)
    return folder / "edited.plan"


def test_a_plan_runs_alone_and_under_mpirun(pipeline):
    assert_right(pipeline, 4)
    assert_right(pipeline, 4, mpirun=2)


def test_other_shapes_and_outputs_lower_again(pipeline):
    assert_right(pipeline, 7)
    assert run(pipeline, {"x": rows(4)}, output="hidden")["hidden"].min() == 0


def test_random_inputs_take_the_plans_sizes(single):
    assert run(single, random_inputs=True)["y"].shape == (4, 300)
    assert run(single, random_inputs=True, dim="batch=2")["y"].shape == (2, 300)


def test_unbound_dimensions_are_guessed(tmp_path):
    assert "batch" in on_model("compile", two_layers(), o=tmp_path / "a.plan").stderr
    assert_right(tmp_path / "a.plan", 3)


def test_a_value_that_decides_a_shape_is_not_frozen(tmp_path):
    g = Graph()
    x = np.arange(6, dtype=np.float32)
    g.output(g.Reshape(g.input(x, "x"), g.input([2, 3], "shape"), results=["y"]))
    plan = compiled(g.model(), tmp_path, g.feeds)
    assert_close(run(plan, {"x": x, "shape": [3, 2]}), {"y": x.reshape(3, 2)})


def test_an_input_with_a_default_stays_optional(tmp_path):
    g = Graph()
    x, default = np.ones(500, np.float32), np.arange(500, dtype=np.float32)
    g.output(g.Add(g.input(x, "x"), g.input(x, g.weight(default, "b")), results=["y"]))
    plan = compiled(g.model(), tmp_path)
    assert_close(run(plan, {"x": x}), {"y": x + default})
    assert_close(run(plan, {"x": x, "b": x}), {"y": x + x})


def test_the_same_input_gives_the_same_bytes(tmp_path):
    model = save_model(two_layers(), tmp_path)
    for name, noise in [("a", "1"), ("b", "254")]:
        options = {"n": 4, "split": "pipeline=2,tensor=2", "dim": "batch=8"}
        meshc("compile", model, o=tmp_path / name, env={"MALLOC_PERTURB_": noise}, **options)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert (tmp_path / "a").stat().st_size < 1.1 * model.stat().st_size  # Each weight once.


def test_a_plan_compiles_onto_itself(single, tmp_path):
    plan = shutil.copy(single, tmp_path)
    meshc("compile", plan, o=plan, dim="batch=9")
    assert run(plan, random_inputs=True)["y"].shape == (9, 300)
    assert_right(plan, 9)


def test_compile_spares_the_model_and_explains_a_bad_target(tmp_path):
    model = save_model(two_layers(), tmp_path)
    assert "overwrite" in refusal(model, command="compile", o=model, status=2)
    assert "No such file" in refusal(model, command="compile", o=tmp_path / "no" / "a.plan")
    assert "directory" in refusal(model, command="compile", o=tmp_path)
    assert list(tmp_path.iterdir()) == [model]


def test_conflicts_are_refused(pipeline, tmp_path):
    message = refusal(pipeline, {"x": rows(4)}, mpirun=3)
    assert "compiled for 2 ranks, but was started on 3" in message
    again = {"command": "compile", "o": tmp_path / "again.plan"}
    assert "--split tensor" in refusal(pipeline, split="tensor", **again)
    (tmp_path / "mesh").write_text(MESH)
    assert "--mesh" in refusal(pipeline, mesh=tmp_path / "mesh", **again)
    for split in ["auto", "pipeline", "pipeline=2"]:
        meshc("compile", pipeline, split=split, o=again["o"])


def test_a_plan_keeps_its_mesh(tmp_path):
    mesh = tmp_path / "mesh.textproto"
    mesh.write_text(MESH)
    plan = compiled(two_layers(), tmp_path, mesh=mesh, dim="batch=4")
    mesh.write_text("# The same in other words.\n" + MESH.replace('"', "'"))
    assert_right(plan, 5, mesh=mesh)
    mesh.write_text(MESH + "device_assignment: [1, 0]")
    assert "another mesh" in refusal(plan, {"x": rows(4)}, mesh=mesh)


def test_damage_anywhere_is_refused(single, tmp_path):
    data = single.read_bytes()
    start, broken = weights_start(data), tmp_path / "broken.plan"
    for place in [0, 8, 15, 16, 23, 24, 32, 200, start - 1, start, start + 400_000, len(data) - 1]:
        broken.write_bytes(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
        assert "broken.plan" in refusal(broken, {"x": rows(4)})
    for length in [8, 31, 100, start, len(data) - 1]:
        broken.write_bytes(data[:length])
        assert "truncated" in refusal(broken, {"x": rows(4)})
    broken.write_bytes(data + b"\0")
    assert "damaged" in refusal(broken, {"x": rows(4)})


def test_damage_in_another_ranks_weights_is_refused(pipeline, tmp_path):
    data = bytearray(pipeline.read_bytes())
    data[-1] ^= 1
    (tmp_path / "a.plan").write_bytes(data)
    assert "checksum" in refusal(tmp_path / "a.plan", {"x": rows(4)})


def test_a_newer_format_is_named(single, tmp_path):
    data = bytearray(single.read_bytes())
    data[8] = 2
    (tmp_path / "a.plan").write_bytes(data)
    assert "version 2" in refusal(tmp_path / "a.plan")


def test_only_its_own_version_trusts_the_lowered_program(pipeline, tmp_path):
    unreadable = edited(pipeline, tmp_path, b"mpi.isend", b"mpi.xsend")
    assert "mpi.xsend" in refusal(unreadable, {"x": rows(4)})
    version = meshc("--version").stdout.split()[1].encode()
    assert_right(edited(unreadable, tmp_path, version, b"x" * len(version)), 4)


def test_a_lowered_program_that_would_hang_is_refused(pipeline, tmp_path):
    send = re.search(rb"mpi\.isend\(.*stage:hidden.*tag = \d", pipeline.read_bytes())[0]
    unanswered = edited(pipeline, tmp_path, send, send[:-1] + b"9")
    assert "stage:hidden" in refusal(unanswered, command="compile", o=tmp_path / "again.plan")


def test_the_sample_of_format_1_still_runs():
    """tests/data/README.md says how it was made."""
    sample = ROOT / "tests" / "data" / "format-1.plan"
    x = np.arange(300, dtype=np.float32).reshape(3, 100)
    assert_close(run(sample, {"x": x}), {"y": np.maximum(x - np.arange(100) * 2, 0).astype("f")})
    assert "2 ranks" in error_of(meshc("run", sample, n=1, status=1))


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0", "0.2.1", "0.3.0", "0.4.0", "0.5.0"])
def test_a_plan_of_each_version_still_runs(version):
    """That of the present version runs its stored lowering. If a change to lowered ops breaks it,
    raise the version in CMakeLists.txt, so that such plans are lowered again."""
    x = np.linspace(-1, 1, 24, dtype=np.float32).reshape(4, 6)
    y = np.roll(np.maximum(0.5 * x.sum(1, keepdims=True) + np.float32([1, -2, 3]), 0), 2, 0)
    for _ in range(2):
        y = y + np.exp(y) / np.exp(y).sum(1, keepdims=True)
    assert_close(run(ROOT / "tests" / "data" / f"many-ops-{version}.plan", {"x": x}), {"y": y})


def test_a_plan_for_larger_hosts_is_refused_before_it_loads(tmp_path):
    g = Graph()
    x = g.input(np.ones(1, np.float32))
    g.output(g.Neg(g.Expand(x, np.array([2**20, 2**22]))))
    on_model("compile", g.model(), g.feeds, o=tmp_path / "huge.plan")
    message = refusal(tmp_path / "huge.plan", g.feeds)
    assert re.search(r"rank 0 would need 16\.0 TiB, above the memory limit .* more ranks", message)
