"""The rules that keep the tree in shape, and what the build links."""

import re
import subprocess

import pytest

from harness import MESHC, ROOT

LAYERS = ["proto", "base", "mesh", "ir", "kernels", "ops", "formats", "lowering", "bind"]
LAYERS += ["launcher", "driver", "api", "service", "cli"]

# Earlier layers that a layer must not know either.
HIDDEN = {"kernels": {"ir"}, "launcher": {"lowering"}, "service": {"api"}, "cli": {"api"}}


def sources(layer):
    return sorted(path for path in (ROOT / layer).rglob("*") if path.suffix in {".c", ".h", ".inc"})


def included(path):
    """Every header that a file reaches through the project's own."""
    seen, waiting = set(), [path]
    while waiting:
        text = waiting.pop().read_text()
        for name in set(re.findall(r'^\s*#\s*include [<"](.+?)[">]', text, re.M)) - seen:
            seen.add(name)
            if (ROOT / name).is_file():
                waiting.append(ROOT / name)
    return seen


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_a_layer_includes_only_those_before_it(layer):
    forbidden = set(LAYERS[LAYERS.index(layer) + 1 :]) | HIDDEN.get(layer, set()) | {"..", "tests"}
    assert sources(layer)
    for path in sources(layer):
        headers = included(path)
        assert not [name for name in headers if name.split("/")[0] in forbidden], path
        assert layer == "launcher" or not headers & {"mpi.h", "omp.h"}, path


def test_passes_know_the_costs_but_not_the_search_that_runs_them():
    for path in sources("lowering"):
        reaches_search = any(name.startswith("lowering/search/") for name in included(path))
        assert path.parent.name == "search" or not reaches_search, path


def test_only_the_command_line_prints_or_exits():
    call = re.compile(r"\b(printf|puts|putchar|perror|exit|abort|assert)\(|\bstd(out|err)\b")
    for layer in LAYERS[1:-1]:
        for path in sources(layer):
            code = re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.S)
            assert not call.search(code), path


def test_openmp_is_llvms_whichever_compiler_built_this():
    libraries = subprocess.run(["ldd", MESHC], capture_output=True, text=True, check=True).stdout
    assert "libomp.so" in libraries
    assert "libgomp" not in libraries
