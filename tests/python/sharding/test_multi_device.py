"""ONNX's multi-device annotations are executed, and never change a result."""

import json

import numpy as np
import onnx
import pytest

from harness import (
    SYNC_SENDS,
    Graph,
    assert_close,
    meshc,
    on_model,
    reference,
    refusal,
    run,
    sanitize_only,
)


def spec(tensor, devices, *axes):
    """A device may be a list, which is a group. An axis is (axis, shards) or (axis, factors)."""
    proto = onnx.ShardingSpecProto(tensor_name=tensor)
    for index, entry in enumerate(devices):
        if isinstance(entry, list):
            proto.index_to_device_group_map.add(key=-1 - index, value=entry)
        proto.device.append(-1 - index if isinstance(entry, list) else entry)
    for axis, shards in axes:
        sharded = proto.sharded_dim.add(axis=axis)
        for size, count in shards if isinstance(shards, list) else [(None, shards)]:
            sharded.simple_sharding.add(dim_value=size, num_shards=count)
    return proto


def annotate(g, *specs, stage=None, configuration="c"):
    """Annotates the newest node."""
    g.nodes[-1].device_configurations.add(
        configuration_id=configuration, sharding_spec=specs, pipeline_stage=stage
    )


def configured(g, **sizes):
    model = g.model()
    for name, size in sizes.items():
        model.configuration.add(name=name, num_devices=size)
    return model


def weight_bytes(model, feeds, **options):
    report = json.loads(on_model("explain", model, feeds, json=True, **options).stdout)
    return [rank["weight_bytes"] for rank in report["ranks"]]


def check(model, feeds, **options):
    assert_close(run(model, feeds, env=SYNC_SENDS, **options), reference(model, feeds))


def random(rng, *shape):
    return rng.standard_normal(shape, np.float32) / np.float32(4)


def test_column_then_row_split(rng, tmp_path):
    g = Graph()
    x = g.input(random(rng, 4, 64), "x", ["batch", 64])
    h = g.MatMul(x, g.weight(random(rng, 64, 96), "up"))
    annotate(g, spec(x, [[0, 1, 2]]), spec("up", [0, 1, 2], (-1, 3)), spec(h, [0, 1, 2], (-1, 3)))
    y = g.output(g.MatMul(g.Relu(h), g.weight(random(rng, 96, 64), "down")))
    annotate(g, spec("down", [0, 1, 2], (0, 3)), spec(y, [[2, 0, 1]]))
    model = configured(g, c=3)
    check(model, g.feeds)
    assert weight_bytes(model, g.feeds) == [2 * 64 * 32 * 4] * 3

    onnx.save(model, tmp_path / "m.onnx")
    meshc("compile", tmp_path / "m.onnx", dim="batch=2", o=tmp_path / "m.plan")
    assert_close(run(tmp_path / "m.plan", g.feeds, mpirun=3), reference(model, g.feeds))


def test_groups_that_cross(rng):
    """Shard (i, j) of the sum is on the one device that has row block i and column block j."""
    g = Graph()
    a, b = g.weight(random(rng, 2048, 1), "a"), g.input(random(rng, 1, 5), "b")
    y = g.output(g.Add(a, b))
    rows, columns = spec(a, [[0, 1], [2, 3]], (0, 2)), spec(b, [[0, 2], [1, 3]], (1, 2))
    annotate(g, rows, columns, spec(y, [0, 1, 2, 3], (0, 2), (1, 2)))
    model = configured(g, c=4)
    check(model, g.feeds)
    assert weight_bytes(model, g.feeds) == [1024 * 4] * 4


def test_outputs_move_to_other_devices_and_merged_axes_split(rng):
    g = Graph()
    x = g.input(random(rng, 3, 30), "x")
    h = g.Exp(x)
    annotate(g, spec(x, [1, 0], (1, [(3, 1), (5, 2), (2, 1)])), spec(h, [2]))
    g.output(g.Softmax(h), h)
    annotate(g, spec(h, [2, 1, 0], (1, 3)))
    check(configured(g, c=3), g.feeds)


def layers(rng, stages):
    g = Graph()
    x = skip = g.input(random(rng, 4, 32), "x")
    for index, stage in enumerate(stages):
        x = g.MatMul(x, random(rng, 32, 32) + np.float32(index / 100))
        annotate(g, stage=stage)
    g.output(g.Add(x, skip))
    return g


@pytest.mark.parametrize(
    ("stages", "devices", "weights"),
    [
        ([7, 7, 7, 20], 2, [3, 1]),
        ([1, 0, 1, 2], 3, [1, 2, 1]),
        ([1, 2, 3, 4], 2, [2, 2]),
        ([0, 1], 3, [1, 1, 0]),
    ],
)
def test_pipeline_stages(rng, stages, devices, weights):
    g = layers(rng, stages)
    model = configured(g, c=devices)
    check(model, g.feeds)
    assert weight_bytes(model, g.feeds) == [32 * 32 * 4 * count for count in weights]


def test_the_rank_count_picks_the_configuration(rng):
    g = Graph()
    g.output(g.MatMul(g.input(random(rng, 2, 32)), g.weight(random(rng, 32, 96), "w")))
    annotate(g, spec("w", [0, 1], (1, 2)), configuration="pair")
    annotate(g, spec("w", [0, 1, 2], (1, 3)), configuration="trio")
    model, whole = configured(g, pair=2, trio=3), 32 * 96 * 4
    assert weight_bytes(model, g.feeds) == [whole // 2] * 2
    assert weight_bytes(model, g.feeds, n=3) == [whole // 3] * 3
    check(model, g.feeds, n=1)
    on_model("check", model, g.feeds, n=3)


def test_specs_on_operands_that_decide_a_shape(rng):
    g = Graph()
    x = g.input(random(rng, 4, 6), "x", ["rows", 6])
    rows = g.Shape(x, end=1)
    annotate(g, spec(x, [0, 1], (0, 2)), spec(rows, [[0, 1]]))
    shape = g.Concat(rows, g.weight(np.int64([2, 3]), "rest"), axis=0)
    annotate(g, spec(rows, [1]), spec("rest", [0, 1], (0, 2)), spec(shape, [0]))
    y = g.Reshape(x, shape)
    annotate(g, spec(shape, [[0, 1]]), spec(y, [0, 1], (1, 2)))
    left, right = g.op("Split", y, np.int64([1, 2]), axis=2, results=2)
    annotate(g, spec(g.nodes[-1].input[1], [[0, 1]]), spec(right, [1, 0], (0, 2)))
    g.output(left, right, shape)
    check(configured(g, c=2), g.feeds)


def test_a_spec_on_a_constant_of_four_bits(rng):
    g = Graph()
    w = g.Constant(value=onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [2, 2], [1, -2, 3, 4]))
    annotate(g, spec(w, [0]))
    g.output(g.Add(g.DequantizeLinear(w, np.float32(0.5)), g.input(random(rng, 2, 2))))
    check(configured(g, c=1), g.feeds)


def random_spec(rng, tensor, n_devices):
    rows, columns, copies = rng.permutation(
        [(2, 2, 1), (3, 1, 1), (1, 1, 1), (2, 1, 1)][rng.integers(4)]
    )
    devices = rng.permutation(n_devices)[: rows * columns * copies].reshape(-1, copies).tolist()
    axes = [(rng.choice([0, -2]), rows), (rng.choice([1, -1]), columns)]
    return spec(tensor, devices, *(axes if rng.integers(2) else axes[::-1]))


@pytest.mark.parametrize("seed", sanitize_only([0], range(3)))
def test_random_annotations(seed, tmp_path):
    rng = np.random.default_rng(seed)
    g = Graph()
    values = [g.input(random(rng, 5, 5)), g.weight(random(rng, 5, 5))]
    for _ in range(30):
        op = rng.choice(["Add", "Mul", "MatMul", "Tanh", "Softmax", "Transpose"])
        operands = [
            str(rng.choice(values[-4:])) for _ in range(1 + (op in ("Add", "Mul", "MatMul")))
        ]
        values.append(g.output(g.op(str(op), *operands)))
        named = [name for name in dict.fromkeys([*operands, values[-1]]) if rng.integers(2)]
        annotate(g, *[random_spec(rng, name, 4) for name in named])
    model, plan = configured(g, c=4), tmp_path / "m.plan"
    on_model("compile", model, o=plan)
    assert_close(run(plan, g.feeds, env=SYNC_SENDS), reference(model, g.feeds))
    if seed == 0:
        on_model("check", plan, g.feeds)


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ([spec("other", [0])], "not among its inputs and outputs"),
        ([spec("x", [0]), spec("x", [1])], "two sharding specs"),
        ([spec("x", [0, 1, 2], (0, 2))], "2 shards, but lists 3"),
        ([spec("x", [0, 3], (0, 2))], "has device 3"),
        ([spec("x", [[0, 1], [1, 2]], (0, 2))], "device 1 twice"),
        ([spec("x", [[0, 1], 2], (0, 2))], "equally many"),
        ([spec("x", [0, 1], (2, 2))], "axis 2"),
        ([spec("y", [0, 1], (2, 2))], "axis 2"),
        ([spec("x", [0, 1], (1, 2), (-1, 1))], "axis 1 twice"),
        ([spec("y", [0, 1], (-3, 2))], "axis -3"),
        ([spec("x", [0], (0, 0))], "0 shards"),
        ([spec("x", [0, 1], (0, [(8, 2)]))], "the size 8"),
        ([spec("x", [0, 1], (0, [(None, 1), (2, 2)]))], "needs a dim_value"),
    ],
)
def test_inconsistent_specs(rng, specs, message):
    g = Graph()
    g.output(g.Relu(g.input(random(rng, 4, 6), "x"), name="act", results=["y"]))
    annotate(g, *specs)
    error = refusal(configured(g, c=3), g.feeds)
    assert message in error and 'node "act"' in error


def test_unknown_configuration(rng):
    g = layers(rng, [0])
    assert 'configuration "c", which the model lacks' in refusal(configured(g, d=2), g.feeds)
