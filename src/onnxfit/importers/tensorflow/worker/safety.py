"""Which operators do more than compute: they run Python, or reach files or the network."""

import re
from typing import Any

from .scopes import Node, definition

# TensorFlow marks most operators with an outside effect as stateful, but not these.
_UNMARKED = re.compile(
    r"Abort|Debug.*|GenerateVocabRemapping|ImmutableConst|InitializeTableFromTextFile"
    r"|MatchingFiles|PyFuncStateless|ReadFile|Reader.*|.*Dataset.*|_.*"
    r"|MlirPassthroughOp|XlaCallModule|XlaCustomCall.*"
)
# Stateful operators whose state is in the process's own memory. Any other is taken as unsafe.
_CONTAINED = re.compile(
    r"Assert|Case|If|While|StatefulPartitionedCall|CheckNumerics(V2)?|Empty|DeepCopy|DeviceIndex"
    r"|GuaranteeConst|Print(V2)?|DisableCopyOnRead|Var.*|(Read|Assign(Add|Sub)?)VariableOp|Resource.*"
    r"|Random.*|Rng.*|Stateful.*(Normal|Uniform).*|StatelessRandomGetAlg|Multinomial|.*Normal"
    r"|TensorArray.*|Stack.*|.*HashTable.*|LookupTable.*|InitializeTableV2|CudnnRNN.*"
    r"|(Padding)?FIFOQueue.*|Queue.*|Iterator(V2|GetNext)?"
)
# Attributes that can name a file or an address, and the values by which they name none.
_PLACE = re.compile(
    r"descriptor_source|output_stream|debug_ops_spec|(.*_)?(file|filename|path|dir|url)s?(_.*)?"
)
_NOWHERE = re.compile(rb"|local://|bytes://.*|stdout|stderr|log\(\w+\)", re.S)


def is_unsafe(node: Node) -> bool:
    given = [node.attr[name] for name in _places(node.op) if name in node.attr]
    return _has_effect(node.op) or not all(map(_is_nowhere, given))


def may_be_unsafe(op: str) -> bool:
    """Say whether an operator is unsafe with any attributes at all."""
    return _has_effect(op) or bool(_places(op))


def _has_effect(op: str) -> bool:
    known = definition(op)
    if known is None:
        return False
    return bool((known.is_stateful and not _CONTAINED.fullmatch(op)) or _UNMARKED.fullmatch(op))


def _places(op: str) -> list[str]:
    attributes = getattr(definition(op), "attr", ())
    return [
        each.name for each in attributes if "string" in each.type and _PLACE.fullmatch(each.name)
    ]


def _is_nowhere(value: Any) -> bool:
    # A placeholder takes its text from whoever calls the function.
    return not value.placeholder and all(map(_NOWHERE.fullmatch, (value.s, *value.list.s)))
