"""The docs against the product: their links, their options, and the commands that they show."""

import json
import re
import shutil

import numpy as np
import pytest

from harness import ROOT, finish, meshc, run, start
from hosts import Hosts

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CHANGELOG = ROOT / "CHANGELOG.md"
BLOCK = re.compile(r"^```([\w-]*)\n(.*?)^```$", re.M | re.S)


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    folders = "|".join(path.name for path in ROOT.iterdir() if path.is_dir())
    for path in re.findall(rf"`((?!build|\.)(?:{folders})/[a-z0-9_./-]+\.\w+)`", prose(page)):
        assert (ROOT / path).exists(), path


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", PAGES[0].read_text().partition("## Docs")[2]))
    assert listed == {page.name for page in PAGES[1:]}


def test_the_docs_and_the_help_have_the_same_options():
    commands = re.findall(r"^  ([a-z]+) +[A-Z]", meshc("--help").stdout, re.M)
    taken = {
        command: set(re.findall(r"^  (--[a-z-]+)", meshc(command, "--help").stdout, re.M))
        for command in commands
    }
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    assert len(commands) >= 10
    assert set().union(*taken.values()) <= set(re.findall(r"--[a-z-]+", text))
    for command, words in re.findall(rf"\bmeshc ({'|'.join(commands)}) ([^`|#\n]*)", text):
        shown = set(re.findall(r"(?<![\w-])--[a-z-]+", re.sub(r"'.*?'|\".*?\"", "", words)))
        assert shown <= taken[command] | {"--help"}, f"meshc {command} {words}"


class Shell:
    """Runs blocks of commands as if they were typed into one shell."""

    def __init__(self, folder):
        self.state = folder / "state"
        self.state.write_text("")

    def run(self, commands, hosts=None):
        """What they print. With `hosts`, on the first of those."""
        keep = f"{{ declare -p PATH; printf 'cd %q\\n' \"$PWD\"; }} >{self.state}"
        words = ["bash", "-eo", "pipefail", "-c", f". {self.state}\n{commands}\n{keep}"]
        env = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        process = hosts.start(words, env, ROOT) if hosts else start(words, env, ROOT)
        result = finish(process, deadline=900)
        assert result.returncode == 0, f"{commands}\n{result.stdout[-2000:]}{result.stderr}"
        return result.stdout


def follow(page, shell):
    """Runs the `sh` blocks. A `text` block is a part of what the one before it prints."""
    printed, n_run = "", 0
    for kind, block in BLOCK.findall(page.read_text()):
        # That command is the one that runs these tests.
        commands = re.sub(r"^\./dev test\b.*", "", block, flags=re.M)
        if kind == "sh" and "--hostfile hosts" in commands:
            with Hosts(2, slots=2) as hosts:
                printed = shell.run(f"cp {hosts.env['HOSTS_FILE']} hosts\n{commands}", hosts)
        elif kind == "sh":
            printed = shell.run(commands)
        elif kind == "text":
            assert block.strip() in printed
        n_run += kind == "sh"
    assert n_run >= 2


@pytest.mark.full
def test_the_readmes_commands_run(tmp_path):
    follow(ROOT / "README.md", Shell(tmp_path))


@pytest.mark.full
def test_the_tutorial_runs_as_it_is_written(tmp_path):
    shutil.rmtree(ROOT / "build" / "tutorial", ignore_errors=True)
    follow(ROOT / "docs" / "tutorial.md", Shell(tmp_path))


def check_listings(page, source, passes):
    """A listing's language is the pass that prints it, and `...` stands for what is left out."""
    listings = dict(BLOCK.findall(page))
    assert listings["meshir"] in (ROOT / source).read_text()
    for name in passes:
        lines = [
            ".*".join(map(re.escape, line.split("..."))) for line in listings[name].splitlines()
        ]
        printed = meshc("opt", source, f"--pass={name}", cwd=ROOT).stdout
        assert re.search("\n(.*\n)*".join(lines), printed), f"{name}:\n{printed}"


def test_the_readmes_mesh_program_is_current(rng):
    check_listings(PAGES[0].read_text(), "examples/smooth.meshir", ["all"])
    image = rng.standard_normal((1, 1, 256, 256), np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(abs(image[0, 0]), 2), (5, 5))
    peak = run(ROOT / "examples" / "smooth.meshir", {"image": image})["peak"]
    np.testing.assert_allclose(peak, windows.mean((2, 3)).max(), rtol=1e-5)


def test_the_architectures_example_is_current(tmp_path):
    page, source = (ROOT / "docs" / "architecture.md").read_text(), "examples/send_recv.meshir"
    check_listings(page, source, ["pair", "partition", "split-transfers", "all"])
    meshc("run", ROOT / source, random_inputs=True, trace=tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    steps = sorted((e for e in events if e["pid"] == 2 and e["ph"] == "X"), key=lambda e: e["ts"])
    shown = re.findall(r"^\| `(\w+)` \| `([\w:]+)` \|", page.partition("## Layers")[0], re.M)
    assert shown == [(step["cat"], step["name"].split()[0]) for step in steps]
