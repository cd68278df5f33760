"""TensorFlow 1's tensor arrays as tensor lists.

An array is a handle, beside a number called its flow that orders the operators on it. A list
travels along the same edges as that flow.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from .scopes import Node, Scope, make_node, operands

_LIST_OPERATORS = {
    "TensorArrayWriteV3": "TensorListSetItem",
    "TensorArrayScatterV3": "TensorListScatterIntoExistingList",
    "TensorArrayReadV3": "TensorListGetItem",
    "TensorArrayGatherV3": "TensorListGather",
    "TensorArrayConcatV3": "TensorListConcat",
    "TensorArraySplitV3": "TensorListSplit",
    "TensorArraySizeV3": "TensorListLength",
}
_CARRIERS = ("Enter", "Exit", "Identity", "Merge", "NextIteration", "Switch")


def arrays_to_lists(scope: Scope) -> None:
    arrays = [node for node in scope.nodes.values() if node.op == "TensorArrayV3"]
    if not arrays:
        return
    moved = {}
    for array in arrays:
        name, sizes = array.name, _declared_sizes(array)
        given = [scope.add_constant(f"{name}/sizes", sizes), array.input[0]]
        types = {"element_dtype": array.attr["dtype"], "shape_type": tf.int32}
        moved[f"{name}:0"] = scope.add_constant(f"{name}/handle", np.int32(0))
        moved[f"{name}:1"] = scope.put(make_node("TensorListReserve", name, given, **types))
    scope.rewire(lambda tensor: moved.get(tensor, tensor))
    grows = any(array.attr["dynamic_size"].b for array in arrays)
    lists = [f"{array.name}:0" for array in arrays]
    for node in list(scope.nodes.values()):
        if (op := _LIST_OPERATORS.get(node.op)) is None:
            continue
        _, *given, flow = operands(node)
        kinds = [node.attr[key] for key in ("T", "dtype") if key in node.attr]
        settings = {"element_dtype": kinds[0]} if kinds else {}
        if op == "TensorListScatterIntoExistingList":
            given.reverse()
        elif op == "TensorListSetItem":
            settings["resize_if_index_out_of_bounds"] = grows
        elif op in ("TensorListGetItem", "TensorListGather"):
            given.append(scope.add_constant(f"{node.name}/sizes", _declared_sizes(node)))
        if op == "TensorListSplit":  # It makes a new list, and takes a shape second.
            given.insert(1, scope.add_constant(f"{node.name}/sizes", np.int32(-1)))
        else:
            given.insert(0, flow)
        result = scope.put(make_node(op, node.name, given, **settings))
        if "T" in node.attr:
            lists.append(result)
    _retype_carriers(scope, lists)


def _declared_sizes(node: Node) -> Any:
    shape = tf.TensorShape(
        node.attr["element_shape"].shape if "element_shape" in node.attr else None
    )
    sizes = -1 if shape.rank is None else [-1 if size is None else size for size in shape]
    return np.array(sizes, np.int32)


def _retype_carriers(scope: Scope, lists: list[str]) -> None:
    readers = scope.readers()
    while lists:
        for node in readers.get(lists.pop(), []):
            if node.op in _CARRIERS and node.attr["T"].type != tf.variant.as_datatype_enum:
                node.attr["T"].type = tf.variant.as_datatype_enum
                lists += [f"{node.name}:{index}" for index in range(1 + (node.op == "Switch"))]
