"""TensorFlow's own operators, which its converter leaves in a model where TFLite has no builtin.

Importing the modules fills the registry. Keyword-only parameters are the node's attributes.
"""

from onnxfit.importers.tflite.registry import register_package

register_package(__name__)
