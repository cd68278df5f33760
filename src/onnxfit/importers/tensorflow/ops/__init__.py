"""TensorFlow's own operators, in its graphs and as the Flex operators of a TFLite file.

Importing the modules fills the registry. Keyword-only parameters are the node's attributes.
"""

from onnxfit.importers.tflite.registry import register_package

register_package(__name__)
