"""How large a model may be. Each limit is far above real models, and is checked before the work."""

MOST_NODES = 1_000_000
MOST_NESTING = 24
"""Graphs within graphs, or functions within functions."""
MOST_TENSOR_BYTES = 1 << 38
"""What one tensor may declare: 256 GiB."""
MOST_SPARSE_BYTES = 1 << 32
"""What a sparse tensor may take once dense, which is how runtimes hold it."""
PROTOBUF_BYTES = (1 << 31) - 1
"""What one ONNX file can hold."""
