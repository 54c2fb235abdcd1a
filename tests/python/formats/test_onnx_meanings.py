"""Unusual but valid ways to write a model, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from harness import Graph, assert_close, assert_matches_reference, on_model, reference, refusal, run
from models import ints, normal


def imports(*pairs):
    return [helper.make_opsetid(*pair) for pair in pairs]


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("domains", [("", ""), ("", "ai.onnx"), ("ai.onnx", "")])
@pytest.mark.parametrize("versions", [(11, 13), (13, 11)])
def test_the_highest_of_two_opsets_counts(versions, domains, in_function):
    """Softmax normalises all the later axes in opset 11, and only the last in opset 13."""
    g, opsets = Graph(), imports(*zip(domains, versions, strict=True))
    x = g.input(np.zeros((1, 2, 2), np.float32))
    g.output(
        g.op("F", x, domain="own", results=["y"]) if in_function else g.Softmax(x, results=["y"])
    )
    model = g.model()
    del model.opset_import[:]
    model.opset_import.extend(imports(("", 13), ("own", 1)) if in_function else opsets)
    if in_function:
        body = [helper.make_node("Softmax", ["a"], ["b"])]
        model.functions.append(helper.make_function("own", "F", ["a"], ["b"], body, opsets))
    expected = {"y": np.full((1, 2, 2), 0.5, np.float32)}
    assert_close(run(model, g.feeds), expected)
    runtime_agrees = np.array_equal(reference(model, g.feeds)["y"], expected["y"])
    assert ("ONNX Runtime uses 11" in on_model("run", model, g.feeds).stderr) != runtime_agrees


def two_lengths(rng, op, **attributes):
    g = Graph()
    a, b = (g.input(normal(rng, 2, n), shape=["batch", "sequence"]) for n in (3, 2))
    g.outputs.append(helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", "sequence"]))
    g.op(op, a, b, results=["y"], **attributes)
    return g


def test_one_name_may_stand_for_two_lengths(rng, tmp_path):
    g = two_lengths(rng, "Concat", axis=1)
    assert_matches_reference(g.model(), g.feeds)
    on_model("compile", g.model(), g.feeds, o=tmp_path / "m.plan", n=2, split="data")
    assert_close(run(tmp_path / "m.plan", g.feeds), reference(g.model(), g.feeds))
    assert "sequence is 3 in --dim, but 2" in refusal(g.model(), g.feeds, dim="sequence=3")


def test_lengths_that_an_op_cannot_take_are_traced_to_the_inputs(rng):
    g = two_lengths(rng, "Add")
    message = refusal(g.model(), g.feeds)
    assert "(Add)" in message
    assert 'the dimension sequence is 3 in the input "x0", but 2 in the input "x1"' in message


def with_string_attributes(rng):
    """Ops with their operands, the attributes that they need, and their optional strings."""
    x, w, pool = normal(rng, 1, 4, 4, 6), normal(rng, 4, 4, 2, 2), {"kernel_shape": [2, 2]}
    steps, grid = normal(rng, 3, 2, 4), normal(rng, 1, 2, 2, 2)
    resize = "mode coordinate_transformation_mode keep_aspect_ratio_policy"
    region = [x, np.float32([[0, 0, 3, 3]]), ints(0)]
    return [
        *[(op, [x, w], {}, "auto_pad") for op in ("Conv", "ConvTranspose")],
        *[(op, [x], pool, "auto_pad") for op in ("MaxPool", "AveragePool", "LpPool")],
        ("Resize", [x, None, None, ints(1, 4, 7, 5)], {}, resize),
        ("Pad", [x, np.ones(8, np.int64)], {}, "mode"),
        ("Gelu", [x], {}, "approximate"),
        ("DepthToSpace", [x], {"blocksize": 2}, "mode"),
        ("GridSample", [x, grid], {}, "mode padding_mode"),
        ("RoiAlign", region, {}, "mode coordinate_transformation_mode"),
        ("ScatterND", [x, np.zeros((1, 1), np.int64), -x], {}, "reduction"),
        ("ScatterElements", [x, np.zeros(x.shape, np.int64), -x], {}, "reduction"),
        (
            "RNN",
            [steps, normal(rng, 1, 5, 4), normal(rng, 1, 5, 5)],
            {"hidden_size": 5},
            "direction",
        ),
        ("SoftmaxCrossEntropyLoss", [steps[0], ints(1, 3)], {}, "reduction"),
    ]


@pytest.mark.parametrize("states_kinds", [True, False])
def test_an_empty_string_is_the_default(rng, states_kinds):
    empty, absent = Graph(20), Graph(20)
    for op, (first, *rest), needed, optional in with_string_attributes(rng):
        blanks = dict.fromkeys(optional.split(), "")
        empty.output(empty.op(op, empty.input(first), *rest, **needed, **blanks))
        absent.output(absent.op(op, absent.input(first), *rest, **needed))
    for attribute in (a for node in empty.nodes for a in node.attribute if not states_kinds):
        attribute.ClearField("type")
    assert_close(run(empty.model(), empty.feeds), reference(absent.model(), absent.feeds))


def test_an_empty_nearest_mode_rounds_as_opset_10_did(rng):
    g = Graph()
    g.output(g.Resize(g.input(normal(rng, 5, 9)), None, None, ints(8, 4), nearest_mode=""))
    assert_matches_reference(g.model(), g.feeds)


ONE, X = np.float32(1), np.ones((1, 1, 4), np.float32)


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "words"),
    [
        ("BitShift", [np.uint8([1])] * 2, {"direction": ""}, 'direction is "", but must be one of'),
        ("Clip", [X, ONE], {"min": 2.0}, "min is given both as an attribute and as input 1"),
        ("Clip", [X, None, ONE], {"max": 2.0}, "max is given both"),
        ("Pad", [X, np.ones(6, np.int64), ONE], {"value": 2.0}, "value is given both"),
        (
            "Upsample",
            [X, np.float32([1, 1, 2])],
            {"scales": [1.0, 1.0, 3.0]},
            "scales is given both",
        ),
        ("Cast", [X], {"to": TensorProto.COMPLEX64}, "to is complex64, which is not"),
    ],
)
def test_attributes_that_cannot_be_honoured_are_refused(op, operands, attributes, words):
    g = Graph()
    g.output(g.op(op, g.input(operands[0]), *operands[1:], **attributes))
    assert words in refusal(g.model(), g.feeds)


@pytest.mark.parametrize(("opset", "name"), [(8, "scan_input_directions"), (16, "directions")])
def test_a_direction_of_another_opset_is_refused(opset, name):
    step = Graph()
    step.output(step.Neg(step.input(X[0, 0], "row")))
    g = Graph(opset)
    operands = [None] * (opset == 8) + [g.input(X)]
    g.output(g.Scan(*operands, body=step.model().graph, num_scan_inputs=1, **{name: [1]}))
    assert f'has no attribute "{name}" in opset {opset}' in refusal(g.model(), g.feeds)


def test_pads_beside_auto_pad_get_one_notice(rng):
    g = Graph()
    x = g.input(normal(rng, 1, 1, 5))
    g.output(*[g.MaxPool(x, kernel_shape=[k], auto_pad="VALID", pads=[1, 1]) for k in (2, 3)])
    assert_matches_reference(g.model(), g.feeds)
    assert on_model("run", g.model(), g.feeds).stderr.count("pads has no effect") == 1
