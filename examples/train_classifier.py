"""Trains a small classifier of three spirals on two meshes, to an accuracy of at least 95%.

    python examples/train_classifier.py [FOLDER]

The first two layers run on a mesh of two ranks, and the last two on a third rank. MESHC names the
program, if that is not build/meshc.
"""

import os
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

MESHC = os.environ.get("MESHC", str(Path(__file__).resolve().parents[1] / "build" / "meshc"))
WIDTHS = [2, 32, 32, 32, 3]
MESHES = """
mesh { name: "front" mesh_dimensions { name: "data" size: 2 } global_device_ids: [0, 1] }
mesh { name: "back" global_device_ids: [2] }
place { nodes: "layer[01].*" mesh: "front" }
place { nodes: "layer[23].*" mesh: "back" }
"""


def save_spirals(path: Path, count: int, rng: np.random.Generator) -> None:
    arm, radius = rng.integers(3, size=count), rng.uniform(0.2, 2, count)
    angle = 2 * np.pi * arm / 3 + 2 * radius + rng.normal(0, 0.2, count)
    points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    np.savez(path, points=points.astype(np.float32), arm=arm)


def save_network(path: Path, rng: np.random.Generator) -> None:
    nodes, weights, value = [], [], "points"
    for index, (n_in, n_out) in enumerate(pairwise(WIDTHS)):
        layer = f"layer{index}"
        for name, shape in [("weight", (n_in, n_out)), ("bias", (n_out,))]:
            drawn = rng.normal(0, n_in**-0.5, shape).astype(np.float32)
            weights.append(numpy_helper.from_array(drawn, f"{layer}.{name}"))
        operands = [value, f"{layer}.weight", f"{layer}.bias"]
        nodes.append(helper.make_node("Gemm", operands, [value := f"{layer}.sum"], value))
        if index < len(WIDTHS) - 2:
            nodes.append(helper.make_node("Relu", [value], [value := f"{layer}.relu"], value))
    points = helper.make_tensor_value_info("points", TensorProto.FLOAT, ["batch", WIDTHS[0]])
    scores = helper.make_tensor_value_info(value, TensorProto.FLOAT, ["batch", WIDTHS[-1]])
    graph = helper.make_graph(nodes, "spirals", [points], [scores], weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def main(folder: Path) -> int:
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    save_spirals(folder / "train.npz", 1024, rng)
    save_spirals(folder / "test.npz", 500, rng)
    save_network(folder / "model.onnx", rng)
    (folder / "meshes.txt").write_text(MESHES)
    command = """train model.onnx --mesh meshes.txt --data train.npz --labels arm --eval test.npz
        --loss cross-entropy --optimizer adamw --lr 0.01 --batch-size 64 --epochs 8
        -o trained.onnx"""
    return subprocess.run([MESHC, *command.split()], cwd=folder, check=False).returncode


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(sys.argv[1] if len(sys.argv) > 1 else temporary)))
