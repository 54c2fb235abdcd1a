"""BERT-base under PyTorch's tensor parallelism, on 2 ranks of 1 thread over Gloo.

    python bench/dtensor/bert.py LENGTH ITERATIONS      # prints the best and median ms as JSON

Attention is split by heads and the feed-forward block by columns, then rows: two sums a layer.
"""

from __future__ import annotations

import json
import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

RANKS, LAYERS, WIDTH, HEAD, VOCABULARY = 2, 12, 768, 64, 30522


class Layer(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (p(x).unflatten(2, (-1, HEAD)).transpose(1, 2) for p in (self.q, self.k, self.v))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = self.norm1(x + self.out(mixed))
        return self.norm2(x + self.down(nn.functional.gelu(self.up(x))))


def run_rank(rank: int, rendezvous: str, length: int, iterations: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
    plan |= {name: RowwiseParallel() for name in ("out", "down")}
    layers = [parallelize_module(Layer(), mesh, plan) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH), *layers).eval()
    ids = torch.randint(VOCABULARY, (1, length))
    times = []
    with torch.no_grad():
        for _ in range(3 + iterations):
            dist.barrier()
            start = time.perf_counter()
            model(ids)
            times.append(1e3 * (time.perf_counter() - start))
    if rank == 0:
        print(json.dumps({"best_ms": min(times[3:]), "median_ms": statistics.median(times[3:])}))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        arguments = (f"{folder}/rendezvous", int(sys.argv[1]), int(sys.argv[2]))
        torch.multiprocessing.start_processes(run_rank, arguments, RANKS, start_method="fork")
