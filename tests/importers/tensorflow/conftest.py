from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from onnxfit.importers.source import Workspace
from onnxfit.importers.tensorflow.importer import import_with
from onnxfit.importers.tensorflow.runner import TensorFlow
from onnxfit.importers.tensorflow.sources import describe
from onnxfit.options import Options
from onnxfit.runtimes.ort import OnnxRuntime
from tests.support import assert_valid, op_counts, relative_error, run


class Imported:
    """An imported model, which is held against TensorFlow's own answers."""

    def __init__(self, source):
        assert_valid(source.model)
        self.source, self.operators = source, op_counts(source.model)
        self.inputs = [port.name for port in source.model.graph.inputs]
        self.outputs = [port.name for port in source.model.graph.outputs]

    def run(self, *arrays):
        return run(self.source.model, dict(zip(self.inputs, arrays, strict=False)))

    def check_nodes(self, *arrays):
        return self.source.reference.check_layers([dict(zip(self.inputs, arrays, strict=False))])

    def assert_gives(self, expected, *arrays, tolerance=1e-5):
        """Both the model and the reference must give what the caller computed."""
        expected = expected if isinstance(expected, list | tuple) else [expected]
        (answers,) = self.source.reference.run([dict(zip(self.inputs, arrays, strict=False))]).steps
        for name, actual, wanted in zip(self.outputs, self.run(*arrays), expected, strict=True):
            wanted = np.asarray(wanted)
            if wanted.dtype.kind == "c":
                wanted = np.stack([wanted.real, wanted.imag], -1)
            if actual.dtype == object:
                texts = [bytes(text).decode() for text in wanted.flat]
                assert (list(actual.flat), actual.shape) == (texts, wanted.shape), name
                continue
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), name
            assert relative_error(actual, wanted) <= tolerance, name
            assert relative_error(answers[name], wanted) <= tolerance, name


@pytest.fixture(scope="session")
def tf():
    return pytest.importorskip("tensorflow", reason="needs the extra 'tensorflow'")


@pytest.fixture(scope="session", params=["keras", "tf_keras"])
def keras(request, tf):
    return pytest.importorskip(request.param, reason="needs the extra 'tensorflow'")


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    with (
        ExitStack() as cleanup,
        OnnxRuntime(Options().limits, tmp_path_factory.mktemp("ort")) as runtime,
    ):
        yield lambda **options: Workspace(
            Options.from_keywords(options), tmp_path_factory.mktemp("scratch"), cleanup, runtime
        )


@pytest.fixture(scope="session")
def imported(tf, workspace):
    """Import through one child for all tests, since TensorFlow takes seconds to start."""

    def load(source, **options):
        place = workspace(**options)
        return Imported(import_with(child, describe(source, place), place))

    with TensorFlow(workspace()) as child:
        yield load


@pytest.fixture(scope="session")
def traced(tf, imported):
    """Import a Python function. Each input is a shape of floats, or a shape and a type."""

    def load(function, *inputs, **options):
        specs = [
            tf.TensorSpec(*(given if isinstance(given, tuple) else (given,)), name=f"x{index}")
            for index, given in enumerate(inputs)
        ]
        return imported(tf.function(function, specs, autograph=False), **options)

    return load


@pytest.fixture(scope="session")
def same(tf, traced):
    """Hold a function to TensorFlow on some samples, with dynamic sizes and with the first's."""

    def check(function, *samples, dynamic=(0,), tolerance=1e-5):
        def flat(*arrays):
            return tf.nest.flatten(function(*arrays), expand_composites=True)

        def specs(free):
            shapes = ([None if i in free else n for i, n in enumerate(a.shape)] for a in samples[0])
            return zip(shapes, (tf.constant(a).dtype for a in samples[0]), strict=True)

        for free, fitting in (((), samples[:1]), (dynamic, samples))[: 1 + bool(dynamic)]:
            result = traced(flat, *specs(free))
            for arrays in fitting:
                result.assert_gives(flat(*map(tf.constant, arrays)), *arrays, tolerance=tolerance)
            assert result.check_nodes(*fitting[-1]) is not None
        return result

    return check


@pytest.fixture
def old_graph(tf):
    """Build loops and branches from Switch and Merge nodes, as TensorFlow 1 did."""

    @contextmanager
    def opened():
        tf.compat.v1.disable_control_flow_v2()
        try:
            with tf.Graph().as_default() as graph:
                yield graph
        finally:
            tf.compat.v1.enable_control_flow_v2()

    return opened


@pytest.fixture
def frozen(tf, old_graph, tmp_path):
    def write(build, name="graph.pb"):
        with old_graph() as graph:
            build(tf.compat.v1)
        tf.io.write_graph(graph, str(tmp_path), name, as_text=name.endswith("txt"))
        return tmp_path / name

    return write
