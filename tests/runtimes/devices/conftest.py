import itertools

import onnx
import pytest

from tests.runtimes import installed
from tests.support import proto


@pytest.fixture
def saved(tmp_path):
    """Write a model in ONNX text to a file whose path has a space and an accent."""
    numbers = itertools.count()

    def save(text, weights=None, opset=13):
        path = tmp_path / f"modèle {next(numbers)}.onnx"
        onnx.save(proto(text, weights, opset), path)
        return path

    return save


@pytest.fixture(scope="module")
def device(request):
    """The runtime that the test module names as RUNNER."""
    with installed.device(request.module.RUNNER) as opened:
        yield opened
