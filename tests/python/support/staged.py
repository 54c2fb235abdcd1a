"""The Python module, as the build stages it in BUILD/python."""

import importlib
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness import DEADLINE, MESHC, finish, start

STAGED = MESHC.parent / "python"

# A library with AddressSanitizer needs its runtime to be loaded before Python is. So a file of
# tests then runs again in such a process, whose children must not inherit that.
PRELOADED = "libclang_rt.asan" in os.environ.pop("LD_PRELOAD", "")
SANITIZED = b"__asan_report" in (MESHC.parent / "libmeshc.so.0").read_bytes()
NEEDS_OWN_PROCESS = SANITIZED and not PRELOADED


def python(*words):
    """The command that starts Python with the module."""
    settings = [f"PYTHONPATH={STAGED}"]
    if SANITIZED:
        name = f"-print-file-name=libclang_rt.asan-{platform.machine()}.so"
        runtime = subprocess.check_output(["clang", name], text=True).strip()
        settings += [f"LD_PRELOAD={runtime}", "LSAN_OPTIONS=detect_leaks=0"]
    return ["env", *settings, sys.executable, *words]


def run_in_own_process(tests):
    command = python("-m", "pytest", "-q", "-p", "no:cacheprovider", tests)
    result = finish(start(command), 5 * DEADLINE)
    assert result.returncode == 0, result.stdout + result.stderr


def import_staged():
    if NEEDS_OWN_PROCESS:
        pytest.skip("runs in a process of its own")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(STAGED)
        return importlib.import_module("meshc")


def processes_on(path):
    """The live processes of the pools that have this model, by pid."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            words = (entry / "cmdline").read_bytes().split(b"\0")
        except OSError:
            continue
        if os.fsencode(path) in words and b"worker" in words:
            found[int(entry.name)] = entry
    return found


def is_rank(process):
    return re.search(rb"(OMPI_COMM_WORLD|PMI)_RANK=", (process / "environ").read_bytes())
