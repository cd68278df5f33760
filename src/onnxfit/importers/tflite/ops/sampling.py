"""Random numbers. They follow LiteRT's distributions, but no two runtimes draw the same ones."""

from onnxfit.graph.constants import constant
from onnxfit.importers.tflite.context import Context, Value
from onnxfit.importers.tflite.registry import builtin

_EXACT_IN_FLOAT32 = 2**24


@builtin("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def random_numbers(b: Context, shape: Value, *, seed: int = 0, seed2: int = 0) -> Value:
    return draw(
        b, "Uniform" if b.operator.name == "RANDOM_UNIFORM" else "Normal", shape, seed, seed2
    )


def draw(b: Context, kind: str, shape: Value, seed: int, seed2: int) -> Value:
    if (sizes := constant(shape)) is not None and sizes.size:
        return b.op(f"Random{kind}", shape=sizes.tolist(), seed=_seed(seed, seed2))
    return b.op(f"Random{kind}Like", b.ConstantOfShape(b.int64(shape)), seed=_seed(seed, seed2))


@builtin("MULTINOMIAL")
def multinomial(b: Context, logits: Value, count: Value, *, seed: int = 0, seed2: int = 0) -> Value:
    samples = b.static(count, "a number of samples")
    return b.Multinomial(logits, sample_size=samples, dtype=b.output.dtype, seed=_seed(seed, seed2))


def _seed(first: int, second: int) -> int | None:
    """Two zeros ask for other numbers each time that the model is loaded."""
    return (first * 65599 + second) % _EXACT_IN_FLOAT32 if first or second else None
