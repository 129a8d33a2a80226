"""Tensors and workspace that do not fit."""

from cudnndiag.model.conv import Conv
from cudnndiag.model.evidence import Attempt, Shortage
from cudnndiag.model.finding import Candidate, Finding
from cudnndiag.model.words import exact_size, size
from cudnndiag.rules.changes import with_batch, with_dtype, with_heuristics

# Left free for cuDNN's kernels, which load on first use, and for the reference.
_RESERVE = 1 << 29


def shortage_of(conv: Conv, attempt: Attempt) -> Shortage | None:
    if attempt.shortage:
        return attempt.shortage
    if conv.workspace is not None and attempt.workspace is not None and conv.workspace < attempt.workspace:
        return Shortage("passed", attempt.workspace, conv.workspace)
    return None


def workspace_reason(conv: Conv, attempt: Attempt) -> Finding | None:
    """For a log, which shows cuDNN's complaint but not the size that it wanted."""
    if "workSpaceSizeInBytes <" not in (attempt.reason or ""):
        return None
    passed = "the workspace" if conv.workspace is None else f"the workspace of {exact_size(conv.workspace)}"
    message = f"{passed} is smaller than {attempt.label(conv.pass_)} needs"
    return Finding("workspace-too-small", message, candidates=[_with_queried_workspace(conv)])


def _with_queried_workspace(conv: Conv, needed: int | None = None) -> Candidate:
    query = "cudnnGetConvolution*WorkspaceSize" if conv.api == "legacy" else "CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE"
    return Candidate(
        "pass the workspace that cuDNN asks for" + (f", {exact_size(needed)}" if needed else ""),
        conv.but(workspace=needed),
        f"allocate what {query} gives",
    )


def explain(conv: Conv, attempt: Attempt, shortage: Shortage) -> Finding:
    if shortage.of == "tensors":
        return _tensors(conv, shortage)
    needs = f"{attempt.label(conv.pass_)} needs a workspace of {exact_size(shortage.needed)}"
    details = [] if conv.pinned is not None else ["No other one needs less."]
    if shortage.of == "passed":
        message = f"{needs}, but gets {exact_size(shortage.available)}"
        candidates = [_with_queried_workspace(conv, shortage.needed), with_heuristics(conv)]
        return Finding("workspace-too-small", message, details, candidates=candidates)
    if conv.workspace is not None and shortage.of == "workspace":
        message = f"a workspace of {exact_size(conv.workspace)} does not fit in the {size(shortage.available)} free"
        return Finding("workspace-too-large", message, candidates=[_with_queried_workspace(conv)])
    candidates = [with_heuristics(conv)]
    if shortage.of == "limit":
        message = f"{needs}, over the limit of {exact_size(shortage.available)}"
        summary = f"raise the limit to {exact_size(shortage.needed)}"
        candidates.append(Candidate(summary, conv.but(workspace_limit=shortage.needed), "allow a larger workspace"))
    else:
        message = f"{needs}, but only {size(shortage.available)} is free"
    if batch := conv.x[0] * shortage.available // shortage.needed:
        candidates.append(with_batch(conv, batch))
    return Finding("workspace-too-large", message, details, candidates=candidates)


def _tensors(conv: Conv, shortage: Shortage) -> Finding:
    fixed = conv.tensor("w").bytes
    per_sample = max(1, (conv.bytes - fixed) // conv.x[0])
    batch = min(max(0, shortage.available - _RESERVE - fixed) // per_sample, conv.x[0] - 1)
    finding = Finding(
        "out-of-memory",
        f"the tensors need {exact_size(shortage.needed)}, and {size(shortage.available)} is free",
        [
            ", ".join(f"{name} {size(tensor.bytes)}" for name, tensor in conv.tensors.items()),
            f"The largest batch that fits, with {size(_RESERVE)} to spare, is {batch:,}."
            if batch
            else f"Not even one sample fits, with {size(_RESERVE)} to spare.",
        ],
    )
    if batch:
        finding.candidates.append(with_batch(conv, batch))
    if conv.dtype in ("f32", "f64"):
        finding.candidates.append(with_dtype(conv, "f16" if conv.dtype == "f32" else "f32"))
    return finding
