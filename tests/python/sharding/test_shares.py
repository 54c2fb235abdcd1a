"""Unequal ranks get unequal shares, by their speed and within their memory."""

import json
import re

import numpy as np
import pytest

from harness import (
    ROOT,
    SYNC_SENDS,
    Graph,
    assert_close,
    assert_matches_reference,
    meshc,
    on_model,
    reference,
    refusal,
    run,
    save_feeds,
    save_model,
)
from language_models import random_model
from meshes import Mesh, bytes_by_key, program
from models import hosts_text, mesh_text, mlp, normal, transformer

MIB = 2**20


@pytest.fixture
def config(tmp_path):
    def write(text):
        path = tmp_path / "hosts.textproto"
        path.write_text(text)
        return path

    return write


@pytest.fixture
def hosts(config):
    """The options for one rank on each host; see hosts_text."""
    return lambda *listed: {"n": len(listed), "threads": 1, "mesh": config(hosts_text(*listed))}


def explain(g, **options):
    return json.loads(on_model("explain", g.model(), g.feeds, json=True, **options).stdout)


def shares_of(report, mesh=0):
    return {dim["name"]: dim["shares"] for dim in report["meshes"][mesh]["dimensions"]}


def work_of(report):
    return [rank["work"] for rank in report["shares"]]


def heavy_mlp(rng, rows=48, layers=2):
    return mlp(rng, rows=rows, width=256, hidden=1536, layers=layers)


# ---- Stated shares


@pytest.mark.parametrize(
    ("shares", "units", "counts"),
    [
        ((2, 1), 12, [8, 4]),
        ((2, 1), 4, [3, 1]),
        ((1, 2), 1, [0, 1]),
        ((10, 3), 3, [3, 0]),  # The nearest to 2.3 and 0.7 would end at 1/3, not at 3/10.
        ((5, 1, 5), 7, [4, 0, 3]),
        ((9, 1), 2, [1, 1]),
        ((4, 4, 4), 5, [2, 2, 1]),
    ],
)
def test_units_go_to_whoever_finishes_them_first(shares, units, counts):
    meshes = [Mesh("m", (len(shares),), range(len(shares)), (shares,))]
    meshes += [Mesh(f"at{i}", (), (i,)) for i in range(len(shares))]
    body = [f"%t = cluster @m {{ %u = Identity(%x) : i8[{units}] <x>\n yield %u }}"]
    for i in range(len(shares)):
        body.append(f'cluster @m {{ send(%t) {{key = "to{i}"}} }}')
        body.append(f'%y{i} = cluster @at{i} {{ %r = recv() {{key = "to{i}"}} : i8[{units}]')
        body.append("yield %r }")
    outputs = [f"y{i}" for i in range(len(shares))]
    fetched = bytes_by_key(program(meshes, {"x": np.zeros(units, np.int8)}, body, outputs))
    assert [units - fetched.get(f"to{i}", 0) for i in range(len(shares))] == counts


def test_shares_are_printed_in_their_lowest_terms():
    text = "mesh @m [x=2 shares [6, 3], y=2 shares [7, 7]] devices [0, 1, 2, 3]\n"
    printed = on_model("opt", text + "func @main(%x: f32[4]) { return %x }").stdout
    assert "mesh @m [x=2 shares [2, 1], y=2] devices" in printed


@pytest.mark.parametrize("shares", [[2], [1, 2, 3], [0, 1], [1, 1001], [-1, 1]], ids=str)
def test_wrong_shares_are_refused(rng, config, shares):
    text = f"mesh @m [x=2 shares {shares}] devices [0, 1]\nfunc @main(%x: f32[4]) {{ return %x }}"
    assert "share" in (message := refusal(text, command="opt")) and ":1:" in message
    mesh = config(mesh_text("m", [0, 1], x=shares).replace(f"size: {len(shares)}", "size: 2"))
    message = refusal(mlp(rng).model(), command="explain", mesh=mesh)
    assert '"x" needs 2 shares from 1 to 1000' in message


def test_a_manual_region_has_equal_tiles_whatever_the_shares(rng):
    text = (ROOT / "examples" / "collectives" / "permute.meshir").read_text()
    x = normal(rng, 32, 128)
    outputs = run(text.replace("[x=4]", "[x=4 shares [1, 9, 2, 2]]"), {"x": x})
    np.testing.assert_array_equal(*outputs.values(), np.roll(x, 8, 0))


# ---- By speed


@pytest.mark.parametrize(
    ("speeds", "split"),
    [
        ((1, 2), "tensor"),
        ((1, 30, 9), "tensor"),
        ((1, 30, 9), "data"),
        ((1, 30, 9), "spatial"),
        ((3, 1, 2), "pipeline"),
        ((1, 2, 3, 6), "data=2,tensor=2"),
        ((1, 5, 2, 1), "pipeline=2,data=2"),
    ],
    ids=str,
)
def test_each_split_keeps_the_answer(rng, hosts, speeds, split):
    g, options = transformer(rng), hosts(*speeds)
    work = work_of(explain(g, split=split, **options))
    assert max(work) > 1.25 * min(work)
    assert_matches_reference(g.model(), g.feeds, split=split, atol=1e-4, env=SYNC_SENDS, **options)


@pytest.mark.parametrize("split", ["tensor", "data", "pipeline"])
def test_work_follows_speed(rng, hosts, split):
    report = explain(heavy_mlp(rng, layers=6), split=split, **hosts(1, 3, 2))
    speeds = [1 / 6, 3 / 6, 2 / 6]
    assert [rank["speed"] for rank in report["shares"]] == pytest.approx(speeds, abs=0.01)
    assert work_of(report) == pytest.approx(speeds, abs=0.02)


def test_rows_of_an_image_follow_speed(rng, hosts):
    g = Graph()
    g.output(g.Conv(g.input(normal(rng, 1, 16, 90, 64)), normal(rng, 16, 16, 3, 3), pads=[1] * 4))
    report = explain(g, split="spatial", **hosts(2, 1))
    assert work_of(report) == pytest.approx([60 / 90, 30 / 90], abs=0.001)


def test_heads_and_their_columns_line_up(rng, hosts):
    """At 13:8, 12 heads are cut after 8 of them, but 768 single columns would be after 476."""
    g = transformer(rng, rows=1, heads=12, size=64, layers=1)
    report = explain(g, split="tensor", **hosts(13, 8))
    assert {transfer["kind"] for transfer in report["transfers"]} == {"input", "reduce", "output"}


def test_a_product_of_splits_groups_like_hosts(rng, hosts):
    report = explain(heavy_mlp(rng), split="data=2,tensor=2", **hosts(2, 1, 1, 2))
    assert report["meshes"][0]["ranks"] == [0, 3, 1, 2]
    assert shares_of(report) == {"data": [2, 1], "tensor": None}
    report = explain(heavy_mlp(rng), split="data=2,tensor=2", **hosts(6, 3, 2, 1))
    assert work_of(report) == pytest.approx([6 / 12, 3 / 12, 2 / 12, 1 / 12], abs=0.01)


def test_threads_count_as_speed(rng, config):
    mesh = config("host { ranks: [0] threads: 1 } host { ranks: [1] threads: 3 }")
    report = explain(heavy_mlp(rng, rows=2048), n=2, split="data", mesh=mesh)
    assert shares_of(report) == {"data": [1, 3]}


@pytest.mark.parametrize(("rows", "more"), [(1, 1), (2048, 0)])
def test_the_model_decides_between_arithmetic_and_memory(rng, config, rows, more):
    mesh = config(
        "host { ranks: [0] costs { gflops: 90 memory_gbps: 10 } }"
        "host { ranks: [1] costs { gflops: 45 memory_gbps: 20 } }"
    )
    work = work_of(explain(heavy_mlp(rng, rows), n=2, threads=1, split="tensor", mesh=mesh))
    assert work[more] > 0.6


def test_nearly_equal_speeds_give_the_program_of_equal_ones(rng, hosts):
    g = heavy_mlp(rng)

    def lowered(*speeds):
        options = {"split": "tensor", **hosts(*speeds)}
        text = on_model("opt", g.model(), g.feeds, "--pass=partition", **options).stdout
        return [line for line in text.splitlines() if line.startswith("mesh")]

    assert lowered(1, 1.08, 1.03) == lowered(1, 1, 1) != lowered(1, 1.2, 1.03)


def test_gradients_under_shares(rng, hosts):
    g = mlp(rng, layers=2)
    expected = run(g.model(), g.feeds, grad="layer*")
    options = {"split": "data=2,tensor=2", **hosts(1, 2, 4, 8)}
    assert_close(run(g.model(), g.feeds, grad="layer*", **options), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "speeds", "split"),
    [("q4_k", (1, 30, 9), "tensor"), ("q8_0", (1, 2, 6, 3), "pipeline=2,tensor=2")],
)
def test_generation_with_blocks_and_pages(tmp_path, hosts, kind, speeds, split):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 32}
    model = random_model(num_attention_heads=8, num_key_value_heads=4, **sizes).stored_as(kind)
    prompt, path = list(range(5, 35)), model.save_gguf(tmp_path / "m.gguf")
    (tmp_path / "prompt").write_text(" ".join(map(str, prompt)))
    options = {"split": split, "activations": "f32", **hosts(*speeds)}
    printed = meshc("generate", path, prompt_ids=tmp_path / "prompt", max_tokens=8, **options)
    tokens = list(map(int, printed.stdout.split()))
    assert len(tokens) == 8 and model.shortfall(prompt, tokens) < 0.02


def test_a_plan_keeps_its_shares(rng, hosts, tmp_path):
    g, plan = mlp(rng), tmp_path / "m.plan"
    model, feeds = save_model(g.model(), tmp_path), save_feeds(g.feeds, tmp_path)
    meshc("compile", model, *feeds, o=plan, split="tensor", **hosts(1, 3))
    report = json.loads(meshc("explain", plan, json=True).stdout)
    assert shares_of(report) == shares_of(explain(g, split="tensor", **hosts(1, 3)))
    assert shares_of(report)["tensor"]
    assert_close(run(plan, g.feeds), reference(g.model(), g.feeds), atol=1e-4)


# ---- Within memory


@pytest.mark.parametrize("split", ["tensor", "pipeline"])
def test_a_model_that_fits_only_with_unequal_shares(rng, hosts, split):
    g = heavy_mlp(rng, rows=2, layers=6)  # 18 MiB
    message = refusal(g.model(), g.feeds, command="explain", split=split, **hosts(*[(1, "6M")] * 2))
    assert "above the memory limit" in message
    options = {"split": split, **hosts((1, "6M"), (1, "20M"))}
    small, large = (rank["peak_bytes"] for rank in explain(g, **options)["ranks"])
    assert 4 * MIB < small <= 6 * MIB and large <= 20 * MIB
    assert_matches_reference(g.model(), g.feeds, atol=1e-4, **options)


def test_a_fast_rank_takes_no_more_than_it_can_hold(rng, hosts):
    g = heavy_mlp(rng, rows=2, layers=6)
    report = explain(g, split="tensor", **hosts((8, "7M"), 1, 2))
    assert 6 * MIB < report["ranks"][0]["peak_bytes"] <= 7 * MIB
    assert work_of(report)[2] / work_of(report)[1] == pytest.approx(2, abs=0.3)


def test_limits_that_do_not_bind_change_nothing(rng, hosts):
    report = explain(heavy_mlp(rng), split="tensor", **hosts((1, "30M"), (1, "90M")))
    assert shares_of(report) == {"tensor": None}


@pytest.mark.parametrize("second", ["5M", "11M"])
def test_too_little_memory_in_all_is_refused(rng, hosts, second):
    g = heavy_mlp(rng, rows=2, layers=6)
    message = refusal(g.model(), g.feeds, command="explain", **hosts((1, "5M"), (2, second)))
    assert "use -n" not in message
    assert "above the memory limit" in message and "other shares did not help" in message


def test_a_refusal_names_a_count_that_fits(rng, hosts):
    g = mlp(rng, rows=2, width=256, hidden=1024, layers=3)  # 6 MiB
    options = {**hosts(1, 2, 3), "memory_limit": "1500K"}
    message = refusal(g.model(), g.feeds, command="explain", **options)
    options["n"] = int(re.search(r"smallest rank count found to fit is (\d+)", message)[1])
    on_model("compile", g.model(), g.feeds, o=options["mesh"].with_suffix(".plan"), **options)


# ---- explain


def test_explain_names_a_host_that_slows_the_job(rng, hosts, tmp_path):
    g, options = heavy_mlp(rng, rows=1), hosts(1, 0.0001, 1)
    report = explain(g, **options)
    advice = report["leave_out"]
    assert (advice["hosts"], advice["ranks"]) == ([1], [1])
    assert advice["with_all_ms"] == report["predicted_ms"] > advice["predicted_ms"]
    sentence = f"Leaving out host 1 (rank 1) would be faster: {advice['predicted_ms']:.3g} ms"
    text = on_model("explain", g.model(), g.feeds, **options).stdout
    assert sentence in text and "\nShares\n" in text
    on_model("explain", g.model(), g.feeds, html=tmp_path / "page.html", **options)
    page = (tmp_path / "page.html").read_text()
    assert sentence in page and '<section id="shares">' in page
    without = explain(g, **hosts(1, 1))
    assert (advice["split"], advice["predicted_ms"]) == (without["split"], without["predicted_ms"])


def test_explain_names_all_hosts_of_a_slow_kind(rng, config):
    slow = "costs { network_gbps: 0.0001 }"
    mesh = config("".join(f"host {{ ranks: [{r}] {slow * (r % 2)} }}" for r in range(4)))
    report = explain(heavy_mlp(rng, rows=512), n=4, threads=1, mesh=mesh)
    assert report["leave_out"]["hosts"] == [1, 3]


def test_explain_keeps_a_host_that_helps_or_whose_memory_is_needed(rng, hosts):
    assert explain(heavy_mlp(rng, rows=512), **hosts(2, 1))["leave_out"] is None
    g = heavy_mlp(rng, rows=2, layers=6)
    assert explain(g, **hosts((1, "12M"), 0.001))["leave_out"] is None


def test_explain_has_no_shares_for_equal_ranks(rng, hosts):
    assert explain(mlp(rng), **hosts(1, 1))["shares"] == []
