"""No output replaces a file that its command reads, or another of its outputs."""

import numpy as np
import onnx
import pytest

from harness import Graph, error_of, meshc


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    g = Graph()
    g.output(g.Add(g.input(np.ones(4, np.float32), "x"), np.arange(4, dtype="f"), results=["y"]))
    onnx.save(g.model(), "m.onnx", save_as_external_data=True, size_threshold=0, location="w.bin")
    np.save("y.npy", np.ones(4, np.float32))
    np.savez("x.npz", x=np.ones(4, np.float32))
    (tmp_path / "mesh").write_text("")
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    (tmp_path / "link").symlink_to("x.npz")
    return lambda: {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("words", "what"),
    [
        ("run m.onnx --input x=y.npy --trace y.npy", "the file of --input"),
        ("run m.onnx --inputs x.npz --trace link", "the file of --inputs"),
        ("run m.onnx --inputs x.npz --save-mesh ./x.npz", "the file of --inputs"),
        ("bench m.onnx --random-inputs --mesh mesh --trace mesh", "the file of --mesh"),
        ("probe --hostfile hosts -o hosts", "the file of --hostfile"),
        ("probe --mpirun-args=hosts -o hosts", "a file of --mpirun-args"),
        ("explain m.onnx --html w.bin", "w.bin"),
        ("compile m.onnx -o w.bin", "w.bin"),
        ("run m.onnx -n 2 --inputs x.npz --trace w.bin", "w.bin"),
    ],
)
def test_an_output_that_names_an_input_is_refused(files, words, what):
    before = files()
    assert f"would overwrite {what}" in error_of(meshc(*words.split(), status=2))
    assert files() == before


@pytest.mark.parametrize(
    ("words", "options", "status"),
    [
        ("--trace t --save-mesh ./t", "--trace and --save-mesh", 2),
        ("-n 2 --trace link --save-mesh x.npz", "--trace and --save-mesh", 2),
        ("--output-dir new --trace new/t --save-mesh ./new//a/../t", "--trace and --save-mesh", 2),
        ("--output-dir . --trace y.npy", "--trace and --output-dir", 3),
        ("--output-dir new/ --trace new/y.npy", "--trace and --output-dir", 3),
        ("-n 2 --output-dir new --trace new/y.npy", "--trace and --output-dir", 3),
    ],
)
def test_two_outputs_in_one_file_are_refused(files, words, options, status):
    before = files()
    result = meshc("run", "m.onnx", *words.split(), random_inputs=True, status=status)
    assert f"{options} both write" in error_of(result)
    assert files() == before


def test_a_data_set_refuses_a_second_writer_of_its_output(files):
    options = {"batch_size": 4, "per_batch": True, "output_dir": ".", "save_mesh": "y.npy"}
    before = files()
    result = meshc("run", "m.onnx", inputs="x.npz", status=2, **options)
    assert "--save-mesh and --output-dir both write" in error_of(result)
    assert files() == before


def test_two_outputs_may_go_to_one_device(files):
    meshc("run", "m.onnx", inputs="x.npz", trace="/dev/null", save_mesh="/dev/null")


def test_a_quoted_file_of_mpiruns_is_guarded(files, tmp_path):
    (tmp_path / "hosts").rename("my hosts")
    before = files()
    result = meshc("probe", mpirun_args="--hostfile 'my hosts'", o="my hosts", status=2)
    assert "would overwrite a file of --mpirun-args" in error_of(result)
    assert files() == before


def test_rank_0_refuses_for_a_job_that_the_user_has_started(files):
    result = meshc("run", "m.onnx", inputs="x.npz", trace="x.npz", mpirun=2, status=2)
    assert result.stderr.count("would overwrite the file of --inputs") == 1


def test_outputs_replace_earlier_ones_and_a_result_its_input(files):
    for _ in range(2):
        meshc("run", "m.onnx", input="x=y.npy", output_dir=".", trace="t", save_mesh="saved")
    assert np.load("y.npy").tolist() == [1, 3, 5, 7]
