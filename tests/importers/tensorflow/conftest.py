from contextlib import ExitStack

import numpy as np
import pytest

from onnxfit.importers.source import Workspace
from onnxfit.importers.tensorflow.importer import import_with
from onnxfit.importers.tensorflow.runner import TensorFlow
from onnxfit.importers.tensorflow.sources import describe
from onnxfit.options import Options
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

    def assert_gives(self, expected, *arrays, tolerance=1e-5):
        """Both the model and the reference must give what the caller computed."""
        expected = expected if isinstance(expected, list | tuple) else [expected]
        (answers,) = self.source.reference.run([dict(zip(self.inputs, arrays, strict=False))]).steps
        for name, actual, wanted in zip(self.outputs, self.run(*arrays), expected, strict=True):
            wanted = np.asarray(wanted)
            if wanted.dtype.kind == "c":
                wanted = np.stack([wanted.real, wanted.imag], -1)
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
    with ExitStack() as cleanup:
        yield lambda **options: Workspace(
            Options.from_keywords(options), tmp_path_factory.mktemp("scratch"), cleanup, None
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
