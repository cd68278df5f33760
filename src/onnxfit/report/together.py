"""What a job found in all the models of a folder, and its summary."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxfit.report import words
from onnxfit.report.result import Result
from onnxfit.report.terminal import facts

_LEFT_TO_THE_REPORT = "float32"


@dataclass(frozen=True)
class FolderResult(Result):
    """``files``, ``problems`` and the sizes are those of all models, and ``evidence`` the least."""

    folder: Path | None = None
    models: Sequence[Result] = ()
    copied: Sequence[Path] = ()

    @property
    def path(self) -> Path | None:
        """The folder that was written."""
        return self.folder

    def to_json(self) -> dict[str, Any]:
        own = Result.to_json(replace(self, models=()))
        return own | {"models": [model.to_json() for model in self.models]}


def name_within(result: FolderResult, model: Result) -> str:
    if result.folder is not None and model.path is not None:
        return str(model.path.relative_to(result.folder))
    return str(Path(model.source).relative_to(result.source))


def heading(result: FolderResult) -> str:
    models = words.count(len(result.models), "model")
    if result.folder is not None:
        return f"Wrote {result.folder} ({models}, {result.precision} for {result.target})"
    found = words.count(len(result.problems), "problem") if result.problems else "no problem"
    return f"{result.source} ({models}) has {found} on {result.target}"


def totals(result: FolderResult) -> Iterator[tuple[str, str]]:
    """Yield the lines that concern no one model."""
    theirs = sum(len(model.problems) for model in result.models)
    yield from facts(replace(result, problems=result.problems[: len(result.problems) - theirs]))
    if result.copied:
        yield "copied", words.count(len(result.copied), "other file")


def summarise_folder(result: FolderResult) -> str:
    lines = [heading(result), *(f"  {label:<10}{text}" for label, text in totals(result))]
    is_mixed = any(model.evidence != result.evidence for model in result.models)
    for model in result.models:
        lines.append(name_within(result, model))
        topic = ""
        for label, text in facts(model):
            topic = label or topic
            if topic == "evidence":
                lines += [f"  {label:<10}{model.evidence}"] * is_mixed
            elif topic != _LEFT_TO_THE_REPORT and text:
                lines.append(f"  {label:<10}{text}")
    return "\n".join(map(words.printable, lines))
