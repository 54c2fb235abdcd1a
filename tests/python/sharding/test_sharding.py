"""A model gives ONNX Runtime's answer under every split, and is split as the docs say."""

import json
import re
from collections import Counter

import numpy as np
import pytest

from harness import SYNC_SENDS, Graph, assert_matches_reference, on_model, refusal, run
from models import RandomGraph, ints, mesh_text, mlp, normal, transformer


def explain(model, feeds=None, **options):
    return json.loads(on_model("explain", model, feeds, json=True, **options).stdout)


def kinds(report):
    return Counter(transfer["kind"] for transfer in report["transfers"])


@pytest.fixture
def mesh_file(tmp_path):
    def write(text):
        path = tmp_path / "mesh.textproto"
        path.write_text(text)
        return path

    return write


@pytest.mark.parametrize(
    ("n", "split"),
    [
        *((n, "tensor") for n in (2, 3, 7)),
        *((n, "data") for n in (2, 7)),
        (5, "pipeline"),
        (3, "spatial"),
        (3, "auto"),
        (6, "tensor=3,data=2"),
        (6, "pipeline=2,tensor"),
        (8, "pipeline=2,tensor=2,data=2"),
    ],
)
def test_transformer_under_each_split(rng, n, split):
    g = transformer(rng)
    assert_matches_reference(g.model(), g.feeds, n=n, split=split, atol=1e-4, env=SYNC_SENDS)


def test_tensor_split_sums_twice_a_layer_even_if_heads_do_not_divide(rng):
    g = transformer(rng, heads=5, layers=3)
    report = explain(g.model(), g.feeds, n=3, split="tensor")
    # One more sum is the embedding's. The tied output projection gives columns of the logits.
    assert kinds(report) == {"input": 2, "reduce": 2 * 3 + 1, "output": 1}
    whole = explain(g.model(), g.feeds)["ranks"][0]["weight_bytes"]
    assert max(rank["weight_bytes"] for rank in report["ranks"]) < 0.42 * whole


def test_data_split_sends_only_inputs_and_outputs(rng):
    g = transformer(rng, rows=6)
    report = explain(g.model(), g.feeds, n=3, split="data")
    assert {t["key"]: t["bytes"] for t in report["transfers"]} == {
        "input:ids": 4 * 7 * 8,
        "input:mask": 4 * 7 * 4,
        "output:logits": 4 * 7 * 301 * 4,
    }


def test_product_needs_no_more_than_its_factors(rng):
    g = transformer(rng, rows=4, layers=2)
    report = explain(g.model(), g.feeds, n=6, split="tensor=3,data=2")
    assert kinds(report) == {"input": 2, "reduce": 5, "output": 1}


def test_convolutions_split_by_channel(rng):
    g = Graph()
    x = g.Relu(g.Conv(g.input(normal(rng, 2, 3, 9, 9)), normal(rng, 10, 3, 3, 3), normal(rng, 10)))
    x = g.Conv(x, normal(rng, 10, 1, 3, 3), group=10)
    g.output(g.Conv(x, normal(rng, 4, 10, 1, 1), normal(rng, 4)))
    assert_matches_reference(g.model(), g.feeds, n=3, split="tensor", atol=1e-4)
    assert kinds(explain(g.model(), g.feeds, n=3, split="tensor")) == {"input": 1, "reduce": 1}


def test_data_split_is_right_where_rows_mix(rng):
    g = Graph()
    x = g.Relu(g.input(normal(rng, 5, 4)))
    g.output(g.Sub(x, g.ReduceMean(x, ints(0))), g.Softmax(x, axis=0), g.MatMul(x, g.Transpose(x)))
    assert_matches_reference(g.model(), g.feeds, n=3, split="data")


MESHES = [
    (mesh_text("m", range(3), x=3), ["x"]),
    (mesh_text("m", range(6), x=2, y=3), ["x", "y"]),
    (mesh_text("m", range(7), x=7), ["x"]),
    (mesh_text("a", [0, 1], x=2) + mesh_text("b", [4, 3, 2], x=3), ["x"]),
    (mesh_text("a", [0, 1, 2, 3], x=2, y=2) + mesh_text("b", [3, 2], z=2), ["x", "y"]),
    (mesh_text("m", range(6), x=[1, 2], y=[1, 25, 9]), ["x", "y"]),
    (mesh_text("a", [0, 1], x=[1, 12]) + mesh_text("b", [3, 2, 1], x=[3, 1, 2]), ["x"]),
]


def seeds(light, full):
    return [*range(light), *(pytest.param(s, marks=pytest.mark.full) for s in range(light, full))]


@pytest.mark.parametrize("seed", seeds(7, 21))
def test_random_graph_with_random_shard_rules(seed, mesh_file):
    random = RandomGraph(seed)
    meshes, dims = MESHES[seed % len(MESHES)]
    mesh = mesh_file(meshes + random.shard_rules(dims))
    assert_matches_reference(
        random.graph.model(), random.graph.feeds, mesh=mesh, atol=1e-4, env=SYNC_SENDS
    )


@pytest.mark.parametrize("seed", seeds(5, 15))
def test_random_graph_under_each_split(seed):
    g = RandomGraph(1000 + seed).graph
    splits = ["tensor", "data", "pipeline", "auto", "spatial"]
    assert_matches_reference(
        g.model(), g.feeds, n=1 + (seed + 2) % 7, split=splits[seed % 5], atol=1e-4
    )


def on_mesh(n, arguments, body):
    devices = ", ".join(map(str, range(n)))
    lines = [f"mesh @m [x={n}] devices [{devices}]", f"func @main({arguments}) {{"]
    return "\n".join([*lines, "%y = cluster @m {", *body, "yield %r", "}", "return %y", "}"])


@pytest.mark.parametrize(("shape", "mean"), [((3, 4), 5.5), ((1, 4), 1.5)])
def test_mean_of_unequal_tiles(shape, mean):
    typed = f"f32[{shape[0]},{shape[1]}]"
    body = [f"%t = Identity(%x) : {typed} <x, _>", "%r = ReduceMean(%t) {keepdims = 0}"]
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    assert run(on_mesh(2, f"%x: {typed}", body), {"x": x})["y"] == mean


def test_no_padding_leaks():
    body = ["%t = Identity(%x) : i32[5] <x>", "%r = Identity(%t) : i32[5] <_>"]
    x = np.arange(1, 6, dtype=np.int32)
    assert run(on_mesh(4, "%x: i32[5]", body), {"x": x})["y"].tolist() == [1, 2, 3, 4, 5]


def test_bias_is_added_once():
    body = [
        "%w = Constant() {value = f32[2,1] [3.0, 4.0]} : f32[2,1] <x, _>",
        "%b = Constant() {value = f32[1] [100.0]}",
        "%r = Gemm(%x, %w, %b)",
    ]
    program = on_mesh(2, "%x: f32[1,2]", body)
    assert run(program, {"x": np.float32([[1, 2]])})["y"].tolist() == [[111]]
    assert kinds(explain(program))["reduce"] == 1


def test_uneven_weight_is_not_replicated(rng, mesh_file):
    g = Graph()
    g.output(g.MatMul(g.input(normal(rng, 2, 17)), g.weight(normal(rng, 17, 16), "w")))
    mesh = mesh_file(
        mesh_text("m", range(8), x=8) + 'shard { tensor: "w" sharding_specs: ["x", "unsharded"] }'
    )
    rows = [rank["weight_bytes"] / (16 * 4) for rank in explain(g.model(), mesh=mesh)["ranks"]]
    assert rows == [3, 2, 2, 2, 2, 2, 2, 2]
    assert_matches_reference(g.model(), g.feeds, mesh=mesh)


@pytest.mark.unsanitized
def test_sums_are_added_in_the_order_of_the_devices():
    """In float32, (1e8 + 1) + (-1e8 + 1) is 0, whichever message arrives first."""
    body = ["%t = Identity(%x) : f32[4] <x>", "%r = ReduceSum(%t) {keepdims = 0}"]
    feeds = {"x": np.float32([1e8, 1, -1e8, 1])}
    assert {run(on_mesh(2, "%x: f32[4]", body), feeds)["y"].tobytes() for _ in range(20)} == {
        bytes(4)
    }


def test_place_rules_and_assignment(rng, mesh_file):
    g = mlp(rng)
    meshes = mesh_text("front", [0, 1], x=2) + mesh_text("back", [2, 3, 4], y=3)
    rules = """device_assignment: [4, 3, 2, 1, 0]
        place { nodes: "layer[0-1].*" mesh: "front" }
        shard { tensor: "layer0.up.weight" sharding_specs: ["unsharded", "x"] }"""
    mesh = mesh_file(meshes + rules)
    assert_matches_reference(g.model(), g.feeds, mesh=mesh, atol=1e-4)
    report = explain(g.model(), g.feeds, mesh=mesh)
    assert [(m["name"], m["ranks"]) for m in report["meshes"]] == [
        ("front", [4, 3]),
        ("back", [2, 1, 0]),
    ]
    assert all(m["ops"] >= 4 for m in report["meshes"])


def test_one_shard_rule_serves_every_mesh_with_its_dimension(rng, mesh_file):
    g = mlp(rng)
    meshes = mesh_text("first", [0, 1], x=2) + mesh_text("second", [2, 3], x=2)
    mesh = mesh_file(meshes + 'shard { tensor: "*.up.weight" sharding_specs: ["unsharded", "x"] }')
    report = explain(g.model(), g.feeds, mesh=mesh, microbatches=1)
    assert kinds(report)["reduce"] == 4
    assert len({rank["weight_bytes"] for rank in report["ranks"]}) == 1
    assert_matches_reference(g.model(), g.feeds, mesh=mesh, atol=1e-4)


def test_pipeline_is_balanced_and_sends_no_weights(rng):
    g = mlp(rng, rows=64, width=64, hidden=256, layers=6)
    report = explain(g.model(), g.feeds, n=3, split="pipeline", microbatches=1)
    assert len({rank["weight_bytes"] for rank in report["ranks"]}) == 1
    assert [t["bytes"] for t in report["transfers"]] == [64 * 64 * 4] * 3


def test_auto_follows_the_work(rng):
    model = mlp(rng, width=512, hidden=2048, layers=2).model()
    assert explain(model, n=2, dim="batch=1")["split"] == "tensor=2"
    report = explain(model, n=2, dim="batch=4096")
    assert report["split"] == "data=2"
    times = {a["split"]: a["predicted_ms"] for a in report["alternatives"]}
    assert set(times) == {"data=2", "tensor=2", "pipeline=2"}
    assert report["predicted_ms"] == min(times.values())
    assert report["advice"] is None


def test_a_near_tie_goes_to_the_split_with_less_memory(tmp_path, mesh_file):
    """Only tensor halves the 40 MiB of weights, but it has a sum to wait for."""
    with open(tmp_path / "w.bin", "wb") as weights:
        weights.truncate(40 << 20)
    program = tmp_path / "wide.meshir"
    program.write_text(f"""func @main(%x: f32[batch,length,1024]) {{
      %up = Constant() {{value = f32[1024,5120] file "w.bin" offset 0}}
      %down = Constant() {{value = f32[5120,1024] file "w.bin" offset {20 << 20}}}
      %h = MatMul(%x, %up)
      %r = Relu(%h)
      %y = MatMul(%r, %down)
      return %y
    }}""")
    for gbps, batch, length, fastest, is_near, chosen in [
        (1, 1, 512, "spatial=2", True, "tensor=2"),
        (0.2, 1, 512, "spatial=2", False, "spatial=2"),
        (1, 1, 2048, "spatial=2", True, "spatial=2"),  # Activations leave little to save.
        (1, 2, 256, "data=2", True, "data=2"),
    ]:
        mesh = mesh_file(f"costs {{ host_gbps: {gbps} }}")
        report = explain(program, n=2, threads=1, mesh=mesh, dim=[f"{batch=}", f"{length=}"])
        times = {a["split"]: a["predicted_ms"] for a in report["alternatives"]}
        assert min(times, key=times.get) == fastest
        assert (times["tensor=2"] < 1.05 * times[fastest]) == is_near
        assert report["split"] == chosen


def test_explain_says_when_more_ranks_will_not_help(rng):
    g = mlp(rng, rows=1)
    assert "will not help" in on_model("explain", g.model(), g.feeds, n=4).stdout


def test_chatty_dimension_stays_inside_a_host(rng, mesh_file):
    """Each of six layers has a sum, which crosses the network unless its mesh lies in one host."""
    model = mlp(rng, width=512, hidden=2048, layers=6).model()
    mesh = mesh_file("host { ranks: [0, 2] } host { ranks: [1, 3] } costs { network_gbps: 0.01 }")
    report = explain(model, n=4, dim="batch=64", mesh=mesh, split="pipeline=2,tensor=2")
    assert [m["ranks"] for m in report["meshes"]] == [[0, 2], [1, 3]]
    times = {a["split"]: a["predicted_ms"] for a in report["alternatives"]}
    assert times["tensor=4"] > 2 * times["pipeline=2,tensor=2"]


def test_memory_limit_is_kept_or_the_smallest_count_is_named(rng):
    g = mlp(rng, rows=512, width=256, hidden=1024, layers=6)
    model, limit = g.model(), 6 << 20
    message = refusal(model, g.feeds, n=2, memory_limit="6M")
    fewest = int(re.search(r"smallest rank count that fits is (\d+)", message)[1])
    for n in range(1, fewest):
        assert "memory limit" in refusal(model, g.feeds, command="explain", n=n, memory_limit="6M")
    report = explain(model, g.feeds, n=fewest, memory_limit="6M")
    assert max(rank["peak_bytes"] for rank in report["ranks"]) <= limit
    assert report["split"] != f"data={fewest}"
    assert_matches_reference(model, g.feeds, n=fewest, memory_limit="6M", atol=1e-4)
    assert "no rank count" in refusal(model, g.feeds, memory_limit="100K")


def test_lowered_program_does_not_grow_with_the_devices(rng):
    g = mlp(rng, rows=2048)
    lines = [
        on_model(
            "opt", g.model(), None, "--pass=all", n=n, split="data", dim="batch=2048"
        ).stdout.count("\n")
        for n in (4, 1024)
    ]
    assert lines[0] == lines[1]


def test_names_lists_what_globs_match(rng):
    listed = on_model("explain", mlp(rng).model(), names=True).stdout
    assert re.search(r"^node +layer2\.up\.matmul$", listed, re.MULTILINE)
    assert re.search(r"^weight +layer2\.up\.weight$", listed, re.MULTILINE)


def test_a_value_crosses_to_a_mesh_once_for_two_layouts():
    program = """mesh @a [] devices [0]
    mesh @b [y=2] devices [1, 2]
    func @main(%x: f32[10,10]) {
      %h = cluster @a {
        %t = Neg(%x)
        yield %t
      }
      %p, %q = cluster @b {
        %rows = Abs(%h) : <y, _>
        %whole = Softmax(%h) {axis = 0} : <_, _>
        yield %rows, %whole
      }
      return %p, %q
    }"""
    inner = [t["bytes"] for t in explain(program)["transfers"] if t["kind"] != "output"]
    assert sum(inner) == 2 * 400
