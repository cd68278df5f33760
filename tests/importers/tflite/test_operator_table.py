"""The manual's table of operators, which running this module with ``python -m`` rewrites."""

from pathlib import Path

from onnxfit.importers.tflite import ops
from onnxfit.importers.tflite.registry import BUILTINS, COMPLEX, CUSTOM
from onnxfit.importers.tflite.schema.reader import enumeration

PAGE = Path(__file__).parents[3] / "docs" / "tflite-operators.md"
START, END = "<!-- generated: start -->\n", "<!-- generated: end -->\n"

NOT_OPERATORS = {"CALL", "CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}
SCHEMA = set(enumeration("BuiltinOperator").values())
ORDINARY = {name for name in SCHEMA - NOT_OPERATORS if not name.startswith("STABLEHLO_")}
SUPPORTED = {*BUILTINS, *COMPLEX}


def own(table):
    """Leave out what the TensorFlow importer adds, which has a page of its own."""
    return {
        name for name, entry in table.items() if entry.function.__module__.startswith(ops.__name__)
    }


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def tables():
    rows = {
        "Builtins": SUPPORTED & ORDINARY,
        "Builtins that also take complex tensors": own(COMPLEX) & BUILTINS.keys(),
        "StableHLO": SUPPORTED - ORDINARY,
        "Custom": own(CUSTOM),
        "Builtins that are **not** supported": ORDINARY - SUPPORTED,
    }
    lines = ["| Kind | Count | Operators |", "| --- | --- | --- |"]
    lines += [f"| {kind} | {len(names)} | {listed(names)} |" for kind, names in rows.items()]
    return "\n".join(lines) + "\n"


def with_table(page, table):
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    return before + START + table + END + rest.partition(END)[2]


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == with_table(PAGE, tables()), __doc__


def test_nearly_every_builtin_is_supported():
    assert SUPPORTED <= SCHEMA
    assert len(SUPPORTED & ORDINARY) >= 150


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE, tables()), encoding="utf-8")
