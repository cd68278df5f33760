"""Finding a tensor's external data, and refusing any that lies outside the model's folder."""

from pathlib import Path, PureWindowsPath

from onnxfit.errors import InputError


def named_file(model: Path, location: str) -> Path:
    """Return the path that a model means by a location, whether or not a file is there."""
    relative = PureWindowsPath(location)  # Takes both kinds of slash, whoever saved the model.
    if relative.anchor or ".." in relative.parts or "\0" in location or not relative.parts:
        raise InputError(f"its external data {location!r} points outside the model's folder")
    return model.parent.joinpath(*relative.parts)


def data_file(model: Path, location: str) -> Path:
    """Return the real path of a data file that a model names."""
    path = named_file(model, location)
    if not path.is_file():
        raise InputError(
            f"its external data {location!r} is missing; put that file in {model.parent}"
        )
    real = path.resolve()
    if not any(real.is_relative_to(folder) for folder in _own_folders(model)):
        raise InputError(f"its external data {location!r} is a link out of the model's folder")
    return real


def _own_folders(model: Path) -> list[Path]:
    # In the Hugging Face cache the model and its data are both links, into one folder of blobs.
    return [model.parent.resolve(), model.resolve().parent]
