"""What several ranks of one host need crosses the network once, by the links' own counters."""

import numpy as np
import pytest

from harness import on_model
from hosts import run_on_hosts
from meshes import Mesh, program

LENGTH = 1 << 20
BYTES = 4 * LENGTH
MESH = Mesh("m", (6,), range(6))
FEEDS = {"row": np.arange(LENGTH, dtype=np.float32) % 7, "scales": np.arange(6, dtype=np.float32)}
FEEDS["scales"] = FEEDS["scales"].reshape(6, 1)

# Every device needs the row, and then the sum of a term from each.
TEXT = program(
    [MESH],
    FEEDS,
    """
    %own = Abs(%scales) : <x, _>
    %terms = Mul(%own, %row) : <x, _>
    %sum = ReduceSum(%terms) {axes = [0]} : <_, _>
    %used = Add(%terms, %sum) : <x, _>
    %tops = ReduceMax(%used) {axes = [1]} : <x, _>""",
    ["sum", "tops"],
)


def check(job):
    terms = FEEDS["scales"] * FEEDS["row"]
    np.testing.assert_array_equal(job.outputs["sum"][0], terms.sum(axis=0))
    np.testing.assert_array_equal(
        job.outputs["tops"][:, 0], (terms + terms.sum(axis=0)).max(axis=1)
    )


@pytest.mark.parametrize("source", ["job", "plan"])
def test_a_broadcast_and_a_sum_cross_once(source, tmp_path):
    """The hosts are the running job's, or those that the plan was compiled for."""
    model = TEXT
    if source == "plan":
        config, model = tmp_path / "hosts.textproto", tmp_path / "model.plan"
        config.write_text("host { ranks: [0, 1, 2] } host { ranks: [3, 4, 5] }")
        on_model("compile", TEXT, None, "-o", model, mesh=config)
    np.savez(tmp_path / "feeds.npz", **FEEDS)  # Which only rank 0 reads.
    job = run_on_hosts(2, model, slots=3, inputs=tmp_path / "feeds.npz")
    check(job)
    # The row goes one way. Each host needs as much as the sum has from the other.
    for received, least in zip(job.received, [BYTES, 2 * BYTES], strict=True):
        assert least <= received < 1.1 * least


def test_a_plan_does_not_follow_the_hosts_of_its_job(tmp_path):
    rng = np.random.default_rng(0)
    feeds = {"terms": rng.standard_normal((6, 64), dtype=np.float32)}
    body = ["%t = Neg(%terms) : <x, _>", "%sum = ReduceSum(%t) {axes = [0]} : <_, _>"]
    plan = tmp_path / "model.plan"
    on_model("compile", program([MESH], feeds, body, ["sum"]), None, "-o", plan)
    # Another value of an option makes the job lower the plan's source again.
    job = run_on_hosts(2, plan, feeds, slots=3, memory_limit="1G")
    np.testing.assert_array_equal(job.outputs["sum"][0], np.cumsum(-feeds["terms"], axis=0)[-1])
