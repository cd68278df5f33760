"""XLA's operators and embedded programs, which the worker has turned into TFLite files."""

from typing import Any

from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.part import called_operators
from onnxfit.importers.tflite.registry import custom
from onnxfit.importers.tflite.schema.reader import read_model
from onnxfit.importers.tflite.translator import Translator


@custom("FlexOnnxfitProgram")
def program(b: Context, *inputs: Value) -> list[Any]:
    options = b.operator.options  # A TFLite file cannot have these, and so cannot name another.
    source = read_model(b.translator.source.path.with_name(options["file"]))
    operators = called_operators(source, source.subgraphs[0].operators)
    return Translator(source, b.model, operators).call(
        b.graph, 0, [inputs[at] for at in options["fed"]]
    )
