"""The Python API. It imports the commands late, so that a runtime can start meanwhile."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from onnxfit import startup
from onnxfit.errors import LimitError, OnnxfitError, OutputError, UsageError, VerificationError
from onnxfit.files.atomic import temporary_folder
from onnxfit.installation import require_onnxruntime
from onnxfit.options import FINISHING, Keywords, Options, PathLike, as_path
from onnxfit.report.result import Result
from onnxfit.runtimes.ort import OnnxRuntime

if TYPE_CHECKING:
    from onnxfit.commands.folders.contents import Contents
    from onnxfit.commands.sampling import Job
    from onnxfit.files.publication import Publication


def convert(source: object, output: PathLike | None = None, **options: Unpack[Keywords]) -> Result:
    """Convert a model, verify the written file, and only then give it its name.

    ``source`` is a path, an ``onnx.ModelProto``, a Keras model or a ``tf.function``. The options
    are the command's flags. If the result is not right this raises, and no model is written.
    A folder of models gives a ``FolderResult``.
    """
    if output is not None:
        as_path("output", output)

    def run(job: Job, publication: Publication) -> Result:
        from onnxfit.commands import convert as command

        if (contents := _contents(source, job, output)) is None:
            return command.convert(source, output, job, publication)
        from onnxfit.commands.folders.convert import convert_folder

        return convert_folder(contents, output, job, publication)

    result = _do(run, Options.from_keywords(options), [source])
    if not result.ok:
        lines = [line for each in result.problems for line in (each.cause, each.fix) if line]
        raise VerificationError("\n".join(lines), result)
    return result


def check(model: object, against: object | None = None, **options: Unpack[Keywords]) -> Result:
    """List every problem of an ONNX model or a folder on a target. ``against`` is its source."""

    def run(job: Job, _: Publication) -> Result:
        from onnxfit.commands import check as command

        if (contents := _contents(model, job)) is None:
            return command.check(model, against, job)
        from onnxfit.commands.folders.check import check_folder

        if (sources := _contents(against, job, contents.root)) is None and against is not None:
            raise UsageError(f"{model} is a folder, so --against names a folder of its sources")
        return check_folder(contents, sources, job)

    return _do(run, Options.from_keywords(options), [model, against])


def _contents(source: object, job: Job, output: PathLike | None = None) -> Contents | None:
    from onnxfit.commands.folders.contents import read_contents

    if not isinstance(source, str | os.PathLike):
        return None
    return read_contents(Path(source), job.scratch, None if output is None else Path(output))


def _do(
    work: Callable[[Job, Publication], Result], options: Options, models: list[object]
) -> Result:
    """Do a job, and then publish its models and its report together. The source comes last."""
    page = None if options.report is None else Path(options.report)
    if page is not None and page.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--report names a .html file, not {page}")
    paths = [as_path("a model", each) for each in models if isinstance(each, str | os.PathLike)]
    require_onnxruntime()
    try:
        with ExitStack() as cleanup:
            cleanup.enter_context(startup.collecting_seldom())
            scratch = cleanup.enter_context(temporary_folder(Path(tempfile.gettempdir())))
            runtime = cleanup.enter_context(OnnxRuntime(options.limits, scratch))
            if options.verify:
                runtime.start()
            startup.import_onnx_ir()
            if options.verbose:
                cleanup.enter_context(_logging_to_stderr())
            from onnxfit.commands.sampling import open_job
            from onnxfit.files.model_files import SourceFiles
            from onnxfit.files.publication import Publication
            from onnxfit.importers.source import Workspace

            sources = SourceFiles(paths)
            publication = cleanup.enter_context(Publication(sources.paths))
            page_draft = publication.draft(page) if page else None
            with sources.unchanged():
                workspace = Workspace(options, scratch, cleanup, runtime)
                result = work(open_job(workspace, paths[::-1]), publication)
            if page and page_draft:
                _draft_report(result, page, page_draft)
                publication.keep(page, [page_draft])
            if result.files:
                options.progress(FINISHING)
            publication.publish()
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        raise OutputError(f"{error.strerror or error}{place}; nothing was written") from None
    except OnnxfitError:
        raise
    except MemoryError:
        raise LimitError("onnxfit ran out of memory; nothing was written") from None
    except Exception as error:
        from onnxfit.files.soundness import explain_failure

        raise explain_failure(models[0], error) from error
    return result


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    log, handler = logging.getLogger("onnxfit"), logging.StreamHandler()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def _draft_report(result: Result, page: Path, draft: Path) -> None:
    from onnxfit.report.folder_page import write_folder_page
    from onnxfit.report.page import write_page
    from onnxfit.report.together import FolderResult

    try:
        if isinstance(result, FolderResult):
            write_folder_page(result, draft)
        else:
            write_page(result, draft)
    except OutputError as error:  # It names the draft, which the user never sees.
        cause = str(error).replace(str(draft), str(page))
        raise OutputError(f"{cause}; nothing was written") from None
