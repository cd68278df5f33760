"""Sound files as waveforms."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onnxfit.errors import InputError
from onnxfit.graph.tensors import Array
from onnxfit.options import listing
from onnxfit.samples.generated.roles import Kind
from onnxfit.samples.generated.values import as_type
from onnxfit.samples.given.records import Arrays
from onnxfit.samples.inputs import InputSpec

MOST_VALUES = 1 << 28
PIECE_SECONDS = 30


def read_sound(path: Path) -> tuple[Array, int]:
    """Return one channel of values from -1 to 1, and how many of them make a second."""
    import soundfile

    try:
        with soundfile.SoundFile(path if os.name == "nt" else os.fsencode(path)) as file:
            if file.frames * file.channels > MOST_VALUES:
                raise InputError(f"it has more than the limit of {MOST_VALUES:,} values")
            sound, rate = file.read(dtype="float32", always_2d=True).mean(1), file.samplerate
    except soundfile.LibsndfileError as error:
        raise InputError(f"it is a damaged sound: {error.error_string}") from None
    if not sound.size:
        raise InputError("it is a sound of no length")
    return sound, rate


def pieces(sound: Array, rate: int) -> list[Array]:
    """Cut a long sound evenly, since a model's memory may grow with the square of its length."""
    return np.array_split(sound, -(-len(sound) // (PIECE_SECONDS * rate)))


def waveform_feeds(sound: Array, rate: int, specs: Sequence[InputSpec]) -> list[Arrays]:
    """Give a sound to the input that takes one, in windows if that has a length."""
    needed = [spec for spec in specs if not (spec.has_default or spec.is_state)]
    takers = [spec for spec in needed if spec.role.kind is Kind.WAVEFORM]
    if not takers and len(needed) == 1 and _is_line(needed[0]):
        takers = needed
    if len(takers) != 1:
        raise InputError(
            "it is a sound, but there is no preprocessor_config.json beside the model, and no one"
            f" input takes a waveform: the model expects {listing(list(map(str, needed)))}"
        )
    (spec,) = takers
    sizes = [axis.size for axis in spec.axes]
    time = max(range(len(sizes)), key=lambda at: (sizes[at] or 2.5, at))
    if window := sizes[time]:
        parts = list(np.pad(sound, (0, -len(sound) % window)).reshape(-1, window))
    else:
        parts = pieces(sound, rate)
    scale = spec.role.high if spec.role.kind is Kind.WAVEFORM else 1

    def feed(part: Array) -> Arrays:
        shape = [len(part) if at == time else size or 1 for at, size in enumerate(sizes)]
        line = part.reshape([-1 if at == time else 1 for at in range(len(sizes))])
        return {spec.name: as_type(np.broadcast_to(line * scale, shape), spec)}

    return list(map(feed, parts))


def _is_line(spec: InputSpec) -> bool:
    long_axes = [axis for axis in spec.axes[len(spec.axes) > 1 :] if axis.size != 1]
    return spec.dtype.is_floating_point() and len(long_axes) == 1
