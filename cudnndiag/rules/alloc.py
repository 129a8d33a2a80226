"""Tensors and workspace that do not fit."""

from cudnndiag.core.evidence import Attempt, Shortage
from cudnndiag.core.finding import Candidate, Finding
from cudnndiag.core.registry import runnable
from cudnndiag.core.subjects import Problem
from cudnndiag.core.words import exact_size, size
from cudnndiag.rules.candidates import with_heuristics

# Left free for cuDNN's kernels, which load on first use, and for the reference.
_RESERVE = 1 << 29


def shortage_of(problem: Problem, attempt: Attempt) -> Shortage | None:
    if attempt.shortage:
        return attempt.shortage
    if problem.workspace is not None and attempt.workspace is not None and problem.workspace < attempt.workspace:
        return Shortage("passed", attempt.workspace, problem.workspace)
    return None


def workspace_reason(problem: Problem, attempt: Attempt) -> Finding | None:
    """For a log, which shows cuDNN's complaint but not the size that it wanted."""
    if "workSpaceSizeInBytes <" not in (attempt.reason or ""):
        return None
    passed = "the workspace" if problem.workspace is None else f"the workspace of {exact_size(problem.workspace)}"
    message = f"{passed} is smaller than {attempt.label(problem.pass_)} needs"
    return Finding("workspace-too-small", message, candidates=[_with_queried_workspace(problem)])


def _with_queried_workspace(problem: Problem, needed: int | None = None) -> Candidate:
    query = (
        "cudnnGetConvolution*WorkspaceSize" if problem.api == "legacy" else "CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE"
    )
    return Candidate(
        "pass the workspace that cuDNN asks for" + (f", {exact_size(needed)}" if needed else ""),
        problem.but(workspace=needed),
        f"allocate what {query} gives",
    )


def explain(problem: Problem, attempt: Attempt, shortage: Shortage) -> Finding:
    if shortage.of == "tensors":
        return _tensors(problem, shortage)
    needs = f"{attempt.label(problem.pass_)} needs a workspace of {exact_size(shortage.needed)}"
    details = [] if problem.pinned is not None else ["No other one needs less."]
    if shortage.of == "passed":
        message = f"{needs}, but gets {exact_size(shortage.available)}"
        candidates = [_with_queried_workspace(problem, shortage.needed), with_heuristics(problem)]
        return Finding("workspace-too-small", message, details, candidates=candidates)
    if problem.workspace is not None and shortage.of == "workspace":
        message = f"a workspace of {exact_size(problem.workspace)} does not fit in the {size(shortage.available)} free"
        return Finding("workspace-too-large", message, candidates=[_with_queried_workspace(problem)])
    candidates = [with_heuristics(problem)]
    if shortage.of == "limit":
        message = f"{needs}, over the limit of {exact_size(shortage.available)}"
        summary = f"raise the limit to {exact_size(shortage.needed)}"
        candidates.append(Candidate(summary, problem.but(workspace_limit=shortage.needed), "allow a larger workspace"))
    else:
        message = f"{needs}, but only {size(shortage.available)} is free"
    candidates += runnable(problem).scaled_down(problem, shortage.available / shortage.needed)
    return Finding("workspace-too-large", message, details, candidates=candidates)


def _tensors(problem: Problem, shortage: Shortage) -> Finding:
    message = f"the tensors need {exact_size(shortage.needed)}, and {size(shortage.available)} is free"
    finding = Finding("out-of-memory", message)
    runnable(problem).out_of_memory(problem, finding, shortage.available)
    return finding


def largest_batch(finding: Finding, available: int, batch: int, per_batch: int, fixed: int = 0) -> int:
    """The most samples whose tensors fit, which it also adds to the finding's details. 0 if not even one does."""
    fitting = min(max(0, available - _RESERVE - fixed) // max(1, per_batch // batch), batch - 1)
    spare = f"with {size(_RESERVE)} to spare"
    finding.details.append(
        f"The largest batch that fits, {spare}, is {fitting:,}." if fitting else f"Not even one sample fits, {spare}."
    )
    return fitting
