"""Judges a comparison with the reference, and words what went wrong in a convolution that cuDNN accepted."""

from collections.abc import Iterator

from cudnndiag.model.conv import PASS_NAMES, RESULTS, Conv
from cudnndiag.model.dtypes import scale_type_for
from cudnndiag.model.evidence import Attempt, Check
from cudnndiag.model.finding import Candidate, Finding
from cudnndiag.model.words import plural

ENGINE_FAULTS = (
    "wrong-result", "unwritten-output", "nan-output", "out-of-bounds-write", "unstable-result", "execution-fault",
    "hang",
)  # fmt: skip
_C_TYPES = {"f16": "half", "f32": "float", "f64": "double"}


def is_wrong(conv: Conv, check: Check) -> bool:
    # Rounding may vary from run to run, unless determinism was asked for.
    return check.damaged or bool(check.varies and conv.deterministic)


def why_unchecked(conv: Conv, check: Check) -> str | None:
    if check.informative:
        return None
    return (
        "alpha is 0, so the sums do not reach the result"
        if not conv.alpha
        else "the right result is nearly all zeros, as where the filter meets only padding"
    )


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


def fault(conv: Conv, attempt: Attempt) -> Finding:
    code, check = kind_of(attempt), attempt.check
    who = attempt.label(conv.pass_)
    what = "bias gradient" if attempt.step else PASS_NAMES[conv.layer_pass]
    if attempt.step:
        who = "cudnnConvolutionBackwardBias"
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
    details = list(_damage(conv, check)) if check else []
    if attempt.by != "cudnn" and attempt.reason:
        details.append(attempt.reason)
    if attempt.knobs:
        details.append("knobs: " + " ".join(f"{name}={value}" for name, value in attempt.knobs))
    if attempt.id is not None and check and conv.pinned is None:
        details.append(_who_would_use(attempt))
    return Finding(code, message, details, culprit=attempt).citing(attempt)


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


def _damage(conv: Conv, check: Check) -> Iterator[str]:
    counts = {"wrong": check.wrong, "never written": check.unwritten, "NaN or infinite": check.nan}
    if check.bad:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        yield f"of {plural(check.elements, 'element')}: {kinds}" + (" (all are zero)" if check.all_zero else "")
    if check.wrong:
        allowed = f"{check.tolerance:.3g} was allowed" if check.tolerance else "a right result is exact"
        yield f"off by up to {check.max_error:.6g}, on values up to {check.peak:.6g}; {allowed}"
    if check.bounds and check.example:
        ranges = ", ".join(
            str(low) if low == high else f"{low}..{high}" for low, high in zip(*check.bounds, strict=True)
        )
        got = "not a number" if check.example.got is None else f"{check.example.got:.6g}"
        name = RESULTS[conv.pass_] if conv.pass_ == "fwd" else f"d{RESULTS[conv.pass_]}"
        yield f"within [{ranges}]; {name}{list(check.example.position)} is {got}, not {check.example.expected:.6g}"
    for stray in check.strays:
        yield f"{plural(stray.bytes, 'byte')} changed {stray.place}, the first at byte {stray.offset:,}"
    if check.varies:
        yield "A second run on the same inputs gave another result."


def wrong_scale_type(conv: Conv) -> Iterator[Finding]:
    result = conv.tensor(RESULTS[conv.pass_]).dtype
    wanted = scale_type_for(result)
    if conv.scale_type in (None, wanted):
        return
    assert conv.scale_type is not None
    yield Finding(
        "scale-type",
        f"alpha and beta are passed as {_C_TYPES[conv.scale_type]}, "
        f"but for {result} tensors cuDNN reads a {_C_TYPES[wanted]}",
        ["It cannot tell, so it returns SUCCESS and scales by what the bytes happen to mean: 1.0 becomes about 0."],
        candidates=[
            Candidate(
                f"pass alpha and beta as {_C_TYPES[wanted]}",
                conv.but(scale_type=wanted),
                f"{_C_TYPES[wanted]} alpha = {conv.alpha:g}, beta = {conv.beta:g};",
            )
        ],
    )


def unchecked(attempt: Attempt) -> Finding:
    finding = Finding("values-unchecked", f"it ran, but its values were not checked: {attempt.unchecked}")
    finding.severity = "warning"
    if "NVRTC" in (attempt.unchecked or ""):
        finding.details = [
            "Install an NVRTC that suits the driver: nvidia-cuda-nvrtc-cu12 for CUDA 12, or nvidia-cuda-nvrtc for 13."
        ]
    return finding


def zero_alpha(conv: Conv) -> Iterator[Finding]:
    """For a log, which shows the value that cuDNN read and not the type in which it was passed."""
    if conv.alpha != 0:
        return
    wanted = _C_TYPES[scale_type_for(conv.tensor(RESULTS[conv.pass_]).dtype)]
    yield Finding(
        "zero-alpha",
        "alpha is logged as 0, so the convolution adds nothing to the result",
        [f"A 1.0 passed in another host type than {wanted} reads so. cuDNN still returns SUCCESS."],
        severity="warning" if conv.beta else "error",
        candidates=[Candidate(f"pass alpha and beta as {wanted}", conv.but(alpha=1.0), f"{wanted} alpha = 1;")],
    )
