"""What each weight's rounding adds to the squared error at the outputs, to first order."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.errors import LimitError, RunnerError, UnsupportedError
from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant_tensor
from onnxfit.graph.floats import FLOAT
from onnxfit.graph.names import name_of
from onnxfit.graph.shapes import dims
from onnxfit.graph.tensors import derived
from onnxfit.precision.sensitivity.backward import Backward, Seed
from onnxfit.precision.sensitivity.gradients import again, squares
from onnxfit.precision.weights.find import Reader, Use, Weight
from onnxfit.precision.weights.formats import RoundedTensor
from onnxfit.runtimes.session import Feed
from onnxfit.samples import Sample
from onnxfit.samples.state import cache_outputs
from onnxfit.verify.harness import Harness

_log = logging.getLogger(__name__)

_DRAWS = 4


class Blamer:
    def __init__(self, harness: Harness, rounded: Mapping[Weight, RoundedTensor]) -> None:
        self._harness = harness
        self._readers = {r.node.name: (weight, r) for weight in rounded for r in weight.readers}
        self._errors = {weight: _error(weight, tensor) for weight, tensor in rounded.items()}

    def overall(self, feeds: Sequence[Feed]) -> dict[Weight, float]:
        small = [_first_row(self._harness.baseline, feed) for feed in feeds[:_DRAWS]]
        return self.on(small, _main_outputs(self._harness))

    def on(self, given: Sample | Sequence[Feed], seeds: Mapping[str, Seed]) -> dict[Weight, float]:
        """A weight whose readers did not run is left out."""
        owners, readings = [], []
        try:
            backward = Backward(self._harness, given)
            b = backward.builder
            list(backward.seed(seeds))
            for node, outgoing, _ in backward.steps():
                if node.name in self._readers:
                    weight, reader = self._readers[node.name]
                    shift = _shift(b, node, weight, reader, b.const(self._errors[weight]))
                    owners.append(weight)
                    readings.append(_by_channel(b, b.Mul(outgoing, shift), reader.use))
            amounts = backward.run(b.Concat(*readings, axis=0), _DRAWS) if readings else np.zeros(0)
        except (RunnerError, LimitError, UnsupportedError) as error:
            _log.info("weights: every layer has the same effect, since %s", error)
            return {}
        found = dict.fromkeys(owners, 0.0)
        for weight, amount in zip(owners, amounts, strict=True):
            found[weight] += float(amount)
        return found


def _error(weight: Weight, rounded: RoundedTensor) -> ir.TensorProtocol:
    return derived(lambda: rounded.numpy() - weight.tensor.numpy(), FLOAT, rounded.shape.numpy())


def _shift(b: Builder, node: ir.Node, weight: Weight, reader: Reader, error: ir.Value) -> ir.Value:
    """Return what a weight's error does to one reader's result."""
    x = node.inputs[0]
    if reader.use is Use.PRODUCT:
        settings = {"transB": not weight.is_turned, "alpha": attribute(node, "alpha", 1.0)}
        return b.node("FusedMatMul", x, error, domain="com.microsoft", **settings).outputs[0]
    if reader.use is Use.CONVOLUTION:
        return again(b, node, x, error, None)
    return error if node.op_type == "Add" else again(b, node, error)


def _by_channel(b: Builder, effects: ir.Value, use: Use) -> ir.Value:
    """A channel is off in the same way at every position, so those errors may add up in step."""
    if use is Use.CONVOLUTION:
        sums = b.ReduceSum(b.Reshape(effects, [0, 0, -1]), axes=[2])
    else:
        sums = b.ReduceSum(b.Flatten(effects, axis=-1), axes=[0])
    return b.Reshape(squares(b, sums), [1])


def _first_row(model: ir.Model, feed: Feed) -> Feed:
    """A backward pass holds every activation at once, so it gets as small a batch as can be."""
    free = [name_of(each) for each in model.graph.inputs if (dims(each) or [0])[0] is None]
    batched = {k: v for k in free if isinstance(v := feed.get(k), np.ndarray)}
    is_batch = len({len(array) for array in batched.values()}) == 1
    return feed | {name: array[:1] for name, array in batched.items()} if is_batch else feed


def _main_outputs(harness: Harness) -> Mapping[str, Seed]:
    if harness.logits:
        return {harness.logits: Seed(1.0, is_distribution=True)}
    model = harness.baseline
    outputs = {name_of(each) for each in model.graph.outputs if each.dtype == FLOAT}
    main = outputs - {*harness.state, *cache_outputs(model)}
    operands = (v for decision in harness.decisions.found for v in decision.operands)
    entering = {name_of(v) for v in operands if v.dtype == FLOAT and constant_tensor(v) is None}
    return dict.fromkeys(main | entering or outputs, Seed(1.0))
