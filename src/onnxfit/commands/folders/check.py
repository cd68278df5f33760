"""Checking each ONNX model of a folder, against its source in another."""

import filecmp
from functools import partial
from pathlib import Path

from onnxfit.commands.check import check
from onnxfit.commands.folders import transformers_js
from onnxfit.commands.folders.contents import Contents
from onnxfit.commands.folders.members import Members
from onnxfit.commands.sampling import Job
from onnxfit.errors import OnnxfitError, UsageError
from onnxfit.options import listing
from onnxfit.report.command import command_line
from onnxfit.report.result import Problem
from onnxfit.report.together import FolderResult


def check_folder(contents: Contents, against: Contents | None, job: Job) -> FolderResult:
    """A source that has no result is a problem, and so is a result that has no source."""
    command = command_line("check", contents.named, job.options, against=against and against.named)
    members = Members(contents, job, command, survived=OnnxfitError)
    names = [name for name in contents.models if name.suffix.lower() == ".onnx"]
    notes, problems = [], []
    sources: dict[Path, Path] = {}
    if against is not None:
        if copies := [name for name in names if _is_copied_variant(name, contents, against)]:
            notes.append(f"Mere copies were not checked: {listing(list(map(str, copies)), 4)}.")
        names = [name for name in names if name not in copies]
        sources = {name: found for name in names if (found := _source(name, contents, against))}
        fix = "give --against the folder that this one was made from"
        problems += [Problem("", f"{n} has no source", fix) for n in names if n not in sources]
        lost = [name for name in against.originals if name not in sources.values()]
        problems += [Problem("", f"{against.named / name} has no result", fix) for name in lost]
    if not names:
        raise UsageError(f"check takes ONNX models; give {contents.named} to convert or --against")
    for name in names:
        path, options = contents.root / name, members.options
        source = against.root / sources[name] if against and name in sources else None
        if transformers_js.is_in_layout(path):
            options = transformers_js.as_configured(
                options, path, name, transformers_js.named(name)
            )
        members.run(
            name, [source, path] if source else [path], options, partial(check, path, source)
        )
    return members.total(notes, problems)


def _source(name: Path, contents: Contents, against: Contents) -> Path | None:
    names = (contents.original(name), name, name.with_suffix(""), name.with_suffix(".tflite"))
    return next((each for each in names if each in against.models), None)


def _is_copied_variant(name: Path, contents: Contents, against: Contents) -> bool:
    ours, theirs = contents.root / name, against.root / name
    is_variant = name in against.models and name not in against.originals
    return is_variant and not ours.samefile(theirs) and filecmp.cmp(ours, theirs, shallow=False)
