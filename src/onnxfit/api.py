"""The Python API. It imports the pipeline late, so that a runtime can start meanwhile."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from onnxfit import startup
from onnxfit.errors import LimitError, OnnxfitError, OutputError, UsageError, VerificationError
from onnxfit.files.atomic import temporary_folder
from onnxfit.options import Keywords, Options, PathLike
from onnxfit.report.result import Result
from onnxfit.runtimes.ort import OnnxRuntime

if TYPE_CHECKING:
    from onnxfit.importers.source import Workspace


def convert(source: object, output: PathLike | None = None, **options: Unpack[Keywords]) -> Result:
    """Convert a model, verify the written file, and only then give it its name.

    ``source`` is a path, an ``onnx.ModelProto``, a Keras model or a ``tf.function``. The options
    are the command's flags. If the result is not right this raises, and no model is written.
    """

    def run(workspace: Workspace) -> Result:
        from onnxfit import pipeline

        return pipeline.convert(source, output, workspace)

    result = _do(run, options, [source, output])
    if not result.ok:
        lines = [f"{problem.cause}\n{problem.fix}" for problem in result.problems]
        raise VerificationError("\n".join(lines), result)
    return result


def check(model: object, against: object | None = None, **options: Unpack[Keywords]) -> Result:
    """List every problem that an ONNX model has on a target. ``against`` is its source."""

    def run(workspace: Workspace) -> Result:
        from onnxfit import diagnose

        return diagnose.check(model, against, workspace)

    return _do(run, options, [model, against])


def _do(
    job: Callable[[Workspace], Result], keywords: Mapping[str, Any], models: list[object]
) -> Result:
    options = Options.from_keywords(keywords)
    page = None if options.report is None else Path(options.report)
    if page is not None:
        _refuse_as_report(page, models)
    try:
        with ExitStack() as cleanup:
            cleanup.enter_context(startup.collecting_seldom())
            scratch = cleanup.enter_context(temporary_folder(Path(tempfile.gettempdir())))
            runtime = cleanup.enter_context(OnnxRuntime(options.limits, scratch))
            if options.verify:
                runtime.start()
            startup.import_onnx_ir()
            from onnxfit.importers.source import Workspace

            result = job(Workspace(options, scratch, cleanup, runtime))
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
    if page is not None:
        from onnxfit.report.page import write_page

        write_page(result, page)
    return result


def _refuse_as_report(page: Path, models: list[object]) -> None:
    """The page is written last, so learn now if it cannot be."""
    taken = [Path(model).resolve() for model in models if isinstance(model, str | os.PathLike)]
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir() or page.resolve() in taken:
        raise UsageError(f"--report names a .html file, not {page}")
    folder = next(parent for parent in page.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise OutputError(f"cannot write the report in {folder}")
