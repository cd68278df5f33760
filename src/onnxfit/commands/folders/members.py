"""Doing one job for each model of a folder, and adding up what they found."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxfit.commands import job as steps
from onnxfit.commands.folders.contents import Contents
from onnxfit.commands.sampling import Job
from onnxfit.errors import GraphError, InputError, OnnxfitError, UsageError
from onnxfit.files.atomic import temporary_folder
from onnxfit.files.model_files import SourceFiles
from onnxfit.files.soundness import explain_failure
from onnxfit.options import EVIDENCE_ORDER, Options, SharedGlob
from onnxfit.report.result import Problem, Result
from onnxfit.report.together import FolderResult

_GLOBS = ("shape", "sample_shape", "io", "tolerance", "state", "keep_fp32")


class Members:
    """The models share one runtime, one ``--data``, and globs that need match in only one."""

    def __init__(
        self, contents: Contents, job: Job, command: str, survived: type[OnnxfitError]
    ) -> None:
        """An error of the kind ``survived`` is one model's problem, and the others still run."""
        for flag in ("inputs", "outputs", "signature"):
            if getattr(job.options, flag):
                raise UsageError(f"--{flag} chooses a part of one model; name that model's file")
        self._contents, self._job, self._command, self._survived = contents, job, command, survived
        self.options = _with_shared_globs(job.options)
        self.results: dict[Path, Result] = {}

    def run(
        self, name: Path, models: Sequence[Path], options: Options, work: Callable[[Job], Result]
    ) -> Result:
        """``models`` are the files that the job reads, the source first."""
        shown = str(self._contents.named / name)
        options = replace(
            options,
            dump=options.dump and Path(options.dump) / name,
            progress=lambda stage: self.options.progress(f"{name}: {stage}"),
        )
        with ExitStack() as cleanup:
            scratch = cleanup.enter_context(temporary_folder(Path(tempfile.gettempdir())))
            context = replace(self._job.context, models=models, shares_data=True)
            job = replace(
                self._job, options=options, scratch=scratch, cleanup=cleanup, context=context
            )
            try:
                with SourceFiles(models).unchanged():
                    result = work(job)
            except OnnxfitError as error:
                if isinstance(error, UsageError) or not isinstance(error, self._survived):
                    kind = InputError if isinstance(error, GraphError) else type(error)
                    raise kind(f"{shown}: {error}") from error.__cause__
                result = self._bare([Problem("", " ".join(str(error).split()), "")])
            except OSError, MemoryError:
                raise
            except Exception as error:
                raise explain_failure(models[0], error) from error
        self.results[name] = replace(result, source=shown, command=self._command)
        return self.results[name]

    def total(self, notes: Sequence[str], problems: Sequence[Problem] = ()) -> FolderResult:
        results = list(self.results.values())
        problems = [*problems, *self._problems()]
        if not problems:  # Otherwise a model may not have got as far as its globs and samples.
            self._refuse_unmatched()
            notes = [*notes, *self._job.context.ledger.settle()]
        fields: dict[str, Any] = vars(self._bare(problems)) | {
            "evidence": min((r.evidence for r in results), key=EVIDENCE_ORDER.index),
            "target": results[0].target,
            "precision": ", ".join(dict.fromkeys(result.precision for result in results)),
            "versions": {k: v for result in results for k, v in result.versions.items()},
            "source_bytes": sum(result.source_bytes or 0 for result in results) or None,
            "result_bytes": sum(result.result_bytes or 0 for result in results) or None,
            "notes": notes,
        }
        return FolderResult(**fields, models=results)

    def _problems(self) -> Iterator[Problem]:
        for name, result in self.results.items():
            yield from (replace(each, cause=f"{name}: {each.cause}") for each in result.problems)

    def _bare(self, problems: Sequence[Problem]) -> Result:
        return Result(
            ok=not problems,
            evidence="none",
            source=str(self._contents.named),
            target=os.fspath(self.options.target),
            precision=self.options.precision or "keep",
            command=self._command,
            versions=steps.OWN_VERSIONS,
            problems=problems,
        )

    def _refuse_unmatched(self) -> None:
        for name in _GLOBS:
            is_read = self.options.verify or name != "sample_shape"
            for glob in getattr(self.options, name):
                if is_read and not glob.has_matched:
                    raise UsageError(
                        f"--{name.replace('_', '-')} {glob!r} matches nothing in any model of"
                        f" {self._contents.named}"
                    )


def _with_shared_globs(options: Options) -> Options:
    changes: dict[str, Any] = {
        name: {SharedGlob(glob): value for glob, value in getattr(options, name).items()}
        for name in ("shape", "sample_shape", "io", "tolerance")
    }
    return replace(
        options,
        state={SharedGlob(output): SharedGlob(into) for output, into in options.state.items()},
        keep_fp32=tuple(map(SharedGlob, options.keep_fp32)),
        **changes,
    )
