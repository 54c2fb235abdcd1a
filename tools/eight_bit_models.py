"""Makes ResNet-18 with random weights, and quantises it with ONNX Runtime's own tool.

    python tools/eight_bit_models.py FOLDER

It writes float.onnx, qdq.onnx (pairs of QuantizeLinear and DequantizeLinear round float ops) and
qoperator.onnx (QLinearConv and its family).
"""

from __future__ import annotations

import argparse
import logging
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

FORMS = ("qdq", "qoperator")


class ResNet:
    """ResNet-18 as exporters write it, with each batch normalisation folded into its weights."""

    def __init__(self, width: int) -> None:
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        x = self.op("Relu", self.conv("image", 3, width, 7, 2))
        x = self.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        inputs = width
        for outputs in (width << stage for stage in (0, 0, 1, 1, 2, 2, 3, 3)):
            x = self.block(x, inputs, outputs)
            inputs = outputs
        x = self.op("Flatten", self.op("GlobalAveragePool", x))
        self.op("Gemm", x, *self.layer(1000, inputs), transB=1)
        self.nodes[-1].output[0] = "logits"

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def layer(self, *shape: int) -> list[str]:
        """The names of new weights and their bias."""
        spread = np.sqrt(1.5 / np.prod(shape[1:]))
        for array in spread * self.rng.standard_normal(shape), self.rng.normal(0, 0.1, shape[0]):
            name = f"weight_{len(self.weights)}"
            self.weights.append(numpy_helper.from_array(array.astype(np.float32), name))
        return [weight.name for weight in self.weights[-2:]]

    def conv(self, x: str, inputs: int, outputs: int, side: int, stride: int) -> str:
        layer = self.layer(outputs, inputs, side, side)
        return self.op("Conv", x, *layer, strides=[stride] * 2, pads=[side // 2] * 4)

    def block(self, x: str, inputs: int, outputs: int) -> str:
        stride = outputs // inputs
        y = self.conv(
            self.op("Relu", self.conv(x, inputs, outputs, 3, stride)), outputs, outputs, 3, 1
        )
        shortcut = x if stride == 1 else self.conv(x, inputs, outputs, 1, stride)
        return self.op("Relu", self.op("Add", y, shortcut))

    def model(self, side: int) -> onnx.ModelProto:
        image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, side, side])
        logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])
        graph = helper.make_graph(self.nodes, "resnet18", [image], [logits], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def images(count: int, side: int, seed: int) -> dict[str, NDArray[Any]]:
    rng = np.random.default_rng(seed)
    return {"image": rng.standard_normal((count, 3, side, side), np.float32)}


def quantise(source: Path, target: Path, form: str, feeds: dict[str, NDArray[Any]]) -> None:
    """Unsigned activations, and signed weights with a scale for each channel."""
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.batches = iter([feeds])

        def get_next(self) -> Any:
            return next(self.batches, None)

    logging.disable(logging.WARNING)  # It advises preparing the model, which is prepared.
    try:
        quantization.quantize_static(
            source,
            target,
            Calibration(),
            quantization.QuantFormat["QDQ" if form == "qdq" else "QOperator"],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    finally:
        logging.disable(logging.NOTSET)


def resnets(folder: Path, width: int = 64, side: int = 224) -> dict[str, Path]:
    """The paths of "float" and of each of FORMS, which are made unless they are there."""
    paths = {form: folder / f"{form}.onnx" for form in ("float", *FORMS)}
    if not all(path.exists() for path in paths.values()):
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(ResNet(width).model(side), paths["float"])
        for form in FORMS:
            quantise(paths["float"], paths[form], form, images(2, side, seed=1))
    return paths


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    resnets(parser.parse_args().folder)
