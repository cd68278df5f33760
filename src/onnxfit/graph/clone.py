"""Copying a model's graph while sharing its weights, types, shapes and attributes.

Passes replace those and never edit them. onnx_ir's own clone copies them, and takes three times as
long, which the search would pay in every round.
"""

import onnx_ir as ir

from onnxfit.graph.scopes import read_values, subgraphs


def clone(model: ir.Model) -> ir.Model:
    """Copy a sorted model that has no functions."""
    return with_graph(model, _graph(model.graph, {None: None}))


def clone_node(node: ir.Node, name: str) -> ir.Node:
    """Copy a node with its bodies, reading what it reads. The copy is in no graph yet."""
    outer: dict[ir.Value | None, ir.Value | None] = {value: value for value in read_values(node)}
    outputs = [
        ir.Value(name=value.name and f"{name}:{index}", type=value.type)
        for index, value in enumerate(node.outputs)
    ]
    attributes = _attributes(node, {None: None, **outer})
    return ir.Node(node.domain, node.op_type, node.inputs, attributes, outputs=outputs, name=name)


def with_graph(model: ir.Model, graph: ir.Graph) -> ir.Model:
    """Return a model with the same header around another graph."""
    return ir.Model(
        graph,
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        domain=model.domain,
        model_version=model.model_version,
        doc_string=model.doc_string,
        metadata_props=dict(model.metadata_props),
    )


def _graph(graph: ir.Graph, copies: dict[ir.Value | None, ir.Value | None]) -> ir.Graph:
    def copy(value: ir.Value) -> ir.Value:
        if (found := copies.get(value)) is None:
            found = copies[value] = ir.Value(
                name=value.name,
                shape=value.shape,
                type=value.type,
                doc_string=value.doc_string,
                const_value=value.const_value,
                metadata_props=dict(value.metadata_props) or None,
            )
            if value.type is None:
                found.meta.update(value.meta)  # A map keeps its type there.
        return found

    inputs, initializers = (
        list(map(copy, graph.inputs)),
        list(map(copy, graph.initializers.values())),
    )
    nodes = [
        ir.Node(
            node.domain,
            node.op_type,
            [copies[value] for value in node.inputs],
            _attributes(node, copies),
            outputs=list(map(copy, node.outputs)),
            name=node.name,
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props) or None,
        )
        for node in graph
    ]
    result = ir.Graph(
        inputs,
        list(map(copy, graph.outputs)),
        nodes=nodes,
        initializers=initializers,
        doc_string=graph.doc_string,
        opset_imports=dict(graph.opset_imports),
        name=graph.name,
        metadata_props=dict(graph.metadata_props),
    )
    result.meta.update(graph.meta)
    return result


def _attributes(node: ir.Node, copies: dict[ir.Value | None, ir.Value | None]) -> list[ir.Attr]:
    given = list(node.attributes.data.values())
    if not subgraphs(node):
        return given
    return [
        ir.AttrGraph(each.name, _graph(each.value, copies))
        if each.type is ir.AttributeType.GRAPH
        else each
        for each in given
    ]
