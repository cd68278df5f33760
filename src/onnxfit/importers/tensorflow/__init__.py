"""TensorFlow models, by way of TFLite, so that each operator is lowered once."""
