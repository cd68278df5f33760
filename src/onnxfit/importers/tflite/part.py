"""The part of a file that ``--signature``, ``--inputs`` and ``--outputs`` choose."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from onnxfit.errors import InputError, UsageError
from onnxfit.importers.tflite.schema.model import Model, Operator, Signature, Subgraph, Tensor
from onnxfit.options import Options, listing, matching

_DEFAULT_SIGNATURE = "serving_default"
_WRITERS = frozenset({"ASSIGN_VARIABLE", "CALL_ONCE", "HASHTABLE_IMPORT"})


@dataclass(frozen=True)
class Part:
    """Inputs and outputs by their ONNX names, in order, and the operators between them."""

    subgraph: int
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    operators: Sequence[Operator]

    def is_all_of(self, model: Model) -> bool:
        """Say whether this is the main subgraph as it stands."""
        main = model.subgraphs[0]
        ours = [*self.inputs.values()], [*self.outputs.values()], len(self.operators)
        return ours == ([*main.inputs], [*main.outputs], len(main.operators))


def choose_part(model: Model, options: Options) -> Part:
    signature = _choose_signature(model, options.signature)
    subgraph = model.subgraphs[signature.subgraph]
    taken: set[str] = set()
    inputs = _named(subgraph.inputs, signature.inputs, "input", taken)
    outputs = _named(subgraph.outputs, signature.outputs, "output", taken)
    operators = subgraph.operators
    if options.inputs or options.outputs:
        inner = {tensor.name: tensor for op in operators for tensor in op.outputs}
        own = {tensor.name: tensor for tensor in subgraph.inputs}
        chosen = _matches("--inputs", options.inputs, inputs, inner | own)
        outputs = _matches("--outputs", options.outputs, outputs, inner) or outputs
        operators, needed = _between(model, subgraph, list(chosen.values()), outputs)
        if chosen and (lost := [n for n, t in inputs.items() if t in needed]):
            raise UsageError(f"the outputs also depend on {listing(lost)}; add that to --inputs")
        inputs = chosen or {name: tensor for name, tensor in inputs.items() if tensor in needed}
        if both := [name for name in outputs if name in inputs]:
            raise UsageError(f"--inputs and --outputs both name {listing(both)}")
    if not outputs:
        raise InputError(f"{model.path} has no outputs; name some tensors with --outputs")
    return Part(signature.subgraph, inputs, outputs, operators)


def called_operators(model: Model, operators: Sequence[Operator]) -> list[Operator]:
    """Return some operators, and those of every subgraph that they lead to."""
    found, seen = list(operators), set()
    for operator in found:
        for index in operator.subgraphs:
            if index not in seen:
                seen.add(index)
                found.extend(model.subgraphs[index].operators)
    return found


def signature_name(signatures: Collection[str], name: str | None) -> str | None:
    """Return the signature that ``--signature`` names, or the default or only one, if any."""
    if name is not None:
        found = matching("--signature", name, signatures)
    else:
        found = [_DEFAULT_SIGNATURE] if _DEFAULT_SIGNATURE in signatures else list(signatures)
    if len(found) > 1:
        raise UsageError(f"choose one of the model's signatures with --signature: {listing(found)}")
    return found[0] if found else None


def _choose_signature(model: Model, name: str | None) -> Signature:
    chosen = signature_name(model.signatures, name)
    return Signature(0, {}, {}) if chosen is None else model.signatures[chosen]


def _named(
    tensors: Sequence[Tensor], signature: Mapping[str, Tensor], kind: str, taken: set[str]
) -> dict[str, Tensor]:
    """Name tensors as the signature does. One may have several names, and a name only one."""
    aliases: dict[Tensor, list[str]] = {}
    for name, tensor in signature.items():
        aliases.setdefault(tensor, []).append(name)
    by_name = {}
    for index, tensor in enumerate(tensors):
        name = (aliases[tensor].pop(0) if aliases.get(tensor) else tensor.name) or kind
        while name in taken:
            name = f"{name}_{index}"
        taken.add(name)
        by_name[name] = tensor
    return by_name


def _matches(
    flag: str, globs: Sequence[str], own: Mapping[str, Tensor], others: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    candidates = {**own, **others, **own}  # The model's own come first in messages, and win.
    candidates.pop("", None)
    chosen: dict[Tensor, str] = {}
    for glob in globs:
        for name in matching(flag, glob, candidates):
            chosen.setdefault(candidates[name], name)
    return {name: tensor for tensor, name in chosen.items()}


def _between(
    model: Model, subgraph: Subgraph, given: Sequence[Tensor], outputs: Mapping[str, Tensor]
) -> tuple[list[Operator], set[Tensor | None]]:
    """Return the operators that outputs depend on, and the tensors they need but are not given."""

    def uses(operator: Operator, names: frozenset[str]) -> bool:
        return any(inner.name in names for inner in called_operators(model, [operator]))

    def walk(keep_writers: bool) -> tuple[list[Operator], set[Tensor | None]]:
        needed: set[Tensor | None] = {t for t in outputs.values() if t not in given}
        kept = []
        for operator in reversed(subgraph.operators):
            if needed.intersection(operator.outputs) or (keep_writers and uses(operator, _WRITERS)):
                kept.append(operator)
                needed.update(set(operator.inputs).difference(given))
        return kept[::-1], needed

    operators, needed = walk(keep_writers=False)
    readers = frozenset({"VAR_HANDLE", "HASHTABLE"})
    if any(uses(operator, readers) for operator in operators):
        return walk(keep_writers=True)
    return operators, needed
