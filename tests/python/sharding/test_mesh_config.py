"""Mesh configuration files: how editors save them, and what a mistake in one is told."""

import numpy as np
import pytest

from harness import Graph, assert_close, refusal, run

X = np.arange(6, dtype=np.float32).reshape(2, 3)
MESH = 'mesh { name: "front" mesh_dimensions { name: "x" size: 2 } global_device_ids: [0, 1] }\n'
CONFIG = 'mesh { name: "m" global_device_ids: 0 }\nplace { nodes: "né😀*" mesh: "m" } # é\n'
PROGRAM = "// é😀\nfunc @main(%x: f32[2,3]) {\n  %y = Neg(%x)\n  return %y\n}\n"


def negation():
    g = Graph()
    g.output(g.Neg(g.input(X, "x"), name="né😀g", results=["y"]))
    return g.model()


@pytest.mark.parametrize(
    ("encoding", "mark", "line_end"),
    [
        ("utf-8", "\ufeff", "\r\n"),
        ("utf-8", "", "\r"),
        ("utf-16-le", "\ufeff", "\r\n"),
        ("utf-16-be", "\ufeff", "\n"),
        ("utf-16-le", "", "\n"),
    ],
)
def test_encodings(tmp_path, encoding, mark, line_end):
    def saved(name, text):
        (tmp_path / name).write_bytes((mark + text.replace("\n", line_end)).encode(encoding))
        return tmp_path / name

    assert_close(run(negation(), {"x": X}, mesh=saved("mesh.txt", CONFIG)), {"y": -X})
    assert_close(run(saved("p.meshir", PROGRAM), {"x": X}), {"y": -X})
    assert "mesh.txt:3:1:" in refusal(negation(), {"x": X}, mesh=saved("mesh.txt", CONFIG + "?"))


@pytest.mark.parametrize(
    ("text", "place", "message"),
    [
        ('mesh { name: "é" mesh_dimension {} }', "2:18", 'did you mean "mesh_dimensions"?'),
        ("topology {}", "2:1", "its fields are mesh, device_assignment"),
        ("// a comment", "2:1", "comments start with #"),
        ("mesh { name: “a” }", "2:14", "plain ASCII"),
        ('mesh { name: "a"', "2:6", "no closing '}'"),
        ('mesh { name: "a" }', "2:6", "has no devices"),
        ('mesh { name: "a" global_device_ids: [2, 3] }', "2:38", "2 devices"),
        (MESH, "2:14", 'two meshes named "front"'),
        (MESH.replace("size: 2", "size: 4294967298"), "2:56", "size from 1 to 65536"),
        (MESH.replace('"x"', '"unsharded"'), "2:46", "needs a name"),
        ("device_assignment: [1, 1]", "2:24", "rank 1 twice"),
        ("device_assignment: [0, -1]", "2:24", "ranks go from 0"),
        ("device_assignment: [0]", "2:21", '"front" has device 1'),
        ('place { nodes: "*" mesh: "frnt" }', "2:26", 'did you mean "front"?'),
        ('place { mesh: "front" }', "2:7", "needs both"),
        ('shard { tensor: "x" sharding_specs: ["x", "x"] }', "2:43", "only one axis"),
        ("host { ranks: 1 }", "2:6", "rank 0 is on no host"),
        ('host { ranks: 0 memory_limit: "4X" }', "2:31", 'such as "512M"'),
        ("host { ranks: 0 threads: 0 }", "2:26", "from 1 to 1024"),
        ("host { ranks: 0 costs { gflops: 0 } }", "2:33", "gflops is 0"),
        ("host { threads: 2 }", "2:6", "has no ranks"),
        ("host { ranks: [0, 1] numa { ranks: 0 } }", "2:27", "rank 1 is in no numa domain"),
        ("host { ranks: 0 } host { ranks: 1 numa { ranks: 0 } }", "2:49", "does not list"),
        ("costs { gflops: -1 }", "2:17", "gflops is -1"),
    ],
)
def test_mistakes(tmp_path, text, place, message):
    (tmp_path / "mesh.txt").write_text(MESH + text, encoding="utf-8")
    error = refusal(negation(), {"x": X}, mesh=tmp_path / "mesh.txt")
    assert f"mesh.txt:{place}: " in error and message in error


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "is empty"), (b'{"mesh": []}', "JSON"), (None, "not a mesh configuration")],
)
def test_other_files(tmp_path, data, message):
    (tmp_path / "mesh").write_bytes(negation().SerializeToString() if data is None else data)
    assert message in refusal(negation(), {"x": X}, mesh=tmp_path / "mesh")
