"""The inputs that a model is verified on: the user's, or ones generated from the graph."""

from onnxfit.samples.context import Context
from onnxfit.samples.gather import gather_samples
from onnxfit.samples.probes import probe_samples
from onnxfit.samples.reserves import Reserves
from onnxfit.samples.sample import Sample
from onnxfit.samples.state import pair_state

__all__ = ["Context", "Reserves", "Sample", "gather_samples", "pair_state", "probe_samples"]
