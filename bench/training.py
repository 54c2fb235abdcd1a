"""Times a training step of MiniLM, on 8 rows of 128 tokens, against PyTorch with fused AdamW.

    python bench/training.py [--rounds N]

Both minimise the mean squared error of the last hidden state, without dropout.
"""

from __future__ import annotations

import argparse
import re
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers

from common import (
    MESHC,
    Timing,
    cpu_name,
    interleave,
    output_of,
    pinned,
    print_header,
    print_row,
    time_calls,
    time_meshc,
)
from models import model_path

BATCH, LENGTH, WIDTH, VOCABULARY = 8, 128, 384, 30522
STEPS = 3


def make_files(folder: Path) -> None:
    """The model gets a value that no weight affects: its gradients cost only a forward pass."""
    model = onnx.load(model_path("minilm", folder))
    cast = onnx.helper.make_node("Cast", ["attention_mask"], ["idle"], to=onnx.TensorProto.FLOAT)
    model.graph.node.append(cast)
    onnx.save(model, folder / "model.onnx")
    rng = np.random.default_rng(0)
    ids = rng.integers(VOCABULARY, size=(BATCH, LENGTH))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids % 2}
    targets = rng.normal(size=(BATCH, LENGTH, WIDTH)).astype(np.float32)
    np.savez(folder / "data.npz", allow_pickle=False, targets=targets, **inputs)


def meshc_step(folder: Path, cores: int, *options: object) -> Timing:
    """Each epoch is one step. The first also touches all memory for the first time."""
    with pinned(cores):
        printed = output_of(
            *[MESHC, "train", folder / "model.onnx", "--data", folder / "data.npz", *options],
            *["--labels", "targets", "--loss", "mse", "--lr", 1e-5, "--epochs", STEPS + 1],
            *["-o", folder / "trained.onnx"],
        )
    times = [float(time) for time in re.findall(r"(\S+) ms/step", printed)][1:]
    return Timing(min(times), statistics.median(times))


def meshc_passes(folder: Path, *options: object) -> Timing:
    inputs = ["--inputs", folder / "data.npz", "--grad", "*weight,*bias"]
    with pinned(1):
        return time_meshc(folder / "model.onnx", *inputs, *options, iterations=STEPS)


def torch_step(folder: Path) -> Callable[[int], Timing]:
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        num_hidden_layers=6,
        num_attention_heads=12,
        intermediate_size=4 * WIDTH,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    model = transformers.BertModel(config, add_pooling_layer=False)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    inputs = {name: torch.from_numpy(x) for name, x in np.load(folder / "data.npz").items()}
    targets = inputs.pop("targets")

    def step() -> None:
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(model(**inputs).last_hidden_state, targets).backward()
        optimiser.step()

    def timed(cores: int) -> Timing:
        with pinned(cores):
            torch.set_num_threads(cores)
            return time_calls(step, STEPS)

    return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        make_files(folder)
        peer, ours = torch_step(folder), partial(meshc_step, folder)
        contenders: dict[str, Callable[[], Timing]] = {
            "PyTorch, 1 core": partial(peer, 1),
            "meshc, 1 core": partial(ours, 1),
            "PyTorch, 2 threads": partial(peer, 2),
            "meshc, 2 threads": partial(ours, 2),
            **{
                f"meshc, 2 ranks, {split}": partial(ours, 2, "-n", 2, "--split", split)
                for split in ("data", "tensor", "pipeline")
            },
            "meshc, 1 core, forward only": partial(meshc_passes, folder, "--loss", "idle"),
            "meshc, 1 core, forward and backward": partial(meshc_passes, folder),
        }
        timings = interleave(contenders, rounds)
    print(f"{cpu_name()}, PyTorch {torch.__version__}")
    print_header(["Step", "Best, ms", "Median, ms"])
    for name, timing in timings.items():
        print_row([name, f"{timing.best_ms:.0f}", f"{timing.median_ms:.0f}"])


if __name__ == "__main__":
    main()
