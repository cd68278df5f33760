"""The manual's table of operators, which running this module with ``python -m`` rewrites."""

from pathlib import Path

from onnxfit.importers.tensorflow.ops.attributes import supported_operators
from onnxfit.importers.tflite.registry import CUSTOM
from tests.importers.tflite.test_operator_table import listed, with_table

PAGE = Path(__file__).parents[3] / "docs" / "tensorflow-operators.md"


def table():
    families = {}
    for name in supported_operators():
        module = CUSTOM[f"Flex{name}"].function.__module__.rpartition(".")[2]
        families.setdefault("common" if module == "builtins" else module, []).append(name)
    lines = ["| Family | Count | Operators |", "| --- | --- | --- |"]
    lines += [f"| {k.title()} | {len(v)} | {listed(v)} |" for k, v in sorted(families.items())]
    return "\n".join(lines) + "\n"


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == with_table(PAGE, table()), __doc__


def test_each_name_is_one_of_tensorflows(tf):
    from onnxfit.importers.tensorflow.worker.scopes import definition

    assert not [name for name in supported_operators() if definition(name) is None]


def test_each_that_is_named_after_a_builtin_has_it():
    from onnxfit.importers.tensorflow.ops.builtins import _BUILTINS
    from onnxfit.importers.tflite import translator  # noqa: F401  # Fills the registry.
    from onnxfit.importers.tflite.registry import BUILTINS, COMPLEX

    assert set(_BUILTINS.values()) <= {*BUILTINS, *COMPLEX}


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE, table()), encoding="utf-8")
