"""A folder's conversion: each model under its own name, and the other files copied."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxfit.commands import job as steps
from onnxfit.commands.compression import TooLarge, least_size
from onnxfit.commands.convert import convert
from onnxfit.commands.folders import transformers_js
from onnxfit.commands.folders.contents import Contents
from onnxfit.commands.folders.members import Members
from onnxfit.commands.sampling import Job
from onnxfit.errors import UsageError, VerificationError
from onnxfit.files.destination import choose_folder, is_ours
from onnxfit.files.publication import Publication
from onnxfit.options import Options, PathLike, listing
from onnxfit.report.command import command_line
from onnxfit.report.together import FolderResult
from onnxfit.targets import load_profile


def convert_folder(
    contents: Contents, output: PathLike | None, job: Job, publication: Publication
) -> FolderResult:
    """Keep the folder's files for publication if every model passes, and otherwise none."""
    command = command_line("convert", contents.named, job.options, output=output)
    members = Members(contents, job, command, survived=VerificationError)
    root, dtype = contents.root, transformers_js.dtype_of(job.options)

    # 1. Find a place for every file, before any work.
    label = steps.label(job.options, load_profile(job.options.target))
    folder = choose_folder(contents.named, output, label)
    names = _result_names(contents, dtype.suffix)
    taken = {str(name).lower() for name in names.values()}
    # A result, also an earlier one, takes the place of the source's own file for that dtype.
    outranked = [m for m in contents.models if str(m).lower() in taken or is_ours(folder / m)]
    companions = contents.companions([*names, *outranked])
    publication.protect(root / file for file in (*names, *companions))
    for name in names.values():
        publication.vet_in_folder(folder / name)
    copies = {file: root / file for file in companions}
    publication.copy_later(folder, copies, contents.links)

    # 2. Convert and verify each model.
    budget = _Budget(job, [root / source for source in names], members.options)
    for source, name in names.items():
        options = replace(members.options, max_size=budget.share())
        is_named = transformers_js.is_in_layout(root / source)
        if is_named:
            options = transformers_js.as_configured(options, root / source, name, dtype.name)
        work = partial(convert, root / source, folder / name, publication=publication)
        result = members.run(source, [root / source], options, work)
        budget.spend(result.result_bytes)
        if is_named and result.files:
            more = transformers_js.data_file_notes(root / source, result.files)
            members.results[source] = replace(result, notes=[*result.notes, *more])

    # 3. All or nothing.
    total = members.total([*contents.notes(), *_notes(contents, names, dtype.name)])
    if not total.ok:
        publication.withdraw()
        models = [replace(model, files=()) for model in total.models]
        return replace(total, models=models, result_bytes=None)
    job.options.progress("copying")
    copied = publication.copy()
    files = [file for model in total.models for file in model.files]
    return replace(total, folder=folder, files=files, copied=copied)


class _Budget:
    """``--max-size`` is for the models together. Each has a share by its least size."""

    def __init__(self, job: Job, models: Sequence[Path], options: Options) -> None:
        self._left, self._least = options.max_size, [1] * len(models)
        if self._left and len(models) > 1:
            self._least = [least_size(path, replace(job, options=options)) for path in models]
            if sum(self._least) > self._left:
                raise TooLarge(self._left, sum(self._least))

    def share(self) -> int | None:
        return self._left and self._left * self._least[0] // sum(self._least)

    def spend(self, size: int | None) -> None:
        self._left = self._left and self._left - (size or self.share() or 0)
        del self._least[0]


def _result_names(contents: Contents, suffix: str) -> dict[Path, Path]:
    names: dict[Path, Path] = {}
    # In lower case, since the folder may come to be on a disk that does not tell cases apart.
    taken = {str(model).lower() for model in contents.models}
    for model in contents.originals:
        name = model
        if model.suffix.lower() != ".onnx":
            name = model.with_suffix(".onnx")
            name = model.with_name(f"{model.name}.onnx") if str(name).lower() in taken else name
        elif transformers_js.is_in_layout(contents.root / model):
            name = model.with_stem(model.stem + suffix * (contents.original(model) == model))
        if name in names.values():
            raise UsageError(f"two models would be called {name}; rename {contents.named / model}")
        names[model] = name
    return names


def _notes(contents: Contents, names: Mapping[Path, Path], dtype: str | None) -> Iterator[str]:
    if dtype and any(
        old.suffix == new.suffix and old.stem != new.stem for old, new in names.items()
    ):
        yield f'In transformers.js, load it with dtype: "{dtype}".'
    if rest := [
        os.fspath(m) for m in contents.models if m not in names and m not in names.values()
    ]:
        yield f"Other dtypes of these models are not converted or checked: {listing(rest, 4)}."
