"""Matches a convolution against the table of faults in particular cuDNN versions."""

from collections.abc import Iterator
from typing import Any

from cudnndiag.model.conv import Conv
from cudnndiag.model.evidence import Attempt, Environment
from cudnndiag.model.finding import Finding
from cudnndiag.model.resources import table
from cudnndiag.model.status import version_tuple

Fault = dict[str, Any]


def _applying(environment: Environment) -> Iterator[Fault]:
    """Those of this version, on this architecture or an unknown one."""
    if environment.cudnn_version is None:
        return
    for fault in table("known_faults")["fault"]:
        first, *last = map(version_tuple, fault["versions"])
        version = version_tuple(environment.cudnn_version)
        on_this_gpu = environment.sm is None or fault.get("sm", environment.sm) == environment.sm
        if first <= version and all(version <= end for end in last) and on_this_gpu:
            yield fault


def faults_of(environment: Environment) -> Iterator[Fault]:
    """Those that set this installation apart. One that every current cuDNN has is told only where a layer meets it."""
    for fault in _applying(environment):
        if len(fault["versions"]) > 1 or ("sm" in fault and environment.sm):
            yield fault


def _fits(fault: Fault, conv: Conv) -> bool:
    switches = {
        "strided": max(conv.stride) > 1,
        "dilated": max(conv.dilation) > 1,
        "depthwise": conv.w[1] == 1 and conv.x[1] > 1,
        "bias": conv.bias and not conv.activation,
        "tf32": conv.dtype == "f32" and conv.math != "fma",
    }
    return (
        conv.pass_ in fault.get("passes", [conv.pass_])
        and conv.dtype in fault.get("dtypes", [conv.dtype])
        and fault.get("layout", conv.layout) == conv.layout
        and fault.get("spatial_axes", len(conv.pad)) == len(conv.pad)
        and max(tensor.elements for tensor in conv.tensors.values()) >= fault.get("least_elements", 0)
        and conv.x[0] >= fault.get("least_batch", 0)
        and all(value for name, value in switches.items() if fault.get(name))
    )


def _concerns(fault: Fault, conv: Conv, attempt: Attempt) -> bool:
    if "engine" not in fault:
        return True
    # The legacy API hides which engine runs, and a fused graph numbers its engines differently.
    if attempt.api != "graph" or attempt.id is None or conv.activation:
        return bool(fault.get("or_unknown_engine"))
    return bool(attempt.id == fault["engine"])


def matches(conv: Conv, attempts: list[Attempt], environment: Environment) -> Iterator[Finding]:
    used = [attempt for attempt in attempts if attempt.outcome != "refused" and not attempt.step]
    for fault in _applying(environment):
        concerned = [attempt for attempt in used if _concerns(fault, conv, attempt)]
        if not concerned or not _fits(fault, conv):
            continue
        right_here = all(attempt.verified for attempt in concerned)
        details = [f"Source: {fault['source']}."]
        if right_here:
            details.append("The values were right in this run.")
        elif not any(attempt.check or attempt.outcome == "crashed" for attempt in concerned):
            details.append("Only running it on a GPU shows whether this convolution is affected.")
        where = f" on sm{fault['sm']}" if "sm" in fault else ""
        message = f"in cuDNN {environment.cudnn_version}{where}, {fault['effect']}"
        yield Finding("known-fault", message, details, severity="note" if right_here else "warning")
