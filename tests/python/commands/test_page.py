"""The page of `meshc explain --html`: its figures against arithmetic, and its looks in Chromium."""

import html
import json
import platform
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

from harness import ROOT, Graph, error_of, finish, meshc, on_model, save_model, start

HOSTILE = "</title></svg>\"'><img src=x onerror=alert(1)><script>alert(2)</script>&amp;"
ELEMENTS = set(
    "html head meta title style body header footer section div h1 h2 p span b i br dl dt dd "  # noqa: SIM905
    "table tr th td details summary ul li svg g rect path text".split()
)

RESHARD = """
mesh @a [x=2] devices [0, 1]
mesh @b [y=3] devices [2, 3, 4]
assignment [0, 1, 4, 3, 2]
func @main(%x: f32[3,5]) {
  cluster @a {
    %h = Relu(%x) : f32[3,5] <x, _>
    send(%h) {key = "h"}
  }
  %y = cluster @b {
    %r = recv() {key = "h"} : f32[3,5] <_, y>
    %n = Neg(%r)
    yield %n
  }
  return %y
}
"""


class Page(HTMLParser):
    """Refuses any element or attribute that could run or fetch something."""

    def __init__(self, path):
        super().__init__()
        self.source, self.text = path.read_text(encoding="utf-8"), ""
        self.feed(self.source)
        assert not re.search(r"url\(|@import|\b-?(nan|inf)\b", self.source)

    def handle_starttag(self, tag, attrs):
        assert tag in ELEMENTS
        assert not [name for name, _ in attrs if re.fullmatch("on.*|src|.*href", name)]

    def handle_data(self, data):
        self.text += data

    def section(self, name):
        return re.search(f'<section id="{name}">(.*?)</section>', self.source, re.S)[1]

    def titles(self, name):
        return re.findall("<title>(.*?)</title>", self.section(name))

    def figure(self, label):
        return re.search(f"<dt>{label}</dt><dd>(.*?)</dd>", self.source)[1]


def explain(model, folder, *words, **options):
    """The page, and the JSON of the same command."""
    path = folder / "page.html"
    result = on_model("explain", model, None, *words, html=path, json=True, threads=1, **options)
    return Page(path), json.loads(result.stdout)


def milliseconds(text):
    number, unit = text.split()
    return float(number) * {"µs": 1e-3, "ms": 1, "s": 1e3}[unit]


def layers(count, width=256, batch=64):
    g = Graph()
    x = g.input(np.zeros((batch, width), np.float32), "x")
    for i in range(count):
        x = g.Tanh(g.MatMul(x, g.weight(np.full((width, width), i, np.float32), f"fc{i}.weight")))
    g.output(x)
    return g.model()


def test_traffic_is_by_rank_and_memory_is_that_of_the_json(tmp_path):
    page, report = explain(RESHARD, tmp_path)
    rows, columns = {0: 2, 1: 1}, {4: 2, 3: 2, 2: 1}
    expected = {(a, b): 4 * rows[a] * columns[b] for a in rows for b in columns}
    expected |= {(0, 1): 4 * 5} | {(b, 0): 4 * 3 * columns[b] for b in columns}
    assert set(page.titles("traffic")) == {f"{a} → {b}: {n} B" for (a, b), n in expected.items()}
    assert page.figure("Traffic per run") == f"{sum(expected.values())} B"
    assert page.titles("memory") == [
        f"rank {r['rank']}: {r['peak_bytes'] / 1024:.1f} KiB at the peak, 0 B of weights"
        for r in report["ranks"]
    ]
    assert ">4, 3, 2<" in page.section("meshes")


def test_an_uneven_tile_is_drawn_to_scale(tmp_path):
    row = re.search(r"axis 1 over y=3.*", explain(RESHARD, tmp_path)[0].section("tilings"))
    assert row[0].endswith(">[3,2]")
    picture = row.string[: row.start()].rpartition("<svg")[2]
    width = float(re.search(r'<rect [^>]*width="(\d+)"', picture)[1])
    cuts = [float(x) / width for x in re.findall(r"M([\d.]+) 0v", picture)]
    assert cuts == pytest.approx([2 / 5, 4 / 5], abs=0.01)


def test_the_timeline_is_a_staircase_that_ends_at_the_predicted_time(tmp_path):
    stages, pieces = 4, 8
    page, report = explain(
        layers(8, batch=2048), tmp_path, n=stages, split="pipeline", microbatches=pieces
    )
    assert milliseconds(page.figure("Predicted time")) == pytest.approx(
        report["predicted_ms"], 0.01
    )
    timeline = page.section("timeline")
    left, width = map(int, re.search(r'"idle" x="(\d+)" y="\d+" width="(\d+)"', timeline).groups())
    lanes = re.findall('<g class="lane">(.*?)</g>', timeline)
    assert len(lanes) == stages
    for stage, lane in enumerate(lanes):
        numbers = re.findall(r'class="on" x="(\d+)" y="\d+">(\d+)<', lane)
        assert [int(number) for _, number in numbers] == list(range(1, pieces + 1))
        # Equal stages take turns in slots, but for the time of transfers and of the last join.
        middles = [(stage + piece + 0.5) / (stages + pieces - 1) for piece in range(pieces)]
        assert [(int(x) - left) / width for x, _ in numbers] == pytest.approx(middles, abs=0.08)


@pytest.mark.parametrize(
    "options",
    [{"n": 1}, {"n": 6}, {"n": 4, "split": "tensor"}, {"n": 2, "split": "pipeline", "grad": "fc*"}],
)
def test_every_weight_is_listed_and_the_time_is_the_predicted_one(tmp_path, options):
    page, report = explain(layers(4), tmp_path, **options)
    assert milliseconds(page.figure("Predicted time")) == pytest.approx(
        report["predicted_ms"], 0.01
    )
    assert all(f"fc{i}.weight" in page.section("tilings") for i in range(4))
    assert ("Nothing crosses" in page.text) == (options["n"] == 1)


def test_a_plan_gives_the_page_of_its_model(tmp_path):
    model, options = save_model(layers(4), tmp_path), {"n": 4, "split": "pipeline=2,data=2"}
    meshc("compile", model, o=tmp_path / "m.plan", threads=1, **options)
    planned, direct = explain(tmp_path / "m.plan", tmp_path), explain(model, tmp_path, **options)
    for name in ["timeline", "memory", "traffic", "meshes", "tilings"]:
        assert planned[0].section(name) == direct[0].section(name)


def test_a_thousand_ranks_are_grouped(tmp_path):
    page, _ = explain(layers(2, 8, batch=1024), tmp_path, n=1024, split="data")
    assert len(page.source) < 50_000
    assert len(page.titles("memory")) == 32
    assert "0–31 → 992–1023: 1.0 KiB" in page.titles("traffic")  # noqa: RUF001


@pytest.mark.parametrize(
    "name",
    [
        "tests/python/sharding/programs/two-mesh-heat",
        "examples/power_iteration",
        "examples/collectives/all_reduce",
    ],
)
def test_loops_and_manual_regions(tmp_path, name):
    page, report = explain(ROOT / f"{name}.meshir", tmp_path)
    assert len(page.titles("memory")) == len(report["ranks"])


def test_a_program_that_does_nothing(tmp_path):
    page, _ = explain("func @main(%x: f32[0]) {\n  return %x\n}\n", tmp_path)
    assert "nothing to compute" in page.text


def hostile_page(folder):
    g = Graph()
    x = g.input(np.zeros((8, 64), np.float32), "in" + HOSTILE)
    weight = g.weight(np.ones((64, 64), np.float32), "weight" + HOSTILE)
    y = g.MatMul(g.Softmax(x, name="node" + HOSTILE), weight)
    g.output(g.Softmax(y, name="\x1b\u202e" + "W" * 5000))
    path = folder / "<img src=x>.onnx"
    path.write_bytes(g.model().SerializeToString())
    mesh, dim = json.dumps("mesh" + HOSTILE), 'name: "<script>" size: 2'
    (folder / "mesh").write_text(
        f"mesh {{ name: {mesh} mesh_dimensions {{ {dim} }} global_device_ids: [0, 1] }}"
    )
    return explain(path, folder, mesh=folder / "mesh")[0]


def test_names_stay_text(tmp_path):
    page = hostile_page(tmp_path)
    for name in ["in", "weight", "node", "mesh"]:
        assert name + HOSTILE in page.text
    assert "<img src=x>.onnx" in page.text and "<script>=2" in page.text
    assert "\\x1b\\u202eWWW" in page.text and "W" * 200 not in page.text


def test_wrong_targets(tmp_path):
    model = save_model(RESHARD, tmp_path)
    assert "overwrite the model" in error_of(meshc("explain", model, html=model, status=2))
    assert "overwrite the model" in error_of(meshc("run", model, trace=model, status=2))
    assert "--html" in error_of(meshc("explain", model, html="p", names=True, status=2))
    assert "no/page" in error_of(meshc("explain", model, html=tmp_path / "no/page", status=None))
    assert model.read_text() == RESHARD


MEASURE = """<script>
const faults = [], meets = (a, b) => a.left < b.right - 1 && b.left < a.right - 1 &&
                                     a.top < b.bottom - 3 && b.top < a.bottom - 3;
if (document.documentElement.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
for (const svg of document.querySelectorAll("svg")) {
  const frame = svg.getBoundingClientRect(), texts = [...svg.querySelectorAll("text")];
  const boxes = texts.map(text => text.getBoundingClientRect());
  boxes.forEach((box, i) => {
    const text = texts[i].textContent;
    if (box.left < frame.left - 1 || box.right > frame.right + 1) faults.push("cut: " + text);
    if (box.height < 9) faults.push("tiny: " + text);
    if (boxes.slice(0, i).some(other => meets(box, other))) faults.push("overlaps: " + text);
  });
}
const tags = [...new Set([...document.querySelectorAll("*")].map(e => e.localName))];
const {color, backgroundColor} = getComputedStyle(document.body);
document.body.textContent = JSON.stringify(
    {faults, tags, color, backgroundColor, scripts: document.scripts.length});
</script>"""


@pytest.fixture
def browser(tmp_path):
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program and platform.freedesktop_os_release()["ID"] != "debian":
        pytest.xfail("this distribution has no package of Chromium")
    assert program, "install chromium"

    def load(source, *flags):
        (tmp_path / "loaded.html").write_text(source, encoding="utf-8")
        words = [program, "--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"]
        words += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]
        result = finish(start([*words, *flags, (tmp_path / "loaded.html").as_uri()]))
        assert result.returncode == 0, result.stderr
        return result.stdout

    return load


def measure(browser, page, width, *flags):
    """The page's own policy forbids scripts, so it is taken out: a name gets no help from it."""
    source = re.sub("<meta http-equiv[^>]*>", "", page.source) + MEASURE
    dom = browser(source, "--dump-dom", f"--window-size={width},900", *flags)
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))
    assert seen["faults"] == []
    assert set(seen["tags"]) <= ELEMENTS | {"tbody", "script"} and seen["scripts"] == 1
    return [
        sum(map(int, re.findall(r"\d+", seen[key]))) / 3 for key in ["color", "backgroundColor"]
    ]


@pytest.mark.full
def test_bert_on_16_ranks_is_legible_in_light_dark_and_print(tmp_path, browser, exported):
    options = {"n": 16, "split": "pipeline=4,tensor=4", "dim": ["batch=8", "seq=32"]}
    page, _ = explain(exported("bert") / "model.onnx", tmp_path, **options)
    assert len(page.source) < 100_000
    ink, paper = measure(browser, page, 1200)
    assert ink < 60 and paper > 240
    ink, paper = measure(browser, page, 600, "--blink-settings=preferredColorScheme=0")
    assert ink > 200 and paper < 40
    browser(page.source, f"--print-to-pdf={tmp_path}/page.pdf")
    assert 1 <= len(re.findall(rb"/Type\s*/Page\b", (tmp_path / "page.pdf").read_bytes())) <= 3


@pytest.mark.full
def test_hostile_names_and_many_ranks_in_a_browser(tmp_path, browser):
    measure(browser, hostile_page(tmp_path), 1200)
    many, _ = explain(layers(32, 16, 1024), tmp_path, n=1024, split="pipeline=32,data=32")
    measure(browser, many, 1200)
