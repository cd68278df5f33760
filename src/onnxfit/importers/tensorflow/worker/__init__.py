"""What runs inside TensorFlow: it loads a model, exports it, and runs it as the reference.

Every kind of source becomes one ``Program`` (``loading``). A copy of that is checked (``safety``),
given bodies for its loops and branches (``control_flow``), rid of its variables (``freeze``), and
handed to the parent as plain records (``export``).
"""
