"""Chooses the case and the attempt that a program should show."""

from cudnndiag.model.conv import Conv
from cudnndiag.model.evidence import FAULTS
from cudnndiag.model.report import Report
from cudnndiag.render import phrases, repro_c, repro_torch
from cudnndiag.render.safe import safe_line


def add_repro(report: Report, language: str) -> None:
    case = min(
        report.convolutions, key=lambda each: (not each.minimized, not each.having(*FAULTS), each.verdict != "failed")
    )
    assert isinstance(case.conv, Conv)
    # Of refusals, the graph API's is the more telling, since it refuses less.
    attempts = case.having(*FAULTS) or sorted(case.working or case.attempts, key=lambda each: each.api != "graph")
    if not attempts:
        report.notices.append("Nothing was run, so there is no program to write.")
        return
    index = next(position for position, each in enumerate(report.convolutions) if each is case)
    about = [finding.message for finding in report.findings if index in finding.convolutions][:1] or [report.summary]
    seen = "Seen with" if report.evidence == "executed" else "Predicted, not run, for"
    about += [f"{seen} {next(phrases.environment_lines(report.environment), 'no cuDNN')}", case.command or ""]
    writer = repro_c if language == "c" else repro_torch
    case.repro = writer.program(case.conv, attempts[0], [safe_line(line) for line in about])
