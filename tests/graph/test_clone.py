import onnx
import onnx_ir as ir
import pytest

from onnxfit.files.onnx_reader import read_onnx
from onnxfit.graph.clone import clone
from onnxfit.graph.floats import set_element_type
from onnxfit.graph.normalize import normalize
from onnxfit.graph.scopes import NESTING, all_values
from tests.precision import traps


@pytest.mark.parametrize("name", ["loop_carried", "if_captures", "lstm_gru", "sequence_ops"])
def test_a_clone_is_equal_and_its_own(name, tmp_path):
    model = read_onnx(traps.save(name, tmp_path)[0]).model
    normalize(model)
    before, twin = ir.to_proto(model), clone(model)
    assert ir.to_proto(twin) == before
    for value in all_values(twin.graph):
        if value.dtype == ir.DataType.FLOAT:
            set_element_type(value, ir.DataType.FLOAT16)
    assert ir.to_proto(twin) != before
    assert ir.to_proto(model) == before


def test_every_standard_operator_that_holds_a_graph_is_known():
    schemas = [schema for schema in onnx.defs.get_all_schemas() if not schema.domain]
    graph = onnx.defs.OpSchema.AttrType.GRAPH
    assert {
        s.name for s in schemas if any(a.type == graph for a in s.attributes.values())
    } <= NESTING
