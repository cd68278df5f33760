"""ONNX's own operator tests, as models with their inputs and expected outputs."""

import re
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir

from onnxfit.commands.probe.specimens import operator_tests
from onnxfit.graph.normalize import normalize
from tests.support import run, run_in_numpy

RANDOM = re.compile("bernoulli|training_dropout")
WRONG, NO_KERNEL = "it gives other answers", "Could not find an implementation"


@dataclass(frozen=True)
class Case:
    name: str
    proto: onnx.ModelProto
    inputs: list
    outputs: list

    @property
    def op_type(self):
        return self.proto.graph.node[0].op_type

    def build(self, constants=True):
        """Return a fresh model and its feed. With ``constants``, only the first input is fed."""
        proto = onnx.ModelProto.FromString(self.proto.SerializeToString())
        proto.ir_version = max(proto.ir_version, 4)
        feed = dict(zip([port.name for port in proto.graph.input], self.inputs, strict=True))
        if constants:
            for name in list(feed)[1:]:
                proto.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(name), name))
            del proto.graph.input[1:]
        model = ir.from_proto(proto)
        normalize(model)
        return model, feed

    def fault(self, model, feed):
        """Return None if ONNX Runtime gives the expected outputs, and otherwise what went wrong."""
        model.ir_version = min(model.ir_version, 13)
        try:
            return self._compare(run(model, feed))
        except Exception as error:
            if "onnxruntime" not in type(error).__module__:
                raise
            return str(error)

    def fault_in_numpy(self, model, feed):
        """The same from ONNX's reference evaluator, for what ONNX Runtime has no kernel for."""
        return self._compare(map(np.asarray, run_in_numpy(model, feed)))

    def _compare(self, outputs):
        pairs = zip(outputs, self.outputs, strict=True)
        return None if all(_close(*pair) for pair in pairs) else WRONG


def _close(actual, expected):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    tolerance = 1e-2 if expected.dtype == np.float16 else 1e-3
    return np.allclose(actual, expected, tolerance, tolerance / 10, equal_nan=True)


@cache
def cases():
    """Return the tests of one standard node whose values are plain numpy arrays."""
    return [
        Case(name, proto, inputs, outputs)
        for name, proto, inputs, outputs in operator_tests()
        if not RANDOM.search(name)
        and all(
            a.dtype.type.__module__ == "numpy" and a.dtype.kind in "fiub" for a in inputs + outputs
        )
    ]
