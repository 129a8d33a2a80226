"""Gets a command's report to the user, whatever happens while it is made."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, TextIO

import click

from cudnndiag.cli.exit_codes import BAD_USAGE, INTERRUPTED
from cudnndiag.cli.flags import Flags, all_settings
from cudnndiag.core.errors import InputError
from cudnndiag.core.files import written
from cudnndiag.core.files.atomic import is_replaced, replacing

if TYPE_CHECKING:
    from cudnndiag.core.results.diagnosis import Progress
    from cudnndiag.render.report import Report

_WRITTEN = {
    "output": written.REPORT,
    "save-log": written.LOG,
    "emit-suite": written.SUITE,
    "save-device": written.DEVICE,
    "save-errata": written.ERRATA,
}
_NOT_OUR_FAULT = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP)


def remark(line: str) -> None:
    """On standard error, whose failure changes no result."""
    with suppress(OSError):
        print(line, file=sys.stderr)


def complain(message: str) -> int:
    from cudnndiag.render.safe import printable
    from cudnndiag.render.secrets import without_secrets

    remark(f"cudnndiag: {printable(without_secrets(message))}")
    return BAD_USAGE


def file_problem(error: OSError) -> str:
    from cudnndiag.core.words import shorten

    name = f"{shorten(str(error.filename), 300)} cannot be used" if error.filename else "reading or writing failed"
    return f"{name}: {error.strerror or error}."


def destinations(flags: Flags) -> dict[str, str]:
    """The files that the flags name, by flag."""
    named = {name: flags.get(name.replace("-", "_")) for name in _WRITTEN}
    return {name: path for name, path in named.items() if path is not None and (name, path) != ("output", "-")}


def all_inputs(flags: Flags, inputs: Iterable[str | None]) -> list[str | None]:
    from cudnndiag.commands.destinations import inputs_of_settings

    return [*inputs, *inputs_of_settings(all_settings(flags) if "cudnn" in flags else [])]


def check_destinations(
    flags: Flags, inputs: Iterable[str | None] = (), output: written.Written = written.REPORT
) -> None:
    if named := destinations(flags):
        from cudnndiag.commands.destinations import check_destination, overwrites

        inputs, report = list(inputs), named.get("output")
        if report and is_replaced(report) and written.REPORT.is_at(report) and not overwrites(report, inputs):
            click.get_current_context().with_resource(_replacing_stale_report(report, flags))
        taken, kinds = all_inputs(flags, inputs), _WRITTEN | {"output": output}
        for name, path in named.items():
            check_destination(f"--{name}", path, kinds[name], taken, flags["force"])
            taken.append(f"./{path}" if path == "-" else path)


def spare_new_files(flags: Flags) -> int:
    """Drops each destination that a program has meanwhile filled with a file of its own. Returns an exit code."""
    code = 0
    for name, path in destinations(flags).items():
        if name != "save-log" and not flags["force"] and is_replaced(path) and not _WRITTEN[name].is_at(path):
            flags[name.replace("-", "_")] = None
            code = complain(f"the program wrote {path} itself, so --{name} did not replace it. --force would.")
    return code


@contextmanager
def _replacing_stale_report(path: str, flags: Flags) -> Iterator[None]:
    """Where a command ends without a report, CI must not read the one before it."""
    before = os.stat(path)
    try:
        yield
    finally:
        with suppress(OSError):
            if (os.stat(path).st_ino, os.stat(path).st_mtime_ns) == (before.st_ino, before.st_mtime_ns):
                from cudnndiag.commands.conclude import report_of_nothing

                with replacing(path) as file:
                    file.write(report_of_nothing(None).render(flags["format"]).encode())


def guarded(make: Callable[..., "Report"]) -> "Report":
    """`make` takes the keyword `progress`."""
    from cudnndiag.commands.destinations import UnsavedError

    try:
        with _progress_bar() as progress:
            return make(progress=progress)
    except UnsavedError as error:
        deliver(error.report, click.get_current_context().params)
        raise
    except InputError:
        raise
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, OSError) and error.errno in _NOT_OUR_FAULT:
            raise InputError(file_problem(error)) from None
        from cudnndiag.commands.conclude import report_of_nothing

        return report_of_nothing(error)


@contextmanager
def printing(stream: TextIO) -> Iterator[TextIO]:
    try:
        yield stream
        stream.flush()
    except BrokenPipeError:
        pass  # `| head` must not change the verdict
    except OSError as error:
        name = "standard error" if stream is sys.stderr else "standard output"
        why = "it is closed" if error.errno == errno.EBADF else error.strerror
        raise InputError(f"{name} cannot be written: {why}.") from None


def write_file(path: str, text: str, spare: TextIO | None = None) -> None:
    """If that fails, the text is printed to `spare`, so that the result is not lost with the file."""
    try:
        with replacing(path) as file:
            file.write(text.encode(errors="backslashreplace"))
    except OSError as error:
        with printing(spare or sys.stdout) as stream:
            stream.write(text)
        raise InputError(f"{path} could not be written ({error.strerror}), so its content was printed.") from None


def write_beside(report: "Report", path: str, text: str, *notices_if_written: str) -> int:
    """Writes a further file, whose failure must not cost the report. Returns an exit code, which is 0 if it worked."""
    try:
        write_file(path, text, sys.stderr)
    except InputError as error:
        report.notices.append(f"{path} could not be written.")
        return complain(str(error))
    report.notices += notices_if_written
    return 0


def _save_errata(report: "Report", path: str) -> int:
    import json

    from cudnndiag.rules.offers import errata_file

    rules = errata_file(report)
    if rules is None:
        report.notices.append(f"There is no errata rule to save, so {path} was not written.")
        return 0
    notice = f"The errata rules are in {path}. Name that file in CUDNN_ERRATA_JSON_FILE to use them."
    return write_beside(report, path, json.dumps(rules, indent=2) + "\n", notice)


def deliver(report: "Report", flags: Flags, text_stream: TextIO | None = None) -> int:
    """Returns the exit code."""
    unsaved = _save_errata(report, flags["save_errata"]) if flags.get("save_errata") else 0
    if flags["output"] not in (None, "-"):
        write_file(flags["output"], report.render(flags["format"], flags["fail_on"], verbose=flags["verbose"]))
        remark(report.render("text").partition("\n")[0])
    else:
        with printing(text_stream or sys.stdout) as stream:
            if flags["format"] == "text":
                show(report, stream, flags["verbose"])
            else:
                stream.write(report.render(flags["format"], flags["fail_on"]))
    return INTERRUPTED if report.interrupted else unsaved or report.exit_code(flags["fail_on"])


def show(report: "Report", stream: TextIO, verbose: bool) -> None:
    from cudnndiag.render import as_text, lines
    from cudnndiag.render.safe import keeping_case_names

    with keeping_case_names(report):
        lines.show(list(as_text.lines(report, verbose)), stream, report.verdict)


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

            label = TextColumn("{task.description}", markup=False)
            columns = label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
            bar = cleanup.enter_context(Progress(*columns, console=Console(stderr=True), transient=True))
            bars.append((bar, bar.add_task("", total=total)))
        from cudnndiag.render.safe import safe_line

        bar, task = bars[0]
        bar.update(task, description=safe_line(what)[:50], completed=done, total=total)

    with ExitStack() as cleanup:
        yield update
