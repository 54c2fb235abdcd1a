"""ONNX files as people really save them, and as they get damaged."""

import gzip
import json
import os
import pickle
import struct

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from harness import (
    MESHC,
    Graph,
    assert_close,
    assert_matches_reference,
    meshc,
    on_model,
    reference,
    refusal,
    run,
)

F32 = TensorProto.FLOAT
X = np.arange(6, dtype=np.float32).reshape(2, 3)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90387606\n"


def two_layers(rng):
    """Has tensors on both sides of the size from which they stay in the file."""
    g = Graph()
    x = g.input(rng.standard_normal((4, 40), np.float32), "x")
    for size in (40, 50), (50, 30):
        x = g.MatMul(x, rng.standard_normal(size, np.float32) / 8)
        x = g.Tanh(g.Add(x, rng.standard_normal(size[1], np.float32)))
    g.output(x)
    return g


def make_external(tensor, **entries):
    data = tensor.raw_data
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return data


def write(path, model):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def add_weight_model(weight):
    g = Graph()
    g.initializers.append(weight)
    g.output(g.Add(g.input(X, "x"), "w"))
    return g.model()


@pytest.mark.parametrize("count", [5, 3000])
def test_values_in_raw_data_and_typed_fields(rng, count):
    g, expected = Graph(), {}
    for dtype in ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]:
        array = rng.integers(0 if dtype[0] in "u?" else -100, 100, count).astype(dtype)
        if dtype in ("i8", "u8", "u4"):
            array[0] = np.iinfo(dtype).max
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        typed, raw = f"typed_{array.dtype}", f"raw_{array.dtype}"
        g.initializers.append(helper.make_tensor(typed, element, [count], array))
        g.output(typed, g.weight(array, raw))
        expected |= {typed: array, raw: array}
    g.initializers.append(helper.make_tensor("bf16", TensorProto.BFLOAT16, [2], [1.5, -3.0]))
    g.output("bf16")
    assert_close(run(g.model()), expected | {"bf16": np.float32([1.5, -3])}, rtol=0, atol=0)


def test_external_data_in_one_file_at_odd_offsets(rng, tmp_path):
    g = two_layers(rng)
    model, data = g.model(), b"x"
    for tensor in model.graph.initializer:
        length = len(tensor.raw_data)
        data += make_external(tensor, location="d/../a..b", offset=len(data), length=length) + b"x"
    (tmp_path / "d").mkdir()
    (tmp_path / "a..b").write_bytes(data)
    outputs = run(write(tmp_path / "m.onnx", model), g.feeds, n=2, split="tensor")
    assert_close(outputs, reference(g.model(), g.feeds))


def test_more_external_files_than_a_process_may_open(tmp_path):
    g = Graph()
    g.output(g.Sum(*[np.full(2000, i, np.float32) for i in range(300)], results=["y"]))
    model = g.model()
    for i, tensor in enumerate(model.graph.initializer):
        (tmp_path / f"w{i}").write_bytes(make_external(tensor, location=f"w{i}"))
    path = write(tmp_path / "m.onnx", model)
    limited = 'ulimit -n 128 && exec "$0" run "$1" --output-dir "$2"'
    assert os.spawnlp(os.P_WAIT, "sh", "sh", "-c", limited, MESHC, path, tmp_path) == 0
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), np.full(2000, sum(range(300))))


def test_hub_cache_links(rng, tmp_path):
    g = two_layers(rng)
    model = g.model()
    data = make_external(model.graph.initializer[0], location="m.data")
    write(tmp_path / "blobs" / "1f", model)
    (tmp_path / "blobs" / "2e").write_bytes(data)
    (tmp_path / "snap").mkdir()
    (tmp_path / "snap" / "m.onnx").symlink_to("../blobs/1f")
    (tmp_path / "snap" / "m.data").symlink_to("../blobs/2e")
    expected = reference(g.model(), g.feeds)
    assert_close(run(tmp_path / "snap" / "m.onnx", g.feeds, cwd="/"), expected)
    assert_close(run("m.onnx", g.feeds, cwd=tmp_path / "snap"), expected)


@pytest.mark.parametrize(
    "location", ["../canary.bin", "sub/../../canary.bin", "{}/canary.bin", "link", "up/canary.bin"]
)
def test_external_data_cannot_leave_the_folder(tmp_path, location):
    weight = numpy_helper.from_array(X, "w")
    (tmp_path / "canary.bin").write_bytes(make_external(weight, location=location.format(tmp_path)))
    path = write(tmp_path / "canary" / "m.onnx", add_weight_model(weight))
    (path.parent / "sub").mkdir()
    (path.parent / "link").symlink_to("../canary.bin")
    (path.parent / "up").symlink_to("..")
    assert "outside the model's folder" in refusal(path, {"x": X})


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "w.bin", "offset": 1}, "which ends at 24"),
        ({"location": "w.bin", "offset": 2**63 - 1}, "which ends at 24"),
        ({"location": "w.bin", "offset": 2**64}, "not a number of bytes"),
        ({"location": "w.bin", "offset": -8}, "not a number of bytes"),
        ({"location": "w.bin", "length": 20}, "holds 20 bytes, but f32[2,3] needs 24"),
        ({"location": "missing.bin"}, "missing.bin"),
        ({"location": "pointer"}, "Git LFS pointer"),
        ({"location": "pipe"}, "not a regular file"),
        ({}, "names no file"),
    ],
)
def test_bad_external_data(tmp_path, entries, message):
    weight = numpy_helper.from_array(X, "w")
    (tmp_path / "w.bin").write_bytes(make_external(weight, **entries))
    (tmp_path / "pointer").write_bytes(LFS_POINTER)
    os.mkfifo(tmp_path / "pipe")
    assert message in refusal(write(tmp_path / "m.onnx", add_weight_model(weight)), {"x": X})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dims": [2**32, 2**32]}, "more than 2^48"),
        ({"dims": [-1, 3]}, "negative size"),
        ({"dims": [1] * 13}, "13 axes"),
        ({"dims": [2**40]}, "holds 0 values"),
        ({"dims": [3], "raw_data": bytes(11)}, "holds 11 bytes"),
        ({"dims": [3], "raw_data": bytes(8000)}, "holds 8000 bytes"),
        ({"dims": [1], "raw_data": bytes(4), "float_data": [1]}, "several pieces"),
    ],
)
def test_bad_initializers(fields, message):
    model = add_weight_model(TensorProto(name="w", data_type=F32, **fields))
    assert message in refusal(model, {"x": X})


def test_initializer_that_is_also_an_input():
    g = Graph(opset=8)
    g.output(g.Mul(g.input(X, "x"), g.input(X + 1, g.weight(X + 2, "w")), results=["y"]))
    model = g.model()
    assert_close(run(model, {"x": X}), {"y": X * (X + 2)})
    assert_close(run(model, g.feeds), {"y": X * (X + 1)})
    model.ir_version = 3  # Then every initializer had to be listed.
    assert_close(run(model, {"x": X}), {"y": X * (X + 2)})


def test_weights_listed_as_inputs_are_still_weights(rng, tmp_path):
    g = two_layers(rng)
    expected = reference(g.model(), g.feeds)
    g.inputs += [helper.make_tensor_value_info(w.name, F32, w.dims) for w in g.initializers]
    on_model("compile", g.model(), n=2, split="tensor", o=tmp_path / "m.plan")
    assert_close(run(tmp_path / "m.plan", g.feeds, random_inputs=True), expected)
    report = json.loads(meshc("explain", tmp_path / "m.plan", json=True).stdout)
    assert all(0 < rank["weight_bytes"] < 4 * (40 * 50 + 50 * 30) for rank in report["ranks"])
    feeds = g.feeds | {"w0": np.ones((40, 50), np.float32)}
    assert_close(run(tmp_path / "m.plan", feeds), reference(g.model(), feeds))


def test_odd_graphs(tmp_path):
    """Unsorted, unnamed and same-named nodes, omitted operands, and outputs that no node makes."""
    g = Graph()
    x = g.input(X, "вход 输入", shape=[None, -1])
    clipped = g.Clip(x, None, np.float32(4), results=['a "b"\\%\n'])
    normalised, _, _ = g.op("LayerNormalization", clipped, X[0], None, results=["n", "", ""])
    g.output(g.Neg(normalised, results=["p"]), x, g.weight(X, "constant"))
    g.output(g.Abs(normalised, name="same", results=["q"]), "p")
    g.nodes[0].name = g.nodes[1].name = ""
    g.nodes.reverse()
    expected = reference(g.model(), g.feeds)
    g.nodes[1].name = g.nodes[0].name  # Which ONNX Runtime refuses.
    assert_close(run(g.model(), g.feeds, n=2, split="pipeline"), expected)
    on_model("compile", g.model(), g.feeds, o=tmp_path / "m.plan")
    assert_close(run(tmp_path / "m.plan", g.feeds), expected)


def test_names_that_are_not_utf8_stay_distinct(tmp_path):
    g = Graph()
    g.input(X, "x")
    g.output(g.Sub(g.Neg("x", results=["A@@"]), g.Exp("x", results=["A##"]), results=["y"]))
    data = g.model().SerializeToString().replace(b"A@@", b"A\0\xe9").replace(b"A##", b"A\0\xe8")
    (tmp_path / "m.onnx").write_bytes(data)
    assert_close(run(tmp_path / "m.onnx", g.feeds), {"y": -X - np.exp(X)})


def test_stated_types_of_results_are_not_believed():
    g = Graph()
    g.output(g.Relu(g.Neg(g.input(X, "x"), results=["t"]), results=["y"]))
    model = g.model()
    model.graph.value_info.append(helper.make_tensor_value_info("t", F32, [1, 7]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", F32, [1, 7]))
    assert_close(run(model, g.feeds), {"y": np.maximum(-X, 0)})


def function(name, inputs, outputs, nodes, opset=23, **options):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, outputs, nodes, opsets, **options)


def call(name, inputs, outputs, **attributes):
    return helper.make_node(name, inputs, outputs, domain="local", **attributes)


def referring(node, name, to):
    node.attribute.add(name=name, ref_attr_name=to, type=onnx.AttributeProto.FLOAT)
    return node


def with_functions(g, functions):
    model = g.model()
    model.opset_import.append(helper.make_opsetid("local", 1))
    model.functions.extend(functions)
    return model


def branch(op, *inputs):
    output = helper.make_tensor_value_info("t", F32, None)
    return helper.make_graph([helper.make_node(op, inputs, ["t"])], op, [], [output])


def test_functions():
    leak = function(
        "Leak",
        ["x", "top"],
        ["y"],
        [
            referring(helper.make_node("LeakyRelu", ["x"], ["t"]), "alpha", "slope"),
            helper.make_node("Clip", ["t", "", "top"], ["y"]),
        ],
        attribute_protos=[helper.make_attribute("slope", 0.5)],
    )
    choose = helper.make_node(
        "If", ["c"], ["z"], then_branch=branch("Add", "x", "y"), else_branch=branch("Neg", "y")
    )
    inner = referring(call("Leak", ["x"], ["y"]), "slope", "k")
    outer = function("Outer", ["x", "c"], ["y", "z"], [inner, choose], attributes=["k"])
    twin = function("Leak", ["x"], ["y"], [helper.make_node("Exp", ["x"], ["y"])], overload="exp")
    same = function("Same", ["x"], ["x"], [])
    g = Graph()
    x = X - 3
    g.input(x, "x"), g.input(True, "c"), g.weight(np.float32(1), "top")
    g.nodes += [
        call("Leak", ["x", "top"], ["a"]),
        call("Outer", ["x", "c"], ["b", "d"], k=0.25),
        call("Outer", ["x", "c"], ["e"]),
        call("Leak", ["x"], ["f"], overload="exp"),
        call("Same", ["a"], ["h"]),
    ]
    g.output(*"abdefh")
    half, quarter = np.maximum(x, x / 2), np.maximum(x, x / 4)
    clipped = np.minimum(half, 1)
    assert_close(
        run(with_functions(g, [leak, outer, twin, same]), g.feeds),
        {"a": clipped, "b": quarter, "d": x + quarter, "e": half, "f": np.exp(x), "h": clipped},
    )


@pytest.mark.parametrize(("callee", "message"), [(0, "calls itself"), (1, "inlined functions")])
def test_functions_that_never_end(callee, message):
    def body(i):
        return [call(f"F{i + callee}", ["x"], ["t"]), call(f"F{i + callee}", ["t"], ["y"])]

    functions = [function(f"F{i}", ["x"], ["y"], body(i)) for i in range(50)]
    functions.append(function("F50", ["x"], ["y"], [helper.make_node("Neg", ["x"], ["y"])]))
    g = Graph()
    g.nodes.append(call("F0", [g.input(X)], [g.output("y")]))
    assert message in refusal(with_functions(g, functions), g.feeds, deadline=60)


def test_all_that_is_unsupported_is_listed_at_once():
    g = Graph()
    x = g.input(X)
    g.inputs.append(helper.make_tensor_value_info("words", TensorProto.STRING, [1]))
    g.inputs.append(helper.make_tensor_sequence_value_info("list", F32, None))
    g.op("Frobnicate", g.op("Frobnicate", x, name="first"))
    g.op("BeamSearch", x, x, domain="com.microsoft")
    g.op("transfer", x)
    g.output(g.If(x, then_branch=branch("Hidden", x), else_branch=branch("Neg", x)))
    unused = function("Unused", ["x"], ["y"], [helper.make_node("Harmless", ["x"], ["y"])])
    message = refusal(with_functions(g, [unused]))
    assert 'op Frobnicate (node "first" and 1 more)' in message
    for part in "BeamSearch of domain com.microsoft", "transfer", "Hidden", "string", "sequence":
        assert part in message
    assert "Harmless" not in message


def test_old_and_future_opsets():
    g = Graph(opset=6)
    g.output(g.Relu(g.input(X - 2), results=["y"]))
    assert_close(run(g.model(), g.feeds), {"y": np.maximum(X - 2, 0)})
    g.output(g.Add("y", X[:, 0], broadcast=1, axis=0))
    g.output(g.Gelu("y"))
    message = refusal(g.model(), g.feeds)
    assert "op Add of opset 6" in message and "Gelu of opset 6, which needs opset 20" in message
    g.opset = 99
    assert "uses opset 99" in refusal(g.model(), g.feeds)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([("b", "y"), ("y", "b")], "cycle"),
        ([("y", "y")], "cycle"),
        ([("nowhere", "y")], '"nowhere" is no input'),
        ([("x", "y"), ("x", "y")], '"y" is defined twice'),
        ([("x", "z")], '"y" is no input'),
    ],
)
def test_broken_graphs(nodes, message):
    g = Graph()
    g.input(X, "x"), g.output("y")
    for operand, result in nodes:
        g.Neg(operand, results=[result])
    assert message in refusal(g.model(), g.feeds)


def field(number, payload):
    length = bytes(0x80 | len(payload) >> shift & 0x7F for shift in (0, 7, 14, 21)) + b"\0"
    return bytes([number << 3 | 2]) + length + payload


def test_nesting_past_the_limit(tmp_path):
    graph = b""
    for _ in range(4000):
        graph = field(1, field(5, field(6, graph)))
    (tmp_path / "m.onnx").write_bytes(field(7, graph))
    assert "deeper than the limit of 200" in refusal(tmp_path / "m.onnx")


def test_truncation_anywhere(rng, tmp_path):
    g = two_layers(rng)
    data = g.model().SerializeToString()
    for length in [1, 2, 3, *rng.integers(4, len(data), 8), *range(len(data) - 7, len(data))]:
        (tmp_path / "m.onnx").write_bytes(data[:length])
        assert "truncated" in refusal(tmp_path / "m.onnx", g.feeds), length
    assert_matches_reference(g.model(), g.feeds)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (bytes(5000), "filled with zeros"),
        (LFS_POINTER, "git lfs pull"),
        (b"\n\n<!DOCTYPE html>\n<html lang='en'><head>", "HTML page"),
        (b'{"error": "Entry not found"}', "JSON"),
        (b"Entry not found", "text file"),
        (b"PK\3\4" + bytes(30), "PyTorch checkpoint"),
        (gzip.compress(b"model", mtime=0), "decompress"),
        (pickle.dumps({"weights": [1]}), "pickle"),
        (struct.pack("<Q", 2) + b"{}", "safetensors"),
        (bytes(range(255, 0, -1)), "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(tmp_path, data, message):
    (tmp_path / "m.onnx").write_bytes(data)
    assert message in refusal(tmp_path / "m.onnx")
