"""Gets a command's report to the user, whatever happens while it is made."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from cudnndiag.cli.entry import INTERRUPTED
from cudnndiag.cli.flags import Flags
from cudnndiag.model.errors import InputError

if TYPE_CHECKING:
    from cudnndiag.model.report import Progress, Report

BAD_USAGE = 2
_WRITTEN = ("output", "save_log", "emit_suite", "save_device")


def complain(message: str) -> int:
    from cudnndiag.render.safe import printable

    print(f"cudnndiag: {printable(message)}", file=sys.stderr)
    return BAD_USAGE


def check_destinations(flags: Flags, inputs: Iterable[str | None] = ()) -> None:
    """Before the work, so that none is lost to a bad path, and no input to its own report."""
    taken = {Path(path).resolve() for path in inputs if path}
    for name in _WRITTEN:
        if flags.get(name) in (None, "-") and (name == "output" or flags.get(name) is None):
            continue
        path, flag = Path(flags[name]), f"--{name.replace('_', '-')} {flags[name]}"
        if path.resolve() in taken and (path.is_file() or not path.exists()):
            raise InputError(f"{flag} would overwrite a file that this command reads or writes.")
        taken.add(path.resolve())
        if not path.parent.is_dir():
            raise InputError(f"{flag} cannot be written: its folder does not exist.")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"{flag} cannot be written: permission denied.")


def guarded(make: Callable[["Progress"], "Report"]) -> "Report":
    from cudnndiag.model.report import Report, tool_fault

    try:
        with _progress_bar() as progress:
            return make(progress)
    except InputError:
        raise
    except KeyboardInterrupt:
        return Report("undetermined", "rules", "interrupted before anything was established", interrupted=True)
    except Exception as error:
        finding = tool_fault("cudnndiag itself failed", error)
        return Report("undetermined", "rules", "nothing was established", findings=[finding])


def write_file(path: str, text: str) -> None:
    try:
        Path(path).write_text(text, encoding="utf-8")
    except OSError as error:
        sys.stdout.write(text)  # so that the result is not lost with the file
        raise InputError(f"{path} could not be written ({error.strerror}), so its content was printed.") from None


def deliver(report: "Report", flags: Flags, text_stream: TextIO | None = None) -> int:
    """Returns the exit code."""
    with suppress(BrokenPipeError):  # `| head` must not change the verdict
        if flags["output"] not in (None, "-"):
            write_file(flags["output"], report.render(flags["format"], flags["fail_on"]))
            first_line = report.render("text").partition("\n")[0]
            print(first_line, file=sys.stderr)
        elif flags["format"] == "text":
            show(report, text_stream or sys.stdout)
        else:
            sys.stdout.write(report.render(flags["format"], flags["fail_on"]))
    return INTERRUPTED if report.interrupted else report.exit_code(flags["fail_on"])


def show(report: "Report", stream: TextIO) -> None:
    from cudnndiag.render import as_text, lines

    lines.show(list(as_text.lines(report)), stream, report.verdict)


@contextmanager
def _progress_bar() -> Iterator["Progress"]:
    """On a terminal, and only once the work has gone on long enough to need one."""
    started = time.monotonic()
    bars: list[tuple[Any, Any]] = []

    def update(what: str, done: float, total: float | None) -> None:
        if not sys.stderr.isatty() or time.monotonic() - started < 0.5:
            return
        if not bars:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

            columns = (
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TaskProgressColumn(),
                TimeElapsedColumn(),
            )
            bar = cleanup.enter_context(Progress(*columns, console=Console(stderr=True), transient=True))
            bars.append((bar, bar.add_task("", total=total)))
        from cudnndiag.render.safe import safe_line

        bar, task = bars[0]
        bar.update(task, description=safe_line(what)[:50], completed=done, total=total)

    with ExitStack() as cleanup:
        yield update
