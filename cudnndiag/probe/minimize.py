"""Shrinks a failure. A step is kept only if the same failure recurs."""

import time
from collections.abc import Sequence

from cudnndiag.model import simplify
from cudnndiag.model.command import command_of
from cudnndiag.model.conv import Conv
from cudnndiag.model.evidence import FAULTS, Case
from cudnndiag.model.finding import Finding
from cudnndiag.model.report import Progress, Report
from cudnndiag.model.words import listing
from cudnndiag.probe.session import Session
from cudnndiag.rules.diagnose import diagnose


class _OutOfTimeError(Exception):
    pass


class Shrinker:
    def __init__(
        self, session: Session, case: Case, seconds: float, progress: Progress, healthy: Sequence[Session] = ()
    ) -> None:
        """`healthy` are other cuDNN versions that get the case right, and must get the smallest right too."""
        assert isinstance(case.conv, Conv)
        self._session, self._healthy, self._progress = session, healthy, progress
        self._started, self._seconds = time.monotonic(), seconds
        self._failure = self._failure_of(case)
        self.original = case.conv
        if faults := case.having(*FAULTS):
            self.original = case.conv.through(str(faults[0].api), faults[0].id, faults[0].knobs)
        self.smallest = Case(self.original, faults[:1] or case.attempts, "failed")
        self.finished = False
        self._conv = self.original
        self._recurs: dict[Conv, bool] = {self.original: True}

    def _failure_of(self, case: Case) -> tuple[str, str | None] | None:
        errors = [each for each in diagnose(case, self._session.environment) if each.severity == "error"]
        return (errors[0].code, errors[0].status) if errors and case.verdict == "failed" else None

    def _run(self, conv: Conv) -> Case | None:
        """The case, if it fails in the same way."""
        if self._recurs.get(conv) is False or (self.original.well_formed and not conv.well_formed):
            return None
        spent = time.monotonic() - self._started
        if spent > self._seconds:
            raise _OutOfTimeError
        self._progress(f"shrinking: {simplify.elements(self._conv):,} elements", spent, self._seconds)
        case = self._session.run(conv)
        self._recurs[conv] = self._failure_of(case) == self._failure and not any(
            other.run(conv).having(*FAULTS) for other in self._healthy
        )
        return case if self._recurs[conv] else None

    def _adopt(self, conv: Conv) -> bool:
        case = self._run(conv)
        if case:
            self._conv, self.smallest = conv, case
        return case is not None

    def shrink(self) -> None:
        try:
            for name in simplify.plainer(self._conv):
                if simpler := simplify.plainer(self._conv).get(name):
                    self._adopt(simpler)
            # Coarse steps first, since a trial can take a second and the time may run out.
            for exact in (False, True):
                while sum(self._lower(size, exact) for size in simplify.sizes(self._conv)):
                    pass
            self.finished = True
            if not any(attempt.shortage for attempt in self.smallest.attempts):  # a wider type lacks memory too
                for other in simplify.swapped(self._conv).values():
                    self._run(other)
        except _OutOfTimeError:
            pass

    def _lower(self, size: simplify.Size, exact: bool) -> bool:
        start = size.get(self._conv)
        if start == size.simplest or self._adopt(size.set(self._conv, size.simplest)):
            return start != size.simplest
        passing = size.simplest
        while (value := size.get(self._conv)) - passing > 1:
            middle = (value + passing) // 2 if exact else max(value // 4, passing + 1)
            if not self._adopt(size.set(self._conv, middle)):
                if not exact and (value // 2 <= middle or not self._adopt(size.set(self._conv, value // 2))):
                    break
                passing = middle
        return size.get(self._conv) != start

    def account(self) -> list[str]:
        """What the shrinking showed. An edge is stated only where the next smaller value was tried."""
        conv = self._conv
        before, after = simplify.elements(self.original), simplify.elements(conv)
        lines = [f"Shrunk from {before:,} to {after:,} elements" + ("." if self.finished else ", and stopped early.")]
        originals = {size.name: size.get(self.original) for size in simplify.sizes(self.original)}
        edges, needless = [], [name for name in simplify.plainer(self.original) if name not in simplify.plainer(conv)]
        for size in simplify.sizes(conv):
            value = size.get(conv)
            if value > size.simplest and self._recurs.get(size.set(conv, value - 1)) is False:
                edges.append(f"{size.name} {value}")
            # Of two channel counts that must agree, one can shrink to 1 and still be half of the fault.
            elif value == size.simplest != originals.get(size.name, value) and (
                conv.well_formed or "channels" not in size.name
            ):
                needless.append(size.name)
        needed = [name for name, other in simplify.plainer(conv).items() if self._recurs.get(other) is False]
        for name, other in simplify.swapped(conv).items():
            if other in self._recurs:
                (needless if self._recurs[other] else needed).append(name)
        if edges:
            lines.append(f"The smallest case fails from {listing(edges)}: with one less of any, it does not fail so.")
        if needed:
            lines.append(f"It also depends on: {', '.join(needed)}.")
        if needless:
            lines.append(f"These do not matter: {', '.join(needless)}.")
        return lines


def add_result(report: Report, finding: Finding, shrinker: Shrinker, context: Sequence[str]) -> None:
    smallest = shrinker.smallest
    assert isinstance(smallest.conv, Conv)
    smallest.minimized, smallest.name = True, "minimized"
    smallest.command = command_of([smallest.conv], context)
    report.convolutions.append(smallest)
    finding.details += shrinker.account()
    finding.convolutions.append(len(report.convolutions) - 1)


def add_smallest(report: Report, runs: list[tuple[Session, Report]], seconds: float, progress: Progress) -> None:
    """For the report's leading failure."""
    finding = next((each for each in report.findings if each.severity == "error" and each.convolutions), None)
    if finding is None:
        report.notices.append("No convolution failed, so there was nothing to minimize.")
        return
    index = finding.convolutions[0]
    cases = [(session, own.convolutions[index]) for session, own in runs]
    failing = [(session, case) for session, case in cases if case.verdict == "failed"]
    session, case = next((pair for pair in failing if finding.culprit in pair[1].attempts), failing[0])
    if finding.culprit:
        case = Case(case.conv, [finding.culprit], "failed")
    healthy = [other for other, own in cases if own.verdict == "ok"]
    shrinker = Shrinker(session, case, seconds, progress, healthy)
    try:
        shrinker.shrink()
    except KeyboardInterrupt:  # what was found so far is worth keeping
        report.interrupted = True
    add_result(report, finding, shrinker, session.settings.words())
