"""Names that are unique across all of a model's scopes."""

import onnx_ir as ir

from onnxfit.graph.scopes import all_nodes, all_values


class _Names:
    def __init__(self, taken: set[str]) -> None:
        self.taken = taken
        self.counts: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self.taken:
            self.counts[hint] = self.counts.get(hint, 0) + 1
            name = f"{hint}_{self.counts[hint]}"
        self.taken.add(name)
        return name


def name_of(item: ir.Node | ir.Value) -> str:
    """Return a name as a plain string."""
    return item.name or ""


def fresh_name(model: ir.Model, hint: str) -> str:
    """Reserve a name that no node or value of the model has had."""
    if "names" not in model.meta:
        items: list[ir.Node | ir.Value] = [*all_nodes(model.graph), *all_values(model.graph)]
        model.meta["names"] = _Names({"", *map(name_of, items)})
    names: _Names = model.meta["names"]
    return names.fresh(hint)


def make_names_unique(model: ir.Model) -> None:
    """Name every node, and rename repeats. Inputs, outputs and first comers keep their names."""
    graph = model.graph
    values = dict.fromkeys([*graph.inputs, *graph.outputs, *all_values(graph)])
    nodes = all_nodes(graph)
    names = model.meta["names"] = _Names({"", *map(name_of, values), *map(name_of, nodes)})
    for items in (values, nodes):
        seen = {""}
        for item in items:
            if name_of(item) in seen:
                kind = item.op_type if isinstance(item, ir.Node) else "value"
                item.name = names.fresh(item.name or kind)
            seen.add(name_of(item))
