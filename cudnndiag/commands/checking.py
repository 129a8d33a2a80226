"""What `check` and `check_model` share: one suite on each cuDNN, and the files that are written."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import chain
from os import fspath

from cudnndiag.commands.check import run_suite
from cudnndiag.commands.destinations import check_destination, inputs_of_settings
from cudnndiag.commands.saving import UnsavedError, with_saved_log
from cudnndiag.commands.suites import suite_of_program
from cudnndiag.core.files import written
from cudnndiag.core.files.atomic import File, replacing
from cudnndiag.core.results.evidence import Environment
from cudnndiag.core.results.report import Progress, Report
from cudnndiag.core.results.timing import check_budget
from cudnndiag.core.results.verdict import conclude
from cudnndiag.core.settings import Settings
from cudnndiag.live.examine import each_in_turn
from cudnndiag.live.session import Session
from cudnndiag.live.side_by_side import comparisons, side_by_side
from cudnndiag.live.speed.across_versions import hold_to_baseline, time_side_by_side
from cudnndiag.live.speed.layers import add_speed
from cudnndiag.ops.suite import Layer, Suite, suite_text
from cudnndiag.rules.upgrades.baseline import Baseline


def check_suite(
    load: Callable[[Callable[[], list[Environment]]], Suite | None],
    settings: Sequence[Settings],
    *,
    inputs: Iterable[File] = (),
    command: str | None = None,
    every: bool,
    speed: bool,
    budget: float | None,
    baseline: File | None,
    emit_suite: File | None,
    save_log: File | None,
    force: bool,
    progress: Progress,
) -> Report:
    """`load` gives None for the built-in suite. It may ask for the environments, which waits for the children."""
    check_budget(budget, speed)
    taken: Iterable[File | None] = chain(inputs, [baseline], inputs_of_settings(settings))
    if emit_suite is not None:
        taken = list(taken)
        check_destination("emit_suite", emit_suite, written.SUITE, taken, force)
        taken.append(emit_suite)
    layers: list[Layer] = []

    def work(log: str | None) -> Report:
        with ExitStack() as cleanup:
            # The children load their libraries while the suite is read.
            sessions = [cleanup.enter_context(Session(each)) for each in settings]
            suite = load(lambda: [each.environment for each in sessions])
            before = Baseline(fspath(baseline)) if baseline is not None else None

            def on_one(session: Session) -> Report:
                own = run_suite(session, suite.layers if suite else None, every, before, progress, log is not None)
                session.save_trace(log, append=session is not sessions[0])
                return own

            reports = each_in_turn(sessions, on_one)
            if speed and len(sessions) == 1:
                add_speed(reports[0], sessions[0], budget, progress)
            elif speed and len(reports) == len(sessions):
                time_side_by_side(list(zip(sessions, reports, strict=True)), budget, progress)
            if speed and before and not any(each.interrupted for each in reports):
                for session, own in zip(sessions, reports, strict=True):
                    hold_to_baseline(own, session, before)
        report = side_by_side(reports)
        report.comparisons = comparisons(reports)
        report.command = command
        if emit_suite is not None:
            layers.extend(suite.layers if suite else suite_of_program(report).layers)
        return _with_remarks(report, suite) if suite else report

    report = with_saved_log(save_log, taken, force, work)
    if emit_suite is not None:
        _emit(report, layers, emit_suite)
    return report


def _with_remarks(report: Report, suite: Suite) -> Report:
    report.notices = [*suite.gaps, *suite.notices, *(report.notices if suite.layers else ())]
    report.basis.gaps += suite.gaps
    # A layer that failed has a fuller diagnosis already, with fixes.
    diagnosed = {place for case in report.cases if case.verdict == "failed" for place in case.where}
    faults = [fault for fault in suite.faults if not diagnosed.issuperset(fault.where)]
    report.findings = sorted([*report.findings, *faults], key=lambda finding: finding.rank)
    if not suite.layers:
        report.summary = (
            "no layer could be checked" if suite.gaps or faults else "the model has no layer to check with cuDNN"
        )
    elif suite.gaps:
        report.summary += "; a part of the model was not checked"
    if faults:
        report.summary = f"{faults[0].message}; {report.summary}"
    return conclude(report)


def _emit(report: Report, layers: Sequence[Layer], path: File) -> None:
    if not layers:
        report.notices.append("There is no layer, so no suite was written.")
        return
    try:
        with replacing(path) as file:
            file.write(suite_text(layers).encode(errors="replace"))
    except OSError as error:
        raise UnsavedError(f"the suite cannot be saved as {path}: {error.strerror}.", report) from None
