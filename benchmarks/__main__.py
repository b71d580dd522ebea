"""Runs the benchmark modules, each in its own process, and prints one Markdown table."""

from __future__ import annotations

import argparse
import importlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import Row

FOLDER = Path(__file__).parent


def find_benchmarks() -> dict[str, bool]:
    """Each benchmark and whether it needs a GPU, by its text: an import loads a framework."""
    sources = {path.stem: path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.py"))}
    return {
        name: bool(re.search(r"^NEEDS_GPU = True", source, re.MULTILINE))
        for name, source in sources.items()
        if re.search(r"^def run\(", source, re.MULTILINE)
    }


def run_here(name: str, results: Path) -> None:
    with results.open("w", encoding="utf-8") as file:
        for row in importlib.import_module(f"benchmarks.{name}").run():
            print(json.dumps(row), file=file, flush=True)


def run_apart(name: str) -> tuple[list[Row], bool]:
    """The rows that a benchmark yielded, and whether it ran to its end."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "rows.jsonl")
        results.touch()
        command = [sys.executable, "-m", "benchmarks", name, "--results", str(results)]
        status = subprocess.run(command, cwd=FOLDER.parent, stdout=sys.stderr).returncode
        lines = results.read_text(encoding="utf-8").splitlines()
    return [Row(*json.loads(line)) for line in lines], status == 0


def format_row(row: Row) -> str:
    target = "" if row.target is None else f"≤ {row.target:.2f}"
    missed = " (missed)" if row.target is not None and round(row.ratio, 2) > row.target else ""
    times = f"{row.seconds * 1e3:.4g} / {row.peer_seconds * 1e3:.4g}"
    return f"| {row.work} | {row.peer} | {target} | {row.ratio:.2f}{missed} | {times} |"


def main() -> int:
    known = find_benchmarks()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(known))
    parser.add_argument("--results", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"no benchmark named {unknown[0]}; there are {', '.join(known)}")
    if args.results:
        run_here(args.names[0], args.results)
        return 0

    table = ["| work | against | target | ratio | ms |", "|---|---|---|---|---|"]
    failed = []
    for name in args.names or [name for name, needs_gpu in known.items() if not needs_gpu]:
        print(f"running {name}", file=sys.stderr, flush=True)
        rows, finished = run_apart(name)
        table += map(format_row, rows)
        if not finished:
            failed.append(name)
    print("\n".join(table))
    if failed:
        print(f"did not finish: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
