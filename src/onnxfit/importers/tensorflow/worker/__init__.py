"""The TensorFlow runner: it loads a model, converts it to TFLite, and runs it as the reference.

Every kind of source becomes one ``Program``. A copy of that is checked (``safety``), frozen
(``freeze``) and converted (``converter``).
"""
