"""POST /v1/lower."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

from harness import MESHC, ROOT, assert_close, finish, meshc, reference, run, start, wait_until
from models import mesh_text, mlp
from services import LOOKUP, serving, tensor

SECRET = np.float32([1234.5, 6789.5])


@pytest.fixture(scope="module")
def compiler():
    with serving(None) as service:
        yield service


def lower(service, *files, **fields):
    """Posts a form. A file is (field, file name, contents)."""
    body = b""
    for name, file, value in [*files, *[(key, None, value) for key, value in fields.items()]]:
        named = f'filename="{file}"; ' if file else ""
        body += f'--=b=\r\ncontent-disposition: form-data; {named}name="{name}"\r\n\r\n'.encode()
        body += (value if isinstance(value, bytes) else str(value).encode()) + b"\r\n"
    headers = {"Content-Type": 'multipart/form-data; boundary="=b="'}
    return service.call("POST", "/v1/lower", body + b"--=b=--\r\n", headers)


def test_without_a_model_it_only_lowers(compiler):
    assert compiler.get("/v2/health/ready").code == 200
    assert "no model" in compiler.post("{}").error(404)


def test_the_plan_is_that_of_compile_and_runs(compiler, rng, tmp_path):
    g = mlp(rng)
    model, mesh = g.model().SerializeToString(), mesh_text("pair", [0, 1], x=2)
    reply = lower(compiler, ("model", "mlp.onnx", model), ("mesh", "pair.textproto", mesh))
    assert reply.code == 200, reply.body
    (tmp_path / "mlp.onnx").write_bytes(model)
    (tmp_path / "pair.textproto").write_text(mesh)
    meshc("compile", "mlp.onnx", mesh="pair.textproto", threads=1, o="own.plan", cwd=tmp_path)
    assert reply.body == (tmp_path / "own.plan").read_bytes()
    assert_close(run(tmp_path / "own.plan", g.feeds), reference(g.model(), g.feeds))
    assert b"mesh @pair" in lower(compiler, model=reply.body, emit="ir").body


def test_a_bare_program_with_options_in_the_query(compiler):
    reply = compiler.call("POST", "/v1/lower?n=3&split=data&dim=n%3D6&emit=ir", LOOKUP)
    assert reply.headers["Content-Type"] == "text/plain; charset=utf-8"
    assert all(part in reply.body for part in (b"[data=3]", b"i64[6]", b"mpi.isend"))
    assert "assuming n=1" in compiler.call("POST", "/v1/lower", LOOKUP).headers["Meshc-Note"]


def test_a_service_quantises_what_it_lowers_and_what_it_runs(compiler, tmp_path):
    """Q4_0 stores the weights as -8, 2 and zeros, and int8 would round the 1.25."""
    text = (ROOT / "tests" / "api" / "steps.meshir").read_text()
    options, x = {"quantize": "q4_0", "activations": "f32"}, np.zeros((1, 32), np.float32)
    x[0, :2] = 127, 1.25
    (tmp_path / "y.plan").write_bytes(lower(compiler, model=text, dim="rows=1", **options).body)
    assert run(tmp_path / "y.plan", {"x": x})["y"].tolist() == [[-1013.5]]
    with serving(text, **options) as service:
        assert service.post({"inputs": [tensor("x", x)]}).data == [-1013.5]


def test_the_confined_compiler_reads_utf16(compiler):
    text = LOOKUP.replace("Gather", "Gather // \U0001f600\n").encode("utf-16")
    assert b"Gather" in lower(compiler, ("model", "wide.meshir", text), emit="ir").body


def test_diagnostics_name_the_uploads_own_place(compiler):
    bad = ("model", "mine.meshir", LOOKUP.replace("Gather", "Gathr"))
    assert lower(compiler, bad).error(400).startswith("mine.meshir:4:")
    assert lower(compiler, model=LOOKUP, mesh="mesh { nme: 1 }").error(400).startswith("mesh:1:")
    assert "a whole number" in lower(compiler, model=LOOKUP, n="--help").error(400)
    assert "plan or ir" in lower(compiler, model=LOOKUP, emit="c").error(400)
    assert "no model" in lower(compiler, n=2).error(400)
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    assert "cut short" in compiler.call("POST", "/v1/lower", "--b\r\n\r\n", form).error(400)


def test_no_field_or_notice_is_dropped(compiler):
    for query in "n=2&n=3", "emit=ir&emit=plan":
        assert "given twice" in compiler.call("POST", f"/v1/lower?{query}", LOOKUP).error(400)
    meshes = [("mesh", name, mesh_text("m", [0], x=1)) for name in "ab"]
    assert '"mesh" is given twice' in lower(compiler, *meshes, model=LOOKUP).error(400)
    assert "must be text" in compiler.call("POST", "/v1/lower?n=2%005", LOOKUP).error(400)
    refused = compiler.call("POST", "/v1/lower?memory-limit=1", LOOKUP)
    assert "memory limit" in refused.error(400) and "assuming" in refused.headers["Meshc-Note"]


def test_a_form_has_a_limited_number_of_parts(compiler):
    files = [("data", f"w{i}.bin", "x") for i in range(256)]
    assert lower(compiler, *files[1:], model=LOOKUP).code == 200
    assert "at most 256 parts" in lower(compiler, *files, model=LOOKUP).error(400)


def reading(path):
    constant = f'Constant() {{value = f32[2] file "{path}" offset 0}}'
    return f"func @main(%x: f32[2]) {{\n %w = {constant}\n %y = Add(%x, %w)\n return %y\n}}"


def with_external_data(path):
    text = '<ir_version: 11, opset_import: ["": 20]> g (float[2] x) => (y) { y = Add(x, w) }'
    model = onnx.parser.parse_model(text)
    weight = model.graph.initializer.add(name="w", dims=[2], data_type=1, data_location=1)
    weight.external_data.add(key="location", value=str(path))
    return model.SerializeToString()


@pytest.mark.parametrize("make", [reading, with_external_data])
def test_an_upload_sees_its_own_files_and_no_others(compiler, tmp_path, make):
    reply = lower(compiler, ("data", "w.bin", SECRET.tobytes()), model=make("w.bin"))
    assert reply.code == 200, reply.body
    (tmp_path / "got.plan").write_bytes(reply.body)
    assert_close(run(tmp_path / "got.plan", {"x": SECRET}), {"y": 2 * SECRET})

    secret = compiler.folder / "w.bin"  # In the service's working folder.
    secret.write_bytes(SECRET.tobytes())
    for path in secret, "../../w.bin":
        assert "outside the model's folder" in lower(compiler, model=make(path)).error(400)
    assert "cannot open" in lower(compiler, model=make("w.bin")).error(400)


def test_no_field_names_a_file_of_the_server(compiler):
    secret = compiler.folder / "secret.textproto"
    secret.write_text(mesh_text("hidden", [0], x=1))
    for field in "then", "input", "inputs", "tuning", "o", "hostfile":
        assert "unknown field" in lower(compiler, model=LOOKUP, **{field: secret}).error(400)
    assert "hidden" not in lower(compiler, model=LOOKUP, mesh=secret, emit="ir").error(400)
    assert lower(compiler, ("data", "../../planted", "x"), model=LOOKUP).error(400)
    assert lower(compiler, ("model", "../../planted", LOOKUP)).code == 200
    assert not (compiler.folder / "planted").exists()


def doubling_calls(depth):
    """A few lines that grow to 2 ** depth ops."""
    text = "func @f0(%x: f32[2]) {\n %y = Relu(%x)\n return %y\n}\n"
    for i in range(1, depth + 1):
        body = f" %a = call @f{i - 1}(%x)\n %y = call @f{i - 1}(%a)\n return %y\n"
        text += f"func @{'main' if i == depth else f'f{i}'}(%x: f32[2]) {{\n{body}}}\n"
    return text


def stop_next_child(service, known):
    """Once it has limited its memory."""
    (child,) = wait_until(lambda: set(service.processes()) - set(known))
    wait_until(
        lambda: re.search(r"Max address space +\d", Path(f"/proc/{child}/limits").read_text())
    )
    os.kill(child, signal.SIGSTOP)
    return child


def test_few_lowerings_run_at_once_and_the_service_outlives_them(compiler):
    with ThreadPoolExecutor(4) as pool:
        calls, children = [], []
        for _ in range(4):
            calls.append(pool.submit(lower, compiler, model=doubling_calls(20)))
            children.append(stop_next_child(compiler, children))
        refused = lower(compiler, model=LOOKUP)
        for child in children:
            os.kill(child, signal.SIGKILL)
        assert "limit of 4" in refused.error(429)
        assert all("the compiler ended" in call.result().error(500) for call in calls)
    assert lower(compiler, model=LOOKUP).code == 200


def test_without_a_model_the_queue_counts_lowerings():
    with ThreadPoolExecutor() as pool, serving(None, max_queue=1) as service:
        pool.submit(lower, service, model=doubling_calls(20))
        child = stop_next_child(service, [])
        refused = lower(service, model=LOOKUP)
        os.kill(child, signal.SIGKILL)
        assert "limit of 1" in refused.error(429)


def test_a_killed_service_leaves_no_upload():
    with ThreadPoolExecutor() as pool, serving(None) as service:
        pool.submit(lower, service, model=doubling_calls(20))
        child = stop_next_child(service, [])
        assert list((service.folder / "tmp").glob("*/model"))
        os.kill(service.process.pid, signal.SIGSTOP)  # So that it cannot tidy up after the child.
        os.kill(child, signal.SIGKILL)
        assert service.end(signal.SIGKILL).returncode == -signal.SIGKILL


@pytest.mark.parametrize("command", ["lower", "worker"])
def test_the_services_own_commands_refuse_to_give_help(command):
    for words in [command, "--help"], ["help", command]:
        result = finish(start([MESHC, *words]))
        assert result.returncode == 2 and "for meshc's own use" in result.stderr


def test_a_lowering_has_a_deadline():
    with serving(None, request_timeout=1) as service:
        assert "limit of 1 s" in lower(service, model=doubling_calls(20)).error(413)
        assert not service.processes()
