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
MOST_TEXT_BYTES = 1 << 30
"""An ONNX model that is written as text."""
MOST_ARCHIVE_ENTRIES = 100_000
MOST_GROWTH, SPARE_UNPACKED_BYTES = 100, 1 << 30
"""An archive may unpack to this many times its size, and this much more."""
