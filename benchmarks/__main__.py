"""Run the benchmarks on one thread, and print one Markdown table of figures against their targets."""

import argparse
import importlib
import os
import platform
import sys
from pathlib import Path

from benchmarks.timing import Row, Skip

HEADINGS = ("Ours", "Against", "Measured", "Target", "Met", "Detail")


def available() -> list[str]:
    """The modules that define `rows`, found without importing them."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return [file.stem for file in files if "\ndef rows(" in file.read_text(encoding="utf-8")]


def cells(row: Row) -> tuple[str, ...]:
    unit = row.unit if row.unit in ("×", "%", "") else f" {row.unit}"
    measured = f"{row.value:,.0f}{unit}" if row.value >= 100 else f"{row.value:.3g}{unit}"
    if row.target is None:
        return row.ours, row.against, measured, "", "", row.detail
    target = f"{'≤' if row.at_most else '≥'} {round(row.target, 3):,g}{unit}"
    return row.ours, row.against, measured, target, "yes" if row.met else "NO", row.detail


def table(found: list[Row]) -> str:
    lines = [HEADINGS, *map(cells, found)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    cpu = next(models, platform.processor() or platform.machine())
    return f"{cpu}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}"


def main() -> int:
    """Exit with 1 if a target was missed."""
    known = available()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}; default: all")
    names = parser.parse_args().names or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"no benchmark is called {unknown[0]!r}; choose from {', '.join(known)}")

    # The libraries read these when they are first imported.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "ORT_DISABLE_TELEMETRY"):
        os.environ[variable] = "1"

    found = []
    for name in names:
        try:
            for row in importlib.import_module(f"benchmarks.{name}").rows():
                print(f"{name}: {row.ours}: {cells(row)[2]}", file=sys.stderr)
                found.append(row)
        except Skip as reason:
            print(f"{name}: skipped: {reason}", file=sys.stderr)
    print(f"{machine()}\n\n{table(found)}")
    return 0 if all(row.met for row in found) else 1


if __name__ == "__main__":
    sys.exit(main())
