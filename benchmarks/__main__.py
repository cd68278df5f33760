"""Run the suites, and print a Markdown table for each."""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from benchmarks import models
from benchmarks.suites import GROUP, SUITES, Row, Setup


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: {' '.join(SUITES)}")
    parser.add_argument(
        "--models",
        type=Path,
        action="append",
        help="a folder of models, where NAME.npz is a sample for NAME.onnx"
        " (default: fetch public ones)",
    )
    parser.add_argument("--peer-python", default=sys.executable, help="the Python with the peers")
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each command")
    arguments = parser.parse_args()
    if not arguments.models:
        arguments.models = [Path("build", "benchmark-models")]
        models.fetch(*arguments.models)
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(
            models.find(arguments.models), Path(scratch), arguments.peer_python, arguments.rounds
        )
        for name in arguments.suites or SUITES:
            setup.tidy()
            print(f"\n## {name}\n\n{SUITES[name].__doc__}\n", flush=True)
            print(table(list(SUITES[name](setup))), flush=True)


def table(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row if column != GROUP))
    if "tool" not in columns and len(rows) > 1:
        groups = dict.fromkeys(str(row[GROUP]) for row in rows if GROUP in row)
        parts = {f", {name}": [row for row in rows if row[GROUP] == name] for name in groups}
        for name, part in (parts | {"": rows}).items():
            ratios = {c: [row[c] for row in part if isinstance(row.get(c), float)] for c in columns}
            for label, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
                if totals := {c: summary(r) for c, r in ratios.items() if r}:
                    rows = [*rows, {columns[0]: label + name, **totals}]
    cells = [[row.get(column, "") for column in columns] for row in rows]
    lines = [columns, ["---"] * len(columns), *cells]
    return "\n".join(
        f"| {' | '.join(f'{cell:.2f}x' if isinstance(cell, float) else cell for cell in line)} |"
        for line in lines
    )


if __name__ == "__main__":
    main()
