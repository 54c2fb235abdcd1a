"""Writes a small transformer encoder with seeded weights, a batch for it, and the right result.

    python examples/transformer.py FOLDER

gives FOLDER/model.onnx, batch.npz and expected.npz. The batch size and the length are symbolic.
The expected result comes from the `onnx` package's reference evaluator.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

VOCABULARY, WIDTH, HEADS, LAYERS = 1000, 128, 4, 4


class Builder:
    """Collects nodes and weights. Each value takes the name of the node that makes it."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.random = np.random.default_rng(0)

    def op(self, name: str, op_type: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def constant(self, name: str, value: ArrayLike) -> str:
        self.initializers.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def weight(self, name: str, *shape: int, mean: float = 0, spread: float = 0.1) -> str:
        return self.constant(name, self.random.normal(mean, spread, shape).astype(np.float32))

    def linear(self, name: str, x: str, n_in: int, n_out: int) -> str:
        weight = self.weight(f"{name}.weight", n_in, n_out, spread=n_in**-0.5)
        product = self.op(f"{name}.product", "MatMul", x, weight)
        return self.op(name, "Add", product, self.weight(f"{name}.bias", n_out))

    def add_and_normalise(self, name: str, x: str, change: str) -> str:
        total = self.op(f"{name}.sum", "Add", x, change)
        scale = self.weight(f"{name}.weight", WIDTH, mean=1)
        return self.op(name, "LayerNormalization", total, scale, self.weight(f"{name}.bias", WIDTH))

    def reshape(self, name: str, x: str, *shape: int) -> str:
        return self.op(name, "Reshape", x, self.constant(f"{name}.shape", shape))


def project_to_heads(b: Builder, name: str, x: str, axes: list[int]) -> str:
    projected = b.linear(name, x, WIDTH, WIDTH)
    split = b.reshape(f"{name}.split", projected, 0, 0, HEADS, WIDTH // HEADS)
    return b.op(f"{name}.heads", "Transpose", split, perm=axes)


def attention(b: Builder, name: str, x: str, penalty: str) -> str:
    queries = project_to_heads(b, f"{name}.query", x, [0, 2, 1, 3])
    keys = project_to_heads(b, f"{name}.key", x, [0, 2, 3, 1])
    values = project_to_heads(b, f"{name}.value", x, [0, 2, 1, 3])
    scale = b.constant(f"{name}.scale", np.float32((WIDTH // HEADS) ** -0.5))
    scores = b.op(f"{name}.scores", "MatMul", queries, keys)
    scores = b.op(f"{name}.scaled", "Mul", scores, scale)
    scores = b.op(f"{name}.masked", "Add", scores, penalty)
    mixed = b.op(f"{name}.mixed", "MatMul", b.op(f"{name}.softmax", "Softmax", scores), values)
    mixed = b.op(f"{name}.by_token", "Transpose", mixed, perm=[0, 2, 1, 3])
    return b.linear(f"{name}.output", b.reshape(f"{name}.merged", mixed, 0, 0, WIDTH), WIDTH, WIDTH)


def layer(b: Builder, name: str, x: str, penalty: str) -> str:
    x = b.add_and_normalise(f"{name}.norm1", x, attention(b, f"{name}.attention", x, penalty))
    hidden = b.op(f"{name}.gelu", "Gelu", b.linear(f"{name}.fc1", x, WIDTH, 4 * WIDTH))
    return b.add_and_normalise(
        f"{name}.norm2", x, b.linear(f"{name}.fc2", hidden, 4 * WIDTH, WIDTH)
    )


def padding_penalty(b: Builder) -> str:
    """What is added to the attention scores: 0 for a token, and -10000 for padding."""
    mask = b.op("mask.float", "Cast", "mask", to=TensorProto.FLOAT)
    mask = b.op("mask.wide", "Unsqueeze", mask, b.constant("mask.axes", [1, 2]))
    padding = b.op("mask.padding", "Sub", b.constant("one", np.float32(1)), mask)
    return b.op("mask.penalty", "Mul", padding, b.constant("penalty", np.float32(-10000)))


def make_model() -> onnx.ModelProto:
    b = Builder()
    penalty = padding_penalty(b)
    x = b.op(
        "embedding", "Gather", b.weight("embedding.weight", VOCABULARY, WIDTH, spread=1), "ids"
    )
    for index in range(LAYERS):
        x = layer(b, f"layer.{index}", x, penalty)
    b.op("hidden", "Identity", x)

    tokens = ["batch", "seq"]
    inputs = [helper.make_tensor_value_info(n, TensorProto.INT64, tokens) for n in ["ids", "mask"]]
    output = helper.make_tensor_value_info("hidden", TensorProto.FLOAT, [*tokens, WIDTH])
    graph = helper.make_graph(b.nodes, "transformer", inputs, [output], b.initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)


def make_batch(batch: int, seq: int) -> dict[str, NDArray[np.int64]]:
    random = np.random.default_rng(1)
    lengths = random.integers(1, seq, (batch, 1), endpoint=True)
    return {
        "ids": random.integers(0, VOCABULARY, (batch, seq)),
        "mask": (np.arange(seq) < lengths).astype(np.int64),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a small transformer, with test data.")
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    model, batch = make_model(), make_batch(8, 32)
    (hidden,) = ReferenceEvaluator(model).run(None, batch)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "batch.npz", ids=batch["ids"], mask=batch["mask"])
    np.savez(folder / "expected.npz", hidden=hidden)


if __name__ == "__main__":
    main()
