"""`--split spatial`: the axis that it finds, what it sends, and the memory that it saves."""

import json

import numpy as np
import pytest

from harness import SYNC_SENDS, Graph, assert_close, meshc, on_model, reference, refusal, run
from models import dense, ints, mesh_text, normal, transformer
from windows import five_point


def explain(g, **options):
    return json.loads(on_model("explain", g.model(), g.feeds, json=True, **options).stdout)


def kinds(report):
    return {transfer["kind"] for transfer in report["transfers"]}


def convolution(g, rng, x, inputs, outputs, *kernel, stride=1):
    weights = normal(rng, outputs, inputs, *kernel) / np.float32((inputs * np.prod(kernel)) ** 0.5)
    pads, strides = [k // 2 for k in kernel] * 2, [stride] * len(kernel)
    return g.Relu(g.Conv(x, weights, normal(rng, outputs), pads=pads, strides=strides))


def residual_network(rng, batch=1, side=37, width=8, channels_last=False):
    g = Graph()
    if channels_last:
        x = g.Transpose(g.input(normal(rng, batch, side, side, 3)), perm=[0, 3, 1, 2])
    else:
        x = g.input(normal(rng, batch, 3, side, side), shape=["batch", 3, "side", "side"])
    x = convolution(g, rng, x, 3, width, 5, 5)
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for _ in range(2):
        x = g.Add(x, convolution(g, rng, x, width, width, 3, 3))
    x = convolution(g, rng, x, width, width, 3, 3, stride=2)
    g.output(dense(g, rng, g.Flatten(g.GlobalAveragePool(x)), width, 5, "head"))
    return g


def encoder_layer(g, rng, x, width, mask=None):
    q, k, v = (dense(g, rng, x, width, width, f"{name}{len(g.nodes)}") for name in "qkv")
    x = g.Add(x, g.Attention(q, k, v, mask, q_num_heads=2, kv_num_heads=2))
    return g.LayerNormalization(x, normal(rng, width))


def document(rng, length=23, width=16):
    """The mask comes first, and the positions are a table."""
    g = Graph()
    mask = g.input(np.arange(length)[None] < length - 3, "mask")
    ids = g.input(rng.integers(0, 50, (1, length)), "ids")
    x = g.Add(g.Gather(normal(rng, 50, width), ids), normal(rng, length, width))
    mask = g.Expand(g.Unsqueeze(mask, ints(1, 2)), ints(1, 1, length, length))
    g.output(encoder_layer(g, rng, encoder_layer(g, rng, x, width, mask), width, mask))
    return g


def audio(rng):
    g = Graph()
    x = convolution(g, rng, g.input(normal(rng, 2, 40, 31)), 40, 8, 3, stride=2)
    g.output(encoder_layer(g, rng, g.Transpose(x, perm=[0, 2, 1]), 8))
    return g


def patches(rng):
    g = Graph()
    x = g.Conv(g.input(normal(rng, 1, 3, 20, 20)), normal(rng, 8, 3, 4, 4) / 7, strides=[4, 4])
    x = g.Transpose(g.Reshape(x, ints(1, 8, 25)), perm=[0, 2, 1])
    x = encoder_layer(g, rng, g.Concat(normal(rng, 1, 1, 8), x, axis=1), 8)
    g.output(g.Gather(x, np.int64(0), axis=1))
    return g


def grid(rng):
    g = Graph()
    g.output(five_point(g, five_point(g, g.input(normal(rng, 30, 30)))))
    return g


# With the axis that is split of each input; None if it goes to every rank whole.
MODELS = {
    "image": (residual_network, [2]),
    "batch of images": (lambda rng: residual_network(rng, batch=3), [2]),
    "channels last": (lambda rng: residual_network(rng, channels_last=True), [1]),
    "document": (document, [None, 1]),
    "audio": (audio, [2]),
    "patches": (patches, [2]),
    "grid": (grid, [0]),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_axis_follows_from_the_graph(rng, name):
    make, axes = MODELS[name]
    g = make(rng)
    lowered = on_model("opt", g.model(), g.feeds, n=3, split="spatial", **{"pass": "all"}).stdout
    for input_name, axis in zip(g.feeds, axes, strict=True):
        received = [
            line for line in lowered.splitlines() if "irecv" in line and f":{input_name}" in line
        ]
        entries = received[0].rpartition(" <")[2].partition("spatial")
        assert (entries[0].count(",") if entries[1] else None) == axis, received
    outputs = run(g.model(), g.feeds, n=3, split="spatial", env=SYNC_SENDS)
    assert_close(outputs, reference(g.model(), g.feeds), atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"n": 4, "split": "data=2,spatial"},
        {"n": 4, "split": "spatial=2,tensor=2"},
        {"n": 4, "split": "pipeline=2,spatial=2", "microbatches": 2},
    ],
    ids=str,
)
def test_products_and_their_gradients(rng, options):
    g = residual_network(rng, batch=3)
    expected = run(g.model(), g.feeds, grad="*")
    assert_close(run(g.model(), g.feeds, grad="*", **options), expected, atol=1e-4)
    g = transformer(rng)
    assert_close(run(g.model(), g.feeds, **options), reference(g.model(), g.feeds), atol=1e-4)


def test_training_sends_no_more_for_a_taller_image(rng):
    def sent(side):
        report = explain(residual_network(rng, side=side), n=4, split="spatial", grad="w*")
        return sum(t["bytes"] for t in report["transfers"] if t["kind"] != "input")

    # Four times the side is sixteen times the pixels, but halos are rows.
    assert sent(512) < 4 * sent(128)


@pytest.mark.parametrize(
    "make",
    [lambda rng: residual_network(rng, side=512, width=64), lambda rng: document(rng, 8192, 256)],
)
@pytest.mark.unsanitized
def test_working_memory_shrinks_with_the_ranks(rng, make):
    g = make(rng)
    needs = {
        n: [rank["working_bytes"] for rank in explain(g, n=n, split="spatial", threads=1)["ranks"]]
        for n in (1, 4, 16)
    }
    assert needs[4][-1] < 0.4 * needs[1][0]
    assert needs[16][-1] < 0.4 * needs[4][-1]


def test_auto_takes_it_for_one_large_image_only(rng):
    one = explain(residual_network(rng, side=512, width=32), n=4, threads=1)
    assert one["split"] == "spatial=4"
    assert kinds(one) == {"halo", "reduce"}  # Each rank reads its own rows of the image.
    many = explain(residual_network(rng, batch=8, side=128, width=32), n=4, threads=1)
    assert many["split"] == "data=4"


def test_a_configured_dimension_is_spatial_by_name_or_by_split(rng, tmp_path):
    g, mesh = residual_network(rng, batch=2), tmp_path / "mesh.textproto"
    for dims, options in [({"spatial": 2}, {}), ({"x": 2}, {"split": "spatial"})]:
        mesh.write_text(mesh_text("m", range(2), **dims))
        assert kinds(explain(g, mesh=mesh, **options)) == {"input", "halo", "reduce"}


def test_a_plan_keeps_the_split_for_other_shapes(rng, tmp_path):
    g, plan = residual_network(rng), tmp_path / "model.plan"
    on_model("compile", g.model(), g.feeds, n=2, split="spatial", o=plan)
    assert json.loads(meshc("explain", plan, json=True).stdout)["split"] == "spatial=2"
    feeds = {"x0": normal(rng, 2, 3, 20, 20)}
    assert_close(run(plan, feeds), reference(g.model(), feeds), atol=1e-4)
    assert "compiled with the split spatial=2" in refusal(plan, feeds, split="data")
