"""Runs a suite in one session, and holds each case against what was expected of it."""

import time
from collections.abc import Sequence
from operator import length_hint

from cudnndiag.model.conv import Conv
from cudnndiag.model.evidence import FAULTS, Case
from cudnndiag.model.finding import Finding, merged
from cudnndiag.model.report import Progress, Report, worst
from cudnndiag.model.resources import DATA
from cudnndiag.model.suite import Layer, load_suite
from cudnndiag.model.tensor import LAYOUTS
from cudnndiag.model.verdict import conclude, standing
from cudnndiag.model.words import plural
from cudnndiag.probe.crew import crew, usual_jobs
from cudnndiag.probe.examine import blamed, report_on
from cudnndiag.probe.fixes import Prover
from cudnndiag.probe.session import Session
from cudnndiag.rules.baseline import Baseline
from cudnndiag.rules.diagnose import findings_of
from cudnndiag.rules.dtype import FIRST_WITH_BF16
from cudnndiag.rules.offers import offer_untested

# Tracing and proving cost many times a run, and of a thousand failures the first ones tell the story.
_MOST_INVESTIGATED = 20
# Each variant of a depthwise layer makes cuDNN compile up to three engines.
_DEPTHWISE_LAYOUTS = {"f32": "nchw", "f16": "nhwc", "bf16": "nchw"}
_MOST_JOBS = 5  # more gain nothing, since the driver makes and frees their contexts one at a time


def _variant(conv: Conv, dtype: str, layout: str) -> Conv:
    conv = conv.typed(dtype, "f32").laid_out(layout)
    # The legacy API's heuristics take three seconds over this pass, as long as the whole suite without it.
    slow = conv.groups > 1 and dtype == "bf16" and conv.pass_ == "wgrad"
    return conv.but(api="graph") if slow else conv


def smoke_suite(sm: int | None) -> list[Layer]:
    dtypes = ("f32", "f16", "bf16") if (sm or 0) >= FIRST_WITH_BF16 else ("f32", "f16")
    return [
        Layer(f"{layer.name}-{dtype}-{layout}", [_variant(conv, dtype, layout) for conv in layer.convs])
        for layer in load_suite(DATA / "smoke.toml")
        for dtype in dtypes
        for layout in LAYOUTS
        if layer.convs[0].groups == 1 or layout == _DEPTHWISE_LAYOUTS[dtype]
    ]


class _Run:
    def __init__(self, session: Session, every: bool, baseline: Baseline | None, trace_all: bool) -> None:
        self._session, self._every, self._baseline, self._trace_all = session, every, baseline, trace_all
        self.cases: list[Case] = []
        self.findings: list[Finding] = []
        self._investigated = 0

    def case(self, session: Session, conv: Conv, layer: Layer) -> Case:
        started = time.monotonic()
        case = session.run(conv, self._every, traced=self._trace_all)
        surprise = (
            case.verdict == "failed" and layer.expect == "ok" and not (self._baseline and self._baseline.excuses(case))
        )
        if surprise and not self._trace_all and not case.having("timeout") and self._investigated < _MOST_INVESTIGATED:
            self._investigated += 1
            traced = session.run(conv, self._every, timed=self._every, traced=True)
            case = traced if traced.verdict == "failed" else case  # a failure that comes and goes is still one
        case.name, case.expected, case.seconds = layer.name, layer.expect, time.monotonic() - started
        return case

    def judge(self, layer: Layer, own: list[Case]) -> None:
        first = len(self.cases)
        self.cases += own
        ran = [first + position for position, case in enumerate(own) if case.attempts]
        findings = findings_of(self.cases, self._session.environment, ran)
        if layer.expect == "ok":
            for case in own:
                case.as_expected = None if case.verdict == "undetermined" else case.verdict == "ok"
        else:
            findings += self._against_expectation(layer, own, findings, first)
        for case in own:
            case.in_baseline = bool(case.as_expected is False and self._baseline and self._baseline.excuses(case))
        for finding in findings:
            case = self.cases[finding.convolutions[0]]
            foreseen = case.as_expected and (finding.severity == "error" or finding.code == layer.expect)
            if foreseen or (case.in_baseline and finding.severity != "note"):
                finding.severity = "note"
                finding.details.append("This is as the suite expects." if foreseen else "The baseline has this too.")
        self.findings += findings

    def _against_expectation(self, layer: Layer, own: list[Case], findings: list[Finding], first: int) -> list[Finding]:
        """A layer fails, or shows a code, if any of its passes does."""
        verdict = worst(case.verdict for case in own)
        met = verdict == "failed" if layer.expect == "failed" else any(each.code == layer.expect for each in findings)
        # Expecting a warning does not excuse a failure of another kind.
        if met and layer.expect != "failed" and verdict == "failed":
            met = any(each.code == layer.expect and each.severity == "error" for each in findings)
        # Wrong values, a crash or a hang are excused only by their own code, and a hang not even by "failed".
        for position, case in enumerate(own, start=first):
            named = any(each.code == layer.expect and position in each.convolutions for each in findings)
            met = met and (named or not case.having(*(("timeout",) if layer.expect == "failed" else FAULTS)))
        for case in own:
            case.as_expected = True if met else None if verdict == "undetermined" else False
        if met or verdict == "undetermined":
            return []
        shown = next((each.code for each in findings if each.severity == "error"), "no failure")
        wanted = "a failure" if layer.expect == "failed" else layer.expect
        finding = Finding("unexpected-result", f"the suite expects {wanted}, but there is {shown}")
        finding.convolutions = list(range(first, first + len(own)))
        return [finding]


def _run_all(
    run: _Run, session: Session, layers: Sequence[Layer], results: list[list[Case]], jobs: int, progress: Progress
) -> bool:
    """Fills `results` as it goes, and says whether it got to the end."""
    places = [(row, column) for row, layer in enumerate(layers) for column in range(len(layer.convs))]
    if jobs > 1:  # grouped layers are the ones that compile engines, and should not be left for last
        places.sort(key=lambda place: layers[place[0]].convs[0].groups == 1)
    waiting = iter(places)

    def job(own: Session) -> None:
        for row, column in waiting:  # one iterator, which the workers share
            results[row][column] = run.case(own, layers[row].convs[column], layers[row])

    try:
        with crew(session, jobs) as workers:
            workers.work(job, lambda: progress("checking", len(places) - length_hint(waiting), len(places)))
    except KeyboardInterrupt:
        return False
    return True


def run_suite(
    session: Session,
    layers: Sequence[Layer] | None,
    every: bool,
    baseline: Baseline | None,
    progress: Progress,
    trace_all: bool = False,
) -> Report:
    possible = not session.failure and (session.on_gpu or session.settings.target is not None)
    jobs = min(usual_jobs(session), _MOST_JOBS) if layers is None and not trace_all else 1
    layers = layers or smoke_suite(session.environment.sm)
    run = _Run(session, every, baseline, trace_all)
    results = [[Case(conv, name=layer.name, expected=layer.expect) for conv in layer.convs] for layer in layers]
    interrupted = possible and not _run_all(run, session, layers, results, jobs, progress)
    for layer, own in zip(layers, results, strict=True):
        run.judge(layer, own)
    cases, findings = run.cases, merged(run.findings)
    try:
        if not interrupted:
            findings = blamed(findings, session)
            Prover(session).prove([each for each in findings if each.severity == "error"][:_MOST_INVESTIGATED], cases)
    except KeyboardInterrupt:
        interrupted = True
        session.worker.stop()
    for finding in findings:
        if finding.severity != "note" and not finding.fixes:
            offer_untested(finding, [], session.environment.sm, session.settings.words())
    report = report_on(session, cases, findings)
    report.interrupted, report.every_attempt = interrupted, every
    if not possible and not session.failure:
        report.notices = [
            "There is no NVIDIA driver. On a runner without a GPU, name one to predict for: --target h100."
        ]
        report.summary = "nothing was run"
    report.summary = report.summary or _summary(cases, session.on_gpu, interrupted)
    return conclude(report)


def _summary(cases: list[Case], executed: bool, interrupted: bool) -> str:
    counts = {
        "as expected": sum(bool(case.as_expected) for case in cases),
        "not as expected": sum(standing(case) == "failed" for case in cases),
        "no worse than the baseline": sum(case.in_baseline for case in cases),
        "undetermined": sum(case.as_expected is None and bool(case.attempts) for case in cases),
        "not run": sum(not case.attempts for case in cases),
    }
    tally = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
    total = plural(len(cases), "convolution pass") + ("" if executed else ", by prediction")
    return f"{'interrupted; ' * interrupted}of {total}: {tally}"
