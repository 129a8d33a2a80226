"""The command to run next, for a logged failure whose cause is not known, or lies in the installation."""

from dataclasses import replace

from cudnndiag.core.results.finding import Finding, Fix
from cudnndiag.core.results.report import Report
from cudnndiag.ops.registry import operation_of
from cudnndiag.rules.attempts.causes import usual_causes

RUN_A_PROGRAM = "cudnndiag run -- python your_program.py"
FIND_THE_NAN = Fix(
    "find the operation that makes it", pytorch="torch.autograd.set_detect_anomaly(True)", is_next_step=True
)


def add_next_steps(report: Report) -> None:
    for finding in report.findings:
        if finding.code == "earlier-fault" and report.command:
            finding.fixes = [
                replace(fix, command=fix.command and fix.command.replace(RUN_A_PROGRAM, report.command))
                for fix in finding.fixes
            ]
        needs_own_values = finding.bars_ok and any(
            each.needs_odd_values for case in finding.cases for each in case.suspects
        )
        if (finding.code == "nan-loss" or needs_own_values) and not finding.fixes:
            verified = (report.command or RUN_A_PROGRAM).replace(" run ", " run --verify ", 1)
            _add(finding, "check cuDNN's results on the program's own tensors, and find the first NaN", verified)
            continue
        if (
            any(fix.command or not finding.cases for fix in finding.fixes)
            or finding.severity == "note"
            or finding.code in ("nothing-logged", "program-failed", "values-unchecked")
        ):
            continue
        case = next((each for each in finding.cases if each.command), None)
        if finding.category == "env" or finding.call == "cudnnCreate":
            _add(finding, "on that machine, check the installation and the GPU", "cudnndiag doctor")
        elif finding.category == "undetermined" or finding.code in ("wrong-result", "known-fault"):
            if finding.code == "execution-fault":
                finding.details += usual_causes(finding.status, finding.call)
            if case:
                pinned = any(problem.pinned is not None for problem in case.passes)
                summary = f"on that GPU, run the {operation_of(case.subject).noun} alone"
                _add(finding, summary, f"{case.command}{'' if pinned else ' --all'}")
            pasted = not finding.cites_log and finding.code != "known-fault"
            lacks_arguments = case is None and not any(each.subject.has_sizes for each in finding.cases)
            if (pasted or lacks_arguments) and report.command is None:
                blocking = "CUDA_LAUNCH_BLOCKING=1 " * finding.reported_late
                _add(finding, "log the program, to see the call and its arguments", blocking + RUN_A_PROGRAM)


def _add(finding: Finding, summary: str, command: str) -> None:
    finding.fixes.append(Fix(summary, command, is_next_step=True))
