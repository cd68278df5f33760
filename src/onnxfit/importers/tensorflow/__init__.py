"""TensorFlow models. Their graphs become the same records as TFLite files, and share operators."""
