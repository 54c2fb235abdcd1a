"""Whole encoders, as a user runs them: the demo's, and a published one."""

import json
import subprocess
import sys

import numpy as np
import pytest

from harness import ROOT, assert_close, load_outputs, meshc, on_model, reference, run


def test_the_demos_transformer(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples" / "transformer.py", tmp_path], check=True)
    model, batch = tmp_path / "model.onnx", tmp_path / "batch.npz"
    assert_close(np.load(tmp_path / "expected.npz"), reference(model, np.load(batch)))
    job = {"n": 4, "split": "pipeline=2,tensor=2", "inputs": batch}
    meshc("check", model, **job)
    meshc("check", model, expect=tmp_path / "expected.npz", **job)


def sentences(batch, length):
    rng = np.random.default_rng([batch, length])
    lengths = rng.integers(1, length, (batch, 1), endpoint=True)
    return {
        "input_ids": rng.integers(0, 30522, (batch, length)),
        "attention_mask": (np.arange(length) < lengths).astype(np.int64),
        "token_type_ids": rng.integers(0, 2, (batch, length)),
    }


@pytest.mark.full
@pytest.mark.parametrize("n", [1, 2, 3, 5])
def test_minilm_in_a_pipeline(minilm, tmp_path, n):
    feeds = sentences(n + 1, 17)
    np.savez(tmp_path / "batch.npz", **feeds)
    out = tmp_path / "out"
    meshc("run", minilm, n=n, split="pipeline", inputs=tmp_path / "batch.npz", output_dir=out)
    assert_close(load_outputs(out), reference(minilm, feeds), rtol=0, atol=1e-4)

    plan = tmp_path / "model.plan"
    dims = ["batch_size=8", "sequence_length=128"]
    meshc("compile", minilm, n=n, split="pipeline", dim=dims, o=plan)
    for feeds in [sentences(8, 128), sentences(1, n)]:
        assert_close(run(plan, feeds, mpirun=n), reference(minilm, feeds), rtol=0, atol=1e-4)
    plan.unlink()


@pytest.mark.full
def test_minilm_after_onnx_runtimes_optimiser(minilm, tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    model = tmp_path / "optimised.onnx"
    optimised = optimize_model(str(minilm), "bert", num_heads=12, hidden_size=384, opt_level=0)
    optimised.save_model_to_file(str(model))
    fused = optimised.get_fused_operator_statistics()
    assert (fused["EmbedLayerNormalization"], fused["Attention"], fused["BiasGelu"]) == (1, 6, 6)
    feeds = sentences(3, 17)
    expected = reference(model, feeds)
    for n in 1, 2, 3:
        assert_close(run(model, feeds, n=n, split="tensor"), expected, rtol=0, atol=1e-4)

    def traffic(path):
        report = json.loads(on_model("explain", path, feeds, n=3, split="tensor", json=True).stdout)
        return sorted((move["kind"], move["bytes"]) for move in report["transfers"])

    assert traffic(model) == traffic(minilm)
