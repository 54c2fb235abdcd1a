"""Runs meshc on several pretend hosts (tests/hosts.sh), and counts the bytes between them."""

import functools
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import MESHC, ROOT, finish, flags, load_outputs, save_feeds, save_model, start

SCRIPT = ROOT / "tests" / "hosts.sh"


@functools.cache
def obstacle():
    """Why hosts cannot be made here, or None."""
    result = finish(start([SCRIPT, 1, "true"]))
    return (result.stderr.strip() or "tests/hosts.sh failed") if result.returncode else None


def require_hosts():
    if obstacle():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"tests on several hosts need root, iproute2 and network namespaces: {obstacle()}")


@dataclass
class HostsRun:
    outputs: dict
    received: list  # Bytes by host, TCP's and MPI's own included.
    sent: list


def run_on_hosts(hosts, model, feeds=None, slots=1, launcher=(), env=None, **options):
    """Like harness.run, with `slots` ranks on each host, in order. `launcher` precedes meshc."""
    require_hosts()
    with tempfile.TemporaryDirectory(prefix="meshc-test-") as name:
        folder = Path(name)
        command = [MESHC, "run", save_model(model, folder), *save_feeds(feeds, folder)]
        command += flags({"output_dir": folder / "out", **options})
        env = {"SLOTS": str(slots), "TRAFFIC": str(folder / "traffic"), **(env or {})}
        result = finish(start([SCRIPT, hosts, *launcher, *command], env))
        assert result.returncode == 0, result.stderr
        counts = [int(word) for word in (folder / "traffic").read_text().split()]
        return HostsRun(load_outputs(folder / "out"), counts[0::2], counts[1::2])
