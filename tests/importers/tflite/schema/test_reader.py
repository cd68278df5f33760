"""Files that are damaged, too large, or made for something else."""

import subprocess
import sys

import numpy as np
import pytest

from onnxfit.errors import InputError, OnnxfitError, UnsupportedError
from onnxfit.importers.tflite import translate_tflite
from onnxfit.importers.tflite.schema import reader
from tests.importers.tflite.flatbuffer import Net, integers, schema
from tests.support import as_proto, normal


def varied_net():
    """Return a model with most kinds of table in it."""
    net = Net()
    x = net.input(integers(1, 6, 6, 2), quant=(0.1, 1), dynamic=[0])
    weights = net.const(integers(4, 3, 3, 2), quant=([0.1] * 4, 0, 0))
    y = net.op("CONV_2D", [x, weights, [1, 2, 3, 4]], schema.Conv2DOptionsT(0, 2, 2, 3))
    y = net.op("RESIZE_NEAREST_NEIGHBOR", [y, [5, 4]], schema.ResizeNearestNeighborOptionsT())
    y = net.op("STRIDED_SLICE", [y, [0, 1], [1, 3], [1, 1]], schema.StridedSliceOptionsT(1, 1))
    y = net.op("RESHAPE", [y], schema.ReshapeOptionsT([-1, 2, 2]))
    rows = schema.SparseIndexVector.Uint8Vector, schema.Uint8VectorT([0, 1, 2])
    columns = schema.SparseIndexVector.Uint8Vector, schema.Uint8VectorT([1, 0])
    levels = [schema.DimensionMetadataT(0, 2), schema.DimensionMetadataT(1, 0, *rows, *columns)]
    sparse = net.const(
        normal(2), shape=(2, 2), sparsity=schema.SparsityParametersT([0, 1], [], levels)
    )
    y = net.op("ADD", [net.op("DEQUANTIZE", [y], outputs=np.float32), net.op("DENSIFY", [sparse])])
    net.returns(y)
    ports = [[schema.TensorMapT(name, index)] for name, index in (("x", x), ("y", y))]
    net.model.signatureDefs = [schema.SignatureDefT(*ports, "serving_default")]
    return net


def test_a_file_cut_short_anywhere_is_refused(tmp_path):
    content, path = varied_net().content(), tmp_path / "short.tflite"
    for length in range(8, len(content) - 8, 7):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match="damaged or cut short"):
            translate_tflite(path)


@pytest.mark.filterwarnings("error")
def test_mutated_files_convert_or_get_one_of_our_errors(tmp_path):
    content, path = varied_net().content(), tmp_path / "mutant.tflite"
    random, refused = np.random.default_rng(0), 0
    for _ in range(1500):
        mutant = np.frombuffer(content, np.uint8).copy()
        places = random.integers(len(mutant), size=random.integers(1, 4))
        mutant[places] = random.choice([0, 1, 2, 127, 128, 255, random.integers(256)], len(places))
        path.write_bytes(mutant.tobytes())
        try:
            as_proto(translate_tflite(path).model)
        except OnnxfitError:
            refused += 1
    assert 300 < refused < 1400


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>"])
def test_another_format(content, tmp_path):
    (path := tmp_path / "other.tflite").write_bytes(content)
    with pytest.raises(InputError, match="not a TFLite model"):
        translate_tflite(path)


def test_a_huge_declared_size():
    net = Net()
    net.graph.inputs.append(x := net.tensor(shape=[1 << 20] * 3))
    net.returns(net.op("RELU", [x]))
    with pytest.raises(InputError, match="declares over"):
        net.translate()


def test_weights_shorter_than_their_shape():
    net = Net()
    net.returns(net.op("ADD", [net.input(normal(9)), net.const(normal(8), shape=[9])]))
    with pytest.raises(InputError, match="needs 36 bytes, and has 32"):
        net.translate()


def test_stripped_weights():
    net = Net()
    net.returns(net.op("ADD", [net.input(normal(9)), net.tensor(shape=[9], name="bias")]))
    with pytest.raises(InputError, match="nothing computes the tensor 'bias'"):
        net.translate()


def test_too_many_entries(monkeypatch):
    monkeypatch.setattr(reader, "MOST_ENTRIES", 30)
    with pytest.raises(InputError, match="declares over 30"):
        varied_net().translate()


def test_a_subgraph_that_calls_itself():
    net = Net()
    options = schema.StableHLOCompositeOptionsT("again", net.index)
    net.returns(net.op("STABLEHLO_COMPOSITE", [net.input(normal(2))], options))
    with pytest.raises(InputError, match="call themselves"):
        net.translate()


def test_one_error_lists_every_missing_operator():
    net = Net()
    body = net.subgraph()
    body.returns(body.op("InnerOp", [body.input(normal(2))]))
    y = net.op("DELEGATE", [net.op("OuterOp", [net.input(normal(2))])])
    net.returns(net.op("STABLEHLO_COMPOSITE", [y], schema.StableHLOCompositeOptionsT("f", 1)))
    with pytest.raises(UnsupportedError, match="DELEGATE, InnerOp, OuterOp"):
        net.translate()


def test_an_edge_tpu_model():
    net = Net()
    net.returns(net.op("edgetpu-custom-op", [net.input(normal(2))], b"\0\1"))
    with pytest.raises(UnsupportedError, match=r"Edge TPU.*compiled from"):
        net.translate()


def test_without_litert(tmp_path):
    script = (
        "import pathlib, sys; sys.modules['ai_edge_litert'] = None;"
        "from onnxfit.importers.tflite import translate_tflite;"
        "translate_tflite(pathlib.Path(sys.argv[1]))"
    )
    command = [sys.executable, "-c", script, varied_net().save(tmp_path / "net.tflite")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "MissingRuntimeError" in done.stderr
    assert "pip install ai-edge-litert" in done.stderr
