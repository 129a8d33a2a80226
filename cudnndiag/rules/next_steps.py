"""The command to run next, for a logged failure whose cause is not known, or lies in the installation."""

from cudnndiag.model.finding import Fix
from cudnndiag.model.report import Report
from cudnndiag.rules.causes import usual_causes

_RUN = "cudnndiag run -- python your_program.py"


def add_next_steps(report: Report) -> None:
    for finding in report.findings:
        if (
            finding.fixes
            or finding.severity == "note"
            or finding.code in ("nothing-logged", "program-failed", "values-unchecked")
        ):
            continue
        command = next(filter(None, (report.convolutions[index].command for index in finding.convolutions)), None)
        if finding.category == "env" or finding.call == "cudnnCreate":
            finding.fixes.append(Fix("on that machine, check the installation and the GPU", "cudnndiag doctor"))
        elif finding.category == "undetermined" or finding.code in ("wrong-result", "known-fault"):
            if finding.code == "execution-fault":
                finding.details += usual_causes(finding.status, finding.call)
            if command:
                pinned = "--engine" in command or "--algo" in command
                finding.fixes.append(Fix("on that GPU, run the convolution alone", command + " --all" * (not pinned)))
            pasted = not finding.trace.startswith(("I! ", "E! ", "W! ")) and finding.code != "known-fault"
            if (pasted or not command) and report.command is None:
                blocking = "CUDA_LAUNCH_BLOCKING=1 " * (finding.code == "execution-fault" or "CUDA" in finding.message)
                finding.fixes.append(Fix("log the program, to see the call and its arguments", blocking + _RUN))
