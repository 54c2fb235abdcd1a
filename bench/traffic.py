"""Counts the bytes that cross between 8 devices in small mesh programs. Nothing is timed.

meshc's count is that of `meshc explain`, without the inputs and outputs. The count by hand is that
of the usual MPI program, in which an all-reduce of n bytes on p devices sends 2 (p - 1) n. The last
is that of giving every device the whole operand.
"""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path

from common import meshc_json, print_header, print_row

P, F32 = 8, 4
SIDE, LENGTH, ROWS, TOKENS, HEADS, DEPTH, BEST = 2048, 1 << 20, 64, 8192, 8, 64, 10
GRID, ROW = f"f32[{SIDE},{SIDE}]", SIDE * F32
KEYS_AND_VALUES = 2 * HEADS * TOKENS * DEPTH * F32


@dataclass(frozen=True)
class Case:
    title: str
    arguments: str
    body: str  # It gives %y.
    by_hand: int
    operand_bytes: int
    mesh: str = f"x={P}"


def constants(**lists: list[int]) -> str:
    return "".join(
        f"%{name} = Constant() {{value = i64[{len(values)}] {values}}}\n"
        for name, values in lists.items()
    )


def jacobi() -> str:
    lines = [constants(pads=[1] * 4), "%u = Abs(%a) : <x, y>", "%p = Pad(%u, %pads)"]
    for i, start in enumerate([[0, 1], [2, 1], [1, 0], [1, 2]]):
        bounds = {f"from{i}": start, f"to{i}": [at + SIDE for at in start]}
        lines += [constants(**bounds), f"%s{i} = Slice(%p, %from{i}, %to{i})"]
    return "\n".join([*lines, "%y = Sum(%s0, %s1, %s2, %s3) : <x, y>"])


def all_reduce(size: int) -> int:
    return 2 * (P - 1) * size


CASES = [
    Case(
        "Jacobi sweep on 2x4 devices",
        f"%a: {GRID}",
        jacobi(),
        by_hand=2 * (1 + 3) * ROW,
        operand_bytes=SIDE * ROW,
        mesh="x=2, y=4",
    ),
    Case(
        "3x3 convolution of 16 channels",
        f"%a: f32[1,16,{SIDE},{SIDE}]",
        """%k = Constant() {value = f32[16,16,3,3] [0.1]}
           %u = Abs(%a) : <_, _, x, _>
           %y = Conv(%u, %k) {pads = [1, 1, 1, 1]} : <_, _, x, _>""",
        by_hand=2 * (P - 1) * 16 * ROW,
        operand_bytes=16 * SIDE * ROW,
    ),
    Case(
        "Rows to columns",
        f"%a: {GRID}",
        "%u = Abs(%a) : <x, _>\n%y = Neg(%u) : <_, x>",
        by_hand=SIDE * ROW * (P - 1) // P,
        operand_bytes=SIDE * ROW,
    ),
    Case(
        "Attention over split tokens",
        ", ".join(f"%{name}0: f32[1,{HEADS},{TOKENS},{DEPTH}]" for name in "qkv"),
        "".join(f"%{name} = Abs(%{name}0) : <_, _, x, _>\n" for name in "qkv")
        + "%y = Attention(%q, %k, %v) : <_, _, x, _>",
        by_hand=(P - 1) * KEYS_AND_VALUES,
        operand_bytes=KEYS_AND_VALUES,
    ),
    Case(
        "Product over a split sum",
        f"%a: {GRID}, %b: {GRID}",
        "%u = Abs(%a) : <_, x>\n%v = Abs(%b) : <x, _>\n%p = MatMul(%u, %v)\n%y = Neg(%p) : <_, _>",
        by_hand=all_reduce(SIDE * ROW),
        operand_bytes=2 * SIDE * ROW,
    ),
    Case(
        "Softmax of 64 split rows",
        f"%a: f32[{ROWS},{LENGTH}]",
        "%u = Abs(%a) : <_, x>\n%y = Softmax(%u) : <_, x>",
        by_hand=2 * all_reduce(ROWS * F32),
        operand_bytes=ROWS * LENGTH * F32,
    ),
    Case(
        "Largest element",
        f"%a: f32[{LENGTH}]",
        "%u = Abs(%a) : <x>\n%y = ReduceMax(%u) : <>",
        by_hand=all_reduce(F32),
        operand_bytes=LENGTH * F32,
    ),
    Case(
        "Running sum",
        f"%a: f32[{LENGTH}]",
        constants(axis=[0]) + "%u = Abs(%a) : <x>\n%y = CumSum(%u, %axis) : <x>",
        by_hand=sum(P - distance for distance in (1, 2, 4)) * F32,  # MPI_Exscan, by doubling.
        operand_bytes=LENGTH * F32,
    ),
    Case(
        "Ten largest, with indices",
        f"%a: f32[{LENGTH}]",
        constants(k=[BEST]) + "%u = Abs(%a) : <x>\n%y, %at = TopK(%u, %k)",
        by_hand=all_reduce(BEST * (F32 + 8)),
        operand_bytes=LENGTH * F32,
    ),
]


def bytes_sent(case: Case, folder: Path) -> int:
    path = folder / "program.meshir"
    path.write_text(
        f"mesh @m [{case.mesh}] devices {list(range(P))}\n"
        f"func @main({case.arguments}) {{\n{case.body}\nreturn %y\n}}\n"
    )
    transfers = meshc_json("explain", path)["transfers"]
    return sum(t["bytes"] * t["trips"] for t in transfers if t["kind"] not in ("input", "output"))


def main() -> None:
    print_header(["Bytes between 8 devices", "meshc", "By hand", "Ratio", "Gathering the operand"])
    with tempfile.TemporaryDirectory() as folder:
        for case in CASES:
            sent, gathered = bytes_sent(case, Path(folder)), (P - 1) * case.operand_bytes
            ratio = f"{sent / case.by_hand:.2f}"
            print_row([case.title, f"{sent:,}", f"{case.by_hand:,}", ratio, f"{gathered:,}"])


if __name__ == "__main__":
    main()
