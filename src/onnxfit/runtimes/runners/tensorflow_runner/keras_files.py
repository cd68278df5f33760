"""Loading a Keras file with the Keras that wrote it."""

from __future__ import annotations

import importlib
from typing import Any


def load(path: str, legacy: bool, trust_code: bool) -> tuple[Any, dict[str, str]]:
    """Return a model and the package that read it. The parent has looked for stored code."""
    keras = importlib.import_module("tf_keras" if legacy else "keras")
    # Keras cannot find the layers of its own ready-made models, since it never registers them.
    own = {}
    for family in ("convnext", "inception_resnet_v2"):
        module = importlib.import_module(f"{keras.__name__}.src.applications.{family}")
        own.update({k: v for k, v in vars(module).items() if _is_layer(keras, v, module)})
    model = keras.models.load_model(path, own, compile=False, safe_mode=not trust_code)
    return model, {keras.__name__.replace("_", "-"): keras.__version__}


def _is_layer(keras: Any, item: Any, module: Any) -> bool:
    defined_here = isinstance(item, type) and item.__module__ == module.__name__
    return defined_here and issubclass(item, keras.layers.Layer)
