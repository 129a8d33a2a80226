"""The verdict and the summary of `run --verify`."""

import os
from collections import Counter

from cudnndiag.core.results.report import Report
from cudnndiag.core.results.verdict import conclude
from cudnndiag.core.words import plural, shell_path
from cudnndiag.logs.hook_notes import Hooked
from cudnndiag.rules.programs.hooked_layers import is_about

_WHY_IN_BRIEF = {
    "dropout": "dropout",
    "diagonal": "ambiguous causal mask",
    "zeros": "all close to zero",
    "failed": "no reference",
}
_NOT_ATTACHED = (
    "--verify checked nothing, since it sees only PyTorch programs whose Python reads PYTHONPATH. "
    "--replay verifies the operations of any program, on inputs of its own."
)


def conclude_verified(report: Report, hooked: Hooked) -> None:
    """`--verify` asked for comparisons, so a healthy log alone is not enough."""
    compared = {(id(each.site), name) for each in hooked.right if each.facts["by_cudnn"] for name in each.passes}
    for saved in hooked.saved:
        report.notices.append(
            "The first bad call's operands were saved. This shows it: "
            f"python {shell_path(os.path.relpath(saved['script']))}"
            if "script" in saved
            else f"The tensors could not be saved: {saved['error']}"
        )
    if hooked.pytorch is None:
        report.notices.append(_NOT_ATTACHED)
    was_in_doubt = _trust_own_values(report, hooked)
    if conclude(report).verdict != "ok":
        if report.verdict == "undetermined" and was_in_doubt:
            report.summary = next((each.message for each in report.findings if each.bars_ok), report.summary)
        return
    if hooked.blind.keys() & {"fault", "too-many", "lost"} or not compared:
        share = "not all" if compared else "none"
        summary = f"no failure is shown, but {share} of cuDNN's results could be compared on the program's own tensors"
        report.basis.gaps.append(summary)
    else:
        summary = (
            f"cuDNN gave the right values on the program's own tensors, in {plural(len(compared), 'distinct pass')}"
        )
    unchecked = Counter(_WHY_IN_BRIEF[each.facts["why"]] for each in hooked.unchecked)
    missed = [f"{plural(count, 'pass')} not compared ({why})" for why, count in unchecked.items()]
    report.summary = "; ".join(filter(None, (summary, *missed, report.basis.replayed)))
    conclude(report)


def _trust_own_values(report: Report, hooked: Hooked) -> bool:
    """A fault that gives NaN only on odd inputs did not strike a layer whose every call was watched for NaN."""
    watched = [] if hooked.bad or "cuda-graphs" in hooked.blind else hooked.right + hooked.unchecked
    cleared = [
        case
        for case in report.cases
        if case.suspects
        and all(each.needs_odd_values for each in case.suspects)
        and any(is_about(each, case.subject) for each in watched)
    ]
    for case in cleared:
        case.verdict, case.suspects = "ok", []
    for finding in report.findings if cleared else ():
        finding.settle_doubt("The program's own values gave no NaN.")
    return bool(cleared)
