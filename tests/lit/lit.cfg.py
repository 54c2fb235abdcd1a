"""Tests that run `meshc` on a text and check what it prints. MESHC names the binary."""

# lit provides `config` and `lit_config`.
# ruff: noqa: F821

import os
import shlex
import shutil
from pathlib import Path

import lit.formats

here = Path(__file__).resolve().parent
binary = Path(os.environ.get("MESHC", here.parents[1] / "build" / "meshc")).resolve()
if not binary.is_file():
    lit_config.fatal(f"{binary} is not built; build it, or name another with MESHC")

# Debian keeps FileCheck, not and split-file off the PATH, in a folder for each LLVM release.
folders = [*os.get_exec_path(), *sorted(map(str, Path("/usr/lib").glob("llvm-*/bin")))]
path = os.pathsep.join(folders)
for tool in ["FileCheck", "not", "split-file"]:
    if not shutil.which(tool, path=path):
        lit_config.fatal(f"{tool} is missing; install LLVM's tools")

config.name = "meshc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".meshir", ".test"]
config.test_source_root = str(here)
config.test_exec_root = str(binary.parent / "lit")
config.environment["PATH"] = path
config.environment.update({key: value for key, value in os.environ.items() if "SAN_" in key})
config.substitutions.append((r"(?<![\w/.-])meshc(?= )", shlex.quote(str(binary))))
