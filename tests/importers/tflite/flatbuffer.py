"""Small TFLite files, and their import compared with LiteRT.

    net = Net()
    x = net.input(normal(1, 4, 4, 2))
    net.check(net.op("ADD", [x, normal(2)], schema.AddOptionsT(fusedActivationFunction=1)))

An operand is a tensor's index, an array or a list (a constant), or None (omitted). Options are the
schema's own objects, ``schema.AddOptionsT(...)``; or for a custom operator, a dict or bytes.
"""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers

from onnxfit.importers.tflite import translate_tflite
from onnxfit.options import Options
from tests.support import assert_valid, run

XNNPACK = OpResolverType.AUTO
OPTIMISED = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
REFERENCE = OpResolverType.BUILTIN_REF


@functools.cache
def _lasting_folder():
    """Weights stay in their files, so those have to outlive every model that was read from them."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


class Net:
    """A subgraph. ``Net()`` is the main one of a new model, and ``net.subgraph()`` another."""

    def __init__(self, model=None):
        self.model = model or schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()]
        )
        self.index = len(self.model.subgraphs)
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)
        self.feed = []

    def subgraph(self):
        return Net(self.model)

    def tensor(self, dtype=np.float32, shape=None, quant=None, name=None, **fields):
        """Declare a tensor. ``quant`` is (scale, zero point) or (scales, zero points, axis).

        ``dtype`` is numpy's or a name in the schema, and -1 in ``shape`` is a dynamic size.
        """
        index = len(self.graph.tensors)
        tensor = schema.TensorT(name=name or f"t{self.index}_{index}", **fields)
        tensor.type = getattr(schema.TensorType, _type_name(dtype))
        tensor.shape = [1 if size < 0 else size for size in shape or ()]
        tensor.hasRank = shape is not None
        if shape is not None and -1 in shape:
            tensor.shapeSignature = list(shape)
        if quant is not None:
            scale, zero_point = np.broadcast_arrays(np.ravel(quant[0]), np.ravel(quant[1]))
            tensor.quantization = schema.QuantizationParametersT(
                scale=scale.tolist(),
                zeroPoint=zero_point.tolist(),
                quantizedDimension=quant[2] if len(quant) > 2 else 0,
            )
        self.graph.tensors.append(tensor)
        return index

    def input(self, sample, quant=None, dynamic=(), name=None):
        """Declare an input, with the sample to run on and the axes that are dynamic."""
        sample = _array(sample)
        shape = [-1 if axis in dynamic else size for axis, size in enumerate(sample.shape)]
        self.graph.inputs.append(self.tensor(sample.dtype, shape, quant, name))
        self.feed.append(sample)
        return self.graph.inputs[-1]

    def const(self, contents, quant=None, dtype=None, shape=None, **fields):
        """Declare a constant. ``dtype`` and ``shape`` are for packed or sparse contents."""
        array = _array(contents)
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(_bytes(array), np.uint8)))
        buffer = len(self.model.buffers) - 1
        shape = array.shape if shape is None else shape
        return self.tensor(dtype or array.dtype, shape, quant, buffer=buffer, **fields)

    def variable(self, shape, dtype=np.float32, quant=None):
        return self.tensor(dtype, shape, quant, isVariable=True)

    def op(self, name, inputs, options=None, outputs=None, intermediates=(), version=1):
        """Add an operator, and return its output, or a list if ``outputs`` is one.

        ``outputs`` is a tensor's index, a type, or a list of them. By default there is one, with
        the first input's type and quantisation.
        """
        inputs = [self._operand(given) for given in inputs]
        if outputs is None:
            first, outputs = self.graph.tensors[inputs[0]], self.tensor()
            self.graph.tensors[outputs].type = first.type
            self.graph.tensors[outputs].quantization = first.quantization
        wanted = outputs if isinstance(outputs, list) else [outputs]
        results = [each if isinstance(each, int) else self.tensor(each) for each in wanted]
        code = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        custom = name if code == schema.BuiltinOperator.CUSTOM else None
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), custom, version, code))
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, inputs, results)
        operator.intermediates = list(intermediates)
        _set_options(operator, options)
        self.graph.operators.append(operator)
        return results if isinstance(outputs, list) else results[0]

    def returns(self, *outputs):
        """Name the outputs, and return this subgraph's index."""
        self.graph.outputs = [index for each in outputs for index in np.ravel(each).tolist()]
        return self.index

    def content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, path):
        path.write_bytes(self.content())
        return path

    def translate(self, **options):
        """Return the importer's ``Source``."""
        path = self.save(Path(tempfile.mkdtemp(dir=_lasting_folder()), "net.tflite"))
        return translate_tflite(path, Options.from_keywords(options))

    def litert(self, steps=None, kernels=OPTIMISED):
        """Return LiteRT's outputs at each step. A step is a list of inputs."""
        lite = Interpreter(model_content=self.content(), experimental_op_resolver_type=kernels)
        results = []
        for step in steps or [self.feed]:
            ports = lite.get_input_details()
            if not results or [tuple(p["shape"]) for p in ports] != [a.shape for a in step]:
                for port, array in zip(ports, step, strict=True):
                    lite.resize_tensor_input(port["index"], array.shape)
                lite.allocate_tensors()
            for port, array in zip(ports, step, strict=True):
                lite.set_tensor(port["index"], array)
            lite.invoke()
            results.append([lite.get_tensor(port["index"]) for port in lite.get_output_details()])
        return results

    def check(self, *outputs, steps=None, kernels=OPTIMISED, tolerance=1e-5, off_by=0):
        """Assert that the import is valid and equals LiteRT, optimised or not; return the model.

        Floats may differ by ``tolerance`` of the largest, and integers by ``off_by``.
        """
        self.returns(*outputs)
        steps = steps or [self.feed]
        expected, model = self.litert(steps, kernels), self.translate().model
        assert_valid(model)
        for optimise in (False, True):
            for got, wanted in zip(run_steps(model, steps, optimise), expected, strict=True):
                for actual, right in zip(got, wanted, strict=False):
                    assert_close(actual, right, tolerance, off_by)
        return model

    def _operand(self, given):
        if given is None:
            return -1
        return given if isinstance(given, int) else self.const(given)


def check_op(name, inputs, constants=(), options=None, outputs=None, **settings):
    """Check one operator whose first operands are fed, and whose others are constant."""
    net = Net()
    operands = [*map(net.input, inputs), *constants]
    return net.check(net.op(name, operands, options, outputs), **settings)


def run_steps(model, steps, optimise=False):
    """Run an imported model from a fresh start, feeding its state back; return all outputs."""
    ports = list(model.graph.inputs)
    state = [
        np.zeros([size if isinstance(size, int) else 1 for size in port.shape], port.dtype.numpy())
        for port in ports[len(steps[0]) :]
    ]
    results = []
    for step in steps:
        arrays = [*map(_carried, step), *state]
        results.append(
            run(model, {p.name: a for p, a in zip(ports, arrays, strict=True)}, optimise)
        )
        state = results[-1][len(results[-1]) - len(state) :]
    return results


def assert_close(actual, expected, tolerance=1e-5, off_by=0):
    expected = _carried(expected)
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    if expected.dtype.kind == "f":
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)
    elif off_by:
        np.testing.assert_allclose(actual.astype(np.int64), expected, rtol=0, atol=off_by)
    else:
        np.testing.assert_array_equal(actual, expected)


def integers(*shape, dtype=np.int8, low=None, high=None, seed=0):
    """Return seeded integers from ``low`` to ``high``, by default over the whole type."""
    low = np.iinfo(dtype).min if low is None else low
    high = np.iinfo(dtype).max if high is None else high
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype, endpoint=True)


def _carried(array):
    """Return LiteRT's array in the form that the ONNX model has."""
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    if array.dtype.kind in "SO":
        return np.array([text.decode() for text in array.ravel()], object).reshape(array.shape)
    return array


def _array(contents):
    """Python numbers become TFLite's usual types."""
    if isinstance(contents, np.ndarray | np.generic):
        return np.asarray(contents)
    array = np.asarray(contents)
    if array.dtype.kind == "i" or not array.size:
        return array.astype(np.int32)
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def _bytes(array):
    if array.dtype.kind != "S":
        return array.tobytes()
    texts = array.ravel().tolist()
    offsets = 4 * (len(texts) + 2) + np.cumsum([0, *map(len, texts)])
    return np.array([len(texts), *offsets], np.int32).tobytes() + b"".join(texts)


def _type_name(dtype):
    if isinstance(dtype, str):
        return dtype
    return "STRING" if np.dtype(dtype).kind == "S" else np.dtype(dtype).name.upper()


def _set_options(operator, options):
    if isinstance(options, dict):
        options = bytes(flexbuffers.Dumps(options))
    kind = type(options).__name__.removesuffix("T")
    if isinstance(options, bytes):
        operator.customOptions = list(options)
    elif hasattr(schema.BuiltinOptions, kind):
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
        operator.builtinOptions = options
    elif options is not None:
        operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, kind)
        operator.builtinOptions2 = options
