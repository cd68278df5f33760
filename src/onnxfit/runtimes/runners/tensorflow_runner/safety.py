"""Which operators do more than compute: they run Python, or reach files or the network."""

from __future__ import annotations

import re

from .scopes import Node, definition

# TensorFlow marks most operators with an outside effect as stateful, but not these.
_UNMARKED = re.compile(
    r"Abort|Debug.*|GenerateVocabRemapping|ImmutableConst|InitializeTableFromTextFile"
    r"|MatchingFiles|PyFuncStateless|ReadFile|Reader.*|.*Dataset.*|XlaCallModule|_.*"
)
# Stateful operators whose state is in the process's own memory. Any other is taken as unsafe.
_CONTAINED = re.compile(
    r"Assert|Case|If|While|StatefulPartitionedCall|CheckNumerics(V2)?|Empty|DeepCopy|DeviceIndex"
    r"|GuaranteeConst|Print|DisableCopyOnRead|Var.*|(Read|Assign(Add|Sub)?)VariableOp|Resource.*"
    r"|Random.*|Rng.*|Stateful.*(Normal|Uniform).*|StatelessRandomGetAlg|Multinomial|.*Normal"
    r"|TensorArray.*|Stack.*|.*HashTable.*|LookupTable.*|InitializeTableV2|CudnnRNN.*"
    r"|(Padding)?FIFOQueue.*|Queue.*|Iterator(V2|GetNext)?"
)


def is_unsafe(node: Node) -> bool:
    if node.op == "PrintV2":
        return "output_stream" in node.attr and node.attr["output_stream"].s.startswith(b"file:")
    known = definition(node.op)
    if known is None:
        return False
    stateful = known.is_stateful and not _CONTAINED.fullmatch(node.op)
    return bool(stateful or _UNMARKED.fullmatch(node.op))
