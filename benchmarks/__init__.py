"""onnxfit beside its peers, as ratios from one run. See docs/performance.md."""
