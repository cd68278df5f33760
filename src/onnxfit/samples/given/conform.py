"""Fitting the user's arrays to the model's inputs."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from onnxfit.errors import InputError
from onnxfit.graph.tensors import Array
from onnxfit.options import listing
from onnxfit.runtimes.session import Feed
from onnxfit.samples.generated.roles import Kind
from onnxfit.samples.given.casting import LossError, convert
from onnxfit.samples.given.media import Media
from onnxfit.samples.given.records import Arrays, Ledger, Record
from onnxfit.samples.inputs import Extent, InputSpec, fits

_LARGEST_BATCH = 16
_BATCH_ELEMENTS = 1 << 19
_UNNAMED = re.compile(r"arr_\d+")


@dataclass(frozen=True)
class Given:
    """The part of one sample that is not to be generated."""

    label: str
    names: frozenset[str]
    load: Callable[[], Feed]
    record: Record | None = None
    is_generated: bool = False
    """Whether nothing of the user's went into it."""


@dataclass(frozen=True)
class _Stack:
    """An input's values for one or more samples, each in the input's shape."""

    spec: InputSpec
    values: Sequence[Any] | Array


class _MisfitError(Exception):
    """The arrays of a record do not fit the inputs. The message says how."""


Reader = Callable[[Record], list[list[_Stack]]]


def given_samples(records: Sequence[Record], media: Media, ledger: Ledger) -> Iterator[Given]:
    """Yield the samples in each record. One that does not fit goes to the ledger instead."""
    # Remembering the latest file saves reading all of it for each of its samples.
    read = lru_cache(maxsize=1)(partial(_read, media=media))
    for record in records:
        try:
            places = [
                (frozenset(stack.spec.name for stack in stacks), part, index)
                for part, stacks in enumerate(read(record))
                for index in range(max(len(stack.values) for stack in stacks))
            ]
            _take(read, record, 0, 0)
        except InputError as error:
            ledger.refuse(record, error)
            continue
        for number, (names, part, index) in enumerate(places):
            label = f"{record.label}[{number}]" if len(places) > 1 else record.label
            yield Given(label, names, partial(_take, read, record, part, index), record)


def _take(read: Reader, record: Record, part: int, index: int) -> Feed:
    feed: Feed = {}
    for stack in read(record)[part]:
        spec, value = stack.spec, stack.values[index % len(stack.values)]
        try:
            if isinstance(value, list):
                feed[spec.name] = [convert(item, spec.dtype) for item in value]
            else:
                feed[spec.name] = None if value is None else convert(np.asarray(value), spec.dtype)
        except LossError as error:
            got = _describe(spec.name, np.asarray(value[0] if isinstance(value, list) else value))
            raise _misfit(
                record, f"{spec.name!r} cannot be converted, as {error}", [spec], [got]
            ) from None
    return feed


def _read(record: Record, media: Media) -> list[list[_Stack]]:
    contents = record.load()
    try:
        parts = media.arrays(contents)
    except InputError as error:
        raise InputError(f"cannot use the sample {record.label}: {error}") from None
    return [_stacks(record, arrays, media.specs) for arrays in parts]


def _stacks(record: Record, contents: Arrays, specs: Sequence[InputSpec]) -> list[_Stack]:
    by_name = {spec.name: spec for spec in specs}
    arrays = {str(name): _as_arrays(record, name, v, by_name) for name, v in contents.items()}
    try:
        stacks = [_stack(spec, array) for spec, array in _assign(arrays, specs)]
        _check_counts(stacks)
    except _MisfitError as error:
        needed = [spec for spec in specs if not spec.has_default or spec.name in arrays]
        got = [_describe(name, array) for name, array in arrays.items()]
        raise _misfit(record, str(error), needed, got) from None
    return _split_batch(stacks)


def _split_batch(stacks: list[_Stack]) -> list[_Stack]:
    """Cut a whole data set that came as one batch into small ones, which take less memory."""
    batched = [stack for stack in stacks if stack.spec.dynamic(Extent.BATCH)]
    if not batched or any(len(stack.values) > 1 for stack in stacks):
        return stacks
    if not all(_is_row_wise(stack) for stack in batched):
        return stacks
    rows = {len(stack.values[0]) for stack in batched}
    elements = sum(stack.values[0].size for stack in batched)
    if len(rows) > 1 or (max(rows) <= _LARGEST_BATCH and elements <= 4 * _BATCH_ELEMENTS):
        return stacks
    step = int(np.clip(_BATCH_ELEMENTS * max(rows) // max(elements, 1), 1, _LARGEST_BATCH // 2))
    cuts = range(step, max(rows), step)
    parts = {s.spec.name: np.split(s.values[0], cuts) for s in batched}
    return [_Stack(stack.spec, parts.get(stack.spec.name, stack.values)) for stack in stacks]


def _is_row_wise(stack: _Stack) -> bool:
    """Say whether the first axis is surely a batch, and not the points or boxes of one sample."""
    spec = stack.spec
    if not (spec.ranked and isinstance(stack.values[0], np.ndarray)):
        return False
    is_media = spec.role.kind in (Kind.IMAGE, Kind.WAVEFORM)
    is_named = "batch" in (spec.axes[0].name or "").lower()
    return spec.dynamic(Extent.BATCH) == [0] and (is_media or is_named)


def _as_arrays(record: Record, name: str, value: Any, specs: Mapping[str, InputSpec]) -> Any:
    try:
        if name in specs and specs[name].is_sequence and value is not None:
            return [np.asarray(item) for item in value]
        return None if value is None else np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:  # The last is PyTorch's.
        raise InputError(f"in the sample {record.label}, {name!r} is no array: {error}") from None


def _describe(name: str, array: Any) -> str:
    if not isinstance(array, np.ndarray):
        return f"{name}: {'nothing' if array is None else 'a sequence'}"
    return f"{name}: {array.dtype.name}[{','.join(map(str, array.shape))}]"


def _misfit(
    record: Record, problem: str, specs: Sequence[InputSpec], got: Sequence[str]
) -> InputError:
    return InputError(
        f"the sample {record.label} does not fit the model: {problem}\n"
        f"  the model expects  {listing([str(spec) for spec in specs])}\n"
        f"  the sample has     {listing(got)}"
    )


def _assign(arrays: Mapping[str, Any], specs: Sequence[InputSpec]) -> list[tuple[InputSpec, Any]]:
    """Pair arrays with inputs: by name, else in order, else where only one pairing fits."""
    pairs = [(spec, arrays[spec.name]) for spec in specs if spec.name in arrays]
    unfed = [spec for spec in specs if spec.name not in arrays and not spec.has_default]
    known = {spec.name for spec in specs}
    strays = sorted((name for name in arrays if name not in known), key=lambda n: (len(n), n))
    if not arrays or not (pairs or unfed):
        raise _MisfitError("it feeds no input")
    if not strays or not unfed:  # With every input fed, the rest are labels or expected outputs.
        return pairs
    misnamed = [name for name in strays if not _UNNAMED.fullmatch(name)]
    if misnamed and not len(arrays) == len(unfed) == 1:
        raise _MisfitError(f"there is no input called {listing([repr(name) for name in misnamed])}")
    loose = [arrays[name] for name in strays]
    if len(loose) == len(unfed) and (
        len(loose) == 1 or all(map(_could_feed, unfed, loose, strict=True))
    ):
        return pairs + list(zip(unfed, loose, strict=True))
    takers = [_takers(unfed, array) for array in loose]
    if len({each[0].name for each in takers if len(each) == 1}) < len(loose):
        raise _MisfitError(
            "it is not clear which input each unnamed array is for; name them, as in "
            "numpy.savez(file, name=array)"
        )
    return pairs + [(each[0], array) for each, array in zip(takers, loose, strict=True)]


def _takers(specs: Sequence[InputSpec], array: Array) -> list[InputSpec]:
    """Return the inputs that an array could be for, preferring those of its own rank and kind."""
    able = [spec for spec in specs if _could_feed(spec, array)]
    able = [spec for spec in able if len(spec.axes) == np.ndim(array)] or able
    is_float = np.asarray(array).dtype.kind == "f"
    return [spec for spec in able if spec.dtype.is_floating_point() == is_float] or able


def _could_feed(spec: InputSpec, array: Array) -> bool:
    try:
        convert(np.asarray(_stack(spec, array).values[0]), spec.dtype)
    except _MisfitError, LossError:
        return False
    return True


def _stack(spec: InputSpec, array: Any) -> _Stack:
    """Read an array as one sample, or as several along its first axis; with or without a batch."""
    if array is None and not spec.is_optional:
        raise _MisfitError(f"{spec.name!r} is not optional")
    if spec.is_sequence and isinstance(array, np.ndarray) and array.ndim:
        array = list(array)
    if not (spec.ranked and isinstance(array, np.ndarray)):
        return _Stack(spec, [array])
    if spec.change.quantization and array.dtype.kind in "iu":  # The source's own steps.
        array = replace(spec.change, transposed=False).from_source(array)
    layouts = [array]
    if spec.change.transposed and array.ndim >= 3:
        layouts.append(np.moveaxis(array, -1, -3))
    for each in layouts:
        if (stacked := _as_samples(spec, each)) is not None:
            return _Stack(spec, stacked)
    raise _MisfitError(f"{spec.name!r} has another shape")


def _as_samples(spec: InputSpec, array: Array) -> Array | None:
    declared = [axis.declared for axis in spec.axes]
    batches = [at for at, axis in enumerate(spec.axes) if axis.extent is Extent.BATCH]
    batch = next((at for at in batches if declared[at] is None), 0)
    several = [array] if array.ndim and len(array) else []
    for stacked in (array[None], *several):
        if fits(declared, stacked.shape[1:]):
            return stacked
        batched = np.expand_dims(stacked, min(batch + 1, stacked.ndim))
        if fits(declared, batched.shape[1:]):
            return batched
    return None


def _check_counts(stacks: Sequence[_Stack]) -> None:
    """An input with one value serves all stacked samples, unless it looks like a batch of them."""
    counts = {len(stack.values) for stack in stacks} - {1}
    if len(counts) > 1:
        raise _MisfitError("its arrays stack different numbers of samples")
    for stack in stacks:
        spec, value = stack.spec, stack.values[0]
        if len(stack.values) > 1 or not (spec.ranked and isinstance(value, np.ndarray)):
            continue
        if spec.axes and spec.axes[0].declared is None and len(value) in counts:
            raise _MisfitError(
                f"other arrays stack {len(value)} samples, but {spec.name!r} could also be one "
                "batch; give it a leading axis of samples too"
            )
