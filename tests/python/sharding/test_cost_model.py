"""Predicted times, against what arithmetic says of the stated hosts and links."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest

from harness import Graph, on_model, refusal

ROWS, COLUMNS = 600, 400


@pytest.fixture
def predict(tmp_path):
    def milliseconds(program, config, *feeds, **options):
        (tmp_path / "mesh").write_text(config)
        options = {"threads": 1, "mesh": tmp_path / "mesh", "json": True} | options
        return json.loads(on_model("explain", program, *feeds, **options).stdout)["predicted_ms"]

    return milliseconds


class Traffic:
    """A program that moves matrices between meshes, and the bytes from each rank to each other."""

    def __init__(self):
        self.meshes, self.inputs, self.body, self.results = [], [], [], []
        self.bytes = Counter()

    def layout(self, ranks, axis):
        """Its text, and by rank the indices of its tile."""
        name = f"@m{len(self.meshes)}"
        self.meshes.append(f"mesh {name} [x={len(ranks)}] devices {list(map(int, ranks))}")
        whole = [np.arange(ROWS), np.arange(COLUMNS)]
        parts = zip(ranks, np.array_split(whole[axis], len(ranks)), strict=True)
        tiles = {rank: [whole[0], part] if axis else [part, whole[1]] for rank, part in parts}
        return f"<{name}: {'_, x' if axis else 'x, _'}>", tiles

    def count(self, source, target, times=1):
        for (sender, had), (receiver, got) in itertools.product(source.items(), target.items()):
            shared = [
                max(min(a[-1], b[-1]) + 1 - max(a[0], b[0]), 0)
                for a, b in zip(had, got, strict=True)
            ]
            self.bytes[sender, receiver] += 4 * times * shared[0] * shared[1]

    def add_round_trips(self, here, there, trips):
        """An input goes to `here`, to `there` and back in a loop, and then to rank 0."""
        i = len(self.inputs)
        self.inputs.append(f"%x{i}: f32[{ROWS},{COLUMNS}]")
        self.body.append(f"""
            %n{i} = Constant() {{value = i64[] [{trips}]}}
            %first{i} = Abs(%x{i}) : {here[0]}
            %y{i} = for(%zero, %n{i}, %first{i}) (%trip, %v) {{
              %gone = transfer(%v) : {there[0]}
              %turned = Neg(%gone) : {there[0]}
              %back = transfer(%turned) : {here[0]}
              yield %back
            }}""")
        self.results.append(f"%y{i}")
        first_rank = {0: [np.arange(ROWS), np.arange(COLUMNS)]}
        for source, target, times in [(first_rank, here[1], 1), (here[1], there[1], trips)]:
            self.count(source, target, times)
            self.count(target, source, times)

    def text(self):
        head = [*self.meshes, f"func @main({', '.join(self.inputs)}) {{"]
        zero = "%zero = Constant() {value = i64[] [0]}"
        return "\n".join([*head, zero, *self.body, f"return {', '.join(self.results)} }}"])


def hosts_text(host_of, gbps):
    return "\n".join(
        f"host {{ ranks: {np.flatnonzero(host_of == host).tolist()} "
        f"costs {{ network_gbps: {gbps[host]} }} }}"
        for host in np.unique(host_of)
    )


def busiest_link_ms(traffic, host_of, gbps):
    carried = Counter()
    for (sender, receiver), size in traffic.bytes.items():
        if host_of[sender] != host_of[receiver]:
            carried[host_of[sender], "out"] += size
            carried[host_of[receiver], "in"] += size
    return max((size / gbps[host] / 1e6 for (host, _), size in carried.items()), default=0)


@pytest.mark.parametrize("seed", range(24))
def test_no_prediction_beats_a_link(predict, seed):
    rng, traffic = np.random.default_rng(seed), Traffic()
    n = int(rng.integers(4, 25))
    host_of = rng.permutation(np.arange(n) % rng.integers(2, 5))
    gbps = rng.choice([0.001, 0.003, 0.01], 4).tolist()
    for ranks in np.array_split(rng.permutation(n), rng.integers(1, n // 4 + 2)):
        ends = (rng.permutation(ranks)[: rng.integers(1, len(ranks) + 1)] for _ in range(2))
        here, there = (traffic.layout(end, rng.integers(2)) for end in ends)
        traffic.add_round_trips(here, there, rng.integers(2, 9))
    bound = busiest_link_ms(traffic, host_of, gbps)
    predicted = predict(traffic.text(), hosts_text(host_of, gbps), n=n)
    everything = sum(traffic.bytes.values()) / min(gbps) / 1e6
    assert bound <= predicted < everything


@pytest.mark.parametrize("ranks_per_host", [4, 64])
def test_the_ranks_of_a_host_share_its_link(predict, ranks_per_host):
    """Rank 0 has a fast link, so the exchanges between the other two hosts take nearly all."""
    host_of, gbps = np.repeat([0, 1, 2], [1, ranks_per_host, ranks_per_host]), [10, 0.001, 0.001]
    traffic = Traffic()
    here, there = (traffic.layout(np.flatnonzero(host_of == 1 + axis), axis) for axis in (0, 1))
    traffic.add_round_trips(here, there, 3)
    one_way = 4 * ROWS * COLUMNS / 1e3
    predicted = predict(traffic.text(), hosts_text(host_of, gbps))
    assert predicted == pytest.approx((2 + 2 * 3) * one_way, rel=0.05)


def test_the_ranks_of_a_host_share_its_memory(predict):
    """Four pairs swap a matrix at once. Copying is free, so the memory of all eight decides."""
    traffic = Traffic()
    for pair in range(4):
        traffic.add_round_trips(*(traffic.layout([2 * pair + i], 0) for i in (0, 1)), 20)
    moved = sum(size for (a, b), size in traffic.bytes.items() if a != b)
    costs = "costs { host_gbps: 1e6 memory_gbps: 0.01 cache_gbps: 1e6 }"
    assert predict(traffic.text(), costs) >= moved / (8 * 0.01) / 1e6


PRODUCT = """
mesh @m [x=2{shares}] devices [0, 1]
func @main(%x: f32[1200,1000]) {{
  %w = Constant() {{value = f32[1000,1000] [0.5]}}
  %y = MatMul(%x, %w) : <x, _>
  return %y
}}"""


@pytest.mark.parametrize(
    "hosts",
    [
        "host { ranks: [0] threads: 1 } host { ranks: [1] threads: 1 costs { gflops: 0.5 } }",
        "host { ranks: [0, 1] threads: 1 numa { ranks: 0 } numa { ranks: 1 costs { gflops: 0.5 }}}",
        "host { ranks: [0] threads: 2 costs { gflops: 0.5 } } "
        "host { ranks: [1] threads: 1 costs { gflops: 0.5 } }",
    ],
    ids=["host", "domain", "threads"],
)
def test_an_op_takes_as_long_as_its_slowest_device(predict, hosts):
    """Rank 0 does 1 GFLOP/s and rank 1 half as much, so a row takes them 2 and 4 ms."""
    for shares, rows in [([1, 1], 600), ([2, 1], 400), ([5, 1], 200), ([1, 2], 800)]:
        program = PRODUCT.format(shares=f" shares {shares}")
        predicted = predict(program, "costs { gflops: 1 }" + hosts, threads=None)
        assert predicted == pytest.approx(max(2 * (1200 - rows), 4 * rows), rel=0.02)


def test_a_domain_has_no_link_of_its_own(tmp_path):
    (tmp_path / "mesh").write_text("host { ranks: 0 numa { ranks: 0 costs { network_gbps: 1 } } }")
    message = refusal(PRODUCT.format(shares=""), command="explain", mesh=tmp_path / "mesh")
    assert "share its link" in message


def test_each_kind_of_product_has_its_own_speed(predict):
    operations = 2 * 256 * 512 * 512
    floats, bytes_ = Graph(), Graph()
    x, w = np.ones((256, 512), np.float32), np.ones((512, 512), np.float32)
    floats.output(floats.MatMul(floats.input(x), w))
    bytes_.output(bytes_.MatMulInteger(bytes_.input(x.astype(np.uint8)), w.astype(np.int8)))
    kinds = {"gflops": floats, "int8_gflops": bytes_, "quantised_gflops": floats}
    for kind, g in kinds.items():
        costs = " ".join(f"{field}: {0.1 if field == kind else 100}" for field in kinds)
        quantize = "q4_0" if kind == "quantised_gflops" else None
        predicted = predict(g.model(), f"costs {{ {costs} }}", g.feeds, quantize=quantize)
        assert predicted == pytest.approx(operations / 0.1e6, rel=0.01)


@pytest.mark.parametrize(
    ("hosts", "first"), [("host { ranks: 0 } host { ranks: 1 }", "start_send"), ("", "start_recv")]
)
def test_hosts_that_swap_tiles_send_before_they_receive(tmp_path, hosts, first):
    """The model takes the two ways of a link to run at once, which over TCP needs that order."""
    program = """
    mesh @m [x=2] devices [0, 1]
    func @main(%x: f32[8,8]) {
      %rows = Abs(%x) : <x, _>
      send(%rows) {key = "swap"}
      %columns = recv() {key = "swap"} : f32[8,8] <_, x>
      %y = Neg(%columns)
      return %y
    }"""
    (tmp_path / "mesh").write_text(hosts + " costs {}")
    text = on_model("opt", program, None, "--pass=split-transfers", mesh=tmp_path / "mesh").stdout
    assert first in next(line for line in text.splitlines() if 'key = "swap"' in line)
