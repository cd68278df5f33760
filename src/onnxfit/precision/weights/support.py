"""Which formats a target reads, found by packing a specimen and holding it to the profile."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfit.errors import UnsupportedError, UsageError
from onnxfit.graph.builder import Builder
from onnxfit.graph.floats import FLOAT
from onnxfit.graph.node_types import types_of
from onnxfit.graph.schemas import schema_of
from onnxfit.graph.tensors import recast
from onnxfit.passes.legalize import misfits
from onnxfit.precision.weights.find import Use, Weight
from onnxfit.precision.weights.formats import BITS, Format, Layout, RoundedTensor
from onnxfit.precision.weights.packing import VENDOR, pack
from onnxfit.precision.weights.rounding import round_matrix
from onnxfit.targets import Profile
from onnxfit.targets.profile import allows

_HALF = ir.DataType.FLOAT16
_BLOCK, _VENDOR_INT8_BLOCKS = 32, (64, 32)
_SPECIMEN = 128
_PER_ROW_OPSET, _HALF_SCALES_OPSET, _BLOCKS_OPSET, _BFLOAT16_OPSET = 13, 19, 21, 22


@dataclass(frozen=True)
class Support:
    profile: Profile
    fewest: str
    """The value of ``--weights``."""
    narrow: ir.DataType | None
    scratch: Path
    _known: dict[object, bool] = field(default_factory=dict)

    def opset(self, given: int | None) -> int:
        """Return the lowest opset that the result should have. Refuse what cannot be read."""
        profile, bits = self.profile, BITS[self.fewest]
        best = _HALF_SCALES_OPSET if self.narrow == _HALF else _PER_ROW_OPSET
        best = _BLOCKS_OPSET if bits < 8 else best
        best = min(
            _BFLOAT16_OPSET if self.narrow == ir.DataType.BFLOAT16 else best, profile.max_opset
        )

        def is_read(opset: int, bits: int = bits) -> bool:
            return self._first(bits, frozenset({Use.PRODUCT}), _SPECIMEN, opset) is not None

        if not is_read(best):
            other = "; it reads --weights int8" if is_read(best, 8) else ""
            raise UnsupportedError(f"{profile.name} cannot read {self.fewest} weights{other}")
        if given is not None and given < best and not is_read(given):
            raise UsageError(f"--weights {self.fewest} needs opset {best}, not --opset {given}")
        return best

    def formats(self, weight: Weight, opset: int) -> list[Format]:
        """Return the best that the target has for each number of bits, from the fewest up."""
        allowed = sorted(bits for bits in BITS.values() if bits >= BITS[self.fewest])
        found = (self._first(bits, frozenset(weight.uses), weight.depth, opset) for bits in allowed)
        return list(filter(None, found))

    def _first(self, bits: int, uses: frozenset[Use], depth: int, opset: int) -> Format | None:
        for format in self._wishes(bits, uses, depth) if opset >= _PER_ROW_OPSET else ():
            if (key := (format, uses, opset)) not in self._known:
                self._known[key] = all(self._reads(format, use, opset) for use in uses)
            if self._known[key]:
                return format
        return None

    def _wishes(self, bits: int, uses: frozenset[Use], depth: int) -> Iterator[Format]:
        profile, is_whole = self.profile, depth % _BLOCK == 0
        layouts = []
        is_listed = (VENDOR, "MatMulNBits") in profile.operators
        if profile.four_bit_kernels:
            is_listed &= bits == 4 and Use.LOOKUP not in uses
        if is_listed and is_whole and uses <= {Use.PRODUCT, Use.LOOKUP}:
            layouts.append(Layout.VENDOR)
        # ONNX Runtime's CPU provider dequantises anew on each run, unless that fuses with a MatMul.
        gains = Use.LOOKUP in uses or (profile.prefers_float32 and Use.PRODUCT not in uses)
        may_move = "int8-constants" not in profile.workarounds
        if gains and may_move and (bits == 8 or (is_whole and Use.PRODUCT not in uses)):
            layouts.append(Layout.ARITHMETIC)
        if bits == 8 or Use.LOOKUP not in uses:
            layouts.append(Layout.DEQUANTIZE)
        types = [_HALF, FLOAT] if self.narrow == _HALF else [FLOAT]
        copies = [True, False] if Use.PRODUCT in uses and may_move else [False]
        for layout, dtype, is_copied in itertools.product(layouts, types, copies):
            plain = Format(bits, _BLOCK, False, dtype, layout, profile.prefers_float32, is_copied)
            if bits == 8:
                blocks = _VENDOR_INT8_BLOCKS if layout is Layout.VENDOR else ()
                yield replace(plain, block=next((size for size in blocks if not depth % size), 0))
                continue
            # On WebGPU, GatherBlockQuantized takes only zero points that fill their bytes.
            if layout is not Layout.VENDOR or Use.LOOKUP not in uses or depth % (2 * _BLOCK) == 0:
                yield replace(plain, has_zero_point=True)
            if layout is not Layout.ARITHMETIC:
                yield plain

    def _reads(self, format: Format, use: Use, opset: int) -> bool:
        dtype, size = format.scale_type, _SPECIMEN
        matrix = np.sin(np.arange(size * size, dtype=np.float32)).reshape(size, size)
        rounded, _ = round_matrix(matrix, format, None, compensates=False)
        shape = (size, size, 1, 1) if use is Use.CONVOLUTION else (size, size)
        tensor = RoundedTensor(rounded, shape, use is Use.PRODUCT, self.scratch)
        kind = ir.TensorType(ir.DataType.INT32 if use is Use.LOOKUP else dtype)
        x = ir.Value(name="x", type=kind, shape=ir.Shape([1, *shape[1:]]))
        graph = ir.Graph([x], [], nodes=[], opset_imports={"": opset}, name="specimen")
        b = Builder(model := ir.Model(graph, ir_version=4))
        weight = b.const(recast(tensor, dtype))
        reader = {Use.PRODUCT: b.MatMul, Use.CONVOLUTION: b.Conv}.get(use, b.Add)
        for _ in range(2):  # A weight may be shared.
            graph.outputs.append(b.Gather(weight, x) if use is Use.LOOKUP else reader(x, weight))
        own = {misfit.cause for misfit in misfits(model, self.profile)}
        try:
            pack(model)
        except UnsupportedError:
            return False
        return own >= {misfit.cause for misfit in misfits(model, self.profile)} and all(
            allows(schema, types_of(node, schema))
            for node in graph
            if (schema := schema_of(model, node))
        )
