"""Times `meshc compile`, which also checks for hangs, on long programs and on large meshes."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from common import MESHC, cpu_name, output_of, print_header, print_row


def long_program(ops: int) -> str:
    """Clusters of ten ops on two meshes in turn, with one transfer into each."""
    lines = ["mesh @a [x=2] devices [0, 1]", "mesh @b [x=3] devices [2, 3, 4]"]
    lines.append("func @main(%v0: f32[12,12], %w: f32[12,12]) {")
    for i in range(ops // 10):
        mesh, layout = ("b", "<_, x>") if i % 2 else ("a", "<x, _>")
        lines += [f"%v{i + 1} = cluster @{mesh} {{", f"%t0 = Add(%v{i}, %w) : {layout}"]
        for k in range(1, 10):
            op = ["Mul(%t{}, %t0)", "Tanh(%t{})", "Sub(%t{}, %w)"][k % 3]
            lines.append(f"%t{k} = {op.format(k - 1)}")
        lines += ["yield %t9", "}"]
    return "\n".join([*lines, f"return %v{ops // 10}", "}"])


def wide_program(devices: int) -> str:
    """From rows to columns, for which every device sends to every other."""
    return f"""
        mesh @all [x={devices}] devices {list(range(devices))}
        func @main(%x: f32[2048,2048]) {{
          %y = cluster @all {{
            %rows = Relu(%x) : <x, _>
            %columns = transfer(%rows) : <_, x>
            %t = Neg(%columns) : <_, x>
            yield %t
          }}
          return %y
        }}"""


@dataclass
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mib: float
    plan_kib: float


def compile_cost(text: str) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        source, plan, usage = (Path(folder) / name for name in ("p.meshir", "p.plan", "usage"))
        source.write_text(text)
        # GNU time, because a child of this process would start with our own peak of memory.
        timed = ["time", "--format=%U %S %M", f"--output={usage}"]
        start = time.perf_counter()
        output_of(*timed, MESHC, "compile", source, "-o", plan)
        seconds = time.perf_counter() - start
        user, system, peak_kib = map(float, usage.read_text().split())
        return Cost(seconds, user + system, peak_kib / 1024, plan.stat().st_size / 1024)


def main() -> None:
    programs = {f"{n:,} ops, {n // 10:,} transfers": long_program(n) for n in (10_000, 100_000)}
    programs |= {f"resharding on {n:,} devices": wide_program(n) for n in (4, 1024)}
    print(cpu_name())
    print_header(["Program", "Seconds", "Peak memory, MiB", "Plan, KiB"])
    for name, text in programs.items():
        cost = compile_cost(text)
        print_row([name, f"{cost.seconds:.2f}", round(cost.peak_mib), round(cost.plan_kib)])


if __name__ == "__main__":
    main()
