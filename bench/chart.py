"""Draws the charts in docs/ from the tables of docs/performance.md."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from common import ROOT

DOCS = ROOT / "docs"
LEFT, TOP, WIDTH, LINE = 250, 56, 400, 15
COLOURS = ["#2b6cb0", "#63b3ed", "#a0aec0"]


@dataclass(frozen=True)
class Bar:
    length: float
    text: str


def table(first_heading: str) -> list[list[str]]:
    """The rows of the table whose first column has that heading."""
    page = (DOCS / "performance.md").read_text()
    lines = page[page.index(f"\n| {first_heading} |") :].strip().partition("\n\n")[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def ratio(cell: str) -> Bar:
    """Of a cell that ends in one, such as "1.25x"."""
    text = cell.split()[-1]
    return Bar(float(text.removesuffix("x")), text)


def draw(
    name: str, title: str, series: Sequence[str], groups: dict[str, list[Bar]], peer: str = ""
) -> None:
    """Each group has a bar for each series. A line marks the length 1, if a peer is named."""
    scale = WIDTH / max(bar.length for bars in groups.values() for bar in bars)
    parts = [f'<text x="{LEFT}" y="20" font-size="14">{escape(title)}</text>']
    for i, text in enumerate(series):
        x = LEFT + 160 * i
        parts += [
            f'<rect x="{x}" y="31" width="12" height="12" fill="{COLOURS[i]}"/>',
            f'<text x="{x + 17}" y="41">{escape(text)}</text>',
        ]
    y, level = TOP, round(LEFT + scale)
    for label, bars in groups.items():
        middle = y + LINE * len(bars) // 2 + 3
        parts.append(f'<text x="{LEFT - 8}" y="{middle}" text-anchor="end">{escape(label)}</text>')
        for colour, bar in zip(COLOURS, bars, strict=False):
            width = round(scale * bar.length)
            end = max(LEFT + width, level if peer else 0)
            parts += [
                f'<rect x="{LEFT}" y="{y}" width="{width}" height="{LINE - 2}" fill="{colour}"/>',
                f'<text x="{end + 6}" y="{y + 11}">{escape(bar.text)}</text>',
            ]
            y += LINE
        y += LINE // 2
    if peer:
        parts += [
            f'<path d="M{level} {TOP - 4}V{y}" stroke="black"/>',
            f'<text x="{level}" y="{y + 14}" text-anchor="middle">{escape(peer)}</text>',
        ]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{y + 22}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>'
    )
    (DOCS / f"{name}.svg").write_text("\n".join([head, *parts, "</svg>\n"]))


def main() -> None:
    models: dict[str, list[Bar]] = {}
    for model, size, *_, speed_up in table("Model (ms)"):
        models.setdefault(f"{model}, {size}", []).append(ratio(speed_up))
    draw("speed", "Speed on one rank", ["1 thread", "2 threads"], models, peer="ONNX Runtime")

    language = {row[0]: [ratio(row[i]) for i in (2, 5, 6)] for row in table("Tokens a second")}
    series = ["Decoding", "A prompt of 512", "16 sequences"]
    draw("language", "Tokens a second on 2 threads", series, language, peer="llama.cpp")

    traffic = {
        row[0]: [Bar(math.log(int(row[i].replace(",", ""))), row[i]) for i in (1, 2, 4)]
        for row in table("Bytes between 8 devices")
    }
    series = ["meshc", "MPI by hand", "Gathering the operand"]
    draw("traffic", "Bytes between 8 devices, on a logarithmic scale", series, traffic)


if __name__ == "__main__":
    main()
