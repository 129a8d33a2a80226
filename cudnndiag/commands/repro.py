"""Chooses the case and the attempt that a program should show."""

from cudnndiag.core.results.evidence import FAULTS
from cudnndiag.core.results.report import Report
from cudnndiag.ops.registry import layer_named
from cudnndiag.render.environment import cudnn_and_gpu
from cudnndiag.render.safe import safe_command, safe_line


def add_repro(report: Report, language: str) -> None:
    case = min(report.cases, key=lambda each: (not each.minimized, not each.having(*FAULTS), each.verdict != "failed"))
    # Of refusals, the graph API's is the more telling, since it refuses less.
    attempts = case.having(*FAULTS) or sorted(case.working or case.attempts, key=lambda each: each.api != "graph")
    if not attempts:
        report.notices.append("Nothing was run, so there is no program to write.")
        return
    about = [finding.message for finding in report.findings if finding.concerns(case)][:1] or [report.summary]
    seen = "Seen with" if report.evidence == "executed" else "Predicted, not run, for"
    about += [f"{seen} {cudnn_and_gpu(report.environment) or 'no cuDNN'}"]
    command = safe_command(case.command or "").replace("\n", " ")
    operation = layer_named(case.subject.kind)
    case.repro = operation.program(language, case.subject, attempts[0], [*map(safe_line, about), command])
    case.repro_language = "c" if language == "c" else "python"
