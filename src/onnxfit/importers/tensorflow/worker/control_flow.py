"""Inlining calls, and giving each loop and branch its bodies as scopes.

TensorFlow 1 has no bodies. Its Enter and Switch nodes let values into a region of the one graph,
and its Exit and Merge nodes let them out. Each such region becomes a While or an If.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import tensorflow as tf

from .scopes import (
    BRANCHES,
    LOOPS,
    Library,
    Node,
    Scope,
    Unconvertible,
    called,
    copy_node,
    make_node,
    needed,
    node_name,
    operands,
    origin,
    output_index,
    results,
)
from .tensor_arrays import arrays_to_lists

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_ON_REFERENCES = ("RefEnter", "RefExit", "RefIdentity", "RefMerge", "RefNextIteration", "RefSwitch")
_MOST_NODES, _MOST_NESTING = 2_000_000, 32

_Region = tuple[str, int | None]
"""A predicate and one of its two sides, or a loop's frame and None."""


def unfold(scope: Scope, library: Library, depth: int = 0) -> None:
    """Leave a graph with no calls and no cycles, in which each loop and branch has its bodies."""
    if depth > _MOST_NESTING:
        raise Unconvertible(f"its loops and branches nest more than {_MOST_NESTING} deep")
    inline(scope, library)
    scope.prune()
    arrays_to_lists(scope)
    for node in list(scope.nodes.values()):
        if node.op in _ON_REFERENCES:
            node.op = node.op.removeprefix("Ref")
        elif node.op == "PlaceholderWithDefault":
            scope.put(make_node("Identity", node.name, node.input, T=node.attr["dtype"]))
    if any(node.op == "Merge" for node in scope.nodes.values()):
        _Regions(scope).replace_outermost()
        scope.prune()
    for name, node in scope.nodes.items():
        if node.op in (*LOOPS, *BRANCHES) and name not in scope.bodies:
            functions = (library[function.name] for function in called(node))
            scope.bodies[name] = [Scope.from_function(each, library) for each in functions]
        for body in scope.bodies.get(name, ()):
            unfold(body, library, depth + 1)


def inline(scope: Scope, library: Library) -> None:
    """Put the body of each called function in the place of the call."""
    pending = list(scope.nodes.values())
    while pending:
        call = pending.pop()
        if call.op not in _CALLS and call.op not in library:
            continue
        if len(scope.nodes) > _MOST_NODES:
            raise Unconvertible(f"its functions recurse, or hold over {_MOST_NODES:,} nodes")
        function = library[call.attr["f"].func.name if call.op in _CALLS else call.op]
        pending += _splice(scope, call, Scope.from_function(function, library), library)


def _splice(scope: Scope, call: Node, body: Scope, library: Library) -> list[Node]:
    names = {}
    for name, node in body.nodes.items():
        # The names within say which layer a node is from, and those of calls say nothing.
        hint = name if "PartitionedCall" in call.name else f"{call.name}/{name}"
        names[name] = node.name = scope.fresh(hint)
        scope.put(node)

    def rename(reference: str) -> str:
        name = node_name(reference)
        return reference.replace(name, names[name], 1)

    body.rewire(rename)
    after = [reference for reference in call.input if reference.startswith("^")]
    for argument, given in zip(map(rename, body.inputs), operands(call), strict=False):
        node = scope.producer(argument)
        scope.put(make_node("Identity", node.name, [given, *after], T=node.attr["dtype"]))
    types = [dtype for _, dtype in results(call, library)]
    joined = make_node("IdentityN" if types else "NoOp", call.name, [*body.outputs, *after])
    if types:
        joined.attr["T"].list.type[:] = types
    scope.put(joined)
    return list(body.nodes.values())


class _Regions:
    """The TensorFlow 1 loops and branches that each node of a scope lies in."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._of: dict[str, frozenset[_Region]] = {}
        self._carried: dict[str, list[Node]] = {}
        """Each frame's Merge nodes, which read a value's start and then its next."""
        forward = dict(scope.nodes)
        for node in scope.nodes.values():
            if node.op == "Merge" and (frame := self._frame(operands(node)[0])):
                self._carried.setdefault(frame, []).append(node)
                forward[node.name] = make_node("Merge", node.name, operands(node)[:1])
        for node in needed(forward, forward):
            given = [self._around(tensor) for tensor in node.input]
            if node.op == "Merge":
                found = frozenset.intersection(*given[: len(operands(node))])
            else:
                found = frozenset().union(*given)
            if frame := self._frame(node.name):
                found |= {(frame, None)}
            elif node.op == "Exit":
                found -= {(self._frame(self._carrier(node.input[0])), None)}
            self._of[node.name] = found

    def replace_outermost(self) -> None:
        exits: dict[str, list[Node]] = {}
        merges = []
        for node in self._scope.nodes.values():
            if node.op == "Exit" and not self._of[node.name]:
                exits.setdefault(self._frame(self._carrier(node.input[0])), []).append(node)
            elif node.op == "Merge" and not self._of[node.name]:
                merges.append(node)
        # All are built before any is put in, since building reads the nodes as they were.
        built = [self._loop(frame, nodes) for frame, nodes in exits.items()]
        built += [self._branch(group) for group in self._groups(merges)]
        for ends in built:
            for node in ends:
                self._scope.put(node)

    def _frame(self, tensor: str) -> str:
        node = self._scope.producer(tensor)
        return str(node.attr["frame_name"].s.decode()) if node.op == "Enter" else ""

    def _carrier(self, tensor: str) -> str:
        """Return the Enter by which a value that a loop carries came in."""
        return origin(self._scope, tensor, ("Identity", "Switch", "Merge"))

    def _predicate(self, switch: Node) -> str | None:
        """Return what a Switch tests, unless that is whether a loop goes on."""
        predicate = origin(self._scope, switch.input[1], ("Identity",))
        return None if self._scope.producer(predicate).op == "LoopCond" else predicate

    def _around(self, reference: str) -> frozenset[_Region]:
        node = self._scope.producer(reference)
        if node.op == "Switch" and reference[0] != "^" and (predicate := self._predicate(node)):
            return self._of[node.name] | {(predicate, output_index(reference))}
        return self._of[node.name]

    def _loop(self, frame: str, exits: Sequence[Node]) -> list[Node]:
        scope, merges = self._scope, self._carried[frame]
        enters = [merge.input[0] for merge in merges]

        def argument(reference: str) -> str | None:
            node = scope.producer(reference)
            if self._frame(reference) == frame:
                return str(node.input[0])
            if node.op == "Switch" and not self._predicate(node):
                node = scope.producer(node.input[0])
            if node.op == "Merge" and node.input[0] in enters:
                return str(node.input[0])
            return None if (frame, None) in self._of[node.name] else reference

        switch = scope.producer(origin(scope, exits[0].input[0], ("Identity",)))
        test = scope.producer(origin(scope, switch.input[1], ("Identity",))).input[0]
        following = [scope.producer(merge.input[1]).input[0] for merge in merges]
        given, (body, condition) = self._bodies([following, [test]], argument, enters)
        body.outputs += body.inputs[len(enters) :]
        starts = [*(scope.producer(enter).input[0] for enter in enters), *given[len(enters) :]]
        name = self._add("While", frame, starts, [body, condition])
        places = [enters.index(self._carrier(node.input[0])) for node in exits]
        return [self._end(node, [f"{name}:{at}"]) for node, at in zip(exits, places, strict=True)]

    def _sides(self, merge: Node) -> tuple[str, list[str]]:
        """Return a Merge's predicate, and its inputs for false and for true."""
        given = operands(merge)
        for ordered in (given, given[::-1]) if len(given) == 2 else ():
            for predicate, side in self._around(ordered[0]):
                if side == 0 and (predicate, 1) in self._around(ordered[1]):
                    return predicate, ordered
        raise Unconvertible(f"its Merge node {merge.name!r} does not join two sides of one Switch")

    def _into_branch(self, predicate: str) -> Callable[[str], str | None]:
        def argument(reference: str) -> str | None:
            node = self._scope.producer(reference)
            if self._of[node.name] & {(predicate, 0), (predicate, 1)}:
                return None
            is_entrance = node.op == "Switch" and self._predicate(node) == predicate
            return node.input[0] if is_entrance else reference

        return argument

    def _groups(self, merges: Iterable[Node]) -> list[list[Node]]:
        """Join the Merge nodes that share some arithmetic, so that it is done once."""
        groups: list[tuple[set[str], list[Node]]] = []
        for merge in merges:
            predicate, given = self._sides(merge)
            inside = self._inside(given, self._into_branch(predicate), operands)
            names, members = {node.name for node in inside if node.op != "Const"}, [merge]
            for other in [group for group in groups if group[0] & names]:
                groups.remove(other)
                names, members = names | other[0], [*other[1], *members]
            groups.append((names, members))
        return [members for _, members in groups]

    def _branch(self, merges: Sequence[Node]) -> list[Node]:
        predicate, sides = self._sides(merges[0])[0], [self._sides(merge)[1] for merge in merges]
        roots = [[pair[side] for pair in sides] for side in (0, 1)]
        given, bodies = self._bodies(roots, self._into_branch(predicate), [])
        name = self._add("If", f"{merges[0].name}/If", [predicate, *given], bodies)
        ends = []
        for index, (merge, (_, if_true)) in enumerate(zip(merges, sides, strict=True)):
            # A Merge's second result is the position of the input that came.
            order = np.array([0, 1] if merge.input[1] == if_true else [1, 0], np.int32)
            first, second = (self._scope.add_constant(f"{name}/side", each) for each in order)
            position = self._scope.add("SelectV2", name, [predicate, second, first], T=tf.int32)
            ends.append(self._end(merge, [f"{name}:{index}", position]))
        return ends

    def _inside(
        self,
        roots: Iterable[str],
        argument: Callable[[str], str | None],
        reads: Callable[[Node], Iterable[str]] = lambda node: node.input,
    ) -> list[Node]:
        found: dict[str, Node] = {}
        pending = list(roots)
        for reference in pending:
            if (name := node_name(reference)) not in found and argument(reference) is None:
                found[name] = self._scope.nodes[name]
                pending += reads(found[name])
        return list(found.values())

    def _bodies(
        self,
        roots: Sequence[list[str]],
        argument: Callable[[str], str | None],
        first: Sequence[str],
    ) -> tuple[list[str], list[Scope]]:
        """Copy out what each list of roots needs. ``argument`` names what comes from outside."""
        inside = [self._inside(each, argument) for each in roots]
        read = [*(t for nodes in inside for node in nodes for t in operands(node))]
        read += [tensor for each in roots for tensor in each]
        given = list(dict.fromkeys([*first, *filter(None, map(argument, read))]))
        bodies = []
        for outputs, nodes in zip(roots, inside, strict=True):
            body = Scope({node.name: copy_node(node) for node in nodes}, [], outputs)
            for node in body.nodes.values():
                node.input[:] = [r for r in node.input if r[0] != "^" or argument(r) is None]
            types = [tf.as_dtype(self._scope.dtype(tensor)) for tensor in given]
            body.inputs = [body.add("Placeholder", "argument", dtype=each) for each in types]
            inner = dict(zip(given, body.inputs, strict=True))
            body.rewire(lambda tensor: inner.get(argument(tensor) or "", tensor))  # noqa: B023
            bodies.append(body)
        return given, bodies

    def _add(self, op: str, hint: str, inputs: list[str], bodies: list[Scope]) -> str:
        node = make_node(op, self._scope.fresh(hint), inputs)
        types = map(bodies[0].dtype, bodies[0].outputs)
        node.attr["T" if op == "While" else "Tout"].list.type[:] = types
        self._scope.put(node)
        self._scope.bodies[node.name] = bodies
        return str(node.name)

    def _end(self, old: Node, given: list[str]) -> Node:
        """Return what stands in for an Exit or a Merge, under its name."""
        self._scope.stands_for[given[0]] = f"{old.name}:0"
        node = make_node("IdentityN", old.name, given)
        node.attr["T"].list.type[:] = map(self._scope.dtype, given)
        return node
