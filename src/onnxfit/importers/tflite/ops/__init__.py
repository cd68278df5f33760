"""One module for each family of operators. Importing them fills the registry."""

from onnxfit.importers.tflite.registry import register_package

register_package(__name__)
