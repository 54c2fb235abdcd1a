"""Draws docs/speed.svg from the table of models in docs/performance.md."""

import re

from common import ROOT

ROW = re.compile(
    r"^\| ([\w-]+) \| ([\w ]+) \| (\d) \|(?: [\d.]+ \|){4} ([\d.]+)x \|$", re.MULTILINE
)
LEFT, TOP, PER_UNIT, LINE = 230, 34, 300, 20
COLOURS = {"1": "#2b6cb0", "2": "#63b3ed"}


def main() -> None:
    rows = ROW.findall((ROOT / "docs" / "performance.md").read_text())
    bottom, level = TOP + LINE * len(rows), LEFT + PER_UNIT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{bottom + 26}"',
        ' font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="20" font-size="14">Speed on one rank, against ONNX Runtime</text>',
    ]
    for i, (model, size, threads, ratio) in enumerate(rows):
        y, width = TOP + LINE * i, round(PER_UNIT * float(ratio))
        label = f"{model}, {size}, {threads} thread{'s' * (threads != '1')}"
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{width}" height="16" fill="{COLOURS[threads]}"/>',
            f'<text x="{max(LEFT + width, level) + 6}" y="{y + 12}">{ratio}x</text>',
        ]
    parts += [
        f'<path d="M{level} {TOP - 4}V{bottom + 4}" stroke="black"/>',
        f'<text x="{level}" y="{bottom + 18}" text-anchor="middle">ONNX Runtime</text></svg>',
    ]
    (ROOT / "docs" / "speed.svg").write_text("\n".join(parts) + "\n")


if __name__ == "__main__":
    main()
