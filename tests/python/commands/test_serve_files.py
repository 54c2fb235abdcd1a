"""A service and its model's files: they may change under it, and their paths stay on the server."""

import os
import shutil
import signal

import numpy as np
import onnx
import pytest

from harness import MESHC, Graph, meshc, wait_until
from language_models import random_model
from models import mesh_text
from services import LOOKUP, serving, tensor

NEGATE = "func @main(%y: f32[n]) {\n %z = Neg(%y)\n return %z\n}"
TABLE = np.arange(4096, dtype=np.float32)


def look_up_model(table):
    g = Graph()
    g.output(g.Gather(table, g.input(np.int64([0]), "at", ["n"]), results=["y"], name="/tmp/a"))
    return g.model()


def save_with_data(model, path):
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")


def overwrite(path, contents, in_place):
    """Keeps the time of the last change, so that only the contents tell."""
    before, target = path.stat(), path if in_place else path.with_suffix(".new")
    target.write_bytes(contents)
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))
    os.replace(target, path)


def restart(service):
    os.kill(service.ranks()[0], signal.SIGKILL)
    wait_until(lambda: service.metric("meshc_restarts_total"))


def reason_for_outage(service, words):
    def refusal():
        reply = service.get("/v2/health/ready")
        return reply.code == 503 and words in reply.error(503) and reply.error(503)

    return wait_until(refusal)


@pytest.mark.parametrize(
    ("name", "in_place", "n"),
    [
        ("program.onnx", False, 2),
        ("weights.bin", True, 1),
        ("then.meshir", False, 1),
        ("mesh.textproto", True, None),
        ("tuning", True, 1),
    ],
)
def test_ranks_start_again_only_with_the_same_model(tmp_path, name, in_place, n):
    save_with_data(look_up_model(TABLE), tmp_path / "program.onnx")
    (tmp_path / "then.meshir").write_text(NEGATE)
    (tmp_path / "mesh.textproto").write_text(mesh_text("m", [0], x=1))
    options = {"then": tmp_path / "then.meshir", "n": n}
    path = tmp_path / name
    if name == "mesh.textproto":
        options["mesh"] = path
    if name == "tuning":
        (tmp_path / "sizes").write_text("4x4x4\n")
        meshc("tune", sizes=tmp_path / "sizes", save_dir=path)
        options["tuning"], path = path, min(path.glob("*.json"))
    old = path.read_bytes()
    changes = {
        "program.onnx": old.replace(b"/tmp/a", b"/tmp/b"),
        "weights.bin": (-TABLE).tobytes(),
        "then.meshir": old.replace(b"Neg", b"Abs"),
    }
    with serving(tmp_path / "program.onnx", **options) as service:
        assert service.look_up(3).data == [-3]
        overwrite(path, changes.get(name, old + b"\n"), in_place)
        restart(service)
        reason = reason_for_outage(service, "has changed since the service started")
        assert ("program" if name == "program.onnx" else path.name) + ":" in reason
        assert "/" not in reason and service.look_up(3).error(503) == reason
        overwrite(path, old, in_place)
        wait_until(lambda: service.metric("meshc_ready"))
        assert service.look_up(3).data == [-3]


def test_weights_that_are_rewritten_never_mix_with_those_loaded(tmp_path):
    g, table = Graph(), np.arange(1 << 19, dtype=np.float32)
    x = g.input(np.zeros(3, np.float32), "x", ["length"])
    g.output(g.Add(x, g.Neg(g.Slice(table, np.int64([0]), g.Shape(x)))))
    save_with_data(g.model(), tmp_path / "program.onnx")
    with serving(tmp_path / "program.onnx") as service:

        def ask(length):
            return service.post({"inputs": [tensor("x", np.zeros(length, np.float32))]})

        os.utime(tmp_path / "weights.bin")
        assert ask(5000).data == (-table[:5000]).tolist()
        overwrite(tmp_path / "weights.bin", (-table).tobytes(), in_place=True)
        assert ask(6000).error(500).startswith("weights.bin: ")
        assert ask(5000).data == (-table[:5000]).tolist()


@pytest.mark.parametrize("kind", ["onnx", "plan", "mpirun"])
def test_a_failed_request_shows_no_path(tmp_path, kind):
    folder = tmp_path / "our secret"
    folder.mkdir()
    path = folder / "source.onnx"
    onnx.save(look_up_model(TABLE), path)
    if kind == "plan":
        meshc("compile", path, o=tmp_path / "m.plan")
        path = tmp_path / "m.plan"
    with serving(path, name="program", mpirun=1 if kind == "mpirun" else None) as service:
        message = service.look_up(5000).error(400)
        if kind == "mpirun":
            os.kill(service.ranks()[0], signal.SIGTERM)
            service.process.communicate(timeout=60)
    place = "source.onnx" if kind == "plan" else "program"
    assert message.startswith(f'{place}: node "/tmp/a" (Gather): on rank 0: index 5000')


def test_a_missing_program_shows_no_path(tmp_path):
    program = shutil.copy(MESHC, tmp_path)
    with serving(LOOKUP, program=program) as service:
        os.unlink(program)
        message = service.call("POST", "/v1/lower", LOOKUP).error(500)
        assert message == "cannot start the compiler: No such file or directory"


def test_a_folders_settings_are_pinned(tmp_path):
    model, ids = random_model(), np.int64([[5, 6, 7]])
    config = model.save_folder(tmp_path / "program", shards=2) / "config.json"
    with serving(config.parent, name="program") as service:
        logits = service.post({"inputs": [tensor("input_ids", ids)]}).data
        np.testing.assert_allclose(logits, model.logits(ids).ravel(), atol=1e-4)
        overwrite(config, config.read_bytes().replace(b"5000.0", b"6000.0"), in_place=True)
        restart(service)
        assert "config.json: " in reason_for_outage(service, "has changed since")
