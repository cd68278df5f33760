"""Loading a Keras file with the Keras that wrote it."""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import h5py

from ..safety import may_be_unsafe
from .keras_config import foreign_code, inspect_as


class _StoredCode(BaseException):
    """Not an ``Exception``, since Keras catches those and buries them under the whole config."""


@contextmanager
def loaded(path: str, legacy: bool, trust_code: bool) -> Iterator[tuple[Any, dict[str, str]]]:
    """Lend a model and the package that read it. Layers may resolve names until they are traced."""
    keras = importlib.import_module("tf_keras" if legacy else "keras")
    # Keras cannot find the layers of its own ready-made models, since it never registers them.
    own = {}
    for family in ("convnext", "inception_resnet_v2"):
        module = importlib.import_module(f"{keras.__name__}.src.applications.{family}")
        own.update({k: v for k, v in vars(module).items() if _is_layer(keras, v, module)})
    with ExitStack() as guards:
        if not trust_code:
            guards.enter_context(_judging_names(keras.__name__))
        # On Windows, Keras 2 fails on an HDF5 file's path unless that is in ASCII.
        file = guards.enter_context(h5py.File(path)) if legacy and h5py.is_hdf5(path) else path
        model = keras.models.load_model(file, own, compile=False, safe_mode=not trust_code)
        yield model, {keras.__name__.replace("_", "-"): keras.__version__}


@contextmanager
def _judging_names(package: str) -> Iterator[None]:
    """Stand in the two places where Keras turns a name into an object, before it is called."""
    current = importlib.import_module(f"{package}.src.saving.serialization_lib")
    registry = importlib.import_module(f"{package}.src.saving.object_registration")
    retrieve, look_up = current._retrieve_class_or_fn, registry.get_registered_object

    def retrieved(*names: Any, obj_type: str, full_config: Any, **others: Any) -> Any:
        item = retrieve(*names, obj_type=obj_type, full_config=full_config, **others)
        _refuse(foreign_code(item))
        found = inspect_as(item, full_config.get("config"))
        if obj_type == "function" and isinstance(item, type):
            found.code.append(f"a call of the class {item.__name__}")
        _refuse([*found.code, *filter(may_be_unsafe, found.operators)])
        return item

    def looked_up(name: Any, custom_objects: Any = None, module_objects: Any = None) -> Any:
        item = look_up(name, custom_objects, module_objects)
        if item is not None:  # Here a class goes by its own name, so the parent saw its settings.
            _refuse(foreign_code(item))
        return item

    try:
        with (
            patch.object(current, "_retrieve_class_or_fn", retrieved),
            patch.object(registry, "get_registered_object", looked_up),
        ):
            yield
    except _StoredCode as code:
        raise ValueError(
            f"it holds code that could do more than compute, so it was not run: {code}."
            " If you trust whoever made it, pass --trust-code"
        ) from None


def _refuse(code: list[str]) -> None:
    if code:
        raise _StoredCode(code[0])


def _is_layer(keras: Any, item: Any, module: Any) -> bool:
    defined_here = isinstance(item, type) and item.__module__ == module.__name__
    return defined_here and issubclass(item, keras.layers.Layer)
