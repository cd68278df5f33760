"""Serve ``Service``. TensorFlow loads in the first call, so that its absence is an answer."""

import sys
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxfit.runtimes.runners import wire
else:
    import wire


@cache
def _service() -> Any:
    # TensorFlow would import Keras 3, which takes a third of its start-up and is often not needed.
    sys.modules["keras"] = None  # type: ignore[assignment]
    from .service import Service

    del sys.modules["keras"]
    return Service()


def ask(method: str, arguments: dict[str, Any]) -> Any:
    return getattr(_service(), method)(**arguments)


if __name__ == "__main__":
    wire.serve(ask)
