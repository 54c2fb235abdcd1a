"""PyTorch's exports of well-known architectures, and published files, against ONNX Runtime."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from harness import assert_close, meshc, on_model, reference, run

pytestmark = pytest.mark.full

NAMES = [
    "bert",
    "distilbert",
    "gpt2",
    "llama",
    "llama_past",
    "t5",
    "whisper",
    "vit",
    "resnet",
    "mobilenet",
]
EXPORTERS = ["dynamo", "torchscript"]

# Ranks, split and sample. Sample 1 has one row and an empty past, and sample 2 one token.
RUNS = [
    (1, "auto", 1),
    (2, "pipeline", 2),
    (2, "tensor", 1),
    (2, "data", 0),
    (3, "pipeline", 0),
    (3, "tensor", 0),
    (3, "data", 2),
    (3, "spatial", 0),
    (3, "auto", 1),
]


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", NAMES)
def test_every_split(exported, subtests, name, exporter):
    folder = exported(name, exporter)
    model, samples = folder / "model.onnx", sorted(folder.glob("inputs-*.npz"))
    expected = [reference(model, dict(np.load(sample))) for sample in samples]
    for n, split, sample in RUNS:
        with subtests.test(n=n, split=split):
            outputs = run(model, inputs=samples[sample], n=n, split=split)
            assert_close(outputs, expected[sample], atol=1e-4)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_rules_match_the_names_of_pytorch_modules(exported, tmp_path, exporter):
    folder = exported("bert", exporter)
    model, inputs, mesh = (
        folder / "model.onnx",
        folder / "inputs-0.npz",
        tmp_path / "mesh.textproto",
    )

    def weight_bytes(rules):
        mesh.write_text(f"""
            mesh {{ name: "front" global_device_ids: 0 }}
            mesh {{ name: "back" mesh_dimensions {{ name: "x" size: 2 }}
                    global_device_ids: [1, 2] }}
            place {{ nodes: "*embeddings*" mesh: "front" }}
            {rules}
            place {{ nodes: "*encoder.layer.*" mesh: "back" }}""")
        report = json.loads(meshc("explain", model, mesh=mesh, inputs=inputs, json=True).stdout)
        return [rank["weight_bytes"] for rank in report["ranks"]]

    layer = 4 * (4 * 64 * 64 + 2 * 64 * 160 + 9 * 64 + 160)
    two_in_front = 'place { nodes: "*encoder.layer.[0-1].*" mesh: "front" }'
    assert weight_bytes(two_in_front)[0] - weight_bytes("")[0] == pytest.approx(2 * layer, rel=0.01)
    columns = 'shard { tensor: "*2.intermediate.dense.weight" sharding_specs: ["unsharded", "x"] }'
    assert weight_bytes(two_in_front + columns)[1] < layer - 4 * 64 * 80 + 1024
    assert_close(
        run(model, inputs=inputs, mesh=mesh), reference(model, dict(np.load(inputs))), atol=1e-4
    )


@pytest.fixture
def sentences(rng):
    return {
        "input_ids": rng.integers(1000, 20000, (3, 9)),
        "attention_mask": np.tril(np.ones((3, 9), np.int64), 6),
        "token_type_ids": np.zeros((3, 9), np.int64),
    }


MINILM_RUNS = [(1, "auto"), (2, "pipeline"), (2, "data"), (3, "tensor")]


def test_minilm_in_float16(minilm, sentences, tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = tmp_path / "half.onnx"
    onnx.save(
        convert_float_to_float16(onnx.load(minilm), keep_io_types=True, disable_shape_infer=True),
        model,
    )
    expected = reference(model, sentences)
    for n, split in MINILM_RUNS:  # The largest results have a last place of 0.004.
        assert_close(run(model, sentences, n=n, split=split), expected, rtol=0, atol=0.02)


def test_quantised_minilm(minilm, sentences):
    """One activation that rounds the other way shifts every later scale, so two right runs may
    differ by as much as quantising costs. That cost is what must match."""
    from huggingface_hub import hf_hub_download

    model = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    exact = reference(minilm, sentences)["last_hidden_state"]

    def cost(outputs):
        return np.linalg.norm(outputs["last_hidden_state"] - exact)

    expected = cost(reference(model, sentences))
    for n, split in MINILM_RUNS:
        assert cost(run(model, sentences, n=n, split=split)) == pytest.approx(expected, rel=0.15)
    for n, split in (2, "tensor"), (3, "spatial"):
        on_model("check", model, sentences, n=n, split=split)
