"""Pictures and sounds with the structure of real ones, which white noise lacks."""

import numpy as np

from onnxfit.graph.tensors import Array

_SAMPLE_RATE = 16000


def photograph(rng: np.random.Generator, channels: int, height: int, width: int) -> Array:
    """Return soft light, objects with edges, lines of print and a little grain, within [0, 1]."""
    picture = np.full((channels, height, width), 0.55, np.float32)
    for cells, strength in ((2, 0.16), (6, 0.09), (24, 0.04)):
        coarse = rng.normal(0, strength, (1, cells, cells))
        coarse = coarse + rng.normal(0, strength / 2, (channels, cells, cells))
        picture += _stretch(height, cells) @ coarse.astype(np.float32) @ _stretch(width, cells).T
    for _ in range(6):
        top, left = rng.integers((height, width))
        rows, columns = 1 + rng.integers((height // 3 + 1, width // 3 + 1))
        shade = rng.normal(0, 0.15) + rng.normal(0, 0.06, (channels, 1, 1))
        picture[:, top : top + rows, left : left + columns] += shade.astype(np.float32)
    _print_line(rng, picture)
    picture += 0.01 * rng.standard_normal((height, width), np.float32)
    return picture.clip(0, 1)


def _stretch(size: int, cells: int) -> Array:
    """Return the matrix that interpolates a few cells linearly to a full row."""
    distance = np.linspace(0, cells - 1, size)[:, None] - np.arange(cells)
    return np.asarray(np.maximum(1 - np.abs(distance), 0), np.float32)


def _print_line(rng: np.random.Generator, picture: Array) -> None:
    """Draw seven-segment glyphs on a pale strip, so that fine detail is there to be found."""
    _, height, width = picture.shape
    tall, wide, pen = 18, 10, 2
    if height < 2 * tall or width < 4 * wide:
        return
    top = int(rng.integers(height // 2 - tall + 4, height // 2 - 3))
    picture[:, top - 4 : top + tall + 4] = 0.7 + 0.3 * picture[:, top - 4 : top + tall + 4]
    half = (tall - pen) // 2
    bars = [(row, 0, pen, wide) for row in (0, half, 2 * half)]
    bars += [(row, column, half + pen, pen) for row in (0, half) for column in (0, wide - pen)]
    for left in range(4, width - wide - 4, wide + 4):
        for row, column, rows, columns in rng.permutation(bars)[:5]:
            y, x = top + row, left + column
            picture[:, y : y + rows, x : x + columns] = 0.15


def waveform(rng: np.random.Generator, length: int) -> Array:
    """Return a voiced sound that wavers in pitch and loudness, over noise, within [-1, 1]."""
    seconds = np.arange(length) / _SAMPLE_RATE + rng.uniform(0, 1)
    pitch = rng.uniform(110, 220)
    phase = 2 * np.pi * pitch * seconds + 3 * np.sin(2 * np.pi * 5 * seconds)
    formants = rng.uniform((400, 1000, 2200), (800, 1800, 3000))
    sound = np.zeros(length)
    for harmonic in range(1, 17):
        resonance = np.exp(-(((harmonic * pitch - formants) / 200) ** 2)).sum()
        sound += (0.5 + 2 * resonance) / harmonic * np.sin(harmonic * phase)
    loudness = 0.12 * (1.3 + np.sin(2 * np.pi * 3 * seconds))
    return np.asarray(loudness * sound + rng.normal(0, 0.01, length)).clip(-1, 1)
