"""Writing a profile by trying one-node models on a real runtime."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir import DataType

from onnxfit.commands.probe.specimens import at_opset, retyped, specimens
from onnxfit.errors import LimitError, RunnerError, UsageError
from onnxfit.graph.node_types import types_of
from onnxfit.graph.schemas import Schema, type_string
from onnxfit.options import Options
from onnxfit.passes.legalize.workarounds import workarounds_of
from onnxfit.runtimes.devices import Device, open_device
from onnxfit.targets import Profile, list_profiles, load_profile
from onnxfit.targets.compact import Types, Version, compact, versions_of
from onnxfit.targets.profile import Kernel, element_name, element_names, open_slots

_TRIED = (
    *(DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16, DataType.DOUBLE, DataType.BOOL),
    *(DataType.INT8, DataType.INT16, DataType.INT32, DataType.INT64),
    *(DataType.UINT8, DataType.UINT16, DataType.UINT32, DataType.UINT64),
    *(DataType.INT4, DataType.UINT4, DataType.FLOAT8E4M3FN, DataType.FLOAT8E5M2),
)
_SPECIMENS_TRIED = 4


def probe(name: str, options: Options, *, only: Collection[str] | None = None) -> Profile:
    """Find what the runtime of a target, or an ONNX Runtime execution provider, accepts.

    How the device computes is taken from the target's present profile, and so is each operator
    that has no specimen. ``only`` limits the probe to some operators.
    """
    base = _starting_point(name)
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="onnxfit-"))
        device = open_device(base, options, cleanup)
        prober = _Prober(device, base, Path(folder, "specimen.onnx"))
        prober.profile = base = replace(base, max_opset=prober.newest_opset())
        operators = dict(base.operators)
        for op_type in specimens() if only is None else only:
            options.progress(f"probing {op_type}")
            if any(map(_has_conditions, operators.get(("", op_type), ()))):
                continue
            if (kernels := prober.kernels(op_type)) is not None:
                operators["", op_type] = kernels
        versions = ", ".join(f"{package} {v}" for package, v in device.versions().items())
    if not base.accepts_unlisted:
        operators = {operator: kernels for operator, kernels in operators.items() if kernels}
    description = f"{base.description.partition(' (probed')[0]} (probed with {versions})"
    return replace(base, description=description, operators=operators)


def _has_conditions(kernel: Kernel) -> bool:
    """No probe would find those again."""
    return kernel != Kernel(kernel.types, kernel.since, kernel.until)


def _starting_point(name: str) -> Profile:
    if not name.endswith("ExecutionProvider"):
        profile = load_profile(name)
        if not profile.runner:
            raise UsageError(
                f"{profile.name} has no runtime to probe; name another target,"
                " or an execution provider such as CoreMLExecutionProvider"
            )
        return profile
    known = (profile for profile in list_profiles() if profile.provider == name)
    return next(known, None) or Profile(
        name.removesuffix("ExecutionProvider").lower(),
        f"ONNX Runtime's {name}",
        runner="onnxruntime",
        provider=name,
        narrow_sums=True,  # No probe shows that it never does.
        falls_back=True,
        custom_operators=True,
    )


class _Prober:
    """A runtime, and the file through which it is given one model after another."""

    def __init__(self, device: Device, profile: Profile, path: Path) -> None:
        self._device, self.profile, self._path = device, profile, path

    def newest_opset(self) -> int:
        for opset in range(self.profile.max_opset, self.profile.min_opset - 1, -1):
            model = at_opset(specimens()["Relu"][0], opset)
            if model is not None and self._takes(model, on_device=False):
                return opset
        raise RunnerError(f"{self._device.title} loads no model at any opset")

    def kernels(self, op_type: str) -> list[Kernel] | None:
        """Return what the runtime has of an operator, or None if it has no specimen."""
        accepted: list[tuple[Version, list[Types]]] = []
        tried = False
        for version in versions_of("", op_type):
            # At a version's first opset, the runtime's own rewrites are likeliest to have kernels.
            schema, opset = version.schema, max(version.since, self.profile.min_opset)
            last = min(version.until or self.profile.max_opset, self.profile.max_opset)
            if schema is None or opset > last:
                continue
            moved = (at_opset(specimen, opset) for specimen in specimens().get(op_type, ()))
            models = [model for model in moved if model is not None]
            tried = tried or bool(models)
            if last == self.profile.max_opset and not self.profile.falls_back:
                version = replace(version, until=None)
            if models or not accepted:
                accepted.append((version, self._types(models, schema)))
            else:  # With no specimen this old, the next version has to speak for it.
                accepted.append((version, accepted[-1][1]))
        return compact(accepted) if tried else None

    def _types(self, models: list[ir.Model], schema: Schema) -> list[Types]:
        """Return the choices of types that work, in any of an operator's specimens."""
        starts = (start for model in models[:_SPECIMENS_TRIED] for start in _starts(model, schema))
        working = next((start for start in starts if self._takes(start)), None)
        if working is None:
            return []
        found = self._vary(working, schema)
        # A type may need attributes of its own, as floats need Mod's fmod.
        for model in models:
            own = _types_of(model, schema)
            is_new = not any(all(own[k] <= known.get(k, own[k]) for k in own) for known in found)
            if is_new and self._takes(model):
                found += self._vary(model, schema)
        return found

    def _vary(self, working: ir.Model, schema: Schema) -> list[Types]:
        """Change one type parameter at a time, and then together those that have the same type."""
        own, slots = _types_of(working, schema), open_slots(schema)

        def taken(parameters: Collection[str], unless: Collection[str]) -> frozenset[str]:
            return element_names(
                type_string(dtype)
                for dtype in _TRIED
                if element_name(type_string(dtype)) not in unless
                and all(type_string(dtype) in slots[name].allowed for name in parameters)
                and self._takes(retyped(working, dict.fromkeys(parameters, dtype)))
            )

        singly = {name: own[name] | taken([name], own[name]) for name in own}
        alike = [name for name in own if own[name] == next(iter(own.values()))]
        known = frozenset.intersection(*(singly[name] for name in alike)) if alike else ()
        together = sorted(taken(alike, known)) if len(alike) > 1 else []
        return [singly, *(own | dict.fromkeys(alike, frozenset([name])) for name in together)]

    def _takes(self, model: ir.Model, *, on_device: bool = True) -> bool:
        model = ir.from_proto(ir.to_proto(model))
        for workaround in workarounds_of(self.profile):
            if workaround.is_late:
                workaround.apply(model)
        opsets = [onnx.helper.make_opsetid("", model.opset_imports[""])]
        model.ir_version = max(4, onnx.helper.find_min_ir_version_for(opsets))
        onnx.save(ir.to_proto(model), self._path)
        try:
            with self._device.load(self._path) as loaded:
                return not (on_device and loaded.fallback_nodes)
        except RunnerError, LimitError:
            return False


def _types_of(model: ir.Model, schema: Schema) -> dict[str, frozenset[str]]:
    types = types_of(model.graph[0], schema)
    return {name: element_names([types[name]]) for name in open_slots(schema) if name in types}


def _starts(model: ir.Model, schema: Schema) -> Iterator[ir.Model]:
    """Yield a specimen as it is, and then in the types that devices most often have."""
    yield model
    free, slots = _types_of(model, schema), open_slots(schema)
    for dtype in (DataType.FLOAT, DataType.FLOAT16, DataType.INT32):
        for count in dict.fromkeys((1, len(free))):
            names = [
                name for name in list(free)[:count] if type_string(dtype) in slots[name].allowed
            ]
            if any(element_name(type_string(dtype)) not in free[name] for name in names):
                yield retyped(model, dict.fromkeys(names, dtype))
