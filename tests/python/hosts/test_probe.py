"""`meshc probe`. No test can say how fast a machine is, only what a limited link cannot exceed."""

import json
import re
import subprocess

import pytest

from harness import ROOT, error_of, meshc, on_model
from hosts import Hosts

OF_A_RANK = {"gflops", "int8_gflops", "quantised_gflops", "memory_gbps", "cache_gbps"}
WITHIN_A_HOST = {"host_latency_us", "host_gbps"}
QUICK = {"threads": 1, "iterations": 1}
NEG = "func @main(%x: f32[1000,250]) { %y = Neg(%x)\n return %y }"


def read_by_protoc(text):
    """The file's costs, and each host's ranks and costs."""

    def protoc(way, data):
        words = ["protoc", f"-I{ROOT / 'proto'}", f"--{way}=meshc.MeshConfig", "mesh.proto"]
        return subprocess.run(words, input=data, capture_output=True, check=True).stdout

    def costs(part):
        found = re.findall(r"(\w*(?:gflops|gbps|us)): (\S+)", part)
        return {name: float(number) for name, number in found}

    first, *hosts = protoc("decode", protoc("encode", text.encode())).decode().split("host {")
    ranks = [[int(rank) for rank in re.findall(r"^  ranks: (\d+)", h, re.M)] for h in hosts]
    return costs(first), ranks, [costs(first) | costs(host) for host in hosts]


def test_a_lone_rank_prints_its_speeds():
    text = meshc("probe", **QUICK).stdout
    assert ' memory: "' in text and "memory_limit" not in text
    costs, ranks, _ = read_by_protoc(text)
    assert set(costs) == OF_A_RANK
    assert ranks == [[0]]


def test_hosts_and_their_links(tmp_path):
    file = tmp_path / "cluster.textproto"
    with Hosts(3, slots=2, rate="10mbit 200mbit") as hosts:
        assert hosts.meshc("probe", n=5, o=file, **QUICK).stdout == ""
    costs, ranks, own = read_by_protoc(file.read_text())
    assert set(costs) == OF_A_RANK | WITHIN_A_HOST | {"network_latency_us", "network_gbps"}
    assert ranks == [[0, 1], [2, 3], [4]]
    # A busy machine can make a link seem as slow as it likes, but never faster than its wire. The
    # margin is for the link's burst, and for figures that are made equal.
    for host, mbit in zip(own, [10, 200, 200], strict=True):
        assert 0 < host["network_gbps"] < 2 * mbit / 8000

    result = on_model("explain", NEG, n=5, mesh=file, split="pipeline", json=True)
    assert result.stderr == ""
    assert len(json.loads(result.stdout)["ranks"]) == 5


@pytest.mark.parametrize("job", [{}, {"n": 2}], ids=["alone", "two"])
def test_a_file_that_cannot_be_written_is_refused(tmp_path, job):
    file = tmp_path / "absent" / "cluster.textproto"
    assert str(file) in error_of(meshc("probe", o=file, status=1, **job))
    assert list(tmp_path.iterdir()) == []


def test_wrong_usage():
    assert "at most 100" in error_of(meshc("probe", iterations=101, status=2))
    assert "unexpected argument" in error_of(meshc("probe", "model.onnx", status=2))
    assert "the job has 2" in error_of(meshc("probe", n=3, mpirun=2, status=1))
