"""Saves the workers' log in one step once the report is made, so that a full disk costs neither it nor an old file."""

import shutil
from collections.abc import Callable, Iterable

from cudnndiag.commands.destinations import check_destination
from cudnndiag.core.errors import InputError
from cudnndiag.core.files import written
from cudnndiag.core.files.atomic import File, is_replaced, replacing
from cudnndiag.core.results.report import Report


class UnsavedError(InputError):
    """The work was done, and only its log could not be saved."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report


def nothing_logged(path: File) -> str:
    return f"cuDNN logged nothing, so the earlier {path} was left as it is."


def with_saved_log(
    path: File | None, inputs: Iterable[File | None], force: bool, work: Callable[[str | None], Report]
) -> Report:
    """`work` gets a temporary file to save the log in, if one is wanted."""
    if path is None:
        return work(None)
    from cudnndiag.live.workers.scratch import scratch_folder

    check_destination("save_log", path, written.LOG, inputs, force)
    with scratch_folder() as folder:
        staged = folder / "saved.log"
        staged.touch()
        report = work(str(staged))
        if is_replaced(path) and staged.exists() and not staged.stat().st_size:
            report.notices.append(nothing_logged(path))
            return report
        try:
            with staged.open("rb") as log, replacing(path) as destination:
                shutil.copyfileobj(log, destination)
        except OSError as error:
            raise UnsavedError(f"the log cannot be saved as {path}: {error.strerror}.", report) from None
    return report
