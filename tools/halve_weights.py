"""Stores the matrices of an f32 ONNX model in 16 bits, each followed by a Cast back to f32.

    python tools/halve_weights.py model.onnx half.onnx [--type bf16]

The model still computes in f32. meshc keeps such weights in 16 bits, so they take half the memory,
and a decoder reads them in half the time. The weights are written beside the model, as OUT.data.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

TYPES = {"f16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
FEWEST_ELEMENTS = 1024  # Smaller ones are not worth their precision.


def halve_weights(model: onnx.ModelProto, element_type: int = TensorProto.FLOAT16) -> None:
    """Changes the model in place. A weight beyond the type's range stays f32."""
    graph = model.graph
    replaceable = {value.name for value in graph.input}
    for weight in graph.initializer:
        if weight.data_type != TensorProto.FLOAT or weight.name in replaceable:
            continue
        array = numpy_helper.to_array(weight)
        if array.ndim < 2 or array.size < FEWEST_ELEMENTS:
            continue
        with np.errstate(over="ignore"):
            half = array.astype(helper.tensor_dtype_to_np_dtype(element_type))
        if not np.array_equal(np.isinf(half), np.isinf(array)):
            continue
        name = weight.name
        weight.CopyFrom(numpy_helper.from_array(half, f"{name}.half"))
        graph.node.insert(0, helper.make_node("Cast", [weight.name], [name], to=TensorProto.FLOAT))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--type", choices=TYPES, default="f16")
    args = parser.parse_args()
    if args.out.exists() and args.out.samefile(args.model):
        parser.error("the result would replace the model; give it another name")
    model = onnx.load(args.model)
    halve_weights(model, TYPES[args.type])
    data = args.out.with_name(f"{args.out.name}.data")
    data.unlink(missing_ok=True)  # ONNX would append to it.
    onnx.save(model, args.out, save_as_external_data=True, location=data.name)
    return 0


if __name__ == "__main__":
    sys.exit(main())
