"""Words what went wrong in an operation that cuDNN accepted."""

from collections.abc import Iterator

from cudnndiag.core.results.evidence import Attempt, Check
from cudnndiag.core.results.finding import Finding
from cudnndiag.core.subjects import Problem
from cudnndiag.core.words import listing, plural
from cudnndiag.ops.logged_graphs import likeness_of
from cudnndiag.ops.registry import operation_of

ENGINE_FAULTS = (
    "wrong-result", "unwritten-output", "nan-output", "out-of-bounds-write", "unstable-result", "execution-fault",
    "hang",
)  # fmt: skip


def kind_of(attempt: Attempt) -> str:
    """The finding code for an attempt that went wrong."""
    if attempt.outcome != "wrong":
        return "hang" if attempt.outcome == "timeout" else "execution-fault"
    check = attempt.check
    if check is None:
        return "wrong-result"
    if check.strays:
        return "out-of-bounds-write"
    if not check.bad:
        return "unstable-result"
    counts = {"wrong-result": check.wrong, "unwritten-output": check.unwritten, "nan-output": check.nan}
    return max(counts, key=counts.__getitem__)


def fault(problem: Problem, attempt: Attempt) -> Finding:
    code, check = kind_of(attempt), attempt.check
    operation = operation_of(problem)
    who = attempt.label(problem.pass_)
    known_as = likeness_of(problem) or problem
    what = operation_of(known_as).pass_title(known_as)
    if attempt.step:
        who, what = operation.wording.step_calls[attempt.step], attempt.step.replace("-", " ")
    message = {
        "hang": f"{who} gave no answer in the {what}",
        "execution-fault": f"{who} failed while it ran the {what}",
        "wrong-result": f"{who} returns SUCCESS and wrong values for the {what}",
        "unwritten-output": f"{who} returns SUCCESS and leaves part of the {what} unwritten",
        "nan-output": f"{who} returns SUCCESS and NaN or infinity for the {what}",
        "out-of-bounds-write": f"{who} writes outside its result in the {what}",
        "unstable-result": f"{who} is called deterministic, but its {what} varies from run to run",
    }[code]
    if code == "wrong-result" and attempt.logged:
        message = f"the program found wrong values in the {what}"
    details = list(_damage(problem, check)) if check else []
    if attempt.by != "cudnn" and attempt.reason:
        details.append(attempt.reason)
    if attempt.knobs:
        details.append("knobs: " + " ".join(f"{name}={value}" for name, value in attempt.knobs))
    if attempt.id is not None and check and problem.pinned is None:
        details.append(_who_would_use(attempt))
    return Finding(code, message, details, culprit=attempt, reported_late=code == "execution-fault").citing(attempt)


def _who_would_use(attempt: Attempt) -> str:
    if attempt.blocked:
        who = (
            "It is the heuristics' first choice, so XLA or a C program would use it."
            if attempt.first_choice
            else "It is not the heuristics' first choice, but XLA's autotuning can still pick it."
        )
        return f"{who} PyTorch 2.14 blocks it, unless an errata file replaces its rules; older releases may not."
    if not attempt.picked:
        return "It is not the heuristics' first choice: autotuning (cudnn.benchmark, XLA) can still pick it."
    if attempt.first_choice:
        return "It is the heuristics' first choice, so a framework would use it."
    return "PyTorch blocks the heuristics' first choice, so it would use this one."


def _damage(problem: Problem, check: Check) -> Iterator[str]:
    counts = {"wrong": check.wrong, "never written": check.unwritten, "NaN or infinite": check.nan}
    if check.bad:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        where = f", in {listing(check.damaged_tensors)}" if check.damaged_tensors else ""
        yield f"of {plural(check.elements, 'element')}: {kinds}{where}" + (" (all are zero)" if check.all_zero else "")
    if check.wrong:
        allowed = f"{check.tolerance:.3g} was allowed" if check.tolerance else "these inputs leave no room for rounding"
        if check.tolerance_used:
            allowed = f"the worst is {check.tolerance_used:,.1f} times what rounding can explain"
        yield f"off by up to {check.max_error:.6g}, on values up to {check.peak:.6g}; {allowed}"
    if check.bounds and check.example:
        ranges = ", ".join(
            str(low) if low == high else f"{low}..{high}" for low, high in zip(*check.bounds, strict=True)
        )
        got = "not a number" if check.example.got is None else f"{check.example.got:.6g}"
        name = check.damaged_tensors[0] if check.damaged_tensors else problem.result_name
        example = f"{name}{list(check.example.position)} is {got}, not {check.example.expected:.6g}"
        yield f"all at indices [{ranges}]; {example}"
    for stray in check.strays:
        yield f"{plural(stray.bytes, 'byte')} changed {stray.place}, the first at byte {stray.offset:,}"
    if check.varies:
        yield "A second run on the same inputs gave another result."


def unchecked(attempt: Attempt) -> Finding:
    finding = Finding("values-unchecked", f"it ran, but its values were not checked: {attempt.unchecked}")
    finding.severity = "warning"
    if attempt.lacks_kernels:
        finding.details = [
            "Install an NVRTC that suits the driver: nvidia-cuda-nvrtc-cu12 for CUDA 12, or nvidia-cuda-nvrtc for 13."
        ]
    return finding
