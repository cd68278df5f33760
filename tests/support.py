"""Small models from ONNX text, and a runner that owes nothing to the product's own."""

from collections import Counter

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import onnxruntime as ort

from onnxfit.graph.normalize import normalize


def proto(text, weights=None, opset=18, domains=None):
    """Parse ``(float[2] x) => (float[2] y) { ... }``, with arrays as its initializers."""
    imports = ", ".join(f'"{d}": {v}' for d, v in {"": opset, **(domains or {})}.items())
    version = max(4, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))
    model = onnx.parser.parse_model(f"<ir_version: {version}, opset_import: [{imports}]> g {text}")
    for name, array in (weights or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def parse(text, weights=None, opset=18, domains=None):
    """As ``proto``, but as the passes get it: sorted, named, typed, with no Constant nodes."""
    model = ir.from_proto(proto(text, weights, opset, domains))
    normalize(model)
    return model


def as_proto(model):
    if isinstance(model, ir.Model):
        return ir.to_proto(model)
    return model if isinstance(model, onnx.ModelProto) else onnx.load(model)


def run(model, feed, optimise=False):
    """Run a path, ModelProto or ir.Model on ONNX Runtime's CPU provider; return a list."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    content = as_proto(model).SerializeToString()
    return ort.InferenceSession(content, options, ["CPUExecutionProvider"]).run(None, feed)


def assert_valid(model):
    onnx.checker.check_model(as_proto(model), full_check=True)


def op_counts(model):
    """Count the operators of a path, ModelProto or ir.Model, nested ones too."""
    graph = model.graph if isinstance(model, ir.Model) else ir.from_proto(as_proto(model)).graph
    return Counter(node.op_type for node in graph.all_nodes())


def normal(*shape, std=1.0, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, std, shape).astype(np.float32)


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30))


def save(folder, text, weights=None, name="model.onnx", **keywords):
    """Write ``proto(text, weights)`` into a folder, and return its path."""
    onnx.save(proto(text, weights, **keywords), folder / name)
    return folder / name


def dense_model(folder, width=64, name="model.onnx"):
    """Write a two-layer network with a dynamic batch."""
    text = f"""(float[N,{width}] x) => (float[N,{width}] y) {{
        [first] h = MatMul(x, w)
        [active] a = Tanh(h)
        [second] y = MatMul(a, w2)
    }}"""
    weights = {k: normal(width, width, std=width**-0.5, seed=n) for n, k in enumerate(("w", "w2"))}
    return save(folder, text, weights, name)


def run_in_numpy(model, feed):
    """Run with ONNX's reference evaluator, whose 16-bit arithmetic is real."""
    from onnx.reference import ReferenceEvaluator

    with np.errstate(all="ignore"):
        return ReferenceEvaluator(as_proto(model)).run(None, feed)


def node_types(result):
    return {node.name: node.dtype for node in result.nodes}
