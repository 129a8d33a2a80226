"""The words for a finding and its fixes, which every format shares."""

from cudnndiag.core.results.evidence import ENGINE_SEARCH
from cudnndiag.core.results.finding import Finding, Fix
from cudnndiag.core.words import listing, shorten

INTERRUPTED = "This was interrupted, so the report covers only what was done until then."
# These notes explain records of cuDNN's log, which hardly anyone reads.
ABOUT_THE_LOG = ("recovered-error", "engine-search", "gpu-null")
_NOT_RUN = {"predicted": "predicted, not run", "untested": "not tested"}


def evidence_line(finding: Finding) -> str | None:
    if finding.call == ENGINE_SEARCH:
        said = "the heuristics offered no engine"
    else:
        said = " from ".join(filter(None, (finding.status, finding.call)))
    if finding.call and not finding.call.startswith("cudnn"):
        said = finding.status or ""
    if not said or (finding.status or "").endswith("SUCCESS"):
        return f"reported: {finding.reason}" if finding.reason else None
    return f"cuDNN: {said}" + (f" ({shorten(finding.reason, 200)})" if finding.reason else "")


def headline(finding: Finding) -> str:
    return finding.message + (f" ({finding.count:,} times)" if finding.count > 1 else "")


def fix_title(fix: Fix) -> str:
    if fix.is_way_out:
        return "way out"
    if fix.proof == "untested" and not fix.cudnn_call and (fix.is_next_step or fix.command):
        return "next" if fix.is_next_step else "repair"
    return f"fix ({_how_far_tried(fix)}{'; changes the layer' if fix.changes_layer else ''})"


def _how_far_tried(fix: Fix) -> str:
    if fix.ran is None:
        return _NOT_RUN[fix.proof]
    frameworks = [name for name, line in (("PyTorch", fix.pytorch), ("JAX", fix.jax)) if line]
    return "ran in cuDNN" + (f", not tried in {listing(frameworks, 'or')}" if frameworks else "")


def fix_notes(fix: Fix) -> list[tuple[str, str]]:
    notes = {"cuDNN": fix.cudnn_call, "PyTorch": fix.pytorch, "JAX": fix.jax}
    return [(label, str(text)) for label, text in notes.items() if text]
