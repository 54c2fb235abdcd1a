"""Across hosts: the results are right, and the links carry what they must and little else."""

import numpy as np
import pytest

from harness import SYNC_SENDS, Graph, assert_close, on_model, reference, save_model
from hosts import run_on_hosts
from meshes import Mesh, Reshardings, program
from models import transformer
from random_programs import RandomProgram

MIB = 1 << 20
CHATTER = MIB // 2  # Starting a job, the program's text, and acknowledgements.


def assert_carried(counted, payloads):
    for host, (count, payload) in enumerate(zip(counted, payloads, strict=True)):
        assert payload <= count <= 1.1 * payload + CHATTER, f"host {host}: {counted}"


def table_program(meshes, source, target):
    """Makes a 16 MiB table in one layout and sums it in another, so that little else moves."""
    feeds = {"rows": np.arange(1024).reshape(-1, 1) * 2048, "columns": np.arange(2048)}
    body = f"""
        cluster @from {{
          %table = Add(%rows, %columns) : i64[1024,2048] {source}
          send(%table) {{key = "table"}}
        }}
        %sums = cluster @to {{
          %table = recv() {{key = "table"}} : i64[1024,2048] {target}
          %axis = Constant() {{value = i64[1] [0]}}
          %t = ReduceSum(%table, %axis) {{keepdims = 0}} : <x>
          yield %t
        }}"""
    expected = {"sums": (feeds["rows"] + feeds["columns"]).sum(0)}
    return program(meshes, feeds, body, expected), feeds, expected


@pytest.mark.parametrize(
    ("senders", "receivers", "source", "target", "sent", "received"),
    [
        ((1, 2), (3, 0), "<x, _>", "<_, x>", [0, 8, 8, 0], [8, 0, 0, 8]),
        ((0, 1), (0, 1), "<x, _>", "<_, x>", [4, 4], [4, 4]),
        ((1, 2), (0, 3), "<_, _>", "<_, x>", [0, 8, 8, 0], [8, 0, 0, 8]),
    ],
    ids=["tile to tile", "what is held stays", "replicas share the sending"],
)
def test_resharding_crosses_the_links_once(senders, receivers, source, target, sent, received):
    meshes = [Mesh("from", (2,), senders), Mesh("to", (2,), receivers)]
    text, feeds, expected = table_program(meshes, source, target)
    job = run_on_hosts(len(sent), text, feeds)
    assert_close(job.outputs, expected)
    assert_carried(job.sent, [size * MIB for size in sent])
    assert_carried(job.received, [size * MIB for size in received])


def test_an_assignment_decides_what_crosses():
    meshes = [Mesh("from", (2,), (0, 1)), Mesh("to", (2,), (2, 3))]
    for assignment, payloads in [([0, 1, 2, 3], [0, 16 * MIB]), ([0, 2, 1, 3], [0, 0])]:
        text, feeds, expected = table_program(
            [*meshes, f"assignment {assignment}"], *["<_, x>"] * 2
        )
        job = run_on_hosts(2, text, feeds, slots=2)
        assert_close(job.outputs, expected)
        assert_carried(job.received, payloads)


def test_random_layouts(rng):
    cases = Reshardings().add_random(rng, 6, 60, sizes=(0, 1, 3, 8, 60, 257))
    cases.check(run_on_hosts(3, cases.text(), cases.feeds, slots=2, n=6).outputs)


def test_a_random_program():
    case = RandomProgram(50, 4, length=25)
    job = run_on_hosts(4, case.text, case.feeds, n=4, env=SYNC_SENDS)
    assert_close(job.outputs, case.expected)


@pytest.mark.parametrize(
    ("split", "hosts", "slots"),
    [("pipeline", 3, 1), ("tensor", 3, 1), ("data", 2, 1), ("pipeline=2,tensor=2", 2, 2)],
)
def test_each_split(rng, split, hosts, slots):
    g = transformer(rng)
    job = run_on_hosts(hosts, g.model(), g.feeds, slots, n=hosts * slots, split=split)
    assert_close(job.outputs, reference(g.model(), g.feeds))


@pytest.mark.unsanitized
def test_a_model_sends_activations_and_no_weights(rng, tmp_path):
    g = Graph()
    h = g.input(rng.standard_normal((256, 2048), np.float32))
    for _ in range(2):
        h = g.Tanh(g.MatMul(h, rng.standard_normal((2048, 2048), np.float32) / 64))
    g.output(g.ReduceSum(h, np.int64([0])))
    model, plan = save_model(g.model(), tmp_path), tmp_path / "model.plan"
    on_model("compile", model, n=2, split="pipeline", o=plan)
    for job in [
        run_on_hosts(2, model, g.feeds, n=2, split="pipeline"),
        run_on_hosts(2, plan, g.feeds, launcher=["mpirun", "-np", 2]),
    ]:
        assert_close(job.outputs, reference(model, g.feeds), atol=1e-3)
        assert_carried(job.received, [0, 2 * MIB])
