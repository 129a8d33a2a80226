"""Tensors and workspace that do not fit a GPU, or that may not fit a target."""

from dataclasses import replace

from cudnndiag.core.results.evidence import Attempt, Environment, Shortage
from cudnndiag.core.results.finding import Candidate, Finding, with_heuristics
from cudnndiag.core.subjects import LayerPass, Problem
from cudnndiag.core.targets import shares_system_memory
from cudnndiag.core.words import exact_size, size
from cudnndiag.ops.registry import operation_of

# Left free for cuDNN's kernels, which load on first use, and for the reference.
_RESERVE = 1 << 29
_TO_SETTLE = (
    "Whether it fits depends on the GPU's real size. A card's name with its size narrows that, as in --target "
    "'A100 80GB' or 'RTX A6000 49140MiB'. The file that `doctor --save-device` writes on the GPU settles it."
)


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
    return Candidate(
        "pass the workspace that cuDNN asks for" + (f", {exact_size(needed)}" if needed else ""),
        problem.but(workspace=needed),
        f"allocate what {problem.api_terms.workspace_query} gives",
    )


def explain(problem: Problem, attempt: Attempt, shortage: Shortage, environment: Environment) -> Finding:
    if shortage.of in ("tensors", "workspace"):
        return _lack_of_memory(problem, attempt, shortage, environment)
    needs, details = _workspace_need(problem, attempt, shortage)
    if shortage.of == "passed":
        message = f"{needs}, but gets {exact_size(shortage.available)}"
        candidates = [_with_queried_workspace(problem, shortage.needed), with_heuristics(problem)]
        return Finding("workspace-too-small", message, details, candidates=candidates)
    message = f"{needs}, over the limit of {exact_size(shortage.available)}"
    summary = f"raise the limit to {exact_size(shortage.needed)}"
    larger = Candidate(summary, problem.but(workspace_limit=shortage.needed), "allow a larger workspace")
    finding = Finding("workspace-too-large", message, details, candidates=[with_heuristics(problem), larger])
    return _with_less_workspace(finding, problem, shortage.available / shortage.needed)


def _with_less_workspace(finding: Finding, problem: Problem, share: float) -> Finding:
    """Adds the changes that need only this share of it."""
    if isinstance(problem, LayerPass):
        _add_smaller(finding, problem, int(problem.batch * share))
    return finding


def _add_smaller(finding: Finding, problem: LayerPass, batch: int) -> None:
    fixes = operation_of(problem).fixes
    if batch:
        finding.candidates += fixes.with_batch(problem, batch)
    finding.candidates += fixes.remedies(problem, finding)


def _workspace_need(problem: Problem, attempt: Attempt, shortage: Shortage) -> tuple[str, list[str]]:
    needs = f"{attempt.label(problem.pass_)} needs a workspace of {exact_size(shortage.needed)}"
    return needs, [] if problem.pinned is not None else ["No other one needs less."]


def _lack_of_memory(problem: Problem, attempt: Attempt, shortage: Shortage, environment: Environment) -> Finding:
    least = environment.memory_least
    if shortage.of == "tensors":
        finding = _tensors(problem, shortage, environment)
    else:
        finding = _workspace(problem, attempt, shortage, environment)
    if least is not None:
        finding.candidates = [each for each in finding.candidates if each.problem.bytes <= least]
    if attempt.outcome == "skipped":
        finding.code, finding.severity = "memory-unknown", "warning"
        finding.details.insert(0, _TO_SETTLE)
    elif environment.target is None and shortage.needed <= shortage.available:
        finding.details += page_cache_advice(environment)
    return finding


def _tensors(problem: Problem, shortage: Shortage, environment: Environment) -> Finding:
    least = environment.memory_least
    room = f"{size(shortage.available)} is free" if least is None else _range_of(environment)
    finding = Finding("out-of-memory", f"the tensors need {exact_size(shortage.needed)}, and {room}")
    if isinstance(problem, LayerPass):
        batch = _largest_batch(problem, shortage.available if least is None else least)
        spare = f"with {size(_RESERVE)} to spare"
        finding.details = [
            ", ".join(f"{name} {size(tensor.bytes)}" for name, tensor in problem.tensors.items()),
            f"The largest batch that fits, {spare}, is {batch:,}." if batch else f"Not even one sample fits, {spare}.",
        ]
        _add_smaller(finding, problem, batch)
    return finding


def _workspace(problem: Problem, attempt: Attempt, shortage: Shortage, environment: Environment) -> Finding:
    least = environment.memory_least
    if problem.workspace is None:
        needs, details = _workspace_need(problem, attempt, shortage)
        candidates = [with_heuristics(problem)]
        message = f"{needs}, but only {size(shortage.available)} is free"
    else:
        needs, details = f"a workspace of {exact_size(problem.workspace)} is passed", []
        candidates = [_with_queried_workspace(problem)]
        message = f"a workspace of {exact_size(problem.workspace)} does not fit in the {size(shortage.available)} free"
    if least is not None:
        message = f"{needs} beside {size(problem.bytes)} of tensors, and {_range_of(environment)}"
    finding = Finding("workspace-too-large", message, details, candidates=candidates)
    if problem.workspace is not None:
        return finding
    # Tensors and workspace shrink together, which matters where the tensors alone exceed the least memory.
    share = shortage.available / shortage.needed if least is None else least / (problem.bytes + shortage.needed)
    return _with_less_workspace(finding, problem, share)


def _range_of(target: Environment) -> str:
    return f"the target has between {size(target.memory_least or 0)} and {size(target.memory_total or 0)}"


def page_cache_advice(environment: Environment) -> list[str]:
    """For an allocation that failed."""
    if not shares_system_memory(environment.sm):
        return []
    return [
        "This GPU shares the system's memory, and its driver can fail to take back what only caches files. "
        "`sync && echo 3 | sudo tee /proc/sys/vm/drop_caches` empties that cache."
    ]


def _largest_batch(problem: LayerPass, available: int) -> int:
    """The most samples whose tensors fit. 0 if not even one does."""
    per_sample = max(1, (problem.bytes - problem.parameter_bytes) // problem.batch)
    return min(max(0, available - _RESERVE - problem.parameter_bytes) // per_sample, problem.batch - 1)


def judged_by_memory(problem: Problem, attempt: Attempt, environment: Environment) -> Attempt:
    """What fits the least stands, what exceeds the most is refused, and what lies between is not predicted."""
    most = environment.memory_total
    # The worker passes over an engine whose workspace may not fit, in search of one that surely does.
    passed_over = attempt.shortage if attempt.shortage and attempt.shortage.of == "workspace" else None
    unknown = attempt.outcome == "skipped" and attempt.by == "rules"
    if most is None or not (attempt.outcome == "predicted" or passed_over or unknown):
        return attempt
    least = most if environment.memory_least is None else environment.memory_least
    workspace = max(problem.workspace or 0, passed_over.needed if passed_over else attempt.workspace or 0)
    if shortage := _shortage(problem.bytes, workspace, most):
        return replace(attempt, outcome="refused", shortage=shortage)
    if not unknown and (shortage := _shortage(problem.bytes, workspace, least)):
        reason = f"it needs {size(problem.bytes + workspace)}, and the target may have only {size(least)}"
        return replace(attempt, outcome="skipped", by="rules", reason=reason, shortage=shortage)
    return attempt


def _shortage(tensors: int, workspace: int, memory: int) -> Shortage | None:
    if tensors > memory:
        return Shortage("tensors", tensors, memory)
    return Shortage("workspace", workspace, memory - tensors) if tensors + workspace > memory else None
