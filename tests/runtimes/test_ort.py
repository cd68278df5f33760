import errno
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from onnxfit.files.onnx_writer import write_onnx
from onnxfit.graph.builder import Builder
from onnxfit.graph.tensors import MappedTensor, recast
from onnxfit.options import Options
from onnxfit.runtimes.ort import OnnxRuntime
from tests.support import parse


@pytest.fixture
def runtime(tmp_path):
    with OnnxRuntime(Options().limits, tmp_path) as opened:
        yield opened


@pytest.fixture
def weights(tmp_path):
    """Every float16, the points halfway between them, and the neighbours of those."""
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values = np.concatenate([values, -values, [np.inf, 1e-45, 3e38]], dtype=np.float32)
    (path := tmp_path / "weights").write_bytes(b"odd" + values.tobytes())
    return MappedTensor(path, 3, ir.DataType.FLOAT, values.shape)


@pytest.mark.parametrize("external_data", ["never", 600_000])
def test_it_narrows_weights_to_the_bits_that_numpy_does(runtime, weights, external_data, tmp_path):
    model, calls = parse("(float x) => (float y) { y = Relu(x) }"), []
    for factor in (1, 0.25, 0.3):
        Builder(model).const(recast(weights, ir.DataType.FLOAT16, factor))

    def narrower(path, jobs):
        calls.extend(jobs)
        runtime.narrow(path, jobs)

    path = tmp_path / "model.onnx"
    by_numpy = [file.read_bytes() for file in write_onnx(model, path, external_data)]
    assert [f.read_bytes() for f in write_onnx(model, path, external_data, narrower)] == by_numpy
    assert len(calls) == 3


def test_a_source_that_shrank_is_an_error(runtime, weights, tmp_path):
    (result := tmp_path / "result").touch()
    with pytest.raises(OSError, match="shrank"):
        runtime.narrow(result, [(str(weights.path), 3, weights.size + 1, 1.0, 0)])


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_the_system_s_own_error(runtime, weights):
    with pytest.raises(OSError) as raised:
        runtime.narrow(Path("/dev/full"), [(str(weights.path), 3, weights.size, 1.0, 0)])
    assert raised.value.errno == errno.ENOSPC
